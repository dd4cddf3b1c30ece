"""Sorts examples into length bins, so that later stages work on a few thousand bins and not on examples.

A bin holds examples of nearly one length. A bucket is a run of bins, and no batch mixes two buckets. By default
all bins are one bucket. Explicit `Buckets` make several, and so do the strips of two-sided data.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from rankwise.planning.arrays import Floats, Ints, ascending, bounds_of, sort_exactly
from rankwise.planning.cost import example_costs, over_budget, padded_lengths, size_limits
from rankwise.planning.edges import least_padding_edges
from rankwise.planning.lengths import show
from rankwise.planning.options import Buckets, FixedShapes, PlanOptions

# Lengths within this share of each other are interchangeable; it costs half as much in padding.
_BIN_WIDTH = 0.002
_TWO_SIDED_BIN_WIDTH = 0.02
_MOST_STRIPS = 48


@dataclass(frozen=True)
class LengthBins:
    order: Ints  # the examples, bin by bin
    stops: Ints  # where each bin ends in `order`
    bucket_stops: Ints  # where each bucket ends, in bins
    longest: Floats  # the padded length of each bin
    cost: Floats  # of one example padded to it; rises within a bucket
    limit: Ints  # the largest batch at it; falls within a bucket

    def padded_to(self, top_bins: Ints) -> "LengthBins":
        """The same bins, with each budgeted as if its examples were as long as those of a higher one."""
        return replace(self, longest=self.longest[top_bins], cost=self.cost[top_bins], limit=self.limit[top_bins])

    def last_in_bucket(self, bins: Ints) -> Ints:
        """The highest bin of the bucket that each of `bins` is in."""
        bucket = np.searchsorted(self.bucket_stops, bins, side="right")
        return self.bucket_stops[bucket] - 1

    def highest_in(self, bounds: Ints) -> Ints:
        """The highest bin in each of the batches between `bounds`."""
        return np.searchsorted(self.stops, bounds[1:])


def sort_into_bins(lengths: Floats, options: PlanOptions, *, strips: bool = True) -> LengthBins:
    """With `strips=False`, two-sided examples all go in one bucket."""
    if lengths.ndim == 2:
        return _two_sided(lengths, options, _strip_count(lengths, options) if strips else 1)
    order, ordered = sort_exactly(lengths)
    if isinstance(options.buckets, FixedShapes):
        return _fixed_shapes(order, ordered, options, options.buckets)
    if isinstance(options.buckets, Buckets):
        return _explicit_buckets(order, ordered, options, options.buckets)
    edges = np.concatenate([_even_edges(ordered, _BIN_WIDTH), _size_changes(options)])
    stops = _stops_at(ordered, edges)
    return _bins(order, stops, [len(stops)], ordered[stops - 1], options)


def _bins(
    order: Ints, stops: Ints, bucket_stops: list[int] | Ints, longest: Floats, options: PlanOptions
) -> LengthBins:
    least_cost = np.min(options.max_tokens) * 1e-12  # so that empty examples can be divided by
    costs = np.maximum(example_costs(longest, options), least_cost)
    return LengthBins(order, stops, np.asarray(bucket_stops), longest, costs, size_limits(longest, options))


def _stops_at(ordered: Floats, edges: Floats) -> Ints:
    """Where the bins with these upper edges end in `ordered`. Empty bins are left out."""
    stops = np.searchsorted(ordered, edges, side="right")
    stops = np.sort(np.append(stops, len(ordered)))
    return stops[np.diff(stops, prepend=0) > 0]


def _even_edges(ordered: Floats, width: float) -> Floats:
    """Edges from the longest example down, each a share `width` below the last."""
    longest = ordered[-1]
    if longest == 0:
        return np.zeros(1)
    span = np.log(longest / max(ordered[0], longest * 1e-7))
    return longest * np.exp(-np.arange(0, span + width, width))


def _size_changes(options: PlanOptions) -> Floats:
    """The lengths at which one more example fits, so that no bin is sized by a length just past one."""
    costs = np.asarray(options.max_tokens) / np.arange(1, 1 / _BIN_WIDTH)
    if options.quadratic_length is None:
        return costs
    lengths = 2 * costs / (1 + np.sqrt(1 + 4 * costs / options.quadratic_length))  # solves n + n*n/q = cost
    return lengths * (1 + 1e-12)


def _fixed_shapes(order: Ints, ordered: Floats, options: PlanOptions, shapes: FixedShapes) -> LengthBins:
    edges = least_padding_edges(padded_lengths(ordered, options), shapes.count, options)
    bins = _bins(order, _stops_at(ordered, edges), [len(edges)], edges, options)
    if bins.limit[-1] < shapes.batch_multiple:
        raise ValueError(
            f"A batch of length {show(edges[-1])} has room for {bins.limit[-1]} examples, fewer than "
            f"batch_multiple={shapes.batch_multiple}. Raise max_tokens or max_batch_size, or lower the multiple."
        )
    return replace(bins, limit=bins.limit - bins.limit % shapes.batch_multiple)


def _explicit_buckets(order: Ints, ordered: Floats, options: PlanOptions, buckets: Buckets) -> LengthBins:
    # Examples over the budget get a bucket of their own, or they would shrink their whole bucket's batches.
    longest_that_fits = _size_changes(options)[0]
    stops = _stops_at(ordered, np.append(buckets.edges, longest_that_fits))
    longest = ordered[stops - 1]
    bins = _bins(order, stops, np.arange(1, len(stops) + 1), longest, options)
    if buckets.batch_size is None:
        return bins

    bucket = np.searchsorted(buckets.edges, longest)
    sizes = np.where(over_budget(longest, options), 1, np.asarray(buckets.batch_size)[bucket])
    too_large = np.flatnonzero(sizes > bins.limit)
    if len(too_large):
        first = too_large[0]
        raise ValueError(
            f"Bucket {bucket[first]} has batch_size {sizes[first]}, but only {bins.limit[first]} examples of its "
            f"longest length, {show(longest[first])}, fit a batch. Lower it, or raise max_tokens or max_batch_size."
        )
    return replace(bins, limit=sizes)


def _strip_count(lengths: Floats, options: PlanOptions) -> int:
    """Balances the padding across a strip, on the first side, with the padding along it, on the second."""
    sample = lengths[:: max(1, len(lengths) // 10_000)]
    batches = len(lengths) * np.mean(1 / size_limits(sample, options))
    first, second = (sample - sample.mean(axis=0)).T
    # The mean of equal fractions is not quite their value, so a constant side need not come out as zeros.
    if np.ptp(first) == 0 or first.std() == 0:
        return 1
    explained = first * np.sum(first * second) / np.sum(first * first)
    unexplained = max(np.std(second - explained), first.std() / 16)
    strips = np.sqrt(batches * (first.std() / unexplained) / 2)
    most = min(_MOST_STRIPS, max(1, batches / 3))
    return int(np.clip(strips, 1, most))


def _two_sided(lengths: Floats, options: PlanOptions, strips: int) -> LengthBins:
    """Each strip of like first lengths is a bucket, whose bins go by the second length."""
    edges = least_padding_edges(lengths[:, 0], strips, options, candidates=256)
    strip = np.searchsorted(edges, lengths[:, 0]).astype(np.uint8)
    strip[over_budget(lengths, options)] = len(edges)
    order = ascending(lengths[:, 1])
    order = order[np.argsort(strip[order], kind="stable")]

    stops, longest = [], []
    for start, stop in pairwise(np.unique(bounds_of(np.bincount(strip))).tolist()):
        longest_so_far = np.maximum.accumulate(lengths[order[start:stop]])
        second = longest_so_far[:, 1]
        strip_stops = _stops_at(second, _even_edges(second, _TWO_SIDED_BIN_WIDTH))
        stops.append(start + strip_stops)
        longest.append(longest_so_far[strip_stops - 1])
    bucket_stops = np.cumsum([len(strip_stops) for strip_stops in stops])
    return _bins(order, np.concatenate(stops), bucket_stops, np.concatenate(longest), options)
