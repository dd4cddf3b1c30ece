"""The Trainer's progress bar."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar

from lightning_ext import internals
from lightning_ext.feed import batch_origins
from lightning_ext.loss import TokenMeanLoss
from rankwise.progress import Bar, Limits, MakeWay, Tally
from rankwise.progress.rank_zero import print_above_bars


class GlobalProgressBar(ProgressBar):
    """One bar for the job, on global rank zero. It adds no collective.

    It shows the run in optimizer steps with its time left, the epoch beneath it, the job's throughput and padding, and
    every value that is logged with `prog_bar=True`. Off a terminal it prints plain lines.

    Args:
        per_node: Whether each node shows a bar.
        interval: Off a terminal, the most seconds between plain lines.
        unit: What to call the lengths, such as "frames". By default whole numbers are tokens, and others seconds.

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
        self._make_way: MakeWay | None = None
        self._batches = 0  # trained since the bar opened

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        enabled = self._enabled
        super().setup(trainer, pl_module, stage)
        self._enabled = enabled
        self._is_rank_zero = (trainer.local_rank if self._per_node else trainer.global_rank) == 0
        self._make_way = self._make_way or MakeWay()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._make_way is not None:
            self._make_way.close()
            self._make_way = None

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

    # Training

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Only now has Lightning worked out the values that were logged for the whole of the last epoch.
        if self._training is not None:
            self._training.end_epoch()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        # Here, as a resumed epoch has no start hook, and its length is known only once its first batch is read.
        if self._enabled and (self._training is None or self._training.is_between_epochs):
            self._begin_epoch(trainer, batch_idx)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._training is None:
            return
        self._batches += 1
        if not pl_module.automatic_optimization:
            self._count_run(self._training, trainer, batch_idx + 1)
        self._advance(self._training, trainer, batch_idx, steps=trainer.global_step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._training is not None:
            self._training.close()
            self._training = None

    def _begin_epoch(self, trainer: Trainer, batch_idx: int) -> None:
        total = _limits(trainer).epoch_total(
            steps=trainer.global_step,
            batches=batch_idx,
            epoch_batches=_epoch_batches(trainer),
            accumulation=trainer.accumulate_grad_batches,
        )
        epoch = Tally(f"Epoch {trainer.current_epoch}", total, batch_idx)
        if self._training is None:
            self._training = self._bar(epoch, Tally.of_run(trainer.global_step), partial(_training_values, trainer))
            self._batches = 0
        else:
            self._training.begin_epoch(epoch)
        self._count_run(self._training, trainer, batch_idx)

    def _count_run(self, bar: Bar, trainer: Trainer, batches: int) -> None:
        assert bar.run is not None
        steps_at_once = 1.0
        if not trainer.lightning_module.automatic_optimization:  # `global_step` counts each optimizer's steps
            taken = trainer.global_step - bar.run.count + bar.run.taken
            steps_at_once = taken / self._batches if taken else 1.0
        bar.run.total = _limits(trainer).run_total(
            steps=trainer.global_step,
            epoch=trainer.current_epoch,
            batches=batches,
            epoch_batches=_epoch_batches(trainer),
            accumulation=trainer.accumulate_grad_batches,
            steps_at_once=steps_at_once,
        )

    # Validation, testing and prediction

    def _begin_evaluation_batch(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if not self._enabled or trainer.sanity_checking or (self._evaluation is not None and batch_idx):
            return
        self._end_evaluation()
        title, totals = _evaluation_stage(trainer)
        totals = totals if isinstance(totals, list) else [totals]
        title = f"{title} {dataloader_idx}" if len(totals) > 1 else title
        values = dict if trainer.state.fn == "fit" else partial(internals.shown_metrics, trainer)
        self._evaluation = self._bar(Tally(title, _finite(totals[dataloader_idx])), None, values)

    def _end_evaluation_batch(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._evaluation is not None:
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
        self.on_train_end(trainer, pl_module)
        self.teardown(trainer, pl_module, "")

    def _bar(self, tally: Tally, run: Tally | None, values: Callable[[], Mapping[str, Any]]) -> Bar:
        return Bar(tally, run=run, values=values, interval=self._interval, shown=self._is_rank_zero)

    def _advance(
        self, bar: Bar, trainer: Trainer, batch_idx: int, dataloader_idx: int = 0, *, steps: int | None = None
    ) -> None:
        if not self.is_enabled:
            return
        origins = batch_origins(trainer, dataloader_idx)
        if origins and not bar.tally.taken:
            bar.unit = self._unit or origins[0][0].source.unit
        bar.advance(batch_idx + 1, steps=steps, batches=[step for _, step in origins])


def _evaluation_stage(trainer: Trainer) -> tuple[str, Any]:
    """The running stage's title, and its number of batches for each loader."""
    if trainer.testing:
        return "Testing", trainer.num_test_batches
    if trainer.predicting:
        return "Predicting", trainer.num_predict_batches
    return "Validation", trainer.num_val_batches


def _training_values(trainer: Trainer) -> dict[str, float]:
    return {**_step_loss(trainer), **internals.shown_metrics(trainer)}


def _step_loss(trainer: Trainer) -> dict[str, float]:
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, TokenMeanLoss):
            return callback.weights.step_loss.shown()
    return {}


def _limits(trainer: Trainer) -> Limits:
    max_steps, max_epochs = (
        None if limit in (None, -1) else limit for limit in (trainer.max_steps, trainer.max_epochs)
    )
    return Limits(max_steps, max_epochs)


def _epoch_batches(trainer: Trainer) -> int | None:
    batches = trainer.num_training_batches
    if isinstance(trainer.limit_train_batches, int):
        batches = min(batches, trainer.limit_train_batches)
    return _finite(batches)


def _finite(batches: float) -> int | None:
    return None if math.isinf(batches) else int(batches)
