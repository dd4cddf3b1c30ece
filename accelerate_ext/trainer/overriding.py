"""Changes to one trainer's objects that last for one call of `train` or `evaluate`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from accelerate.utils import gather, pad_across_processes, recursively_apply

from rankwise.state.position import StepInfo

_MISSING = object()


@contextmanager
def overridden(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute on one object, where it comes before any subclass's method, and then puts it back."""
    before = vars(owner).get(name, _MISSING)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _MISSING:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


@contextmanager
def uneven_batches(
    trainer: Any, in_hand: Callable[[], StepInfo | None], before_gathering: Callable[[], None] | None = None
) -> Iterator[None]:
    """Fits a trainer to batches that differ in size between ranks, and whose losses are each their own mean."""
    accelerator = trainer.accelerator

    def gather_uneven(tensor: Any) -> Any:
        step = in_hand()
        if step is None or accelerator.num_processes == 1:
            return gather(tensor)
        if before_gathering is not None:
            before_gathering()
        return recursively_apply(partial(_gather_rows, step=step), tensor, error_on_other_type=True)

    with (
        # Under this setting a trainer multiplies the loss by the number of ranks.
        overridden(trainer.args, "average_tokens_across_devices", False),
        # TRL gathers a value for each example to log, which would hang or abort on uneven batches.
        overridden(accelerator, "gather", gather_uneven),
    ):
        yield


def _gather_rows(tensor: torch.Tensor, *, step: StepInfo) -> torch.Tensor:
    """All ranks' rows, however many each has, but for those of fillers."""
    if tensor.ndim == 0 and not step.fillers:
        return gather(tensor)
    tensor = torch.atleast_1d(tensor)
    sizes = gather(torch.tensor([0 if step.filler else len(tensor)], device=tensor.device)).tolist()
    parts = gather(pad_across_processes(tensor)).unflatten(0, (len(sizes), -1))
    if not any(sizes):
        return parts.flatten(0, 1)  # a mean of nothing would put NaN in the logs
    return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])
