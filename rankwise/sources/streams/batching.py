"""Has the planner make a buffer's batches, as it makes an epoch's where all lengths are known."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rankwise.distributed.exchange import Exchange
from rankwise.planning import EpochPlan, FixedShapes, Planner, PlanOptions, measure
from rankwise.planning.arrays import Bools, Floats, Ints, ascending, bounds_of, divide_up
from rankwise.planning.cost import both_sides, example_costs, over_budget
from rankwise.planning.groups import Groups
from rankwise.planning.ordering import stratified_order
from rankwise.planning.planner import never_planned
from rankwise.planning.seeds import shared_stream
from rankwise.planning.shapes import Shapes
from rankwise.sources.base import ReadContext
from rankwise.sources.planned import Schedule, Sources
from rankwise.sources.streams.checkpoint import Place
from rankwise.sources.streams.items import Items
from rankwise.sources.streams.steps import StepRules

# Ranks that may send each other examples do so where their buffers differ by more than this share of work.
_MOST_IMBALANCE = 0.02
# Shards do so always where examples are small enough to send cheaply, and few enough for each rank to plan them all.
_SMALL_EXAMPLE_BYTES = 16_000
_MOST_PLANNED_TOGETHER = 1_000_000


class Buffer(NamedTuple):
    """All ranks' buffers, one after another. Where the ranks read the same data there is only one."""

    items: Items  # as other ranks know them
    own: Items  # this rank's part, with the examples
    starts: Ints  # where each rank's part begins, and where the last ends
    sources: Sources | None  # for a mix
    groups: Groups | None
    size: int  # of all the examples, in bytes
    is_last: bool
    place: Place
    is_held: Bools | None = None  # marks the items that wait for the next buffer

    @property
    def key(self) -> int:
        """Stands for the epoch in the planner's seeds."""
        return (self.place.epoch or 0) << 32 | (self.place.number or 0)


class BufferPlanner:
    """Sizes and plans the buffers of one pass. Every rank must call `plan`, and all get the same answer.

    Args:
        options: The loader's, or `READY_BATCHES`.
        context: The ranks and the seed.
        accumulation: The rows of an optimizer step, which the training loop has already.
        has_shards: Whether examples may change ranks only to waste less. Those of a dataset that splits itself do not.
        is_mix: Whether examples change ranks where the buffers differ.

    Attributes:
        steps: What makes an optimizer step under the present options.
        shapes: What `FixedShapes` has settled on.
        surplus: Under `batch_size`, the examples that the next buffer is to hold beyond whole steps of the mean size.
        options_for_first: Gives the options anew, once the first buffer has been read.
    """

    def __init__(
        self, options: PlanOptions, context: ReadContext, *, accumulation: int, has_shards: bool, is_mix: bool
    ) -> None:
        self.steps = StepRules(options, context)
        self.accumulation = accumulation
        self.shapes: Shapes | None = None
        self.surplus = 0
        self.options_for_first: Callable[[Items, Exchange], PlanOptions] | None = None
        self._context = context
        self._has_shards, self._is_mix = has_shards, is_mix

    @property
    def options(self) -> PlanOptions:
        """By which the next buffer is planned."""
        return self.steps.options

    @options.setter
    def options(self, options: PlanOptions) -> None:
        self.steps = StepRules(options, self._context)

    def take_back(self, examples: int, steps: float) -> None:
        """Notes that a broken-up buffer's rest comes again, and had so many steps, which the epoch is to keep."""
        if self.steps.counts_examples and self.steps.kept is not None:
            self.surplus = round(examples - steps * self.steps.examples_in_step(np.ones(1)))

    def plan(self, buffer: Buffer, done: Bools | None, exchange: Exchange, *, rows: int | None = None) -> Schedule:
        """The schedule of the items that are not `done`. It has so many `rows` if it would have about that many."""
        if self.options_for_first is not None:
            self.options, self.options_for_first = self.options_for_first(buffer.own, exchange), None
        options, items = self.options, buffer.items
        is_due = items.is_usable if done is None else items.is_usable & ~done
        if buffer.is_held is not None:
            is_due &= ~buffer.is_held
        if options.oversize == "drop" and is_due.any():
            is_due &= ~never_planned(items.lengths, options, self.steps.kept)
            is_due &= not over_budget(items.lengths[is_due], options).all()
        due = np.flatnonzero(is_due)
        if self.surplus:
            steps = (len(due) - self.surplus) / self.steps.examples_in_step(items.lengths)
            rows, self.surplus = max(1, math.ceil(steps * self.accumulation - 1e-9)), 0
        if not len(due):
            plan = EpochPlan.empty(self._context.replicas, buffer.key)
        elif self._is_planned_apart(buffer, due):
            plan = self._apart(buffer, due, exchange, rows or 0)
        else:
            plan = self._together(buffer, due, rows)
        planned = plan.members[plan.bounds[plan.fillers] :]
        steps = max(1, len(plan) / self.accumulation)
        return Schedule(
            plan,
            items.lengths,
            items=len(items),
            accumulation=self.accumulation,
            mean_step=(float(items.counts[planned].sum()) / steps, float(items.lengths[planned].sum()) / steps),
            packed=options.packed,
            skipped=done,
            unusable=~items.is_usable,
            groups=buffer.groups,
            sources=buffer.sources,
        )

    def _lengths(self, buffer: Buffer, due: Ints) -> Floats:
        if not self.steps.has_ready_batches:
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
        if self.steps.is_size_set and rows is None:
            self._warn_if_smaller(divide_up(planner.steps, self.accumulation), lengths, groups)
        plan = planner.plan(self._context.seed, buffer.key)
        if self.shapes is not None and plan.shapes is not None:
            plan = replace(plan, shapes=self.shapes.full(plan.shapes, options))
        return replace(plan, members=due[plan.members], items=due[plan.members])

    def _planner(self, lengths: Floats, groups: Ints | None, options: PlanOptions, rows: int | None) -> Planner:
        chosen_rows = 1 if options.step_tokens is not None else self.steps.first.accumulation  # of a step
        return Planner(
            lengths,
            options,
            self._context.replicas,
            mix=False,  # a stream brings its own new batch-mates
            accumulation=self._context.accumulation,
            kept=self.steps.kept,
            rows_a_step=self.accumulation,
            groups=groups,
            rows_left=divide_up(rows * chosen_rows, self.accumulation) if rows else None,
        )

    def _first_shapes(self, lengths: Floats, groups: Ints | None, options: PlanOptions, *, is_last: bool) -> Shapes:
        shapes = Shapes.fitted(lengths, options, is_all_data=is_last and not self._is_mix)
        if not self.steps.is_size_set:
            return shapes
        padded, _ = shapes.applied(lengths, options)
        trial = self._planner(padded, groups, options, None).plan(0, 0)
        return shapes if trial.shapes is None else shapes.no_larger_than(trial.shapes, options)

    def _warn_if_smaller(self, steps: int, lengths: Floats, groups: Ints | None) -> None:
        is_cut = self.options.max_tokens is not None and not self.steps.has_ready_batches
        if is_cut and self.options.measured_time is None and steps > self.steps.steps_of(lengths, groups):
            warnings.warn(
                f"Some optimizer steps of this stream do not fit the {self.accumulation} batches that each rank has "
                "for one, so they are made smaller. No example is lost. Raise max_tokens or max_batch_size.",
                stacklevel=2,
            )

    def _is_planned_apart(self, buffer: Buffer, due: Ints) -> bool:
        """Whether each rank batches what it read. Planning all as one wastes least, but moves most examples."""
        options = self.options
        if len(buffer.starts) == 2 or self.steps.is_size_set:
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
