"""Re-cuts batches until their number divides by the ranks and no step is left nearly empty."""

import heapq
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rankwise.planning.arrays import Ints
from rankwise.planning.cutting import Lane, count, lanes_of
from rankwise.planning.ladder import Ladder


def whole_steps(batches: int, replicas: int) -> int:
    return -(-batches // replicas)


def even_bounds(ladder: Ladder, replicas: int, matched: bool, tails: Sequence[int]) -> Ints:
    """The bounds of a whole number of steps' batches, or of one batch for each example if that is fewer.

    With `matched`, neighbouring batches are cut to one cost, unless that adds over 1% more steps. The last
    `tails[0]` steps share the spare room evenly, then the last `tails[1]` share what is left of it, and so on.
    """
    lanes, examples = lanes_of(ladder), len(ladder.order)
    cuts = [lane.cut(lane.stop) for lane in lanes]
    steps, width = whole_steps(sum(map(count, cuts)), replicas), 1
    if matched and replicas > 1 and len(lanes) == 1:
        runs = lanes[0].cut(examples, width=replicas)
        matched_steps = whole_steps(count(runs), replicas)
        if matched_steps <= min(steps * 1.01, examples / replicas):
            cuts, steps, width = [runs], matched_steps, replicas
    quotas = _share_out(lanes, [count(runs) for runs in cuts], min(steps * replicas, examples))
    all_tops = []
    for lane, runs, quota in zip(lanes, cuts, quotas, strict=True):
        tops = lane.tops(lane.stop, runs, quota)
        for tail in sorted({min(quota, steps * replicas) for steps in tails}, reverse=True):
            _level(lane, tops[-tail:], width if tail > replicas else 1)
        all_tops.append(tops[::-1])
    return np.concatenate([[0], *all_tops])


def bounds_by_rung(ladder: Ladder, replicas: int) -> Ints:
    """Cuts each rung on its own into batches that differ by one example at most, so that ties need no padding."""
    lanes = lanes_of(replace(ladder, lanes=np.arange(1, len(ladder.stops) + 1)))
    fewest = [count(lane.cut(lane.stop)) for lane in lanes]
    quotas = _share_out(lanes, fewest, min(whole_steps(sum(fewest), replicas) * replicas, len(ladder.order)))
    sizes = [(lane.stop - lane.start + np.arange(quota)) // quota for lane, quota in zip(lanes, quotas, strict=True)]
    return np.cumsum(np.concatenate([[0], *sizes]))


def _share_out(lanes: list[Lane], quotas: list[int], total: int) -> list[int]:
    """Gives each spare batch to the lane where it thins the others least."""
    queue = [(-float(quota), index) for index, quota in enumerate(quotas)]
    heapq.heapify(queue)
    fewest, spare = list(quotas), total - sum(quotas)
    while spare:
        _, index = heapq.heappop(queue)
        if quotas[index] < lanes[index].stop - lanes[index].start:
            quotas[index] += 1
            spare -= 1
            heapq.heappush(queue, (-(fewest[index] ** 2) / quotas[index], index))
    return quotas


def _level(lane: Lane, tops: Ints, width: int) -> None:
    """Moves `tops` in place to the cut of as many batches whose costliest is cheapest."""
    top, best = int(tops[0]), None
    low, high = 0.0, lane.cost_at(top) * (top - lane.start)
    high = min(high, lane.cost_at(top) * int(np.max(tops - np.append(tops[1:], lane.start))))
    for _ in range(40):
        target = (low + high) / 2
        runs = lane.cut(top, target, width)
        if count(runs) <= len(tops):
            high, best = target, runs
        else:
            low = target
        if high - low < high / 2000:
            break
    best = best or lane.cut(top, high, width)
    if count(best) <= len(tops):
        tops[:] = lane.tops(top, best, len(tops))
