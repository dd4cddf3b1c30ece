"""Every use of Lightning's private names. `check_private_names` raises when a release has moved one.

Where Lightning has no hook, a method is replaced on the one Trainer that we were given, until its run ends.
"""

import inspect
import math
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.loops.fit_loop import RestartStage
from lightning.pytorch.overrides.distributed import _register_ddp_comm_hook
from lightning.pytorch.trainer.connectors.data_connector import _parse_num_batches
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import CombinedLoader

from rankwise.extras import require_names
from rankwise.loading.guards import LOADER_MISUSE, SAMPLER_MISUSE

_TRAINER_NAMES = (
    "_accelerator_connector.is_distributed",
    "_accelerator_connector.use_distributed_sampler",
    "_logger_connector._progress_bar_metrics",
    "fit_loop._combined_loader",
    "fit_loop._data_fetcher",
    "fit_loop._data_source.dataloader",
    "fit_loop._restart_stage",
    "fit_loop._resuming_from_checkpoint",
    "fit_loop._should_accumulate",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop._num_ready_batches_reached",
    "fit_loop.epoch_loop._results.batch_size",
    "fit_loop.epoch_loop._results.update_metrics",
    "fit_loop.epoch_loop._skip_next_val",
    "fit_loop.epoch_loop.batch_progress.is_last_batch",
    "fit_loop.epoch_loop.on_advance_end",
    "fit_loop.epoch_loop.reset",
    "predict_loop._predictions",
    "predict_loop.current_batch_indices",
    "predict_loop.epoch_batch_indices",
)


def check_private_names(trainer: Any) -> None:
    """Raises if this Trainer lacks a name that this file relies on."""
    package = next(name for kind in type(trainer).__mro__ if (name := _package_of(kind)))
    guarded = [module for module in {**LOADER_MISUSE, **SAMPLER_MISUSE} if module.startswith(f"{package}.")]
    require_names(package, trainer, _TRAINER_NAMES, modules=guarded)
    require_names(package, type(trainer), ["_active_loop", "_results"])  # these have no value until a stage begins
    results = trainer.fit_loop.epoch_loop._results
    parameters = inspect.signature(type(results).update_metrics).parameters
    if list(parameters) != ["self", "key", "value", "batch_size"]:
        require_names(package, results, ["update_metrics(key, value, batch_size)"])


def _package_of(kind: type) -> str | None:
    package = kind.__module__.partition(".")[0]
    return package if package in ("lightning", "pytorch_lightning") else None


def check_strategy_names(strategy: Any, *, has_comm_hook: bool) -> None:
    """Raises if this DDP strategy lacks a name that this file relies on."""
    hook_names = ["_ddp_comm_hook", "_ddp_comm_state", "_ddp_comm_wrapper"] if has_comm_hook else []
    require_names("lightning", strategy, ["_ddp_kwargs", *hook_names])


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
    """Lightning does this only on CUDA."""
    _register_ddp_comm_hook(ddp, strategy._ddp_comm_state, strategy._ddp_comm_hook, strategy._ddp_comm_wrapper)


@contextmanager
def without_signal_handlers(trainer: Any) -> Iterator[None]:
    """Keeps Lightning from installing its signal handlers, which make collectives at any point of a step."""
    names = ["_checkpoint_connector.hpc_save_path", "_signal_connector.register_signal_handlers"]
    require_names("lightning", trainer, names)
    connector = trainer._signal_connector
    connector.register_signal_handlers = _do_nothing
    try:
        yield
    finally:
        del connector.register_signal_handlers


def _do_nothing() -> None:
    pass


def next_hpc_checkpoint(trainer: Any) -> str:
    """The path of a new checkpoint that Lightning will resume from under SLURM, or with `ckpt_path="hpc"`."""
    return trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir)


def newest_hpc_checkpoint(trainer: Any) -> str | None:
    """The checkpoint that `ckpt_path="hpc"` stands for, if there is one."""
    return trainer._checkpoint_connector._hpc_resume_path


def asked_for_last(trainer: Any) -> bool:
    """Whether `fit` got `ckpt_path="last"`. Lightning resolves that before any hook, so only the stack shows it."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        passes_fit_arguments = frame.f_code.co_name in ("_call_and_handle_interrupt", "_wrapping_function")
        if passes_fit_arguments and frame.f_locals.get("trainer") is trainer:
            return any(isinstance(argument, str) and argument == "last" for argument in frame.f_locals["args"])
    return False


@contextmanager
def fallback_checkpoint(trainer: Any, find: Callable[[], str | None]) -> Iterator[None]:
    """Has the Trainer resume from `find()` if it has found no checkpoint itself."""
    require_names("lightning", trainer, ["_checkpoint_connector.resume_start"])
    connector = trainer._checkpoint_connector

    def resume_start(path: Any = None, *args: Any, **kwargs: Any) -> None:
        type(connector).resume_start(connector, path or find(), *args, **kwargs)

    connector.resume_start = resume_start
    try:
        yield
    finally:
        del connector.resume_start


@contextmanager
def between_steps(trainer: Any, call: Callable[[], None]) -> Iterator[None]:
    """Calls `call` once all of a batch's hooks have run, with those of the validation, epoch and fit that it ends."""
    names = ["fit_loop._can_stop_early", "fit_loop.on_advance_end", "fit_loop.on_run_end"]
    require_names("lightning", trainer, [*names, "fit_loop.epoch_loop.on_advance_end"])
    loop = trainer.fit_loop

    def is_stopping() -> bool:
        return 0 <= trainer.max_steps <= trainer.global_step or (trainer.should_stop and loop._can_stop_early)

    def after_batch(*args: Any) -> None:
        type(loop.epoch_loop).on_advance_end(loop.epoch_loop, *args)
        if not is_stopping() and not closes_epoch(trainer):
            call()

    def after_epoch() -> None:
        type(loop).on_advance_end(loop)
        if not is_stopping() and completed_epochs(trainer) != trainer.max_epochs:
            call()

    def after_training() -> None:
        type(loop).on_run_end(loop)
        call()

    loop.epoch_loop.on_advance_end, loop.on_advance_end, loop.on_run_end = after_batch, after_epoch, after_training
    try:
        yield
    finally:
        del loop.epoch_loop.on_advance_end, loop.on_advance_end, loop.on_run_end


def adopt_loaders(trainer: Any, adopt: Callable[[list[Any], bool], list[Any]]) -> None:
    """Lets `adopt(loaders, training)` replace a loop's loaders as soon as the Trainer has asked for them."""
    for loop in _loops(trainer):
        source = loop._data_source
        source.dataloader = partial(_adopted_loaders, source, adopt, training=loop is trainer.fit_loop)


def _adopted_loaders(source: Any, adopt: Callable[[list[Any], bool], list[Any]], *, training: bool) -> Any:
    given = type(source).dataloader(source)
    is_combined = hasattr(type(given), "flattened")  # a CombinedLoader from either of Lightning's packages
    combined = given if is_combined else CombinedLoader(given)
    adopted = adopt(combined.flattened, training)
    if all(new is old for new, old in zip(adopted, combined.flattened, strict=True)):
        return given
    combined.flattened = adopted
    return combined if is_combined else combined.iterables


def adds_distributed_sampler(trainer: Any) -> bool:
    """Whether the Trainer deals an ordinary DataLoader's examples to the ranks."""
    connector = trainer._accelerator_connector
    return bool(connector.use_distributed_sampler and connector.is_distributed)


def restore_trainer(trainer: Any) -> None:
    """Takes off all that this file put on the Trainer, which must stay picklable."""
    epoch_loop = trainer.fit_loop.epoch_loop
    vars(epoch_loop).pop("reset", None)
    for loop in _loops(trainer):
        vars(loop._data_source).pop("dataloader", None)
    for loop in (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        vars(loop._results).pop("update_metrics", None)


def all_loaders(trainer: Any) -> list[Any]:
    """The loaders of all of the Trainer's loops."""
    return [loader for loop in _loops(trainer) for loader in _loaders_of(loop)]


def _loops(trainer: Any) -> list[Any]:
    fit = trainer.fit_loop
    return [fit, fit.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop]


def train_loaders(trainer: Any) -> list[Any]:
    """The training loop's loaders."""
    return _loaders_of(trainer.fit_loop)


def _loaders_of(loop: Any) -> list[Any]:
    return [] if loop._combined_loader is None else loop._combined_loader.flattened


def batch_loaders(trainer: Any, dataloader_idx: int) -> list[Any]:
    """The loaders that the running loop's current batch came from."""
    combined = trainer._active_loop._combined_loader
    return [combined.flattened[dataloader_idx]] if combined._mode == "sequential" else combined.flattened


def closes_window(trainer: Any) -> bool:
    """Whether the optimizer steps on the current batch."""
    return not trainer.fit_loop._should_accumulate() or closes_epoch(trainer)


def closes_epoch(trainer: Any) -> bool:
    """Whether the current batch is the epoch's last."""
    return bool(trainer.fit_loop.epoch_loop._num_ready_batches_reached())


def mark_last_batch(trainer: Any) -> None:
    """Makes the Trainer step the optimizer on the current batch, and end the epoch after it."""
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True


def batch_number(trainer: Any) -> int:
    """The number of the current batch in its epoch, from 1. It is known once the batch's first hooks have run."""
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.ready)


def set_validation_due(trainer: Any, is_due: bool) -> None:
    """Says whether `val_check_interval` has come round with the current batch."""
    trainer.val_check_batch = 1 if is_due else sys.maxsize


def was_stopped(trainer: Any) -> bool:
    """Whether the fit is ending because of `should_stop` or `max_steps`."""
    return bool(trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step)


def completed_epochs(trainer: Any) -> int:
    """The epochs whose very last hook and scheduler have run."""
    return int(trainer.fit_loop.epoch_progress.current.completed)


def logger_step(trainer: Any) -> int:
    """The step that loggers are given. It moves on when the last of an optimizer step's work is done."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def set_logger_step(trainer: Any, step: int) -> None:
    """The inverse of `logger_step`."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def shown_metrics(trainer: Any) -> dict[str, float]:
    """The last values that Lightning made floats of. Its public property would read the device a second time."""
    return dict(trainer._logger_connector._progress_bar_metrics)


def weigh_logged_means(trainer: Any, examples: int | None, *, filler: bool) -> None:
    """Makes this batch count in `self.log`'s epoch values by its examples, and a filler not at all."""
    results = trainer._results

    def update_metrics(key: str, value: Any, batch_size: int) -> None:
        logged = results[key]
        left_out = filler and logged.is_tensor and logged.meta.on_epoch and "epoch" not in logged.meta.fx
        before = logged.value if left_out else None
        # Lightning averages the ranks' counts, which truncates them unless they are floats.
        weight = 0.0 if left_out else float(batch_size)
        type(results).update_metrics(results, key, value, weight)
        if before is not None:
            logged.value = before.to(logged.value.dtype)  # the ranks must reduce one type, as for float64

    results.update_metrics = update_metrics
    results.batch_size = examples


def predictions(trainer: Any) -> list[list[Any]]:
    """One list for each loader; `predict` returns these very lists."""
    return trainer.predict_loop._predictions


def refresh_train_limits(trainer: Any) -> None:
    """Lightning reads the loaders' lengths once, but a resumed epoch may have a length of its own."""
    loop = trainer.fit_loop
    combined = loop._combined_loader
    lengths = [math.inf if (length := sized_len(loader)) is None else length for loader in combined.flattened]
    # In place, as the running iterator holds this list.
    combined.limits[:] = [_parse_num_batches(RunningStage.TRAINING, n, trainer.limit_train_batches) for n in lengths]
    interval = trainer.val_check_interval
    if trainer.val_check_batch is not None and isinstance(interval, int):
        trainer.val_check_batch = interval
    if loop._data_fetcher.length is None:
        return
    loop.max_batches = loop._data_fetcher.length = len(combined)
    if trainer.val_check_batch is not None and isinstance(interval, float):
        trainer.val_check_batch = max(1, int(loop.max_batches * interval))


def saved_counters(checkpoint: dict[str, Any]) -> tuple[int, bool, int, int]:
    """By Lightning's own counters: the epoch to run next, whether it was begun, all batches, and logger steps."""
    loop = checkpoint["loops"]["fit_loop"]
    epochs = loop["epoch_progress"]["current"]
    batches = loop["epoch_loop.batch_progress"]
    epoch_is_open = epochs["started"] > epochs["processed"] and batches["current"]["ready"] > 0
    at_last_batch = epoch_is_open and batches["is_last_batch"]
    interrupted = epoch_is_open and not at_last_batch
    logged = loop["epoch_loop.state_dict"].get("_batches_that_stepped", 0)
    return epochs["processed"] + at_last_batch, interrupted, batches["total"]["processed"], logged


def set_saved_epoch(checkpoint: dict[str, Any], epoch: int) -> None:
    """Has Lightning wake in `epoch` at the latest. It counts one that `max_steps` cut short as done."""
    for counters in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
        for name in ("processed", "completed"):
            counters[name] = min(epoch, counters[name])


def go_to_end_of_last_batch(trainer: Any, epoch: int, batches: int, total_batches: int) -> None:
    """Puts the fit loop just after the batch that comes before this place, which may be in the epoch before."""
    at_epoch_end = not batches
    if at_epoch_end:
        length = trainer.num_training_batches
        epoch, batches = epoch - 1, 0 if math.isinf(length) else length
    _set_counters(trainer, epoch, batches, total_batches)
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = at_epoch_end


def finish_batch(trainer: Any, *, logger_step: int, validated: bool) -> None:
    """Runs what follows a training batch's hooks: a validation that is due, and schedulers that follow a metric."""
    epoch_loop = trainer.fit_loop.epoch_loop
    epoch_loop._batches_that_stepped = logger_step
    epoch_loop._skip_next_val = validated
    epoch_loop.on_advance_end(trainer.fit_loop._data_fetcher)


def continue_fit_at(trainer: Any, epoch: int, batches: int, total_batches: int) -> None:
    """Puts the fit loop where an unbroken run would be, in place of Lightning's guess from its counters."""
    loop = trainer.fit_loop
    epoch_loop = loop.epoch_loop
    _set_counters(trainer, epoch, batches, total_batches)
    if batches:
        loop.epoch_progress.increment_ready()
        loop.epoch_progress.increment_started()
        loop._restart_stage = RestartStage.RESTARTED_MID_EPOCH
        loop._resuming_from_checkpoint = True
        epoch_loop.reset = lambda: vars(epoch_loop).pop("reset")  # would zero the batch count; skipped once
    if loop._data_fetcher.length is None and (batches or not epoch):
        # Lightning read ahead before the position was known, and in these cases it would keep that iterator.
        iter(loop._data_fetcher)


def _set_counters(trainer: Any, epoch: int, batches: int, total_batches: int) -> None:
    loop = trainer.fit_loop
    epoch_loop = loop.epoch_loop
    for part in (loop, epoch_loop, epoch_loop.val_loop):
        part.on_iteration_done()  # ends its restart
    loop.epoch_progress.reset()
    loop.epoch_progress.increment_by(epoch)
    epoch_loop.batch_progress.reset()
    epoch_loop.batch_progress.total.increment_by(total_batches)
    epoch_loop.batch_progress.current.increment_by(batches)
