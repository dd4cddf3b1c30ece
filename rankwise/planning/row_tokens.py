"""Keeps each row within a number of tokens, where its batches were cut to equal times and not to equal tokens.

Batches are runs of the sorted examples. So one can give up an example to any other and both stay tight in length: the
borders between them just move by one. Examples move only within a stratum, which keeps the other borders still.
"""

import numpy as np

from rankwise.planning.arrays import Floats, Ints, ascending, bounds_of
from rankwise.planning.cost import both_sides
from rankwise.planning.length_bins import LengthBins

_MOST_ROUNDS = 24
_MOVES_A_BATCH = 48  # larger batches give up several examples at a time


def bounds_within(bins: LengthBins, bounds: Ints, rows: Ints, row_tokens: float) -> Ints | None:
    """New bounds under which none of `rows` has more than `row_tokens` padded tokens, or None if none are found."""
    sizes = np.diff(bounds)
    for _ in range(_MOST_ROUNDS):
        # Moving borders changes the batches' lengths a little, so they are looked up again until all holds.
        top_bins = bins.highest_in(bounds_of(sizes))[rows]
        lengths, costs, limits = both_sides(bins.longest)[top_bins], bins.cost[top_bins], bins.limit[top_bins]
        row_sizes = sizes[rows]
        if np.all((row_sizes * lengths).sum(axis=1) <= row_tokens):
            return bounds_of(sizes) if np.all(row_sizes <= limits) else None
        if not _relieve(row_sizes, lengths, costs, limits, row_tokens):
            return None
        sizes[rows] = row_sizes
    return None


def _relieve(sizes: Ints, lengths: Floats, costs: Floats, limits: Ints, row_tokens: float) -> bool:
    """Changes `sizes` until no row is over, and says whether it got there. The arrays are shaped (rows, strata)."""
    moved = np.maximum(sizes.mean(axis=0) // _MOVES_A_BATCH, 1).astype(np.int64)  # at a time, in each stratum
    has_takers = np.ones(sizes.shape[1], dtype=bool)
    rooms = row_tokens - (sizes * lengths).sum(axis=1)
    while len(over := np.flatnonzero(rooms < 0)):
        # A row gives from the batch that the others wait for.
        times = np.where((sizes[over] > moved) & has_takers, sizes[over] * costs[over], -1)
        if times.max(axis=1).min() < 0:
            return False
        strata = times.argmax(axis=1)
        row_times = (sizes * costs).max(axis=1)
        for stratum in np.unique(strata):
            size, length, count = sizes[:, stratum], lengths[:, stratum], moved[stratum]
            takers = np.flatnonzero((rooms >= count * length) & (size + count <= limits[:, stratum]))
            delays = np.maximum((size[takers] + count) * costs[takers, stratum] - row_times[takers], 0)
            givers = over[strata == stratum][: len(takers)]
            takers = takers[ascending(delays / rooms[takers].clip(1e-9))[: len(givers)]]
            has_takers[stratum] = len(takers) > 0
            size[givers] -= count
            size[takers] += count
            rooms[givers] += count * length[givers]
            rooms[takers] -= count * length[takers]
    return True
