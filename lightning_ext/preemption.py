"""Preemption as a Lightning callback."""

import itertools
import os
import signal
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.rank_zero import rank_zero_info

from lightning_ext import internals
from lightning_ext.last_checkpoint import find_last, keepers_of_last
from rankwise.distributed.collectives import gather_objects
from rankwise.distributed.signals import Preempted
from rankwise.preemption import Preemption, slurm
from rankwise.preemption.atomic import atomic_path, local_path


class SaveOnPreemption(Callback):
    """When any rank gets SIGTERM, all ranks stop after the same optimizer step, save, and exit with status 143.

    They stop once every hook of that step has run, with those of a validation or an epoch that the step ends. The
    checkpoint is `hpc_ckpt_N.ckpt` in `default_root_dir`, and under `ModelCheckpoint(save_last=True)` also the last
    checkpoint. Each is saved atomically. `ckpt_path="last"` resumes from it, also from a remote folder or from the
    default logger's earlier version, where Lightning alone would start afresh.

    Under SLURM it also listens for SIGUSR1 and requeues the job, as `SLURMEnvironment`'s `requeue_signal` and
    `auto_requeue` say. `RingDDPStrategy` adds one by itself when checkpointing is on. With another strategy, put one
    in every rank's callbacks.

    Example:
        Trainer(strategy="fsdp", callbacks=[Bucketing(), TokenMeanLoss(count="labels"), SaveOnPreemption()])
    """

    def __init__(self) -> None:
        self._preemption: Preemption | None = None
        self._cleanup = ExitStack()
        self._batch_began_at: int | None = None  # the optimizer step

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit" or self._preemption is not None:
            return
        self._cleanup.enter_context(internals.without_signal_handlers(trainer))
        self._cleanup.enter_context(internals.between_steps(trainer, partial(self._check, trainer)))
        if internals.asked_for_last(trainer):
            self._cleanup.enter_context(internals.fallback_checkpoint(trainer, partial(find_last, trainer)))
        environment = getattr(trainer.strategy, "cluster_environment", None)
        signals = [signal.SIGTERM]
        if slurm.job_id():
            signals.append(getattr(environment, "requeue_signal", signal.SIGUSR1))
        requeue = getattr(environment, "auto_requeue", True)
        self._preemption = Preemption(partial(_save, trainer), signals=signals, requeue=requeue)
        self._cleanup.enter_context(self._preemption)

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._batch_began_at = trainer.global_step

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._preemption = self._batch_began_at = None
        self._cleanup.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._preemption = self._batch_began_at = None
        self._cleanup.__exit__(type(exception), exception, exception.__traceback__)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_preemption": None, "_cleanup": ExitStack()}

    def _check(self, trainer: Trainer) -> None:
        # No batch has begun while a resumed run makes up a validation, or under the learning-rate finder's callbacks.
        began_at, self._batch_began_at = self._batch_began_at, None
        if self._preemption is None or began_at is None:
            return
        is_accumulating = trainer.global_step == began_at and not internals.closes_epoch(trainer)
        if is_accumulating:
            return
        try:
            self._preemption.check()
        except Preempted as stop:
            raise SIGTERMException(stop.code) from stop


def _save(trainer: Trainer) -> None:
    # Without a new last checkpoint, ckpt_path="last" would go back to an older step.
    keepers = keepers_of_last(trainer)
    own_choice = None
    if trainer.is_global_zero:
        last_paths = [_last_checkpoint(keeper) for keeper in keepers]
        own_choice = internals.next_hpc_checkpoint(trainer), last_paths, list(filter(os.path.islink, last_paths))
    hpc_path, last_paths, links = gather_objects(own_choice)[0]
    for keeper, path in zip(keepers, last_paths, strict=True):
        keeper.last_model_path = path
    for path in [hpc_path, *last_paths]:
        if path in links and (local_hpc_path := local_path(hpc_path)):  # from save_last="link"
            if trainer.is_global_zero:
                _redirect(path, local_hpc_path)
        else:
            with atomic_path(path) as temporary:
                trainer.save_checkpoint(temporary)
                _finish_writing(trainer)
        rank_zero_info(f"Saved step {trainer.global_step} to {path}")


def _finish_writing(trainer: Trainer) -> None:
    plugin = trainer.strategy.checkpoint_io
    if any(kind.__name__ == "AsyncCheckpointIO" for kind in type(plugin).__mro__):  # of either Lightning package
        plugin.teardown()  # waits for its thread, and a later save starts another


def _redirect(link: str, target: Path) -> None:
    spare = Path(link).with_name(".saving-link")
    spare.unlink(missing_ok=True)
    spare.symlink_to(os.path.relpath(target.resolve(), spare.parent.resolve()))
    spare.replace(link)


def _last_checkpoint(callback: Any) -> str:
    """This run's last checkpoint, or else a name for it that spares those of other runs."""
    versions = itertools.chain([None], itertools.count(callback.STARTING_VERSION))
    paths = (callback.format_checkpoint_name({}, callback.CHECKPOINT_NAME_LAST, ver=version) for version in versions)
    return callback.last_model_path or next(path for path in paths if not get_filesystem(path).exists(path))
