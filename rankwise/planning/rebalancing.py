"""Cuts batches again until their number divides by the ranks and no row is left nearly empty."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from rankwise.planning.arrays import Ints, bounds_of, divide_up, run_starts
from rankwise.planning.bucket import Bucket, batch_count, buckets_of
from rankwise.planning.length_bins import LengthBins
from rankwise.planning.many_buckets import ManyBuckets

_MOST_ROWS_FOR_MATCHING = 1.01
_PRECISION = 1.002
_USUAL_RISE = 1.1  # of a batch's time over the mean, as batches hold whole examples


def balanced_bounds(
    bins: LengthBins,
    replicas: int,
    *,
    match_neighbours: bool,
    shared_by: Sequence[int],
    sync_groups: bool = False,
    least_rows: int = 0,
) -> Ints:
    """The bounds of a whole number of rows of batches, or of one batch for each example if that is fewer.

    Args:
        bins: The examples, and the largest batch at each length.
        replicas: The batches in a row.
        match_neighbours: Cuts each `replicas` neighbouring batches to one cost, unless that adds over 1% more rows.
        shared_by: Rounding up to whole rows leaves spare room. A bucket's shortest `shared_by[0]` rows share it
            evenly, then the shortest `shared_by[1]` share what is left of it, and so on.
        sync_groups: Gives each group whole rows of its own.
        least_rows: Makes at least so many rows.
    """
    buckets = ManyBuckets(bins)
    examples = len(bins.order)
    fewest = buckets.counts().tolist()
    rows = max(divide_up(sum(fewest), replicas), least_rows)
    matched = 1  # how many neighbours are cut to one cost
    if match_neighbours and replicas > 1 and len(fewest) == 1:
        matched_count = batch_count(buckets.large[0].cut(examples, replicas=replicas))
        matched_rows = max(divide_up(matched_count, replicas), least_rows)
        if matched_rows <= min(least_rows or rows * _MOST_ROWS_FOR_MATCHING, examples / replicas):
            fewest, rows, matched = [matched_count], matched_rows, replicas

    most = buckets.examples.tolist()
    if sync_groups:
        quotas = _quotas_in_whole_rows(fewest, most, _group_bounds(bins), replicas, least_rows)
    else:
        quotas = share_out(fewest, most, fewest, total=rows * replicas)
    all_tops = [np.zeros(1, dtype=np.int64), buckets.small_tops(np.array(quotas), level=bool(shared_by))]
    for number, bucket in buckets.large.items():
        tops = bucket.tops(bucket.stop, bucket.cut(bucket.stop, replicas=matched), quotas[number])
        sharing_counts = {min(len(tops), sharing_rows * replicas) for sharing_rows in shared_by}
        for sharing in sorted(sharing_counts - {1}, reverse=True):
            level(bucket, tops[-sharing:], matched if sharing > replicas else 1)
        all_tops.append(tops)
    return np.sort(np.concatenate(all_tops))


def least_time(bins: LengthBins, replicas: int, rows: int, *, sync_groups: bool, multiple: int = 1) -> float:
    """The least time for a batch at which the examples fill no more than `rows`; the most of use, if none does."""
    group_starts = _group_bounds(bins)[:-1] if sync_groups else [0]
    mean = bins.total_cost / (rows * replicas)
    buckets = ManyBuckets(bins, mean)

    def fits(time: float) -> bool:
        counts = buckets.counts(time) if multiple == 1 else ManyBuckets(bins.within(time, multiple)).counts()
        return bool(divide_up(np.add.reduceat(counts, group_starts), replicas).sum() <= rows)

    high = float(np.max(bins.cost * np.minimum(bins.limit, len(bins.order))))
    # Examples that are over the time have a batch each, so the time of the others may be far under the mean.
    low = float(bins.cost.min()) if fits(mean) else mean
    rise = _USUAL_RISE if low == mean else math.inf
    while high > low * _PRECISION:
        middle = min((low * high) ** 0.5, low * rise)
        low, high = (low, middle) if fits(middle) else (middle, high)
        rise = min(rise * rise, 1e9)
    return high


def bounds_by_bin(bins: LengthBins, replicas: int) -> Ints:
    """Cuts each bin on its own into batches that differ by one example at most, so that ties need no padding."""
    buckets = buckets_of(replace(bins, bucket_stops=np.arange(1, len(bins.stops) + 1)))
    fewest = [batch_count(bucket.cut(bucket.stop)) for bucket in buckets]
    whole_rows = divide_up(sum(fewest), replicas) * replicas
    quotas = share_out(fewest, [bucket.stop - bucket.start for bucket in buckets], fewest, total=whole_rows)
    sizes = []
    for bucket, quota in zip(buckets, quotas, strict=True):
        examples = bucket.stop - bucket.start
        sizes.append((examples + np.arange(quota)) // quota)
    return bounds_of(np.concatenate(sizes))


def level(bucket: Bucket, tops: Ints, replicas: int) -> None:
    """Moves `tops`, the bucket's last, to the cut of as many batches whose costliest is cheapest."""
    top = int(tops[0])
    sizes = tops - np.append(tops[1:], bucket.start)
    low = 0.0
    high = bucket.cost_at(top) * int(sizes.max())
    best = None
    for _ in range(40):
        target = (low + high) / 2
        runs = bucket.cut(top, target, replicas)
        if batch_count(runs) <= len(tops):
            high, best = target, runs
        else:
            low = target
        if high - low < high / 2000:
            break
    best = best or bucket.cut(top, high, replicas)
    if batch_count(best) <= len(tops):
        tops[:] = bucket.tops(top, best, len(tops))


def share_out(fewest: list[int], most: list[int], loads: Sequence[float], *, total: int) -> list[int]:
    """A number between each of `fewest` and `most`, as near `total` in all as they allow.

    Each spare one goes where the load on each is highest, and so where it thins the others least.
    """
    quotas = list(fewest)
    spare = total - sum(quotas)
    # Of equal loads on each, the largest is thinned least.
    queue = [(-load / quota, -quota, number) for number, (load, quota) in enumerate(zip(loads, quotas, strict=True))]
    heapq.heapify(queue)
    while spare > 0 and queue:
        _, _, number = heapq.heappop(queue)
        if quotas[number] < most[number]:
            quotas[number] += 1
            spare -= 1
            heapq.heappush(queue, (-loads[number] / quotas[number], -quotas[number], number))
    return quotas


def _group_bounds(bins: LengthBins) -> list[int]:
    """Where each group's buckets begin, and where the last end."""
    assert bins.groups is not None
    return [*run_starts(bins.groups[bins.bucket_stops - 1]).tolist(), len(bins.bucket_stops)]


def _quotas_in_whole_rows(
    fewest: list[int], most: list[int], group_bounds: list[int], replicas: int, least_rows: int
) -> list[int]:
    """Each bucket's number of batches, such that each group's fill whole rows as far as its examples allow."""
    groups = [slice(first, last) for first, last in pairwise(group_bounds)]
    loads = [sum(fewest[group]) for group in groups]
    most_rows = [divide_up(sum(most[group]), replicas) for group in groups]
    rows = share_out([divide_up(load, replicas) for load in loads], most_rows, loads, total=least_rows)
    quotas = []
    for group, own_rows in zip(groups, rows, strict=True):
        quotas += share_out(fewest[group], most[group], fewest[group], total=own_rows * replicas)
    return quotas
