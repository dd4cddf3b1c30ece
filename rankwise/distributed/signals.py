"""A signal handler that shares its signal with the handlers of others, and the exit that a signal leads to."""

import os
import signal
import threading
import traceback
from collections.abc import Callable
from types import FrameType

from torch.utils.data import DataLoader


class Preempted(SystemExit):
    """All ranks have saved after a signal, and exit together. The job is unfinished, but no rank has failed."""


class SignalListener:
    """Calls `listen`, and then the Python handler that was there before, until it is removed.

    Python lets only the main thread handle signals. Built in another thread, a listener hears nothing.
    """

    def __init__(self, number: int, listen: Callable[[int], None]) -> None:
        self._number = number
        self._listen: Callable[[int], None] | None = listen
        self._pid = os.getpid()
        self._previous = signal.getsignal(number) or signal.SIG_DFL
        if _in_main_thread():
            signal.signal(number, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_forked_child = os.getpid() != self._pid  # which inherits the handlers
        if is_forked_child and _is_loader_worker(frame):
            return  # it has only just begun, and its death would make the rank raise before it could act
        is_listening = self._listen is not None and not is_forked_child
        if self._listen is not None and is_listening:
            self._listen(number)
        if callable(self._previous):
            self._previous(number, frame)
        elif not is_listening and self._previous == signal.SIG_DFL:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def remove(self) -> None:
        """If another handler has been put on top, this one stays under it and only passes signals on."""
        self._listen = None
        present: object = signal.getsignal(self._number)
        if present is self and _in_main_thread():
            signal.signal(self._number, self._previous)


def _is_loader_worker(frame: FrameType | None) -> bool:
    """A forked worker runs on top of the stack of the DataLoader that started it. Nothing else marks it so early."""
    modules = (caller.f_globals.get("__name__") for caller, _ in traceback.walk_stack(frame))
    return DataLoader.__module__ in modules


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
