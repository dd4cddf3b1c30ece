"""Every use of Accelerate's private names. `check_private_names` raises when a release has moved one."""

from typing import Any

from accelerate import PartialState
from accelerate.data_loader import BatchSamplerShard, DataLoaderAdapter, DataLoaderDispatcher, IterableDatasetShard
from torch.utils.data import IterableDataset

from rankwise.extras import require_names
from rankwise.loading.guards import LOADER_MISUSE

_ACCELERATOR_NAMES = ("_custom_objects", "_dataloaders", "_models", "_optimizers", "_schedulers", "step")


def check_private_names(accelerator: Any) -> None:
    """Raises if this Accelerator lacks a name that the adapter relies on."""
    guarded = [module for module in LOADER_MISUSE if module.startswith("accelerate.")]
    require_names("accelerate", accelerator, _ACCELERATOR_NAMES, modules=guarded)


def models(accelerator: Any) -> list[Any]:
    """The models that went through `accelerator.prepare`."""
    return list(accelerator._models)


def has_prepared_model(accelerator: Any) -> bool:
    """Whether any model went through `accelerator.prepare`."""
    return bool(accelerator._models)


def has_prepared_optimizer(accelerator: Any) -> bool:
    """Whether any optimizer went through `accelerator.prepare`."""
    return bool(accelerator._optimizers)


def has_sharded_loader(accelerator: Any) -> bool:
    """Whether `accelerator.prepare` has already dealt some loader's batches over the world."""
    return any(
        isinstance(loader, DataLoaderDispatcher)
        or isinstance(getattr(loader, "batch_sampler", None), BatchSamplerShard)
        or isinstance(getattr(loader, "dataset", None), IterableDatasetShard)
        for loader in accelerator._dataloaders
    )


def before_prepare(dataloader: Any) -> tuple[Any, Any]:
    """The plain DataLoader inside one that may have gone through `accelerator.prepare`, and its own batch sampler."""
    if isinstance(dataloader, DataLoaderAdapter):
        is_split = not isinstance(dataloader, DataLoaderDispatcher) and PartialState().num_processes > 1
        if is_split and isinstance(dataloader.dataset, IterableDataset):
            raise ValueError(
                "accelerator.prepare has split this stream over the ranks already, so it would be split twice. Give "
                "the DataLoader to prepare_loader alone, and leave it out of accelerator.prepare."
            )
        dataloader = dataloader.base_dataloader
    batch_sampler = getattr(dataloader, "batch_sampler", None)
    return dataloader, batch_sampler.batch_sampler if isinstance(batch_sampler, BatchSamplerShard) else batch_sampler


def prepared_schedulers(accelerator: Any) -> list[Any]:
    """Accelerate's wrappers of the schedulers that went through `accelerator.prepare`."""
    return list(accelerator._schedulers)


def registered_objects(accelerator: Any) -> list[Any]:
    """What was given to `register_for_checkpointing`."""
    return list(accelerator._custom_objects)
