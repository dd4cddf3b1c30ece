"""Our loaders under Lightning Fabric."""

from typing import Any, TypeVar

from lightning.fabric import Fabric

from rankwise.loading.loader import Loader
from rankwise.loading.loop import UserLoop

AnyLoader = TypeVar("AnyLoader", bound=Loader[Any])


def setup_loader(fabric: Fabric, loader: AnyLoader, move_to_device: bool = True) -> AnyLoader:
    """Gives a loader the strategy's dataloader rank and Fabric's device. Call it on every rank, after `launch`.

    Unlike `fabric.setup_dataloaders` it returns the loader itself, which `fabric.save` and `fabric.load` can take.

    Args:
        fabric: The launched Fabric.
        loader: One of our loaders.
        move_to_device: Whether batches are moved to Fabric's device.

    Example:
        >>> loader = setup_loader(fabric, BucketLoader(dataset, lengths, max_tokens=4096))
    """
    loader.membership.bind(**getattr(fabric.strategy, "distributed_sampler_kwargs", {}))
    loop = loader.loop = UserLoop(loader)
    loop.to_device = fabric.to_device if move_to_device else None
    return loader
