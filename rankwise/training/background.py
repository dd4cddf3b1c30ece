"""Sums a few numbers over all ranks while training goes on."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from rankwise.distributed.collectives import world_size
from rankwise.training.counts import Number


def on_device(number: Number, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """The number as a tensor. Unlike `torch.as_tensor`, this does not make the host wait for a GPU."""
    if not isinstance(number, torch.Tensor):
        return torch.full((), number, dtype=dtype, device=device)
    return number.to(device, dtype, non_blocking=device.type != "cpu")


class BackgroundSum:
    """One all-reduce, whose result is read some steps later. Every rank must make it, at the same point of a step."""

    def __init__(self, numbers: Sequence[Number], device: torch.device) -> None:
        self._sums: list[float] | None = None
        self._work: Any = None
        self._copied: Any = None  # the event at which a device's result has reached the host
        is_on_host = not any(isinstance(number, torch.Tensor) for number in numbers)
        if is_on_host and world_size() == 1:
            self._sums = [float(number) for number in numbers]
            return
        dtype = torch.float32 if device.type == "mps" else torch.float64
        if is_on_host:
            self._tensor = on_device(torch.tensor(numbers, dtype=dtype, device="cpu"), device, dtype)
        else:
            self._tensor = torch.stack([on_device(number, device, dtype) for number in numbers])
        if world_size() > 1:
            self._work = dist.all_reduce(self._tensor, async_op=True)

    def fetch(self) -> None:
        """Starts the copy to the host. Call it a step later, when the device need no longer wait for other ranks."""
        if self._sums is not None or self._tensor.device.type in ("cpu", "meta"):
            return
        device = self._tensor.device
        if self._work is not None:
            self._work.wait()  # orders the device's streams, and does not hold up the host
        self._tensor, self._work = self._tensor.to("cpu", non_blocking=True), None
        self._copied = torch.Event(device)
        self._copied.record(torch.accelerator.current_stream(device))

    def has_arrived(self) -> bool:
        """Whether `result` would return at once."""
        if self._sums is not None:
            return True
        if self._work is not None and not self._work.is_completed():
            return False
        self.fetch()
        return self._copied is None or self._copied.query()

    def result(self) -> list[float]:
        """The sums. This waits for a rank that has not yet sent its numbers."""
        if self._sums is None:
            self.fetch()
            if self._work is not None:
                self._work.wait()
            if self._copied is not None and not self._copied.query():
                self._copied.synchronize()
            self._sums = [0.0] * len(self._tensor) if self._tensor.is_meta else self._tensor.tolist()
        return self._sums
