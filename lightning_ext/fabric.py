"""Our loaders under Lightning Fabric."""

from typing import TypeVar

from lightning.fabric import Fabric

from rankwise.loading.base import EpochLoader

Loader = TypeVar("Loader", bound=EpochLoader)


def setup_loader(fabric: Fabric, loader: Loader, move_to_device: bool = True) -> Loader:
    """Gives the loader the strategy's dataloader rank and Fabric's device. Call it after `fabric.launch()`.

    Unlike `fabric.setup_dataloaders` it returns the loader itself, which `fabric.save` and `fabric.load` can take.
    """
    loader.membership.bind(**getattr(fabric.strategy, "distributed_sampler_kwargs", {}))
    loader.to_device = fabric.to_device if move_to_device else None
    return loader
