"""Finds ranks or workers that read the same examples where each should have its own."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rankwise.planning.arrays import Ints
from rankwise.sources.contents import FINGERPRINTS
from rankwise.sources.streams.cursors import Item
from rankwise.sources.streams.exchange import StreamError

_SAMPLE = 256
_LEAST_FOR_PART = 16  # examples from which to conclude that two lanes share most of theirs
_LEAST_FOR_ALL = 3  # the same, for all of theirs
_LEAST_DISTINCT = 0.9  # with fewer, a lane's examples are so alike that another may well hold equal ones


class Sample(NamedTuple):
    """A lane's smallest fingerprints. Lanes that share an example have it in both samples or in neither."""

    smallest: Ints = np.zeros(0, dtype=np.int64)
    first: tuple[int, ...] = ()  # the fingerprints of its first examples, in order

    def plus(self, items: Sequence[Item]) -> "Sample":
        fingerprints = [item.fingerprint for item in items if item.examples]
        smallest = np.sort(np.append(self.smallest, np.array(fingerprints, dtype=np.int64)))[:_SAMPLE]
        return Sample(smallest, (*self.first, *fingerprints[:_SAMPLE])[:_SAMPLE])


def check_own_parts(samples: Sequence[Sequence[Sample]], label: str) -> None:
    """Raises if two lanes hold mostly the same examples. `samples[rank][worker]` is one lane's."""
    lanes = [(rank, worker) for rank, own in enumerate(samples) for worker in range(len(own))]
    flat = [sample for own in samples for sample in own]
    pair = _overlapping(flat) or _in_lockstep(flat)
    if pair is None:
        return
    (first_rank, first_worker), (rank, worker) = lanes[pair[0]], lanes[pair[1]]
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
    for lane, sample in enumerate(samples):
        if len(distinct[lane]) < max(_LEAST_FOR_ALL, _LEAST_DISTINCT * len(sample.smallest)):
            continue
        holders = Counter(first_holder.setdefault(fingerprint, lane) for fingerprint in distinct[lane])
        del holders[lane]
        for other, shared in holders.most_common(1):
            limit = min(_covered_up_to(sample), _covered_up_to(samples[other]))
            comparable = min(sum(value <= limit for value in distinct[each]) for each in (lane, other))
            if distinct[lane] == distinct[other] or (comparable >= _LEAST_FOR_PART and shared > comparable / 2):
                return other, lane
    return None


def _covered_up_to(sample: Sample) -> int:
    return int(sample.smallest[-1]) if len(sample.smallest) == _SAMPLE else FINGERPRINTS


def _in_lockstep(samples: list[Sample]) -> tuple[int, int] | None:
    """Even examples that are much alike do not come in one order in two lanes by chance."""
    first_with: dict[tuple[int, ...], int] = {}
    for lane, sample in enumerate(samples):
        other = first_with.setdefault(sample.first[:_LEAST_FOR_PART], lane)
        count = min(len(sample.first), len(samples[other].first))
        is_telling = len(set(sample.first[:count])) >= _LEAST_FOR_ALL
        if other != lane and is_telling and sample.first[:count] == samples[other].first[:count]:
            return other, lane
    return None
