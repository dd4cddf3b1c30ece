"""Sizes the batches of all buckets together. A thousand groups make a thousand buckets, too many to take in turn.

So small buckets are cut side by side, one batch of each at a time. Each large one is left to its own `Bucket`.
"""

import math

import numpy as np

from rankwise.planning.arrays import Floats, Ints, group_numbers
from rankwise.planning.bucket import ROUNDING, Bucket, batch_count
from rankwise.planning.length_bins import LengthBins

_ROUNDS_FOR_A_BUCKET = 6  # a bucket cut by itself takes about as long as so many rounds side by side
_LEVELLING_ROUNDS = 7


class ManyBuckets:
    """The buckets of `bins`, whose batches will take about `time`.

    Attributes:
        examples: How many each bucket holds.
        large: The buckets that are cut by themselves, by their number.
    """

    def __init__(self, bins: LengthBins, time: float = math.inf) -> None:
        self._bins = bins
        first_bins = np.append(0, bins.bucket_stops[:-1])
        stops = bins.stops[bins.bucket_stops - 1]
        self.examples = np.diff(stops, prepend=0)
        bin_sizes = np.diff(bins.stops, prepend=0)
        batches = np.add.reduceat(bin_sizes / bins.within(time).limit, first_bins)

        # As many are cut by themselves as makes the whole quickest.
        largest_first = np.argsort(-batches, kind="stable")
        rounds = np.append(batches[largest_first], 0) + _ROUNDS_FOR_A_BUCKET * np.arange(len(batches) + 1)
        has_many = bins.groups is not None and len(batches) > _ROUNDS_FOR_A_BUCKET
        large, self._small = np.split(largest_first, [rounds.argmin() if has_many else len(batches)])
        self.large = {int(number): Bucket(bins, first_bins[number], bins.bucket_stops[number]) for number in large}
        self._stops = stops[self._small]
        self._starts = self._stops - self.examples[self._small]
        self._total_costs = np.add.reduceat(bin_sizes * bins.cost, first_bins)[self._small]
        # Looking a position's bin up is several times quicker than searching for it.
        self._bin_of = group_numbers(np.append(0, bins.stops)) if len(self._small) else self._small

    def counts(self, time: float = math.inf) -> Ints:
        """The fewest batches of each bucket, within the limits and this time."""
        counts = np.empty(len(self.examples), dtype=np.int64)
        counts[self._small] = np.count_nonzero(self._tops(time) > self._starts, axis=0)
        for number, bucket in self.large.items():
            counts[number] = batch_count(bucket.cut(bucket.stop, time))
        return counts

    def small_tops(self, quotas: Ints, *, level: bool) -> Ints:
        """The tops of the small buckets' batches, `quotas` of each. With `level`, a bucket's are of like time."""
        quotas = quotas[self._small]
        times = np.full(len(quotas), math.inf)
        if level and len(quotas):
            low = self._total_costs / quotas
            tops = self._tops(math.inf)
            sizes = tops - np.vstack([tops[1:], self._starts])
            times = np.max(sizes * self._bins.cost[self._bin_of[tops - 1]], axis=0)
            for _ in range(_LEVELLING_ROUNDS):
                middle = np.sqrt(low * times)
                fits = np.count_nonzero(self._tops(middle) > self._starts, axis=0) <= quotas
                low, times = np.where(fits, low, middle), np.where(fits, middle, times)
        tops = self._tops(times, rounds=int(quotas.max(initial=0)))
        batches_left = quotas - np.arange(len(tops))[:, None]
        return np.maximum(tops, self._starts + batches_left)[batches_left > 0]  # each needs an example

    def _tops(self, times: Floats | float, rounds: int = 0) -> Ints:
        """Each round's top of each small bucket, which is its start once it is used up."""
        bins = self._bins
        tops = [self._stops]
        while len(tops) < rounds or (tops[-1] > self._starts).any():
            top_bins = self._bin_of[tops[-1] - 1]
            sizes = np.minimum(times * ROUNDING / bins.cost[top_bins], bins.limit[top_bins]).astype(np.int64)
            tops.append(np.maximum(tops[-1] - np.maximum(sizes, 1), self._starts))
        return np.array(tops)
