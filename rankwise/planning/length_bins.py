"""Sorts examples into length bins, so that later stages work on a few thousand bins and not on examples.

A bin holds examples of nearly one length. A bucket is a run of bins, and no batch mixes two buckets. By default
all bins are one bucket. Explicit `Buckets` make several, and so do groups and the strips of two-sided data.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from rankwise.planning.arrays import Floats, Ints, ascending, bounds_of, group_numbers, ranges, run_starts, sort_exactly
from rankwise.planning.cost import both_sides, example_costs, over_budget, padded_lengths, size_limits
from rankwise.planning.edges import least_padding_edges
from rankwise.planning.groups import members_by_group
from rankwise.planning.lengths import show
from rankwise.planning.options import Buckets, FixedShapes, PlanOptions

# Lengths within this share of each other are interchangeable; it costs half as much in padding.
_BIN_WIDTH = 0.002
_TWO_SIDED_BIN_WIDTH = 0.02
_MOST_STRIPS = 48
_EXAMPLES_FOR_NARROW_BINS = 30_000  # in a mean group
_WIDEST_BIN = 0.04


@dataclass(frozen=True)
class LengthBins:
    order: Ints  # the examples, bin by bin
    stops: Ints  # where each bin ends in `order`
    bucket_stops: Ints  # where each bucket ends, in bins
    longest: Floats  # the padded length of each bin
    cost: Floats  # the time of one example padded to it; rises within a bucket
    limit: Ints  # the largest batch at it; falls within a bucket
    groups: Ints | None = None  # of each bin, rising

    @property
    def total_cost(self) -> float:
        """The time of all examples, each padded to its bin's length."""
        return float(np.sum(np.diff(self.stops, prepend=0) * self.cost))

    def within(self, time: float, multiple: int = 1) -> "LengthBins":
        """The same bins, with no batch larger than takes this time. Sizes are multiples of `multiple`."""
        sizes = np.minimum(time * (1 + 1e-12) / self.cost, self.limit).astype(np.int64)
        return replace(self, limit=np.maximum(sizes - sizes % multiple, multiple))

    def padded_to(self, top_bins: Ints) -> "LengthBins":
        """The same bins, with each budgeted as if its examples were as long as those of a higher one."""
        return replace(self, longest=self.longest[top_bins], cost=self.cost[top_bins], limit=self.limit[top_bins])

    def sample(self, count: int) -> "LengthBins":
        """At most `count` of the buckets. The chance of each goes by its examples."""
        places = (np.arange(count) + 0.5) * len(self.order) / count
        chosen = np.unique(np.searchsorted(self.stops[self.bucket_stops - 1], places))
        bin_counts = np.diff(self.bucket_stops, prepend=0)[chosen]
        bins = ranges(self.bucket_stops[chosen] - bin_counts, bin_counts)
        sizes = np.diff(self.stops, prepend=0)[bins]
        order = self.order[ranges(self.stops[bins] - sizes, sizes)]
        bucket_stops = np.cumsum(bin_counts)
        return LengthBins(order, np.cumsum(sizes), bucket_stops, self.longest[bins], self.cost[bins], self.limit[bins])

    def rough_bounds(self) -> Ints:
        """The bounds of batches of about the largest size, for estimates. Some may be an example over it."""
        batches_before = np.append(0, np.cumsum(np.diff(self.stops, prepend=0) / self.limit))
        bounds = np.interp(np.arange(batches_before[-1]), batches_before, np.append(0, self.stops))
        return np.union1d(bounds.astype(np.int64), self.stops[self.bucket_stops - 1])

    def last_in_bucket(self, bins: Ints) -> Ints:
        """The highest bin of the bucket that each of `bins` is in."""
        bucket = np.searchsorted(self.bucket_stops, bins, side="right")
        return self.bucket_stops[bucket] - 1

    def highest_in(self, bounds: Ints) -> Ints:
        """The highest bin in each of the batches between `bounds`."""
        return np.searchsorted(self.stops, bounds[1:])


def sort_into_bins(lengths: Floats, groups: Ints | None, options: PlanOptions, *, strips: bool = True) -> LengthBins:
    """With `strips=False`, a group's two-sided examples all go in one bucket."""
    if lengths.ndim == 1:
        if groups is None:
            return _one_sided(lengths, options)
        if options.buckets is None:
            return _of_groups(lengths, groups, options)
        return _split_by_group(_one_sided(lengths, options), groups)
    if groups is None:
        return _two_sided(lengths, options, strips=strips)
    members = list(members_by_group(groups))
    return _joined([_two_sided(lengths[own], options, strips=strips) for own in members], members, groups)


def _one_sided(lengths: Floats, options: PlanOptions) -> LengthBins:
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
    costs = example_costs(longest, options)
    costs = np.maximum(costs, (costs.max() or 1) * 1e-12)  # so that empty examples can be divided by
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
    if options.cost is not None or options.max_tokens is None:
        return np.zeros(0)
    costs = np.asarray(options.max_tokens) / np.arange(1, 1 / _BIN_WIDTH) - options.row_length
    if not (options.is_sized_by_budget and isinstance(options.quadratic_length, float)):
        return costs
    costs = np.maximum(costs, 0)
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
    longest_that_fits = ordered[~over_budget(ordered, options)].max(initial=-1)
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


def _of_groups(lengths: Floats, groups: Ints, options: PlanOptions) -> LengthBins:
    """A bucket for each group. Small groups get wider bins, as one for nearly each example would gain nothing."""
    examples_a_group = len(lengths) / (int(groups.max()) + 1)
    width = float(np.clip(_BIN_WIDTH * _EXAMPLES_FOR_NARROW_BINS / examples_a_group, _BIN_WIDTH, _WIDEST_BIN))
    # The leading bits of a float rise with it in steps of a like share, which serves as a logarithm on any machine.
    level_bits = 8 + math.ceil(math.log2(1 / width))  # the exponent's, and those of the fraction
    keys = groups.astype(np.int64) << level_bits
    keys |= np.abs(lengths).astype(np.float32).view(np.int32) >> (31 - level_bits)
    order, sorted_keys = sort_exactly(keys.astype(np.float64))
    starts = run_starts(sorted_keys)
    longest = np.maximum.reduceat(lengths[order], starts)
    stops, group = np.append(starts[1:], len(order)), groups[order[starts]]
    return replace(_bins(order, stops, np.append(run_starts(group)[1:], len(stops)), longest, options), groups=group)


def _split_by_group(bins: LengthBins, groups: Ints) -> LengthBins:
    """Each group gets its own copy of the buckets and bins in which it has examples."""
    places = ascending(groups[bins.order])
    order = bins.order[places]
    old_bins = group_numbers(np.append(0, bins.stops))[places]
    starts = run_starts(groups[order], old_bins)
    stops, group, old = np.append(starts[1:], len(order)), groups[order[starts]], old_bins[starts]
    bucket_stops = np.append(run_starts(group, bins.last_in_bucket(old))[1:], len(stops))
    return LengthBins(order, stops, bucket_stops, bins.longest[old], bins.cost[old], bins.limit[old], group)


def _joined(bins: list[LengthBins], members: list[Ints], groups: Ints) -> LengthBins:
    """The bins of all groups, given each group's own bins and examples."""
    bin_counts = np.array([len(own.stops) for own in bins])
    bucket_counts = [len(own.bucket_stops) for own in bins]
    examples_before = np.repeat(bounds_of(np.array([len(own) for own in members]))[:-1], bin_counts)
    bins_before = np.repeat(bounds_of(bin_counts)[:-1], bucket_counts)
    return LengthBins(
        order=np.concatenate([examples[own.order] for own, examples in zip(bins, members, strict=True)]),
        stops=np.concatenate([own.stops for own in bins]) + examples_before,
        bucket_stops=np.concatenate([own.bucket_stops for own in bins]) + bins_before,
        longest=np.concatenate([own.longest for own in bins]),
        cost=np.concatenate([own.cost for own in bins]),
        limit=np.concatenate([own.limit for own in bins]),
        groups=np.repeat(groups[[own[0] for own in members]], bin_counts),
    )


def _side_weights(lengths: Floats, options: PlanOptions) -> Floats:
    """What one more unit of padding costs on each side of a mean example."""
    if options.cost is None:
        return np.ones(lengths.shape[1])
    mean = lengths.mean(axis=0)
    nudges = np.maximum(mean, 1e-9) * 0.1
    times = example_costs(np.vstack([mean, mean + np.diag(nudges)]), options)
    return np.maximum(times[1:] - times[0], 0) / nudges


def _strip_count(first: Floats, second: Floats, batches: float) -> int:
    """Balances the padding across a strip, on the first side, with the padding along it, on the second."""
    first, second = first - first.mean(), second - second.mean()
    # The mean of equal fractions is not quite their value, so a constant side need not come out as zeros.
    if np.ptp(first) == 0 or first.std() == 0:
        return 1
    explained = first * np.sum(first * second) / np.sum(first * first)
    unexplained = max(np.std(second - explained), first.std() / 16)
    strips = np.sqrt(batches * (first.std() / unexplained) / 2)
    most = min(_MOST_STRIPS, max(1, batches / 3))
    return int(np.clip(strips, 1, most))


def _two_sided(lengths: Floats, options: PlanOptions, *, strips: bool) -> LengthBins:
    """Each strip of like first lengths is a bucket, whose bins go by the second length, or by all the others."""
    sample = lengths[:: max(1, len(lengths) // 10_000)]
    weights = _side_weights(sample, options)

    def second_side(lengths: Floats) -> Floats:
        return lengths[:, 1] if lengths.shape[1] == 2 else both_sides(lengths[:, 1:] * weights[1:])

    batches = len(lengths) * np.mean(1 / np.minimum(size_limits(sample, options), options.batch_size or np.inf))
    weighted = sample * weights
    strip_count = _strip_count(weighted[:, 0], both_sides(weighted[:, 1:]), batches) if strips else 1
    edges = least_padding_edges(lengths[:, 0], strip_count, replace(options, cost=None), candidates=256)
    strip = np.searchsorted(edges, lengths[:, 0]).astype(np.uint8)
    strip[over_budget(lengths, options)] = len(edges)
    order = ascending(second_side(lengths))
    order = order[np.argsort(strip[order], kind="stable")]

    stops, longest = [], []
    for start, stop in pairwise(np.unique(bounds_of(np.bincount(strip))).tolist()):
        longest_so_far = np.maximum.accumulate(lengths[order[start:stop]])
        second = second_side(longest_so_far)
        strip_stops = _stops_at(second, _even_edges(second, _TWO_SIDED_BIN_WIDTH))
        stops.append(start + strip_stops)
        longest.append(longest_so_far[strip_stops - 1])
    bucket_stops = np.cumsum([len(strip_stops) for strip_stops in stops])
    return _bins(order, np.concatenate(stops), bucket_stops, np.concatenate(longest), options)
