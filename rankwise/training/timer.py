"""Times a batch's forward and backward passes, without making the host wait for a device."""

import time
from typing import Any

import torch

from rankwise.training.internals import call_when_backward_ends


class Stopwatch:
    """It starts as it is made. On a GPU it queues two events, which are read only once the device has passed them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start = self._now()
        self._end: Any = None

    def stop(self) -> None:
        """Marks the end."""
        self._end = self._now()

    def seconds(self) -> float | None:
        """None until it is stopped, and while the device is still at work."""
        if self._end is None:
            return None
        if isinstance(self._end, float):
            return self._end - self._start
        return self._start.elapsed_time(self._end) / 1000 if self._end.query() else None

    def _now(self) -> Any:
        if self._device.type in ("cpu", "meta"):
            return time.perf_counter()
        event = torch.Event(self._device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self._device))
        return event


class BatchTimer:
    """Make it before the forward pass, and call `end_forward` before backward.

    It leaves out the wait for other ranks' gradients, which DDP puts after the backward pass's own work.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._forward = Stopwatch(device)
        self._backward: Stopwatch | None = None

    def end_forward(self, loss: torch.Tensor) -> None:
        """Ends the forward pass, and sees to the timing of the backward pass."""
        self._forward.stop()
        if loss.requires_grad:
            loss.register_hook(self._begin_backward)

    def seconds(self) -> float | None:
        """The time of both passes, or None while the device is still at work."""
        spans = [stopwatch.seconds() for stopwatch in (self._forward, self._backward) if stopwatch is not None]
        return None if None in spans else sum(spans)  # type: ignore[arg-type]

    def _begin_backward(self, _: torch.Tensor) -> None:
        if self._backward is None:
            self._backward = Stopwatch(self._device)
            call_when_backward_ends(self._backward.stop)
