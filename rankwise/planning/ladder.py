"""Sorts examples onto a ladder of rungs, so that later steps work on a few thousand rungs, not on examples.

A rung holds examples of nearly one length. A lane is a run of rungs that batches may be cut from: all of them
by default, or one explicit bucket, or one strip of two-sided data.
"""

from dataclasses import dataclass, replace

import numpy as np

from rankwise.planning.arrays import Floats, Ints, ascending, sort_exactly
from rankwise.planning.cost import example_costs, over_budget, padded_lengths, size_limits
from rankwise.planning.edges import least_padding_edges
from rankwise.planning.lengths import show
from rankwise.planning.options import Buckets, FixedShapes, PlanOptions

# Lengths within this share of each other are interchangeable; it costs half as much in padding.
_RUNG_WIDTH = 0.002
_TWO_SIDED_RUNG_WIDTH = 0.02
_MOST_STRIPS = 48


@dataclass(frozen=True)
class Ladder:
    order: Ints  # examples, rung by rung
    stops: Ints  # where each rung ends in `order`
    lanes: Ints  # where each lane ends, in rungs
    longest: Floats  # the padded length of each rung
    cost: Floats  # of one example padded to it; rises within a lane
    limit: Ints  # the largest batch at it; falls within a lane

    def reaching(self, reach: Ints) -> "Ladder":
        """The ladder on which each rung is budgeted as the higher rung `reach`."""
        return replace(self, longest=self.longest[reach], cost=self.cost[reach], limit=self.limit[reach])

    def lane_top(self, rungs: Ints) -> Ints:
        return self.lanes[np.searchsorted(self.lanes, rungs, side="right")] - 1

    def rung_of(self, bounds: Ints) -> Ints:
        """The highest rung in each of the batches between `bounds`."""
        return np.searchsorted(self.stops, bounds[1:])


def build_ladder(lengths: Floats, options: PlanOptions, strips: bool = True) -> Ladder:
    if lengths.ndim == 2:
        return _two_sided(lengths, options, _strip_count(lengths, options) if strips else 1)
    order, ordered = sort_exactly(lengths)
    if isinstance(options.buckets, FixedShapes):
        return _fixed_shapes(order, ordered, options, options.buckets)
    if isinstance(options.buckets, Buckets):
        return _explicit_buckets(order, ordered, options, options.buckets)
    stops = _stops_at(ordered, np.concatenate([_grid(ordered, _RUNG_WIDTH), _size_changes(options)]))
    return _ladder(order, stops, [len(stops)], ordered[stops - 1], options)


def _ladder(order: Ints, stops: Ints, lanes: list[int] | Ints, longest: Floats, options: PlanOptions) -> Ladder:
    costs = np.maximum(example_costs(longest, options), np.min(options.max_tokens) * 1e-12)
    return Ladder(order, stops, np.asarray(lanes), longest, costs, size_limits(longest, options))


def _stops_at(ordered: Floats, edges: Floats) -> Ints:
    stops = np.union1d(np.searchsorted(ordered, edges, side="right"), [len(ordered)])
    return stops[stops > 0]


def _grid(ordered: Floats, width: float) -> Floats:
    if ordered[-1] == 0:
        return np.zeros(1)
    span = np.log(ordered[-1] / max(ordered[0], ordered[-1] * 1e-7))
    return ordered[-1] * np.exp(-np.arange(0, span + width, width))


def _size_changes(options: PlanOptions) -> Floats:
    """The lengths at which one more example fits, so that no rung is sized by a length just past one."""
    costs = np.asarray(options.max_tokens) / np.arange(1, 1 / _RUNG_WIDTH)
    if options.quadratic_length is None:
        return costs
    return 2 * costs / (1 + np.sqrt(1 + 4 * costs / options.quadratic_length)) * (1 + 1e-12)


def _fixed_shapes(order: Ints, ordered: Floats, options: PlanOptions, shapes: FixedShapes) -> Ladder:
    edges = least_padding_edges(padded_lengths(ordered, options), shapes.count, options)
    ladder = _ladder(order, _stops_at(ordered, edges), [len(edges)], edges, options)
    if ladder.limit[-1] < shapes.batch_multiple:
        raise ValueError(
            f"A batch of length {show(edges[-1])} has room for {ladder.limit[-1]} examples, fewer than "
            f"batch_multiple={shapes.batch_multiple}. Raise max_tokens or max_batch_size, or lower the multiple."
        )
    return replace(ladder, limit=ladder.limit - ladder.limit % shapes.batch_multiple)


def _explicit_buckets(order: Ints, ordered: Floats, options: PlanOptions, buckets: Buckets) -> Ladder:
    # Examples over the budget get a lane of their own, or they would shrink their whole bucket's batches.
    stops = _stops_at(ordered, np.append(buckets.edges, _size_changes(options)[0]))
    longest = ordered[stops - 1]
    ladder = _ladder(order, stops, np.arange(1, len(stops) + 1), longest, options)
    if buckets.batch_size is None:
        return ladder
    bucket = np.searchsorted(buckets.edges, longest)
    sizes = np.where(over_budget(longest, options), 1, np.asarray(buckets.batch_size)[bucket])
    for rung in np.flatnonzero(sizes > ladder.limit)[:1]:
        raise ValueError(
            f"Bucket {bucket[rung]} has batch_size {sizes[rung]}, but only {ladder.limit[rung]} examples of its "
            f"longest length, {show(longest[rung])}, fit a batch. Lower it, or raise max_tokens or max_batch_size."
        )
    return replace(ladder, limit=sizes)


def _strip_count(lengths: Floats, options: PlanOptions) -> int:
    """Balances the padding across a strip, on the first side, with the padding along it, on the second."""
    sample = lengths[:: max(1, len(lengths) // 10_000)]
    batches = len(lengths) * np.mean(1 / size_limits(sample, options))
    first, second = (sample - sample.mean(axis=0)).T
    if not first.std() > 0:
        return 1
    unexplained = np.std(second - first * np.sum(first * second) / np.sum(first * first))
    ratio = first.std() / max(unexplained, first.std() / 16)
    return int(np.clip(np.sqrt(batches * ratio / 2), 1, min(_MOST_STRIPS, max(1, batches / 3))))


def _two_sided(lengths: Floats, options: PlanOptions, strips: int) -> Ladder:
    edges = least_padding_edges(lengths[:, 0], strips, options, candidates=256)
    strip = np.searchsorted(edges, lengths[:, 0]).astype(np.uint8)
    strip[over_budget(lengths, options)] = len(edges)
    order = ascending(lengths[:, 1])
    order = order[np.argsort(strip[order], kind="stable")]
    stops, longest, start = [], [], 0
    for stop in np.unique(np.cumsum(np.bincount(strip))).tolist():
        if stop > start:
            ordered = np.maximum.accumulate(lengths[order[start:stop]])
            lane_stops = _stops_at(ordered[:, 1], _grid(ordered[:, 1], _TWO_SIDED_RUNG_WIDTH))
            stops.append(start + lane_stops)
            longest.append(ordered[lane_stops - 1])
        start = stop
    lanes = np.cumsum([len(lane) for lane in stops])
    return _ladder(order, np.concatenate(stops), lanes, np.concatenate(longest), options)
