"""The plain form in which checkpoints hold a loader's state, and its migrations. docs/resume.md describes it."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from rankwise.planning import StepSize
from rankwise.planning.options import LossUnit
from rankwise.state.position import Position, PositionError, SavedProgress

FORMAT = "rankwise.position"
VERSION = 3

# A dataset's own state may be any object, and an adapter adds the schedules later.
_UNCHECKED = ("checksum", "dataset_states", "schedules")
# All other entries are the source's.
_LOADER_ENTRIES = {
    "format", "version", "checksum", "epoch", "steps", "accumulation", "cycle", "tokens", "seed", "data",
    "optimizer_steps", "step_size", "divisors", "loss_unit", "measured_time", "schedules",
}  # fmt: skip


class MeasuredTime(NamedTuple):
    """What `quadratic_length="auto"` has found."""

    rates: list[float] | None  # the fields of `TimeRates`, or None where the plan was right as it was
    from_step: int  # the optimizer steps of the run that were planned without them


class Learned(NamedTuple):
    """What a loader has learned from its training loop."""

    loss_unit: LossUnit | None
    measured_time: MeasuredTime | None


@dataclass(frozen=True)
class LoaderState:
    """Everything that a loader saves."""

    position: Position
    seed: int | None
    data: Mapping[str, Any]  # what must not change within an epoch
    step_size: StepSize | None  # None before any training, and where step_tokens sets the size
    divisors: list[dict[str, Any]]  # one for each TokenMeanLoss
    learned: Learned


def write_state(state: LoaderState) -> dict[str, Any]:
    """The state as plain data, with a checksum."""
    position, measured = state.position, state.learned.measured_time
    entries = {
        "format": FORMAT,
        "version": VERSION,
        "epoch": position.epoch,
        "steps": position.batches,
        "accumulation": position.accumulation,
        "cycle": position.cycle,
        "tokens": position.tokens,
        "optimizer_steps": position.optimizer_steps,
        "seed": state.seed,
        "data": dict(state.data),
        "step_size": None if state.step_size is None else asdict(state.step_size),
        "divisors": [dict(divisor) for divisor in state.divisors],
        "loss_unit": state.learned.loss_unit,
        "measured_time": None if measured is None else measured._asdict(),
        **position.saved(),
    }
    return {**entries, "checksum": checksum(entries)}


def read_state(entries: Any) -> LoaderState:
    """The inverse of `write_state`, for every released version. It raises `PositionError` for a damaged state."""
    _check_envelope(entries)
    try:
        return _parsed(_from_version_1(entries) if entries["version"] == 1 else entries)
    except (KeyError, TypeError, ValueError) as error:
        raise PositionError(
            f"The saved position is damaged: an entry is missing or has an impossible value ({error}). "
            "Resume from another checkpoint."
        ) from error


def checksum(entries: Mapping[str, Any]) -> int:
    """The CRC-32 of the entries as JSON with sorted keys."""
    checked = {name: value for name, value in entries.items() if name not in _UNCHECKED}
    return zlib.crc32(json.dumps(checked, sort_keys=True, default=repr).encode())


def _check_envelope(entries: Any) -> None:
    if not isinstance(entries, Mapping) or entries.get("format") != FORMAT:
        raise PositionError(f"The saved position is damaged or not ours: expected {FORMAT!r}, found {entries!r:.120}.")
    if entries.get("version") not in range(1, VERSION + 1):
        raise PositionError(
            f"The saved position has format version {entries.get('version')!r}; this release reads versions 1 to "
            f"{VERSION}. Upgrade rankwise."
        )
    if entries.get("checksum") != checksum(entries):
        raise PositionError(
            f"The saved position is damaged: its checksum is {entries.get('checksum')}, but its contents give "
            f"{checksum(entries)}. Resume from another checkpoint."
        )


def _from_version_1(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1 knew nothing of optimizer steps, and kept the cycle in the high bits of the epoch."""
    cycle, epoch = divmod(entries["epoch"], 1 << 32)
    added: dict[str, Any] = {
        "accumulation": None,
        "tokens": 0.0,
        "optimizer_steps": 0,
        "step_size": None,
        "divisors": [],
    }
    return {**entries, **added, "epoch": epoch, "cycle": cycle}


def _parsed(entries: Mapping[str, Any]) -> LoaderState:
    progress = {name: value for name, value in entries.items() if name not in _LOADER_ENTRIES}
    accumulation, seed = entries["accumulation"], entries["seed"]
    measured = entries.get("measured_time")  # this and the loss's unit came with version 3
    position = Position(
        epoch=_count(entries["epoch"]),
        batches=_count(entries["steps"]),
        progress=SavedProgress(progress) if progress else None,
        accumulation=None if accumulation is None else _count(accumulation, least=1),
        cycle=_count(entries["cycle"]),
        tokens=float(entries["tokens"]),
        optimizer_steps=_count(entries["optimizer_steps"]),
    )
    if position.batches and not progress:
        raise ValueError(f"{position.batches} batches, but no record of their examples")
    return LoaderState(
        position=position,
        seed=None if seed is None else _count(seed),
        data=dict(entries["data"]),
        step_size=None if entries["step_size"] is None else StepSize(**entries["step_size"]),
        divisors=[dict(divisor) for divisor in entries["divisors"]],
        learned=Learned(entries.get("loss_unit"), None if measured is None else MeasuredTime(**measured)),
    )


def _count(value: Any, least: int = 0) -> int:
    if not isinstance(value, int) or value < least:
        raise ValueError(f"{value!r:.40}")
    return value
