"""Every use of Lightning's private names. tests/lightning/test_internals.py fails when one moves."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch.loops.fit_loop import RestartStage
from lightning.pytorch.loops.utilities import _is_max_limit_reached
from lightning.pytorch.overrides.distributed import _register_ddp_comm_hook
from lightning.pytorch.trainer.connectors.data_connector import _parse_num_batches
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric
from lightning.pytorch.trainer.states import RunningStage

LOGGED_VALUE = _ResultMetric


@contextmanager
def ddp_options(strategy: Any, options: dict[str, Any]) -> Iterator[None]:
    """Give DDP more arguments for the block only, since a process group cannot be pickled with a strategy."""
    before = strategy._ddp_kwargs
    strategy._ddp_kwargs = {**before, **options}
    try:
        yield
    finally:
        strategy._ddp_kwargs = before


def register_users_comm_hook(strategy: Any, ddp: Any) -> None:
    _register_ddp_comm_hook(ddp, strategy._ddp_comm_state, strategy._ddp_comm_hook, strategy._ddp_comm_wrapper)


def adopt_loaders(trainer: Any, adopt: Callable[[Any, bool], Any]) -> None:
    """Lets `adopt(loader, training)` replace each loader, or decline with None, before its length is read."""
    connector = trainer._data_connector

    def prepare(dataloader: Any, shuffle: bool, mode: RunningStage) -> Any:
        adopted = adopt(dataloader, mode == RunningStage.TRAINING)
        return type(connector)._prepare_dataloader(connector, dataloader, shuffle, mode) if adopted is None else adopted

    connector._prepare_dataloader = prepare


def restore_trainer(trainer: Any) -> None:
    """Takes off all that this file put on the Trainer, which must stay picklable."""
    vars(trainer._data_connector).pop("_prepare_dataloader", None)
    vars(trainer._logger_connector).pop("on_batch_end", None)
    vars(trainer.fit_loop.epoch_loop).pop("reset", None)
    epoch_loop = trainer.fit_loop.epoch_loop
    for loop in (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        vars(loop._results).pop("update_metrics", None)


def all_loaders(trainer: Any) -> list[Any]:
    fit = trainer.fit_loop
    loops = (fit, fit.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop)
    return [loader for loop in loops if loop._combined_loader is not None for loader in loop._combined_loader.flattened]


def train_loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def batch_loaders(trainer: Any, dataloader_idx: int) -> list[Any]:
    """The loaders that the running loop's current batch came from."""
    combined = trainer._active_loop._combined_loader
    return [combined.flattened[dataloader_idx]] if combined._mode == "sequential" else combined.flattened


def closes_window(trainer: Any) -> bool:
    return not trainer.fit_loop._should_accumulate()


def closes_epoch(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop._num_ready_batches_reached())


def was_stopped(trainer: Any) -> bool:
    return bool(trainer.should_stop or _is_max_limit_reached(trainer.global_step, trainer.max_steps))


def logger_step(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def shown_metrics(trainer: Any) -> dict[str, float]:
    """The last values that Lightning made floats of. Its public property would read the device again."""
    return dict(trainer._logger_connector._progress_bar_metrics)


def weigh_logged_means(trainer: Any, examples: int | None, filler: bool) -> None:
    """Makes this batch count in `self.log`'s epoch values by its examples, and a filler not at all."""
    results = trainer._results

    def update_metrics(key: str, value: Any, batch_size: int) -> None:
        logged = results[key]
        left_out = filler and logged.is_tensor and logged.meta.on_epoch and "epoch" not in logged.meta.fx
        before = logged.value if left_out else None
        # Lightning averages the ranks' counts, which truncates them unless they are floats.
        type(results).update_metrics(results, key, value, batch_size * (0.0 if left_out else 1.0))
        if left_out:
            logged.value = before

    results.update_metrics, results.batch_size = update_metrics, examples


def after_batch_hooks(trainer: Any, action: Callable[[], None]) -> None:
    """Runs `action` once, when every callback's and the module's batch-end hook has run."""
    connector = trainer._logger_connector

    def on_batch_end() -> None:
        del connector.on_batch_end
        action()
        connector.on_batch_end()

    connector.on_batch_end = on_batch_end


def predictions(trainer: Any) -> list[list[Any]]:
    """One list for each loader; `predict` returns these very lists."""
    return trainer.predict_loop._predictions


def refresh_train_limits(trainer: Any) -> None:
    """Lightning reads the loaders' lengths once, but an epoch resumed on other ranks has a length of its own."""
    loop = trainer.fit_loop
    combined = loop._combined_loader
    if loop._data_fetcher.length is None:
        return
    combined.limits[:] = [  # in place, as the running iterator holds this list
        _parse_num_batches(RunningStage.TRAINING, len(loader), trainer.limit_train_batches)
        for loader in combined.flattened
    ]
    loop.max_batches = loop._data_fetcher.length = len(combined)
    if trainer.val_check_batch is not None and isinstance(trainer.val_check_interval, float):
        trainer.val_check_batch = max(1, int(loop.max_batches * trainer.val_check_interval))


def saved_counters(checkpoint: dict[str, Any]) -> tuple[int, bool, int, int]:
    """By Lightning's own counters: the epoch to run next, whether it was begun, all batches, and logger steps."""
    loop = checkpoint["loops"]["fit_loop"]
    epochs, batches = loop["epoch_progress"]["current"], loop["epoch_loop.batch_progress"]
    open_epoch = epochs["started"] > epochs["processed"] and batches["current"]["ready"] > 0
    steps = loop["epoch_loop.state_dict"].get("_batches_that_stepped", 0)
    epoch = epochs["processed"] + (open_epoch and batches["is_last_batch"])
    return epoch, open_epoch and not batches["is_last_batch"], batches["total"]["processed"], steps


def reopen_epoch(checkpoint: dict[str, Any], epoch: int) -> None:
    """Lightning counts an epoch that `max_steps` cut short as done, and might then not start at all."""
    for counters in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
        counters["processed"], counters["completed"] = (
            min(epoch, counters[name]) for name in ("processed", "completed")
        )


def continue_fit_at(trainer: Any, epoch: int, batches: int, total_batches: int, logged_steps: int) -> None:
    """Puts the fit loop where an unbroken run would be, in place of Lightning's guess from its counters."""
    loop = trainer.fit_loop
    epoch_loop = loop.epoch_loop
    for part in (loop, epoch_loop, epoch_loop.val_loop):
        part.on_iteration_done()  # ends its restart
    for progress in (loop.epoch_progress, epoch_loop.batch_progress):
        progress.reset()
    loop.epoch_progress.increment_by(epoch)
    epoch_loop.batch_progress.total.increment_by(total_batches)
    epoch_loop._batches_that_stepped = logged_steps
    if batches:
        loop.epoch_progress.increment_ready()
        loop.epoch_progress.increment_started()
        epoch_loop.batch_progress.current.increment_by(batches)
        loop._restart_stage, loop._resuming_from_checkpoint = RestartStage.RESTARTED_MID_EPOCH, True
        epoch_loop.reset = lambda: vars(epoch_loop).pop("reset")  # would zero the batch count; skipped once
    if loop._data_fetcher.length is None and (batches or not epoch):
        iter(loop._data_fetcher)  # it read ahead before the position was known
