"""A position in the data, and the plain form that checkpoints hold. docs/resume.md describes the format."""

import base64
import json
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from rankwise.planning.arrays import Bools

FORMAT, VERSION = "rankwise.position", 1
_AFRESH = "To start that epoch afresh instead, give the loader on_mismatch='restart'."
_UNCHECKED = ("checksum", "dataset_states")  # a dataset's own state may be any object


class PositionError(ValueError):
    """A saved position that cannot be continued exactly."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem} {_AFRESH}")
        self.problem = problem

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.problem,)


class Schedule(Protocol):
    """Planned steps over some items, of which those in `skipped` were done before it was planned."""

    skipped: Bools | None

    def __len__(self) -> int: ...

    def done_before(self, step: int) -> Bools: ...

    def usage(self, step: int) -> tuple[float, float]:
        """The real and the padded length of a step, over all ranks."""


@dataclass(frozen=True)
class Position:
    """Before step `step` of `schedule`, with `steps` taken in the epoch. `saved` is a state not yet planned."""

    epoch: int
    steps: int = 0
    schedule: Any = None
    step: int = 0
    saved: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Step:
    """What is known about a batch that a loader handed out."""

    indices: list[Any]  # of its examples in the dataset
    rows: int  # more than its examples where a fixed shape has spare rows
    filler: bool  # it repeats an example, only to keep this rank in step
    fillers: int  # how many ranks have such a batch at this step
    total: int | None  # steps in this epoch, if known
    last: bool
    after: Position

    @property
    def number(self) -> int:
        """Counts from 1 in the epoch, steps before a resume included."""
        return self.after.steps

    @property
    def resume_at(self) -> Position:
        return Position(self.after.epoch + 1) if self.last else self.after

    def usage(self) -> tuple[float, float]:
        return self.after.schedule.usage(self.after.step - 1)


def write_state(position: Position, seed: int | None, data: Mapping[str, Any], **more: Any) -> dict[str, Any]:
    if position.saved is not None:
        return dict(position.saved)
    state = {"format": FORMAT, "version": VERSION, "epoch": position.epoch, "steps": position.steps}
    state |= {"seed": seed, "data": dict(data)}
    if (schedule := position.schedule) is not None:
        done, skipped = schedule.done_before(position.step), schedule.skipped
        plan = {"step": position.step, "skipped": None if skipped is None else _encode(skipped)}
        state |= {"items": len(done), "done": _encode(done), "plan": plan, **more}
    return {**state, "checksum": _checksum(state)}


def read_state(state: Any, data: Mapping[str, Any]) -> Position:
    """Checks a saved state against the current `data`, which may change between epochs but not within one."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise PositionError(f"The saved position is damaged or not ours: expected {FORMAT!r}, found {state!r:.120}.")
    if state.get("version") != VERSION:
        raise PositionError(
            f"The saved position has format version {state.get('version')!r}; this release reads version {VERSION}. "
            "Upgrade rankwise."
        )
    if state.get("checksum") != _checksum(state):
        raise PositionError(
            f"The saved position is damaged: its checksum is {state.get('checksum')}, but its contents give "
            f"{_checksum(state)}. Resume from another checkpoint."
        )
    if "done" not in state:
        return Position(state["epoch"])
    changes = [
        f"{name}: saved {state['data'].get(name)}, current {data.get(name)}"
        for name in {**state["data"], **data}
        if state["data"].get(name) != data.get(name)
    ]
    if changes:
        raise PositionError(
            f"The position in epoch {state['epoch']} was saved with other data ({'; '.join(changes)}), so resuming "
            "would lose and repeat examples. Restore what was saved."
        )
    return Position(state["epoch"], state["steps"], saved=dict(state))


S = TypeVar("S", bound=Schedule)


def continue_schedule(saved: Mapping[str, Any], plan_without: Callable[[Bools | None], S]) -> tuple[S, int]:
    """The schedule and step to go on from: the interrupted one if it comes out the same, else one for the rest.

    Only the record of what is done is trusted, so a change of ranks, options or planner cannot lose examples.
    """
    done, plan = _decode(saved["done"], saved["items"]), saved["plan"]
    schedule = plan_without(plan["skipped"] and _decode(plan["skipped"], saved["items"]))
    if plan["step"] <= len(schedule) and np.array_equal(schedule.done_before(plan["step"]), done):
        return schedule, plan["step"]
    return plan_without(done), 0


def _encode(bits: Bools) -> str:
    return base64.b64encode(zlib.compress(np.packbits(bits).data, level=1)).decode()


def _decode(text: str, count: int) -> Bools:
    packed = np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype=np.uint8)
    return np.unpackbits(packed, count=count).astype(bool)


def _checksum(state: Mapping[str, Any]) -> int:
    checked = {name: value for name, value in state.items() if name not in _UNCHECKED}
    return zlib.crc32(json.dumps(checked, sort_keys=True, default=repr).encode())
