"""Gives examples new batch-mates each epoch, for as little padding as that can cost.

Batch sizes are fixed once. Each batch may then draw any example that is not yet placed, up to a rung a little
above its own: its reach. Overlapping windows of this kind need half the padding of separate buckets for the
same mixing, and the reach is longest where lengths are dense and batches large.
"""

from collections.abc import Callable

import numpy as np

from rankwise.planning.arrays import Bools, Ints, run_starts
from rankwise.planning.ladder import Ladder

_MATES_AGAIN = 0.13  # in expectation, which leaves room below the promised 15%
MOST_MATES_AGAIN = 0.137
_MOST_EXTRA_PADDING = 0.10  # a set of a few batches cannot be mixed at any sensible price


def mixing_reach(ladder: Ladder, cut: Callable[[Ints], tuple[Ints, Ints]]) -> Ints:
    """For each rung, the rung that its batches draw up to. `cut` gives the batches' bounds and reach for it."""

    def outcome(reach: Ints) -> tuple[float, float]:
        bounds, batch_reach = cut(reach)
        padded = np.sum(np.diff(bounds) * ladder.cost[reach[ladder.rung_of(bounds)]])
        return expected_mates_again(ladder, bounds, batch_reach), float(padded)

    best = np.arange(len(ladder.stops))
    least, tight = outcome(best)
    if least <= _MATES_AGAIN:
        return best
    low, high = -14.0, 6.0
    for _ in range(9):
        middle = (low + high) / 2
        reach = _reach_at_price(ladder, 2**middle)
        mates, padded = outcome(reach)
        affordable = padded <= tight * (1 + _MOST_EXTRA_PADDING)
        if affordable and mates <= max(least, _MATES_AGAIN):
            best, least = reach, mates
        low, high = (middle, high) if affordable and mates > _MATES_AGAIN else (low, middle)
        if affordable and _MATES_AGAIN * 0.95 < mates <= _MATES_AGAIN:
            break
    return best


def _reach_at_price(ladder: Ladder, price: float) -> Ints:
    """Padding grows with a window's examples times its span, and the pairs it parts with the batch size squared."""
    size = np.minimum(ladder.limit, len(ladder.order)).astype(np.float64)
    allowance = price * np.median(ladder.cost / size) * size**2

    def affordable(upper: Ints) -> Bools:
        window = ladder.stops[upper] - ladder.stops + size[upper]
        return window * (ladder.cost[upper] - ladder.cost) <= allowance[upper]

    return np.maximum.accumulate(_highest(ladder, np.arange(len(size)), affordable))


def free_reach(ladder: Ladder, sizes: Ints, reach: Ints, replicas: int) -> Ints:
    """Lifts each batch's reach as far as it goes without costing more than its step does already."""
    costs = sizes * ladder.cost[reach]
    step = (np.arange(len(sizes)) + -len(sizes) % replicas) // replicas
    step_cost = np.maximum.reduceat(costs, run_starts(step))[step]
    starts = run_starts(sizes, reach, step_cost)
    size, allowed = sizes[starts], step_cost[starts]
    lifted = _highest(
        ladder,
        reach[starts],
        lambda upper: (size * ladder.cost[upper] <= allowed) & (size <= ladder.limit[upper]),
    )
    # A batch that drew past the next one's reach could leave that one an example too long for it.
    return np.repeat(np.minimum.accumulate(lifted[::-1])[::-1], np.diff(starts, append=len(sizes)))


def draw_members(ladder: Ladder, bounds: Ints, reach: Ints, rng: np.random.Generator) -> Ints:
    """A uniform draw among all the ways of filling the batches within their reach."""
    members, starts = ladder.order.copy(), run_starts(reach)
    for start, stop in zip(bounds[starts].tolist(), ladder.stops[reach[starts]].tolist(), strict=True):
        members[start:stop] = members[start:stop][rng.permutation(stop - start)]
    return members


def _highest(ladder: Ladder, low: Ints, allowed: Callable[[Ints], Bools]) -> Ints:
    """For each of `low`, the highest rung of its lane that is `allowed`, by bisection."""
    high = ladder.lane_top(low)
    while (low < high).any():
        middle = (low + high + 1) // 2
        fits = allowed(middle)
        low, high = np.where(fits, middle, low), np.where(fits, high, np.maximum(low, middle - 1))
    return low


def expected_mates_again(ladder: Ladder, bounds: Ints, reach: Ints) -> float:
    sizes, starts = np.diff(bounds), run_starts(reach)
    ends = ladder.stops[reach[starts]]
    slots = np.add.reduceat(sizes, starts).astype(np.float64)
    pairs = np.add.reduceat(sizes * (sizes - 1.0), starts)
    taken = slots / (ends - bounds[starts])
    # Two examples that are both open to a window land in one of its batches with this chance...
    together = pairs / np.maximum((ends - bounds[starts]) * (ends - bounds[starts] - 1.0), 1)
    # ...and `waiting` sums the squared chances that each example is still open, as two epochs must agree.
    waiting, met, again = 0.0, 0.0, 0.0
    for new, left, chance in zip(
        np.diff(ends, prepend=0).tolist(), ((1 - taken) ** 2).tolist(), together.tolist(), strict=True
    ):
        waiting += new
        now = waiting * max(waiting - 1, 0) * chance
        again += (now + 2 * met) * chance
        met = (met + now) * left
        waiting *= left
    return again / max(pairs.sum(), 1)
