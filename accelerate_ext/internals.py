"""Every use of Accelerate's private names. tests/accelerate/test_internals.py fails when one moves."""

from typing import Any

from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, IterableDatasetShard


def has_prepared_model(accelerator: Any) -> bool:
    return bool(accelerator._models)


def has_sharded_loader(accelerator: Any) -> bool:
    """Whether `accelerator.prepare` has already dealt some loader's batches over the world."""
    return any(
        isinstance(loader, DataLoaderDispatcher)
        or isinstance(getattr(loader, "batch_sampler", None), BatchSamplerShard)
        or isinstance(getattr(loader, "dataset", None), IterableDatasetShard)
        for loader in accelerator._dataloaders
    )


def optimizers(accelerator: Any) -> list[Any]:
    return list(accelerator._optimizers)


def enter_loader(accelerator: Any, loader: Any) -> None:
    """From now on `accumulate` asks this loader whether it is at its end."""
    accelerator.gradient_state._add_dataloader(loader)


def leave_loader(accelerator: Any, loader: Any) -> None:
    accelerator.gradient_state._remove_dataloader(loader)
