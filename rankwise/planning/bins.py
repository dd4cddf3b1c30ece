"""Levels the loads of packed bins by swapping examples, many pairs of bins at a time."""

import numpy as np

from rankwise.planning.arrays import Floats, Ints, ascending

_TRIED = 6  # examples of each bin that one round considers for a swap


class Bins:
    """Bin `i` holds the costs at `places[starts[i]:starts[i] + sizes[i]]`."""

    def __init__(self, costs: Ints, owner: Ints, budget: int) -> None:
        self._costs, self._budget = costs, budget
        self.sizes = np.bincount(owner)
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.places = ascending(owner)
        self.load = np.add.reduceat(costs[self.places], self.starts)

    def owner(self) -> Ints:
        owner = np.empty_like(self.places)
        owner[self.places] = np.repeat(np.arange(len(self.sizes), dtype=owner.dtype), self.sizes)
        return owner

    def overfull(self) -> Ints:
        """The bins over budget, but for those that hold one oversize example alone."""
        return np.flatnonzero((self.load > self._budget) & (self.sizes > 1))

    def relieve(self, rng: np.random.Generator) -> None:
        """Swaps until no bin is over budget, or until that stops helping."""
        history: list[float] = []
        while len(heavy := self.overfull()):
            history.append(np.sum(self.load[heavy] - self._budget, dtype=np.float64))
            patience = 2 if len(heavy) > 2000 else 24
            light = np.flatnonzero(self.load < self._budget)
            if not len(light) or (len(history) > patience and history[-1] > 0.8 * history[-1 - patience]):
                return
            light = light[ascending(self.load[light])[: 4 * len(heavy) + 8]]
            pairs = min(len(heavy), len(light))
            heavy, light = rng.permutation(heavy)[:pairs], rng.permutation(light)[:pairs]
            needed = np.maximum(self.load[heavy] - self._budget, (self.load[heavy] - self.load[light]) // 2)
            room = self._budget - self.load[light]
            self._swap(heavy, light, np.minimum(needed, room), room, rng)

    def in_steps(self, replicas: int, rng: np.random.Generator) -> tuple[Ints, Ints, Ints]:
        """Matches each step's bins in load and attention, and gives their places, bounds and loads in order."""
        attention = np.add.reduceat(np.square(self._costs[self.places], dtype=np.float64), self.starts)
        bins = ascending(self.load + attention / (4 * self._budget))
        steps = bins[len(bins) % replicas :].reshape(-1, replicas)
        for _ in range(6 if replicas > 1 else 0):
            loads = self.load[steps]
            uneven = loads.max(axis=1) - loads.mean(axis=1) > self._budget * 1e-4
            steps = np.take_along_axis(steps[uneven], np.argsort(loads[uneven], axis=1, kind="stable"), axis=1)
            light, heavy = steps[:, : replicas // 2].ravel(), steps[:, ::-1][:, : replicas // 2].ravel()
            gap = np.where(self.load[heavy] > self._budget, 0, self.load[heavy] - self.load[light])
            self._swap(heavy, light, gap // 2, gap - 1, rng)
        bounds = np.concatenate([[0], np.cumsum(self.sizes[bins])])
        places = self.places[np.arange(bounds[-1]) + np.repeat(self.starts[bins] - bounds[:-1], self.sizes[bins])]
        return places, bounds, self.load[bins]

    def _swap(self, heavy: Ints, light: Ints, wanted: Ints, most: Ints, rng: np.random.Generator) -> None:
        """In each pair of bins, swaps the two examples that shift nearest `wanted`, and at most `most`."""
        tried = min(int(self.sizes.max()), _TRIED if len(heavy) > 500 else 3 * _TRIED)
        for first in range(0, len(heavy), 4096):  # a slice at a time keeps the tables in cache
            part = slice(first, first + 4096)
            depth = rng.random((len(heavy[part]), 1))
            giving, taking = self._sample(heavy[part], tried, depth), self._sample(light[part], tried, depth)
            shifts = self._costs[self.places[giving]][:, :, None] - self._costs[self.places[taking]][:, None, :]
            shifts = shifts.reshape(len(giving), -1)
            usable = (shifts > 0) & (shifts <= most[part, None])
            choice = np.where(usable, np.abs(shifts - wanted[part, None]), 2**62).argmin(axis=1)
            pair = np.flatnonzero(usable[np.arange(len(choice)), choice])
            choice = choice[pair]
            out, back = giving[pair, choice // tried], taking[pair, choice % tried]
            self.places[out], self.places[back] = self.places[back], self.places[out]
            self.load[heavy[part][pair]] -= shifts[pair, choice]
            self.load[light[part][pair]] += shifts[pair, choice]

    def _sample(self, bins: Ints, tried: int, depth: Floats) -> Ints:
        """Neighbouring slots at one depth in both bins: those hold like lengths, which allow fine shifts."""
        sizes = self.sizes[bins, None]
        return self.starts[bins, None] + ((depth * sizes).astype(np.int64) + np.arange(tried)) % sizes
