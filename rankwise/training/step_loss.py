"""The mean loss of a whole optimizer step over all ranks, for the progress bar."""

from collections.abc import Sequence
from typing import Any

import torch

from rankwise.training.background import BackgroundSum, on_device
from rankwise.training.counts import Number

_EVERY = 10  # optimizer steps; more often, the tensor operations would show in a short step's time


class StepLoss:
    """Sums every tenth step's loss over the ranks, in the background. No rank waits for it."""

    def __init__(self) -> None:
        self._steps = 0
        self._has_one_loss = True
        self._sums: list[torch.Tensor] = []  # each part's summed loss and count, in the step in progress
        self._sent: BackgroundSum | None = None
        self._arrived: list[float] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def add(
        self,
        parts: Sequence[tuple[torch.Tensor, Number]],
        *,
        scale: float,
        scaled_by: Number,
        ends_step: bool,
        is_only_loss: bool,
    ) -> None:
        """Takes the mean and the count of each part of a batch's loss. Every rank must call.

        The means are multiplied by `scale` and divided by `scaled_by`, which undoes what a framework did to them.
        """
        self._has_one_loss &= is_only_loss  # the sum of a GAN's two losses would mean nothing
        if self._has_one_loss and self._steps % _EVERY == 0:
            sums = [number for mean, terms in parts for number in _sum_and_count(mean, terms, scale / scaled_by)]
            self._sums = [new + old for new, old in zip(sums, self._sums, strict=True)] if self._sums else sums
            if ends_step:
                self._sent, self._sums = BackgroundSum(self._sums, self._sums[0].device), []
        self._steps += ends_step

    def shown(self) -> dict[str, float]:
        """The latest step's loss that is known, by name. It waits for nothing."""
        sent = self._sent
        if sent is not None and sent.has_arrived():
            self._arrived = sent.result()
        sums, counts = self._arrived[::2], self._arrived[1::2]
        if not any(counts) or not self._has_one_loss:
            return {}
        return {"step_loss": sum(summed / count for summed, count in zip(sums, counts, strict=True) if count)}


def _sum_and_count(mean: Any, terms: Number, scale: Number) -> tuple[torch.Tensor, torch.Tensor]:
    mean = mean.detach()
    if hasattr(mean, "full_tensor"):  # a DTensor, as under `loss_parallel()`
        mean = mean.full_tensor()
    count = on_device(terms, mean.device, torch.float32)
    return torch.where(count > 0, mean.float().reshape(()) * count * scale, 0), count
