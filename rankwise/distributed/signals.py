"""A signal handler that shares its signal with the handlers of others."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType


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
        is_listening = self._listen is not None and os.getpid() == self._pid  # a forked child inherits handlers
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


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
