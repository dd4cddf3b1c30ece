"""Gives examples new batch-mates each epoch, for as little padding as that can cost.

Batch sizes are fixed once. Each batch may then draw any example that is not yet placed, up to a length bin a little
above its own: its top bin. The examples open to it are its window. Overlapping windows need half the padding of
separate buckets for the same mixing, and they are widest where lengths are dense and batches large.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rankwise.planning.arrays import Bools, Floats, Ints, run_starts, shuffle_by_sorting
from rankwise.planning.length_bins import LengthBins

MATES_AGAIN = 0.13  # in expectation, which leaves room below the promised 15%
MOST_MATES_AGAIN = 0.137
_MOST_EXTRA_PADDING = 0.10  # a set of a few batches cannot be mixed at any sensible price
_PRICE_EXPONENTS = (-14.0, 6.0)
_SEARCH_ROUNDS = 9
_LARGE_WINDOW = 512  # examples; from here on, sorting shuffles faster than numpy's own shuffle


@dataclass(frozen=True)
class DrawWindows:
    """Batch `i` takes `bounds[i + 1] - bounds[i]` examples, drawn from the bins up to `top_bins[i]`."""

    bounds: Ints
    top_bins: Ints

    @property
    def sizes(self) -> Ints:
        return np.diff(self.bounds)


def cheapest_mixing(bins: LengthBins, cut: Callable[[Ints], DrawWindows], goal: float = MATES_AGAIN) -> Ints:
    """For each bin, the top bin of its batches, at the least padding that brings mates again to `goal`.

    `cut` makes the batches for such a choice.
    """
    return top_bins_at_price(bins, mixing_price(bins, cut, goal))


def mixing_price(
    bins: LengthBins,
    cut: Callable[[Ints], DrawWindows],
    goal: float = MATES_AGAIN,
    most_padding: float = _MOST_EXTRA_PADDING,
) -> float:
    """The one number that `cheapest_mixing` searches for: the padding that new mates are worth."""

    def outcome(top_bins: Ints) -> tuple[float, float]:
        windows = cut(top_bins)
        padded_to = top_bins[bins.highest_in(windows.bounds)]
        padded = float(np.sum(windows.sizes * bins.cost[padded_to]))
        return expected_mates_again(bins, windows), padded

    best = 0.0
    fewest_mates, least_padded = outcome(top_bins_at_price(bins, best))
    if fewest_mates <= goal:
        return best
    sizes = np.minimum(bins.limit, len(bins.order)).astype(np.float64)
    usual_price = np.median(bins.cost / sizes)
    low, high = _PRICE_EXPONENTS
    for _ in range(_SEARCH_ROUNDS):
        exponent = (low + high) / 2
        price = float(2**exponent * usual_price)
        mates, padded = outcome(top_bins_at_price(bins, price))
        if padded > least_padded * (1 + most_padding):
            high = exponent
            continue
        if mates <= max(fewest_mates, goal):
            best, fewest_mates = price, mates
        if mates > goal:
            low = exponent
        elif mates > goal * 0.95:
            break
        else:
            high = exponent
    return best


def top_bins_at_price(bins: LengthBins, price: float) -> Ints:
    """Padding grows with a window's examples times its span, and the pairs it parts with the batch size squared."""
    if not price:
        return np.arange(len(bins.stops))
    sizes = np.minimum(bins.limit, len(bins.order)).astype(np.float64)
    worth = price * sizes**2

    def is_affordable(top_bins: Ints) -> Bools:
        examples = bins.stops[top_bins] - bins.stops + sizes[top_bins]
        span = bins.cost[top_bins] - bins.cost
        return examples * span <= worth[top_bins]

    top_bins = _highest_allowed(bins, np.arange(len(sizes)), is_affordable)
    return np.maximum.accumulate(top_bins)


def widen_for_free(bins: LengthBins, windows: DrawWindows, row_costs: Floats) -> DrawWindows:
    """Raises each batch's top bin as far as it goes without costing more than its row's costliest does anyway."""
    sizes, top_bins = windows.sizes, windows.top_bins
    # Batches that are alike are worked out once.
    firsts = run_starts(sizes, top_bins, row_costs)
    size, allowed = sizes[firsts], row_costs[firsts]

    def is_free(higher: Ints) -> Bools:
        return (size * bins.cost[higher] <= allowed) & (size <= bins.limit[higher])

    raised = _highest_allowed(bins, top_bins[firsts], is_free)
    # A batch that drew past the next one's top bin could leave that one an example too long for it.
    raised = np.minimum.accumulate(raised[::-1])[::-1]
    return DrawWindows(windows.bounds, np.repeat(raised, np.diff(firsts, append=len(sizes))))


def draw_members(bins: LengthBins, windows: DrawWindows, rng: np.random.Generator) -> Ints:
    """A uniform draw among all the ways of filling the batches from their windows."""
    members = bins.order.copy()
    firsts = run_starts(windows.top_bins)
    starts = windows.bounds[firsts].tolist()
    stops = bins.stops[windows.top_bins[firsts]].tolist()
    for start, stop in zip(starts, stops, strict=True):
        window = members[start:stop]
        if len(window) >= _LARGE_WINDOW and members.dtype == np.int32:
            shuffle_by_sorting(window, rng)
        else:
            rng.shuffle(window)
    return members


def _highest_allowed(bins: LengthBins, low: Ints, is_allowed: Callable[[Ints], Bools]) -> Ints:
    """For each of the bins `low`, the highest bin of its bucket that is allowed, by bisection."""
    high = bins.last_in_bucket(low)
    while (low < high).any():
        middle = (low + high + 1) // 2
        allowed = is_allowed(middle)
        high = np.where(allowed, high, np.maximum(low, middle - 1))
        low = np.where(allowed, middle, low)
    return low


def expected_mates_again(bins: LengthBins, windows: DrawWindows) -> float:
    """The mean of `mates_again` over pairs of epochs, worked out without drawing any."""
    sizes = windows.sizes
    # Batches with the same top bin share one window.
    firsts = run_starts(windows.top_bins)
    stops = bins.stops[windows.top_bins[firsts]]
    open_examples = stops - windows.bounds[firsts]
    newcomers = np.diff(stops, prepend=0)
    taken = np.add.reduceat(sizes, firsts).astype(np.float64)
    pairs = np.add.reduceat(sizes * (sizes - 1.0), firsts)
    # The chance that two examples which are both open to a window land in one of its batches.
    meeting_chances = pairs / np.maximum(open_examples * (open_examples - 1.0), 1)
    # The chance that an example is passed over by a window in both of two epochs.
    staying_chances = (1 - taken / open_examples) ** 2

    still_open = 0.0  # examples that are open in both epochs
    met_once = 0.0  # pairs that have met in one epoch and are open in the other
    met_twice = 0.0
    for new, staying, meeting in zip(
        newcomers.tolist(), staying_chances.tolist(), meeting_chances.tolist(), strict=True
    ):
        still_open += new
        meet_now = still_open * (still_open - 1) * meeting if still_open > 1 else 0.0
        met_twice += (meet_now + 2 * met_once) * meeting
        met_once = (met_once + meet_now) * staying
        still_open *= staying
    return met_twice / max(pairs.sum(), 1)
