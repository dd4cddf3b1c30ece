"""Makes every example, or every label, weigh the same under Accelerate."""

import json
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedType

from accelerate_ext import internals
from accelerate_ext.loop import loops_in_training
from accelerate_ext.shared import shared
from rankwise.training.counts import Count
from rankwise.training.weights import LossWeights

_UNSUPPORTED = (DistributedType.MEGATRON_LM, DistributedType.XLA)


class TokenMeanLoss:
    """Weights each batch's mean loss, so that every example or label weighs the same over an epoch.

    Call `backward(loss, batch)` in place of `accelerator.backward(loss)`, on every rank. An optimizer step's gradient
    is then that of its summed loss, over all ranks and accumulated batches, divided by the count of a mean step. It
    works with any loader.

    Args:
        accelerator: The job's Accelerator.
        count: What the loss is a mean of: "examples", "labels" (those of `batch["labels"]` that are not -100), or
            a function from a batch to the number of terms. None leaves a loss alone that is a sum or weighted already.
            For a loss made by `sum_of_parts`, give a dict with one count for each part.

    Example:
        >>> token_mean = TokenMeanLoss(accelerator, count="labels")
        >>> for batch in loader:
        ...     with accelerator.accumulate(model):
        ...         token_mean.backward(model(**batch).loss, batch)
        ...         optimizer.step()
        ...         optimizer.zero_grad()
    """

    def __init__(self, accelerator: Accelerator, *, count: Count) -> None:
        if accelerator.distributed_type in _UNSUPPORTED:
            raise RuntimeError(
                f"Under {accelerator.distributed_type.value} the ranks cannot agree on the loss's divisor, so "
                "gradients would be wrong. Launch with DDP, FSDP or DeepSpeed."
            )
        internals.check_private_names(accelerator)
        self._accelerator = accelerator
        self._weights = LossWeights(count)
        self._weights.counter.watch_models()
        self._saves_divisor = False  # our loaders save it with their position, and others cannot
        self._number = shared(accelerator).losses
        shared(accelerator).losses += 1
        shared(accelerator).counter = self._weights.counter
        tell_loaders_loss_unit(accelerator)
        accelerator.register_save_state_pre_hook(self._save_divisor)
        accelerator.register_load_state_pre_hook(self._load_divisor)

    def backward(self, loss: torch.Tensor, batch: Any, **backward_options: Any) -> None:
        """Runs `accelerator.backward` on the weighted loss.

        Args:
            loss: The batch's mean loss. Its value is not changed.
            batch: The batch, which `count` is applied to.
            backward_options: Passed on to `accelerator.backward`, such as `retain_graph=True`.
        """
        accelerator = self._accelerator
        shared(accelerator).has_weighted_loss = True
        loops = loops_in_training(accelerator, batch)
        origins = [(loop.loader, loop.take_up(batch)) for loop in loops]
        self._saves_divisor = len(origins) != 1
        accumulation = accelerator.gradient_accumulation_steps
        self._weights.begin_batch(batch, origins, accumulation=accumulation, ends_step=accelerator.sync_gradients)
        weighted = loss.view_as(loss)  # a node of its own, so that other uses of `loss` keep their gradient
        self._weights.weigh(weighted, divided_by=backward_divides_by(accelerator))
        shared(accelerator).plain_backward(weighted, **backward_options)
        if not origins and accelerator.gradient_state.end_of_dataloader:
            self._weights.refuse_if_nothing_counted()
        for loop, (_, step) in zip(loops, origins, strict=True):
            self._weights.report_to(loop)
            loop.log_throughput(step)

    def _divisor_file(self, folder: str) -> Path:
        return Path(folder, f"rankwise_divisor_{self._number}.json")

    def _save_divisor(self, models: Any, weights: Any, folder: str) -> None:
        if self._saves_divisor and self._accelerator.is_local_main_process:
            self._divisor_file(folder).write_text(json.dumps(self._weights.state_dict()), encoding="utf-8")

    def _load_divisor(self, models: Any, folder: str) -> None:
        if self._divisor_file(folder).exists():
            self._weights.load_state_dict(json.loads(self._divisor_file(folder).read_text(encoding="utf-8")))


def tell_loaders_loss_unit(accelerator: Accelerator) -> None:
    """Tells the prepared loaders what the loss is a mean over. Either may be made first, so both call this."""
    record = shared(accelerator)
    while record.counter is not None and record.loaders:
        record.loaders.pop(0).learn_loss_unit(record.counter)


def backward_divides_by(accelerator: Accelerator) -> int:
    """What `accelerator.backward` divides a loss by. A DeepSpeed engine keeps its first accumulation."""
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        return accelerator.deepspeed_engine_wrapped.engine.gradient_accumulation_steps()
    return accelerator.gradient_accumulation_steps
