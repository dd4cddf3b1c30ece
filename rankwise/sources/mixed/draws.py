"""Chooses how often each of a source's examples is in an epoch.

The draws are spread evenly over the source's lengths. However many of its shortest examples one looks at, their
draws are within `Lineup.deviation` of the average. That is what lets every epoch fill the same slots.
"""

import math
from bisect import bisect_right
from functools import cached_property

import numpy as np

from rankwise.planning.arrays import GOLDEN_RATIO, Floats, Ints, ascending, ascending_scrambled, sort_exactly
from rankwise.sources.mixed.quotas import Quota

_GOLDEN_STEP = np.uint64(0x9E3779B97F4A7C15)  # the golden ratio, on a circle of 2**64
_LAST_TURN = np.uint64(2**64 - 1)
_DRAWS_IN_A_RUN = 8  # about as many as may take one draw's place


class Lineup:
    """One source's examples in order of length, or kind by kind and then in order of length.

    Attributes:
        count: The source's draws in an epoch.
        examples: Indices into the whole mix.
        weights: One for each of them, or None if all weigh the same.
    """

    def __init__(self, quota: Quota, lengths: Floats, kinds: Ints | None = None) -> None:
        run = _DRAWS_IN_A_RUN * len(quota.examples) / quota.count
        order, _ = sort_exactly(length_keys(lengths[quota.picks], run=run))
        if kinds is not None:
            order = order[ascending(kinds[quota.examples[order]])]
        self.count = quota.count
        self.examples = quota.examples.take(order)
        self.weights = None if quota.weights is None else quota.weights[order]

    @cached_property
    def expected(self) -> Floats:
        """How many of an epoch's draws come before each example, on average, and last of all `count`."""
        sums = np.arange(len(self.examples) + 1.0) if self.weights is None else np.append(0, np.cumsum(self.weights))
        expected = np.minimum(sums * self.count / sums[-1], self.count)
        expected[-1] = self.count
        return expected

    def places_of_draws(self, shift: float) -> Ints:
        """For each draw, the place of the example at which so many draws and `shift` more are expected."""
        draws = np.arange(self.count, dtype=np.float64)
        draws += shift
        if self.weights is None:
            draws *= len(self.examples)
            draws /= self.count
            return draws.clip(0, len(self.examples) - 1, out=draws).astype(self.examples.dtype)
        places = np.searchsorted(self.expected[1:-1], draws, side="right")
        return places.astype(self.examples.dtype)

    @cached_property
    def deviation(self) -> float:
        """The most by which an epoch's draws before any example differ from `expected`."""
        if self.weights is not None:
            return 0 if np.array_equal(self.expected, np.round(self.expected)) else 1 - 1e-9
        extra = self.count % len(self.examples)
        # The discrepancy of multiples of the golden ratio grows with the logarithm. A test checks these constants.
        return 1.3 + 0.33 * math.log(min(extra, len(self.examples) - extra)) if extra else 0

    def places_of(self, draws: Ints) -> Ints:
        """The place of each draw's example, given how often each example of the mix is drawn."""
        own = draws.take(self.examples)
        places = np.flatnonzero(own > 0) if own.max() == 1 else np.repeat(np.arange(len(own)), own)
        return places.astype(self.examples.dtype)

    def is_as_assumed(self, places: Ints) -> bool:
        """Whether no draw is further along than `deviation` allows."""
        return bool(np.all(places <= self.places_of_draws(self.deviation)))

    def draw(self, seen: Ints, *, start: float, epoch: int) -> Ints:
        """How often each example is in an epoch, given how often each has been trained. `start` is from 0 to 1."""
        if self.weights is None:
            return self.draw_least_seen(seen, self.count, start=start)
        # Systematic sampling. Its offset moves by the golden ratio, so that the roundings of a few epochs cancel.
        offset = (start + epoch * GOLDEN_RATIO) % 1
        whole = np.floor(self.expected)
        return np.diff(whole + (self.expected - whole > offset)).astype(np.int32)

    def draw_least_seen(self, seen: Ints, count: int, *, start: float) -> Ints:
        """`count` draws, of which none repeats an example while another has been seen less often."""
        level = _level_reached(seen, count)
        draws = np.maximum(np.subtract(level, seen, dtype=np.int32), 0)
        extra = count - int(draws.sum())
        if extra:
            # The examples stand on a circle at steps of the golden ratio, so any arc is spread over their lengths.
            turns = np.arange(len(seen), dtype=np.uint64)
            turns *= _GOLDEN_STEP
            turns -= np.uint64(int(start * 2.0**64))
            turns |= (seen > level) * _LAST_TURN
            draws += turns <= np.partition(turns, extra - 1)[extra - 1]
        return draws


def length_keys(lengths: Floats, *, run: float) -> Floats:
    """Numbers by which neighbors are alike in length. With two sides, they are made for `run` neighbors at a time."""
    if lengths.ndim == 1:
        return lengths
    # Strips of the first side, which go up and down the second in turn.
    strip_count = max(1, round(math.sqrt(len(lengths) / run)))
    strips = np.empty(len(lengths), dtype=np.int64)
    strips[ascending_scrambled(lengths[:, 0])] = np.arange(len(lengths)) * strip_count // len(lengths)
    second, top = lengths[:, 1], lengths[:, 1].max() + 1
    return strips * top + np.where(strips % 2, top - 1 - second, second)


def _level_reached(seen: Ints, count: int) -> int:
    """The most times that every example can have been seen after `count` more draws."""
    if seen.max() > 1:
        examples_by_times = np.bincount(seen)
    else:  # as it is unless the weights have changed, and several times quicker
        examples_by_times = np.array([len(seen), 0]) + np.array([-1, 1]) * np.count_nonzero(seen)
    times = np.arange(len(examples_by_times))

    def draws_needed(level: int) -> int:
        return int(np.sum(examples_by_times * np.maximum(level - times, 0)))

    levels = range(len(times) + count // len(seen) + 1)
    return bisect_right(levels, count, key=draws_needed) - 1
