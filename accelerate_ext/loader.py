"""Our loaders under an Accelerator."""

from collections.abc import Iterator, Mapping
from typing import Any, Generic

from accelerate import Accelerator

from accelerate_ext.loop import AcceleratorLoop
from accelerate_ext.schedulers import SchedulerKeeper
from rankwise.loading.loader import Batch, Loader


class PreparedLoader(Generic[Batch]):
    """Made by `prepare_loader`. Attributes that it lacks, such as `epoch`, `step` and `filler`, are the loader's.

    It is no DataLoader, so `accelerator.prepare` leaves it as it is.

    Example:
        >>> loader = prepare_loader(accelerator, BucketLoader(dataset, lengths, max_tokens=4096))
        >>> for epoch in range(loader.epoch, epochs):
        ...     loader.set_epoch(epoch)
    """

    def __init__(self, accelerator: Accelerator, loader: Loader[Batch]) -> None:
        self.accelerator = accelerator
        self.loader = loader
        self.loop = loader.loop = AcceleratorLoop(accelerator, loader)
        self.loop.settle_accumulation()
        self._schedulers = SchedulerKeeper(accelerator, loader.horizon(processes=accelerator.num_processes))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Batch]:
        return self.loop.batches()

    @property
    def end_of_dataloader(self) -> bool:
        """Whether the batch in hand is the epoch's last, as on Accelerate's own loaders."""
        step = self.loader.step
        return step is not None and step.last

    def state_dict(self) -> dict[str, Any]:
        """The position of the last optimizer step. `accelerator.save_state` calls this."""
        return {**self.loader.state_dict(), "schedules": self._schedulers.save()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a saved position. `accelerator.load_state` calls this."""
        self.loader.load_state_dict(state)
        self.loop.settle_accumulation()
        self.accelerator.step = 0  # the position is at an optimizer step, whatever the count was when saved
        if self.loader.sizing.keeps_steps and isinstance(state, Mapping) and "schedules" in state:
            self._schedulers.restore(state["schedules"])
