"""Lets a loss look at the first optimizer steps of a stream, which cannot be read out of turn."""

import math
import threading
from collections import deque
from typing import Any

from rankwise.sources.base import Batches
from rankwise.state.position import StepInfo

_EXAMPLES = 512  # over all ranks
_MOST_STEPS = 64
_WRAPPER_DEPTH = 32  # the batches that a prefetcher may have read before the first is trained


class Opening:
    """Passes a pass's batches on. It reads ahead only if `first_steps` is called, early in the pass."""

    def __init__(self, batches: Batches, *, accumulation: int) -> None:
        self._batches = batches
        self._patience = accumulation + _WRAPPER_DEPTH
        self._first: list[tuple[StepInfo, Any]] | None = []  # None once nobody will ask
        self._steps_left: int | None = None
        self._ahead: deque[tuple[StepInfo, Any]] = deque()
        self._lock = threading.Lock()  # a prefetcher may read in a thread of its own

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __iter__(self) -> "Opening":
        return self

    def __next__(self) -> tuple[StepInfo, Any]:
        with self._lock:
            self._patience -= 1
            if self._patience < 0:
                self._first = None
            return self._ahead.popleft() if self._ahead else self._read()

    def first_steps(self) -> list[tuple[StepInfo, Any]]:
        """This rank's batches in whole steps of some hundreds of examples, once. Every rank must call."""
        with self._lock:
            while self._first is not None and self._steps_left != 0:
                try:
                    self._ahead.append(self._read())
                except StopIteration:
                    break
            first, self._first = self._first, None
        return first or []

    def _read(self) -> tuple[StepInfo, Any]:
        step, batch = next(self._batches)
        if self._steps_left is None:
            self._steps_left = min(math.ceil(_EXAMPLES / max(step.step_examples, 1)), _MOST_STEPS)
        if self._first is not None and self._steps_left:
            self._first.append((step, batch))
            self._steps_left = 0 if step.last or _nears_end_of_buffer(step) else self._steps_left - step.ends_step
        return step, batch


def _nears_end_of_buffer(step: StepInfo) -> bool:
    """A pass that is left early goes on from its buffer. If the next had been begun, the stream would be read again."""
    progress: Any = step.progress
    return step.ends_step and len(progress.schedule) - progress.row <= (step.after.accumulation or 1)
