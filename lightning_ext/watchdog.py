"""The watchdog as a Lightning callback."""

import math
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from rankwise.watchdog.heartbeats import Location
from rankwise.watchdog.watchdog import Watchdog


class RankWatchdog(Callback):
    """Names the rank that holds the job up, ends a failed job, and names a straggler at an epoch's end.

    `RingDDPStrategy` adds one by itself; with another strategy, put one in every rank's callbacks.

    Example:
        Trainer(strategy="fsdp", callbacks=[RankWatchdog()])
    """

    def __init__(self) -> None:
        self._watchdog: Watchdog | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._watchdog is None and trainer.world_size > 1:
            self._watchdog = Watchdog(partial(_location, trainer)).start()

    def _hear_sigterm(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning installs its handler after `setup`, and that handler blocks in a broadcast.
        if self._watchdog is not None:
            self._watchdog.hear_sigterm()

    on_train_start = on_validation_start = on_test_start = on_predict_start = _hear_sigterm

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watchdog is not None:
            self._watchdog.end_epoch(trainer.current_epoch)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        watchdog, self._watchdog = self._watchdog, None
        if watchdog is not None:
            watchdog.fail(exception)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        watchdog, self._watchdog = self._watchdog, None
        if watchdog is not None:
            watchdog.stop()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_watchdog": None}


def _location(trainer: Trainer) -> Location:
    stage = trainer.state.stage
    text = f"epoch {trainer.current_epoch}, step {trainer.global_step}"
    if stage is not None and not trainer.training:
        text += f" ({stage.value.replace('_', ' ')})"
    if trainer.state.fn != "fit":
        return Location(text)
    begun, length = trainer.fit_loop.epoch_loop.batch_progress.current.ready, trainer.num_training_batches
    if math.isfinite(length):
        return Location(text, begun, int(length))
    return Location(text, begun, begun if trainer.is_last_batch else None)
