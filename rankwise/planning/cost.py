"""What an example costs in memory and in time, and how many fit a batch.

Memory is what `max_tokens` limits. Time only matches the ranks, so that none waits for another.
"""

from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from rankwise.planning.arrays import Bools, Floats, Ints
from rankwise.planning.lengths import show
from rankwise.planning.options import Buckets, FixedShapes, PlanOptions

_UNLIMITED = 2**40
_SAMPLED_COSTS = 2048


def both_sides(values: Floats) -> Floats:
    """Each example's values, summed over its sides."""
    return values if values.ndim == 1 else reduce(np.add, values.T)


def example_costs(lengths: Floats, options: PlanOptions) -> Floats:
    """The time that an example of each length takes, in no particular unit."""
    rates = options.measured_time
    if rates is not None:
        times = both_sides(lengths * (rates.token + lengths * (rates.pair + lengths * rates.cube)))
        return times if options.cost is None else times + rates.cost * users_costs(lengths, options)
    if options.cost is not None:
        return users_costs(lengths, options)
    times = both_sides(_with_attention(lengths, options))
    return times + options.row_length if options.row_length else times


def example_memory(lengths: Floats, options: PlanOptions) -> Floats:
    """The memory of an example of each length, in the shape of `max_tokens`: one for each side, or one for all."""
    if isinstance(options.max_tokens, tuple):
        check_sides("max_tokens", options.max_tokens, lengths)
        return lengths
    memory = both_sides(lengths) if options.cost is None else users_costs(lengths, options)
    return memory + options.row_length if options.row_length else memory


def budgeted_costs(lengths: Floats, options: PlanOptions) -> Floats:
    """What counts against `max_tokens` when a batch is filled.

    Where the budget alone sizes the batches, all are full. Ranks can then be matched only by giving long examples
    smaller batches, so a `quadratic_length` counts too.
    """
    return example_memory(_with_attention(lengths, options) if options.is_sized_by_budget else lengths, options)


def users_costs(lengths: Floats, options: PlanOptions) -> Floats:
    """The user's `cost` of each length, checked."""
    assert options.cost is not None
    sides = [lengths] if lengths.ndim == 1 else list(lengths.T)
    try:
        costs = np.asarray(options.cost(*sides), dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"cost failed on {len(sides)} arrays of lengths ({error}), so batches cannot be sized. It must take one "
            "array for each column of lengths, and work entry by entry, as with np.maximum in place of max."
        ) from error
    if costs.shape != (len(lengths),) or not np.all((costs >= 0) & (costs < np.inf)):
        raise ValueError(
            f"cost gave {costs!r:.80} for {len(lengths)} lengths, so batches cannot be sized. It must give one finite "
            "number, zero or more, for each."
        )
    return costs


def is_time_in_tokens(options: PlanOptions) -> bool:
    """Whether batches of as many tokens are taken to need the same time."""
    has_attention = isinstance(options.quadratic_length, float) or options.measured_time is not None
    return not (has_attention or options.cost or options.row_length)


def in_tokens(options: PlanOptions) -> PlanOptions:
    """The same options, with memory and time both counted in plain tokens."""
    return replace(options, quadratic_length=None, measured_time=None, cost=None, row_length=0.0)


def stock_budget(lengths: Floats, options: PlanOptions) -> float:
    """The memory of the largest batch that `batch_size` random examples could make."""
    assert options.batch_size is not None
    longest = padded_lengths(lengths.max(axis=0, keepdims=True), options)
    return options.batch_size * float(example_memory(longest, replace(options, max_tokens=None))[0]) or 1.0


def padded_lengths(lengths: Floats, options: PlanOptions) -> Floats:
    """The least length that each example can be padded to."""
    if not isinstance(options.buckets, FixedShapes):
        return lengths
    multiple = options.buckets.length_multiple
    return np.maximum(np.ceil(lengths / multiple), 1) * multiple


def over_budget(lengths: Floats, options: PlanOptions) -> Bools:
    """Whether each example is oversize: too large for `max_tokens` even in a batch of its own."""
    if options.max_tokens is None:
        return np.zeros(len(lengths), dtype=bool)
    over = example_memory(padded_lengths(lengths, options), options) > np.asarray(options.max_tokens)
    return over if over.ndim == 1 else reduce(np.logical_or, over.T)


def size_limits(longest: Floats, options: PlanOptions) -> Ints:
    """The most examples that a batch padded to each of `longest` may hold; one, if that is over budget."""
    most = options.max_batch_size or _UNLIMITED
    if options.max_tokens is None:
        return np.full(len(longest), most, dtype=np.int64)
    budget = np.asarray(options.max_tokens)
    costs = np.maximum(budgeted_costs(longest, options), budget / _UNLIMITED)
    sizes = np.round(budget / costs)
    sizes -= sizes * costs > budget  # the product decides, as the quotient may round either way
    sizes = sizes if sizes.ndim == 1 else reduce(np.minimum, sizes.T)
    return np.clip(sizes, 1, most).astype(np.int64)


def bucket_size_limits(longest: Floats, options: PlanOptions) -> Ints:
    """`size_limits`, with what `options.buckets` asks of a batch's size too."""
    limits = size_limits(longest, options)
    buckets = options.buckets
    if isinstance(buckets, FixedShapes):
        return limits - limits % buckets.batch_multiple
    if isinstance(buckets, Buckets) and buckets.batch_size is not None:
        return np.minimum(limits, np.take(buckets.batch_size, np.searchsorted(buckets.edges[:-1], longest)))
    return limits


def whole_costs(costs: Floats, budget: Any) -> tuple[Ints, Ints, Floats]:
    """The costs and the budget as whole numbers, and the scale that made them so. Each side has its own.

    Whole numbers add up exactly, so no order of summing takes a packed batch past its budget.
    """
    budget = np.asarray(budget)
    scale = 2.0 ** (36 - np.frexp(budget)[1])
    whole_budget = (budget * scale).astype(np.int64)
    # An oversize example need only be over the budget, and its true cost might overflow.
    scaled = np.minimum(costs * scale, whole_budget + 1)
    return np.ceil(scaled, out=scaled).astype(np.int64), whole_budget, scale


def check_sides(name: str, budget: object, lengths: Floats) -> None:
    """Raises if a budget for each side does not match the columns of `lengths`."""
    columns = 1 if lengths.ndim == 1 else lengths.shape[1]
    if isinstance(budget, tuple) and len(budget) != columns:
        sides = "two" if len(budget) == 2 else len(budget)
        found = "one column" if columns == 1 else f"{columns} columns"
        raise ValueError(
            f"{name}={show(budget)} has a budget for {sides} sides, but lengths has {found}. "
            f"Give one budget, or lengths of shape (n, {len(budget)})."
        )


def check_cost_rises(lengths: Floats, options: PlanOptions) -> None:
    """Raises if padding one of a sample of the examples to another's length makes it cheaper."""
    sample = lengths[:: max(1, len(lengths) // _SAMPLED_COSTS)]
    padded = np.maximum(sample, sample[::-1])
    falls = users_costs(padded, options) < users_costs(sample, options) * (1 - 1e-9)
    if falls.any():
        place = falls.argmax()
        raise ValueError(
            f"cost is lower at {show(padded[place])} than at {show(sample[place])}, so a batch could pass the budget "
            "unseen. Give a function that never falls as a length grows."
        )


def _with_attention(lengths: Floats, options: PlanOptions) -> Floats:
    if not isinstance(options.quadratic_length, float):
        return lengths
    return lengths + lengths * lengths / options.quadratic_length
