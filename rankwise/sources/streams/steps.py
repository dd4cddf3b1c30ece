"""Optimizer steps of a set size over a stream: `step_tokens`, or the size that a resumed run keeps.

The accumulation must be known before any example is, so it is chosen for the worst lengths that could come.
"""

import math
import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from rankwise.planning import PlanOptions
from rankwise.planning.arrays import Bools, Floats, Ints, divide_up, sort_within_groups
from rankwise.planning.capacity import Capacity, is_cut_by_length
from rankwise.planning.cost import both_sides, over_budget
from rankwise.planning.lengths import show
from rankwise.planning.seeds import dealing_stream
from rankwise.planning.splitting import batch_costs, fewest_batches, split_steps
from rankwise.sources.base import ReadContext
from rankwise.sources.streams.dealers import BatchDealer, Moving, cells_of, fewest_rows, plan_for
from rankwise.sources.streams.exchange import Exchange
from rankwise.sources.streams.rounds import UNPLANNED, Dealing, Round

# Under step_tokens a common stream's step is made of this many parts, each tight in length, on any ranks.
_PARTS = 8
# With so many steps in a round, rounding their number up changes their size by too little to matter.
_MANY_STEPS = 64
_TRIMMING_TRIES = 8
_LEAST_FILL = 0.75  # of one step, that a full buffer must hold


class StepDealer(BatchDealer):
    """Makes each optimizer step of a few parts, then splits it into a batch for each rank and accumulated row.

    `is_common` says that all ranks read the same examples. The parts then depend on nothing but the step's size.
    """

    keeps_steps_whole = True

    def __init__(self, options: PlanOptions, context: ReadContext, *, is_common: bool, moving: Moving) -> None:
        super().__init__(replace(options, step_tokens=None), context, moving=moving)
        kept = None if options.step_tokens is not None else context.kept
        replicas = context.replicas
        self._is_common = is_common
        self._is_kept = kept is not None
        if kept is None:
            parts, self.step_budget = _PARTS, np.asarray(options.step_tokens, dtype=np.float64)
        else:
            parts = kept.replicas * kept.accumulation
            self.step_budget = parts * np.asarray(kept.max_tokens, dtype=np.float64)
        self._part_size = options.max_batch_size
        self._has_seen_buffer = False
        if is_common:
            self.accumulation = divide_up(_batches_for(parts, self.step_budget / parts, options), replicas)
            self._parts = parts
            return
        # Here each part is a batch.
        batches = math.ceil(_times_over(self.step_budget, options) - 1e-9)
        self.accumulation = divide_up(batches if self._part_size is None else max(batches, parts), replicas)
        self._parts = replicas * self.accumulation
        if self._part_size is not None:
            self._part_size = max(1, round(self._part_size * parts / self._parts))

    def whole_steps(self, lengths: list[Floats]) -> list[int]:
        everything = np.concatenate(lengths)
        counts = [len(own) for own in lengths]
        steps = self.costs(everything).sum() / self.step_budget.sum()
        if steps < _LEAST_FILL and not (self._is_kept or self._has_seen_buffer):
            raise ValueError(
                f"A full buffer of {len(everything)} examples holds only {steps:.0%} of step_tokens="
                f"{show(self.step_budget)}, so every optimizer step would be smaller than you asked for. Raise "
                "buffer_size, or buffer_bytes if that is the limit, until the buffer holds many steps."
            )
        self._has_seen_buffer = True
        if not len(everything) or steps > _MANY_STEPS:
            return counts
        parts, options = self._part_options(everything)
        # Buffers that are cut apart must each hold whole steps' worth of their own rank's batches.
        is_apart = len(lengths) > 1 and parts == self._parts
        groups, parts_a_step = (lengths, self.accumulation) if is_apart else ([everything], parts)

        def needed(share: float) -> int:
            prefixes = [own[: math.ceil(share * len(own))] for own in lengths]
            held = prefixes if len(groups) > 1 else [np.concatenate(prefixes)]
            # A few ranks stand for all, as planning every one would hold them all up.
            return max(fewest_rows(own, np.zeros(len(own), dtype=bool), options) for own in held[:_PARTS])

        share, found = 1.0, needed(1.0)
        wanted = found - found % parts_a_step
        for _ in range(_TRIMMING_TRIES if wanted else 0):
            if found <= wanted:
                return [math.ceil(share * count) for count in counts]
            share *= wanted / found
            found = needed(share)
        return counts

    def deal(self, round: Round, left_out: Bools, exchange: Exchange) -> Dealing:
        context = self.context
        if self.options.oversize == "drop":
            # Examples that only max_tokens rules out still take their place in a step, so that it changes no other.
            limit = self.step_budget / self._parts if self._is_kept else self.step_budget
            limited = replace(self.options, max_tokens=limit.tolist()) if self._is_common else self.options
            left_out = left_out | over_budget(round.lengths, limited)
        parts, options = self._part_options(round.lengths[~left_out])
        if parts == self._parts and not self._is_common and not self._is_better_together(round, left_out):
            return self._deal_apart(round, left_out, exchange, options)

        cells = cells_of(plan_for(round, left_out, options, parts, context.seed), len(left_out))
        steps = int(cells.max(initial=UNPLANNED)) // parts + 1
        if self.options.oversize == "drop":
            cells[over_budget(round.lengths, self.options)] = UNPLANNED
        members, bounds = _step_by_step(round.lengths, cells, parts, steps, self.options)
        return self._split(round, members, self._fitting(round.lengths[members], bounds), parts)

    def _part_options(self, lengths: Floats) -> tuple[int, PlanOptions]:
        """How many parts a step has, and the options for one. They are fewer where an example needs a larger one."""
        parts = self._parts
        while True:
            budget = self.step_budget / parts
            if not self._is_common:
                budget = budget / max(1, _times_over(budget, self.options))
            options = replace(
                self.options, max_tokens=budget.tolist(), max_batch_size=self._part_size, oversize="alone"
            )
            is_settled = parts == 1 or (self._is_kept and self._is_common) or not len(lengths)
            if is_settled or not self._needs_larger_parts(lengths, options):
                return parts, options
            parts = parts // 2 if self._is_common else parts - max(1, parts // 8)

    def _needs_larger_parts(self, lengths: Floats, part_options: PlanOptions) -> bool:
        over = over_budget(lengths, part_options)
        largest = replace(self.options, max_tokens=self.step_budget.tolist()) if self._is_common else self.options
        return bool((over & ~over_budget(lengths, largest)).any())

    def _fitting(self, lengths: Floats, bounds: Ints) -> Ints:
        """The steps' bounds, with any step that needs more batches than it has cut in two."""
        while len(lengths):
            capacity = Capacity(lengths, None, self.options, None)
            too_large = fewest_batches(capacity, bounds) > self.context.replicas * self.accumulation
            if not too_large.any():
                break
            warnings.warn(
                "An optimizer step holds examples so near max_tokens that it does not fit its batches, and is trained "
                "as two steps. No example is lost. Raise max_tokens to avoid it.",
                stacklevel=2,
            )
            bounds = np.sort(np.append(bounds, ((bounds[:-1] + bounds[1:]) // 2)[too_large]))
        return bounds

    def _split(self, round: Round, members: Ints, bounds: Ints, parts: int) -> Dealing:
        replicas, rank = self.context.replicas, self.context.rank
        cells = np.full(len(round.lengths), UNPLANNED, dtype=np.int64)
        if not len(members):
            return Dealing.from_cells(cells, 0, replicas, rank)
        capacity = Capacity(round.lengths[members], None, self.options, None)
        cuts = split_steps(capacity, bounds, replicas, self.accumulation, parts)
        # Batches of like cost share a row, and go to its ranks at random.
        steps, batches = len(cuts), replicas * self.accumulation
        costliest_first = np.argsort(-batch_costs(capacity, cuts), axis=1, kind="stable")
        ids = (costliest_first + batches * np.arange(steps)[:, None]).reshape(-1, replicas)
        rng = dealing_stream(self.context.seed, round.key) if self.options.shuffle else dealing_stream(0, 0)
        cell_of_batch = np.argsort(rng.permuted(ids, axis=1).ravel())
        cells[members] = np.repeat(cell_of_batch, np.diff(cuts, axis=1).ravel())
        return Dealing.from_cells(cells, len(ids), replicas, rank)


def _step_by_step(lengths: Floats, cells: Ints, parts: int, steps: int, options: PlanOptions) -> tuple[Ints, Ints]:
    """The planned items in the order in which batches are cut from them, and where each step's begin."""
    members = np.flatnonzero(cells != UNPLANNED)
    own_cells = cells[members]
    longest = np.zeros(steps * parts)
    if not options.packed:
        np.maximum.at(longest, own_cells, both_sides(lengths)[members])
    members = members[np.lexsort((own_cells, -longest[own_cells], own_cells // parts))]
    bounds = np.searchsorted(cells[members] // parts, np.arange(steps + 1))
    if is_cut_by_length(lengths, options):
        members = members[sort_within_groups(lengths[members], bounds)]
    return members, bounds


def _times_over(budget: Any, options: PlanOptions) -> float:
    """How many times `max_tokens` a budget is, on the side where that is most."""
    if np.ndim(budget) and not np.ndim(options.max_tokens):
        budget = np.sum(budget)
    return float(np.max(budget / np.asarray(options.max_tokens)))


def _batches_for(parts: int, part_budget: Any, options: PlanOptions) -> int:
    """The batches that `parts` parts can be split into, whatever the lengths in them."""
    ratio = _times_over(part_budget, options)
    if ratio > 1 + 1e-9:
        # An example of just over half of max_tokens needs a batch to itself.
        return parts * (math.ceil(2 * ratio - 1e-9) - 1)
    if options.packed and options.max_batch_size is None:
        return divide_up(parts, 2 ** int(math.log2(1 / ratio + 1e-9)))
    return parts  # padded parts of unlike lengths cannot share a batch
