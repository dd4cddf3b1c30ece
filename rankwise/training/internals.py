"""Every use of torch's private names in this folder."""

from collections.abc import Callable

from torch.autograd import Variable


def call_when_backward_ends(callback: Callable[[], None]) -> None:
    """Call from a gradient hook. Callbacks run in turn, so this one runs before DDP's wait for the other ranks."""
    Variable._execution_engine.queue_callback(callback)
