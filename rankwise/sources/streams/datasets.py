"""The kinds of dataset that a lane can be read from. All of this runs in the worker, where there is one."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from rankwise.planning.seeds import shared_stream
from rankwise.sources.contents import describe
from rankwise.sources.streams import libraries
from rankwise.sources.streams.cursors import LaneSpec
from rankwise.sources.workers import set_dataset_epoch

# A key holds the rank and the worker above the example's position.
_RANK_BITS, _WORKER_BITS = 48, 40


class Opened:
    """A lane's iterator, which stands before the example at `position`."""

    def __init__(self, examples: Iterator[Any], position: int = 0, opening: Any = None) -> None:
        self.iterator: Any = examples
        self.position = position
        self.opening = opening

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self.iterator)

    def state(self) -> Any:
        """What `open` needs to go on from here without reading up to here, or None."""
        return None


class Stream:
    """An iterable dataset. With `sharded` it gives each rank and worker its own part."""

    label = ""  # in a mix, the words that name its source

    def __init__(self, dataset: Any, *, sharded: bool) -> None:
        self.dataset = dataset
        self.sharded = sharded

    def open(self, lane: LaneSpec) -> Opened:
        """An iterator at the lane's cursor, or before it."""
        return _OpenedDataset(self.dataset, lane)

    def surroundings(self) -> AbstractContextManager[Any]:
        """What the dataset's code runs inside of."""
        return nullcontext()

    def key(self, lane: LaneSpec, position: int) -> Any:
        return self._owner(lane) + (lane.worker << _WORKER_BITS) + position

    def name(self, lane: LaneSpec, position: int) -> str:
        """The example as an error names it."""
        where = f"worker {lane.worker}" if lane.workers > 1 else "the stream"
        return f"the example at position {position} of {where}{self.label}"

    def unique_name(self, lane: LaneSpec, position: int) -> str:
        """A name that no other example of the job has."""
        rank = f" on rank {lane.rank}" if self.sharded and lane.replicas > 1 and lane.cursor.shard is None else ""
        return self.name(lane, position) + rank

    def examples_in(self, example: Any) -> int:
        return 1

    def _owner(self, lane: LaneSpec) -> int:
        return lane.rank << _RANK_BITS if self.sharded else 0


class _OpenedDataset(Opened):
    """Restores states in torchdata's order: the dataset's, then `iter`, then the iterator's."""

    def __init__(self, dataset: Any, lane: LaneSpec) -> None:
        self._dataset = dataset
        cursor = lane.cursor
        opening, was_rewound = cursor.opening, False
        if libraries.is_stateful(dataset) and not libraries.forget_loaded_state(dataset):
            present = dataset.state_dict()
            if opening is None:
                opening = copy.deepcopy(present)
            elif cursor.state is None and describe(present) != describe(opening):
                dataset.load_state_dict(copy.deepcopy(opening))
                was_rewound = True
        tell_epoch(dataset, lane)
        saved = copy.deepcopy(cursor.state) or {}
        if saved.get("dataset") is not None and libraries.is_stateful(dataset):
            dataset.load_state_dict(saved["dataset"])
        super().__init__(_iterate(dataset), cursor.state_read if saved else 0, opening)
        if saved.get("iterator") is not None and libraries.is_stateful(self.iterator):
            self.iterator.load_state_dict(saved["iterator"])
        self._may_be_at_end = was_rewound

    def __next__(self) -> Any:
        if self._may_be_at_end:
            # The state that a whole pass left may say "at the end" once it is loaded, and "start over" after that.
            self._may_be_at_end = False
            try:
                return next(self.iterator)
            except StopIteration:
                self.iterator = iter(self._dataset)
        return next(self.iterator)

    def state(self) -> Any:
        holders = {"dataset": self._dataset, "iterator": self.iterator}
        if self.iterator is self._dataset:
            del holders["dataset" if self.opening is None else "iterator"]
        states = {name: holder.state_dict() for name, holder in holders.items() if libraries.is_stateful(holder)}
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


def tell_epoch(dataset: Any, lane: LaneSpec) -> None:
    """Lets the dataset shuffle for the lane's epoch, or for the same one in every evaluation."""
    if lane.dataset_epoch is not None:
        set_dataset_epoch(dataset, lane.dataset_epoch)
    if not lane.is_released:
        libraries.set_pipeline_epoch(dataset, lane.dataset_epoch or 0)


class IndexedStream(Stream):
    """A dataset that is read by index. A random stride visits each index once, with no table of them."""

    def __init__(self, dataset: Any, *, sharded: bool, shuffle: bool) -> None:
        super().__init__(dataset, sharded=sharded)
        self._shuffle = shuffle
        self._walks: dict[tuple[int, int], tuple[int, int, int]] = {}

    def open(self, lane: LaneSpec) -> Opened:
        tell_epoch(self.dataset, lane)
        self._walks.clear()  # the dataset's size may have changed
        first = lane.cursor.read - lane.cursor.read % lane.block
        indices = (self._index(lane, place) for place in self._places(lane)[first:])
        return Opened(map(partial(_example_at, self.dataset), indices), first)

    def key(self, lane: LaneSpec, position: int) -> Any:
        return self._owner(lane) + self._index(lane, self._places(lane)[position])

    def name(self, lane: LaneSpec, position: int) -> str:
        places = self._places(lane)
        if position >= len(places):
            return "the dataset"
        return f"the example at index {self._index(lane, places[position])}{self.label}"

    def _places(self, lane: LaneSpec) -> range:
        replicas, rank = (1, 0) if self.sharded else (lane.replicas, lane.rank)
        count, _, _ = self._walk(lane)
        return range(rank + replicas * lane.worker, count, replicas * lane.workers)

    def _index(self, lane: LaneSpec, place: int) -> int:
        count, start, stride = self._walk(lane)
        return (start + stride * place) % count

    def _walk(self, lane: LaneSpec) -> tuple[int, int, int]:
        if (lane.seed, lane.epoch) not in self._walks:
            count, start, stride = len(self.dataset), 0, 1
            if self._shuffle and count > 1:
                stride, start = shared_stream(lane.seed, lane.epoch).integers(1, count, size=2).tolist()
                while math.gcd(stride, count) != 1:
                    stride += 1
            self._walks[lane.seed, lane.epoch] = count, start, stride
        return self._walks[lane.seed, lane.epoch]


class ShardStream(Stream):
    """A list of shards, each of which is a lane."""

    def __init__(self, shards: Sequence[Any], read: Callable[[Any], Any]) -> None:
        super().__init__(shards, sharded=True)
        self._read = read

    def open(self, lane: LaneSpec) -> Opened:
        examples = self._read(self.dataset[lane.cursor.shard])
        tell_epoch(examples, lane)
        return Opened(_iterate(examples))

    def surroundings(self) -> AbstractContextManager[Any]:
        return libraries.as_only_worker()

    def key(self, lane: LaneSpec, position: int) -> Any:
        return lane.cursor.shard, position

    def name(self, lane: LaneSpec, position: int) -> str:
        shard = lane.cursor.shard
        return f"the example at position {position} of shard {shard} ({self.dataset[shard]!r:.200}){self.label}"
