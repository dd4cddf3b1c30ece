"""The mean loss of a whole optimizer step over all ranks, for the progress bar."""

from typing import Any

import torch
import torch.distributed as dist

from rankwise.distributed.collectives import world_size
from rankwise.training.counts import Number

_EVERY = 10  # optimizer steps; more often, the all-reduce would show in a short step's time


class StepLoss:
    """Sums every tenth step's loss over the ranks, in the background. No rank waits for it."""

    def __init__(self) -> None:
        self._steps = 0
        self._has_one_loss = True
        self._sums: torch.Tensor | None = None  # the summed loss and the count of the step in progress
        self._sent: tuple[torch.Tensor, Any] | None = None
        self._arrived: torch.Tensor | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def add(self, loss: torch.Tensor, terms: Number, *, scale: float, ends_step: bool, is_only_loss: bool) -> None:
        """Takes one batch's mean loss, `loss * scale`, and its count. Every rank must call."""
        self._has_one_loss &= is_only_loss  # the sum of a GAN's two losses would mean nothing
        if self._has_one_loss and self._steps % _EVERY == 0:
            count = torch.as_tensor(terms, dtype=torch.float32, device=loss.device)
            summed = torch.where(count > 0, loss.detach().float().reshape(()) * count * scale, 0)
            sums = torch.stack([summed, count])
            self._sums = sums if self._sums is None else self._sums + sums
            if ends_step:
                self._send(self._sums)
        self._steps += ends_step

    def shown(self) -> dict[str, float]:
        """The latest step's loss that is known, by name. It reads the device, so call it only to draw a bar."""
        if self._sent is not None and (self._sent[1] is None or self._sent[1].is_completed()):
            self._arrived, self._sent = self._sent[0], None
        if self._arrived is None or not self._has_one_loss:
            return {}
        summed, count = self._arrived.tolist()
        return {"step_loss": summed / count} if count else {}

    def _send(self, sums: torch.Tensor) -> None:
        work = dist.all_reduce(sums, async_op=True) if world_size() > 1 else None
        if work is not None and sums.device.type != "cpu":
            work.wait()  # orders the device's streams, and does not hold up the host
        self._sent, self._sums = (sums, work), None
