"""What the stream loader knows of other libraries' datasets. It imports none of them."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset
from torch.utils.data._utils import worker as torch_worker

from rankwise.sources.contents import describe
from rankwise.sources.workers import seed_random_streams
from rankwise.state.randomness import random_state, set_random_state

_EXAMPLES_COMPARED = 8


def is_indexed(dataset: Any) -> bool:
    """Whether the dataset is known to give any example by index at once.

    `__getitem__` and `__len__` do not show that. A lazy Lhotse CutSet has both, and answers by reading from its
    start in a new order. Iterating is right for anything that can be iterated, so that is the answer in doubt.
    """
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        return False
    if _comes_from("lhotse", dataset):
        return getattr(dataset, "is_lazy", True) is False
    if _comes_from("datasets", dataset):
        return True  # its streams are IterableDatasets
    return isinstance(dataset, (Dataset, Sequence, np.ndarray, torch.Tensor)) or not hasattr(dataset, "__iter__")


def is_sequence_like(dataset: Any) -> bool:
    """Whether the dataset has `__iter__`, `__len__` and `__getitem__`, and is of no kind that says which to use."""
    has_methods = all(hasattr(type(dataset), name) for name in ("__iter__", "__len__", "__getitem__"))
    return has_methods and not (is_indexed(dataset) or _is_lazy(dataset))


def iterates_by_index(dataset: Any) -> bool:
    """Whether a dataset that `is_sequence_like` only goes through its indices, as its first examples show."""
    holds_stream = any(_is_lazy(part) for part in getattr(dataset, "__dict__", {}).values())
    if not is_sequence_like(dataset) or is_stateful(dataset) or isinstance(dataset, Iterator) or holds_stream:
        return False
    users = random_state(torch.device("cpu"))
    try:
        seed_random_streams(0, 0, 0)  # so that augmentation draws alike both times
        iterated = [describe(example)[0] for example in islice(dataset, _EXAMPLES_COMPARED)]
        seed_random_streams(0, 0, 0)
        return iterated == [describe(dataset[index])[0] for index in range(min(len(dataset), _EXAMPLES_COMPARED))]
    except Exception:
        return False  # its keys are no indices, or it fails as it will when it is iterated
    finally:
        set_random_state(users, torch.device("cpu"))


def is_stateful(value: Any) -> bool:
    """Whether a dataset or an iterator follows torchdata's protocol."""
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def forget_loaded_state(dataset: Any) -> bool:
    """Makes a Hugging Face stream start from its beginning, and says whether the dataset is one.

    Such a stream keeps a loaded state for all later passes of that epoch, and has no other state to rewind.
    """
    if not _comes_from("datasets", dataset):
        return False
    dataset.load_state_dict({})
    return True


def set_pipeline_epoch(dataset: Any, epoch: int) -> None:
    """Tells webdataset's stages the epoch. They count their own passes, which a new worker or a resume would undo."""
    for stage in _webdataset_stages(dataset):
        if isinstance(getattr(stage, "epoch", None), int):
            first = vars(stage).setdefault("_epoch_as_made", stage.epoch)
            stage.epoch = first + epoch


def draws_with_replacement(dataset: Any) -> bool:
    """Whether the dataset draws its shards at random, so that ranks and workers are meant to overlap."""
    return any(type(stage).__name__ == "ResampledShards" for stage in _webdataset_stages(dataset))


@contextmanager
def as_only_worker() -> Iterator[None]:
    """Hides the other workers from code that reads one shard. webdataset and `datasets` would split it among them."""
    info = torch_worker.get_worker_info()
    if info is None:
        yield
        return
    alone = copy.copy(info)
    for name, value in (("id", 0), ("num_workers", 1)):
        object.__setattr__(alone, name, value)  # it is frozen, and in torch 2.8 no dataclass
    torch_worker._worker_info = alone
    try:
        if getattr(torch_worker.get_worker_info(), "num_workers", None) != 1:
            raise RuntimeError("This torch keeps a worker's identity in a new place. Upgrade rankwise.")
        yield
    finally:
        torch_worker._worker_info = info


def _is_lazy(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or (_comes_from("lhotse", dataset) and not is_indexed(dataset))


def _webdataset_stages(dataset: Any) -> Iterator[Any]:
    if _comes_from("webdataset", dataset):
        yield dataset
        for stage in (*getattr(dataset, "pipeline", ()), *getattr(dataset, "datasets", ())):
            yield from _webdataset_stages(stage)


def _comes_from(package: str, value: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == package for kind in type(value).__mro__)
