"""Changes to one trainer's objects that last for one batch, or for one call of `train` or `evaluate`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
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


class UnevenGather:
    """Takes the place of `accelerator.gather` for one batch, whose size differs between the ranks.

    TRL gathers a value for each example to log, which would hang or abort on uneven batches.
    """

    def __init__(self, step: StepInfo, before_gathering: Callable[[], None] | None) -> None:
        self._step = step
        self._before_gathering = before_gathering
        self._numbers: list[tuple[torch.Tensor, torch.Tensor]] = []  # this rank's, and all ranks'

    def __call__(self, tensor: Any) -> Any:
        if self._before_gathering is not None:
            self._before_gathering()
        return recursively_apply(self._gather, tensor, error_on_other_type=True)

    def own_share(self, figure: float) -> float:
        """If `figure` is the plain mean of a number that was gathered, this rank's number. Else `figure` itself."""
        return next((own.item() for own, of_all in self._numbers if of_all.mean().item() == figure), figure)

    def _gather(self, tensor: torch.Tensor) -> torch.Tensor:
        is_number = tensor.ndim == 0
        gathered = gather(tensor) if is_number and not self._step.fillers else self._rows(torch.atleast_1d(tensor))
        if is_number and tensor.is_floating_point():
            self._numbers.append((tensor.detach(), gathered.detach()))
        return gathered

    def _rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """All ranks' rows, however many each has, but for those of fillers."""
        own_size = torch.full((1,), 0 if self._step.filler else len(tensor), device=tensor.device)
        sizes = gather(own_size).tolist()
        parts = gather(pad_across_processes(tensor)).unflatten(0, (len(sizes), -1))
        if not any(sizes):
            return parts.flatten(0, 1)  # a mean of nothing would put NaN in the logs
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])


@contextmanager
def uneven_batch(
    trainer: Any, step: StepInfo, before_gathering: Callable[[], None] | None = None
) -> Iterator[UnevenGather]:
    """Fits a trainer to a batch whose size differs between the ranks, and whose loss is its own mean."""
    accelerator = trainer.accelerator
    uneven = UnevenGather(step, before_gathering)
    with (
        # Under this setting a trainer multiplies the loss by the number of ranks.
        overridden(trainer.args, "average_tokens_across_devices", False),
        overridden(accelerator, "gather", uneven if accelerator.num_processes > 1 else accelerator.gather),
    ):
        yield uneven
