"""Tells whether the optimizers have stepped, which Accelerate does not record."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from accelerate import Accelerator, DistributedType

from accelerate_ext import internals

_steps: WeakKeyDictionary[torch.optim.Optimizer, int] = WeakKeyDictionary()


def _count(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    _steps[optimizer] += 1


def optimizer_steps(accelerator: Accelerator) -> int | None:
    """The steps taken since the first call, or None where no prepared optimizer can tell."""
    inner = [prepared.optimizer for prepared in internals.optimizers(accelerator)]
    if not inner or accelerator.distributed_type == DistributedType.DEEPSPEED:
        return None
    for optimizer in inner:
        if optimizer not in _steps:
            _steps[optimizer] = 0
            optimizer.register_step_post_hook(_count)
    return sum(_steps[optimizer] for optimizer in inner)


def stepped_since(accelerator: Accelerator, steps: int | None) -> bool:
    """A step that the loss scaler skipped counts: its batches are spent, as in an unbroken run."""
    if steps is None or optimizer_steps(accelerator) is None:
        return bool(accelerator.sync_gradients)
    return optimizer_steps(accelerator) != steps or (
        accelerator.sync_gradients and accelerator.optimizer_step_was_skipped
    )
