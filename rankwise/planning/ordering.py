"""Deals batches to rows and ranks."""

import numpy as np

from rankwise.planning.arrays import Floats, Ints, ascending
from rankwise.planning.batches import Batches
from rankwise.planning.cost import both_sides
from rankwise.planning.options import PlanOptions
from rankwise.planning.seeds import shared_stream
from rankwise.planning.strata import spread_out, stratified_rows

# Batches whose costs are within this share count as equally costly.
_TIER_WIDTH = 0.005


def arrange(
    batches: Batches,
    lengths: Floats,
    options: PlanOptions,
    replicas: int,
    accumulation: int,
    rng: np.random.Generator,
) -> tuple[Ints, Ints]:
    """The batch of each row and rank, and each row's tier: a rank may reorder its batches within a tier."""
    count, sizes = len(batches.cost), np.diff(batches.bounds)
    ids, kinds = np.arange(count), [batches.cost, sizes]
    if options.order == "fixed":
        longest = longest_in(batches, lengths)
        ids = ids if options.packed else ascending(longest)
    rows = ids.reshape(-1, replicas)
    if options.order == "fixed":
        rows, tiers = rows[ascending(longest[rows].max(axis=1))], np.arange(len(rows))
    elif options.mixes_lengths and batches.longest is not None:
        rows = stratified_rows(both_sides(batches.longest), replicas)
        rows, tiers = rows[spread_out(len(rows), rng)], np.arange(len(rows))
    else:
        tiers, steps = _tiers(rows, [*kinds, np.arange(count) < batches.fillers]), rng.permutation(len(rows))
        rows, tiers = rows[steps], tiers[steps]
    if options.costliest_first:
        first = np.flatnonzero(np.isin(rows, costliest(batches, lengths)).any(axis=1))
        first = first[ascending(batches.cost[rows[first]].max(axis=1))[::-1]]
        tiers[first] = len(rows) + np.arange(len(first))
        steps = np.concatenate([first, np.delete(np.arange(len(rows)), first)])
        rows, tiers = rows[steps], tiers[steps]
    return rng.permuted(rows, axis=1), tiers


def stratified_order(lengths: Floats, costs: Floats, rank: int, replicas: int, seed: int, epoch: int = 0) -> Ints:
    """The order in which one rank takes batches that it cut alone, so that each row spans all lengths.

    It is for ranks that each hold a like sample of the data, cut into the same number of batches. Each calls
    with its own batches, and they need no communication.

    Args:
        lengths: The padded length of each of this rank's batches, with both sides summed; 0 for a filler.
        costs: What each of them costs; 0 for a filler.
        rank: This dataloader rank.
        replicas: The number of dataloader ranks.
        seed: The same on all ranks.
        epoch: The same on all ranks, and different for each buffer.

    Example:
        ordered = [batches[index] for index in stratified_order(lengths, costs, rank, replicas, seed=0)]
    """
    count = len(lengths)
    rng = shared_stream(seed, epoch)
    places = np.arange(count)
    places = ascending(places * replicas % max(count, 1) + rng.random(count) / 2)[spread_out(count, rng)]
    return ascending(lengths)[(places + rank * count // replicas) % max(count, 1)]


def cost_tiers(costs: Floats) -> Floats:
    return np.floor(np.log(np.maximum(costs, 1e-300)) / _TIER_WIDTH)


def longest_in(batches: Batches, lengths: Floats) -> Floats:
    return both_sides(np.maximum.reduceat(lengths[batches.members], batches.bounds[:-1]))


def costliest(batches: Batches, lengths: Floats) -> Ints:
    """The batches most likely to run out of memory: by cost, by attention, by length and by examples."""
    sizes, longest = np.diff(batches.bounds), longest_in(batches, lengths)
    filled = np.add.reduceat(both_sides(lengths)[batches.members], batches.bounds[:-1])
    scores = (batches.cost + filled * 1e-6, filled * longest, longest, sizes)
    return np.unique([score.argmax() for score in scores])


def _tiers(rows: Ints, kinds: list[np.ndarray]) -> Ints:
    """Numbers runs of steps in which all batches are of one kind."""
    joined = np.ones(len(rows), dtype=bool)
    for kind in kinds:
        low, high = kind[rows].min(axis=1), kind[rows].max(axis=1)
        joined[1:] &= (low[1:] == high[:-1]) & (high[1:] == low[:-1])
    return np.cumsum(~joined)
