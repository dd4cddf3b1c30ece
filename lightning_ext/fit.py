"""Joins our train loaders to one call of `Trainer.fit`."""

from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_ext import deepspeed, internals, resume
from lightning_ext.accumulation import Accumulation
from lightning_ext.checkpoint import Entry, read_entry, write_entry
from lightning_ext.feed import Feed, feeds_among
from lightning_ext.recording import FitRecorder
from rankwise.progress.throughput import Throughput
from rankwise.sources.mixed.source import MixedSource
from rankwise.training.schedules import Horizon, Schedules


class Fit:
    """Sizes the optimizer steps, records the position, and continues from a checkpoint."""

    def __init__(self, accumulation: Accumulation) -> None:
        self.recorder = FitRecorder()
        self._accumulation = accumulation
        self._schedules = Schedules()
        self._throughput = Throughput()
        self._loaded: Entry | None = None
        self._horizon: Horizon | None = None  # as the user's script sees it, before any checkpoint is loaded
        self._loaded_in_epoch = 0
        self._adopted: list[Feed] = []  # the feeds of the train loaders that the Trainer asked for last
        self._length_is_temporary = False
        self._has_started = False
        self._running = False  # whether the first epoch has begun, after every callback's on_train_start

    def adopt(self, trainer: Trainer, feeds: list[Feed]) -> None:
        """Takes on the feeds of the train loaders that the Trainer has just asked for, or has reloaded."""
        earlier, self._adopted = self._adopted, feeds
        self._loaded_in_epoch = trainer.current_epoch
        if not feeds:
            return
        for feed in feeds:
            feed.before_pass = partial(self._before_pass, trainer)
            feed.waiting = self._loaded is not None
            if not self._has_started:
                feed.loader.state.sizing.resume(None)  # nothing is left over from an earlier fit
        for feed, replaced in zip(feeds, earlier, strict=False) if self._has_started else ():
            feed.loader.continue_from(replaced.loader)
        first = feeds[0].loader
        if self._horizon is None:
            first.state.sizing.set_accumulation(trainer.accumulate_grad_batches)
            self._horizon = first.horizon(processes=trainer.world_size)
        if self._loaded is not None:
            resume.keep_step_size_early(feeds, self._loaded)
        self._settle(trainer, feeds, epoch=trainer.current_epoch)

    def load(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """Reads a checkpoint, whose position is taken up when training starts."""
        self._loaded = read_entry(checkpoint)
        if self._loaded is not None and self._loaded.loaders is not None:
            internals.set_saved_epoch(checkpoint, resume.epoch_to_load_in(trainer, self._loaded))

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """Adds our entry to a checkpoint. Every rank must call."""
        if self._loaded is not None and self._loaded.loaders is not None:
            write_entry(self._loaded, checkpoint)  # training has not started since the resume
            return
        if not self.recorder.feeds:
            return
        entry = self.recorder.entry(trainer)
        entry = replace(entry, accumulation=self._accumulation.batches, loaded_in_epoch=self._loaded_in_epoch)
        if self._horizon is not None:
            entry = replace(entry, schedules=self._schedules.save(_schedulers(trainer), self._horizon))
        write_entry(entry, checkpoint)

    def start(self, trainer: Trainer) -> None:
        """Continues from the loaded checkpoint, if there is one. Every rank must call."""
        entry, self._loaded = self._loaded, None
        self._has_started = True
        self.recorder.begin_epoch(trainer)
        feeds = self.recorder.feeds
        if not feeds:
            return
        if entry is None:
            self._settle(trainer, feeds, epoch=trainer.current_epoch)
            return
        self._running = False  # the learning-rate finder has run a loop of its own by now
        goes_on = resume.load_positions(feeds, entry)
        self._settle(trainer, feeds, epoch=entry.counters.epoch)
        counters = resume.place_feeds(trainer, feeds, entry, goes_on=goes_on, accumulation=self._accumulation.batches)
        self._length_is_temporary = counters.batches > 0
        if entry.schedules is not None and self._horizon is not None and feeds[0].loader.state.sizing.keeps_steps:
            self._schedules.restore(_schedulers(trainer), entry.schedules, self._horizon)
        cycles = tuple(saved["cycle"] for saved in entry.loaders or []) if counters.batches else None
        self.recorder.start_at(trainer, counters, cycles)
        resume.restore_random_state(trainer, entry)
        steps = feeds[0].loader.state.start.optimizer_steps
        resume.make_up_owed(
            trainer, entry, counters, partial(self._accumulation.time_validation, optimizer_steps=steps)
        )
        internals.continue_fit_at(trainer, counters.epoch, counters.batches, counters.total_batches)
        internals.set_logger_step(trainer, counters.logger_step)

    def begin_epoch(self, trainer: Trainer) -> None:
        """Call when an epoch begins afresh."""
        self._running = True
        self.recorder.begin_epoch(trainer)
        if self._length_is_temporary:
            internals.refresh_train_limits(trainer)
            self._length_is_temporary = False

    def begin_batch(self, trainer: Trainer, batch_idx: int) -> None:
        """Call when the feeds have taken up a training batch."""
        self._running = True
        feeds = self.recorder.feeds
        if not feeds:
            return
        if not self._accumulation.is_settled(trainer):
            self._settle(trainer, feeds, epoch=trainer.current_epoch)
        if len(internals.train_loaders(trainer)) == 1 and feeds[0].step is not None and feeds[0].step.last:
            internals.mark_last_batch(trainer)  # Lightning cannot see that a stream ends before its limit
        if (engine := deepspeed.engine_of(trainer)) is not None:
            # Left alone, it would keep its first accumulation, and carry an epoch's short last step into the next.
            engine.set_gradient_accumulation_boundary(internals.closes_window(trainer))
        self.recorder.begin_batch(trainer, batch_idx)
        self._throughput.start()

    def end_batch(self, trainer: Trainer) -> None:
        """Call when a training batch has ended. It logs the throughput as often as the Trainer logs."""
        self.recorder.end_batch()
        steps = [feed.step for feed in self.recorder.feeds if feed.step is not None]
        if steps:
            self._accumulation.time_validation(trainer, optimizer_steps=steps[0].after.optimizer_steps)
        interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if not steps or not trainer.loggers or not interval:
            return
        for step in steps:
            self._throughput.add(step)
        logger_step = internals.logger_step(trainer)
        is_due = (logger_step + 1) % interval == 0 or internals.closes_epoch(trainer)
        if is_due and internals.closes_window(trainer):
            trained = sum(feed.loader.state.tracker.trained.tokens for feed in self.recorder.feeds)
            first = self.recorder.feeds[0].loader
            figures = self._throughput.report(trained=trained, unit=first.source.unit) | first.skipped.figures()
            for logger in trainer.loggers:
                logger.log_metrics(figures, step=logger_step)

    def _before_pass(self, trainer: Trainer) -> None:
        """A callback may have changed the accumulation or a mix's weights at the epoch's start."""
        if not self._running:
            return
        feeds = feeds_among(internals.train_loaders(trainer))
        length_may_differ = any(isinstance(feed.loader.source, MixedSource) for feed in feeds)
        if not self._accumulation.is_settled(trainer):
            self._settle(trainer, feeds, epoch=trainer.current_epoch)
            length_may_differ = True
        if length_may_differ:
            internals.refresh_train_limits(trainer)

    def _settle(self, trainer: Trainer, feeds: list[Feed], *, epoch: int) -> None:
        self._accumulation.settle(trainer, [feed.loader for feed in feeds], epoch=epoch, running=self._running)


def _schedulers(trainer: Trainer) -> list[Any]:
    return [config.scheduler for config in trainer.lr_scheduler_configs]
