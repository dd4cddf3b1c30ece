"""How far a mix has come, and its plain form in a checkpoint. docs/mixing.md describes the form."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rankwise.planning.arrays import Ints
from rankwise.sources.planned import Schedule, ScheduleProgress
from rankwise.state.bitmaps import decode_bits, encode_bits
from rankwise.state.position import PositionError, Progress

_MOST_BITS = 31  # of a count


class Part(NamedTuple):
    """One source of a mix, as a checkpoint knows it."""

    name: str
    span: slice  # its place among the mix's examples
    lengths: str  # their digest


@dataclass(frozen=True, eq=False)
class History:
    """What one epoch leaves to the next: how often each example has been trained, beyond whole times through."""

    parts: list[Part]
    seen: Ints

    def entries(self) -> dict[str, Any]:
        return {"mix": {"sources": self._sources}}

    @cached_property
    def _sources(self) -> dict[str, Any]:
        return {part.name: {"lengths": part.lengths, "seen": _encode(self.seen[part.span])} for part in self.parts}


@dataclass(eq=False, kw_only=True)
class MixSchedule(Schedule):
    """The schedule of an epoch of a mix, or of its rest."""

    history: History  # what had been trained before it
    draws: Ints  # how often it holds each example
    weights: list[str]  # the digests of the weights that the epoch may be finished under, as it is

    def trained_before(self, row: int) -> Ints:
        """How often each example is in the earlier rows."""
        return np.bincount(self.plan.items_before(row), minlength=len(self.draws))

    @cached_property
    def saved_sources(self) -> dict[str, Any]:
        """What a checkpoint holds of each source, whatever the row."""
        sources = self.history.entries()["mix"]["sources"]
        return {
            part.name: {**sources[part.name], "draws": _encode(self.draws[part.span])} for part in self.history.parts
        }


@dataclass(frozen=True)
class MixProgress(ScheduleProgress):
    """The place before one row of a mix's schedule."""

    schedule: MixSchedule
    row: int

    def entries(self) -> dict[str, Any]:
        schedule = self.schedule
        trained = schedule.trained_before(self.row)
        sources = {
            part.name: {**schedule.saved_sources[part.name], "trained": _encode(trained[part.span])}
            for part in schedule.history.parts
        }
        plan = {"step": self.row, "accumulation": schedule.accumulation, "weights": schedule.weights}
        return {"mix": {"sources": sources, "plan": plan}}


class Interrupted(NamedTuple):
    """A `MixProgress`, as it is read back."""

    seen: Ints
    draws: Ints
    trained: Ints
    row: int
    accumulation: int
    weights: list[str]


def times_seen(progress: Progress | None, parts: list[Part]) -> Ints | None:
    """How often each example has had its turn by the end of this epoch, or None if `progress` is not a mix's.

    An epoch that is cut short counts whole, as what it reached is too uneven in length for the next one's slots to
    make up. A source that is new, or whose lengths have changed, starts afresh.
    """
    if isinstance(progress, History) and progress.parts == parts:
        return progress.seen
    if isinstance(progress, MixProgress) and progress.schedule.history.parts == parts:
        return progress.schedule.history.seen + progress.schedule.draws
    saved = None if progress is None else progress.entries().get("mix")
    if saved is None:
        return None
    seen = _counts(saved, "seen", parts)
    return seen + _counts(saved, "draws", parts) if "plan" in saved else seen


def read_interrupted(entries: Mapping[str, Any], parts: list[Part]) -> Interrupted:
    """The inverse of `MixProgress.entries`. It raises `PositionError` if they are damaged."""
    try:
        saved = entries["mix"]
        row, accumulation, weights = (saved["plan"][name] for name in ("step", "accumulation", "weights"))
        is_complete = all(saved["sources"][part.name]["lengths"] == part.lengths for part in parts)
    except (KeyError, TypeError):
        raise _damaged("an entry is missing") from None
    has_counts = isinstance(row, int) and isinstance(accumulation, int) and row >= 0 and accumulation > 0
    if not (is_complete and has_counts and isinstance(weights, list)):
        raise _damaged(f"its plan is {saved['plan']!r:.80}")
    seen, draws, trained = (_counts(saved, name, parts) for name in ("seen", "draws", "trained"))
    if (trained > draws).any():
        raise _damaged("an example is trained more often than the epoch holds it")
    return Interrupted(seen, draws, trained, row, accumulation, weights)


def _counts(saved: Any, name: str, parts: list[Part]) -> Ints:
    """One of the saved counts, for each example of the present mix."""
    counts = np.zeros(parts[-1].span.stop, dtype=np.int64)
    try:
        for part in parts:
            source = saved["sources"].get(part.name)
            if source is None or source["lengths"] != part.lengths:
                continue
            if len(source[name]) > _MOST_BITS:
                raise _damaged(f"{name!r} has {len(source[name])} bits")
            for bit, bitmap in enumerate(source[name]):
                counts[part.span] += decode_bits(bitmap, part.span.stop - part.span.start).astype(np.int64) << bit
    except (AttributeError, KeyError, TypeError):
        raise _damaged(f"{name!r} is missing") from None
    return counts


def _encode(counts: Ints) -> list[str]:
    """A bitmap for each binary digit of the counts, from the lowest up."""
    return [encode_bits(counts & (1 << bit) > 0) for bit in range(int(counts.max()).bit_length())]


def _damaged(problem: str) -> PositionError:
    return PositionError(
        f"The saved position of the mix is damaged ({problem}), so resuming would lose and repeat examples. Resume "
        "from another checkpoint."
    )
