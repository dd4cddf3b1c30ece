"""Makes each optimizer step's gradient that of one mean over all ranks and batches."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator, DistributedType

from accelerate_ext import internals
from accelerate_ext.loader import PreparedLoader
from accelerate_ext.stepping import optimizer_steps, stepped_since
from rankwise.loading.weights import LossWeights, check_count, is_filler

_OUT_OF_REACH = (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM, DistributedType.XLA)


class TokenMeanLoss:
    """Call `backward(loss, batch)` in place of `accelerator.backward(loss)`, on every rank.

    `count(batch)` is how many terms the mean `loss` averaged. Gradients then equal those of one process that took
    the mean over all ranks and the whole window of `accelerator.accumulate`.
    """

    def __init__(self, accelerator: Accelerator, *, count: Callable[[Any], Any]) -> None:
        if accelerator.distributed_type in _OUT_OF_REACH:
            raise RuntimeError(
                f"{accelerator.distributed_type.value} keeps or reduces gradients out of TokenMeanLoss's reach, so "
                "they would be wrong. Launch with DDP or FSDP, or weight the loss yourself."
            )
        self._accelerator, self._count = accelerator, check_count(count)
        self._weights = LossWeights(accelerator.device, float16=accelerator.mixed_precision == "fp16")
        self._steps_at_close: int | None = None

    def backward(self, loss: torch.Tensor, batch: Any, **options: Any) -> None:
        accelerator, optimizers = self._accelerator, internals.optimizers(self._accelerator)
        self._check_windows(optimizers)
        loaders = accelerator.gradient_state.dataloader_references
        filler = is_filler([loader.step for loader in loaders if isinstance(loader, PreparedLoader)])
        self._weights.announce(self._count(batch), filler, accelerator.sync_gradients)
        self._weights.weigh(loss, divided_by=accelerator.gradient_accumulation_steps, just_announced=True)
        accelerator.backward(loss, **options)
        self._weights.finish(optimizers)
        self._steps_at_close = optimizer_steps(accelerator) if accelerator.sync_gradients else None

    def _check_windows(self, optimizers: list[Any]) -> None:
        accelerator = self._accelerator
        if not optimizers and not accelerator.sync_gradients:
            raise RuntimeError(
                "TokenMeanLoss rescales accumulated gradients through the optimizer, and none was prepared. Pass it to "
                "accelerator.prepare."
            )
        if self._steps_at_close is None or accelerator.optimizer_step_was_skipped:
            return
        if not stepped_since(accelerator, self._steps_at_close) and any(
            parameter.grad is not None for o in optimizers for group in o.param_groups for parameter in group["params"]
        ):
            raise RuntimeError(
                "backward was called again before the optimizer stepped, outside a window that Accelerate knows of, so "
                "the batches would be weighted wrongly. Accumulate with `with accelerator.accumulate(model):`."
            )
