"""Makes rows of batches that span all lengths."""

import numpy as np

from rankwise.planning.arrays import Floats, Ints, ascending

_GOLDEN_RATIO = (5**0.5 - 1) / 2


def spread_out(count: int, rng: np.random.Generator) -> Ints:
    """An order of `range(count)` in which any run of neighbours is spread evenly over the range."""
    points = (rng.random() + np.arange(count) * _GOLDEN_RATIO) % 1
    order = np.empty(count, dtype=np.int64)
    order[ascending(points)] = np.arange(count)
    return order


def stratified_rows(lengths: Floats, replicas: int) -> Ints:
    return ascending(lengths).reshape(replicas, -1).T
