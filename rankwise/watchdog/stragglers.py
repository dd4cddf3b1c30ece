"""Finds a rank that steadily reaches the collectives after all others."""

import itertools
import json
import socket
import time
from collections import deque
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from rankwise.distributed import internals
from rankwise.watchdog import ending
from rankwise.watchdog.board import Board

Arrivals = Mapping[str, Sequence[float]]  # for each group, when this rank launched its latest collectives

_SLICES = 4
_FEWEST_COLLECTIVES = 8
_SHARE = 0.1
_LEAST_SECONDS = 0.25  # less than this is the scheduler's noise
_CLOCK_ERROR = 0.003
_MOST_ARRIVALS = 200_000  # from all ranks together, which rank 0 has to compare


class Gap(NamedTuple):
    """The time in which all members of a collective but one had arrived."""

    start: float
    end: float
    last_rank: int


class StragglerFinder:
    """Ranks post their arrivals when an epoch ends, and rank 0 compares them. Every rank must build one at once."""

    def __init__(self, board: Board, store: Any, timeout: timedelta) -> None:
        self._board = board
        self._ended_epochs: deque[tuple[int, Arrivals]] = deque()
        self._open_epoch: int | None = None
        if store.add("ready", 1) == board.size:
            store.set("go", "")
        store.wait(["go"], timeout)
        self._clock_origin = time.time()  # the same moment on all hosts, to a millisecond or so

    @property
    def is_waiting(self) -> bool:
        return self._open_epoch is not None

    def end_epoch(self, epoch: int, *, began: float) -> None:
        """Called from the training thread."""
        arrivals: dict[str, list[float]] = {}
        for record in internals.recent_records()[-(_MOST_ARRIVALS // self._board.size) :]:
            if record.launched_at >= began and not record.is_transfer:
                arrivals.setdefault(record.group_name, []).append(record.launched_at)
        self._ended_epochs.append((epoch, arrivals))

    def compare_ended_epochs(self) -> None:
        """Called from the watchdog's thread. Rank 0 prints a line once all ranks have posted an epoch."""
        while self._ended_epochs:
            self._name_straggler()
            self._post(*self._ended_epochs.popleft())
        self._name_straggler()

    def _post(self, epoch: int, arrivals: Arrivals) -> None:
        self._open_epoch = epoch
        post = {"epoch": epoch, "host": socket.gethostname(), "origin": self._clock_origin, "arrivals": arrivals}

        def write(store: Any) -> None:
            store.set(f"arrivals/{self._board.rank}", json.dumps(post))
            store.add(f"epoch/{epoch}", 1)

        if not self._board.host_left:
            self._board.link.call(write)

    def _name_straggler(self) -> None:
        board, epoch = self._board, self._open_epoch
        if board.rank != 0 or epoch is None:
            return
        if board.link.call(lambda store: store.add(f"epoch/{epoch}", 0)) != board.size:
            return
        keys = [f"arrivals/{rank}" for rank in range(board.size)]
        posts = [json.loads(raw) for raw in board.link.call(lambda store: store.multi_get(keys)) or ()]
        if {post["epoch"] for post in posts} != {epoch}:
            return
        self._open_epoch = None
        if found := find_straggler(_on_one_clock(posts)):
            rank, share = found
            ending.say(
                f"rankwise: rank {rank} (host {posts[rank]['host']}) is a straggler: in epoch "
                f"{epoch} the other ranks spent {share:.0%} of the time waiting for it."
            )


def _on_one_clock(posts: list[dict[str, Any]]) -> list[Arrivals]:
    origin_of_host = {post["host"]: post["origin"] for post in posts}  # a host's ranks share its clock
    shifted: list[Arrivals] = []
    for post in posts:
        origin = origin_of_host[post["host"]]
        shifted.append({group: [moment - origin for moment in times] for group, times in post["arrivals"].items()})
    return shifted


def find_straggler(arrivals: Sequence[Arrivals]) -> tuple[int, float] | None:
    """The rank, and the share of the time in which the others waited for it alone.

    Every rank's lists must end at the same point of the program, and use one clock.
    """
    gaps = sorted(_gaps(arrivals))
    if len(gaps) < _FEWEST_COLLECTIVES:
        return None
    # A checkpoint or a slow first step fills one slice only; jitter gives every rank a like share.
    cuts = [len(gaps) * number // _SLICES for number in range(_SLICES + 1)]
    leaders = [_leader(_shares(gaps[start:end])) for start, end in itertools.pairwise(cuts)]
    duration = gaps[-1].end - gaps[0].start
    for rank, share in _shares(gaps).items():
        if leaders.count(rank) >= _SLICES - 1 and share * duration >= _LEAST_SECONDS:
            return rank, share
    return None


def _gaps(arrivals: Sequence[Arrivals]) -> list[Gap]:
    newest_first: dict[str, dict[int, Sequence[float]]] = {}
    for rank, groups in enumerate(arrivals):
        for group, times in groups.items():
            newest_first.setdefault(group, {})[rank] = times[::-1]
    gaps = []
    for members in newest_first.values():
        if len(members) < 2:
            continue
        for one_collective in zip(*members.values(), strict=False):
            *_, (last_but_one, _), (last, rank) = sorted(zip(one_collective, members, strict=True))
            gaps.append(Gap(last_but_one, last, rank))
    return gaps


def _shares(gaps: Sequence[Gap]) -> dict[int, float]:
    waited: dict[int, float] = {}
    counted_to: dict[int, float] = {}  # the buckets of one step overlap, and count once
    for start, end, rank in gaps:
        if end - start > _CLOCK_ERROR:
            uncounted_start = max(start, counted_to.get(rank, start))
            waited[rank] = waited.get(rank, 0) + max(0, end - uncounted_start)
            counted_to[rank] = max(end, uncounted_start)
    duration = max(gap.end for gap in gaps) - gaps[0].start
    return {rank: seconds / duration for rank, seconds in waited.items()}


def _leader(shares: Mapping[int, float]) -> int | None:
    first, second, *_ = [*sorted(shares.values(), reverse=True), 0.0, 0.0]
    return max(shares, key=lambda rank: shares[rank]) if first - second >= _SHARE else None
