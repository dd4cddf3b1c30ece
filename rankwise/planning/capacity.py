"""How many examples, taken in order from a given position, fit one batch.

Every method works on many positions at once, one for each optimizer step.
"""

import numpy as np

from rankwise.planning.arrays import Floats, Ints, bounds_of, ranges, run_starts, sort_within_groups
from rankwise.planning.cost import bucket_size_limits, budgeted_costs, example_costs, size_limits, whole_costs
from rankwise.planning.options import Buckets, PlanOptions


class Capacity:
    """The limits on batches that are cut from examples in the order of `cutting_order`.

    Args:
        lengths: The examples' lengths, in that order.
        groups: Their groups, if they have any.
        options: The limits.
        edges: The padded lengths, where shapes are fixed.

    Attributes:
        costs: Each example's time.
    """

    def __init__(self, lengths: Floats, groups: Ints | None, options: PlanOptions, edges: Floats | None) -> None:
        self._lengths = lengths if edges is None else edges[np.searchsorted(edges[:-1], lengths)]
        self._options = options
        costs = example_costs(self._lengths, options)
        # Empty examples cost a little, so that they too are shared out among the batches.
        self._least_cost = (costs.max() or 1) * 1e-6
        self.costs = np.maximum(costs, self._least_cost)

        # No batch goes on past the end of a group or of a bucket.
        kinds = [] if groups is None else [groups]
        if isinstance(options.buckets, Buckets):
            kinds.append(np.searchsorted(options.buckets.edges[:-1], lengths))
        self._ends = np.append(run_starts(*kinds) if kinds else 0, len(lengths))
        if options.packed:
            self._cost_before = np.append(0, np.cumsum(self.costs))
            loads, budgets, _ = whole_costs(budgeted_costs(lengths, options), options.max_tokens)
            self._budgets = np.atleast_1d(budgets)
            self._loads_before = [bounds_of(side) for side in loads.reshape(len(lengths), -1).T]

    def sizes(self, starts: Ints, most: Ints, targets: Floats) -> Ints:
        """The most examples from each of `starts` that are within the limits, `most`, and a time of `targets`."""
        most = np.minimum(most, self._ends[np.searchsorted(self._ends, starts, side="right")] - starts)
        if self._options.packed:
            return np.minimum(self._packed_sizes(starts, targets), most)
        limits = bucket_size_limits(self._lengths[starts], self._options)
        sizes = np.minimum(targets / self.costs[starts], np.minimum(most, limits)).astype(np.int64)
        # With one side the lengths fall, so the first example sets a batch's size.
        return sizes if self._lengths.ndim == 1 else self._sizes_as_padding_grows(starts, sizes, targets)

    def batch_costs(self, starts: Ints, sizes: Ints) -> Floats:
        """The time of the batches of `sizes` examples from `starts`, padding counted."""
        if self._options.packed:
            return self._cost_before[starts + sizes] - self._cost_before[starts]
        if self._lengths.ndim == 1:
            return self.costs[starts] * sizes
        counts = np.maximum(sizes, 1).ravel()
        longest = np.maximum.reduceat(self._lengths[ranges(starts.ravel(), counts)], bounds_of(counts)[:-1])
        return sizes * self._padded_costs(longest).reshape(sizes.shape)

    def total_costs(self, starts: Ints, stops: Ints) -> Floats:
        """The time of the examples from each of `starts`, which rise, to its stop, with no padding."""
        if self._options.packed:
            return self._cost_before[stops] - self._cost_before[starts]
        totals = np.add.reduceat(np.append(self.costs, 0), np.stack([starts, stops], axis=1).ravel())[::2]
        return np.where(starts < stops, totals, 0)

    def _packed_sizes(self, starts: Ints, targets: Floats) -> Ints:
        stops = np.searchsorted(self._cost_before, self._cost_before[starts] + targets, side="right")
        for before, budget in zip(self._loads_before, self._budgets, strict=True):
            stops = np.minimum(stops, np.searchsorted(before, before[starts] + budget, side="right"))
        return np.minimum(stops - 1 - starts, self._options.max_batch_size or len(self.costs))

    def _sizes_as_padding_grows(self, starts: Ints, most: Ints, targets: Floats) -> Ints:
        """No order falls on several sides at once, so any example may raise a batch's padding."""
        counts = np.arange(1, max(1, most.max()) + 1)
        window = np.minimum(starts[:, None] + counts - 1, len(self.costs) - 1)
        longest = np.maximum.accumulate(self._lengths[window], axis=1).reshape(window.size, -1)
        fits = counts <= size_limits(longest, self._options).reshape(window.shape)
        fits &= counts * self._padded_costs(longest).reshape(window.shape) <= targets[:, None]
        return np.minimum(fits.sum(axis=1), most)

    def _padded_costs(self, longest: Floats) -> Floats:
        return np.maximum(example_costs(longest, self._options), self._least_cost)


def is_cut_by_length(lengths: Floats, options: PlanOptions) -> bool:
    """Whether a step's examples are sorted before they are cut. Others stay in the order of the step's parts."""
    return lengths.ndim == 1 and not options.packed


def cutting_order(lengths: Floats, groups: Ints | None, bounds: Ints, options: PlanOptions) -> Ints | slice:
    """The order in which batches are cut from each step, whose examples come group by group."""
    if not is_cut_by_length(lengths, options):
        return slice(None)
    order = sort_within_groups(lengths, bounds if groups is None else np.union1d(bounds, run_starts(groups)))
    return order.astype(np.intp)  # once, and not in each of its uses
