"""What the ranks tell and send each other while they read a stream."""

import hashlib
import pickle
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from rankwise.distributed import internals
from rankwise.distributed.collectives import gather_objects, world_size
from rankwise.distributed.rings import Ring, open_rings

Value = TypeVar("Value")


class StreamError(RuntimeError):
    """A stream could not be read, or was not split as the loader was told. It is raised on every rank."""


class NotRepeatedError(Exception):
    """A shard gave other examples than it had when the position was saved. Users get a `PositionError` for it."""

    def __init__(self, stream: int = 0, shard: int | None = None) -> None:
        super().__init__(stream, shard)
        self.stream = stream
        self.shard = shard


class Answer(NamedTuple):
    """One process's part of a gather."""

    rank: int  # its dataloader rank; the processes that hold parts of one model share it
    value: Any
    error: Exception | None


class Exchange:
    """Collectives among the processes that read one loader. With no group it serves one process."""

    def __init__(self, rank: int, group: dist.ProcessGroup | None) -> None:
        self._rank = rank
        self._group = group
        self._ranks = [rank]  # of each process
        self.is_first = group is None or dist.get_rank(group) == 0

    def gather_all(self, make: Callable[[], Value]) -> list[Answer]:
        """Every process's `make()`. If it raises on any, this raises on all."""
        try:
            own = Answer(self._rank, make(), None)
        except (StreamError, NotRepeatedError) as error:
            own = Answer(self._rank, None, error)
        except Exception:
            own = Answer(self._rank, None, StreamError(f"Reading the stream failed:\n{traceback.format_exc()}"))
        answers = [own] if self._group is None else gather_objects(own, self._group)
        for process, answer in enumerate(answers):
            if isinstance(answer.error, StreamError) and len(answers) > 1:
                raise StreamError(f"On rank {process}: {answer.error}")
            if answer.error is not None:
                raise answer.error
        self._ranks = [answer.rank for answer in answers]
        return answers

    def gather(self, make: Callable[[], Value]) -> list[Value]:
        """Like `gather_all`, with one value for each dataloader rank."""
        return one_for_each_rank(self.gather_all(make))

    def send(self, parcels: dict[int, Any]) -> list[Any]:
        """Sends each parcel to the dataloader rank under which it is filed, and gives those that came to this one."""
        assert self._group is not None
        # The n-th process of one dataloader rank deals with the n-th of each other.
        nth = self._ranks[: dist.get_rank(self._group)].count(self._rank)
        seen: dict[int, int] = {}
        outgoing = []
        for rank in self._ranks:
            seen[rank] = seen.get(rank, -1) + 1
            is_addressed = seen[rank] == nth and rank in parcels
            outgoing.append(pickle.dumps(parcels[rank], pickle.HIGHEST_PROTOCOL) if is_addressed else b"")
        with torch.inference_mode(False):  # gloo cannot write to inference tensors
            sizes = torch.tensor([len(data) for data in outgoing], device="cpu")
            incoming_sizes = torch.empty_like(sizes)
            dist.all_to_all_single(incoming_sizes, sizes, group=self._group)
            sent = torch.from_numpy(np.frombuffer(bytearray().join(outgoing), dtype=np.uint8))
            incoming = sent.new_empty(int(incoming_sizes.sum()))
            dist.all_to_all_single(incoming, sent, incoming_sizes.tolist(), sizes.tolist(), group=self._group)
        return [pickle.loads(data.numpy().data) for data in incoming.split(incoming_sizes.tolist()) if len(data)]


def one_for_each_rank(answers: list[Answer]) -> list[Any]:
    """The value of the first process of each dataloader rank."""
    by_rank = {answer.rank: answer.value for answer in reversed(answers)}
    return [by_rank[rank] for rank in sorted(by_rank)]


@contextmanager
def open_exchange(replicas: int, rank: int) -> Iterator[Exchange]:
    """The ring is the loader's own, so that it cannot cross the model's collectives or wait on a GPU."""
    if replicas == 1 or world_size() == 1:
        yield Exchange(rank, None)
        return
    with open_rings({1: Ring(backend="gloo")}) as rings:
        yield Exchange(rank, rings[1])


def as_on_first_process(make: Callable[[], Value], topic: str, *, replicas: int) -> Value:
    """The first process's `make()`, or its error. That process waits for no other, so it alone may ask early."""
    if replicas == 1 or world_size() == 1:
        return make()
    store = internals.default_store()
    topic = f"rankwise/first/{hashlib.sha256(topic.encode()).hexdigest()[:16]}"
    key = f"{topic}/{store.add(f'{topic}/asked by {dist.get_rank()}', 1)}"
    if dist.get_rank() == 0:
        try:
            store.set(key, pickle.dumps((make(), None)))
        except Exception as error:
            store.set(key, pickle.dumps((None, f"On rank 0: {error}")))
            raise
    value, problem = pickle.loads(store.get(key))
    if problem is not None:
        raise StreamError(problem)
    return value
