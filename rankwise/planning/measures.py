"""How well batches use the ranks. The same measures serve plans, progress bars and other samplers."""

from dataclasses import dataclass

import numpy as np

from rankwise.planning.arrays import Floats, Ints, ascending, run_starts, sort_exactly
from rankwise.planning.cost import both_sides
from rankwise.planning.plan import EpochPlan


@dataclass(frozen=True)
class Usage:
    """Each array is shaped (steps, ranks), and lengths count both sides."""

    sizes: Ints
    real: Floats  # zero for a filler
    padded: Floats

    @property
    def paid(self) -> float:
        """What the job spends, as every rank waits for the costliest of its step."""
        return float(self.padded.max(axis=1).sum() * self.padded.shape[1])

    @property
    def padding(self) -> float:
        return float(self.padded.sum() - self.real.sum()) / (self.paid or 1)

    @property
    def waiting(self) -> float:
        return (self.paid - float(self.padded.sum())) / (self.paid or 1)

    @property
    def waste(self) -> float:
        return self.padding + self.waiting


def measure(lengths: Floats, members: Ints, bounds: Ints, table: Ints, packed: bool = False) -> Usage:
    """The usage of any batches: `table[step, rank]` is a batch `i`, of `members[bounds[i]:bounds[i + 1]]`."""
    taken, sizes = lengths[members], np.diff(bounds)
    real = both_sides(np.add.reduceat(taken, bounds[:-1]))
    padded = real if packed else sizes * both_sides(np.maximum.reduceat(taken, bounds[:-1]))
    return Usage(sizes[table], real[table], padded[table])


def measure_plan(lengths: Floats, plan: EpochPlan, packed: bool = False) -> Usage:
    usage = measure(lengths, plan.members, plan.bounds, plan.table, packed)
    padded = usage.padded if plan.shapes is None else plan.shapes.prod(axis=1)[plan.table].astype(np.float64)
    return Usage(usage.sizes, np.where(plan.filler, 0, usage.real), padded)


def mates_again(first: Ints, second: Ints) -> float:
    """Of the pairs that share a label in `first`, the share that do in `second`. Labels are per example."""

    def pairs(labels: Ints) -> float:
        counts = np.unique(labels, return_counts=True)[1].astype(np.float64)
        return float(np.sum(counts * (counts - 1)))

    return pairs(first.astype(np.int64) * (int(second.max()) + 1) + second) / max(pairs(first), 1)


def skew(lengths: Floats, plan: EpochPlan, accumulation: int = 1) -> float:
    """How far an optimizer step's lengths are from the epoch's, from 0 (alike) to 1, as a mean over the steps.

    For one step it is the largest gap between the step's and the epoch's cumulative share of tokens by length.
    Two-sided examples count by the sum of their sides, and fillers do not count.

    Args:
        lengths: From `as_lengths`. Give one column of two-sided lengths to measure that side alone.
        plan: The epoch.
        accumulation: The consecutive rows of the plan that make one optimizer step.

    Example:
        skew(lengths, planner.plan(seed=0, epoch=0), planner.accumulation)
    """
    step_of_batch = np.empty(len(plan.bounds) - 1, dtype=np.int64)
    step_of_batch[plan.table] = np.arange(len(plan))[:, None] // accumulation
    step_of_member = np.repeat(step_of_batch, np.diff(plan.bounds))
    real = slice(plan.bounds[plan.fillers], None)
    return skew_of_steps(both_sides(lengths)[plan.members[real]], step_of_member[real])


def skew_of_steps(lengths: Floats, steps: Ints) -> float:
    """The skew of any sampler, given the length and the optimizer step of each example that it gave out."""
    has_tokens = lengths > 0
    if not has_tokens.any():
        return 0.0
    order, lengths = sort_exactly(lengths[has_tokens])
    steps = steps[has_tokens][order]

    # The epoch's share of tokens just below each example's length, and up to and including it.
    shares = np.concatenate([[0], np.cumsum(lengths)]) / lengths.sum()
    ties = np.append(run_starts(lengths), len(lengths))
    epoch_below = np.repeat(shares[ties[:-1]], np.diff(ties))
    epoch_through = np.repeat(shares[ties[1:]], np.diff(ties))

    # The same within each example's own step.
    by_step = ascending(steps)
    lengths = lengths[by_step]
    starts = run_starts(steps[by_step])
    sizes = np.diff(starts, append=len(lengths))
    own_share = lengths / np.repeat(np.add.reduceat(lengths, starts), sizes)
    step_through = np.cumsum(own_share) - np.repeat(np.arange(len(starts)), sizes)
    step_below = step_through - own_share

    gaps = np.maximum(step_through - epoch_through[by_step], epoch_below[by_step] - step_below)
    return float(np.maximum.reduceat(gaps, starts).clip(0).mean())
