"""The source for data that is already sorted into buckets."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, Literal, get_args

import numpy as np

from rankwise.planning.arrays import Bools, Floats, divide_up
from rankwise.planning.options import one_for_each_bucket, one_of, sizes_by_bucket
from rankwise.planning.seeds import rank_stream, shared_stream
from rankwise.sources.base import ReadContext
from rankwise.sources.streams.assignment import Layout, check_sharded
from rankwise.sources.streams.base import BufferedSource
from rankwise.sources.streams.cursors import Cursor, LaneSpec
from rankwise.sources.streams.datasets import Opened, Stream
from rankwise.sources.streams.dealers import Dealer
from rankwise.sources.streams.exchange import Exchange
from rankwise.sources.streams.measuring import Measuring
from rankwise.sources.streams.rounds import UNPLANNED, Dealing, Round

BucketOrder = Literal["synced", "per_rank", "fixed"]


class ChainSource(BufferedSource):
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
            {"": self._chain},
            sharded=sharded,
            buffer_size=buffer_size,
            buffer_bytes=buffer_bytes,
            shuffle=False,
            grows_with_ranks=True,  # a common buffer that divides by the ranks needs no fillers
        )
        measuring = Measuring(length, identify, options=None).of_batches()
        super().__init__(self._chain.dataset, layout, measuring)

    def data(self, context: ReadContext) -> dict[str, Any]:
        chain = self._chain
        return {**super().data(context), "batch_size": list(chain.sizes), "visits": chain.visits, "order": chain.order}

    def dealer(self, context: ReadContext, *, is_released: bool = False) -> Dealer:
        return _InOrder(context)


class _Chain(Stream):
    """A stream whose items are whole batches."""

    def __init__(
        self, datasets: list[Any], sizes: Sequence[int], times: Sequence[int], order: BucketOrder, *, sharded: bool
    ) -> None:
        super().__init__(datasets, sharded=sharded)
        self.sizes = sizes
        self.visits: list[int] = np.repeat(np.arange(len(datasets)), times).tolist()
        self.order = order
        self._openings: dict[int, Any] = {}

    def open(self, lane: LaneSpec) -> Opened:
        return Opened(self._batches(lane))

    def name(self, lane: LaneSpec, position: int) -> str:
        return super().name(lane, position).replace("the example", "the batch")

    def examples_in(self, example: Any) -> int:
        return len(example)

    def _batches(self, lane: LaneSpec) -> Iterator[list[Any]]:
        is_own = self.order == "per_rank"
        rng = rank_stream(lane.seed, lane.rank, lane.epoch) if is_own else shared_stream(lane.seed, lane.epoch)
        visits = self.visits if self.order == "fixed" else rng.permutation(self.visits).tolist()
        for visit, bucket in enumerate(visits):
            # Each visit to a bucket is an epoch of its own, so that a repeat has other batch-mates.
            visits_before = lane.epoch * visits.count(bucket) + visits[:visit].count(bucket)
            own_epoch = None if lane.dataset_epoch is None else visits_before
            examples = self._open_bucket(bucket, replace(lane, dataset_epoch=own_epoch))
            while batch := list(islice(examples, self.sizes[bucket])):
                yield batch

    def _open_bucket(self, bucket: int, lane: LaneSpec) -> Iterator[Any]:
        """The chain does not save its buckets' states, so each visit starts from the one that the first found."""
        opened = Stream(self.dataset[bucket], sharded=self.sharded).open(
            replace(lane, cursor=Cursor(opening=self._openings.get(bucket)))
        )
        self._openings[bucket] = opened.opening
        return opened


class _InOrder(Dealer):
    """Deals ready batches in the order in which they were read. A resumed run keeps the batches of a saved step."""

    has_ready_batches = True

    def __init__(self, context: ReadContext) -> None:
        self._replicas, self._rank = context.replicas, context.rank
        kept = context.kept
        self.keeps_steps_whole = kept is not None
        # The batches that are dealt as one group, which fills whole rows.
        self._group = self._replicas if kept is None else kept.replicas * kept.accumulation
        self._rows_a_group = divide_up(self._group, self._replicas)
        self.accumulation = context.accumulation if kept is None else self._rows_a_group

    def whole_steps(self, lengths: list[Floats]) -> list[int]:
        # With a buffer for each rank, every rank gives one batch in `replicas` to a group.
        multiple = self._group if len(lengths) == 1 else self._group // math.gcd(self._group, self._replicas)
        return [len(own) - len(own) % multiple or len(own) for own in lengths]

    def deal(self, round: Round, left_out: Bools, exchange: Exchange) -> Dealing:
        replicas, holders = self._replicas, len(round.starts) - 1
        turn_of = np.full(len(left_out), UNPLANNED, dtype=np.int64)
        parts = [round.part_of(holder) for holder in range(holders)]
        due = [part.start + np.flatnonzero(~left_out[part]) for part in parts]
        most = max(map(len, due))
        for holder, items in enumerate(due):
            turn_of[items] = (most - len(items) + np.arange(len(items))) * holders + holder  # fillers come first
        group, place = np.divmod(turn_of, self._group)
        cells = (group * self._rows_a_group + place // replicas) * replicas + turn_of % replicas
        rows = divide_up(most * holders, self._group) * self._rows_a_group
        return Dealing.from_cells(np.where(left_out, UNPLANNED, cells), rows, replicas, self._rank)
