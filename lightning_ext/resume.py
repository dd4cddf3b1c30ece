"""Continues a fit from a checkpoint's entry."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_ext import internals
from lightning_ext.checkpoint import Counters, Entry
from lightning_ext.feed import Feed
from rankwise.loading.step_size import recount
from rankwise.sources.base import restart_or_raise
from rankwise.state.format import read_state
from rankwise.state.position import PositionError
from rankwise.state.randomness import set_random_state


def epoch_to_load_in(trainer: Trainer, entry: Entry) -> int:
    """The epoch in which the Trainer should ask for its train loaders, so that it gets those of the saved run."""
    epoch = entry.counters.epoch
    interval = trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
    if not interval or entry.loaders is None:
        return epoch
    return epoch - epoch % interval if entry.loaded_in_epoch is None else entry.loaded_in_epoch


def keep_step_size_early(feeds: list[Feed], entry: Entry) -> None:
    """Sizes the loaders' steps before Lightning reads their length, from which users work out their schedules."""
    if entry.loaders is None or len(entry.loaders) != len(feeds):
        return
    for feed, saved in zip(feeds, entry.loaders, strict=True):
        with suppress(PositionError):  # `load_positions` says what is wrong, or starts afresh
            state = read_state(saved["position"])
            feed.loader.state.sizing.resume(state.step_size)
            feed.loader.state.revisions.load(state.learned, state.position.optimizer_steps)


def load_positions(feeds: list[Feed], entry: Entry) -> bool:
    """Gives each loader its saved state. Returns whether the saved epoch goes on, as against starting afresh."""
    counters = entry.counters
    if entry.loaders is None:
        if entry.interrupted:
            rank_zero_warn(f"The checkpoint holds no position in the data, so epoch {counters.epoch} starts afresh.")
        return False
    if len(entry.loaders) != len(feeds):
        problem = f"The checkpoint has positions for {len(entry.loaders)} train loaders, and there are {len(feeds)}."
        for feed in feeds if counters.batches else ():
            restart_or_raise(PositionError(problem), counters.epoch, feed.loader.on_mismatch)
        return False
    goes_on = counters.batches > 0
    for feed, saved in zip(feeds, entry.loaders, strict=True):
        loader = feed.loader
        loader.load_state_dict(saved["position"])
        if saved["exhausted"]:
            loader.move_to(replace(loader.state.start, cycle=0))
        elif not loader.state.start.batches:
            goes_on = False  # the loader's own position was refused
    return goes_on


def place_feeds(trainer: Trainer, feeds: list[Feed], entry: Entry, *, goes_on: bool, accumulation: int) -> Counters:
    """Puts the feeds where the run goes on, and returns the Trainer's counters there."""
    counters = replace(
        entry.counters,
        batches=recount(entry.counters.batches, before=entry.accumulation, now=accumulation),
        total_batches=recount(entry.counters.total_batches, before=entry.accumulation, now=accumulation),
    )
    if goes_on:
        for feed, saved in zip(feeds, entry.loaders or [], strict=True):
            exhausted_cycle = saved["cycle"] if saved["exhausted"] else None
            feed.resume(counters.epoch, first_index=counters.batches, exhausted_cycle=exhausted_cycle)
        internals.refresh_train_limits(trainer)
        if counters.batches < trainer.num_training_batches:
            return counters
        counters = replace(counters, epoch=counters.epoch + 1)  # a new limit leaves nothing of this epoch
    for feed in feeds:
        feed.loader.set_epoch(counters.epoch)
        if feed.loader.state.start.batches:
            feed.loader.move_to(replace(feed.loader.state.start, batches=0, cycle=0, progress=None))
        feed.resume(counters.epoch, first_index=0)
    internals.refresh_train_limits(trainer)
    return replace(counters, batches=0)


def restore_random_state(trainer: Trainer, entry: Entry) -> None:
    """Gives each process its own random streams back, if there are as many processes as before."""
    if entry.random_states is not None and len(entry.random_states) == trainer.world_size:
        set_random_state(entry.random_states[trainer.global_rank], trainer.strategy.root_device)


def make_up_owed(
    trainer: Trainer, entry: Entry, counters: Counters, time_validation: Callable[[Trainer], None]
) -> None:
    """Runs the validation and the metric-led schedulers that were still due when the checkpoint was taken."""
    owed = entry.owed
    if counters.epoch != entry.counters.epoch or not (owed.batch_end or owed.epoch_end):
        return
    trainer.callback_metrics.update({name: torch.tensor(value) for name, value in owed.metrics.items()})
    internals.go_to_end_of_last_batch(trainer, counters.epoch, counters.batches, counters.total_batches)
    if owed.batch_end:
        time_validation(trainer)
        internals.finish_batch(trainer, logger_step=counters.logger_step - 1, validated=owed.validated)
    if owed.epoch_end:
        followed = [config.monitor for config in trainer.lr_scheduler_configs if config.reduce_on_plateau]
        # A mean over the epoch's training batches is lost with the process that was summing it.
        if all(name in trainer.callback_metrics for name in followed):
            trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
