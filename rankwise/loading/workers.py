"""What runs in a DataLoader worker."""

import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from rankwise.planning.seeds import worker_seeds


class Examples(list[Any]):
    """What `collate_fn` gets. Under `FixedShapes`, `shape` is the (rows, length) to pad to."""

    def __init__(self, examples: Iterable[Any], shape: Sequence[int] | None = None) -> None:
        super().__init__(examples)
        self.shape = shape


def seed_worker(*key: int) -> None:
    """Seeds a worker for one piece of work, so that resuming or reusing workers changes no augmentation."""
    if get_worker_info() is not None:  # the main process's random streams are the user's
        python, numpy, torch_seed = worker_seeds(*key)
        random.seed(python)
        np.random.seed(numpy)
        torch.default_generator.manual_seed(torch_seed)


def read_examples(dataset: Any, indices: list[int]) -> list[Any]:
    read_many = getattr(dataset, "__getitems__", None)
    return read_many(indices) if read_many else [dataset[index] for index in indices]


class StandIn:
    """Passes attributes through, as a `worker_init_fn` expects `get_worker_info().dataset` to be its own."""

    _dataset: Any

    def __init__(self, dataset: Any, **own: Any) -> None:
        vars(self).update(own, _dataset=dataset)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_dataset":
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


class BatchMaker(StandIn):
    """A dataset whose index is a whole batch's order: (indices, shape, seed key)."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any]) -> None:
        super().__init__(dataset, _collate=collate)

    def __getitem__(self, order: tuple[list[int], Sequence[int] | None, tuple[int, ...]]) -> Any:
        indices, shape, key = order
        seed_worker(*key)
        examples = read_examples(self._dataset, indices)
        # Some datasets' __getitems__ give a ready batch, which is not ours to take apart.
        return self._collate(Examples(examples, shape) if isinstance(examples, list) else examples)
