"""A plan as a source follows it: what each row holds, what is done so far, and where a resume goes on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from rankwise.planning import EpochPlan, Usage, measure
from rankwise.planning.arrays import Bools, Floats, divide_up
from rankwise.sources.mixed.repeats import AnyPlanner
from rankwise.state.bitmaps import decode_bits, encode_bits
from rankwise.state.position import Position, PositionError

_BATCHES_MEASURED_AT_ONCE = 4096


class Schedule(Protocol):
    """Planned rows over some items. A row is one batch for each rank."""

    skipped: Bools | None  # the items that were done before it was planned
    accumulation: int  # the rows of an optimizer step

    def __len__(self) -> int: ...

    def done_before(self, row: int) -> Bools: ...

    def batch_lengths(self, row: int, rank: int) -> Floats: ...


class PlannedRows:
    """The schedule of one `EpochPlan`."""

    def __init__(self, planner: AnyPlanner, plan: EpochPlan, lengths: Floats, *, packed: bool, skipped: Bools | None):
        self.plan = plan
        self.skipped = skipped
        self.accumulation = planner.accumulation
        self.mean_step = planner.mean_step
        self._items = planner.items
        self._lengths = lengths
        self._packed = packed
        self._measured: tuple[range, Usage] | None = None

    def __len__(self) -> int:
        return len(self.plan)

    def fillers_at(self, row: int) -> int:
        """How many ranks have a filler in this row."""
        if not self.plan.fillers:
            return 0
        return int(np.count_nonzero(self.plan.table[row] < self.plan.fillers))

    def done_before(self, row: int) -> Bools:
        """For each item, whether it was skipped or is in an earlier row."""
        done = np.zeros(self._items, dtype=bool) if self.skipped is None else self.skipped.copy()
        done[self.plan.items_before(row)] = True
        return done

    def batch_lengths(self, row: int, rank: int) -> Floats:
        """The lengths in any rank's batch. A fixed shape has its own length in each of its rows."""
        batch_id = self.plan.table[row, rank]
        shape = self.plan.shape(batch_id)
        return self._lengths[self.plan.batch(batch_id)] if shape is None else np.full(shape[0], float(shape[1]))

    def lengths_at(self, row: int, rank: int) -> tuple[float, float, float]:
        """The row's real and padded length over all ranks, and the real length of one rank's batch."""
        if self._measured is None or row not in self._measured[0]:
            count = max(1, _BATCHES_MEASURED_AT_ONCE // self.plan.table.shape[1])
            rows = range(row, min(row + count, len(self)))
            self._measured = rows, self._measure(rows)
        rows, usage = self._measured
        real = usage.real[row - rows.start].tolist()
        padded = usage.padded[row - rows.start].tolist()
        return sum(real), sum(padded), real[rank]

    def _measure(self, rows: range) -> Usage:
        """A few rows at a time, as measuring a whole epoch would take more memory than planning it."""
        plan = self.plan
        table = plan.table[rows.start : rows.stop]
        starts = plan.bounds[table.ravel()]
        sizes = plan.bounds[table.ravel() + 1] - starts
        bounds = np.concatenate([[0], np.cumsum(sizes)])
        members = plan.members[np.arange(bounds[-1]) + np.repeat(starts - bounds[:-1], sizes)]
        usage = measure(self._lengths, members, bounds, np.arange(table.size).reshape(table.shape), self._packed)
        real = np.where(table < plan.fillers, 0, usage.real)
        padded = usage.padded if plan.shapes is None else plan.shapes[table].prod(axis=-1).astype(np.float64)
        return Usage(usage.sizes, real, padded)


@dataclass(frozen=True)
class ScheduleProgress:
    """The place before one row of a schedule."""

    schedule: Schedule
    row: int

    def entries(self) -> dict[str, Any]:
        done = self.schedule.done_before(self.row)
        skipped = self.schedule.skipped
        plan = {
            "step": self.row,
            "accumulation": self.schedule.accumulation,
            "skipped": None if skipped is None else encode_bits(skipped),
        }
        return {"items": len(done), "done": encode_bits(done), "plan": plan}


def saved_bits(saved: Mapping[str, Any], items: int) -> tuple[Bools, Bools | None]:
    """The `done` and `skipped` bitmaps of a `ScheduleProgress`'s entries, checked against the number of items."""
    plan = saved.get("plan")
    has_row = isinstance(plan, Mapping) and isinstance(plan.get("step"), int) and plan["step"] >= 0
    if saved.get("items") != items or not has_row:
        raise PositionError(
            f"The saved position is damaged: it covers {saved.get('items')!r:.40} examples of {items}, with the plan "
            f"{plan!r:.60}. Resume from another checkpoint."
        )
    skipped = saved["plan"].get("skipped")
    return decode_bits(saved.get("done"), items), None if skipped is None else decode_bits(skipped, items)


AnySchedule = TypeVar("AnySchedule", bound=Schedule)


def continue_schedule(
    saved: Mapping[str, Any], items: int, plan_without: Callable[..., AnySchedule], *, steps_done: int | None = None
) -> tuple[AnySchedule, int]:
    """The schedule and row to go on from: the interrupted one if it comes out the same, else one for the rest.

    Only the record of what is done is trusted, so a change of ranks, options or planner cannot lose examples.
    `plan_without(done)` plans all other items. If `steps_done`, the epoch's optimizer steps so far, is given, it also
    gets the number that came before its plan.
    """
    done, skipped = saved_bits(saved, items)
    saved_row, saved_accumulation = saved["plan"]["step"], saved["plan"].get("accumulation")

    def plan(without: Bools | None, rows_ago: int) -> AnySchedule:
        if steps_done is None:
            return plan_without(without)
        return plan_without(without, steps_done - rows_ago // (saved_accumulation or 1))

    schedule = plan(skipped, saved_row)
    # The same optimizer steps may now be cut into another number of rows.
    row = saved_row * schedule.accumulation // (saved_accumulation or schedule.accumulation)
    if row <= len(schedule) and np.array_equal(schedule.done_before(row), done):
        return schedule, row
    return plan(done, 0), 0


def steps_done_at(position: Position, accumulation: int) -> int:
    """The epoch's optimizer steps before a position. `accumulation` stands in where the position has none."""
    return divide_up(position.batches, position.accumulation or accumulation)
