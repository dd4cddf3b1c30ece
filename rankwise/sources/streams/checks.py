"""Finds ranks or workers that do not split the data as the loader was told, by the fingerprints of their examples."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rankwise.distributed.exchange import StreamError
from rankwise.planning.arrays import Ints
from rankwise.sources.contents import FINGERPRINTS
from rankwise.sources.streams.checkpoint import Span
from rankwise.sources.streams.items import Items

_IF_AUGMENTED = "If the examples are the same but for some random field, give the loader identify=."
_SAMPLE = 256
_LEAST_FOR_PART = 16  # examples from which to conclude that two shards share most of theirs
_LEAST_FOR_ALL = 3  # the same, for all of theirs
_LEAST_DISTINCT = 0.9  # with fewer, a shard's examples are so alike that another may well hold equal ones


class Sample(NamedTuple):
    """A shard's smallest fingerprints. Shards that share an example have it in both samples or in neither."""

    smallest: Ints = np.zeros(0, dtype=np.int64)
    first: tuple[int, ...] = ()  # the fingerprints of its first examples, in order

    def plus(self, items: Items) -> "Sample":
        """The sample with these items too."""
        fingerprints = items.fingerprints[items.is_usable]
        smallest = np.sort(np.append(self.smallest, fingerprints))[:_SAMPLE]
        return Sample(smallest, (*self.first, *fingerprints[:_SAMPLE].tolist())[:_SAMPLE])


def check_same_examples(ranks: Sequence[int], spans: Sequence[Sequence[Sequence[Span]]], *, is_common: bool) -> None:
    """Raises if processes that must hold one buffer do not. Each has a dataloader rank, and spans by dataset."""
    first_of_rank: dict[int, int] = {}
    for process, rank in enumerate(ranks):
        other = 0 if is_common else first_of_rank.setdefault(rank, process)
        if other == process or _contents(spans[process]) == _contents(spans[other]):
            continue
        if is_common:
            raise StreamError(
                f"With sharded=False every rank must read the same examples in the same order, but ranks 0 and "
                f"{process} did not, so splitting them would lose and repeat some. Give the dataset's shuffling "
                f"one seed on all ranks, or pass sharded=True if it splits itself. {_IF_AUGMENTED}"
            )
        raise StreamError(
            f"Rank {process} read other examples than rank {other}, which holds another part of the same model. "
            f"Shard the dataset by dataloader rank ({rank} here), and seed its shuffling by that. {_IF_AUGMENTED}"
        )


def _contents(spans: Sequence[Sequence[Span]]) -> list[list[tuple[int, int, bool]]]:
    return [[(span.taken, span.checksum, span.ends) for span in own] for own in spans]


def check_own_parts(samples: Sequence[Sequence[Sample]], label: str) -> None:
    """Raises if two shards hold mostly the same examples. `samples[rank][worker]` is one shard's."""
    shards = [(rank, worker) for rank, own in enumerate(samples) for worker in range(len(own))]
    flat = [sample for own in samples for sample in own]
    pair = _overlapping(flat) or _in_lockstep(flat)
    if pair is None:
        return
    (first_rank, first_worker), (rank, worker) = shards[pair[0]], shards[pair[1]]
    if first_rank == rank:
        who, fix = f"workers {first_worker} and {worker} of rank {rank}", "by worker too, or use one worker"
    else:
        who, fix = f"ranks {first_rank} and {rank}", "by rank, or pass sharded=False"
    raise StreamError(
        f"sharded=True says that each rank and worker has its own part{label}, but {who} read the same examples, "
        f"which would be trained twice. Split the dataset {fix}. Shards(...) does all splitting for you."
    )


def _overlapping(samples: list[Sample]) -> tuple[int, int] | None:
    first_holder: dict[int, int] = {}
    distinct = [set(sample.smallest.tolist()) for sample in samples]
    for shard, sample in enumerate(samples):
        if len(distinct[shard]) < max(_LEAST_FOR_ALL, _LEAST_DISTINCT * len(sample.smallest)):
            continue
        holders = Counter(first_holder.setdefault(fingerprint, shard) for fingerprint in distinct[shard])
        del holders[shard]
        for other, shared in holders.most_common(1):
            limit = min(_covered_up_to(sample), _covered_up_to(samples[other]))
            comparable = min(sum(value <= limit for value in distinct[each]) for each in (shard, other))
            if distinct[shard] == distinct[other] or (comparable >= _LEAST_FOR_PART and shared > comparable / 2):
                return other, shard
    return None


def _covered_up_to(sample: Sample) -> int:
    return int(sample.smallest[-1]) if len(sample.smallest) == _SAMPLE else FINGERPRINTS


def _in_lockstep(samples: list[Sample]) -> tuple[int, int] | None:
    """Even examples that are much alike do not come in one order in two shards by chance."""
    first_with: dict[tuple[int, ...], int] = {}
    for shard, sample in enumerate(samples):
        other = first_with.setdefault(sample.first[:_LEAST_FOR_PART], shard)
        count = min(len(sample.first), len(samples[other].first))
        is_telling = len(set(sample.first[:count])) >= _LEAST_FOR_ALL
        if other != shard and is_telling and sample.first[:count] == samples[other].first[:count]:
            return other, shard
    return None
