"""Follows a fit, so that a checkpoint taken from any hook holds the place of the last optimizer step."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from lightning_ext import deepspeed, internals
from lightning_ext.checkpoint import Counters, Entry, Owed
from lightning_ext.feed import Feed, feeds_among
from rankwise.distributed.collectives import gather_objects
from rankwise.state.randomness import random_state, torch_random_state
from rankwise.state.tracker import Tracker


class _Place(NamedTuple):
    """What the Trainer adds to the loaders' own positions."""

    counters: Counters
    cycles: tuple[int, ...]  # each feed's pass over its data within the epoch

    def next_epoch(self) -> "_Place":
        counters = replace(self.counters, epoch=self.counters.epoch + 1, batches=0)
        return _Place(counters, (0,) * len(self.cycles))


class FitRecorder:
    """Tells the trackers of each batch, and writes what they say is trained."""

    def __init__(self) -> None:
        self.feeds: list[Feed] = []
        self.validated = False  # since the last batch began
        self.failed = False  # an exception is on its way out, perhaps on this rank alone
        self._begun = _Place(Counters(0, 0, 0, 0), ())
        self._tracker = Tracker(self._begun)
        self._batch_has_ended = False
        self._random_state: dict[str, Any] = {}  # at the start of the optimizer step in progress

    def start_at(self, trainer: Trainer, counters: Counters, cycles: tuple[int, ...] | None = None) -> None:
        """Starts following from a place at which nothing is in work."""
        self.feeds = feeds_among(internals.train_loaders(trainer))
        self._begun = _Place(counters, cycles or (0,) * len(self.feeds))
        self._tracker.move_to(self._begun)

    def begin_epoch(self, trainer: Trainer) -> None:
        """Call when an epoch begins afresh."""
        total_batches = trainer.fit_loop.total_batch_idx + 1
        self.start_at(trainer, Counters(trainer.current_epoch, 0, total_batches, internals.logger_step(trainer)))

    def begin_batch(self, trainer: Trainer, batch_idx: int) -> None:
        """Call when the feeds have taken up a training batch."""
        if not self.feeds:
            return
        if self._tracker.trained is self._begun:
            # Checkpoints are seldom taken inside a batch, but often between the batches of one step.
            take = torch_random_state if trainer.accumulate_grad_batches == 1 else random_state
            self._random_state = take(trainer.strategy.root_device)
        has_stepped = partial(self._has_stepped, trainer, _optimizer_steps(trainer))
        closes_epoch = internals.closes_epoch(trainer)
        cycles = list(self._begun.cycles)
        for place, feed in enumerate(self.feeds):
            step = feed.step
            if step is not None:
                cut_short = closes_epoch and not step.last
                after = feed.loader.state.next_epoch(step.after, finished=False) if cut_short else step.resume_at
                feed.loader.state.tracker.begin(after, has_stepped)
                feed.loader.state.is_trained_on = True
                cycles[place] = step.after.cycle
        counters = Counters(
            epoch=trainer.current_epoch,
            batches=batch_idx + 1,
            total_batches=trainer.fit_loop.total_batch_idx + 1,
            logger_step=internals.logger_step(trainer) + 1,
        )
        begun = _Place(counters, tuple(cycles))
        self._begun = begun.next_epoch() if closes_epoch else begun
        self._tracker.begin(self._begun, has_stepped)
        self._batch_has_ended = False
        self.validated = False

    def end_batch(self) -> None:
        """Call when a training batch has ended."""
        self._batch_has_ended = True

    def end_epoch(self, trainer: Trainer) -> None:
        """Moves on to the next epoch, unless the run stopped before this one's end."""
        was_closed = self._begun.counters.epoch > trainer.current_epoch
        if not was_closed and internals.was_stopped(trainer):
            return
        self._begun = self._begun if was_closed else self._begun.next_epoch()
        self._tracker.move_to(self._begun)
        for feed in self.feeds:
            trained = feed.loader.state.tracker.trained
            if trained.epoch == trainer.current_epoch:  # the epoch's last batches made no optimizer step
                feed.loader.state.tracker.move_to(feed.loader.state.next_epoch(trained, finished=False))

    def entry(self, trainer: Trainer) -> Entry:
        """What a checkpoint holds now. Every rank must call."""
        trained = self._tracker.trained
        loaders = []
        for feed, cycle in zip(self.feeds, trained.cycles, strict=True):
            exhausted = feed.loader.state.tracker.trained.epoch > trained.counters.epoch
            loaders.append({"cycle": cycle, "exhausted": exhausted, "position": feed.loader.state_dict()})
        between_steps = trained is self._begun
        own_state = random_state(trainer.strategy.root_device)
        if not between_steps:
            own_state |= self._random_state
        return Entry(
            counters=trained.counters,
            loaders=loaders,
            owed=self._owed(trainer, trained.counters) if between_steps else Owed(),
            random_states=None if self.failed else gather_objects(own_state),
        )

    def _has_stepped(self, trainer: Trainer, steps_before: int) -> bool:
        if _optimizer_steps(trainer) > steps_before:
            return True
        # A module that optimizes by hand may step optimizers that Lightning does not count.
        return self._batch_has_ended and not trainer.global_step and not trainer.lightning_module.automatic_optimization

    def _owed(self, trainer: Trainer, trained: Counters) -> Owed:
        followed = [config.monitor for config in trainer.lr_scheduler_configs if config.reduce_on_plateau]
        return Owed(
            batch_end=internals.logger_step(trainer) < trained.logger_step,
            validated=self.validated,
            epoch_end=internals.completed_epochs(trainer) < trained.epoch,
            metrics={name: float(value) for name, value in trainer.callback_metrics.items() if name in followed},
        )


def _optimizer_steps(trainer: Trainer) -> int:
    engine = deepspeed.engine_of(trainer)
    return trainer.global_step if engine is None else engine.global_steps
