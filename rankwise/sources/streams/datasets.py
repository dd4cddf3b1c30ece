"""The kinds of dataset that can be read as a stream. Shards are opened in the worker, where there is one."""

import copy
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from rankwise.planning.arrays import Ints
from rankwise.planning.seeds import shared_stream
from rankwise.sources import libraries
from rankwise.sources.contents import describe
from rankwise.sources.shards import Shards
from rankwise.sources.streams.checkpoint import Cursor
from rankwise.sources.workers import set_dataset_epoch

# A key holds the rank and the worker above the example's position.
_RANK_BITS, _WORKER_BITS = 48, 40


@dataclass(frozen=True)
class Shard:
    """What a worker needs to read one shard."""

    stream: int  # which of the source's datasets it is in
    cursor: Cursor
    seed: int  # the ranks' shared one
    seed_rank: int  # stands for the rank in seeds: 0 where all ranks must draw alike
    block: int  # examples that are read at once, after seeding the random streams
    chunk_examples: int  # blocks of small examples are handed over together, up to so many examples
    chunk_bytes: int  # a block is handed over in several chunks where it is larger than this
    rank: int
    replicas: int  # the ranks that read a part of their own
    workers: int  # that each of them splits the dataset among
    evaluation: bool
    skips_bad: bool
    is_version_1: bool

    @property
    def epoch(self) -> int:
        """As it goes into seeds."""
        return self.cursor.epoch or 0

    @property
    def dataset_epoch(self) -> int | None:
        """For the dataset's `set_epoch`. None leaves the dataset's epoch alone."""
        return None if self.evaluation else self.epoch % (1 << 32)

    def seed_key(self, position: int) -> tuple[int, ...]:
        """Seeds the block that begins at `position`."""
        key = self.seed, self.seed_rank, self.epoch, self.cursor.shard, position
        return (*key, self.stream) if self.stream else key


class Opened:
    """A shard's iterator, which stands before the example at `position`."""

    def __init__(self, examples: Iterator[Any], position: int = 0, opening: Any = None) -> None:
        self.iterator: Any = examples
        self.position = position
        self.opening = opening

    def read(self) -> Any:
        """The next example. It raises StopIteration at the shard's end."""
        return next(self.iterator)

    def state(self) -> Any:
        """What `open` needs to go on from here without reading up to here, or None."""
        return None


class Stream:
    """An iterable dataset. With `sharded` it gives each rank and worker its own part, which is that worker's shard."""

    label = ""  # in a mix, the words that name its source
    shards: Shards[Any, Any] | None = None  # if the loader deals a list of them to the ranks
    has_ready_batches = False  # whether each item is a list of examples

    def __init__(self, dataset: Any, *, sharded: bool) -> None:
        self.dataset = dataset
        self.sharded = sharded

    def open(self, shard: Shard) -> Opened:
        """An iterator at the shard's cursor, or before it."""
        return _OpenedDataset(self.dataset, shard)

    def surroundings(self) -> AbstractContextManager[Any]:
        """What the dataset's code runs inside of."""
        return nullcontext()

    def keys(self, shard: Shard, positions: range) -> Ints:
        """What `StepInfo.indices` calls these examples. Those of `Shards` are called by the key and their position."""
        return self._owner(shard) + (shard.cursor.shard << _WORKER_BITS) + np.arange(positions.start, positions.stop)

    def name(self, shard: Shard, position: int) -> str:
        """The example as an error names it."""
        what = "batch" if self.has_ready_batches else "example"
        where = f"worker {shard.cursor.shard}" if shard.workers > 1 else "the stream"
        return f"the {what} at position {position} of {where}{self.label}"

    def _owner(self, shard: Shard) -> int:
        return shard.rank << _RANK_BITS if self.sharded else 0


class IndexedStream(Stream):
    """A dataset that is read by index. A random stride visits each index once, with no table of them."""

    def __init__(self, dataset: Any, *, sharded: bool, shuffle: bool) -> None:
        super().__init__(dataset, sharded=sharded)
        self._shuffle = shuffle
        self._walk: tuple[Shard, range, int] | None = None

    def open(self, shard: Shard) -> Opened:
        _tell_epoch(self.dataset, shard)
        first = shard.cursor.read - shard.cursor.read % shard.block
        steps, count = self._steps(shard)
        return Opened(map(partial(_example_at, self.dataset), (step % count for step in steps[first:])), first)

    def keys(self, shard: Shard, positions: range) -> Ints:
        steps, count = self._steps(shard)
        return self._owner(shard) + np.array([step % count for step in steps[positions.start : positions.stop]])

    def name(self, shard: Shard, position: int) -> str:
        steps, count = self._steps(shard)
        return f"the example at index {steps[position] % count}{self.label}" if position < len(steps) else "the dataset"

    def _steps(self, shard: Shard) -> tuple[range, int]:
        """The shard's indices before they wrap around, and the number at which they do."""
        if self._walk is None or self._walk[0] is not shard:
            count, start, stride = len(self.dataset), 0, 1
            if self._shuffle and count > 1:
                stride, start = shared_stream(shard.seed, shard.epoch).integers(1, count, size=2).tolist()
                while math.gcd(stride, count) != 1:
                    stride += 1
            replicas, rank = (1, 0) if self.sharded else (shard.replicas, shard.rank)
            steps = range(start, start + stride * count, stride)
            self._walk = shard, steps[rank + replicas * shard.cursor.shard :: replicas * shard.workers], count
        return self._walk[1:]


class ShardStream(Stream):
    """A list of shards. A shard's examples and seeds do not depend on who reads it."""

    shards: Shards[Any, Any]

    def __init__(self, shards: Shards[Any, Any]) -> None:
        super().__init__(shards, sharded=False)
        self.shards = shards

    def open(self, shard: Shard) -> Opened:
        examples = self.shards.read(self.shards.shards[shard.cursor.shard])
        _tell_epoch(examples, shard)
        return Opened(_iterate(examples))

    def surroundings(self) -> AbstractContextManager[Any]:
        return libraries.as_only_worker()

    def keys(self, shard: Shard, positions: range) -> Ints:
        return np.full(len(positions), shard.cursor.shard)

    def name(self, shard: Shard, position: int) -> str:
        number = shard.cursor.shard
        return f"the example at position {position} of shard {number} ({self.shards.shards[number]!r:.200}){self.label}"


class OneShardStream(ShardStream):
    """A dataset that is mixed with `Shards`, and that one rank reads for all as if it were a shard."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(Shards([None], iter))
        self.dataset = dataset
        self._opening: Any = None

    def open(self, shard: Shard) -> Opened:
        # Any worker may get it, so it has no state of its own to save, and begins each pass as it began the first.
        cursor = Cursor(shard.cursor.shard, shard.cursor.epoch, opening=self._opening)
        opened = _OpenedDataset(self.dataset, replace(shard, cursor=cursor))
        self._opening = opened.opening
        return Opened(opened.iterator)

    def name(self, shard: Shard, position: int) -> str:
        return f"the example at position {position} of the stream{self.label}"


class _OpenedDataset(Opened):
    """Restores states in torchdata's order: the dataset's, then `iter`, then the iterator's."""

    def __init__(self, dataset: Any, shard: Shard) -> None:
        self._dataset = dataset
        cursor = shard.cursor
        opening, was_rewound = cursor.opening, False
        if libraries.is_stateful(dataset) and not libraries.forget_loaded_state(dataset):
            present = None
            with suppress(Exception):  # torchdata asks only after `iter`, so a state may need what that makes
                present = copy.deepcopy(dataset.state_dict())
            if opening is None:
                opening = present
            elif cursor.state is None and describe(present) != describe(opening):
                dataset.load_state_dict(copy.deepcopy(opening))
                was_rewound = True
        _tell_epoch(dataset, shard)
        saved = copy.deepcopy(cursor.state) or {}
        if saved.get("dataset") is not None and libraries.is_stateful(dataset):
            dataset.load_state_dict(saved["dataset"])
        super().__init__(_iterate(dataset), cursor.state_read if saved else 0, opening)
        if saved.get("iterator") is not None and libraries.is_stateful(self.iterator):
            self.iterator.load_state_dict(saved["iterator"])
        self._may_be_at_end = was_rewound

    def read(self) -> Any:
        if self._may_be_at_end:
            # The state that a whole pass left may say "at the end" once it is loaded, and "start over" after that.
            self._may_be_at_end = False
            with suppress(StopIteration):
                return next(self.iterator)
            self.iterator = iter(self._dataset)
        return next(self.iterator)

    def state(self) -> Any:
        holders = {"dataset": self._dataset, "iterator": self.iterator}
        if self.iterator is self._dataset:
            del holders["dataset" if self.opening is None else "iterator"]
        try:
            states = {name: holder.state_dict() for name, holder in holders.items() if libraries.is_stateful(holder)}
        except NotImplementedError:  # as from a Lhotse pipeline that cannot save its place
            return None
        return copy.deepcopy(states) or None


def _iterate(dataset: Any) -> Iterator[Any]:
    """Python would end a dataset with no `__iter__` at the first example that raises IndexError or StopIteration."""
    if hasattr(dataset, "__iter__") or not hasattr(dataset, "__len__"):
        return iter(dataset)
    return map(partial(_example_at, dataset), range(len(dataset)))


def _example_at(dataset: Any, index: int) -> Any:
    try:
        return dataset[index]
    except StopIteration as error:  # it would pass for the end of the data
        raise RuntimeError("__getitem__ raised StopIteration.") from error


def _tell_epoch(dataset: Any, shard: Shard) -> None:
    """Lets the dataset shuffle for the shard's epoch, or for the same one in every evaluation."""
    if shard.dataset_epoch is not None:
        set_dataset_epoch(dataset, shard.dataset_epoch)
    if not shard.is_version_1:
        libraries.set_pipeline_epoch(dataset, shard.dataset_epoch or 0)
