"""The Trainer's progress bar."""

import math
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar

from lightning_ext import internals
from lightning_ext.feed import batch_origins
from lightning_ext.loss import TokenMeanLoss
from rankwise.progress import Bar
from rankwise.progress.rank_zero import print_above_bars


class GlobalProgressBar(ProgressBar):
    """One bar for the job, on global rank zero. Off a terminal it prints plain lines. It adds no collective.

    Args:
        per_node: Whether each node shows a bar.
        interval: Off a terminal, the most seconds between plain lines.
        unit: What to call the lengths, such as "frames".

    Example:
        >>> trainer = Trainer(callbacks=[GlobalProgressBar()])
    """

    def __init__(self, *, per_node: bool = False, interval: float = 30.0, unit: str | None = None) -> None:
        super().__init__()
        self._per_node = per_node
        self._interval = interval
        self._unit = unit
        self._enabled = True
        self._is_rank_zero = False
        self._training: Bar | None = None
        self._evaluation: Bar | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        enabled = self._enabled
        super().setup(trainer, pl_module, stage)
        self._enabled = enabled
        self._is_rank_zero = (trainer.local_rank if self._per_node else trainer.global_rank) == 0

    @property
    def is_enabled(self) -> bool:
        return self._enabled and self._is_rank_zero

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def print(self, *args: Any, **kwargs: Any) -> None:
        if self._is_rank_zero:
            print_above_bars(*args, **kwargs)

    def _bar(self, trainer: Trainer, description: str, total: float, initial: int = 0, minor: bool = False) -> Bar:
        def metrics() -> dict[str, float]:
            return {} if minor else {**_step_loss(trainer), **internals.shown_metrics(trainer)}

        steps = None if math.isinf(total) else int(total)
        return Bar(description, steps, initial, metrics=metrics, interval=self._interval, minor=minor)

    def _advance(self, bar: Bar | None, trainer: Trainer, batch_idx: int, dataloader_idx: int = 0) -> None:
        if bar is not None:
            origins = batch_origins(trainer, dataloader_idx)
            for loader, _ in origins:
                bar.tally.unit = self._unit or loader.source.unit
            bar.update(
                steps=batch_idx + 1 - bar.tally.count,
                real=sum(step.real_length for _, step in origins),
                padded=sum(step.padded_length for _, step in origins),
            )

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        # Opened here, as a resumed epoch has no start hook.
        if self._training is None and self.is_enabled:
            total = _train_total(trainer, batch_idx)
            self._training = self._bar(trainer, f"Epoch {trainer.current_epoch}", total, batch_idx)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._advance(self._training, trainer, batch_idx)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._training is not None:
            self._training.close()
            self._training = None

    def _begin_evaluation_batch(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if not self.is_enabled or trainer.sanity_checking or (self._evaluation is not None and batch_idx):
            return
        self._end_evaluation()
        name, totals = _evaluation_stage(trainer)
        totals = totals if isinstance(totals, list) else [totals]
        name = f"{name} {dataloader_idx}" if len(totals) > 1 else name
        self._evaluation = self._bar(trainer, name, totals[dataloader_idx], minor=trainer.state.fn == "fit")

    def _end_evaluation_batch(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._advance(self._evaluation, trainer, batch_idx, dataloader_idx)

    def _end_evaluation(self, *_: Any, **__: Any) -> None:
        if self._evaluation is not None:
            self._evaluation.close()
            self._evaluation = None

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _begin_evaluation_batch
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_evaluation_batch
    on_validation_end = on_test_end = on_predict_end = _end_evaluation

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._end_evaluation()
        self.on_train_epoch_end(trainer, pl_module)


def _evaluation_stage(trainer: Trainer) -> tuple[str, Any]:
    """The running stage's title, and its number of batches for each loader."""
    if trainer.testing:
        return "Testing", trainer.num_test_batches
    if trainer.predicting:
        return "Predicting", trainer.num_predict_batches
    return "Validation", trainer.num_val_batches


def _step_loss(trainer: Trainer) -> dict[str, float]:
    for callback in trainer.callbacks if trainer.state.fn == "fit" else ():  # type: ignore[attr-defined]
        if isinstance(callback, TokenMeanLoss):
            return callback.weights.step_loss.shown()
    return {}


def _train_total(trainer: Trainer, batch_idx: int) -> float:
    total = trainer.num_training_batches
    if isinstance(trainer.limit_train_batches, int):
        total = min(total, trainer.limit_train_batches)
    if trainer.max_steps >= 0:
        window = trainer.accumulate_grad_batches
        total = min(total, batch_idx - batch_idx % window + (trainer.max_steps - trainer.global_step) * window)
    return total
