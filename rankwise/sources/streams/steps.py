"""Fits a stream to optimizer steps. A step must lie within one buffer, so a buffer is to hold whole ones."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rankwise.planning import Planner, PlanOptions, StepSize
from rankwise.planning.arrays import Bools, Floats, Ints, ascending, bounds_of, divide_up
from rankwise.planning.chooser import Chooser
from rankwise.planning.cost import both_sides, over_budget, size_limits
from rankwise.planning.planner import first_options, never_planned
from rankwise.planning.strata import FAIR_STRATA
from rankwise.sources.base import ReadContext

Sample = Callable[[], tuple[Floats, Ints | None]]  # gives the lengths and groups of the data's first examples

# Ready batches are planned as examples that each fill a batch, and whose lengths rise in the order of reading.
READY_BATCHES = PlanOptions(max_tokens=1, max_batch_size=1, order="fixed", shuffle=False)

# With so many steps in a buffer, rounding their number up changes their size by too little to matter.
_MANY_STEPS = 64
_BISECTIONS = 5
# A resume must read again from the oldest example that waits, so none waits for more buffers than this.
_MOST_BUFFERS_WAITED = 16
# The padded batches that the planner cuts a step into, where it has up to so many times max_tokens.
_PADDED_BATCHES = ((0.25, 2), (1, 3), (4, FAIR_STRATA))
_MARGIN = 1.15  # for lengths that a sample lacks


class StepRules:
    """What makes an optimizer step of a stream's examples. It uses no communication.

    Args:
        options: The loader's, or `READY_BATCHES`.
        context: The ranks, and the steps of a run that is being resumed.

    Attributes:
        kept: Those steps, unless `step_tokens` sets them.
        first: What the run began with.
        is_size_set: Whether a step's size is set apart from its batches.
        counts_examples: Whether that size is a number of examples.
    """

    def __init__(self, options: PlanOptions, context: ReadContext) -> None:
        self.options = options
        self.has_ready_batches = options is READY_BATCHES
        self.kept: StepSize | None = None
        if context.kept is not None and options.step_tokens is None:
            self.kept = replace(context.kept, epoch_batches=None)  # a buffer has no set number of batches
        self.first = self.kept or StepSize.of(options, context.replicas, context.accumulation)
        self.is_size_set = self.kept is not None or not options.is_sized_by_budget
        self.counts_examples = self.first.batch_size is not None and options.step_tokens is None
        self._context = context
        self._parts = self.first.replicas * self.first.accumulation
        # A measured time changes no step's size.
        self._step_options = replace(first_options(options, self.kept, examples=0), measured_time=None)

    def accumulation(self, sample: Sample, *, has_groups: bool) -> int:
        """The rows of a step. The training loop must know before the first buffer, so a sample stands in for that."""
        options, first, replicas = self.options, self.first, self._context.replicas
        if options.step_tokens is not None:
            return divide_up(self._batches_for_step_tokens(sample, has_groups=has_groups), replicas)
        cuts = first.accumulation if options.sync_groups else 1  # each row then holds one group, and is cut by itself
        parts = self._parts // cuts
        uncut = cuts * divide_up(parts, replicas)
        if options.batch_size is None and first.batch_size is None:
            # A part that is over the budget may hold examples of just over half of it, which each need a batch.
            times_over = _times_over(first.max_tokens, options)
            return cuts * divide_up(parts * max(1, math.ceil(2 * times_over - 1e-9) - 1), replicas)
        is_same_size = (first.batch_size, first.max_batch_size) == (options.batch_size, options.max_batch_size)
        if options.batch_size and is_same_size and (options.max_tokens is None or options.has_full_batches):
            return uncut
        needed = self._accumulation_of(sample, replicas, self._context.accumulation) or uncut
        has_margin = needed > uncut and options.max_tokens is not None
        return cuts * math.ceil(needed // cuts * _MARGIN) if has_margin else needed

    def examples_in_step(self, lengths: Floats) -> float:
        """About how many examples like these a step holds."""
        options = self._step_options
        if self.has_ready_batches or not len(lengths):
            return self._parts
        if options.step_tokens is not None:
            means = lengths.mean(axis=0) if np.ndim(options.step_tokens) else both_sides(lengths).mean()
            return max(1.0, float(np.min(np.divide(options.step_tokens, np.maximum(means, 1e-9)))))
        if options.batch_size is not None:
            return self._parts * options.batch_size
        return self._parts / float(np.mean(1 / size_limits(lengths[:: max(1, len(lengths) // 4096)], options)))

    def steps_of(self, lengths: Floats, groups: Ints | None) -> int:
        """How many steps these examples make."""
        options = self._step_options
        if options.oversize == "drop" and len(lengths):
            stays = ~never_planned(lengths, self.options, self.kept)
            lengths, groups = lengths[stays], None if groups is None else groups[stays]
        if not len(lengths):
            return 0
        chooser = Chooser(lengths, groups, options, self.first.replicas, self.first.accumulation, mix=False)
        return divide_up(chooser.rows, chooser.accumulation)

    def whole_steps(self, lengths: Floats, groups: Ints | None, *, surplus: int) -> int:
        """How many of the first of these examples fill their steps, with a `surplus`. All, if they do not fill one."""
        count = len(lengths)
        step = self.examples_in_step(lengths)
        if self.has_ready_batches or self.counts_examples:
            for unit in (int(step), int(step) // self.first.accumulation):  # whole rows, if there is no whole step
                if count - surplus >= unit:
                    return count - (count - surplus) % unit
            return count
        if not self.is_size_set or count > _MANY_STEPS * step:
            return count
        steps = self.steps_of(lengths, groups)
        if steps <= 1:
            return count
        fitting, too_many = count * (steps - 1) // steps, count
        for _ in range(_BISECTIONS):
            middle = (fitting + too_many) // 2
            if self.steps_of(lengths[:middle], None if groups is None else groups[:middle]) < steps:
                fitting = middle
            else:
                too_many = middle
        return fitting

    def group_needs(self, lengths: Floats) -> int:
        """The examples like these that a group needs at a time: a batch, or one for each rank under `sync_groups`."""
        return self._group_units(lengths)[1]

    def remainders(self, lengths: Floats, groups: Ints, *, buffers_back: float) -> Bools:
        """Marks the examples that wait for the next buffer, as their group has too few to fill a batch.

        They are the last few of each group, and at most half of all. `buffers_back` says how many buffers' worth has
        been read since the oldest example.
        """
        batch, row, step = self._group_units(lengths)
        is_exact = self._step_options.batch_size is not None  # else these numbers are only means
        sizes = np.bincount(groups)
        for unit in (row, batch):
            waiting = sizes % unit if is_exact else np.where(2 * sizes < unit, sizes, 0)
            if 2 * waiting.sum() <= len(groups):
                break
        if buffers_back > _MOST_BUFFERS_WAITED / 2:
            waiting[(waiting == sizes) | (buffers_back > _MOST_BUFFERS_WAITED)] = 0
        fewest_first = ascending(waiting)
        waiting[fewest_first[2 * np.cumsum(waiting[fewest_first]) > len(groups)]] = 0

        # The largest groups give up further batches, so that the rest make whole steps.
        needed = int(np.sum(divide_up(sizes - waiting, unit)))
        if is_exact and needed * unit > step:
            for _ in range(needed % (step // unit)):
                largest = int(np.argmax(sizes - waiting))
                waiting[largest] += min(unit, sizes[largest] - waiting[largest])

        by_group = ascending(groups)
        is_waiting = np.empty(len(groups), dtype=bool)
        is_waiting[by_group] = np.arange(len(groups)) >= (bounds_of(sizes)[1:] - waiting)[groups[by_group]]
        return is_waiting

    def _group_units(self, lengths: Floats) -> tuple[int, int, int]:
        """The examples like these in a batch, in what a group needs at a time, and in a step."""
        options, step = self._step_options, self.examples_in_step(lengths)
        parts, row = self._parts, self.first.replicas
        if options.step_tokens is not None:
            parts = row = FAIR_STRATA if options.batch_size is None else max(1, round(step / options.batch_size))
        batch = options.batch_size or max(1, round(step / parts))
        return batch, batch * (row if options.sync_groups else 1), batch * parts

    def _batches_for_step_tokens(self, sample: Sample, *, has_groups: bool) -> int:
        """The batches of a step, over all ranks."""
        options, least = self.options, 1
        if options.batch_size is None and options.cost is None:
            times_over = _times_over(options.step_tokens, options)
            if not options.packed:
                least = next((count for most, count in _PADDED_BATCHES if times_over <= most), FAIR_STRATA)
            has_other_limits = has_groups or options.max_batch_size or options.buckets or options.row_length
            if not has_other_limits and times_over <= (1 if options.packed else _PADDED_BATCHES[-1][0]):
                return least
        needed = self._accumulation_of(sample, replicas=1, accumulation=1) or FAIR_STRATA
        return max(least, needed if needed <= FAIR_STRATA else math.ceil(needed * _MARGIN))

    def _accumulation_of(self, sample: Sample, replicas: int, accumulation: int) -> int:
        """The accumulation that the sample would get as a dataset, or 0 if it holds nothing to train."""
        options, (lengths, groups) = self.options, sample()
        if not len(lengths) or (options.oversize == "drop" and over_budget(lengths, options).all()):
            return 0
        planner = Planner(
            lengths, options, replicas, mix=False, accumulation=accumulation, kept=self.kept, groups=groups
        )
        return planner.accumulation


def _times_over(budget: object, options: PlanOptions) -> float:
    """How many times `max_tokens` a budget is, on the side where that is most."""
    sides = np.asarray(budget, dtype=np.float64)
    if not np.ndim(options.max_tokens):  # type: ignore[arg-type]
        sides = sides.sum()
    return float(np.max(sides / np.asarray(options.max_tokens)))
