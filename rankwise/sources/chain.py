"""The source for data that is already sorted into buckets: a stream whose items are whole batches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Literal, get_args

import numpy as np

from rankwise.planning import as_lengths
from rankwise.planning.options import one_for_each_bucket, one_of, sizes_by_bucket
from rankwise.planning.seeds import rank_stream, shared_stream
from rankwise.sources.base import ReadContext
from rankwise.sources.streams.checkpoint import Cursor
from rankwise.sources.streams.datasets import Opened, Shard, Stream
from rankwise.sources.streams.layout import Layout, check_sharded
from rankwise.sources.streams.reading import Measures
from rankwise.sources.streams.source import StreamSource

BucketOrder = Literal["synced", "per_rank", "fixed"]


class ChainSource(StreamSource):
    """Reads a whole bucket at a time, and takes each batch as it comes. The arguments are `BucketChainLoader`'s."""

    def __init__(
        self,
        datasets: Sequence[Any],
        *,
        length: Callable[[Any], Any],
        identify: Callable[[Any], Any] | None,
        batch_size: int | Sequence[int],
        sharded: bool,
        repeats: Sequence[int] | None,
        order: BucketOrder,
        buffer_size: int,
        buffer_bytes: int,
    ) -> None:
        one_of("order", order, get_args(BucketOrder))
        if not check_sharded(sharded) and order == "per_rank":
            raise ValueError(
                "order='per_rank' puts ranks in different buckets, so they cannot split one common stream. "
                "Give each rank its own shards and pass sharded=True, or use order='synced'."
            )
        if not len(datasets) or any(isinstance(dataset, Iterator) for dataset in datasets):
            raise ValueError("datasets needs one dataset for each bucket, each of which can be read more than once.")
        times = one_for_each_bucket("repeats", [1] * len(datasets) if repeats is None else repeats, len(datasets))
        self._chain = _Chain(list(datasets), sizes_by_bucket(batch_size, len(datasets)), times, order, sharded=sharded)
        layout = Layout(
            {"": self._chain}, sharded=sharded, buffer_size=buffer_size, buffer_bytes=buffer_bytes, shuffle=False
        )
        of_example = Measures(length, identify)
        of_batch = Measures(
            partial(_total_length, of_example.length), None if identify is None else partial(_for_each, identify)
        )
        super().__init__(self._chain.dataset, layout, of_batch, options=None)

    def data(self, context: ReadContext) -> dict[str, Any]:
        chain = self._chain
        return {**super().data(context), "batch_size": list(chain.sizes), "visits": chain.visits, "order": chain.order}


class _Chain(Stream):
    has_ready_batches = True

    def __init__(
        self, datasets: list[Any], sizes: Sequence[int], times: Sequence[int], order: BucketOrder, *, sharded: bool
    ) -> None:
        super().__init__(datasets, sharded=sharded)
        self.sizes = sizes
        self.visits: list[int] = np.repeat(np.arange(len(datasets)), times).tolist()
        self.order = order
        self._openings: dict[int, Any] = {}

    def open(self, shard: Shard) -> Opened:
        return Opened(self._batches(shard))

    def _batches(self, shard: Shard) -> Iterator[list[Any]]:
        is_own = self.order == "per_rank"
        rng = rank_stream(shard.seed, shard.rank, shard.epoch) if is_own else shared_stream(shard.seed, shard.epoch)
        visits = self.visits if self.order == "fixed" else rng.permutation(self.visits).tolist()
        for visit, bucket in enumerate(visits):
            # Each visit to a bucket is an epoch of its own, so that a repeat has other batch-mates.
            epoch = shard.epoch * visits.count(bucket) + visits[:visit].count(bucket)
            examples = self._visit(bucket, shard, epoch)
            while batch := list(islice(examples, self.sizes[bucket])):
                yield batch

    def _visit(self, bucket: int, shard: Shard, epoch: int) -> Iterator[Any]:
        """The chain does not save its buckets' states, so each visit starts from the one that the first found."""
        cursor = Cursor(shard.cursor.shard, epoch, opening=self._openings.get(bucket))
        opened = Stream(self.dataset[bucket], sharded=self.sharded).open(replace(shard, cursor=cursor))
        self._openings[bucket] = opened.opening
        with suppress(StopIteration):
            while True:
                yield opened.read()


def _for_each(function: Callable[[Any], Any], batch: list[Any]) -> list[Any]:
    return [function(example) for example in batch]


def _total_length(length: Callable[[Any], Any], batch: list[Any]) -> float:
    return float(as_lengths(_for_each(length, batch)).sum())
