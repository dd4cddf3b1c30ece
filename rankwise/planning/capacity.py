"""How many examples, taken in order from a given position, fit one batch. There is a class for each kind of batch.

Every method works on many positions at once, one for each optimizer step.
"""

from abc import ABC, abstractmethod

import numpy as np

from rankwise.planning.arrays import Floats, Ints, bounds_of, ranges, run_starts
from rankwise.planning.cost import budgeted_costs, example_costs, size_limits, whole_costs
from rankwise.planning.options import Buckets, FixedShapes, PlanOptions


class Capacity(ABC):
    """`costs` are the examples' own, and `cost_before[i]` is the sum of those before position `i`."""

    def __init__(self, lengths: Floats, options: PlanOptions) -> None:
        costs = example_costs(lengths, options)
        # Empty examples cost a little, so that they too are shared out among the batches.
        self.costs = costs if costs.all() else np.maximum(costs, (costs.max() or 1) * 1e-6)
        self.cost_before = np.zeros(len(costs) + 1)
        np.cumsum(self.costs, out=self.cost_before[1:])

    @abstractmethod
    def sizes(self, starts: Ints, most: Ints, targets: Floats) -> Ints:
        """The most examples from each of `starts` that are within the budget, `most`, and a cost of `targets`."""

    @abstractmethod
    def batch_costs(self, starts: Ints, sizes: Ints) -> Floats:
        """What the batches of `sizes` examples from `starts` cost, padding counted."""


class SortedCapacity(Capacity):
    """Padded batches of one-sided lengths, which fall within each step: the first example sets a batch's size."""

    def __init__(self, lengths: Floats, options: PlanOptions, edges: Floats | None) -> None:
        self.lengths = lengths if edges is None else edges[np.searchsorted(edges[:-1], lengths)]
        super().__init__(self.lengths, options)
        # Equal lengths are neighbours, and each run of them is worked out once.
        firsts = run_starts(self.lengths)
        self.limits = np.repeat(size_limits(self.lengths[firsts], options), np.diff(firsts, append=len(lengths)))
        if isinstance(options.buckets, FixedShapes):
            self.limits -= self.limits % options.buckets.batch_multiple
        if isinstance(options.buckets, Buckets):
            self._keep_to_buckets(options.buckets)

    def _keep_to_buckets(self, buckets: Buckets) -> None:
        bucket = np.searchsorted(buckets.edges[:-1], self.lengths)
        ends = np.append(run_starts(bucket), len(bucket))
        left_in_bucket = np.repeat(ends[1:], np.diff(ends)) - np.arange(len(bucket))
        self.limits = np.minimum(self.limits, left_in_bucket)
        if buckets.batch_size is not None:
            self.limits = np.minimum(self.limits, np.asarray(buckets.batch_size)[bucket])

    def sizes(self, starts: Ints, most: Ints, targets: Floats) -> Ints:
        affordable = np.minimum(targets / self.costs[starts], most).astype(np.int64)
        return np.minimum(affordable, self.limits[starts])

    def batch_costs(self, starts: Ints, sizes: Ints) -> Floats:
        return sizes * self.costs[starts]


class TwoSidedCapacity(Capacity):
    """Padded batches of two-sided lengths. No order falls on both sides, so any example may raise the padding."""

    def __init__(self, lengths: Floats, options: PlanOptions) -> None:
        self._lengths = lengths
        self._options = options
        self._limits = size_limits(lengths, options)
        super().__init__(lengths, options)
        self._side_costs = [example_costs(np.ascontiguousarray(side), options) for side in lengths.T]

    def sizes(self, starts: Ints, most: Ints, targets: Floats) -> Ints:
        most = np.minimum(most, self._limits[starts])
        most = np.minimum(most, targets / self.costs[starts]).astype(np.int64)
        counts = np.arange(1, most.max() + 1)
        window = np.minimum(starts[:, None] + counts - 1, len(self.costs) - 1)
        first, second = (np.maximum.accumulate(side[window], axis=1) for side in self._side_costs)
        padded = counts * (first + second)
        fits = padded <= targets[:, None]
        budget = self._options.max_tokens
        if isinstance(budget, tuple):
            fits &= (counts * first <= budget[0]) & (counts * second <= budget[1])
        else:
            fits &= padded <= budget
        return np.minimum(fits.sum(axis=1), most)

    def batch_costs(self, starts: Ints, sizes: Ints) -> Floats:
        counts = np.maximum(sizes, 1).ravel()
        positions = ranges(starts.ravel(), counts)
        firsts = np.cumsum(counts) - counts
        longest = sum(np.maximum.reduceat(side[positions], firsts) for side in self._side_costs)
        return sizes * np.reshape(longest, sizes.shape)


class PackedCapacity(Capacity):
    """Packed batches, which cost the sum of their examples."""

    def __init__(self, lengths: Floats, options: PlanOptions) -> None:
        costs, budgets, _ = whole_costs(budgeted_costs(lengths, options), options.max_tokens)
        self._budgets = np.atleast_1d(budgets)
        self._loads_before = [bounds_of(side) for side in costs.reshape(len(lengths), -1).T]
        self._limit = options.max_batch_size or len(lengths)
        super().__init__(lengths, options)

    def sizes(self, starts: Ints, most: Ints, targets: Floats) -> Ints:
        stops = np.searchsorted(self.cost_before, self.cost_before[starts] + targets, side="right")
        for before, budget in zip(self._loads_before, self._budgets, strict=True):
            stops = np.minimum(stops, np.searchsorted(before, before[starts] + budget, side="right"))
        return np.minimum(stops - 1 - starts, np.minimum(most, self._limit))

    def batch_costs(self, starts: Ints, sizes: Ints) -> Floats:
        return self.cost_before[starts + sizes] - self.cost_before[starts]


def needs_sorting(lengths: Floats, options: PlanOptions) -> bool:
    return lengths.ndim == 1 and not options.packed


def capacity_for(lengths: Floats, options: PlanOptions, edges: Floats | None) -> Capacity:
    """`edges` are the padded lengths, where shapes are fixed."""
    if needs_sorting(lengths, options):
        return SortedCapacity(lengths, options, edges)
    if options.packed:
        return PackedCapacity(lengths, options)
    return TwoSidedCapacity(lengths, options)
