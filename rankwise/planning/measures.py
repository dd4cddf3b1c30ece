"""How well batches use the ranks. The same measures serve plans, progress bars and other samplers."""

from dataclasses import dataclass

import numpy as np

from rankwise.planning.arrays import Floats, Ints, ascending, run_starts, sort_exactly
from rankwise.planning.cost import both_sides
from rankwise.planning.plan import EpochPlan


@dataclass(frozen=True)
class Usage:
    """What each batch holds and costs. Each array is shaped (rows, ranks), and lengths count both sides."""

    sizes: Ints
    real: Floats  # zero for a filler
    padded: Floats

    @property
    def paid(self) -> float:
        """What the job spends, as every rank waits for the costliest of its row."""
        return float(self.padded.max(axis=1).sum() * self.padded.shape[1])

    @property
    def padding(self) -> float:
        """The share of what is paid that goes to padding and fillers."""
        return float(self.padded.sum() - self.real.sum()) / (self.paid or 1)

    @property
    def waiting(self) -> float:
        """The share of what is paid that ranks spend waiting."""
        return (self.paid - float(self.padded.sum())) / (self.paid or 1)

    @property
    def waste(self) -> float:
        return self.padding + self.waiting


def measure(lengths: Floats, members: Ints, bounds: Ints, table: Ints, packed: bool = False) -> Usage:
    """The usage of any batches: `table[row, rank]` is a batch `i`, of `members[bounds[i]:bounds[i + 1]]`."""
    member_lengths = lengths[members]
    sizes = np.diff(bounds)
    real = both_sides(np.add.reduceat(member_lengths, bounds[:-1]))
    if packed:
        return Usage(sizes[table], real[table], real[table])
    padded = sizes * both_sides(np.maximum.reduceat(member_lengths, bounds[:-1]))
    return Usage(sizes[table], real[table], padded[table])


def measure_plan(lengths: Floats, plan: EpochPlan, packed: bool = False) -> Usage:
    """The usage of a plan's batches. A batch of a fixed shape costs that shape, however few examples it holds."""
    usage = measure(lengths, plan.members, plan.bounds, plan.table, packed=packed)
    padded = usage.padded
    if plan.shapes is not None:
        padded = plan.shapes.prod(axis=1)[plan.table].astype(np.float64)
    real = np.where(plan.filler, 0, usage.real)
    return Usage(usage.sizes, real, padded)


def mates_again(first: Ints, second: Ints) -> float:
    """Of the pairs that share a label in `first`, the share that do in `second`. Labels are per example."""

    def pairs(labels: Ints) -> float:
        _, counts = np.unique(labels, return_counts=True)
        return float(np.sum(counts * (counts - 1.0)))

    both_labels = first.astype(np.int64) * (int(second.max()) + 1) + second
    return pairs(both_labels) / max(pairs(first), 1)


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


def skew_of_steps(lengths: Floats, steps: Ints, counts: Ints | None = None) -> float:
    """The skew of any sampler, given the length and the optimizer step of each example that it gave out.

    With `counts`, each entry stands for so many examples.
    """
    has_tokens = lengths > 0
    if not has_tokens.any():
        return 0.0
    order, lengths = sort_exactly(lengths[has_tokens])
    steps = steps[has_tokens][order]
    tokens = lengths if counts is None else lengths * counts[has_tokens][order]

    # The epoch's share of tokens just below each example's length, and up to and including it.
    shares = np.concatenate([[0], np.cumsum(tokens)]) / tokens.sum()
    ties = np.append(run_starts(lengths), len(lengths))
    epoch_below = np.repeat(shares[ties[:-1]], np.diff(ties))
    epoch_through = np.repeat(shares[ties[1:]], np.diff(ties))

    # The same within each example's own step.
    by_step = ascending(steps)
    tokens = tokens[by_step]
    starts = run_starts(steps[by_step])
    sizes = np.diff(starts, append=len(lengths))
    own_share = tokens / np.repeat(np.add.reduceat(tokens, starts), sizes)
    step_through = np.cumsum(own_share) - np.repeat(np.arange(len(starts)), sizes)
    step_below = step_through - own_share

    gaps = np.maximum(step_through - epoch_through[by_step], epoch_below[by_step] - step_below)
    return float(np.maximum.reduceat(gaps, starts).clip(0).mean())
