"""Keeps what is known of each batch with that batch, between the loader and the loop that trains on it."""

import threading
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from rankwise.state.likeness import ARRAYS_COMPARED, Shapes, has_samples, has_shapes, samples_of, shapes_of
from rankwise.state.position import StepInfo

_MOST_WAITING = 1024
_FIRST_SAMPLED = 8

TensorRefs = list[weakref.ref[torch.Tensor]]


class _Waiting(NamedTuple):
    """A batch that is handed out, and what it can be recognized by."""

    step: StepInfo
    tensors: TensorRefs
    shapes: Shapes
    samples: list[torch.Tensor] | None


class Handover:
    """A queue of the batches that the loader has handed out and the loop has not yet taken up.

    A wrapper such as a CUDA prefetcher reads ahead, so the batch that was handed out last need not be the one in
    hand. A loop may also skip batches. It therefore says which batch it takes up. That batch is recognized by its
    tensors. A copy is recognized by its shapes, the first in a pass by its values too, and else by its turn.
    """

    def __init__(self) -> None:
        self.in_hand: StepInfo | None = None
        self.reads_ahead: bool | None = None  # None until the loop has taken up a batch
        self._waiting: deque[_Waiting] = deque(maxlen=_MOST_WAITING)
        self._taken: tuple[StepInfo, TensorRefs] | None = None
        self._latest: Any = None  # the batch that was handed out last, until the loop has taken up any
        self._copies_keep_shapes = True
        self._reading_thread = threading.get_ident()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    @property
    def next_up(self) -> StepInfo | None:
        """The batch that the loop will take up next, or the one in hand if none is waiting."""
        if self.reads_ahead is False or not self._waiting:
            return self.in_hand
        return self._waiting[0].step

    @property
    def waiting(self) -> int:
        """How many batches are handed out and not taken up."""
        return len(self._waiting)

    def hand_out(self, step: StepInfo, batch: Any) -> None:
        """Notes a batch that is leaving the loader."""
        self._reading_thread = threading.get_ident()
        is_undecided = self.reads_ahead is None
        shapes = [] if self.reads_ahead is False else shapes_of(batch)
        samples = samples_of(batch) if is_undecided and len(self._waiting) < _FIRST_SAMPLED else None
        self._latest = batch if is_undecided else None
        self._waiting.append(_Waiting(step, _references(batch), shapes, samples))
        if not self.reads_ahead:
            self.in_hand = step

    def has_seen(self, batch: Any) -> bool:
        """Whether the batch has tensors of one that is waiting, or of the one that was taken up last."""
        tensors = _references(batch)
        known = [waiting.tensors for waiting in self._waiting.copy()] + ([self._taken[1]] if self._taken else [])
        return any(_shared(tensors, theirs) for theirs in known)

    def take_up(self, batch: Any) -> StepInfo:
        """What is known of a batch that the loop now works on. The same batch may be taken up again."""
        waiting = list(self._waiting)  # a copy, as a prefetching thread may add to it
        tensors = _references(batch)
        place = self._place_of(batch, tensors, waiting)
        if place is None:
            assert self._taken is not None
            return self._taken[0]
        if not self.reads_ahead:
            self.reads_ahead = place < len(waiting) - 1 or self._reading_thread != threading.get_ident()
        for _ in range(place + 1):  # any before it were skipped by the loop
            self._waiting.popleft()
        self.in_hand = waiting[place].step
        self._latest = None
        self._taken = self.in_hand, tensors
        return self.in_hand

    def _place_of(self, batch: Any, tensors: TensorRefs, waiting: list[_Waiting]) -> int | None:
        """The batch's place in the queue, or None if it is the one that was taken up last."""
        if not waiting:
            return None
        if self.reads_ahead is False and len(waiting) == 1:
            return 0
        shared = [_shared(tensors, each.tensors) for each in waiting]
        shared_with_taken = 0 if self._taken is None else _shared(tensors, self._taken[1])
        if shared_with_taken > max(shared):
            return None
        if max(shared) > shared_with_taken:  # a tensor that every batch holds tells nothing
            return shared.index(max(shared))
        if self.reads_ahead is False:
            return len(waiting) - 1
        place = self._place_of_copy(batch, waiting)
        if len(waiting) == _MOST_WAITING and place < len(waiting) - 1:
            raise RuntimeError(
                f"{_MOST_WAITING} or more batches were read before this one was trained, so it cannot be told which "
                "one it is, and checkpoints would be wrong. Read fewer batches ahead."
            )
        return place

    def _place_of_copy(self, batch: Any, waiting: list[_Waiting]) -> int:
        """The first of the waiting batches that are most like this one."""
        if self.reads_ahead is None:
            return 0 if len(waiting) == 1 else self._place_of_first_copy(batch, waiting)
        if self._copies_keep_shapes:
            for place, each in enumerate(waiting):
                if has_shapes(batch, each.shapes) == len(each.shapes):
                    return place
        self._copies_keep_shapes = False  # so any later match would be chance
        return 0

    def _place_of_first_copy(self, batch: Any, waiting: list[_Waiting]) -> int:
        """Tells a loop that has skipped its first batches from a wrapper that has read them ahead."""
        latest = self._latest
        if batch is latest:
            return len(waiting) - 1
        scores = [has_shapes(batch, each.shapes) for each in waiting]
        self._copies_keep_shapes = any(score == len(each.shapes) for score, each in zip(scores, waiting, strict=True))
        if scores[0] == len(waiting[0].shapes) > max(scores[1:]):
            return 0  # with no need to wait for the device
        samples = [each.samples or [] for each in waiting]
        samples[-1] = samples[-1] or samples_of(latest)
        return int(np.argmax(np.add(scores, has_samples(batch, samples))))


def _references(batch: Any) -> TensorRefs:
    """Weak, so that a batch which nobody takes up is freed as usual."""
    return [weakref.ref(tensor) for tensor in islice(tensors_in(batch), ARRAYS_COMPARED)]


def _shared(ours: TensorRefs, theirs: TensorRefs) -> int:
    alive = {id(tensor) for reference in theirs if (tensor := reference()) is not None}
    return sum(id(reference()) in alive for reference in ours)


def tensors_in(batch: Any) -> Iterator[torch.Tensor]:
    """The tensors of a batch that is made of dicts, tuples and lists."""
    if isinstance(batch, torch.Tensor):
        yield batch
    elif isinstance(batch, (list, tuple)):
        for part in batch[:ARRAYS_COMPARED]:  # a list may hold an entry for each of thousands of examples
            yield from tensors_in(part)
    elif isinstance(batch, Mapping):
        for part in batch.values():
            yield from tensors_in(part)
