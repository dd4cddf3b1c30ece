"""Keeps what is known of each batch with that batch, between the loader and the loop that trains on it."""

import threading
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch

from rankwise.state.position import StepInfo

_MOST_WAITING = 1024
_TENSORS_COMPARED = 8

TensorRefs = list[weakref.ref[torch.Tensor]]


class Handover:
    """A queue of the batches that the loader has handed out and the loop has not yet taken up.

    A wrapper such as a CUDA prefetcher reads ahead, so the batch that was handed out last need not be the one in
    hand. The loop therefore says which batch it takes up. That batch is recognized by its tensors, and by its
    turn where the wrapper has copied them.
    """

    def __init__(self) -> None:
        self.in_hand: StepInfo | None = None
        self.reads_ahead: bool | None = None  # None until the loop has taken up a batch
        self._waiting: deque[tuple[StepInfo, TensorRefs]] = deque(maxlen=_MOST_WAITING)
        self._taken: tuple[StepInfo, TensorRefs] | None = None
        self._reading_thread = threading.get_ident()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    @property
    def next_up(self) -> StepInfo | None:
        """The batch that the loop will take up next, or the one in hand if none is waiting."""
        if self.reads_ahead is False or not self._waiting:
            return self.in_hand
        return self._waiting[0][0]

    @property
    def waiting(self) -> int:
        """How many batches are handed out and not taken up."""
        return len(self._waiting)

    def hand_out(self, step: StepInfo, batch: Any) -> None:
        """Notes a batch that is leaving the loader."""
        self._reading_thread = threading.get_ident()
        self._waiting.append((step, _references(batch)))
        if not self.reads_ahead:
            self.in_hand = step

    def has_seen(self, batch: Any) -> bool:
        """Whether the batch has tensors of one that is waiting, or of the one that was taken up last."""
        tensors = _references(batch)
        known = [*self._waiting.copy(), *filter(None, [self._taken])]
        return any(_shared(tensors, theirs) for _, theirs in known)

    def take_up(self, batch: Any) -> StepInfo:
        """What is known of a batch that the loop now works on. The same batch may be taken up again."""
        waiting = list(self._waiting)  # a copy, as a prefetching thread may add to it
        tensors = _references(batch)
        place = self._place_of(tensors, waiting)
        if place is None:
            assert self._taken is not None
            return self._taken[0]
        if not self.reads_ahead:
            self.reads_ahead = place < len(waiting) - 1 or self._reading_thread != threading.get_ident()
        for _ in range(place + 1):  # any before it were skipped by the loop
            self._waiting.popleft()
        self.in_hand = waiting[place][0]
        self._taken = self.in_hand, tensors
        return self.in_hand

    def _place_of(self, tensors: TensorRefs, waiting: list[tuple[StepInfo, TensorRefs]]) -> int | None:
        """The batch's place in the queue, or None if it is the one that was taken up last."""
        if not waiting:
            return None
        if self.reads_ahead is False and len(waiting) == 1:
            return 0
        shared = [_shared(tensors, theirs) for _, theirs in waiting]
        shared_with_taken = 0 if self._taken is None else _shared(tensors, self._taken[1])
        if shared_with_taken > max(shared):
            return None
        if max(shared) > shared_with_taken:  # a tensor that every batch holds tells nothing
            return shared.index(max(shared))
        if self.reads_ahead is False:
            return len(waiting) - 1
        if len(waiting) == _MOST_WAITING:
            raise RuntimeError(
                f"{_MOST_WAITING} or more batches were read before this one was trained, so it cannot be told which "
                "one it is, and checkpoints would be wrong. Read fewer batches ahead."
            )
        return 0


def _references(batch: Any) -> TensorRefs:
    """Weak, so that a batch which nobody takes up is freed as usual."""
    return [weakref.ref(tensor) for tensor in islice(tensors_in(batch), _TENSORS_COMPARED)]


def _shared(ours: TensorRefs, theirs: TensorRefs) -> int:
    alive = {id(tensor) for reference in theirs if (tensor := reference()) is not None}
    return sum(id(reference()) in alive for reference in ours)


def tensors_in(batch: Any) -> Iterator[torch.Tensor]:
    """The tensors of a batch that is made of dicts, tuples and lists."""
    if isinstance(batch, torch.Tensor):
        yield batch
    elif isinstance(batch, (list, tuple)):
        for part in batch[:_TENSORS_COMPARED]:  # a list may hold an entry for each of thousands of examples
            yield from tensors_in(part)
    elif isinstance(batch, Mapping):
        for part in batch.values():
            yield from tensors_in(part)
