"""What an example costs, and how many fit the budget."""

import numpy as np
from numpy.typing import ArrayLike

from rankwise.planning.arrays import Bools, Floats, Ints
from rankwise.planning.lengths import show
from rankwise.planning.options import FixedShapes, PlanOptions

_UNLIMITED = 2**40


def side_costs(lengths: Floats, options: PlanOptions) -> Floats:
    """What each length costs, with attention if `quadratic_length` is given."""
    if options.quadratic_length is None:
        return lengths
    return lengths + lengths * lengths / options.quadratic_length


def both_sides(values: Floats) -> Floats:
    return values if values.ndim == 1 else values[:, 0] + values[:, 1]


def example_costs(lengths: Floats, options: PlanOptions) -> Floats:
    return both_sides(side_costs(lengths, options))


def padded_lengths(lengths: Floats, options: PlanOptions) -> Floats:
    """The least length that each example can be padded to."""
    if not isinstance(options.buckets, FixedShapes):
        return lengths
    multiple = options.buckets.length_multiple
    return np.maximum(np.ceil(lengths / multiple), 1) * multiple


def budgeted_costs(lengths: Floats, options: PlanOptions) -> Floats:
    """Costs in the shape that `max_tokens` limits: one for each side, or one for both."""
    if not isinstance(options.max_tokens, tuple):
        return example_costs(lengths, options)
    check_sides("max_tokens", options.max_tokens, lengths)
    return side_costs(lengths, options)


def over_budget(lengths: Floats, options: PlanOptions) -> Bools:
    """Whether each example is oversize: too costly even for a batch of its own."""
    costs = budgeted_costs(padded_lengths(lengths, options), options)
    over = costs > np.asarray(options.max_tokens)
    return over if over.ndim == 1 else over[:, 0] | over[:, 1]


def size_limits(longest: Floats, options: PlanOptions) -> Ints:
    """The most examples that a batch padded to each of `longest` may hold; one, if that is over budget."""
    budget = np.asarray(options.max_tokens)
    costs = np.maximum(budgeted_costs(longest, options), budget / _UNLIMITED)
    sizes = np.round(budget / costs)
    sizes -= sizes * costs > budget  # the product decides, as the quotient may round either way
    sizes = sizes if sizes.ndim == 1 else sizes.min(axis=1)
    return np.clip(sizes, 1, options.max_batch_size or _UNLIMITED).astype(np.int64)


def check_sides(name: str, budget: object, lengths: Floats) -> None:
    if isinstance(budget, tuple) and lengths.ndim == 1:
        raise ValueError(
            f"{name}={show(budget)} has a budget for two sides, but lengths has one column. "
            "Give one budget, or lengths of shape (n, 2)."
        )


def whole_costs(costs: Floats, budget: ArrayLike) -> tuple[Ints, Ints, Floats]:
    """The costs and the budget as whole numbers, and the scale that made them so. Each side has its own.

    Whole numbers add up exactly, so no order of summing takes a packed batch past its budget.
    """
    budget = np.asarray(budget)
    scale = 2.0 ** (36 - np.frexp(budget)[1])
    whole_budget = (budget * scale).astype(np.int64)
    # An oversize example need only be over the budget, and its true cost might overflow.
    scaled = np.minimum(costs * scale, whole_budget + 1)
    return np.ceil(scaled, out=scaled).astype(np.int64), whole_budget, scale


def oversize_error(lengths: Floats, over: Bools, options: PlanOptions) -> ValueError:
    indices = np.flatnonzero(over)
    costs = example_costs(padded_lengths(lengths[indices], options), options)
    worst = indices[costs.argmax()]
    cost = "" if costs.max() == lengths[worst].sum() else f", which costs {show(costs.max())}"
    return ValueError(
        f"{len(indices)} of {len(lengths)} examples are over max_tokens={show(options.max_tokens)} and fit no "
        f"batch; the longest is lengths[{worst}] = {show(lengths[worst])}{cost}. Raise max_tokens, or pass "
        "oversize='drop' to leave them out or oversize='alone' to give each a batch of its own."
    )
