"""The loader for shards that are already sorted into buckets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from rankwise.distributed.membership import Share
from rankwise.loading.position import Step
from rankwise.loading.streams.buffer import Report
from rankwise.loading.streams.loader import StreamBucketLoader
from rankwise.loading.streams.reader import Source
from rankwise.loading.streams.rounds import CommonRound, Round, SeparateRound
from rankwise.planning import EpochPlan
from rankwise.planning.arrays import Bools, Floats
from rankwise.planning.options import ORDERS, one_for_each_bucket, one_of, sizes_by_bucket
from rankwise.planning.seeds import rank_stream, shared_stream


@dataclass(frozen=True)
class _Chain:
    """A stream whose items are whole batches."""

    datasets: Sequence[Any]
    sizes: tuple[int, ...]
    visits: tuple[int, ...]
    epoch: int = 0

    def __iter__(self) -> Iterator[list[Any]]:
        for visit, bucket in enumerate(self.visits):
            dataset = self.datasets[bucket]
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(self.epoch * self.visits.count(bucket) + self.visits[:visit].count(bucket))
            examples = iter(dataset)
            while batch := list(islice(examples, self.sizes[bucket])):
                yield batch


class _UnknownPadding:
    def usage(self, step: int) -> tuple[float, float]:
        return super().usage(step)[0], 0  # type: ignore[misc]


class _SeparateInOrder(_UnknownPadding, SeparateRound):
    def _needed(self, rank: int) -> int:
        return int(self._counts[rank])

    def _cut(self, rank: int) -> list[list[int]]:
        return [[place] for place in np.flatnonzero(self._open[rank]).tolist()]


class _CommonInOrder(_UnknownPadding, CommonRound):
    def _planned(self, round: Round, skipped: Bools | None) -> EpochPlan:
        places = np.arange(len(round.reports[0].lengths)) if skipped is None else np.flatnonzero(~skipped)
        fillers = -len(places) % round.share.replicas
        members = np.concatenate([np.repeat(places[-1:], fillers), places])
        rows = np.roll(np.arange(len(members)), -fillers).reshape(-1, round.share.replicas)
        return EpochPlan(members, members, np.arange(len(members) + 1), fillers, None, rows, rows[:, 0], None, 0)


def _batch_length(length: Callable[[Any], Any], batch: list[Any]) -> float:
    return float(np.sum([length(example) for example in batch]))


class BucketChainLoader(StreamBucketLoader):
    """Reads one iterable dataset for each bucket, shortest first in `datasets`, a whole bucket at a time.

    `batch_size` and `repeats` are as in `Buckets`, `order` is that of the buckets, and `buffer_size` counts
    batches. In all else it is a `StreamBucketLoader`.
    """

    _common_round, _separate_round = _CommonInOrder, _SeparateInOrder

    def __init__(
        self,
        datasets: Sequence[Any],
        *,
        length: Callable[[Any], Any],
        batch_size: int | Sequence[int],
        sharded: bool,
        repeats: Sequence[int] | None = None,
        order: str = "synced",
        buffer_size: int = 32,
        **options: Any,
    ) -> None:
        one_of("order", order, ORDERS)
        if order == "per_rank" and not sharded:
            raise ValueError(
                "order='per_rank' puts ranks in different buckets, so they cannot split one common stream. "
                "Give each rank its own shards and pass sharded=True, or use order='synced'."
            )
        if not len(datasets) or any(isinstance(dataset, Iterator) for dataset in datasets):
            raise ValueError("datasets needs one dataset for each bucket, each of which can be read more than once.")
        times = one_for_each_bucket("repeats", [1] * len(datasets) if repeats is None else repeats, len(datasets))
        visits = tuple(np.repeat(np.arange(len(datasets)), times).tolist())
        chain = _Chain(list(datasets), sizes_by_bucket(batch_size, len(datasets)), visits)
        measure = partial(_batch_length, length)
        super().__init__(
            chain,
            length=measure,
            max_tokens=1e15,
            sharded=sharded,
            buffer_size=buffer_size,
            order="fixed",
            **options,
        )
        self._order = order

    @property
    def data(self) -> dict[str, Any]:
        chain: Any = self.dataset
        return {
            **super().data,
            "batch_size": list(chain.sizes),
            "visits": list(chain.visits),
            "order": self._order,
        }

    def _source(self, share: Share, epoch: int) -> Source:
        chain: Any = self.dataset
        own = self._order == "per_rank"
        rng = rank_stream(share.seed, share.rank, epoch) if own else shared_stream(share.seed, epoch)
        visits = chain.visits if self._order == "fixed" else tuple(rng.permutation(chain.visits).tolist())
        source = replace(super()._source(share, epoch), dataset=replace(chain, visits=visits, epoch=epoch))
        # A common buffer that divides by the ranks needs no fillers.
        return replace(source, turns=source.turns * share.replicas) if source.in_common else source

    def _collated(self, step: Step, examples: list[Any]) -> tuple[Step, Any]:
        (batch,) = examples
        indices = [(step.indices[0], place) for place in range(len(batch))]
        return super()._collated(replace(step, indices=indices, rows=len(batch)), batch)

    def _fewest_batches(self, lengths: Floats) -> int:
        return len(lengths)

    def _target(self, reports: list[Report], turns: int) -> float:
        return np.inf
