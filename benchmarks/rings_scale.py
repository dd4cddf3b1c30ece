"""The store's load with thousands of ranks, simulated in one process on a real TCPStore.

The ranks run the package's own code in turn, through one client. Their waiting is left out.
"""

import argparse
import time
from collections.abc import Generator
from typing import Any

import torch.distributed as dist

from benchmarks.tables import heading, row
from rankwise.distributed.check_in import EVERYONE, Meeting
from rankwise.distributed.rings import Ring, agreement
from rankwise.distributed.rings.layout import describe, parse_layout
from rankwise.watchdog.board import Board
from rankwise.watchdog.diagnosis import Diagnosis
from rankwise.watchdog.heartbeats import Heartbeat, Location, Wait
from rankwise.watchdog.monitor import introduce_neighbours
from rankwise.watchdog.report import write_report

PER_NODE = 8
STACK = '  File "/a/long/path/to/site-packages/lightning/pytorch/trainer/trainer.py", line 1, in fit\n' * 28


class MeteredStore:
    """Counts the calls to a store, their bytes in both directions, and the time until they return."""

    def __init__(self, store: Any = None) -> None:
        self._store = store or dist.TCPStore("127.0.0.1", 0, is_master=True)
        self.reset()

    def reset(self) -> None:
        self.calls, self.bytes, self.seconds = 0, 0, 0.0

    def __getattr__(self, name: str) -> Any:
        def call(*arguments: Any) -> Any:
            began = time.perf_counter()
            result = getattr(self._store, name)(*arguments)
            self.seconds += time.perf_counter() - began
            self.calls += 1
            self.bytes += _size([*arguments, result])
            return result

        return call


class DirectLink:
    """A `Link` without its thread."""

    down = is_stalled = hosted_by_rank_zero = False

    def __init__(self, store: MeteredStore) -> None:
        self.call = lambda action: action(store)


def _size(value: Any) -> int:
    if isinstance(value, list):
        return sum(map(_size, value))
    return len(value) if isinstance(value, str | bytes) else 8


def run_meeting(ranks: dict[int, Generator[None, None, Any]]) -> dict[int, Any]:
    """Each rank's answer or error, once all have had turns enough."""
    results: dict[int, Any] = {}
    while len(results) < len(ranks):
        for rank in [rank for rank in ranks if rank not in results]:
            try:
                next(ranks[rank])
            except StopIteration as end:
                results[rank] = end.value
            except dist.DistStoreError as error:
                results[rank] = error
    return results


def agree_on_a_layout(size: int) -> MeteredStore:
    store = MeteredStore()
    layout = parse_layout({1: Ring(), 2: Ring.within_nodes(), 3: list(reversed(range(size)))}, size)
    settings = {f"ring {ring_id}": describe(ring) for ring_id, ring in layout.items()}
    post = agreement.make_post(settings, None, node="", gpu=None)
    ranks = {}
    for rank in range(size):
        own = {**post, "node": f"node{rank // PER_NODE}", "gpu": f"GPU-{rank:032x}"}
        steps = Meeting(store, rank, size, "open_rings", 600).steps(own, agreement.compare_posts, EVERYONE)
        ranks[rank] = _keeping_only(steps, lambda answer: len(answer["node_steps"]))
    assert set(run_meeting(ranks).values()) == {size}
    return store


def _keeping_only(steps: Generator[None, None, Any], summary: Any) -> Generator[None, None, Any]:
    return summary((yield from steps))


def start_the_watchdog(size: int) -> MeteredStore:
    store, ranks = MeteredStore(), {}
    for rank in range(size):
        post = {"space": f"{rank // PER_NODE:064x}", "process": [rank, 1.0]}
        ranks[rank] = Meeting(store, rank, size, "Watchdog.start", 600).steps(post, introduce_neighbours, post["space"])
    assert {len(answer["ranks"]) for answer in run_meeting(ranks).values()} == {PER_NODE}
    _boards(store, size)
    return store


def _heartbeat(rank: int, *, waiting: bool) -> Heartbeat:
    wait = Wait("0@0", "ring 0 (the world)", "all_reduce", 1000, None, "[25000000]", "nccl", False, 70, 1800)
    finished = {"0@0": 999, f"{1 + rank // PER_NODE}@{rank - rank % PER_NODE}": 5000, "check-ins": 3}
    location = Location("epoch 3, step 41000", 1000, 10_000)
    activity = "in the backward pass"
    return Heartbeat(
        rank, f"node{rank // PER_NODE}", 10**6, 1, 1, location, activity, wait if waiting else None, finished
    )


def _boards(store: MeteredStore, size: int) -> list[Board]:
    boards = [Board(DirectLink(store), rank, size) for rank in range(size)]
    for board in boards:
        board.create_keys(store, _heartbeat(board.rank, waiting=False))
        board.note_host(store)
    return boards


def post_while_waiting(size: int) -> tuple[MeteredStore, list[Board]]:
    """All ranks wait for rank 0's save. The store has counted one heartbeat of each, after the first."""
    store = MeteredStore()
    boards = _boards(store, size)
    for serial in (1, 2):
        store.reset()
        for board in boards:
            board.post(_heartbeat(board.rank, waiting=board.rank > 0), STACK, now=serial)
            board.offer_to_judge(serial, now=serial, troubled=board.rank > 0)
    return store, boards


def diagnose_a_wait(size: int) -> MeteredStore:
    """Its seconds are the judge's, from reading the heartbeats to the finished report."""
    store, boards = post_while_waiting(size)
    (judge,) = [board for board in boards if board.is_judge]
    store.reset()
    began = time.perf_counter()
    found = Diagnosis(judge.read_heartbeats(_heartbeat(judge.rank, waiting=True), now=3))
    report = write_report(found, judge.read_trace, final=False)
    store.seconds = time.perf_counter() - began
    assert "held up by rank 0." in report
    return store


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rings_scale", description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[512, 2048, 8192])
    tasks = {
        "Agreeing on a layout": agree_on_a_layout,
        "Starting the watchdog": start_the_watchdog,
        "One heartbeat of every rank, in a wait": lambda size: post_while_waiting(size)[0],
        "One diagnosis": diagnose_a_wait,
    }
    sizes = parser.parse_args().ranks
    heading("The store's load", "Task", *(f"{size:,} ranks" for size in sizes))
    for name, task in tasks.items():
        row(name, *(f"{store.seconds:.2f} s, {store.bytes / 1e6:.1f} MB" for store in map(task, sizes)))


if __name__ == "__main__":
    main()
