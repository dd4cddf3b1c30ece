"""Array types, and a sort that gives the same order on every machine."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.signedinteger[Any]]
Bools = NDArray[np.bool_]
Whole = TypeVar("Whole", int, Ints)

GOLDEN_RATIO = (5**0.5 - 1) / 2  # steps of this share of a circle spread most evenly over it


def index_type(count: int) -> type[np.signedinteger[Any]]:
    return np.int32 if count < 2**31 else np.int64


def narrowed(counts: Ints) -> Ints:
    """Non-negative counts in single bytes if they fit. A million then stay in the cache while they are looked up."""
    return counts.astype(np.int8, copy=False) if counts.max(initial=0) < 128 else counts


def ascending(values: NDArray[Any]) -> Ints:
    """Indices that sort non-negative `values`, ties in index order.

    numpy's fast argsort breaks ties differently from one CPU to another, which would give ranks different
    plans, and its stable one is several times slower. So the index takes the place of the float's last bits:
    values that differ only there count as ties.
    """
    keys = _sorted_keys(values)
    keys &= _index_bits(len(values))
    return keys.astype(index_type(len(values)))


def ascending_scrambled(values: NDArray[Any]) -> Ints:
    """Like `ascending`, with ties in an order that parts neighbors. It takes no longer, unlike a shuffle first."""
    index_bits = _index_bits(len(values))
    circle = int(index_bits) + 1
    stride = int(circle * GOLDEN_RATIO) | 1
    keys = _sorted_keys(values, stride)
    keys *= np.uint64(pow(stride, -1, circle))  # which turns the last bits back into the index
    keys &= index_bits
    return keys.astype(index_type(len(values)))


def sort_exactly(values: Floats) -> tuple[Ints, Floats]:
    """The sorting indices and the sorted values, with even the last bits in order."""
    index_bits = _index_bits(len(values))
    if not np.bitwise_or.reduce(values.view(np.uint64)) & index_bits:
        # Whole numbers leave the last bits free, so the keys hold the sorted values too.
        keys = _sorted_keys(values)
        order = np.bitwise_and(keys, index_bits, out=np.empty(len(keys), index_type(len(keys))), casting="unsafe")
        keys &= ~index_bits
        return order, keys.view(np.float64)
    order = ascending(values)
    ordered = values[order]
    if (ordered[1:] < ordered[:-1]).any():
        repair = np.argsort(ordered, kind="stable")  # quick, as nearly all is in order
        order, ordered = order[repair], ordered[repair]
    return order, ordered


def _index_bits(count: int) -> np.uint64:
    return np.uint64((1 << max(count - 1, 0).bit_length()) - 1)


def _sorted_keys(values: NDArray[Any], stride: int = 1) -> NDArray[np.uint64]:
    """Each value's bits as a float, with its index times `stride` for the last ones. These sort as the floats do."""
    index_bits = _index_bits(len(values))
    keys = np.add(values, 0.0, dtype=np.float64).view(np.uint64)  # adding zero clears the sign of -0.0
    keys &= ~index_bits
    indices: Any = np.arange(len(values), dtype=np.uint32 if len(values) < 2**32 else np.uint64)
    if stride != 1:
        indices *= indices.dtype.type(stride)
        indices &= indices.dtype.type(index_bits)
    keys |= indices
    keys.sort()
    return keys


def shuffle_by_sorting(indices: Ints, rng: np.random.Generator) -> None:
    """Shuffles 32-bit indices in place, about twice as fast as `rng.shuffle`, by sorting them behind random bits."""
    keys = rng.bit_generator.random_raw(len(indices))
    keys <<= np.uint64(32)
    keys |= indices.view(np.uint32)
    keys.sort()
    indices[:] = keys  # the cast keeps the low half


def run_starts(*columns: NDArray[Any]) -> Ints:
    """Where each run of equal rows begins."""
    changed = np.zeros(len(columns[0]), dtype=bool)
    changed[:1] = True
    for column in columns:
        changed[1:] |= column[1:] != column[:-1]
    return np.flatnonzero(changed)


def bounds_of(sizes: NDArray[Any]) -> Ints:
    """Where consecutive groups of these sizes begin, and where the last ends."""
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64, copy=False)


def ranges(starts: Ints, sizes: Ints) -> Ints:
    """`range(start, start + size)` for each start and size, joined."""
    bounds = bounds_of(sizes)
    positions = np.repeat(starts - bounds[:-1], sizes)
    positions += np.arange(bounds[-1])
    return positions


def group_numbers(bounds: Ints) -> Ints:
    """For each position, the number of the group between `bounds` that it is in."""
    groups = len(bounds) - 1
    return np.repeat(np.arange(groups, dtype=index_type(groups)), np.diff(bounds))


def sort_within_groups(values: Floats, bounds: Ints) -> Ints:
    """Indices that sort each group of `values` from its largest down, and leave the groups in place."""
    groups, span = len(bounds) - 1, values.max(initial=0) + 1
    if groups * span < 2**53 and np.array_equal(values, np.floor(values)):
        # Whole numbers can share a float with their group, and one sort then does the work of two.
        keys = np.repeat(np.arange(groups - 1, -1, -1) * span, np.diff(bounds))
        keys += values
        return sort_exactly(keys)[0][::-1]
    falling = sort_exactly(values)[0][::-1]
    return falling[ascending(group_numbers(bounds)[falling])]


def divide_up(count: Whole, divisor: int) -> Whole:
    """The quotient, rounded up."""
    return -(-count // divisor)
