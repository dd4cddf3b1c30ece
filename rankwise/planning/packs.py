"""Levels the loads of packs by swapping examples, many pairs of packs at a time. A pack is a packed batch."""

import numpy as np

from rankwise.planning.arrays import Floats, Ints, ascending, bounds_of, ranges

_TRIED = 6  # examples of each pack that one round considers for a swap
_PAIRS_AT_ONCE = 4096  # so that the tables of shifts stay in cache
_LEVELLING_ROUNDS = 6


class Packs:
    """Pack `i` holds the costs at `places[starts[i]:starts[i] + sizes[i]]`. `owner` gives each cost's first pack."""

    def __init__(self, costs: Ints, owner: Ints, budget: int) -> None:
        self._costs = costs
        self._budget = budget
        self.sizes = np.bincount(owner)
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.places = ascending(owner)
        self.load = np.add.reduceat(costs[self.places], self.starts)

    def owner(self) -> Ints:
        """The pack that each cost is in now."""
        owner = np.empty_like(self.places)
        owner[self.places] = np.repeat(np.arange(len(self.sizes), dtype=owner.dtype), self.sizes)
        return owner

    def overfull(self) -> Ints:
        """The packs over budget, but for those that hold one oversize example alone."""
        return np.flatnonzero((self.load > self._budget) & (self.sizes > 1))

    def relieve(self, rng: np.random.Generator) -> None:
        """Swaps until no pack is over budget, or until that stops helping."""
        excesses: list[float] = []
        while len(heavy := self.overfull()):
            excesses.append(np.sum(self.load[heavy] - self._budget, dtype=np.float64))
            light = np.flatnonzero(self.load < self._budget)
            if not len(light) or has_stalled(excesses, len(heavy)):
                return
            lightest = light[ascending(self.load[light])[: 4 * len(heavy) + 8]]
            heavy, light = random_pairs(heavy, lightest, rng)
            excess = self.load[heavy] - self._budget
            half_the_gap = (self.load[heavy] - self.load[light]) // 2
            room = self._budget - self.load[light]
            wanted = np.minimum(np.maximum(excess, half_the_gap), room)
            self._swap(heavy, light, wanted, room, rng)

    def attention(self) -> Floats:
        """Each pack's sum of squared costs, which the work of attention follows."""
        return np.add.reduceat(np.square(self._costs[self.places], dtype=np.float64), self.starts)

    def work(self) -> Floats:
        """A measure by which packs that are close are alike in load and in attention."""
        return self.load + self.attention() / (4 * self._budget)

    def level(self, rows: Ints, rng: np.random.Generator) -> None:
        """Swaps between the packs of each row, the heavier half with the lighter, so that no rank waits."""
        half = rows.shape[1] // 2
        for _ in range(_LEVELLING_ROUNDS if half else 0):
            loads = self.load[rows]
            uneven = loads.max(axis=1) - loads.mean(axis=1) > self._budget * 1e-4
            by_load = np.argsort(loads[uneven], axis=1, kind="stable")
            rows = np.take_along_axis(rows[uneven], by_load, axis=1)
            light = rows[:, :half].ravel()
            heavy = rows[:, ::-1][:, :half].ravel()
            is_oversize = self.load[heavy] > self._budget
            gap = np.where(is_oversize, 0, self.load[heavy] - self.load[light])
            self._swap(heavy, light, gap // 2, gap - 1, rng)

    def contents(self, packs: Ints) -> tuple[Ints, Ints]:
        """The places that `packs` hold, joined, and where each pack's begin."""
        sizes = self.sizes[packs]
        return self.places[ranges(self.starts[packs], sizes)], bounds_of(sizes)

    def _swap(self, heavy: Ints, light: Ints, wanted: Ints, most: Ints, rng: np.random.Generator) -> None:
        """In each pair of packs, swaps the two examples that shift nearest `wanted`, and at most `most`."""
        tried = min(int(self.sizes.max()), _TRIED if len(heavy) > 500 else 3 * _TRIED)
        for first in range(0, len(heavy), _PAIRS_AT_ONCE):
            some = slice(first, first + _PAIRS_AT_ONCE)
            self._swap_some(heavy[some], light[some], wanted[some], most[some], tried, rng)

    def _swap_some(
        self, heavy: Ints, light: Ints, wanted: Ints, most: Ints, tried: int, rng: np.random.Generator
    ) -> None:
        # Slots at one depth in both packs hold like lengths, which allow fine shifts.
        depth = rng.random((len(heavy), 1))
        giving = self._slots(heavy, tried, depth)
        taking = self._slots(light, tried, depth)
        given = self._costs[self.places[giving]]
        taken = self._costs[self.places[taking]]
        shifts = (given[:, :, None] - taken[:, None, :]).reshape(len(heavy), -1)

        usable = (shifts > 0) & (shifts <= most[:, None])
        misses = np.where(usable, np.abs(shifts - wanted[:, None]), 2**62)
        choice = misses.argmin(axis=1)
        pairs = np.flatnonzero(usable[np.arange(len(choice)), choice])
        choice = choice[pairs]

        out = giving[pairs, choice // tried]
        back = taking[pairs, choice % tried]
        self.places[out], self.places[back] = self.places[back], self.places[out]
        self.load[heavy[pairs]] -= shifts[pairs, choice]
        self.load[light[pairs]] += shifts[pairs, choice]

    def _slots(self, packs: Ints, count: int, depth: Floats) -> Ints:
        """`count` neighbouring slots of each pack, from a share `depth` of the way through it."""
        sizes = self.sizes[packs, None]
        first = (depth * sizes).astype(np.int64)
        return self.starts[packs, None] + (first + np.arange(count)) % sizes


def has_stalled(excesses: list[float], overfull: int) -> bool:
    """Whether the last rounds of swaps removed under a fifth of the excess. Large rounds get less patience."""
    patience = 2 if overfull > 2000 else 24
    return len(excesses) > patience and excesses[-1] > 0.8 * excesses[-1 - patience]


def random_pairs(heavy: Ints, light: Ints, rng: np.random.Generator) -> tuple[Ints, Ints]:
    pairs = min(len(heavy), len(light))
    return rng.permutation(heavy)[:pairs], rng.permutation(light)[:pairs]
