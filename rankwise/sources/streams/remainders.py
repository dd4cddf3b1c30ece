"""Chooses the examples that wait for the next buffer, as their group has too few in this one to fill a batch."""

from typing import NamedTuple

import numpy as np

from rankwise.planning.arrays import Bools, Ints, ascending, bounds_of

# A resume must read again from the oldest example that waits, so none waits for more buffers than this.
_MOST_BUFFERS_WAITED = 16


class GroupUnits(NamedTuple):
    """Numbers of examples."""

    batch: int
    row: int  # that a group needs at a time: a batch, or one for each rank under `sync_groups`
    step: int
    is_exact: bool  # whether batches are sized by their examples. If not, these are only means.


def remainders(groups: Ints, units: GroupUnits, *, buffers_back: float) -> Bools:
    """Marks the last few examples of each group, and at most half of all.

    Args:
        groups: Of the buffer's examples.
        units: What the others are to fill.
        buffers_back: How many buffers' worth has been read since the oldest of the examples.
    """
    sizes = np.bincount(groups)
    for unit in (units.row, units.batch):
        waiting = sizes % unit if units.is_exact else np.where(2 * sizes < unit, sizes, 0)
        if 2 * waiting.sum() <= len(groups):
            break
    if buffers_back > _MOST_BUFFERS_WAITED / 2:
        waiting[(waiting == sizes) | (buffers_back > _MOST_BUFFERS_WAITED)] = 0
    fewest_first = ascending(waiting)
    waiting[fewest_first[2 * np.cumsum(waiting[fewest_first]) > len(groups)]] = 0

    # The largest groups give up further batches, so that the rest make whole steps.
    needed = int(np.sum(-(-(sizes - waiting) // unit)))
    if units.is_exact and needed * unit > units.step:
        for _ in range(needed % (units.step // unit)):
            largest = int(np.argmax(sizes - waiting))
            waiting[largest] += min(unit, sizes[largest] - waiting[largest])

    by_group = ascending(groups)
    is_waiting = np.empty(len(groups), dtype=bool)
    is_waiting[by_group] = np.arange(len(groups)) >= (bounds_of(sizes)[1:] - waiting)[groups[by_group]]
    return is_waiting
