"""Makes rows that span all lengths, out of batches that are each tight in length.

The batches, sorted by length, are divided into strata. A row takes batches from several strata, and within each it
takes those of the same rank in cost, so that no dataloader rank waits long. Where a row is too narrow to span all
lengths alone, there are several kinds of row, which draw on different strata and take turns.
"""

from dataclasses import dataclass

import numpy as np

from rankwise.planning.arrays import Floats, Ints, ascending, bounds_of, divide_up, sort_within_groups
from rankwise.planning.cost import both_sides
from rankwise.planning.measures import skew_of_steps

# A step with a batch from each of eight strata has a skew of about 0.11, near that of random examples.
FAIR_STRATA = 8
# More strata than this add little fairness, and make it harder to match costs.
MOST_STRATA = 12
_GOLDEN_RATIO = (5**0.5 - 1) / 2
# The shortest batches of rows whose costs are within this share may trade places.
_TRADE_WIDTH = 0.002
_NEIGHBOURS_IN_COST = 8
# Above this share of waiting, fairness is weighed against it: a skew of 1 is taken to need 15% more data.
_MOST_WAITING = 0.2
_DATA_LOST_TO_SKEW = 0.15
_LESS_THAN_AT_RANDOM = 0.95
_OUTLIER = 1.25  # times the cost of the mean batch
_OUTLIERS_TOGETHER = (2, 3)
_COST_BANDS = (2, 4, 8, 16, 48, 128)


@dataclass(frozen=True)
class Strata:
    """Which strata make which rows. Each kind of row has a stratum of its own for each of `widths`."""

    widths: Ints  # how many of a row's batches come from each of its strata, from the shortest up
    rows: Ints  # how many rows there are of each kind
    banded: bool  # whether the strata of one kind are neighbours in length, or spread over all lengths

    @classmethod
    def spanning(cls, rows: int, replicas: int) -> "Strata":
        """Every row spans all lengths, as finely as its ranks allow."""
        kinds = 1 if replicas >= FAIR_STRATA else min(rows, divide_up(MOST_STRATA, replicas))
        return cls(even_split(replicas, min(replicas, MOST_STRATA)), even_split(rows, kinds), banded=False)

    @classmethod
    def in_bands(cls, rows: int, replicas: int, accumulation: int) -> "Strata":
        """Each row of an optimizer step holds one band of lengths, and the step spans them all."""
        kinds = min(rows, accumulation)
        counts = np.full(kinds, rows // kinds)
        counts[band_order(kinds)[: rows % kinds]] += 1  # the bands of an epoch's short last step
        strata_a_row = min(replicas, divide_up(FAIR_STRATA, kinds))
        return cls(even_split(replicas, strata_a_row), counts, banded=True)

    @classmethod
    def of_one_kind(cls, rows: int, replicas: int, most_strata: int) -> "Strata":
        return cls(even_split(replicas, min(replicas, most_strata)), np.array([rows]), banded=False)

    def starts(self) -> Ints:
        """Where each stratum begins among the batches sorted by length, shaped (kinds, strata of a row)."""
        sizes = np.outer(self.rows, self.widths)
        if self.banded:
            return bounds_of(sizes.ravel())[:-1].reshape(sizes.shape)
        return bounds_of(sizes.T.ravel())[:-1].reshape(sizes.T.shape).T

    def deal(self, lengths: Floats, costs: Floats, sizes: Ints | None = None) -> list[Ints]:
        """The rows of each kind, from the cheapest up, given each batch's length, or two, and its cost.

        With the batches' `sizes`, rows are also kept level in examples where that costs nothing.
        """
        by_length = ascending(both_sides(lengths))
        turns = spread_out(self.widths.size * self.rows.size, start=0).reshape(self.widths.size, -1).T
        kinds = []
        for kind, (count, starts) in enumerate(zip(self.rows.tolist(), self.starts().tolist(), strict=True)):
            columns = []
            for place, (start, width) in enumerate(zip(starts, self.widths.tolist(), strict=True)):
                stratum = by_length[start : start + count * width]
                stratum = stratum[ascending(costs[stratum])]
                if lengths.ndim == 2:
                    stratum = _vary_sides(stratum, lengths, turns[kind, place] / turns.size)
                columns.append(stratum.reshape(count, width))
            rows = np.hstack(columns)
            if sizes is not None and len(columns) > 1 and lengths.ndim == 1:
                _level_examples(rows, int(self.widths[0]), costs, sizes)
            kinds.append(rows)
        return kinds


def trade_fairness_for_speed(
    kinds: list[Ints], lengths: Floats, costs: Floats, sizes: Ints, groups: Ints | None = None
) -> list[Ints]:
    """The same rows, unless ranks would wait long in them. Then rows that are more alike in cost, and less fair.

    That is mostly where batch sizes are fixed, so that long batches cost several times what short ones do. Only
    fairness in length is given up: the rows still hold the `groups` in their proportions.
    """

    def time_lost(kinds: list[Ints]) -> float:
        # A step is taken to be a row of each kind, from the same depth.
        steps = np.empty(len(costs), dtype=np.int64)
        for rows in kinds:
            steps[rows] = np.arange(len(rows))[:, None]
        return _waiting(kinds, costs) + _DATA_LOST_TO_SKEW * skew_of_steps(lengths, steps, sizes)

    if not waits_long(kinds, costs):
        return kinds
    standings, places = (costs, lengths) if groups is None else (_standing_in_group(costs, groups), by_group(groups))
    banded = ([_in_cost_bands(rows, bands, standings, places, costs) for rows in kinds] for bands in _COST_BANDS)
    return min([kinds, *banded], key=time_lost)


def waits_long(kinds: list[Ints], costs: Floats) -> bool:
    """Whether ranks wait so long in these rows that less fair ones may be the quicker way to learn."""
    return _waiting(kinds, costs) > _MOST_WAITING


def by_group(groups: Ints) -> Floats:
    """Each batch's place on a scale that goes by group first. Strata of it hold the groups in their proportions."""
    places = np.empty(len(groups))
    places[ascending(groups)] = np.arange(len(groups))
    return places


def gather_outliers(rows: Ints, costs: Floats) -> Ints:
    """The same rows, unless ranks wait long for single examples that cost more than whole batches do.

    Then a few of those share a row, and so one wait. At least half of each row stays as it is.
    """
    replicas = rows.shape[1]
    batch_costs = costs[rows]
    row_costs = batch_costs.max(axis=1)
    costliest_first = ascending(row_costs)[::-1]
    with_outlier = np.count_nonzero(row_costs > _OUTLIER * batch_costs.mean())
    gathered = rows
    for together in _OUTLIERS_TOGETHER:
        if together > replicas / 2 or not waits_long([gathered], costs):
            break
        # So many rows pool their longest batches, which are in the last columns, and take them back in order of cost.
        chosen = costliest_first[: with_outlier // together * together]
        pools = rows[chosen, -together:].reshape(-1, together * together)
        by_cost = np.take_along_axis(pools, np.argsort(costs[pools], axis=1, kind="stable"), axis=1)
        gathered = rows.copy()
        gathered[chosen, -together:] = by_cost.reshape(-1, together)
    return gathered


def wait_less_than_at_random(kinds: list[Ints], lengths: Floats, costs: Floats) -> list[Ints]:
    """The fairest rows in which ranks wait less than they would for random examples.

    Where a batch is a single example, the longest set the time of their rows. Fair rows give each a row of its own,
    while at random some would share one.
    """
    replicas = kinds[0].shape[1]
    chances = np.diff(np.linspace(0, 1, len(costs) + 1) ** replicas)  # of each batch to be its row's costliest
    at_random = 1 - costs.mean() / np.sum(np.sort(costs) * chances)
    if _waiting(kinds, costs) <= _LESS_THAN_AT_RANDOM * at_random:
        return kinds
    for bands in _COST_BANDS:
        banded = [_in_cost_bands(rows, bands, costs, lengths, costs) for rows in kinds]
        if _waiting(banded, costs) <= _LESS_THAN_AT_RANDOM * at_random:
            return banded
    return kinds


def _waiting(kinds: list[Ints], costs: Floats) -> float:
    row_costs = costs[np.concatenate(kinds)]
    return float(1 - row_costs.mean(axis=1).sum() / row_costs.max(axis=1).sum())


def _standing_in_group(costs: Floats, groups: Ints) -> Floats:
    """For each batch, the share of its group's batches that cost less."""
    order = np.lexsort((costs, groups))
    counts = np.bincount(groups)
    standings = np.empty(len(costs))
    standings[order] = np.arange(len(costs)) - bounds_of(counts)[groups[order]] + 0.5
    return standings / counts[groups]


def _in_cost_bands(rows: Ints, bands: int, standings: Floats, places: Floats, costs: Floats) -> Ints:
    """The batches of `rows`, divided by their standing in cost first. Each band makes rows that span its `places`."""
    count, replicas = rows.shape
    by_standing = rows.ravel()[ascending(standings[rows.ravel()])]
    band_bounds = bounds_of(even_split(count, min(bands, count))) * replicas
    new_rows = []
    for band in np.split(by_standing, band_bounds[1:-1]):
        strata = Strata.of_one_kind(len(band) // replicas, replicas, MOST_STRATA)
        (band_rows,) = strata.deal(places[band], costs[band])
        new_rows.append(band[band_rows])
    return np.concatenate(new_rows)


def _vary_sides(stratum: Ints, lengths: Floats, turn: float) -> Ints:
    """Reorders neighbours in cost by their first side, starting a share `turn` of the way through them.

    Strata go by the sum of both sides. Each has another turn, so a row also spans the lengths of each side alone.
    """
    first_share = lengths[stratum, 0] / np.maximum(both_sides(lengths[stratum]), 1e-300)
    neighbours = even_split(len(stratum), divide_up(len(stratum), _NEIGHBOURS_IN_COST))
    bounds = bounds_of(neighbours)
    by_share = stratum[sort_within_groups(first_share, bounds)]
    firsts = np.repeat(bounds[:-1], neighbours)
    counts = np.repeat(neighbours, neighbours)
    turned = (np.arange(len(stratum)) - firsts + (turn * counts).astype(np.int64)) % counts
    return by_share[firsts + turned]


def _level_examples(rows: Ints, width: int, costs: Floats, sizes: Ints) -> None:
    """Gives the largest of the shortest batches to the rows that otherwise have the fewest examples.

    The shortest batches, the first `width` of each row, differ most in size. They trade places only among rows
    of like cost, so that this adds no waiting to speak of.
    """
    levels = cost_levels(costs[rows[:, :width]].max(axis=1), _TRADE_WIDTH)
    own = sizes[rows[:, :width]].sum(axis=1)
    others = sizes[rows[:, width:]].sum(axis=1)
    rows[np.lexsort((others, levels)), :width] = rows[np.lexsort((-own, levels)), :width]


def cost_levels(costs: Floats, width: float) -> Floats:
    """A number for each cost, shared by those within a share `width` of each other."""
    return np.floor(np.log(np.maximum(costs, 1e-300)) / width)


def even_split(total: int, parts: int) -> Ints:
    """`parts` whole numbers that add up to `total` and differ by one at most."""
    return np.diff(np.arange(parts + 1) * total // parts)


def spread_out(count: int, start: float, replicas: int = 1) -> Ints:
    """An order of `range(count)` in which any run of neighbours is spread evenly over the range.

    It follows equal strides around a circle, from `start`, which is between 0 and 1. Strides of the golden ratio
    never repeat and never bunch. Two ranks need four rows for a fair step, so theirs are a little over a quarter.
    """
    stride = 1 / (3 + _GOLDEN_RATIO) if replicas == 2 else _GOLDEN_RATIO
    points = (start + np.arange(count) * stride) % 1
    order = np.empty(count, dtype=np.int64)
    order[ascending(points)] = np.arange(count)
    return order


def band_order(bands: int) -> Ints:
    """The order of the bands within every optimizer step."""
    return spread_out(bands, start=0.5)
