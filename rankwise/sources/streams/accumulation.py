"""How many batches make an optimizer step. The training loop must know before the first buffer is read.

Where the options alone do not say it, the planner is asked about a sample of the data.
"""

import math
from collections.abc import Callable

import numpy as np

from rankwise.planning import Planner, PlanOptions, StepSize
from rankwise.planning.arrays import Floats, Ints, divide_up
from rankwise.planning.cost import over_budget
from rankwise.sources.base import ReadContext
from rankwise.sources.streams.batching import kept_steps

Sample = Callable[[], tuple[Floats, Ints | None]]  # gives the lengths and groups of the data's first examples

_PARTS = 8  # of a step under step_tokens
# The padded batches that the planner cuts a step into, where it has up to so many times max_tokens.
_PADDED_BATCHES = ((0.25, 2), (1, 3), (4, _PARTS))
_MARGIN = 1.15  # for lengths that the sample lacks


def accumulation_for(options: PlanOptions, context: ReadContext, sample: Sample, *, has_groups: bool) -> int:
    """The rows of an optimizer step."""
    if options.step_tokens is not None:
        return divide_up(_batches_for_step_tokens(options, sample, has_groups=has_groups), context.replicas)
    kept = kept_steps(context)
    first = kept or StepSize.of(options, context.replicas, context.accumulation)
    cuts = first.accumulation if options.sync_groups else 1  # each row then holds one group, and is cut by itself
    parts = first.replicas * first.accumulation // cuts
    uncut = cuts * divide_up(parts, context.replicas)
    if options.batch_size is None and first.batch_size is None:
        # A part that is over the budget may hold examples of just over half of it, which each need a batch.
        times_over = _times_over(first.max_tokens, options)
        return cuts * divide_up(parts * max(1, math.ceil(2 * times_over - 1e-9) - 1), context.replicas)
    is_same_size = (first.batch_size, first.max_batch_size) == (options.batch_size, options.max_batch_size)
    if options.batch_size and is_same_size and (options.max_tokens is None or options.has_full_batches):
        return uncut
    needed = _planned(options, sample, context.replicas, accumulation=context.accumulation, kept=kept) or uncut
    has_margin = needed > uncut and options.max_tokens is not None
    return cuts * math.ceil(needed // cuts * _MARGIN) if has_margin else needed


def _batches_for_step_tokens(options: PlanOptions, sample: Sample, *, has_groups: bool) -> int:
    """The batches of a step, over all ranks."""
    least = 1
    if options.batch_size is None and options.cost is None:
        times_over = _times_over(options.step_tokens, options)
        least = 1 if options.packed else next((count for most, count in _PADDED_BATCHES if times_over <= most), _PARTS)
        has_other_limits = has_groups or options.max_batch_size or options.buckets or options.row_length
        if not has_other_limits and times_over <= (1 if options.packed else _PADDED_BATCHES[-1][0]):
            return least
    needed = _planned(options, sample, 1, accumulation=1, kept=None) or _PARTS
    return max(least, needed if needed <= _PARTS else math.ceil(needed * _MARGIN))


def _planned(options: PlanOptions, sample: Sample, replicas: int, *, accumulation: int, kept: StepSize | None) -> int:
    """The accumulation that the sample would get as a dataset, or 0 if it holds nothing to train."""
    lengths, groups = sample()
    if not len(lengths) or (options.oversize == "drop" and over_budget(lengths, options).all()):
        return 0
    planner = Planner(lengths, options, replicas, mix=False, accumulation=accumulation, kept=kept, groups=groups)
    return planner.accumulation


def _times_over(budget: object, options: PlanOptions) -> float:
    """How many times `max_tokens` a budget is, on the side where that is most."""
    sides = np.asarray(budget, dtype=np.float64)
    if not np.ndim(options.max_tokens):  # type: ignore[arg-type]
        sides = sides.sum()
    return float(np.max(sides / np.asarray(options.max_tokens)))
