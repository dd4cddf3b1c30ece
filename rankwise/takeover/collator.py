"""Learns how a collator pads, by trying it on a few examples."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rankwise.planning.arrays import Floats, Ints
from rankwise.planning.cost import both_sides
from rankwise.sources.workers import read_examples
from rankwise.takeover.randomness import fixed_randomness

Tensors = list[torch.Tensor | np.ndarray]  # of a batch

_PROBES = 10
_MOST_SPECIAL_TOKENS = 8
_DEEPEST_FIELD = 4


@dataclass(frozen=True)
class Padding:
    """How the size of a collator's batches goes with the lengths of their examples.

    Attributes:
        follows_lengths: False where it pads to a fixed length, or could not be tried.
        packs: Whether it joins the examples into one row.
        multiple: Rows are padded to a multiple of this. A fixed length of tokens is such a multiple too.
        added: What it adds to each example before that, such as special tokens.
        row_length: What a row holds whatever its length, such as an image, in the unit of the lengths.
    """

    follows_lengths: bool = True
    packs: bool = False
    multiple: int = 1
    added: int = 0
    row_length: float = 0.0

    def padded_length(self, longest: Floats) -> Floats:
        """The length of the rows of batches whose longest examples have these lengths."""
        if self.multiple == 1:
            return longest + self.added
        return np.ceil((longest + self.added) / self.multiple) * self.multiple


def probe_collator(dataset: Any, lengths: Floats, collate_fn: Callable[[Any], Any]) -> Padding:
    """Collates examples from the shortest to the longest. It leaves the data and the random streams as they were."""
    totals = both_sides(lengths)
    _, one_of_each_length = np.unique(totals, return_index=True)
    places = np.unique(np.linspace(0, len(one_of_each_length) - 1, _PROBES).round().astype(int))
    padding = _probe(dataset, lengths, collate_fn, one_of_each_length[places])
    if padding.multiple == 1 or not padding.follows_lengths:
        return padding
    # Added tokens show only where they take a length past a multiple.
    room, by_room = np.unique(-totals[one_of_each_length] % padding.multiple, return_index=True)
    places = np.union1d(places, by_room[room <= _MOST_SPECIAL_TOKENS][:_PROBES])
    return _probe(dataset, lengths, collate_fn, one_of_each_length[places])


def _probe(dataset: Any, lengths: Floats, collate_fn: Callable[[Any], Any], examples: Ints) -> Padding:
    """What the collator makes of these examples, which rise in length."""
    with fixed_randomness():
        tried = {index: _collated(dataset, [index], collate_fn) for index in examples.tolist()}
        alone = {index: tensors for index, tensors in tried.items() if tensors is not None}
        if len(alone) < 2 or len({len(tensors) for tensors in alone.values()}) > 1:
            return Padding(follows_lengths=len(examples) == 1)
        shortest, *_, longest = alone
        together = _collated(dataset, [shortest, longest], collate_fn)
    if not alone[longest]:
        return Padding()  # with no tensors, as in a batch of strings, the model does the padding

    # For each tensor, its shape with each example.
    fields = [tuple(tuple(tensor.shape) for tensor in field) for field in zip(*alone.values(), strict=True)]
    growth = sum(math.prod(field[-1]) - math.prod(field[0]) for field in fields)
    if growth <= 0:
        return Padding(follows_lengths=False, multiple=_fixed_length(alone[longest], lengths))
    if _is_one_row(together, alone[longest]):
        return Padding(packs=True)
    fixed_values = sum(math.prod(field[0]) for field in fields if len(set(field)) == 1 and len(field[0]) > 1)
    row_length = fixed_values * float(lengths[longest].sum() - lengths[shortest].sum()) / growth
    if lengths.ndim > 1:
        # Each side is rounded up by itself, which adds less than its multiple to a row.
        roundings = [_rounding(side, fields) for side in lengths[list(alone)].T]
        return Padding(added=sum(multiple - 1 + added for multiple, added in roundings), row_length=row_length)
    multiple, added = _rounding(lengths[list(alone)], fields)
    return Padding(multiple=multiple, added=added, row_length=row_length)


def _collated(dataset: Any, indices: list[int], collate_fn: Callable[[Any], Any]) -> Tensors | None:
    """The tensors in the batch of these examples, or None if it cannot be made. A real fault shows in training."""
    try:
        examples = copy.deepcopy(read_examples(dataset, indices))  # a collator may change them
        return list(_tensors_in(collate_fn(examples), _DEEPEST_FIELD))
    except Exception:
        return None


def _tensors_in(value: Any, depth: int) -> Iterator[torch.Tensor | np.ndarray]:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        if not getattr(value, "is_nested", False):
            yield value
    elif depth:
        if not isinstance(value, (Mapping, list, tuple)):
            value = getattr(value, "__dict__", {})
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(part, depth - 1)


def _fixed_length(tensors: Tensors, lengths: Floats) -> int:
    """The length to which rows of token ids are padded, or 1 if the lengths may be in another unit."""
    rows = [tensor for tensor in tensors if tensor.ndim > 1]
    if lengths.ndim > 1 or not rows or any("float" in str(tensor.dtype) for tensor in rows):
        return 1
    return max(tensor.shape[1] for tensor in rows) if any(tensor.shape[1] >= lengths.max() for tensor in rows) else 1


def _is_one_row(pair: Tensors | None, longer: Tensors) -> bool:
    """Whether two examples came out as one row, which is longer than that of the longer one alone."""
    if pair is None or len(pair) != len(longer):
        return False
    both, alone = max(zip(pair, longer, strict=True), key=lambda tensors: math.prod(tensors[1].shape))
    return both.ndim > 1 and len(both) == 1 and math.prod(both.shape) > math.prod(alone.shape)


def _rounding(lengths: Floats, fields: list[tuple[tuple[int, ...], ...]]) -> tuple[int, int]:
    """The multiple and the added tokens that turn these lengths into the sizes of some tensor's axis."""
    axes = [np.array(sizes) for field in fields for sizes in zip(*field, strict=False) if len(set(sizes)) > 1]
    for sizes in axes:
        multiple = int(np.gcd.reduce(sizes))
        for added in range(_MOST_SPECIAL_TOKENS + 1):
            if np.array_equal(sizes, lengths + added):
                return 1, added
            if np.array_equal(sizes, Padding(multiple=multiple, added=added).padded_length(lengths)):
                return multiple, added
    return 1, 0
