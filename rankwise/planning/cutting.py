"""Cuts one lane into batches, from its longest example down."""

import math
from bisect import bisect_left, bisect_right
from itertools import pairwise

import numpy as np

from rankwise.planning.arrays import Ints
from rankwise.planning.ladder import Ladder

Runs = list[tuple[int, int]]  # (batch size, batches)


class Lane:
    """Cuts a whole run of equal batches at a time, so the work grows with the distinct sizes alone."""

    def __init__(self, ladder: Ladder, first: int, last: int) -> None:
        self.start = int(ladder.stops[first - 1]) if first else 0
        self._stops: list[int] = ladder.stops[first:last].tolist()
        self._cost: list[float] = ladder.cost[first:last].tolist()
        self._negated_limit: list[int] = (-ladder.limit[first:last]).tolist()
        self.stop = self._stops[-1]

    def cost_at(self, top: int) -> float:
        return self._cost[bisect_left(self._stops, top)]

    def cut(self, top: int, target: float = math.inf, width: int = 1) -> Runs:
        """Batches for the examples below `top`, each as large as the budget and the cost `target` allow.

        In each step of `width` batches none costs more than the first, so that ranks do not wait for a batch
        that had room for one more example.
        """
        runs, step_target, left = [], target, 0
        while top > self.start:
            rung = bisect_left(self._stops, top)
            allowed = (step_target if left else target) * (1 + 1e-12)
            size = int(max(1, min(-self._negated_limit[rung], allowed / self._cost[rung])))
            roomier = min(rung, bisect_left(self._negated_limit, -size), bisect_right(self._cost, allowed / (size + 1)))
            batches = -((self._stops[roomier - 1] if roomier else self.start) - top) // size or 1
            if not left and batches >= width:
                batches -= batches % width
            else:
                if not left:
                    step_target, left = min(target, size * self._cost[rung]), width
                batches = min(batches, left)
                left -= batches
            runs.append((size, batches))
            top -= size * batches
        return runs

    def tops(self, top: int, runs: Runs, batches: int) -> Ints:
        """Where each of exactly `batches` batches ends, descending. Any that `runs` lacks get one example."""
        sizes, counts = zip(*runs, strict=True)
        taken = np.cumsum(np.repeat([0, *sizes, 0], [1, *counts, batches - count(runs)]))[:batches]
        return np.maximum(top - taken, self.start + np.arange(batches, 0, -1))


def count(runs: Runs) -> int:
    return sum(batches for _, batches in runs)


def lanes_of(ladder: Ladder) -> list[Lane]:
    return [Lane(ladder, first, last) for first, last in pairwise([0, *ladder.lanes.tolist()])]
