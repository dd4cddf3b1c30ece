"""Cuts a round's examples into batches within a budget, and deals them to rows and ranks."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Literal

import numpy as np

from rankwise.planning import EpochPlan, Planner, PlanOptions, measure
from rankwise.planning.arrays import Bools, Floats, Ints, ascending, bounds_of, divide_up
from rankwise.planning.cost import example_costs, over_budget
from rankwise.planning.ordering import stratified_order
from rankwise.planning.seeds import shared_stream
from rankwise.sources.base import ReadContext
from rankwise.sources.streams.exchange import Exchange
from rankwise.sources.streams.rounds import UNPLANNED, Dealing, Round

# Ranks that may send each other examples do so where their buffers differ by more than this share of work.
_MOST_IMBALANCE = 0.02
# Shards do so always where examples are small enough to send cheaply, and few enough for each rank to plan them all.
_SMALL_EXAMPLE_BYTES = 16_000
_MOST_PLANNED_TOGETHER = 1_000_000

Moving = Literal["never", "if needed", "if cheap"]


class Dealer(ABC):
    """Decides a round's batches. Every rank must call `deal`, and all get the same answer."""

    accumulation: int
    keeps_steps_whole = False  # whether each optimizer step is planned as one, and so must lie within a round
    is_padded = True
    has_ready_batches = False  # whether each item is a whole batch

    @abstractmethod
    def deal(self, round: Round, left_out: Bools, exchange: Exchange) -> Dealing:
        """The batches for all items but those marked in `left_out`."""

    def costs(self, lengths: Floats) -> Floats:
        """What each item costs. The ranks' buffers are filled to the same total."""
        return np.ones(len(lengths))

    def whole_steps(self, lengths: list[Floats]) -> list[int]:
        """How many of each buffer's first items to use, so that they fill their optimizer steps."""
        return [len(own) for own in lengths]


class BatchDealer(Dealer):
    """Batches up to `max_tokens`, with optimizer steps of as many rows as the training loop accumulates.

    Args:
        options: The budget and the order.
        context: The ranks and the seed.
        moving: When an example may go to another rank than the one that read it.
        always_apart: Whether even a single rank cuts its buffer as one of several would.
    """

    def __init__(self, options: PlanOptions, context: ReadContext, *, moving: Moving, always_apart: bool = False):
        self.options = options
        self.context = context
        self.accumulation = context.accumulation
        self.is_padded = not options.packed
        self._moving = moving
        self._always_apart = always_apart

    def costs(self, lengths: Floats) -> Floats:
        return example_costs(lengths, self.options)

    def deal(self, round: Round, left_out: Bools, exchange: Exchange) -> Dealing:
        if self._always_apart or not self._is_better_together(round, left_out):
            return self._deal_apart(round, left_out, exchange, self.options)
        context = self.context
        plan = plan_for(round, left_out, self.options, context.replicas, context.seed, accumulation=self.accumulation)
        is_filler = (plan.batch_ids(context.rank) < plan.fillers).tolist()
        batches = zip(plan.batches(context.rank), is_filler, strict=True)
        row_of, rank_of = np.divmod(cells_of(plan, len(left_out)), context.replicas)
        return Dealing(row_of, rank_of, len(plan), [[] if filler else batch for batch, filler in batches])

    def _is_better_together(self, round: Round, left_out: Bools) -> bool:
        """Whether to plan all buffers as one. That wastes least, but most examples must then change ranks."""
        holders = len(round.starts) - 1
        if holders == 1:
            return True
        if self._moving == "never":
            return False
        count = len(round.lengths)
        if (
            self._moving == "if cheap"
            and round.size <= count * _SMALL_EXAMPLE_BYTES
            and count <= _MOST_PLANNED_TOGETHER
        ):
            return True
        costs = np.where(left_out, 0, self.costs(round.lengths))
        totals = np.array([costs[round.part_of(holder)].sum() for holder in range(holders)])
        return round.is_last or totals.mean() < (1 - _MOST_IMBALANCE) * totals.max()

    def _deal_apart(self, round: Round, left_out: Bools, exchange: Exchange, options: PlanOptions) -> Dealing:
        """Each rank cuts its own buffer into as many batches as the fullest needs."""
        part = round.part_of(self.context.rank)
        own = replace(round, lengths=round.lengths[part])
        rows = max(exchange.gather(lambda: fewest_rows(own.lengths, left_out[part], options)))
        if self.keeps_steps_whole:
            rows = divide_up(rows, self.accumulation) * self.accumulation
        batches = self._in_row_order(own, self._cut(own, left_out[part], options, rows), rows)
        own_row_of = np.full(len(own.lengths), UNPLANNED, dtype=np.int32)
        for row, batch in enumerate(batches):
            own_row_of[batch] = row
        row_of = np.concatenate(exchange.gather(lambda: own_row_of))
        rank_of = np.repeat(np.arange(len(round.starts) - 1, dtype=np.int32), np.diff(round.starts))
        return Dealing(row_of, rank_of, rows, [[part.start + item for item in batch] for batch in batches])

    def _cut(self, own: Round, left_out: Bools, options: PlanOptions, rows: int) -> list[list[int]]:
        """At most `rows` batches of one cost. They are planned as if for the ranks of one step."""
        if not rows:
            return []
        options = replace(options, order="per_rank")
        plan = plan_for(own, left_out, options, rows, self.context.seed)
        if len(plan) > 1:  # packing is a search, which can miss with more bins what it found with fewer
            plan = plan_for(own, left_out, options, 1, self.context.seed)
        return [plan.batch(batch).tolist() for batch in range(plan.fillers, len(plan.bounds) - 1)]

    def _in_row_order(self, own: Round, batches: list[list[int]], rows: int) -> list[list[int]]:
        """The batches, with empty ones added, so that ranks meet as the order asks without talking."""
        options, context = self.options, self.context
        lengths, costs = np.zeros(rows), np.zeros(rows)
        fillers = rows - len(batches)
        if batches:
            members, bounds = np.concatenate(batches), bounds_of(np.array([len(batch) for batch in batches]))
            usage = measure(self.costs(own.lengths), members, bounds, np.arange(len(batches)), options.packed)
            costs[fillers:] = usage.padded
            lengths[fillers:] = usage.padded if options.packed else usage.padded / usage.sizes
        seed, key = (context.seed, own.key) if options.shuffle else (0, 0)
        if options.mixes_lengths and not options.packed:
            order = stratified_order(lengths, costs, context.rank, context.replicas, seed, key)
        else:
            by_length = np.append(np.arange(fillers), fillers + ascending(lengths[fillers:]))
            order = by_length if options.order == "fixed" else by_length[shared_stream(seed, key).permutation(rows)]
        padded: list[list[int]] = [[]] * fillers + batches
        return [padded[place] for place in order]


def plan_for(
    round: Round, left_out: Bools, options: PlanOptions, replicas: int, seed: int, *, accumulation: int = 1
) -> EpochPlan:
    planner = _planner(round.lengths, left_out, options, replicas, accumulation)
    return EpochPlan.empty(replicas, round.key) if planner is None else planner.plan(seed, round.key)


def fewest_rows(lengths: Floats, left_out: Bools, options: PlanOptions, replicas: int = 1) -> int:
    planner = _planner(lengths, left_out, options, replicas, accumulation=1)
    return 0 if planner is None else planner.steps


def _planner(
    lengths: Floats, left_out: Bools, options: PlanOptions, replicas: int, accumulation: int
) -> Planner | None:
    """None where there is nothing to plan: unlike a dataset, a buffer may hold nothing but examples to drop."""
    if left_out.all() or (options.oversize == "drop" and over_budget(lengths, options).all()):
        return None
    done = left_out if left_out.any() else None
    # A stream brings its own new batch-mates, so no padding is spent on mixing them.
    return Planner(lengths, options, replicas, done, mix=False, accumulation=accumulation)


def cells_of(plan: EpochPlan, items: int) -> Ints:
    """Each item's row * replicas + rank in a plan, or UNPLANNED."""
    cell_of_batch = np.empty(len(plan.bounds) - 1, dtype=np.int64)
    cell_of_batch[plan.table.ravel()] = np.arange(plan.table.size)
    first_real = plan.bounds[plan.fillers]
    cells = np.full(items, UNPLANNED, dtype=np.int64)
    cells[plan.items[first_real:]] = np.repeat(cell_of_batch, np.diff(plan.bounds))[first_real:]
    return cells
