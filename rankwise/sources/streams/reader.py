"""Reads a stream in chunks, in a worker or in the main process, and can pick it up again."""

import copy
import io
import math
import pickle
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from rankwise.distributed.membership import Share
from rankwise.loading.workers import StandIn, seed_worker
from rankwise.planning import PlanOptions, as_lengths
from rankwise.planning.arrays import Floats, Ints
from rankwise.planning.planner import check_lengths
from rankwise.planning.seeds import shared_stream
from rankwise.progress import Bar, speaks

_NUMPY_TYPES = (
    torch.int64,
    torch.float32,
    torch.int32,
    torch.float16,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.bool,
)


class Cursor(NamedTuple):
    """How far one worker has read, and the dataset's own state there if it has one."""

    read: int = 0
    ended: bool = False
    state: Any = None


class Chunk(NamedTuple):
    worker: int
    examples: list[Any] | bytes
    lengths: Floats
    keys: Ints  # sort into dataset order
    cursor: Cursor
    error: str | None


@dataclass(frozen=True)
class Source:
    dataset: Any
    length: Callable[[Any], Any]
    options: PlanOptions
    sharded: bool
    chunk_size: int
    turns: int  # of the workers, to fill a buffer
    share: Share
    epoch: int

    def check(self, lengths: list[Any]) -> Floats:
        values, options = as_lengths(lengths), self.options
        check_lengths(values, replace(options, oversize="alone") if options.oversize == "drop" else options)
        return values

    @property
    def in_common(self) -> bool:
        """Whether every rank reads the same examples."""
        return not self.sharded and not is_indexed(self.dataset)


def is_indexed(dataset: Any) -> bool:
    return hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)


def is_stateful(dataset: Any) -> bool:
    return hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict") and not is_indexed(dataset)


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Sends a tensor's own elements, not all that it is a view of; through numpy is several times quicker."""
        if type(value) is not torch.Tensor or value.layout != torch.strided or not value.is_cpu:
            return NotImplemented
        if value.dtype in _NUMPY_TYPES and not value.requires_grad:
            return torch.from_numpy, (value.numpy(force=True),)
        return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def pack(value: Any) -> bytes:
    """Sent as they are, a buffer's tensors would each hold a file descriptor open."""
    with io.BytesIO() as file:
        _Packer(file, pickle.HIGHEST_PROTOCOL).dump(value)
        return file.getvalue()


class ChunkReader(StandIn, IterableDataset[Chunk]):
    """Each worker goes on from its cursor, and ends with a chunk that says so or holds an error."""

    def __init__(self, source: Source, cursors: list[Cursor]) -> None:
        super().__init__(source.dataset, _source=source, _cursors=cursors, _speaks=speaks())

    def __iter__(self) -> Iterator[Chunk]:
        source, info = self._source, get_worker_info()
        worker = info.id if info else 0
        read, ended, state = self._cursors[worker]
        stream: Iterator[Any] | None = None
        while not ended:
            examples, lengths, error = [], [], None
            try:
                stream = stream or self._open(worker, read, state)
                self._seed(worker, read)
                for example in islice(stream, source.chunk_size):
                    lengths.append(source.length(example))
                    examples.append(example)
                state = copy.deepcopy(self._dataset.state_dict()) if is_stateful(self._dataset) else None
            except Exception:
                error = f"Reading or measuring {self._name(worker, read + len(examples))} failed:\n"
                error += traceback.format_exc()
            checked, error = (np.zeros(0), error) if error else self._checked(lengths, worker, read)
            keys = self._keys(worker, read, len(checked))
            read, ended = read + len(examples), len(examples) < source.chunk_size or error is not None
            yield Chunk(worker, pack(examples) if info else examples, checked, keys, Cursor(read, ended, state), error)

    def _seed(self, worker: int, read: int) -> None:
        share = self._source.share
        seed_worker(share.seed, 0 if self._source.in_common else share.rank, self._source.epoch, worker, read)

    def _open(self, worker: int, read: int, state: Any) -> Iterator[Any]:
        if is_indexed(self._dataset):
            return (self._dataset[index] for index in self._indices(worker, read))
        self._seed(worker, 0)
        if state is not None:
            self._dataset.load_state_dict(copy.deepcopy(state))
            return iter(self._dataset)
        stream, size = iter(self._dataset), self._source.chunk_size
        if read:
            with Bar(
                "Skipping to the saved position",
                read,
                step_name="examples",
                shown=self._speaks and not worker,
            ) as bar:
                for first in range(0, read, size):
                    self._seed(worker, first)
                    bar.update(steps=sum(1 for _ in islice(stream, size)))
        return stream

    def _indices(self, worker: int, read: int) -> Iterator[int]:
        """A random stride through the dataset visits each index once, with no table of them."""
        source, count, workers = self._source, len(self._dataset), len(self._cursors)
        stride, start = 1, 0
        if source.options.shuffle and count > 1:
            rng = shared_stream(source.share.seed, source.epoch)
            stride, start = rng.integers(1, count, size=2).tolist()
            while math.gcd(stride, count) != 1:
                stride += 1
        replicas, rank = (1, 0) if source.sharded else source.share[:2]
        places = range(rank + replicas * (worker + workers * read), count, replicas * workers)
        return ((start + stride * place) % count for place in places)

    def _keys(self, worker: int, read: int, count: int) -> Ints:
        owner = self._source.share.rank << 48 if self._source.sharded else 0
        if is_indexed(self._dataset):
            return owner + np.fromiter(islice(self._indices(worker, read), count), dtype=np.int64)
        return owner + (worker << 40) + np.arange(read, read + count)

    def _name(self, worker: int, read: int) -> str:
        if is_indexed(self._dataset):
            return f"the example at index {next(self._indices(worker, read), None)}"
        return f"the example at position {read} of " + (f"worker {worker}" if len(self._cursors) > 1 else "the stream")

    def _checked(self, lengths: list[Any], worker: int, read: int) -> tuple[Floats, str | None]:
        try:
            return self._source.check(lengths) if lengths else np.zeros(0), None
        except ValueError as error:
            problem = f"The lengths from {self._name(worker, read)} on cannot be used. {error}"
        for place, length in enumerate(lengths):
            try:
                self._source.check([length])
            except ValueError as error:
                reason = str(error).replace("lengths[0]", "its length").replace("1 of 1 examples are", "It is")
                return np.zeros(0), f"{self._name(worker, read + place).capitalize()} cannot be batched: {reason}"
        return np.zeros(0), problem
