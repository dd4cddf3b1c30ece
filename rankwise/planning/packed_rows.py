"""Makes rows of packs that are as alike in work as a fair step allows.

A pack of many examples spans all lengths by itself. Packs of a few do not, and a row then takes them from several
strata.
"""

import numpy as np

from rankwise.planning.arrays import Floats, Ints, ascending, bounds_of, group_numbers, ranges
from rankwise.planning.measures import skew_of_steps
from rankwise.planning.strata import FAIR_STRATA, Strata

_MOST_SKEW = 0.11
_MOST_WAITING = 0.08  # that strata may add, where packs differ much in load
_SAMPLED_ROWS = 48
_SAMPLED_EXAMPLES = 16_000


def fair_rows(costs: Floats, sizes: Ints, work: Floats, replicas: int) -> Ints:
    """The packs of each row, from the rows of the shortest examples up.

    `costs` are the examples', pack after pack, and `sizes` says how many each pack has.
    """
    starts = bounds_of(sizes)[:-1]
    loads = np.add.reduceat(costs, starts)
    # The mean, over a pack's tokens, of the cost of the example that each is in.
    usual_cost = np.add.reduceat(costs * costs, starts) / np.maximum(loads, 1e-300)

    def rows_of(packs: Ints, width: int, strata: int) -> Ints:
        dealer = Strata.of_one_kind(len(packs) // width, width, strata)
        (rows,) = dealer.deal(usual_cost[packs], work[packs])
        return packs[rows]

    # The fewest strata that are fair are found on a sample, in rows as wide as a fair step is.
    affordable = _SAMPLED_EXAMPLES * len(sizes) // len(costs)
    sampled_rows = min(min(len(sizes), affordable) // FAIR_STRATA, _SAMPLED_ROWS)
    picks = np.linspace(0, len(sizes) - 1, sampled_rows * FAIR_STRATA).astype(np.int64)
    sample = ascending(usual_cost)[picks]

    def skew_with(strata: int) -> float:
        packs = rows_of(sample, FAIR_STRATA, strata).ravel()
        row_of_example = group_numbers(bounds_of(sizes[packs])[::FAIR_STRATA])
        return skew_of_steps(costs[ranges(starts[packs], sizes[packs])], row_of_example)

    def paid_with(strata: int) -> float:
        return float(loads[rows_of(sample, FAIR_STRATA, strata)].max(axis=1).sum())

    strata = 1
    while sampled_rows and strata < FAIR_STRATA and skew_with(strata) > _MOST_SKEW:
        if paid_with(2 * strata) > paid_with(1) * (1 + _MOST_WAITING):
            break
        strata *= 2

    rows = rows_of(np.arange(len(sizes)), replicas, strata)
    return rows[ascending(usual_cost[rows].mean(axis=1))]
