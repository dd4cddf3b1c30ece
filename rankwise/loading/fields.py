"""Takes a batch's examples apart into fields, for the collators, and puts the collated fields together again."""

from collections.abc import Mapping, Sequence
from functools import reduce
from numbers import Number
from typing import Any

import numpy as np
import torch

Path = tuple[Any, ...]  # the keys and tuple indices that lead to a field

IGNORED_LABEL = -100


class Field:
    """One field of each example of a batch.

    Attributes:
        path: Where the field is in an example.
        values: The field as the examples hold it.
        tensors: The same as tensors of one type and one number of axes, or None if it does not hold numbers.
    """

    def __init__(self, path: Path, values: list[Any]) -> None:
        self.path = path
        self.values = values
        self.tensors = _as_tensors(path, values)

    def is_floating(self) -> bool:
        """Whether it holds floating-point numbers."""
        return self.tensors is not None and self.tensors[0].is_floating_point()

    def sizes_by_axis(self) -> list[tuple[int, ...]]:
        """For each axis, each example's size."""
        return list(zip(*(tensor.shape for tensor in self.tensors or []), strict=True))

    def largest_shape(self) -> tuple[int, ...]:
        """The least shape that holds any example's tensor."""
        return tuple(max(sizes) for sizes in self.sizes_by_axis())

    def varying_axes(self) -> tuple[int, ...]:
        """The axes in which the examples differ."""
        return tuple(axis for axis, sizes in enumerate(self.sizes_by_axis()) if min(sizes) < max(sizes))


def fields_of(examples: Sequence[Any], path: Path = ()) -> list[Field]:
    """All fields of the examples, through nested dicts and tuples."""
    keys = _keys_of(examples[0], path)
    for example in examples:
        own_keys = _keys_of(example, path)
        if own_keys != keys and set(own_keys or ()) != set(keys or ()):
            raise ValueError(
                f"{describe(path)} has the parts {keys} in one example and {own_keys} in another, so they cannot be "
                "batched without losing some. Give every example the same fields."
            )
    if keys is None:
        return [Field(path, list(examples))]
    return [field for key in keys for field in fields_of([example[key] for example in examples], (*path, key))]


def rebuild(example: Any, columns: Mapping[Path, Any], path: Path = ()) -> Any:
    """A batch with the dicts and tuples of `example`, and with `columns` for its fields."""
    keys = _keys_of(example, path)
    if keys is None:
        return columns[path]
    parts = {key: rebuild(example[key], columns, (*path, key)) for key in keys}
    return parts if isinstance(example, Mapping) else like(example, parts.values())


def like(sequence: Any, entries: Any) -> Any:
    """`entries` in a sequence of the same type, which may be a named tuple."""
    return type(sequence)(*entries) if hasattr(sequence, "_fields") else type(sequence)(entries)


def describe(path: Path) -> str:
    """A field's name, to start an error message with."""
    return f"Field {'.'.join(map(repr, path))}" if path else "An example"


def is_label(key: Any) -> bool:
    """Whether a field with this name holds labels."""
    return isinstance(key, str) and key.endswith(("labels", "label", "label_ids"))


def _keys_of(value: Any, path: Path) -> list[Any] | None:
    """The keys of a value that holds fields, or None if it is a field itself."""
    if isinstance(value, Mapping):
        return list(value)
    is_sequence_of_numbers = path and isinstance(value, tuple) and all(isinstance(entry, Number) for entry in value)
    if isinstance(value, tuple) and not is_sequence_of_numbers:
        return list(range(len(value)))
    return None


def _holds_numbers(value: Any) -> bool | None:
    """None for an empty list, which says nothing of what it would hold."""
    if isinstance(value, (list, tuple, range)):
        return _holds_numbers(value[0]) if value else None
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype.kind in "biufc"
    return isinstance(value, (torch.Tensor, int, float, complex))


def _as_tensors(path: Path, values: list[Any]) -> list[torch.Tensor] | None:
    kinds = [_holds_numbers(value) for value in values]
    if False in kinds and True not in kinds and (path or isinstance(values[0], (str, bytes))):
        return None
    if False in kinds:
        raise ValueError(
            f"{describe(path)} is {values[kinds.index(False)]!r:.60} where numbers are expected, so it cannot be "
            "padded. Correct or drop such examples, or give the loader a collate_fn of your own."
        )
    tensors = [_as_tensor(path, value) for value in values]
    typed = [tensor for tensor, kind in zip(tensors, kinds, strict=True) if kind]
    dtype = reduce(torch.promote_types, {tensor.dtype for tensor in typed} or {torch.int64})
    if len({tensor.ndim for tensor in typed}) > 1 or (None in kinds and typed and not typed[0].ndim):
        raise ValueError(
            f"{describe(path)} has the shapes {sorted({tuple(tensor.shape) for tensor in tensors})[:4]}, which differ "
            "in their number of axes, so it cannot be padded. Give it the same axes in every example."
        )
    empty = torch.empty((0, *typed[0].shape[1:]) if typed else (0,), dtype=dtype)
    return [tensor.to(dtype) if kind else empty for tensor, kind in zip(tensors, kinds, strict=True)]


def _as_tensor(path: Path, value: Any) -> torch.Tensor:
    try:
        if isinstance(value, np.ndarray):
            return torch.from_numpy(np.array(value))  # a copy, as torch takes no reversed or read-only view
        if isinstance(value, list) and value and isinstance(value[0], (torch.Tensor, np.ndarray)):
            return torch.stack([_as_tensor(path, entry) for entry in value])
        if isinstance(value, list) and value and type(value[0]) is int:
            array = np.array(value)  # numpy reads a list of tokens several times as fast as torch
            if array.dtype == np.int64:
                return torch.from_numpy(array)
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"{describe(path)} is not a regular array of numbers ({error}), so it cannot be padded. Make each of its "
            "parts a field of a dict or tuple, or give the loader a collate_fn of your own."
        ) from error
