"""Deals batches to steps and ranks."""

import numpy as np

from rankwise.planning.arrays import Floats, Ints, ascending
from rankwise.planning.batches import Batches
from rankwise.planning.cost import both_sides
from rankwise.planning.options import PlanOptions

# Under per-rank order, batches whose costs are within this share may trade places.
_TIER_WIDTH = 0.005


def arrange(
    batches: Batches,
    lengths: Floats,
    fillers: int,
    options: PlanOptions,
    replicas: int,
    rng: np.random.Generator,
) -> tuple[Ints, Ints]:
    """The batch of each step and rank, and each step's tier: a rank may reorder its batches within a tier.

    The first `fillers` batches are fillers, which stay together in one step.
    """
    count, sizes = len(batches.cost), np.diff(batches.bounds)
    ids, kinds = np.arange(count), [batches.cost, sizes]
    if options.order == "per_rank":
        ids[fillers:] = fillers + rng.permutation(count - fillers)
        ids[fillers:] = ids[fillers:][ascending(batches.cost[ids[fillers:]])]
        kinds = [cost_tiers(batches.cost)]
    elif options.order == "fixed":
        longest = longest_in(batches, lengths)
        ids = ids if options.packed else ascending(longest)
    rows = ids.reshape(-1, replicas)
    if options.order == "fixed":
        rows, tiers = rows[ascending(longest[rows].max(axis=1))], np.arange(len(rows))
    else:
        tiers, steps = _tiers(rows, [*kinds, np.arange(count) < fillers]), rng.permutation(len(rows))
        rows, tiers = rows[steps], tiers[steps]
    if options.costliest_first:
        first = np.flatnonzero(np.isin(rows, costliest(batches, lengths)).any(axis=1))
        first = first[ascending(batches.cost[rows[first]].max(axis=1))[::-1]]
        tiers[first] = len(rows) + np.arange(len(first))
        steps = np.concatenate([first, np.delete(np.arange(len(rows)), first)])
        rows, tiers = rows[steps], tiers[steps]
    return rng.permuted(rows, axis=1), tiers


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
