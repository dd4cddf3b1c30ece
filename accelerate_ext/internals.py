"""Every use of Accelerate's private names. `check_private_names` raises when a release has moved one."""

from typing import Any

from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, IterableDatasetShard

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


def prepared_schedulers(accelerator: Any) -> list[Any]:
    """Accelerate's wrappers of the schedulers that went through `accelerator.prepare`."""
    return list(accelerator._schedulers)


def registered_objects(accelerator: Any) -> list[Any]:
    """What was given to `register_for_checkpointing`."""
    return list(accelerator._custom_objects)
