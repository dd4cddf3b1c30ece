"""Keeps the batches of all of a stream's buffers to the same `FixedShapes`, which are fitted to the first."""

import math
import warnings
from bisect import bisect_left
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rankwise.planning import FixedShapes, PlanOptions
from rankwise.planning.arrays import Floats, Ints
from rankwise.planning.cost import bucket_size_limits, example_memory, over_budget, padded_lengths
from rankwise.planning.edges import least_padding_edges

_ROOM = 1.125  # over the batches of the first buffer, for buffers that hold longer examples


class Shapes(NamedTuple):
    """The padded lengths, and the limits that give each its rows where the loader's own would give needlessly many."""

    edges: list[float]
    max_tokens: float | None = None
    max_batch_size: int | None = None

    @classmethod
    def fitted(cls, lengths: Floats, options: PlanOptions, *, is_all_data: bool) -> "Shapes":
        """The edges that pad these lengths least. If more may come, one shape is held back for longer ones."""
        count = _asked(options).count
        padded = padded_lengths(lengths[~over_budget(lengths, options)], options)
        return cls(least_padding_edges(padded, count if is_all_data else max(1, count - 1), options).tolist())

    def no_larger_than(self, shapes: Ints, options: PlanOptions) -> "Shapes":
        """With limits a little above these shapes, which the planner has made of steps of a set size."""
        multiple = _asked(options).batch_multiple
        memory = shapes[:, 0] * example_memory(shapes[:, 1].astype(np.float64), options)
        most_rows = multiple * math.ceil(_ROOM * shapes[:, 0].max() / multiple)
        return self._replace(max_tokens=_ROOM * float(memory.max()), max_batch_size=most_rows)

    def holding(self, lengths: Floats, options: PlanOptions) -> "Shapes":
        """With a further shape, if one of these lengths fits none."""
        longest = padded_lengths(lengths[~over_budget(lengths, options)], options).max(keepdims=True)
        if longest[0] <= self.edges[-1]:
            return self
        asked, shapes = _asked(options), self
        needed = asked.batch_multiple * float(example_memory(longest, options)[0])
        is_over_limit = self.max_tokens is not None and needed > self.max_tokens
        if is_over_limit:
            shapes = self._replace(max_tokens=2 * needed)
        if is_over_limit or len(self.edges) >= asked.count:
            warnings.warn(
                f"An example of length {longest[0]:g} fits none of the shapes that were chosen from the stream's first "
                f"buffer, so there will be more than FixedShapes({asked.count}) allows. Raise buffer_size.",
                stacklevel=2,
            )
        return shapes._replace(edges=[*self.edges, max(float(longest[0]), _longest_fitting(shapes._limits(options)))])

    def applied(self, lengths: Floats, options: PlanOptions) -> tuple[Floats, PlanOptions]:
        """The lengths and options from which the planner makes batches that fit these shapes."""
        edges = np.array(self.edges)
        padded = edges[np.searchsorted(edges[:-1], lengths)]
        buckets = replace(_asked(options), count=len(edges))
        return np.where(over_budget(lengths, options), lengths, padded), replace(self._limits(options), buckets=buckets)

    def full(self, shapes: Ints, options: PlanOptions) -> Ints:
        """A plan's shapes, each with the rows that its length has in every buffer. `options` are from `applied`."""
        lengths = np.array(self.edges)[np.searchsorted(self.edges[:-1], shapes[:, 1])]
        return np.stack([np.maximum(bucket_size_limits(lengths, options), shapes[:, 0]), lengths.astype(np.int64)], 1)

    def _limits(self, options: PlanOptions) -> PlanOptions:
        if self.max_tokens is None or self.max_batch_size is None:
            return options
        max_tokens = min(self.max_tokens, float(np.sum(options.max_tokens or math.inf)))
        most_rows = max(self.max_batch_size, options.batch_size or 1)
        return replace(
            options, max_tokens=max_tokens, max_batch_size=min(most_rows, options.max_batch_size or most_rows)
        )


def _asked(options: PlanOptions) -> FixedShapes:
    assert isinstance(options.buckets, FixedShapes)
    return options.buckets


def _longest_fitting(options: PlanOptions) -> float:
    """The longest padded length that any batch can have."""
    asked = _asked(options)
    rows = options.batch_size if options.has_full_batches else asked.batch_multiple

    def is_too_long(length: int) -> bool:
        lengths = np.array([float(length)])
        return bool(over_budget(lengths, options)[0] or bucket_size_limits(lengths, options)[0] < rows)

    lengths = range(asked.length_multiple, 1 << 31, asked.length_multiple)
    return float(bisect_left(lengths, True, key=is_too_long) * asked.length_multiple)
