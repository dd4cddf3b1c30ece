"""Splits optimizer steps into batches. All steps are worked on at once, a batch at a time.

A step's examples are taken in order, and each batch takes as many as fit. No other split of that order has fewer
batches, and shorter examples never need more. So a count that holds for the longest that a step can be holds in
every epoch.

A split is given by its cuts, shaped (steps, batches + 1): where each batch begins, and where the last ends.
"""

import numpy as np

from rankwise.planning.arrays import Floats, Ints
from rankwise.planning.capacity import Capacity

# The search for the cheapest split stops this close to it.
_PRECISION = 1.003


def fewest_batches(capacity: Capacity, bounds: Ints) -> Ints:
    """The fewest batches within the limits for each step, whose examples are between two of `bounds`."""
    positions, stops = bounds[:-1].copy(), bounds[1:]
    counts = np.zeros(len(stops), dtype=np.int64)
    while len(unfinished := np.flatnonzero(positions < stops)):
        starts = positions[unfinished]
        sizes = capacity.sizes(starts, stops[unfinished] - starts, np.full(len(starts), np.inf))
        positions[unfinished] += np.maximum(sizes, 1)
        counts[unfinished] += 1
    return counts


def split_steps(capacity: Capacity, bounds: Ints, replicas: int, accumulation: int, parts: int) -> Ints:
    """The cuts of each step into `replicas * accumulation` batches, at which the ranks pay least.

    Batches are empty only where a step has too few examples. A step was made of `parts` tight parts.
    """
    starts, stops = bounds[:-1], bounds[1:]
    count = replicas * accumulation
    cuts = _level_cuts(capacity, starts, stops, count)
    if (cuts[:, -1] < stops).any():
        raise RuntimeError("An optimizer step does not fit the batches planned for it. This is a bug in rankwise.")

    # Batches of one cost must straddle parts, which pads. Rows may differ in cost, though. So it can be cheaper
    # to fill whole rows with whole parts, and to split only the parts that are left over.
    whole = parts - parts % replicas
    if not 0 < whole < parts < count:
        return cuts
    by_part = _level_cuts(capacity, starts, stops, parts)
    rest = _level_cuts(capacity, by_part[:, whole], stops, count - whole)
    other_cuts = np.hstack([by_part[:, :whole], rest])
    is_complete = rest[:, -1] == stops
    has_no_more_fillers = _empty_batches(other_cuts) <= _empty_batches(cuts)
    is_cheaper = paid_costs(capacity, other_cuts, replicas) < paid_costs(capacity, cuts, replicas)
    return np.where((is_complete & has_no_more_fillers & is_cheaper)[:, None], other_cuts, cuts)


def batch_costs(capacity: Capacity, cuts: Ints) -> Floats:
    starts = np.minimum(cuts[:, :-1], len(capacity.costs) - 1)
    return capacity.batch_costs(starts, np.diff(cuts, axis=1))


def paid_costs(capacity: Capacity, cuts: Ints, replicas: int) -> Floats:
    """What each step costs all ranks, if batches of like cost share a row and ranks wait for its costliest."""
    costs = np.sort(batch_costs(capacity, cuts), axis=1)
    return costs[:, replicas - 1 :: replicas].sum(axis=1) * replicas


def _empty_batches(cuts: Ints) -> Ints:
    return np.count_nonzero(np.diff(cuts, axis=1) == 0, axis=1)


def _level_cuts(capacity: Capacity, starts: Ints, stops: Ints, count: int) -> Ints:
    """The cuts into `count` batches whose costliest is cheapest. They end early for a step that needs more."""
    best = _cuts_at(capacity, starts, stops, count, np.full(len(starts), np.inf))
    if count == 1:
        return best
    high = batch_costs(capacity, best).max(axis=1)
    low = capacity.total_costs(starts, stops) / count
    searching = np.flatnonzero((best[:, -1] == stops) & (high > low * _PRECISION) & (low > 0))
    while len(searching):
        targets = np.sqrt(low[searching] * high[searching])
        cuts = _cuts_at(capacity, starts[searching], stops[searching], count, targets)
        fits = cuts[:, -1] == stops[searching]
        best[searching[fits]] = cuts[fits]
        high[searching[fits]] = targets[fits]
        low[searching[~fits]] = targets[~fits]
        searching = searching[high[searching] > low[searching] * _PRECISION]
    return best


def _cuts_at(capacity: Capacity, starts: Ints, stops: Ints, count: int, targets: Floats) -> Ints:
    """Fills `count` batches in turn, each up to its step's target cost, but with at least one example."""
    cuts = np.empty((count + 1, len(starts)), dtype=np.int64)
    cuts[0] = starts
    last = len(capacity.costs) - 1
    for batch in range(count):
        left = stops - cuts[batch]
        later_batches = count - batch - 1  # each needs an example too
        sizes = capacity.sizes(np.minimum(cuts[batch], last), left - later_batches, targets)
        cuts[batch + 1] = cuts[batch] + np.minimum(np.maximum(sizes, 1), left)
    return cuts.T
