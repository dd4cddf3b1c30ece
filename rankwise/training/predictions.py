"""Brings per-example results from all ranks back into dataset order."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rankwise.distributed.collectives import gather_objects
from rankwise.loading.fields import like
from rankwise.state.position import StepInfo


class Results:
    """Collects one output for each batch, then splits the outputs by example.

    `examples` is the size of the dataset, or None for a stream.
    """

    def __init__(self, examples: int | None) -> None:
        self._examples = examples
        self._outputs: list[tuple[list[Any], int, Any]] = []

    def add(self, step: StepInfo, output: Any) -> None:
        """Keeps a batch's output, unless the batch is a filler."""
        if step.filler:
            return
        if not self._outputs:
            split_by_example(output, len(step.indices), step.rows)  # a wrong form is better seen now than at the end
        # Whole, as a pickled view of a tensor would carry all of that tensor to the other ranks.
        self._outputs.append((step.indices, step.rows, portable(output)))

    def in_order(self) -> list[Any]:
        """On every rank, one result for each example; None for any that was not read. Every rank must call."""
        results: dict[Any, Any] = {}
        for outputs in gather_objects(self._outputs):
            for indices, rows, output in outputs:
                results.update(zip(indices, split_by_example(output, len(indices), rows), strict=True))
        if self._examples is not None:
            return [results.get(index) for index in range(self._examples)]
        return [results[index] for index in sorted(results)]


def map_tensors(function: Any, value: Any, kinds: Any = torch.Tensor) -> Any:
    """The same dicts, lists and tuples, with `function` applied to each tensor, or to each value of these kinds."""
    if isinstance(value, kinds):
        return function(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(function, entry, kinds) for key, entry in value.items()}
    if isinstance(value, (list, tuple)):
        return like(value, [map_tensors(function, entry, kinds) for entry in value])
    return value


def portable(value: Any) -> Any:
    """Copies tensors and arrays to the CPU's ordinary memory.

    Pickling a view would send all that it is a view of, and what a worker has made holds a file descriptor open.
    """

    def copy(array: torch.Tensor | np.ndarray) -> Any:
        return array.detach().to("cpu", copy=True) if isinstance(array, torch.Tensor) else array.copy()

    return map_tensors(copy, value, kinds=(torch.Tensor, np.ndarray))


def split_by_example(output: Any, examples: int, rows: int) -> list[Any]:
    """A dict or tuple holds fields; a list, array or tensor holds an entry for each row."""
    if output is None:
        return [None] * examples
    if isinstance(output, Mapping) and output:
        fields = zip(*(split_by_example(field, examples, rows) for field in output.values()), strict=True)
        return [dict(zip(output, values, strict=True)) for values in fields]
    if isinstance(output, tuple) and output:
        fields = zip(*(split_by_example(field, examples, rows) for field in output), strict=True)
        return [like(output, values) for values in fields]
    has_rows = isinstance(output, list) or (isinstance(output, (torch.Tensor, np.ndarray)) and output.ndim)
    if has_rows and len(output) in (examples, rows):
        return list(output[:examples])
    found = f"of shape {tuple(output.shape)}" if hasattr(output, "shape") else f"{output!r:.60}"
    raise ValueError(
        f"A batch of {examples} examples gave a {type(output).__name__} {found}, which cannot be matched to them. "
        "Return a tensor or list with one entry for each example, or a dict or tuple of those. For several rows an "
        "example, return output.unflatten(0, (examples, -1)), or list(output.split(sizes)) if their number varies. "
        "Under Accelerate, predict(..., by_example=False) takes any output."
    )
