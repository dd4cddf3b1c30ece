"""Our loaders under an Accelerator."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

from accelerate import Accelerator

from accelerate_ext import internals
from accelerate_ext.stepping import optimizer_steps, stepped_since
from rankwise.loading.base import EpochLoader
from rankwise.loading.position import Position, Step


class PreparedLoader:
    """Made by `prepare_loader`. Attributes that it lacks, such as `epoch` and `filler`, are the loader's."""

    remainder = 0  # Accelerate reads this: no example is repeated to fill a batch

    def __init__(self, accelerator: Accelerator, loader: EpochLoader) -> None:
        self.accelerator, self.loader = accelerator, loader
        self._trained = loader.position
        self._in_hand: tuple[Position, int | None] | None = None
        self.read = self.fillers = 0  # in the latest pass: this rank's examples, and all ranks' filler batches

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    @property
    def end_of_dataloader(self) -> bool:
        return self.loader.step is not None and self.loader.step.last

    def __iter__(self) -> Iterator[Any]:
        accelerator = self.accelerator
        self.read = self.fillers = 0
        accelerator.latest_bucket_loader = self
        internals.enter_loader(accelerator, self)
        try:
            with closing(self.loader.batches()) as batches:
                for batch in batches:
                    step: Step = self.step
                    self.read, self.fillers = self.read + len(step.indices), self.fillers + step.fillers
                    self._in_hand = step.resume_at, optimizer_steps(accelerator)
                    yield batch
                    self._settle()
        finally:
            self._settle()
            self._in_hand = None
            internals.leave_loader(accelerator, self)

    def _settle(self) -> None:
        """A checkpoint holds no gradients, so a batch counts as trained only once the optimizer has stepped."""
        if self._in_hand is not None and stepped_since(self.accelerator, self._in_hand[1]):
            self._trained = self._in_hand[0]

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.loader.epoch:
            self.loader.set_epoch(epoch)
            self._trained = self.loader.position

    @property
    def sampler(self) -> "PreparedLoader":
        return self

    def state_dict(self) -> dict[str, Any]:
        self._settle()
        return self.loader.state_at(self._trained)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state)
        self._trained, self._in_hand = self.loader.position, None
        self.accelerator.step = 0  # the position is at a window's start, whatever the count was when saved
