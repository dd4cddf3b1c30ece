"""Our loaders under an Accelerator."""

from collections.abc import Iterator, Mapping
from typing import Any, Generic

from accelerate import Accelerator

from accelerate_ext.loop import AcceleratorLoop
from accelerate_ext.schedulers import SchedulerKeeper
from rankwise.loading.guards import refuse_callers
from rankwise.loading.loader import Batch, Loader
from rankwise.loading.open_passes import closed_at_exit
from rankwise.planning.options import whole_number
from rankwise.training.counts import Counter
from rankwise.training.loss_unit import tell_loss_unit
from rankwise.training.schedules import Horizon

_SKIPPING_MISUSE = {
    "accelerate.data_loader": (
        "The function accelerate.skip_first_batches would build this loader anew, without its lengths and position. "
        "Call the method, accelerator.skip_first_batches(loader, batches)."
    )
}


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
        self._settle_accumulation()
        self._schedulers = SchedulerKeeper(accelerator, self._horizon())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "loader":
            raise AttributeError(name)
        if name == "sampler":
            refuse_callers(_SKIPPING_MISUSE, depth=1)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Batch]:
        return closed_at_exit(self.loop.batches())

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
        self.loop.loaded_start = self.loader.state.start
        self._settle_accumulation()
        self.accelerator.step = 0  # the position is at an optimizer step, whatever the count was when saved
        if self.loader.state.sizing.keeps_steps and isinstance(state, Mapping) and "schedules" in state:
            self._schedulers.restore(state["schedules"])

    def learn_loss_unit(self, counter: Counter) -> None:
        """Makes the steps fair in the unit of this loss, if it is not too late for that. Every rank must call."""
        if self.loader.state.revisions.wants_loss_unit:
            tell_loss_unit(self.loader, counter)
            self._settle_accumulation()
            self._schedulers = SchedulerKeeper(self.accelerator, self._horizon())

    def _settle_accumulation(self) -> None:
        self.loop.settle_accumulation()

    def _horizon(self) -> Horizon:
        return self.loader.horizon(processes=self.accelerator.num_processes)


class RestOfEpoch(Generic[Batch]):
    """What `accelerator.skip_first_batches` gives for one of our loaders. Other attributes are that loader's."""

    def __init__(self, prepared: PreparedLoader[Batch], skipped: int) -> None:
        self.prepared = prepared
        self._skipped = whole_number("num_batches", skipped, least=0)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "prepared":
            raise AttributeError(name)
        return getattr(self.prepared, name)

    def __len__(self) -> int:
        loader = self.prepared.loader
        skipped = self._skipped // self.prepared.loop.users_accumulation * loader.accumulation
        return max(0, len(loader) - (loader.batches_before(loader.state.start) or skipped))

    def __iter__(self) -> Iterator[Batch]:
        self.prepared.loop.batches_to_skip = self._skipped
        yield from self.prepared


def skip_first_batches(accelerator: Accelerator, dataloader: Any, num_batches: int = 0) -> Any:
    """As Accelerate's own. A loader that `load_state` has put in the middle of an epoch goes on from there."""
    if isinstance(dataloader, PreparedLoader):
        return RestOfEpoch(dataloader, num_batches)
    return Accelerator.skip_first_batches(accelerator, dataloader, num_batches)
