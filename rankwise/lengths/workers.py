"""Measure examples in worker processes."""

import multiprocessing
import os
import reprlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from rankwise.planning.arrays import divide_up

_MOST_WORKERS = 16
_LARGEST_CHUNK = 2048
_MIXED = "`length` returned one number for some examples and two for others. Return the same for all."


def default_workers(sharing: int = 1) -> int:
    """Workers for one of `sharing` processes that measure at the same time."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 0  # without fork, the dataset and the function would have to be pickled
    return max(1, min(_MOST_WORKERS, len(os.sched_getaffinity(0)) // sharing))


def measure(dataset: Any, length: Callable[[Any], Any], indices: Sequence[int], workers: int) -> Iterator[np.ndarray]:
    """Yield the lengths of `indices` in order, a chunk at a time."""
    size = max(1, min(_LARGEST_CHUNK, len(indices) // (32 * max(workers, 1))))
    chunks = _Chunks(dataset, length, indices, size)
    workers = min(workers, len(chunks))
    # A DataLoader, so that whatever loads in training loads here, and workers end with their parent.
    yield from DataLoader(
        chunks,
        batch_size=None,
        collate_fn=np.asarray,
        num_workers=workers,
        multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
        generator=torch.Generator(),  # the global stream must not depend on whether the cache was there
    )


def join_chunks(chunks: Sequence[np.ndarray]) -> np.ndarray:
    if len({chunk.shape[1:] for chunk in chunks}) > 1:
        raise ValueError(_MIXED)
    return np.concatenate(chunks)


class _Chunks(Dataset[np.ndarray]):
    def __init__(self, dataset: Any, length: Callable[[Any], Any], indices: Sequence[int], size: int) -> None:
        self._dataset, self._length, self._indices, self._size = dataset, length, indices, size

    def __len__(self) -> int:
        return divide_up(len(self._indices), self._size)

    def __getitem__(self, chunk: int) -> np.ndarray:
        indices = self._indices[chunk * self._size : (chunk + 1) * self._size]
        values = [self._measure(index) for index in indices]
        if len({type(value) is list for value in values}) > 1:
            raise ValueError(_MIXED)
        return np.array(values)

    def _measure(self, index: int) -> Any:
        try:
            value = self._length(self._dataset[index])
        except Exception as error:
            raise RuntimeError(f"Measuring example {index} failed with {error!r}") from error
        if type(value) is int and value >= 0:
            return value
        is_pair = isinstance(value, (tuple, list)) or getattr(value, "ndim", 0) > 0
        sides = [side.item() if _is_scalar(side) else side for side in (value if is_pair else [value])]
        if len(sides) != 1 + is_pair or not all(type(one) in (int, float) and 0 <= one < np.inf for one in sides):
            raise ValueError(
                f"`length` returned {reprlib.repr(value)} for example {index}, which no budget can count. "
                "Return a number that is 0 or more, or a pair of them."
            )
        return sides if is_pair else sides[0]


def _is_scalar(value: object) -> bool:
    return getattr(value, "ndim", None) == 0
