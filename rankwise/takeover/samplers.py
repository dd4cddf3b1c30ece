"""Reads what a DataLoader's sampler means, and refuses one whose meaning bucketing would lose."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from rankwise.planning.arrays import Floats, Ints

# A class is known by the `__iter__` that it runs, so that a subclass which only adds to one is known too.
_TORCH = "torch.utils.data"
_TORCHDATA = "torchdata.stateful_dataloader"
_LOADERS = (f"{_TORCH}.dataloader.DataLoader", f"{_TORCHDATA}.stateful_dataloader.StatefulDataLoader")
_BATCH_SAMPLERS = (f"{_TORCH}.sampler.BatchSampler", f"{_TORCHDATA}.sampler.BatchSampler")
_SAMPLERS = {
    f"{_TORCH}.sampler.SequentialSampler": "sequential",
    f"{_TORCH}.sampler.RandomSampler": "random",
    f"{_TORCHDATA}.sampler.RandomSampler": "random",
    "accelerate.data_loader.SeedableRandomSampler": "random",
    f"{_TORCH}.sampler.SubsetRandomSampler": "subset",
    f"{_TORCH}.sampler.WeightedRandomSampler": "weighted",
    f"{_TORCH}.distributed.DistributedSampler": "distributed",
    f"{_TORCHDATA}.sampler.StatefulDistributedSampler": "distributed",
}


@dataclass(frozen=True)
class Sampling:
    """What a stock DataLoader draws in an epoch, before any framework deals it to ranks.

    Attributes:
        batch_size: The examples in a batch.
        drop_last: Whether a short last batch is left out.
        examples: How many are drawn, or None for a stream.
        shuffle: Whether their order is random.
        seed: The seed of that order, if the DataLoader has one of its own.
        subset: The indices that are drawn from, if not all.
        weighted: The `WeightedRandomSampler`, if there is one. Scripts may change its weights between epochs.
        replicas: The ranks that a `DistributedSampler` deals to. `examples` is then one rank's.
    """

    batch_size: int
    drop_last: bool
    examples: int | None
    shuffle: bool = True
    seed: int | None = None
    subset: Ints | None = None
    weighted: Any = None
    replicas: int | None = None

    @property
    def weights(self) -> Floats | None:
        """Each example's present chance to be drawn, if they differ."""
        if self.weighted is None:
            return None
        return torch.as_tensor(self.weighted.weights, dtype=torch.float64).numpy(force=True).copy()


def check_plain_dataloader(dataloader: Any) -> None:
    """Raises unless this is a DataLoader that only samples, reads and collates."""
    if not isinstance(dataloader, DataLoader) or _iterated_as(dataloader) not in _LOADERS:
        raise TypeError(
            f"lengths= takes over an ordinary DataLoader, but this {type(dataloader).__name__} iterates in a way of "
            "its own, which would be lost. Give a torch.utils.data.DataLoader, or build "
            "BucketLoader(dataset, lengths, batch_size=...) and put your wrapper around that."
        )


def read_batch_sampler(batch_sampler: Any, dataset: Any) -> Sampling:
    """What the batch sampler of a DataLoader over an indexed dataset draws."""
    check_makes_batches(batch_sampler)
    if _iterated_as(batch_sampler) not in _BATCH_SAMPLERS:
        raise _cannot_keep(f"batch sampler, a {type(batch_sampler).__name__}, chooses its own batches")
    sampler = batch_sampler.sampler
    kind = _SAMPLERS.get(_iterated_as(sampler))
    if kind is None:
        raise _cannot_keep(f"sampler, a {type(sampler).__name__}, chooses examples in a way of its own")
    generator = getattr(sampler, "generator", None)
    found: dict[str, Any] = {"seed": None if generator is None else generator.initial_seed()}
    if kind == "subset":
        found["subset"] = np.asarray(sampler.indices, dtype=np.int64)
    elif kind == "weighted":
        _check_weights(sampler, len(dataset))
        found["weighted"] = sampler
    elif kind == "distributed":
        found |= {"shuffle": sampler.shuffle, "seed": sampler.seed, "replicas": sampler.num_replicas}
    elif kind == "sequential":
        found["shuffle"] = False
    drawn_from = getattr(sampler, "data_source", getattr(sampler, "dataset", dataset))
    if len(drawn_from) != len(dataset):
        raise _cannot_keep(f"sampler draws from {len(drawn_from)} examples, while its dataset has {len(dataset)}")
    return Sampling(batch_sampler.batch_size, batch_sampler.drop_last, len(sampler), **found)


def check_makes_batches(batch_sampler: Any) -> None:
    """Raises for a DataLoader with `batch_size=None`, which has no batch sampler."""
    if batch_sampler is None:
        raise ValueError(
            "This DataLoader has batch_size=None, so its sampler or dataset makes the batches, and they cannot be "
            "made anew by length. Give it a dataset of single examples, a batch_size and a collate_fn."
        )


def _check_weights(sampler: Any, examples: int) -> None:
    if not sampler.replacement:
        raise _cannot_keep(
            "WeightedRandomSampler has replacement=False, so an example's chance depends on the draws before it"
        )
    if len(sampler.weights) != examples:
        raise _cannot_keep(f"WeightedRandomSampler has {len(sampler.weights)} weights for {examples} examples")


def _cannot_keep(problem: str) -> ValueError:
    return ValueError(
        f"The DataLoader's {problem}. Bucketing cannot keep that, and would train on other data than you chose. Give "
        "the DataLoader batch_size= with shuffle=True, a SubsetRandomSampler, or a WeightedRandomSampler that has a "
        "weight for each example and replacement=True. To keep kinds of examples apart, give groups= beside lengths=."
    )


def _iterated_as(value: Any) -> str:
    """The full name of the class whose `__iter__` this object runs."""
    owner = next((kind for kind in type(value).__mro__ if "__iter__" in vars(kind)), type(value))
    return f"{owner.__module__}.{owner.__qualname__}"
