"""What the Trainer iterates in place of one of our loaders."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from lightning_ext import internals
from rankwise.loading.base import EpochLoader
from rankwise.loading.position import Position, Step


class Place(NamedTuple):
    """Where a feed is in the Trainer's epoch. Beside a longer loader it may pass over its data several times."""

    cycle: int
    position: Position
    exhausted: bool = False


class Feed:
    """Not a DataLoader, so that Lightning neither shards nor rebuilds it."""

    def __init__(self, loader: EpochLoader, epoch: int, waiting: bool) -> None:
        self.loader, self._epoch = loader, epoch
        self.waiting = waiting  # for a checkpoint's position; Lightning reads ahead before it restores that
        self._resume: tuple[Place, int] | None = None
        self._cycling, self._cycle, self._handed = False, 0, 0
        self._recent: dict[int, tuple[int, Step]] = {}

    def __getattr__(self, name: str) -> Any:
        # `trainer.train_dataloader` is this object, and users look there for the dataset.
        if name.startswith("_") or name in ("loader", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    @property
    def sampler(self) -> "Feed":
        return self

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._resume = None
        self._epoch, self._cycling = epoch, False

    def resume(self, epoch: int, place: Place, batches: int) -> None:
        self._epoch, self._cycling, self.waiting = epoch, False, False
        self._resume = (place, batches) if batches else None

    def __len__(self) -> int:
        whole = len(self.loader)
        if self._resume is None:
            return whole
        place, batches = self._resume
        if place.cycle or place.exhausted:
            return batches
        return self.loader.epoch_length(place.position) or 0

    def __iter__(self) -> Iterator[Any]:
        # A generator, as Lightning calls iter() before it sets the epoch.
        if self.waiting:
            return
        if self._cycling:
            place = Place(self._cycle + 1, Position(self._epoch + (self._cycle + 1 << 32)))
        else:
            place, self._handed = self._resume or (Place(0, Position(self._epoch)), 0)
            self._recent = {}
        self._cycle, self._cycling = place.cycle, False
        if not place.exhausted:
            with closing(self.loader.steps_from(place.position)) as steps:
                for step, batch in steps:
                    self._recent[self._handed] = place.cycle, step
                    self._recent.pop(self._handed - 2, None)  # Lightning reads at most one batch ahead
                    self._handed += 1
                    yield batch
        self._cycling = True

    def step_at(self, batch_idx: int) -> Step | None:
        return self._recent[batch_idx][1] if batch_idx in self._recent else None

    def place_after(self, batch_idx: int) -> Place | None:
        if batch_idx not in self._recent:
            return None
        cycle, step = self._recent[batch_idx]
        return Place(cycle, step.resume_at, step.last)


def feeds_among(loaders: list[Any]) -> list[Feed]:
    return [loader for loader in loaders if isinstance(loader, Feed)]


def batch_steps(trainer: Trainer, batch_idx: int, dataloader_idx: int = 0) -> list[tuple[Feed, Step]]:
    """The steps of our loaders that make up the current batch."""
    feeds = feeds_among(internals.batch_loaders(trainer, dataloader_idx))
    return [(feed, step) for feed in feeds if (step := feed.step_at(batch_idx))]
