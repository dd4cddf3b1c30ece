"""Who reads what: turns the user's dataset into streams, and each stream into one rank's lanes."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from rankwise.planning.arrays import divide_up
from rankwise.planning.options import whole_number
from rankwise.sources.base import ReadContext
from rankwise.sources.contents import describe
from rankwise.sources.streams import libraries
from rankwise.sources.streams.cursors import Cursor, LaneSpec
from rankwise.sources.streams.datasets import IndexedStream, ShardStream, Stream
from rankwise.sources.streams.reading_pool import Readers
from rankwise.sources.streams.shard_supply import ShardSupply
from rankwise.sources.streams.supply import Supply, WorkerSupply

_TURNS = 64  # that the workers take to fill a buffer
_LARGEST_BLOCK = 256
_LARGEST_SHARD_BLOCK = 64
_OPEN_SHARDS = 4  # that a rank reads side by side, at least
_CHUNKS_IN_BUFFER = 32  # for each lane, by bytes, so that what workers read ahead stays a small part of the limit


def check_sharded(sharded: Any) -> bool:
    if not isinstance(sharded, bool):
        raise TypeError(
            f"sharded={sharded!r} does not say who splits the data, and a guess would lose or repeat some. Pass "
            "True if the dataset gives each rank and worker its own part, else False."
        )
    return sharded


class Layout:
    """The lanes of one or more streams.

    Args:
        streams: By name. The only one outside a mix is named "".
        sharded: What the user said of them; None for shards.
        buffer_size: The most items in a rank's buffer.
        buffer_bytes: Their most bytes.
        shuffle: Whether shards are shuffled.
        grows_with_ranks: Whether a common buffer holds `buffer_size` items for each rank.
    """

    def __init__(
        self,
        streams: Mapping[str, Stream],
        *,
        sharded: bool | None,
        buffer_size: int,
        buffer_bytes: int,
        shuffle: bool,
        grows_with_ranks: bool = False,
    ) -> None:
        self.streams = dict(streams)
        self.sharded = sharded
        self.buffer_size = whole_number("buffer_size", buffer_size)
        self.buffer_bytes = whole_number("buffer_bytes", buffer_bytes)
        self.is_mix = "" not in streams
        self.has_shards = any(isinstance(stream, ShardStream) for stream in streams.values())
        self.has_only_shards = all(isinstance(stream, ShardStream) for stream in streams.values())
        self.has_common_data = not (sharded or self.has_shards or isinstance(self.streams.get(""), IndexedStream))
        self.shares = dict.fromkeys(streams, 1 / len(streams))  # a mix sets its own
        self._shuffle = shuffle
        self._grows_with_ranks = grows_with_ranks
        self._processes = 1
        self._has_been_read = False

    def check_ranks(self, context: ReadContext, *, processes: int) -> None:
        """Call as a pass begins."""
        self._processes = processes
        if context.replicas > processes and not self.is_common(context):
            raise RuntimeError(
                f"num_replicas={context.replicas}, but this job has {processes} processes in its group, so the ranks "
                "cannot agree on their steps. Start the process group before iterating."
            )

    def is_common(self, context: ReadContext) -> bool:
        """Whether every rank reads everything. Ranks that cannot talk to each other must read shards so."""
        return self.has_common_data or (self.has_only_shards and context.replicas > self._processes)

    def holders(self, context: ReadContext) -> int:
        """How many ranks read a part of their own."""
        return 1 if self.is_common(context) else context.replicas

    def data(self, context: ReadContext) -> dict[str, Any]:
        data: dict[str, Any] = {"sharded": self.sharded, "buffer_size": self.buffer_size}
        if not (self.has_common_data or self.has_only_shards):
            data.update(ranks=context.replicas, workers=self._lanes(context))
        if self.is_mix:
            data["sources"] = list(self.streams)
        if self.has_shards:
            data["shards"] = list(self._shard_lists.values())
        return data

    def identities(self, context: ReadContext) -> dict[str, Any]:
        """For each stream, what must be unchanged for its saved cursors to hold."""
        lanes = [self.holders(context), self._lanes(context)]
        return {name: [self._shard_lists.get(name, lanes), self._block(name, context)] for name in self.streams}

    def self_splitting(self, context: ReadContext) -> dict[str, str]:
        """The streams whose lanes must not overlap, each with its label."""
        if not self.sharded or context.replicas * self._lanes(context) == 1:
            return {}
        return {
            name: stream.label
            for name, stream in self.streams.items()
            if not isinstance(stream, ShardStream) and not libraries.draws_with_replacement(stream.dataset)
        }

    def reading_workers(self, context: ReadContext) -> int:
        """A stream that does not split itself would be read whole by each worker, so one is enough for it."""
        workers = context.workers.num_workers
        return min(workers, 1) if self.has_common_data else workers

    def turns(self, context: ReadContext) -> tuple[int, int]:
        """The examples that a worker gives in one turn, and the turns that fill a buffer."""
        lanes = self._lanes(context)
        block = max(1, min(_LARGEST_BLOCK, self.buffer_size // (lanes * _TURNS)))
        return block, max(1, self.buffer_size // (lanes * block))

    def capacity(self, context: ReadContext) -> int:
        """The most items in a rank's buffer."""
        if self.is_mix or self.has_shards:
            return self.buffer_size
        block, turns = self.turns(context)
        ranks = context.replicas if self._grows_with_ranks and self.has_common_data else 1
        return block * turns * self._lanes(context) * ranks

    def supplies(
        self,
        readers: Readers,
        context: ReadContext,
        *,
        epochs: Mapping[str, int],
        has_own_seed: bool,
        is_released: bool,
    ) -> dict[str, Supply]:
        """This rank's supply of each stream. `has_own_seed` says that the user seeded the ranks differently."""
        self._refuse_used_iterators()
        is_common = self.is_common(context)
        supplies: dict[str, Supply] = {}
        widths = {name: self._width(name, context) for name in self.streams}
        for number, (name, stream) in enumerate(self.streams.items()):
            # A dataset may shuffle with the user's seed and then take this rank's part, so ranks that the user
            # seeded alike must draw alike.
            draws_alike = (
                is_common
                or isinstance(stream, ShardStream)
                or (stream.sharded and not readers.workers and not has_own_seed)
            )
            spec = LaneSpec(
                stream=number,
                cursor=Cursor(),
                seed=context.seed,
                seed_rank=0 if draws_alike else context.rank,
                epoch=epochs[name],
                dataset_epoch=None if context.evaluation else epochs[name] % (1 << 32),
                block=self._block(name, context),
                chunk_bytes=max(1, self.buffer_bytes // (_CHUNKS_IN_BUFFER * sum(widths.values()))),
                rank=0 if is_common else context.rank,
                replicas=self.holders(context),
                is_released=is_released,
            )
            if isinstance(stream, ShardStream):
                shards = len(stream.dataset)
                supplies[name] = ShardSupply(spec, readers, shards=shards, width=widths[name], shuffle=self._shuffle)
            else:
                keeps_state = not readers.workers or context.workers.persistent_workers or self.is_mix
                supplies[name] = WorkerSupply(replace(spec, workers=widths[name]), readers, keeps_state=keeps_state)
        return supplies

    def _lanes(self, context: ReadContext) -> int:
        """A rank's lanes in a dataset that is not a list of shards."""
        return max(1, self.reading_workers(context))

    def _width(self, name: str, context: ReadContext) -> int:
        """How many of a stream's lanes a rank reads side by side."""
        if not isinstance(self.streams[name], ShardStream):
            return self._lanes(context)
        workers = max(1, context.workers.num_workers)
        return max(1, math.ceil(self.shares[name] * workers * divide_up(_OPEN_SHARDS, workers)))

    def _block(self, name: str, context: ReadContext) -> int:
        if isinstance(self.streams[name], ShardStream):
            return max(1, min(_LARGEST_SHARD_BLOCK, self.buffer_size // (_OPEN_SHARDS * _OPEN_SHARDS)))
        return self.turns(context)[0]

    def _refuse_used_iterators(self) -> None:
        for stream in self.streams.values():
            dataset = stream.dataset
            if self._has_been_read and isinstance(dataset, Iterator) and not libraries.is_stateful(dataset):
                raise RuntimeError(
                    f"The dataset{stream.label} is a {type(dataset).__name__}, which can be read only once, so this "
                    "pass would lose examples. Give an object whose __iter__ starts afresh."
                )
        self._has_been_read = True

    @cached_property
    def _shard_lists(self) -> dict[str, str]:
        shard_streams = {name: stream for name, stream in self.streams.items() if isinstance(stream, ShardStream)}
        return {name: _name_list(stream.dataset) for name, stream in shard_streams.items()}


def _name_list(shards: Sequence[Any]) -> str:
    fingerprint, _ = describe([_name_shard(shard) for shard in shards])
    return f"{len(shards)} named {fingerprint:016x}"


def _name_shard(shard: Any) -> Any:
    """A file's name without its folder or a URL's query, which may differ between machines and runs."""
    if isinstance(shard, (str, os.PathLike)):
        return os.path.basename(str(shard).partition("?")[0])
    if isinstance(shard, Mapping):
        return [_name_shard(part) for part in shard.values()]
    if isinstance(shard, tuple):
        return [_name_shard(part) for part in shard]
    return shard if isinstance(shard, int) else None
