"""Cuts batches again until their number divides by the ranks and no row is left nearly empty."""

import heapq
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rankwise.planning.arrays import Ints, bounds_of, divide_up
from rankwise.planning.cutting import Cutter, batch_count, cutters_of
from rankwise.planning.length_bins import LengthBins

_MOST_ROWS_FOR_MATCHING = 1.01


def balanced_bounds(bins: LengthBins, replicas: int, *, match_neighbours: bool, shared_by: Sequence[int]) -> Ints:
    """The bounds of a whole number of rows of batches, or of one batch for each example if that is fewer.

    With `match_neighbours`, each `replicas` neighbouring batches are cut to one cost, unless that adds over 1% more
    rows. Rounding up to whole rows leaves spare room. The shortest `shared_by[0]` rows share it evenly, then the
    shortest `shared_by[1]` share what is left of it, and so on.
    """
    cutters = cutters_of(bins)
    examples = len(bins.order)
    cuts = [cutter.cut(cutter.stop) for cutter in cutters]
    rows = divide_up(sum(map(batch_count, cuts)), replicas)
    matched = 1  # how many neighbours are cut to one cost
    if match_neighbours and replicas > 1 and len(cutters) == 1:
        matched_runs = cutters[0].cut(examples, replicas=replicas)
        matched_rows = divide_up(batch_count(matched_runs), replicas)
        if matched_rows <= min(rows * _MOST_ROWS_FOR_MATCHING, examples / replicas):
            cuts, rows, matched = [matched_runs], matched_rows, replicas

    fewest = [batch_count(runs) for runs in cuts]
    quotas = _share_out(cutters, fewest, min(rows * replicas, examples))
    all_tops = []
    for cutter, runs, quota in zip(cutters, cuts, quotas, strict=True):
        tops = cutter.tops(cutter.stop, runs, quota)
        sharing_counts = {min(quota, sharing_rows * replicas) for sharing_rows in shared_by}
        for sharing in sorted(sharing_counts, reverse=True):
            level(cutter, tops[-sharing:], matched if sharing > replicas else 1)
        all_tops.append(tops[::-1])
    return np.concatenate([[0], *all_tops])


def bounds_by_bin(bins: LengthBins, replicas: int) -> Ints:
    """Cuts each bin on its own into batches that differ by one example at most, so that ties need no padding."""
    cutters = cutters_of(replace(bins, bucket_stops=np.arange(1, len(bins.stops) + 1)))
    fewest = [batch_count(cutter.cut(cutter.stop)) for cutter in cutters]
    whole_rows = divide_up(sum(fewest), replicas) * replicas
    quotas = _share_out(cutters, fewest, min(whole_rows, len(bins.order)))
    sizes = []
    for cutter, quota in zip(cutters, quotas, strict=True):
        examples = cutter.stop - cutter.start
        sizes.append((examples + np.arange(quota)) // quota)
    return bounds_of(np.concatenate(sizes))


def level(cutter: Cutter, tops: Ints, replicas: int) -> None:
    """Moves `tops`, the bucket's last, to the cut of as many batches whose costliest is cheapest."""
    top = int(tops[0])
    sizes = tops - np.append(tops[1:], cutter.start)
    low = 0.0
    high = cutter.cost_at(top) * int(sizes.max())
    best = None
    for _ in range(40):
        target = (low + high) / 2
        runs = cutter.cut(top, target, replicas)
        if batch_count(runs) <= len(tops):
            high, best = target, runs
        else:
            low = target
        if high - low < high / 2000:
            break
    best = best or cutter.cut(top, high, replicas)
    if batch_count(best) <= len(tops):
        tops[:] = cutter.tops(top, best, len(tops))


def _share_out(cutters: list[Cutter], fewest: list[int], total: int) -> list[int]:
    """Each bucket's number of batches, `total` in all. A spare batch goes where it thins the others least."""
    quotas = list(fewest)
    queue = [(-float(quota), bucket) for bucket, quota in enumerate(quotas)]
    heapq.heapify(queue)
    spare = total - sum(quotas)
    while spare:
        _, bucket = heapq.heappop(queue)
        examples = cutters[bucket].stop - cutters[bucket].start
        if quotas[bucket] < examples:
            quotas[bucket] += 1
            spare -= 1
            heapq.heappush(queue, (-(fewest[bucket] ** 2) / quotas[bucket], bucket))
    return quotas
