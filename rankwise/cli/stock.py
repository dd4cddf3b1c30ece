"""What `DistributedSampler` and a fixed batch size would do with the same examples."""

from dataclasses import dataclass

import numpy as np

from rankwise.planning import PlanOptions, Usage, measure
from rankwise.planning.arrays import Floats, Ints, divide_up
from rankwise.planning.cost import both_sides, size_limits
from rankwise.planning.measures import skew_of_steps


@dataclass(frozen=True)
class StockEpoch:
    lengths: Floats
    dealt: Ints  # each rank's examples, shaped (examples of a rank, ranks)
    batch_size: int

    @property
    def rows(self) -> int:
        return divide_up(len(self.dealt), self.batch_size)

    def usage(self) -> Usage:
        per_rank, ranks = self.dealt.shape
        own_starts = np.arange(0, per_rank, self.batch_size)
        starts = np.arange(ranks)[:, None] * per_rank + own_starts
        table = np.arange(starts.size).reshape(ranks, -1).T
        usage = measure(self.lengths, self.dealt.T.ravel(), np.append(starts, self.dealt.size), table)

        # The last ranks end on a repeated example, which is work done in vain.
        repeats = self.dealt.size - len(self.lengths)
        repeating_ranks = slice(ranks - repeats, ranks)
        usage.real[-1, repeating_ranks] -= both_sides(self.lengths[self.dealt[-1, repeating_ranks]])
        return usage

    def skew(self, accumulation: int) -> float:
        examples = self.dealt.ravel()
        examples_a_step = self.dealt.shape[1] * self.batch_size * accumulation
        steps = np.arange(len(examples)) // min(examples_a_step, len(examples))
        return skew_of_steps(both_sides(self.lengths)[examples], steps)


def stock_epoch(lengths: Floats, options: PlanOptions, ranks: int, seed: int) -> StockEpoch:
    """Shuffled padded batches of the largest size that is safe for the budget."""
    longest = lengths.max(axis=0, keepdims=True)
    batch_size = int(size_limits(longest, options)[0])
    order = np.arange(len(lengths))
    if options.shuffle:
        np.random.default_rng(seed).shuffle(order)
    # The sampler repeats its first examples until the ranks have as many each, and deals them in turn.
    dealt = np.resize(order, (divide_up(len(order), ranks), ranks))
    return StockEpoch(lengths, dealt, batch_size)
