"""Packed batches with a budget for each of several columns, such as a graph's nodes and edges."""

from functools import reduce

import numpy as np

from rankwise.planning.arrays import Floats, Ints, ascending, bounds_of, divide_up, ranges
from rankwise.planning.batches import Batches
from rankwise.planning.cost import both_sides, budgeted_costs, whole_costs
from rankwise.planning.filling import LARGE_PACK, to_lightest
from rankwise.planning.options import PlanOptions
from rankwise.planning.packed_rows import fair_rows
from rankwise.planning.packs import has_stalled, random_pairs

_SPARE = 0.01  # the share of room that the first attempt leaves
_TRIED = 8  # examples of each pack that one round considers for a swap
_PAIRS_AT_ONCE = 4096
_ATTEMPTS_AN_EPOCH = 3
_WHOLE_BUDGET = 2**30  # what a budget counts as when examples are dealt by their larger share


class PairBatcher:
    """Deals examples by the largest of their shares of the budgets, then swaps until all sides fit."""

    def __init__(self, lengths: Floats, options: PlanOptions, replicas: int, *, mix: bool, least_rows: int = 0) -> None:
        costs, self._budgets, self._scales = whole_costs(budgeted_costs(lengths, options), options.max_tokens)
        larger_share = _fullness(costs, self._budgets)
        # No swap may touch an oversize example, so those come first and are kept out of the dealing.
        is_oversize = (costs > self._budgets).any(axis=1)
        self._oversize = int(np.count_nonzero(is_oversize))
        self._order = ascending(larger_share + is_oversize)[::-1]
        self._costs = costs[self._order]
        self._shares = np.ceil(larger_share[self._order] * _WHOLE_BUDGET).astype(np.int64)
        self._limit = options.max_batch_size or len(lengths)
        self._replicas = replicas
        self._mixes_lengths = options.mixes_lengths
        self._repack = mix
        self._packs = self._fewest_packs(least_rows)
        self.count = len(self._packs.load)

    def draw(self, rng: np.random.Generator | None) -> Batches:
        """An epoch's batches, or with no `rng` always the same ones."""
        packs = self._packs
        if rng is not None and self._repack:
            attempts = (self._attempt(self.count, rng) for _ in range(_ATTEMPTS_AN_EPOCH))
            packs = next(filter(None, attempts), packs)
        cost = both_sides(packs.load / self._scales)
        if self._mixes_lengths and not self.count % self._replicas:
            packed_costs = both_sides(self._costs[packs.places] / self._scales)
            in_rows = fair_rows(packed_costs, packs.sizes, cost, self._replicas).ravel()
        else:
            in_rows = ascending(cost)
        sizes = packs.sizes[in_rows]
        places = packs.places[ranges(packs.starts[in_rows], sizes)]
        return Batches(self._order[places], bounds_of(sizes), cost[in_rows])

    def _fewest_packs(self, least_rows: int) -> "_PairPacks":
        """A packing into whole rows that any epoch can fall back on."""
        examples = len(self._costs)
        rng = np.random.default_rng(0)

        def attempt(rows: int) -> _PairPacks | None:
            return self._attempt(min(rows * self._replicas, examples), rng)

        fitting = self._costs[self._oversize :]
        filled = np.max(fitting.sum(axis=0, dtype=np.float64) / self._budgets)
        least = max(int(np.ceil(filled * (1 + _SPARE))), divide_up(len(fitting), self._limit))
        rows = max(divide_up(least + self._oversize, self._replicas), least_rows)
        too_few = rows - 1
        more = max(1, int(rows * _SPARE))
        while not (best := attempt(rows)):  # with a pack for each example, it cannot fail
            too_few, rows = rows, rows + more
            more *= 2
        while rows - too_few > max(1, rows * 2 * _SPARE):
            middle = (too_few + rows) // 2
            if tighter := attempt(middle):
                best, rows = tighter, middle
            else:
                too_few = middle
        return best

    def _attempt(self, count: int, rng: np.random.Generator) -> "_PairPacks | None":
        owner = np.arange(len(self._costs))
        alone = self._oversize
        if count < len(owner):
            shares = self._shares[alone:]
            in_bulk = len(owner) > LARGE_PACK * count
            dealt = to_lightest(shares, count - alone, 2 * _WHOLE_BUDGET, self._limit, rng, in_bulk=in_bulk)
            owner[alone:] = alone + dealt
        packs = _PairPacks(self._costs, owner, self._budgets)
        return packs if packs.relieve(rng) else None


class _PairPacks:
    """Pack `i` holds the pairs of costs at `places[starts[i]:starts[i] + sizes[i]]`."""

    def __init__(self, costs: Ints, owner: Ints, budgets: Ints) -> None:
        self._costs = costs
        self._budgets = budgets
        self.sizes = np.bincount(owner)
        self.starts = bounds_of(self.sizes)[:-1]
        self.places = ascending(owner)
        self.load = np.add.reduceat(costs[self.places], self.starts)

    def relieve(self, rng: np.random.Generator) -> bool:
        """Swaps until no pack of several examples is over a budget, and says whether it got there."""
        excesses: list[float] = []
        while True:
            fullness = _fullness(self.load, self._budgets)
            heavy = np.flatnonzero((fullness > 1) & (self.sizes > 1))
            if not len(heavy):
                return True
            excesses.append(float(np.sum(fullness[heavy] - 1)))
            # The best partner may itself be over budget, on the other side.
            partners = np.flatnonzero((fullness <= 1) | (self.sizes > 1))
            heavy = rng.permutation(heavy)[: max(1, len(partners) // 2)]
            partners = np.setdiff1d(partners, heavy, assume_unique=True)
            if not len(partners) or has_stalled(excesses, overfull=len(heavy) // 4):
                return False
            heavy, partners = random_pairs(heavy, partners, rng)
            for first in range(0, len(heavy), _PAIRS_AT_ONCE):
                some = slice(first, first + _PAIRS_AT_ONCE)
                self._swap(heavy[some], partners[some], rng)

    def _swap(self, heavy: Ints, partners: Ints, rng: np.random.Generator) -> None:
        """In each pair of packs, makes the swap that leaves the fuller of the two least full, if that helps."""
        tried = min(int(self.sizes.max()), _TRIED if len(heavy) > 200 else 2 * _TRIED)
        giving = self._random_slots(heavy, tried, rng)
        taking = self._random_slots(partners, tried, rng)
        given = self._costs[self.places[giving]]
        taken = self._costs[self.places[taking]]
        shifts = (given[:, :, None] - taken[:, None, :]).reshape(len(heavy), -1, len(self._budgets))

        before = _fullness(np.maximum(self.load[heavy], self.load[partners]), self._budgets)
        loads_after = np.maximum(self.load[heavy, None] - shifts, self.load[partners, None] + shifts)
        after = _fullness(loads_after, self._budgets)
        pairs = np.flatnonzero(after.min(axis=1) < before)
        choice = after.argmin(axis=1)[pairs]

        out = giving[pairs, choice // tried]
        back = taking[pairs, choice % tried]
        self.places[out], self.places[back] = self.places[back], self.places[out]
        self.load[heavy[pairs]] -= shifts[pairs, choice]
        self.load[partners[pairs]] += shifts[pairs, choice]

    def _random_slots(self, packs: Ints, count: int, rng: np.random.Generator) -> Ints:
        """`count` slots of each pack, evenly spaced from a random one, so that they differ in length."""
        depths = (rng.random((len(packs), 1)) + np.arange(count)) / count
        sizes = self.sizes[packs, None]
        return self.starts[packs, None] + np.minimum((depths * sizes).astype(np.int64), sizes - 1)


def _fullness(loads: Ints, budgets: Ints) -> Floats:
    """The largest of each load's shares of the budgets."""
    return reduce(np.maximum, (loads[..., side] / budget for side, budget in enumerate(budgets)))
