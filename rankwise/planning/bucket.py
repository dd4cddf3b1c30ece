"""Works out the sizes of one bucket's batches, from its longest example down.

Positions count in the sorted examples. A batch's `top` is the position just past its longest example. A whole run of
batches of one size is cut at a time, so the work grows with the distinct sizes and not with the examples.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from rankwise.planning.arrays import Ints
from rankwise.planning.length_bins import LengthBins

Runs = list[tuple[int, int]]  # (batch size, batches)

ROUNDING = 1 + 1e-12  # so that a batch which costs exactly its target is within it


class Bucket:
    """The bucket made of the bins from `first` to before `last`. It holds positions `start` to `stop`."""

    def __init__(self, bins: LengthBins, first: int, last: int) -> None:
        # Lists, because `bisect` on them is many times quicker than numpy is for a single value.
        self._stops: list[int] = bins.stops[first:last].tolist()
        self._cost: list[float] = bins.cost[first:last].tolist()
        self._negated_limit: list[int] = (-bins.limit[first:last]).tolist()  # `bisect` needs rising values
        self.start = int(bins.stops[first - 1]) if first else 0
        self.stop = self._stops[-1]

    def cost_at(self, top: int) -> float:
        """What each example costs in the batch that ends at `top`."""
        return self._cost[bisect_left(self._stops, top)]

    def cut(self, top: int, target: float = math.inf, replicas: int = 1) -> Runs:
        """Batches for the examples below `top`, each as large as the budget and the cost `target` allow.

        In each row of `replicas` batches none costs more than the first, so that ranks do not wait for a batch
        that had room for one more example.
        """
        runs = []
        left_in_row = 0
        row_target = target
        while top > self.start:
            size, batches = self._next_run(top, row_target if left_in_row else target)
            if not left_in_row and batches >= replicas:
                batches -= batches % replicas
            else:
                if not left_in_row:
                    left_in_row = replicas
                    row_target = min(target, size * self.cost_at(top))
                batches = min(batches, left_in_row)
                left_in_row -= batches
            runs.append((size, batches))
            top -= size * batches
        return runs

    def cut_to_targets(self, slices: Iterable[tuple[int, float, int]]) -> Runs:
        """Batches for the whole bucket, each within the target of the slice that its longest example is in.

        `slices` are (first position, cost target, most batches), from the longest down. What a slice leaves
        after its most batches goes to the next.
        """
        runs = []
        top = self.stop
        for first, target, most in slices:
            while top > first and most:
                size, batches = self._next_run(top, target)
                batches = min(batches, most, (top - first + size - 1) // size)
                runs.append((size, batches))
                top -= size * batches
                most -= batches
        return runs

    def tops(self, top: int, runs: Runs, batches: int) -> Ints:
        """The tops of exactly `batches` batches, falling. If `runs` has fewer, the last ones give up examples."""
        sizes, counts = zip(*runs, strict=True)
        lacking = batches - batch_count(runs)
        all_sizes = np.repeat([0, *sizes, 0], [1, *counts, lacking])
        tops = top - np.cumsum(all_sizes)[:batches]
        one_example_each = self.start + np.arange(batches, 0, -1)
        return np.maximum(tops, one_example_each)

    def _next_run(self, top: int, target: float) -> tuple[int, int]:
        """The size of the batch that ends at `top`, and how many batches it is until a larger one fits."""
        target *= ROUNDING
        top_bin = bisect_left(self._stops, top)
        limit = -self._negated_limit[top_bin]
        affordable = target / self._cost[top_bin]
        size = limit if limit <= affordable else int(affordable) or 1

        # So many bins at the short end have room for one more example, by the budget and by the target.
        by_budget = bisect_left(self._negated_limit, -size)
        by_target = bisect_right(self._cost, target / (size + 1))
        roomier_bins = min(top_bin, by_budget, by_target)
        bottom = self._stops[roomier_bins - 1] if roomier_bins else self.start
        return size, (top - bottom + size - 1) // size


def batch_count(runs: Runs) -> int:
    return sum(batches for _, batches in runs)


def buckets_of(bins: LengthBins) -> list[Bucket]:
    """The buckets that these bins make."""
    return [Bucket(bins, first, last) for first, last in pairwise([0, *bins.bucket_stops.tolist()])]
