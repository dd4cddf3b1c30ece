"""A plan as a source follows it: what each row holds, what is done so far, and where a resume goes on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rankwise.planning import EpochPlan, measure
from rankwise.planning.arrays import Bools, Floats, Ints, bounds_of, divide_up, ranges
from rankwise.planning.cost import both_sides
from rankwise.planning.groups import Groups
from rankwise.state.bitmaps import decode_bits, encode_bits
from rankwise.state.position import Position, PositionError, Progress, StepInfo

_BATCHES_MEASURED_AT_ONCE = 4096


class Sources(NamedTuple):
    """The sources of a mix, as a schedule knows them."""

    names: list[str]
    numbers_of: Callable[[Any], Ints]  # gives the source of each of some members of the plan
    by_length: bool  # whether shares are of the length

    def amounts(self, members: Ints, lengths: Floats) -> dict[str, float]:
        """How much of each source these members hold."""
        weights = both_sides(lengths[members]) if self.by_length else None
        amounts = np.bincount(self.numbers_of(members), weights, minlength=len(self.names))
        return dict(zip(self.names, amounts.tolist(), strict=True))


@dataclass(eq=False)
class Schedule:
    """An `EpochPlan` over some items, for a whole epoch, a stream's buffer, or the rest of one.

    A row is one batch for each rank.
    """

    plan: EpochPlan
    lengths: Floats  # of the plan's members
    items: int  # how many a checkpoint has a bit for
    accumulation: int  # the rows of an optimizer step
    mean_step: tuple[float, float]  # its examples and its length
    packed: bool
    skipped: Bools | None = None  # the items that were done before it was planned
    unusable: Bools | None = None  # the items that count as done, though no plan holds them
    groups: Groups | None = None
    sources: Sources | None = None
    _measured: tuple[range, list[list[float]], list[float]] | None = field(default=None, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.plan)

    def step_at(self, row: int, rank: int, progress: Progress, indices: list[Any]) -> StepInfo:
        """What the plan says of one rank's batch. It takes the schedule for all that is left of the epoch."""
        plan, sources = self.plan, self.sources
        batch_id = int(plan.table[row, rank])
        real_lengths, padded_length = self._lengths_at(row)
        shape = plan.shape(batch_id)
        return StepInfo(
            indices=indices,
            rows=shape[0] if shape else len(indices),
            filler=batch_id < plan.fillers,
            fillers=plan.fillers and int(np.count_nonzero(plan.table[row] < plan.fillers)),
            last=row + 1 == len(plan),
            batches_left=len(plan) - row - 1,
            real_length=sum(real_lengths),
            padded_length=padded_length,
            step_examples=self.mean_step[0],
            step_length=self.mean_step[1],
            own_length=real_lengths[rank],
            progress=progress,
            source_amounts=None if sources is None else sources.amounts(self._real_members(row), self.lengths),
            group=self.group_of(plan.members[plan.bounds[batch_id]]),
        )

    def group_of(self, member: Any) -> Any:
        """The label of a member's group, if there are groups."""
        return None if self.groups is None else self.groups.labels[self.groups.numbers[member]]

    def shape_at(self, row: int, rank: int) -> tuple[int, ...] | None:
        """The (rows, length) to pad a rank's batch to, where shapes are fixed."""
        return None if self.plan.shapes is None else self.plan.shape(self.plan.table[row, rank])

    def members_of(self, batch_ids: Ints) -> tuple[Ints, Ints]:
        """The members of these batches, one batch after another, and how many each has."""
        starts = self.plan.bounds[batch_ids]
        sizes = self.plan.bounds[batch_ids + 1] - starts
        return self.plan.members[ranges(starts, sizes)], sizes

    def done_before(self, row: int) -> Bools:
        """For each item, whether it was skipped or is in an earlier row."""
        done = np.zeros(self.items, dtype=bool) if self.skipped is None else self.skipped.copy()
        done[self.plan.items_before(row)] = True
        return done if self.unusable is None else done | self.unusable

    def batch_lengths(self, row: int, rank: int) -> Floats:
        """The lengths in any rank's batch. A fixed shape has its own length in each of its rows."""
        shape = self.shape_at(row, rank)
        if shape is not None:
            return np.full(shape[0], float(shape[1]))
        return self.lengths[self.plan.batch(self.plan.table[row, rank])]

    def _real_members(self, row: int) -> Ints:
        batch_ids = self.plan.table[row]
        return self.members_of(batch_ids[batch_ids >= self.plan.fillers])[0]

    def _lengths_at(self, row: int) -> tuple[list[float], float]:
        """The real length of each rank's batch, and the padded length of all together."""
        if self._measured is None or row not in self._measured[0]:
            count = max(1, _BATCHES_MEASURED_AT_ONCE // self.plan.table.shape[1])
            self._measured = self._measure(range(row, min(row + count, len(self))))
        rows, real, padded = self._measured
        return real[row - rows.start], padded[row - rows.start]

    def _measure(self, rows: range) -> tuple[range, list[list[float]], list[float]]:
        """A few rows at a time, as measuring a whole epoch would take more memory than planning it."""
        plan = self.plan
        table = plan.table[rows.start : rows.stop]
        members, sizes = self.members_of(table.ravel())
        batches = np.arange(table.size).reshape(table.shape)
        usage = measure(self.lengths, members, bounds_of(sizes), batches, self.packed)
        real = np.where(table < plan.fillers, 0.0, usage.real)
        padded = usage.padded if plan.shapes is None else plan.shapes[table].prod(axis=-1).astype(np.float64)
        return rows, real.tolist(), padded.sum(axis=1).tolist()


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


def continue_schedule(
    saved: Mapping[str, Any],
    items: int,
    plan_without: Callable[[Bools | None, int], Schedule],
    *,
    may_go_on_at: Callable[[int], bool] = lambda row: True,
) -> tuple[Schedule, int]:
    """The schedule and row to go on from: the interrupted one if it comes out the same, else one for the rest.

    Only the record of what is done is trusted, so a change of ranks, options or planner cannot lose examples.

    Args:
        saved: The entries of a `ScheduleProgress`.
        items: How many they must cover.
        plan_without: Takes the items that are done, and the saved plan's rows that those include. It plans the others.
        may_go_on_at: Whether the interrupted schedule may be taken up at this row.
    """
    done, skipped = saved_bits(saved, items)
    saved_row = saved["plan"]["step"]
    schedule = plan_without(skipped, 0)
    # The same optimizer steps may now be cut into another number of rows.
    row = saved_row * schedule.accumulation // (saved["plan"].get("accumulation") or schedule.accumulation)
    is_same = row <= len(schedule) and np.array_equal(schedule.done_before(row), done)
    if is_same and (row == len(schedule) or may_go_on_at(row)):
        return schedule, row
    return plan_without(done, saved_row), 0


def steps_done_at(position: Position, accumulation: int) -> int:
    """The epoch's optimizer steps before a position. `accumulation` stands in where the position has none."""
    return divide_up(position.batches, position.accumulation or accumulation)
