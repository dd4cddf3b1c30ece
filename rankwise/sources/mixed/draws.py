"""Chooses how often each of a source's examples is in an epoch.

The draws from the shortest groups, however many of those are taken, are always within one of their average. That is
what lets every epoch fill the same slots.
"""

from bisect import bisect_right

import numpy as np

from rankwise.planning.arrays import Ints
from rankwise.sources.mixed.groups import Groups

_GOLDEN_RATIO = (5**0.5 - 1) / 2


def draw_least_seen(seen: Ints, bounds: Ints, count: int) -> Ints:
    """`count` draws, of which none repeats an example while another has been seen less often.

    `seen` says how often each example has been trained. The examples are in groups between `bounds`, and those of a
    group take turns in their order.
    """
    level = _level_reached(seen, count)
    draws = np.maximum(level - seen, 0)
    extra = count - int(draws.sum())

    # The extra draws begin the next time through the source. Each group should be equally far through that.
    is_ahead = seen > level
    ahead = np.add.reduceat(is_ahead, bounds[:-1], dtype=np.int64)
    due = np.diff(bounds * (int(ahead.sum()) + extra) // len(seen))
    wanted = np.maximum(due - ahead, 0)
    if wanted.sum() > extra:  # an epoch that was cut short has left some groups further ahead than is due
        wanted = np.diff(np.cumsum(wanted) * extra // wanted.sum(), prepend=0)

    waiting = np.cumsum(~is_ahead)
    waiting_before_group = np.concatenate([[0], waiting])[bounds[:-1]]
    has_turn = waiting <= np.repeat(waiting_before_group + wanted, np.diff(bounds))
    return draws + (has_turn & ~is_ahead)


def draw_by_weight(groups: Groups, *, start: float, epoch: int) -> Ints:
    """Each example's average number of draws, rounded up or down. `start` is a random number from 0 to 1.

    This is systematic sampling. Its offset moves by the golden ratio, so that the roundings of a few epochs cancel.
    """
    offset = (start + epoch * _GOLDEN_RATIO) % 1
    expected = groups.expected_before(np.arange(len(groups.order) + 1))
    whole = np.floor(expected)
    return np.diff(whole + (expected - whole > offset)).astype(np.int64)


def _level_reached(seen: Ints, count: int) -> int:
    """The most times that every example can have been seen after `count` more draws."""
    examples_by_times = np.bincount(seen)
    times = np.arange(len(examples_by_times))

    def draws_needed(level: int) -> int:
        return int(np.sum(examples_by_times * np.maximum(level - times, 0)))

    levels = range(len(times) + count // len(seen) + 1)
    return bisect_right(levels, count, key=draws_needed) - 1
