"""Preemption as a Lightning callback."""

import itertools
import os
import signal
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.rank_zero import rank_zero_info

from lightning_ext import internals
from rankwise.distributed.collectives import gather_objects
from rankwise.preemption import Preemption, slurm


class SaveOnPreemption(Callback):
    """When any rank gets SIGTERM, all ranks stop after the same optimizer step, save, and exit.

    Under SLURM it also listens for SIGUSR1 and requeues the job, as `SLURMEnvironment`'s `requeue_signal` and
    `auto_requeue` say. The checkpoint is `hpc_ckpt_N.ckpt` in `default_root_dir`, which Lightning resumes from by
    itself under SLURM, and elsewhere with `ckpt_path="hpc"`. Under `ModelCheckpoint(save_last=True)` it is also
    saved as the last checkpoint.

    `RingDDPStrategy` adds one by itself when checkpointing is on. With another strategy, put one in every rank's
    callbacks. It moves itself to the end of them, so that the checkpoint holds the others' work on the step.

    Example:
        Trainer(strategy="fsdp", callbacks=[Bucketing(), TokenMeanLoss(count="labels"), SaveOnPreemption()])
    """

    def __init__(self) -> None:
        self._preemption: Preemption | None = None
        self._cleanup = ExitStack()
        self._checked_step = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit" or self._preemption is not None:
            return
        trainer.callbacks = sorted(trainer.callbacks, key=lambda callback: callback is self)  # type: ignore[attr-defined]
        self._cleanup.enter_context(internals.without_signal_handlers(trainer))
        environment = getattr(trainer.strategy, "cluster_environment", None)
        signals = [signal.SIGTERM]
        if slurm.job_id():
            signals.append(getattr(environment, "requeue_signal", signal.SIGUSR1))
        requeue = getattr(environment, "auto_requeue", True)
        self._preemption = Preemption(partial(_save, trainer), signals=signals, requeue=requeue)
        self._cleanup.enter_context(self._preemption)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._checked_step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step != self._checked_step:
            self._checked_step = trainer.global_step
            self._check(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check(trainer)  # for a signal during the last validation

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._preemption = None
        self._cleanup.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._preemption = None
        self._cleanup.__exit__(type(exception), exception, exception.__traceback__)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_preemption": None, "_cleanup": ExitStack()}

    def _check(self, trainer: Trainer) -> None:
        if self._preemption is None:
            return
        try:
            self._preemption.check()
        except SystemExit:
            # A parent that spawned the ranks would wait for ever for the result of ranks that exit with 0.
            status = 128 + signal.SIGTERM if internals.ranks_are_spawned(trainer) else 0
            raise SIGTERMException(status) from None


def _save(trainer: Trainer) -> None:
    # Without a new last checkpoint, ckpt_path="last" would go back to an older step.
    keepers: list[Any] = [callback for callback in trainer.checkpoint_callbacks if getattr(callback, "save_last", None)]
    own_choice = internals.next_hpc_checkpoint(trainer), [_last_checkpoint(callback) for callback in keepers]
    hpc_path, last_paths = gather_objects(own_choice)[0]
    for callback, path in zip(keepers, last_paths, strict=True):
        callback.last_model_path = path
    for path in [hpc_path, *last_paths]:
        if trainer.is_global_zero and os.path.islink(path):
            os.remove(path)  # from save_last="link"; the checkpoint that it points to must stay
        trainer.save_checkpoint(path)
        rank_zero_info(f"Saved step {trainer.global_step} to {path}")


def _last_checkpoint(callback: Any) -> str:
    """This run's last checkpoint, or else a name for it that spares those of other runs."""
    versions = itertools.chain([None], itertools.count(callback.STARTING_VERSION))
    paths = (callback.format_checkpoint_name({}, callback.CHECKPOINT_NAME_LAST, ver=version) for version in versions)
    return callback.last_model_path or next(path for path in paths if not get_filesystem(path).exists(path))
