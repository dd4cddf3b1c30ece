"""What the Trainer iterates in place of one of our loaders."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from lightning.pytorch import Trainer

from lightning_ext import internals
from rankwise.loading.guards import LOADER_MISUSE, refuse_callers
from rankwise.loading.loader import Loader
from rankwise.loading.loop import WRAPPER_DEPTH, Loop
from rankwise.state.handover import Handover
from rankwise.state.position import Position, StepInfo
from rankwise.takeover import Takeover


class Feed:
    """Drives a loader for one of the Trainer's loops. It is no DataLoader, so Lightning leaves it as it is.

    Args:
        iterable: What the user gave the Trainer: the loader, or a wrapper around it.
        loader: The loader.
        epoch: The Trainer's epoch, or None for evaluation, which gets the same batches every time.
    """

    # Lightning's DeepSpeed strategy wants a batch size here, which only enters its reports.
    batch_sampler = SimpleNamespace(batch_size=1)

    def __init__(self, iterable: Iterable[Any], loader: Loader[Any], *, epoch: int | None) -> None:
        self.iterable = iterable
        self.loader = loader
        self.step: StepInfo | None = None
        self.waiting = False  # for a checkpoint's position; Lightning reads ahead before it restores that
        self.before_pass: Callable[[], None] | None = None
        self.takeover: Takeover | None = None  # where the loader stands in for an ordinary one
        self._epoch = epoch
        self._users_loop: Loop = loader.loop._users_loop if isinstance(loader.loop, Feed) else loader.loop
        self._first_index = 0  # the Trainer's batch_idx of the epoch's first batch from this feed
        self._exhausted_cycle: int | None = None  # in a resumed epoch, a pass that had been read to its end
        self._next_cycle: tuple[Position, int] | None = None  # where, and at which batch_idx, another would begin
        self._asked: tuple[Position, Handover] | None = None
        self._recent: dict[int, StepInfo] = {}
        if epoch is not None:
            loader.set_epoch(epoch)
            loader.move_to(loader.state.start)

    def __getattr__(self, name: str) -> Any:
        # `trainer.train_dataloader` is this object, and users look there for the dataset and the loader's state.
        # Without `load_state_dict` Lightning does not take it for a loader that it should resume by itself.
        if name.startswith("_") or name in ("iterable", "loader", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.iterable if hasattr(self.iterable, name) else self.loader, name)

    @property
    def sampler(self) -> "Feed":
        """Where Lightning looks for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Lightning calls this before each pass, but not before a further cycle."""
        self._next_cycle = None
        if self._epoch not in (None, epoch):
            self.resume(epoch, first_index=0)
            self.loader.set_epoch(epoch)

    def resume(self, epoch: int, *, first_index: int, exhausted_cycle: int | None = None) -> None:
        """Goes on from the loader's own position, with the Trainer's batch number `first_index` of `epoch`."""
        self._epoch = epoch
        self._first_index = first_index
        self._exhausted_cycle = exhausted_cycle
        self._next_cycle = None
        self.waiting = False

    def __len__(self) -> int:
        if self.takeover is not None and (stated := self.takeover.stream_batches) is not None:
            return stated
        whole = len(self.loader)
        if self._epoch is None:
            return whole
        if self._exhausted_cycle is not None or self.loader.state.start.cycle:
            return self._first_index  # a longer loader sets the epoch's length
        return self._first_index + (self.loader.batches_left(self.loader.state.start) or 0)

    def __iter__(self) -> Iterator[Any]:
        # A generator, as Lightning calls iter() before it sets the epoch.
        if self.waiting:
            return
        if self.takeover is not None and self.takeover.before_pass is not None:
            self.takeover.before_pass()
        if self.before_pass is not None:
            self.before_pass()
        start = Position(0) if self._epoch is None else self.loader.state.start
        if self._next_cycle is None and self._exhausted_cycle is not None:
            self._cycle_after(start, self._exhausted_cycle, self._first_index)
            return
        start, index = self._next_cycle or (start, self._first_index)
        self._next_cycle = None
        handover = Handover()
        self._asked = start, handover
        self.loader.loop = self
        end = start
        for batch in self.iterable:
            step = self._recent[index] = self._step_of(batch, handover)
            self._recent.pop(index - 2, None)  # Lightning reads at most one batch ahead
            if step.batches_left is not None:  # and then only from a stream
                self.step = step
            index, end = index + 1, step.resume_at
            yield batch
        self._cycle_after(end, start.cycle, index)

    def batches(self) -> Iterator[Any]:
        """The loader's own `__iter__` while this feed drives it."""
        asked, self._asked = self._asked, None
        if asked is None:  # the user is looking at some batches, which must not move the run
            refuse_callers(LOADER_MISUSE, depth=WRAPPER_DEPTH)
        start, handover = asked or (Position(self.loader.epoch), Handover())
        with closing(self.loader.read(start, evaluation=asked is None or self._epoch is None)) as batches:
            for step, batch in batches:
                handover.hand_out(step, batch)
                yield batch

    def forget_batches(self) -> None:
        """Each pass has a queue of its own, so there is nothing to forget."""

    def step_at(self, batch_idx: int) -> StepInfo | None:
        """What is known of the batch with this `batch_idx`, or None if this loader had run out by then."""
        return self._recent.get(batch_idx)

    def take_up(self, batch_idx: int) -> None:
        """Makes `loader.step` describe the batch that the Trainer now works on."""
        self.loader.loop = self
        self.step = self.step_at(batch_idx)

    def release(self) -> None:
        """Gives the loader back to its user."""
        self.loader.loop = self._users_loop
        self.loader.source.close()
        self._recent = {}

    def _step_of(self, batch: Any, handover: Handover) -> StepInfo:
        if not handover.waiting:
            raise RuntimeError(
                f"The {type(self.iterable).__name__} around the loader gave a batch that the loader did not, so "
                "checkpoints and loss weights would be wrong. A wrapper must iterate the loader once in each of its "
                "own passes, and yield each of its batches once."
            )
        return handover.take_up(batch)

    def _cycle_after(self, end: Position, cycle: int, index: int) -> None:
        self._recent = {at: step for at, step in self._recent.items() if index - 2 <= at < index}
        self._next_cycle = replace(end, epoch=self._epoch or 0, batches=0, cycle=cycle + 1), index


def feeds_among(loaders: list[Any]) -> list[Feed]:
    """Those of the Trainer's loaders that are ours."""
    return [loader for loader in loaders if isinstance(loader, Feed)]


def batch_origins(trainer: Trainer, dataloader_idx: int = 0) -> list[tuple[Loader[Any], StepInfo]]:
    """Our loaders that gave the current batch, each with what is known of its part."""
    feeds = feeds_among(internals.batch_loaders(trainer, dataloader_idx))
    return [(feed.loader, feed.step) for feed in feeds if feed.step is not None]
