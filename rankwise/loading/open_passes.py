"""Ends the passes that a program leaves unfinished, while the modules that they need still exist."""

import atexit
import weakref
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Any

_OPEN: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()


def closed_at_exit(batches: Iterator[Any]) -> Iterator[Any]:
    """The same pass. Left to the interpreter's last collection, its clean-up would fail and print an error."""
    if isinstance(batches, Generator):
        _OPEN.add(batches)
    return batches


@atexit.register
def _close_all() -> None:
    for batches in list(_OPEN):
        with suppress(ValueError):  # another thread is reading from it
            batches.close()
