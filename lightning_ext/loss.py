"""The callback that makes each optimizer step's gradient that of one mean over all ranks and batches."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import SingleDeviceXLAStrategy, XLAStrategy

from lightning_ext import internals
from lightning_ext.feed import batch_steps
from rankwise.loading.weights import LossWeights, check_count, is_filler


class TokenMeanLoss(Callback):
    """`count(batch)` is how many terms the mean loss from `training_step` averaged.

    Gradients then equal those of one process that took the mean over all ranks and the whole accumulation
    window. The loss's value is unchanged. It costs one small all-reduce an optimizer step, and works with any loader.
    """

    _weights: LossWeights

    def __init__(self, count: Callable[[Any], Any]) -> None:
        self._count = check_count(count)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        strategy = trainer.strategy
        if not pl_module.automatic_optimization:
            raise RuntimeError(
                "TokenMeanLoss cannot see which backward calls make one optimizer step under manual optimization, so "
                "gradients would be wrong. Use automatic optimization, or remove the callback and weight the loss."
            )
        if strategy.handles_gradient_accumulation or isinstance(strategy, (XLAStrategy, SingleDeviceXLAStrategy)):
            raise RuntimeError(
                f"{type(strategy).__name__} keeps or reduces gradients out of TokenMeanLoss's reach, so they would be "
                "wrong. Use a DDP, FSDP or model-parallel strategy, or remove the callback."
            )
        self._weights = LossWeights(strategy.root_device, float16=trainer.precision.startswith("16"))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if batch_idx % trainer.accumulate_grad_batches == 0:
            self._weights.reset()  # Lightning drops the gradients of a window that was cut short
        filler = is_filler([step for _, step in batch_steps(trainer, batch_idx)])
        self._weights.announce(self._count(batch), filler, internals.closes_window(trainer))

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        self._weights.weigh(loss, divided_by=trainer.accumulate_grad_batches)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._weights.finish(trainer.optimizers)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        self._weights.finish(trainer.optimizers)  # in case training_step skipped the window's last batch
