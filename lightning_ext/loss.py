"""The callback that makes every example, or every label, weigh the same."""

from typing import Any, Literal

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_ext import deepspeed, internals
from lightning_ext.feed import Feed, batch_origins
from rankwise.training.counts import Count
from rankwise.training.loss_unit import tell_loss_unit
from rankwise.training.weights import LossWeights


class TokenMeanLoss(Callback):
    """Weights each batch's mean loss, so that every example or label weighs the same over an epoch.

    An optimizer step's gradient is then that of its summed loss, over all ranks and accumulated batches, divided by
    the count of a mean step. The loss's value is unchanged. It works with any loader. Under manual optimization it
    weights every loss that goes to `self.manual_backward`; do not divide those for accumulation.

    Args:
        count: What the loss is a mean of: "examples", "labels" (those of `batch["labels"]` that are not -100), or
            a function from a batch to the number of terms. None leaves a loss alone that is a sum or weighted already.
            For a loss made by `sum_of_parts`, give a dict with one count for each part.

    Example:
        >>> trainer = Trainer(callbacks=[Bucketing(), TokenMeanLoss(count="labels")])
    """

    def __init__(self, count: Literal["unset"] | Count = "unset") -> None:
        # LightningCLI takes `count: null` for a missing argument unless there is a default, which `Counter` refuses.
        self.weights = LossWeights(count)  # type: ignore[arg-type]

    def state_dict(self) -> dict[str, Any]:
        return self.weights.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.weights.load_state_dict(state_dict)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if "XLA" in type(trainer.strategy).__name__:
            raise RuntimeError(
                f"Under {type(trainer.strategy).__name__} the ranks cannot agree on the loss's divisor, so gradients "
                "would be wrong. Use a DDP, FSDP, DeepSpeed or model-parallel strategy."
            )
        if not trainer.global_step:  # a new run, perhaps on other data
            self.weights.load_state_dict({})

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.weights.counter.watch_models()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.weights.refuse_if_nothing_counted()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.weights.counter.stop_watching()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self.weights.begin_batch(
            batch,
            batch_origins(trainer),
            accumulation=trainer.accumulate_grad_batches,
            ends_step=internals.closes_window(trainer),
            divisor_in_loader=False,  # the Trainer may replace its loaders, and saves this callback's state
        )

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        engine = deepspeed.engine_of(trainer)
        # Lightning has divided the loss for accumulation, and a DeepSpeed engine is about to do so again.
        to_be_divided_by = 1 if engine is None else engine.gradient_accumulation_steps()
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self.weights.weigh(
            loss,
            divided_by=to_be_divided_by,
            was_divided_by=trainer.accumulate_grad_batches,
            # Unlike `get_scale`, this does not read the device.
            was_scaled_by=1 if scaler is None else scaler.scale(torch.ones((), device=loss.device)),
        )


def tell_loaders_loss_unit(trainer: Any, feeds: list[Feed]) -> None:
    """Tells the train loaders what the loss is a mean over, before the Trainer reads their length."""
    for callback in trainer.callbacks:
        if isinstance(callback, TokenMeanLoss):
            for feed in feeds:
                tell_loss_unit(feed.loader, callback.weights.counter)
