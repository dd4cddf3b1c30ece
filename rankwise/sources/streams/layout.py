"""Who reads what: turns the user's dataset into streams, and each stream into one rank's shards."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from rankwise.distributed.collectives import world_size
from rankwise.planning.arrays import divide_up
from rankwise.planning.options import whole_number
from rankwise.sources import libraries
from rankwise.sources.base import ReadContext
from rankwise.sources.mix import Mix
from rankwise.sources.shards import Shards
from rankwise.sources.streams.checkpoint import Cursor, Place
from rankwise.sources.streams.datasets import IndexedStream, OneShardStream, Shard, ShardStream, Stream
from rankwise.sources.streams.interleaving import Interleaver
from rankwise.sources.streams.reading import Readers

_TURNS = 64  # that the workers take to fill a buffer
_LARGEST_BLOCK = 256
_LARGEST_SHARD_BLOCK = 64
_OPEN_SHARDS = 4  # that a rank reads side by side, at least
_LONGEST_CHUNK = 1024
_CHUNKS_IN_BUFFER = 32  # for each shard, by bytes, so that what workers read ahead stays a small part of the limit
_LARGEST_GROWN_BUFFER = 100_000  # where a resume on fewer ranks keeps what all buffers hold together


@dataclass(frozen=True)
class Share:
    """What one rank reads in a pass."""

    interleavers: dict[str, Interleaver]  # by the name of the dataset, which is "" outside a mix
    count: int  # the most items in its buffer
    size: int  # and their most bytes
    is_common: bool  # every rank holds the same buffer
    groups_by_source: bool
    identities: Mapping[str, Any]  # for each dataset, what must be unchanged for its saved cursors to hold
    self_splitting: list[str]  # the datasets whose shards must not overlap
    remembered: dict[str, Any]  # what a resume needs to read as this pass does


class Layout:
    """The shards of one or more streams.

    Args:
        streams: By name. The only one outside a mix is named "".
        sharded: What the user said of them; None for `Shards`.
        buffer_size: The most items in a rank's buffer.
        buffer_bytes: Their most bytes.
        shuffle: Whether `Shards` are shuffled.
        groups_by_source: Whether each source of a mix is a group.
    """

    def __init__(
        self,
        streams: Mapping[str, Stream],
        *,
        sharded: bool | None,
        buffer_size: int,
        buffer_bytes: int,
        shuffle: bool,
        groups_by_source: bool = False,
    ) -> None:
        self.streams = dict(streams)
        self.sharded = sharded
        self.buffer_size = whole_number("buffer_size", buffer_size)
        self.buffer_bytes = whole_number("buffer_bytes", buffer_bytes)
        self.is_mix = "" not in streams
        self.has_shards = any(stream.shards is not None for stream in streams.values())
        self.has_ready_batches = any(stream.has_ready_batches for stream in streams.values())
        self.groups_by_source = groups_by_source
        self._has_only_shards = all(stream.shards is not None for stream in streams.values())
        self._shuffle = shuffle
        self._has_been_read = False
        # These can be both iterated and read by index, and earlier releases chose differently.
        self._either_way = [
            name
            for name, stream in streams.items()
            if stream.shards is None and libraries.is_sequence_like(stream.dataset)
        ]
        self._by_index = [name for name in self._either_way if isinstance(streams[name], IndexedStream)]

    @property
    def has_common_data(self) -> bool:
        """Whether the data cannot be split before it is read."""
        return not (self.sharded or self.has_shards or isinstance(self.streams.get(""), IndexedStream))

    def read_as_at(self, place: Place) -> bool:
        """Reads each dataset by index or not as when `place` was saved, and says whether that changes anything."""
        by_index = self._by_index
        if place.streams and (place.number is not None or self.is_mix):
            by_index = place.planning.get("by index", self._either_way if place.is_version_1 else [])
        changing = [
            name for name in self._either_way if isinstance(self.streams[name], IndexedStream) != (name in by_index)
        ]
        for name in changing:
            earlier, sharded = self.streams[name], bool(self.sharded)
            if name in by_index:
                self.streams[name] = IndexedStream(earlier.dataset, sharded=sharded, shuffle=self._shuffle)
            else:
                self.streams[name] = Stream(earlier.dataset, sharded=sharded)
            self.streams[name].label = earlier.label
        return bool(changing)

    def check_ranks(self, context: ReadContext) -> None:
        """Call as a pass begins."""
        if context.replicas > world_size() and not self.is_common(context):
            raise RuntimeError(
                f"num_replicas={context.replicas}, but this job has {world_size()} processes in its group, so the "
                "ranks cannot agree on their steps. Start the process group before iterating."
            )

    def is_common(self, context: ReadContext) -> bool:
        """Whether every rank reads everything. Ranks that cannot talk to each other must read shards so."""
        return self.has_common_data or (self._has_only_shards and context.replicas > world_size())

    def holders(self, context: ReadContext) -> int:
        """How many ranks read a part of their own."""
        return 1 if self.is_common(context) else context.replicas

    def data(self, context: ReadContext) -> dict[str, Any]:
        """What must not change within an epoch."""
        data: dict[str, Any] = {"sharded": self.sharded, "buffer_size": self.buffer_size}
        if not (self.has_common_data or self._has_only_shards):
            data.update(ranks=context.replicas, workers=self._workers(context))
        if self.is_mix:
            data["sources"] = list(self.streams)
        if self.has_shards:
            data["shards"] = [names[0] for names in self._shard_names.values()]
        return data

    def identities(self, context: ReadContext) -> dict[str, Any]:
        """For each stream, what must be unchanged for its saved cursors to hold."""
        readers = [[self.holders(context), self._workers(context)]]
        return {name: [self._shard_names.get(name, readers)[0], self._block(name, context)] for name in self.streams}

    def renamed(self, saved: Any) -> Any:
        """A saved name of a list of shards, in its present form. Format version 2 knew files by their base names."""
        return next((names[0] for names in self._shard_names.values() if saved in names), saved)

    def reading_workers(self, context: ReadContext) -> int:
        """A stream that does not split itself would be read whole by each worker, so one is enough for it."""
        workers = context.workers.num_workers
        return min(workers, 1) if self.has_common_data else workers

    def share(
        self, readers: Readers, context: ReadContext, place: Place, shares: Sequence[float], *, has_own_seed: bool
    ) -> Share:
        """What this rank reads. `has_own_seed` says that the user seeded the ranks differently."""
        is_common = self.is_common(context)
        widths = [self._width(stream, own, context) for stream, own in zip(self.streams.values(), shares, strict=True)]
        keeps_state = not readers.workers or context.workers.persistent_workers or self.is_mix
        # Ranks that read their own parts between steps would each hold up the others with a long chunk.
        has_long_chunks = readers.workers or self.holders(context) == 1
        chunk_examples = max(1, min(_LONGEST_CHUNK, self.buffer_size // (2 * sum(widths)))) if has_long_chunks else 1
        interleavers = {}
        for number, (name, stream) in enumerate(self.streams.items()):
            # A dataset may shuffle with the user's seed and then take this rank's part, so ranks that the user
            # seeded alike must draw alike.
            is_seeded_alike = stream.sharded and not readers.workers and not has_own_seed
            shard = Shard(
                stream=number,
                cursor=Cursor(0),
                seed=context.seed,
                seed_rank=0 if is_common or stream.shards is not None or is_seeded_alike else context.rank,
                block=self._block(name, context),
                chunk_examples=chunk_examples,
                chunk_bytes=max(1, self.buffer_bytes // (_CHUNKS_IN_BUFFER * sum(widths))),
                rank=0 if is_common else context.rank,
                replicas=self.holders(context),
                workers=self._workers(context) if stream.shards is None else 1,
                evaluation=context.evaluation,
                # Skipping a ready batch for one example would lose the others in it.
                skips_bad=context.skips_bad_examples and not stream.has_ready_batches,
                is_version_1=place.is_version_1,
            )
            interleavers[name] = Interleaver(
                stream, shard, readers, width=widths[number], shuffle=self._shuffle, keeps_state=keeps_state
            )
        by_index = [name for name in self._either_way if isinstance(self.streams[name], IndexedStream)]
        return Share(
            interleavers,
            count=self._capacity(context),
            size=self.buffer_bytes,
            is_common=is_common,
            groups_by_source=self.groups_by_source,
            identities=self.identities(context),
            self_splitting=self._self_splitting(context),
            remembered={"by index": by_index} if self._either_way else {},
        )

    def for_set_steps(self, share: Share, context: ReadContext, place: Place) -> Share:
        """On fewer ranks than a run began with, each holds more, so that steps are chosen from as many examples."""
        holders = self.holders(context)
        saved = [len(state.spans) for state in place.streams.values()]
        if context.kept is not None and not share.is_common:
            saved.append(context.kept.replicas)
        first = max(holders, place.planning.get("ranks", 1), *saved)
        count = min(share.count * first // holders, max(share.count, _LARGEST_GROWN_BUFFER))
        return replace(share, count=count, remembered=share.remembered | ({"ranks": first} if first > 1 else {}))

    def refuse_used_iterators(self) -> None:
        """Call before the streams are read from their start."""
        for stream in self.streams.values():
            if self._has_been_read and is_read_once(stream.dataset):
                raise RuntimeError(
                    f"The dataset{stream.label} is a {type(stream.dataset).__name__}, which can be read only once, so "
                    "this pass would lose examples. Give an object whose __iter__ starts afresh."
                )
        self._has_been_read = True

    def _self_splitting(self, context: ReadContext) -> list[str]:
        if not self.sharded or context.replicas * self._workers(context) == 1:
            return []
        return [
            name
            for name, stream in self.streams.items()
            if stream.shards is None and not libraries.draws_with_replacement(stream.dataset)
        ]

    def _workers(self, context: ReadContext) -> int:
        """A rank's shards in a dataset that is not `Shards`."""
        return max(1, self.reading_workers(context))

    def _capacity(self, context: ReadContext) -> int:
        if not (self.has_ready_batches and self.has_common_data):
            return self.buffer_size
        kept = context.kept
        return self.buffer_size * max(context.replicas, 1 if kept is None else kept.replicas * kept.accumulation)

    def _width(self, stream: Stream, share: float, context: ReadContext) -> int:
        """How many of a stream's shards a rank reads side by side."""
        if stream.shards is None:
            return self._workers(context)
        workers = max(1, context.workers.num_workers)
        return max(1, math.ceil(share * workers * divide_up(_OPEN_SHARDS, workers)))

    def _block(self, name: str, context: ReadContext) -> int:
        """The examples that a shard gives in one turn."""
        if self.streams[name].shards is not None:
            return max(1, min(_LARGEST_SHARD_BLOCK, self.buffer_size // (_OPEN_SHARDS * _OPEN_SHARDS)))
        return max(1, min(_LARGEST_BLOCK, self.buffer_size // (self._workers(context) * _TURNS)))

    @cached_property
    def _shard_names(self) -> dict[str, tuple[str, str]]:
        return {name: stream.shards.names() for name, stream in self.streams.items() if stream.shards is not None}


def is_read_once(dataset: Any) -> bool:
    """Whether a second pass over the dataset would find it used up."""
    return isinstance(dataset, Iterator) and not libraries.is_stateful(dataset)


def check_sharded(sharded: Any) -> bool:
    """The user's `sharded`, where it must be given."""
    if not isinstance(sharded, bool):
        raise TypeError(
            f"sharded={sharded!r} does not say who splits the data, and a guess would lose or repeat some. Pass "
            "True if the dataset gives each rank and worker its own part, else False."
        )
    return sharded


def streams_of(dataset: Any, sharded: bool | None, *, shuffle: bool) -> dict[str, Stream]:
    """The streams of a dataset, or of the sources of a mix, by name."""
    datasets = dataset.sources if isinstance(dataset, Mix) else {"": dataset}
    if isinstance(dataset, Mix):
        _check_mix(dataset)
    has_shards = [isinstance(each, Shards) for each in datasets.values()]
    if not all(has_shards):
        check_sharded(sharded)
    elif sharded is not None:
        raise TypeError(f"sharded={sharded!r} has no meaning for Shards, which the loader splits itself. Leave it out.")
    streams: dict[str, Stream] = {}
    for name, each in datasets.items():
        if isinstance(each, Shards):
            streams[name] = ShardStream(each)
        elif any(has_shards) and not sharded:
            streams[name] = OneShardStream(each)
        elif libraries.is_indexed(each) or (not sharded and libraries.iterates_by_index(each)):
            streams[name] = IndexedStream(each, sharded=bool(sharded), shuffle=shuffle)
        elif isinstance(each, Iterable) or hasattr(each, "__getitem__"):
            streams[name] = Stream(each, sharded=bool(sharded))
        else:
            raise TypeError(f"The dataset {each!r:.60} can be neither iterated nor read by index. Give one that can.")
        streams[name].label = f" in the source {name!r}" if name else ""
    return streams


def _check_mix(mix: Mix) -> None:
    if mix.lengths is not None:
        raise TypeError(
            "This Mix has lengths=, which StreamBucketLoader would ignore. Give it to BucketLoader, or leave them out."
        )
    if "" in mix.sources:
        raise TypeError("A source of the Mix has an empty name, so it cannot be told from the mix. Give it a name.")
    # This raises now for a stream whose size is needed and cannot be known.
    mix.shares({name: 1 for name, source in mix.sources.items() if isinstance(source, Shards)})
