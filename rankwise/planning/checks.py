"""Refuses lengths and options that cannot be batched together, on any number of ranks."""

import numpy as np

from rankwise.planning.arrays import Bools, Floats
from rankwise.planning.cost import (
    both_sides,
    check_cost_rises,
    check_sides,
    example_memory,
    over_budget,
    padded_lengths,
    size_limits,
)
from rankwise.planning.lengths import show
from rankwise.planning.options import Buckets, PlanOptions


def check_lengths(lengths: Floats, options: PlanOptions) -> None:
    """Raises if these options cannot batch these lengths."""
    check_sides("step_tokens", options.step_tokens, lengths)
    if options.cost is not None:
        check_cost_rises(lengths, options)
    over = over_budget(lengths, options)
    if over.any() and (options.oversize == "error" or (options.oversize == "drop" and over.all())):
        raise _oversize_error(lengths, over, options)
    if options.buckets is not None and lengths.ndim == 2:
        raise ValueError(
            f"buckets sets edges on one length, but lengths has {lengths.shape[1]} columns. Give one, or their sum."
        )
    if isinstance(options.buckets, Buckets):
        _check_edges(lengths, options.buckets, dropped=over & (options.oversize == "drop"))
    if options.has_full_batches:
        _check_full_batches(lengths[~over] if options.oversize == "drop" else lengths, options)


def _oversize_error(lengths: Floats, over: Bools, options: PlanOptions) -> ValueError:
    indices = np.flatnonzero(over)
    costs = both_sides(example_memory(padded_lengths(lengths[indices], options), options))
    worst = indices[costs.argmax()]
    cost = "" if costs.max() == lengths[worst].sum() else f", which costs {show(costs.max())}"
    return ValueError(
        f"{len(indices)} of {len(lengths)} examples are over max_tokens={show(options.max_tokens)} and fit no "
        f"batch; the longest is lengths[{worst}] = {show(lengths[worst])}{cost}. Raise max_tokens, or pass "
        "oversize='drop' to leave them out or oversize='alone' to give each a batch of its own."
    )


def _check_edges(lengths: Floats, buckets: Buckets, *, dropped: Bools) -> None:
    outside = (lengths > buckets.edges[-1]) & ~dropped
    if outside.any():
        index = outside.argmax()
        raise ValueError(
            f"lengths[{index}] = {show(lengths[index])} is past the last bucket edge, "
            f"{show(buckets.edges[-1])}, and would be lost. Add an edge, such as math.inf."
        )


def _check_full_batches(lengths: Floats, options: PlanOptions) -> None:
    longest = padded_lengths(lengths.max(axis=0, keepdims=True), options)
    if size_limits(longest, options)[0] < (options.batch_size or 0):
        raise ValueError(
            f"batch_size and max_batch_size are both {options.batch_size}, so batches are never cut, but so many "
            f"examples of length {show(longest[0])} are over max_tokens={show(options.max_tokens)}. Raise max_tokens, "
            "or leave it or max_batch_size out."
        )
