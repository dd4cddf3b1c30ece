"""What the ranks tell each other, once a buffer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from rankwise.distributed.collectives import gather_objects, world_size
from rankwise.distributed.rings import Ring, open_rings
from rankwise.loading.streams.buffer import Report

Exchange = Callable[[Report], list[Report]]


class StreamError(RuntimeError):
    """The dataset or the length function failed on some rank."""


@contextmanager
def exchanging(together: bool) -> Iterator[Exchange]:
    """Gathers one report for each dataloader rank, and raises any rank's error on all.

    The ring is the loader's own, so that it cannot cross the model's collectives or wait on a GPU.
    """
    if not together or world_size() == 1:
        yield lambda report: _by_rank([report])
        return
    with open_rings({1: Ring(backend="gloo")}) as rings:
        yield lambda report: _by_rank(gather_objects(report, rings[1]))


def _by_rank(reports: list[Report]) -> list[Report]:
    by_rank: dict[int, Report] = {}
    for process, report in enumerate(reports):
        if report.error:
            raise StreamError(f"On rank {process}: {report.error}" if len(reports) > 1 else report.error)
        if by_rank.setdefault(report.rank, report).record["lengths"] != report.record["lengths"]:
            raise StreamError(
                f"Rank {process} read other examples than a rank that holds another part of the same model. "
                f"Shard the dataset by dataloader rank ({report.rank} here), and seed its shuffling by that."
            )
    return [by_rank[rank] for rank in sorted(by_rank)]


def check_common(reports: list[Report]) -> None:
    for report in reports:
        if report.record["lengths"] != reports[0].record["lengths"]:
            raise StreamError(
                f"With sharded=False every rank must read the same examples in the same order, but ranks 0 and "
                f"{report.rank} did not, so splitting them would lose and repeat some. Give the dataset's shuffling "
                "one seed on all ranks, or pass sharded=True if it splits itself."
            )


def check_separate(reports: list[Report]) -> None:
    first = reports[0]
    for report in reports[1:] if len(np.unique(first.lengths)) > 2 else []:
        if (report.record["lengths"], report.first) == (first.record["lengths"], first.first):
            raise StreamError(
                f"sharded=True says that each rank has its own part, but ranks 0 and {report.rank} read the same "
                "examples, which would be trained twice. Split the dataset by rank, or pass sharded=False."
            )
