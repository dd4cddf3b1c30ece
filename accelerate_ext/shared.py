"""What the loaders and losses of one Accelerator need to know of each other."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from accelerate import Accelerator


@dataclass
class Shared:
    """It is kept on the Accelerator, as `accelerator.rankwise`."""

    users_accumulation: int  # the user's own setting, which a loader may have replaced
    plain_backward: Callable[..., None]  # `accelerator.backward` as it was before `prepare_loader` weighted it
    replaces_backward: bool = False
    our_accumulation: int | None = None  # what a loader set last
    latest_loop: Any = None  # the loop whose pass began last
    loaders: list[Any] = field(default_factory=list)  # prepared, and yet to learn what the loss is a mean over
    counter: Any = None  # of the latest TokenMeanLoss
    losses: int = 0  # how many TokenMeanLoss objects have been made
    has_weighted_loss: bool = False  # whether one of them has run a backward pass


def shared(accelerator: Accelerator) -> Shared:
    """This Accelerator's record."""
    if not hasattr(accelerator, "rankwise"):
        accelerator.rankwise = Shared(accelerator.gradient_accumulation_steps, partial(_backward, accelerator))
    return accelerator.rankwise


def _backward(accelerator: Accelerator, *args: Any, **kwargs: Any) -> None:
    accelerator.backward(*args, **kwargs)
