"""Bucket edges that pad least."""

import numpy as np

from rankwise.planning.arrays import Floats, run_starts
from rankwise.planning.cost import example_costs
from rankwise.planning.options import PlanOptions


def least_padding_edges(lengths: Floats, count: int, options: PlanOptions, candidates: int = 1024) -> Floats:
    """At most `count` of the lengths, such that padding each example to the next one costs least.

    Exact up to `candidates` distinct lengths; above that, the best choice among as many spread-out ones.
    """
    ordered = np.sort(lengths)
    edges = ordered[run_starts(ordered)]
    if len(edges) <= count or count == 1:
        return edges[-count:]
    if len(edges) > candidates:
        by_share = ordered[np.linspace(0, len(ordered) - 1, candidates // 2).astype(np.int64)]
        by_length = edges[np.searchsorted(edges, np.linspace(edges[0], edges[-1], candidates // 2))]
        edges = np.union1d(by_share, by_length)
    below = np.searchsorted(ordered, edges, side="right")
    costs = example_costs(edges, options)
    # bucket[j, i] is the cost of the examples above edge i when they are padded to edge j.
    bucket = (below[:, None] - below[None, :]) * costs[:, None]
    bucket[np.triu_indices(len(edges), 1)] = np.inf

    # best[j] is the least cost of the examples up to edge j, with one more edge allowed in each round.
    best = below * costs
    lower_edges = []
    for _ in range(min(count, len(edges)) - 1):
        totals = bucket + best
        lower_edges.append(totals.argmin(axis=1))
        best = totals.min(axis=1)

    chosen = [len(edges) - 1]
    for lower_edge in reversed(lower_edges):
        chosen.append(lower_edge[chosen[-1]])
    return edges[np.unique(chosen)]
