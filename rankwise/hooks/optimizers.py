"""Sees optimizers step, through torch's own global hooks. Neither a plain loop nor Accelerate records that."""

from functools import cache
from typing import Any, Protocol
from weakref import WeakSet

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook


class StepListener(Protocol):
    """Is told before any optimizer steps, and may raise to stop it."""

    def before_optimizer_step(self) -> None: ...


_listeners: WeakSet[StepListener] = WeakSet()
_steps = 0


def optimizer_steps() -> int:
    """How often any optimizer of this process has stepped since the first call."""
    _register_hooks()
    return _steps


def listen(listener: StepListener) -> None:
    """Tells the listener of every optimizer step, until `stop_listening` or the end of its life."""
    _register_hooks()
    _listeners.add(listener)


def stop_listening(listener: StepListener) -> None:
    """Undoes `listen`."""
    _listeners.discard(listener)


@cache
def _register_hooks() -> None:
    register_optimizer_step_pre_hook(_tell_listeners)
    register_optimizer_step_post_hook(_count_step)


def _tell_listeners(*_: Any) -> None:
    for listener in list(_listeners) if _listeners else ():
        listener.before_optimizer_step()


def _count_step(*_: Any) -> None:
    global _steps
    _steps += 1
