"""Has the planner make a buffer's batches, as it makes an epoch's where all lengths are known."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rankwise.planning import EpochPlan, FixedShapes, Planner, PlanOptions, StepSize, measure
from rankwise.planning.arrays import Bools, Floats, Ints, ascending, bounds_of, divide_up
from rankwise.planning.chooser import Chooser
from rankwise.planning.cost import both_sides, example_costs, over_budget, size_limits
from rankwise.planning.groups import Groups
from rankwise.planning.ordering import stratified_order
from rankwise.planning.planner import first_options, never_planned
from rankwise.planning.seeds import shared_stream
from rankwise.planning.strata import FAIR_STRATA
from rankwise.sources.base import ReadContext
from rankwise.sources.planned import PlannedRows
from rankwise.sources.streams.checkpoint import Place
from rankwise.sources.streams.exchange import Exchange
from rankwise.sources.streams.items import Items
from rankwise.sources.streams.remainders import GroupUnits
from rankwise.sources.streams.shapes import Shapes

# Ready batches are planned as examples that each fill a batch, and whose lengths rise in the order of reading.
READY_BATCHES = PlanOptions(max_tokens=1, max_batch_size=1, order="fixed", shuffle=False)

# Ranks that may send each other examples do so where their buffers differ by more than this share of work.
_MOST_IMBALANCE = 0.02
# Shards do so always where examples are small enough to send cheaply, and few enough for each rank to plan them all.
_SMALL_EXAMPLE_BYTES = 16_000
_MOST_PLANNED_TOGETHER = 1_000_000
# With so many steps in a buffer, rounding their number up changes their size by too little to matter.
_MANY_STEPS = 64
_BISECTIONS = 5


class Buffer(NamedTuple):
    """All ranks' buffers, one after another. Where the ranks read the same data there is only one."""

    items: Items  # as other ranks know them
    own: Items  # this rank's part, with the examples
    starts: Ints  # where each rank's part begins, and where the last ends
    source_of: Ints  # the number of each item's dataset
    groups: Groups | None
    size: int  # of all the examples, in bytes
    is_last: bool
    place: Place
    is_held: Bools | None = None  # marks the items that wait for the next buffer

    @property
    def key(self) -> int:
        """Stands for the epoch in the planner's seeds."""
        return (self.place.epoch or 0) << 32 | (self.place.number or 0)


class _Totals(NamedTuple):
    """What a schedule needs to know of its planner."""

    items: int
    accumulation: int
    mean_step: tuple[float, float]


class BufferRows(PlannedRows):
    """The schedule of a buffer, or of its rest."""

    def __init__(self, plan: EpochPlan, items: Items, *, accumulation: int, packed: bool, skipped: Bools | None):
        planned = plan.members[plan.bounds[plan.fillers] :]
        steps = max(1, len(plan) / accumulation)
        mean_step = float(items.counts[planned].sum()) / steps, float(items.lengths[planned].sum()) / steps
        totals: Any = _Totals(len(items), accumulation, mean_step)
        super().__init__(totals, plan, items.lengths, packed=packed, skipped=skipped)
        self._is_unusable = ~items.is_usable

    def done_before(self, row: int) -> Bools:
        return super().done_before(row) | self._is_unusable


class BufferPlanner:
    """Sizes and plans the buffers of one pass. Every rank must call `plan`, and all get the same answer.

    Args:
        options: The loader's, or `READY_BATCHES`.
        context: The ranks and the seed.
        accumulation: The rows of an optimizer step, which the training loop has already.
        has_shards: Whether examples may change ranks only to waste less. Those of a dataset that splits itself do not.
        is_mix: Whether examples change ranks where the buffers differ.

    Attributes:
        has_set_steps: Whether a step's size is set apart from the batches, so that it must lie within a buffer.
        shapes: What `FixedShapes` has settled on.
        surplus: Under `batch_size`, the examples that the next buffer is to hold beyond whole steps of the mean size.
        options_for_first: Gives the options anew, once the first buffer has been read.
    """

    def __init__(
        self, options: PlanOptions, context: ReadContext, *, accumulation: int, has_shards: bool, is_mix: bool
    ) -> None:
        self.options = options
        self.accumulation = accumulation
        self.has_ready_batches = options is READY_BATCHES
        self.shapes: Shapes | None = None
        self.surplus = 0
        self.options_for_first: Callable[[Items, Exchange], PlanOptions] | None = None
        self._context = context
        self._kept = None if options.step_tokens is not None else kept_steps(context)
        self._first = self._kept or StepSize.of(options, context.replicas, context.accumulation)
        self._has_shards, self._is_mix = has_shards, is_mix
        self.has_set_steps = self._kept is not None or not options.is_sized_by_budget

    def examples_in_step(self, lengths: Floats) -> float:
        """About how many examples like these an optimizer step holds."""
        options, parts = self._step_options, self._first.replicas * self._first.accumulation
        if self.has_ready_batches or not len(lengths):
            return parts
        if options.step_tokens is not None:
            means = lengths.mean(axis=0) if np.ndim(options.step_tokens) else both_sides(lengths).mean()
            return max(1.0, float(np.min(np.divide(options.step_tokens, np.maximum(means, 1e-9)))))
        if options.batch_size is not None:
            return parts * options.batch_size
        return parts / float(np.mean(1 / size_limits(lengths[:: max(1, len(lengths) // 4096)], options)))

    def whole_steps(self, lengths: Floats, groups: Ints | None) -> int:
        """How many of the first of these examples fill their optimizer steps. All, if they do not fill one."""
        count = len(lengths)
        step = self.examples_in_step(lengths)
        if self.has_ready_batches or self._counts_examples:
            for unit in (int(step), int(step) // self._first.accumulation):  # whole rows, if there is no whole step
                if count - self.surplus >= unit:
                    return count - (count - self.surplus) % unit
            return count
        if not self.has_set_steps or count > _MANY_STEPS * step:
            return count
        steps = self._steps_of(lengths, groups)
        if steps <= 1:
            return count
        fitting, too_many = count * (steps - 1) // steps, count
        for _ in range(_BISECTIONS):
            middle = (fitting + too_many) // 2
            if self._steps_of(lengths[:middle], _picked(groups, slice(middle))) < steps:
                fitting = middle
            else:
                too_many = middle
        return fitting

    def group_units(self, lengths: Floats) -> GroupUnits:
        """The numbers of examples like these in which a group fills its batches."""
        options, step = self._step_options, self.examples_in_step(lengths)
        parts, row = self._first.replicas * self._first.accumulation, self._first.replicas
        if options.step_tokens is not None:
            parts = row = FAIR_STRATA if options.batch_size is None else max(1, round(step / options.batch_size))
        batch = options.batch_size or max(1, round(step / parts))
        return GroupUnits(
            batch, batch * (row if options.sync_groups else 1), batch * parts, options.batch_size is not None
        )

    def take_back(self, examples: int, steps: float) -> None:
        """Notes that a broken-up buffer's rest comes again, and had so many steps, which the epoch is to keep."""
        if self._counts_examples and self._kept is not None:
            self.surplus = round(examples - steps * self.examples_in_step(np.ones(1)))

    def plan(self, buffer: Buffer, done: Bools | None, exchange: Exchange, *, rows: int | None = None) -> BufferRows:
        """The schedule of the items that are not `done`. It has so many `rows` if it would have about that many."""
        if self.options_for_first is not None:
            self.options, self.options_for_first = self.options_for_first(buffer.own, exchange), None
        options, items = self.options, buffer.items
        is_due = items.is_usable if done is None else items.is_usable & ~done
        if buffer.is_held is not None:
            is_due &= ~buffer.is_held
        if options.oversize == "drop" and is_due.any():
            is_due &= ~never_planned(items.lengths, options, self._kept)
            is_due &= not over_budget(items.lengths[is_due], options).all()
        due = np.flatnonzero(is_due)
        if self.surplus:
            steps = (len(due) - self.surplus) / self.examples_in_step(items.lengths)
            rows, self.surplus = max(1, math.ceil(steps * self.accumulation - 1e-9)), 0
        if not len(due):
            plan = EpochPlan.empty(self._context.replicas, buffer.key)
        elif self._is_planned_apart(buffer, due):
            plan = self._apart(buffer, due, exchange, rows or 0)
        else:
            plan = self._together(buffer, due, rows)
        return BufferRows(plan, items, accumulation=self.accumulation, packed=options.packed, skipped=done)

    @property
    def _counts_examples(self) -> bool:
        return self._first.batch_size is not None and self.options.step_tokens is None

    @property
    def _step_options(self) -> PlanOptions:
        """What sizes the steps. A measured time changes no step's size."""
        return replace(first_options(self.options, self._kept, examples=0), measured_time=None)

    def _steps_of(self, lengths: Floats, groups: Ints | None) -> int:
        options = self._step_options
        if options.oversize == "drop" and len(lengths):
            stays = ~never_planned(lengths, self.options, self._kept)
            lengths, groups = lengths[stays], _picked(groups, stays)
        if not len(lengths):
            return 0
        chooser = Chooser(lengths, groups, options, self._first.replicas, self._first.accumulation, mix=False)
        return divide_up(chooser.rows, chooser.accumulation)

    def _lengths(self, buffer: Buffer, due: Ints) -> Floats:
        if not self.has_ready_batches:
            return buffer.items.lengths[due]
        turns = due - buffer.starts[np.searchsorted(buffer.starts, due, side="right") - 1]
        return (ascending(ascending(turns)) + 1) / len(due)

    def _together(self, buffer: Buffer, due: Ints, rows: int | None) -> EpochPlan:
        """Plans all ranks' buffers as one."""
        options, lengths = self.options, self._lengths(buffer, due)
        groups = None if buffer.groups is None else buffer.groups.numbers[due]
        options = replace(options, costliest_first=options.costliest_first and not buffer.place.number)
        if isinstance(options.buckets, FixedShapes):
            if self.shapes is None:
                self.shapes = self._first_shapes(lengths, groups, options, is_last=buffer.is_last)
            self.shapes = self.shapes.holding(lengths, options)
            lengths, options = self.shapes.applied(lengths, options)
        planner = self._planner(lengths, groups, options, rows)
        if self.has_set_steps and rows is None:
            self._warn_if_smaller(divide_up(planner.steps, self.accumulation), lengths, groups)
        plan = planner.plan(self._context.seed, buffer.key)
        if self.shapes is not None and plan.shapes is not None:
            plan = replace(plan, shapes=self.shapes.full(plan.shapes, options))
        return replace(plan, members=due[plan.members], items=due[plan.members])

    def _planner(self, lengths: Floats, groups: Ints | None, options: PlanOptions, rows: int | None) -> Planner:
        chosen_rows = 1 if options.step_tokens is not None else self._first.accumulation  # of a step
        return Planner(
            lengths,
            options,
            self._context.replicas,
            mix=False,  # a stream brings its own new batch-mates
            accumulation=self._context.accumulation,
            kept=self._kept,
            rows_a_step=self.accumulation,
            groups=groups,
            rows_left=divide_up(rows * chosen_rows, self.accumulation) if rows else None,
        )

    def _first_shapes(self, lengths: Floats, groups: Ints | None, options: PlanOptions, *, is_last: bool) -> Shapes:
        shapes = Shapes.fitted(lengths, options, is_all_data=is_last and not self._is_mix)
        if not self.has_set_steps:
            return shapes
        padded, _ = shapes.applied(lengths, options)
        trial = self._planner(padded, groups, options, None).plan(0, 0)
        return shapes if trial.shapes is None else shapes.no_larger_than(trial.shapes, options)

    def _warn_if_smaller(self, steps: int, lengths: Floats, groups: Ints | None) -> None:
        is_cut = self.options.max_tokens is not None and not self.has_ready_batches
        if is_cut and self.options.measured_time is None and steps > self._steps_of(lengths, groups):
            warnings.warn(
                f"Some optimizer steps of this stream do not fit the {self.accumulation} batches that each rank has "
                "for one, so they are made smaller. No example is lost. Raise max_tokens or max_batch_size.",
                stacklevel=2,
            )

    def _is_planned_apart(self, buffer: Buffer, due: Ints) -> bool:
        """Whether each rank batches what it read. Planning all as one wastes least, but moves most examples."""
        options = self.options
        if len(buffer.starts) == 2 or self.has_set_steps:
            return False
        if options.buckets is not None or options.sync_groups or options.costliest_first:
            return False
        if not (self._has_shards or self._is_mix):
            return True
        count = len(buffer.items)
        if self._has_shards and buffer.size <= count * _SMALL_EXAMPLE_BYTES and count <= _MOST_PLANNED_TOGETHER:
            return False
        costs = bounds_of(example_costs(buffer.items.lengths[due], options).astype(np.float64))
        totals = np.diff(costs[np.searchsorted(due, buffer.starts)])
        return not buffer.is_last and totals.mean() >= (1 - _MOST_IMBALANCE) * totals.max()

    def _apart(self, buffer: Buffer, due: Ints, exchange: Exchange, least_rows: int) -> EpochPlan:
        """Each rank cuts its own buffer into as many batches as the fullest needs."""
        context, options = self._context, replace(self.options, order="per_rank", measured_time=None)
        all_lengths = self._lengths(buffer, due)
        own = slice(*np.searchsorted(due, buffer.starts[context.rank : context.rank + 2]))
        lengths, groups = all_lengths[own], None if buffer.groups is None else buffer.groups.numbers[due[own]]

        def planner(batches_a_row: int, options: PlanOptions) -> Planner:
            return Planner(lengths, options, batches_a_row, mix=False, groups=groups)

        def cut(rows: int) -> list[Ints]:
            """Batches that are planned for the ranks of one row are of like time."""
            plan = planner(rows, replace(options, measured_time=self.options.measured_time)).plan(
                context.seed, buffer.key
            )
            if len(plan) > 1:  # packing is a search, which can miss with more bins what it found with fewer
                plan = planner(1, options).plan(context.seed, buffer.key)
            return [plan.batch(batch) for batch in range(plan.fillers, len(plan.bounds) - 1)]

        def in_rows(rows: int) -> tuple[Ints, Ints]:
            batches = self._in_row_order(cut(rows) if len(lengths) else [], lengths, rows, buffer.key)
            return due[own][np.concatenate(batches)].astype(np.int32), np.array([len(batch) for batch in batches])

        rows = max(least_rows, *exchange.gather(lambda: planner(1, options).steps if len(lengths) else 0))
        members, sizes = map(np.concatenate, zip(*exchange.gather(lambda: in_rows(rows)), strict=True))
        is_filler = sizes == 0
        fillers = int(is_filler.sum())
        ids = np.where(is_filler, np.cumsum(is_filler), fillers + np.cumsum(~is_filler)) - 1
        members = np.append(np.full(fillers, due[both_sides(buffer.items.lengths[due]).argmin()]), members)
        return EpochPlan(
            members=members,
            items=members,
            bounds=bounds_of(np.append(np.ones(fillers, dtype=np.int64), sizes[~is_filler])),
            fillers=fillers,
            shapes=None,
            rows=ids.reshape(-1, rows).T,
            tiers=np.arange(rows),
            seed=context.seed if options.shuffle else None,
            epoch=buffer.key,
        )

    def _in_row_order(self, batches: list[Ints], lengths: Floats, rows: int, key: int) -> list[Ints]:
        """The batches, with empty ones added, so that ranks meet as the order asks without talking."""
        options, context = self.options, self._context
        longest, costs = np.zeros(rows), np.zeros(rows)
        fillers = rows - len(batches)
        if batches:
            members, bounds = np.concatenate(batches), bounds_of(np.array([len(batch) for batch in batches]))
            usage = measure(example_costs(lengths, options), members, bounds, np.arange(len(batches)), options.packed)
            costs[fillers:] = usage.padded
            longest[fillers:] = usage.padded if options.packed else usage.padded / usage.sizes
        seed, key = (context.seed, key) if options.shuffle else (0, 0)
        if options.mixes_lengths and not options.packed:
            order = stratified_order(longest, costs, context.rank, context.replicas, seed, key)
        else:
            by_length = np.append(np.arange(fillers), fillers + ascending(longest[fillers:]))
            order = by_length if options.order == "fixed" else by_length[shared_stream(seed, key).permutation(rows)]
        with_empty = [np.zeros(0, dtype=np.int64)] * fillers + batches
        return [with_empty[place] for place in order]


def kept_steps(context: ReadContext) -> StepSize | None:
    """The steps of the run that is being resumed. A buffer is no epoch, so it has no set number of batches."""
    return None if context.kept is None else replace(context.kept, epoch_batches=None)


def _picked(groups: Ints | None, which: Any) -> Ints | None:
    return None if groups is None else groups[which]
