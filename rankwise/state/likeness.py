"""Tells whether a batch is a copy of another, as one that a loop has moved to its device."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

ARRAYS_COMPARED = 8
_VALUES_COMPARED = 64
_DEEPEST = 4

Shapes = list[tuple[int, ...]]


def shapes_of(batch: Any) -> Shapes:
    """The shapes of the batch's first arrays."""
    return [tuple(array.shape) for array in islice(_arrays_in(batch), ARRAYS_COMPARED)]


def has_shapes(batch: Any, shapes: Shapes) -> int:
    """How many of these shapes the batch's arrays have."""
    return (Counter(tuple(array.shape) for array in _arrays_in(batch)) & Counter(shapes)).total()


def samples_of(batch: Any) -> list[torch.Tensor]:
    """A few values from all over each of the batch's first arrays. They stay on their device."""
    arrays = islice(_arrays_in(batch), ARRAYS_COMPARED)
    return [sample for sample in map(_sample, arrays) if sample is not None]


def has_samples(batch: Any, of_others: list[list[torch.Tensor]]) -> list[int]:
    """How many of each other batch's samples this one's arrays have, in any type. It waits for the device."""
    own = [sample.cpu() for sample in map(_sample, _arrays_in(batch)) if sample is not None]

    def has(sample: torch.Tensor) -> bool:
        return any(torch.equal(sample.to("cpu", each.dtype), each) for each in own)

    return [sum(map(has, samples)) for samples in of_others]


def _sample(array: torch.Tensor | np.ndarray) -> torch.Tensor | None:
    if isinstance(array, np.ndarray):
        if array.dtype.kind not in "biuf" or not array.dtype.isnative:
            return None
        return torch.from_numpy(array.flat[:: max(1, array.size // _VALUES_COMPARED)])
    if type(array) is not torch.Tensor or array.is_meta or array.layout != torch.strided:
        return None
    return array.detach().flatten()[:: max(1, array.numel() // _VALUES_COMPARED)].clone()


def _arrays_in(batch: Any, depth: int = _DEEPEST) -> Iterator[torch.Tensor | np.ndarray]:
    if isinstance(batch, (torch.Tensor, np.ndarray)):
        if not getattr(batch, "is_nested", False):  # which has no shape
            yield batch
    elif depth:
        if isinstance(batch, (list, tuple)):
            parts: Any = batch[:ARRAYS_COMPARED]  # a list may hold an entry for each of thousands of examples
        else:
            parts = (batch if isinstance(batch, Mapping) else getattr(batch, "__dict__", {})).values()
        for part in parts:
            yield from _arrays_in(part, depth - 1)
