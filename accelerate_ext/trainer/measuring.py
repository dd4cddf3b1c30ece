"""Measures a trainer's examples as its collator makes them, which is after any tokenizing, truncating and pairing."""

import copy
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import ArrayLike

from rankwise.planning import as_lengths
from rankwise.planning.arrays import Floats, Ints
from rankwise.progress import print_once
from rankwise.sources.mix import Mix
from rankwise.sources.pieces import Pieces
from rankwise.sources.workers import Examples, read_examples
from rankwise.takeover.randomness import fixed_randomness

Lengths = ArrayLike | str | Callable[[Any], Any]
Collator = Callable[[list[Any]], Any]

_ROWS_AT_ONCE = 256
_LONG_WAIT = 30  # seconds of measuring, over which the user is told why training has not begun
_MOST_STAND_INS = 100
_ARROW_ROWS_AT_ONCE = 10_000


class UnknownInputError(ValueError):
    """The collator's batches hold no input whose length is known to matter."""


def input_sizes(batch: Any) -> list[int]:
    """The tokens or frames of each of a batch's inputs, padding counted. An embedding trainer has several."""
    if not isinstance(batch, Mapping):
        return []
    tensors = {key: value for key, value in batch.items() if isinstance(value, torch.Tensor) and value.ndim > 1}
    if "input_values" in tensors:
        return [tensors["input_values"].shape[0] * tensors["input_values"].shape[-1]]
    if "inputs_embeds" in tensors:
        return [tensors["inputs_embeds"].shape[:2].numel()]
    ids = [value.numel() for key, value in tensors.items() if key.endswith("input_ids") and key != "decoder_input_ids"]
    if not ids and "input_features" in tensors:
        features = tensors["input_features"]  # models differ in which axis is time, and a mask settles that
        return [
            tensors["attention_mask"].numel()
            if "attention_mask" in tensors
            else len(features) * max(features.shape[1:])
        ]
    return ids


def media_in(batch: Any) -> frozenset[str]:
    """The names of a batch's sounds, images and vectors."""
    fields = batch.items() if isinstance(batch, Mapping) else []
    inputs = {key: value for key, value in fields if isinstance(value, torch.Tensor) and "label" not in key}
    return frozenset(
        key
        for key, value in inputs.items()
        if value.ndim > 1 and value.numel() and (value.is_floating_point() or "pixel_values" in key)
    )


def flattens(collator: Collator, examples: list[Any]) -> bool:
    """Whether the collator joins two examples into one row."""
    batch = collator(examples)
    return isinstance(batch, Mapping) and "input_ids" in batch and len(batch["input_ids"]) == 1 < len(examples)


class CollatedLength:
    """The length of one example as it is collated: one number, or two for two-sided data."""

    def __init__(self, collator: Collator, *, has_decoder: bool) -> None:
        self._collator = collator
        self._has_decoder = has_decoder

    def __call__(self, example: Any) -> int | tuple[int, int]:
        return self.of_batch(self.collate(example))

    def collate(self, example: Any) -> Any:
        """The batch of this example alone."""
        return self._collator(Examples([copy.copy(example)]))  # TRL's collators rename an example's fields

    def of_batch(self, batch: Any) -> int | tuple[int, int]:
        """The length of the one example in `batch`."""
        sizes = input_sizes(batch)
        if not sizes:
            found = f"the fields {list(batch)}" if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
            raise UnknownInputError(
                f"The collator makes {found}, with no input_ids, input_values or input_features, so its batches cannot "
                "be sized. Give the trainer lengths=: an array, a column's name, or a function of an example."
            )
        first, *others = sizes
        if self._has_decoder and isinstance(batch.get("labels"), torch.Tensor):
            others.append(batch["labels"].numel())
        # Each input is padded to its own longest, so the sum of an example's lengths would not bound a batch.
        return (first, len(others) * max(others)) if others else first


def measure(dataset: Any, length: CollatedLength) -> tuple[Floats, Ints]:
    """Every example's collated length, and a number that is the same for examples with the same kinds of media."""
    kinds: dict[frozenset[str], int] = {}
    kind_of_example: list[int] = []

    def both_sides(example: Any) -> tuple[int, int]:
        batch = length.collate(example)
        kind_of_example.append(kinds.setdefault(media_in(batch), len(kinds)))
        sides = length.of_batch(batch)
        return sides if isinstance(sides, tuple) else (sides, 0)

    shapes = _row_shapes(dataset)
    if shapes is None:
        measured = stand_ins = np.arange(len(dataset))
    else:  # the rows are plain lists, so one row of each shape stands for all
        _, measured, stand_ins = np.unique(shapes, axis=0, return_index=True, return_inverse=True)
    lengths = apply_to_rows(dataset, both_sides, measured.tolist())[stand_ins.ravel()]
    return lengths if lengths[:, 1].any() else lengths[:, 0], np.array(kind_of_example)[stand_ins.ravel()]


def apply_to_rows(dataset: Any, length: Callable[[Any], Any], indices: Sequence[int]) -> Floats:
    """`length` of the examples at these indices."""
    lengths: list[Any] = []
    began = time.monotonic()
    with fixed_randomness():
        for start in range(0, len(indices), _ROWS_AT_ONCE):
            lengths += map(length, read_rows(dataset, list(indices[start : start + _ROWS_AT_ONCE])))
            if start == 0 and (left := (time.monotonic() - began) * (len(indices) / len(lengths) - 1)) > _LONG_WAIT:
                print_once(
                    f"rankwise: measuring {len(indices):,} examples may take about {left:.0f} seconds. To save that, "
                    "give the trainer lengths=: an array, or a column of numbers. Data with images needs two each."
                )
    return as_lengths(lengths)


def read_rows(dataset: Any, indices: list[int]) -> list[Any]:
    """The examples at these indices. A mix refuses to be read in batches by anything but a loader."""
    return [dataset[index] for index in indices] if isinstance(dataset, Mix) else read_examples(dataset, indices)


class WithStandIns:
    """For measuring under `skip_bad_examples`. An example that cannot be read, and will be skipped, gets another's."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        for offset in range(_MOST_STAND_INS):
            with suppress(Exception):
                return self._dataset[(index + offset) % len(self)]
        return self._dataset[index]  # so many in a row are no accident, and the user should see the error


def column_lengths(dataset: Any, name: str) -> Floats:
    """The numbers in a column, or the lengths of its sequences."""
    if is_plain_table(dataset) and name in dataset.column_names:
        sizes = _list_lengths(dataset.select_columns([name]))
        if sizes is not None and sizes.shape[1]:
            return as_lengths(sizes)
        dataset = dataset.select_columns([name])  # so that no recording is decoded
    return apply_to_rows(dataset, ColumnLength(name), range(len(dataset)))


def column_values(dataset: Any, name: str) -> list[Any]:
    """The values in one column."""
    if is_plain_table(dataset) and name in dataset.column_names:
        return list(dataset.with_format(None)[name])
    try:
        return [dataset[index][name] for index in range(len(dataset))]
    except KeyError:
        raise ValueError(f"groups={name!r} names no column of the dataset. Name one that it has.") from None


class ColumnLength:
    """The number in one example's column, or the length of its sequence."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, example: Any) -> Any:
        if not isinstance(example, Mapping) or self._name not in example:
            found = f"the columns {list(example)}" if isinstance(example, Mapping) else "no columns"
            raise ValueError(
                f"lengths={self._name!r} names no column of the dataset, whose examples have {found}. Name one of "
                "those, or leave lengths out."
            )
        value = example[self._name]
        return len(value) if isinstance(value, (list, str)) or np.ndim(value) else value


def is_table(dataset: Any) -> bool:
    """Whether this is a `Dataset` of the `datasets` package."""
    return "datasets" in sys.modules and isinstance(dataset, sys.modules["datasets"].Dataset)


def is_plain_table(dataset: Any) -> bool:
    """Whether this is a `Dataset` whose rows are read as they are stored."""
    return is_table(dataset) and dataset.format["type"] != "custom"


def _row_shapes(dataset: Any) -> Any:
    """For each row, numbers that settle its collated length; None if only the collator can tell."""
    if isinstance(dataset, Pieces):
        return dataset.lengths[:, None]
    if not is_plain_table(dataset) or "input_ids" not in dataset.column_names:
        return None
    return _list_lengths(dataset)


def _list_lengths(dataset: Any) -> Any:
    """The lengths of each row's lists, with a column for each; None unless all else in a row is single numbers."""

    def is_number(kind: pa.DataType) -> bool:
        return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)

    lists = [column for column in dataset.data.schema if not is_number(column.type)]
    if not all(hasattr(column.type, "value_type") and is_number(column.type.value_type) for column in lists):
        return None
    parts = [
        np.array([pc.list_value_length(table[column.name]).fill_null(0).to_numpy() for column in lists]).T
        for table in dataset.with_format("arrow").iter(batch_size=_ARROW_ROWS_AT_ONCE)
    ]
    return np.concatenate(parts) if lists and parts else None
