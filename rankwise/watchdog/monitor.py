"""The watchdog's thread: it posts heartbeats, judges when this rank is in trouble, and acts on the verdict."""

import contextlib
import queue
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from rankwise.distributed import internals
from rankwise.distributed.check_in import check_in
from rankwise.distributed.failure_modes import FailureMode
from rankwise.distributed.processes import RankProcess, pid_space
from rankwise.watchdog import ending, interrupting
from rankwise.watchdog.board import Board
from rankwise.watchdog.heartbeats import Heartbeat, Location, Verdict, longest_interval
from rankwise.watchdog.judge import Judge, Timers
from rankwise.watchdog.link import Link
from rankwise.watchdog.probe import Probe
from rankwise.watchdog.stragglers import StragglerFinder

START = "Watchdog.start"
_STAY_AFTER_RAISING = 5.0  # seconds, to learn whether this rank leaves others waiting
_ALERT_AFTER_A_DEATH = 10.0
_LONGEST_TICK = 3.0  # intervals; time in which this process was itself suspended does not count as waiting


class Monitor(threading.Thread):
    """Every rank must build one at the same point."""

    def __init__(self, world: dist.ProcessGroup, locate: Callable[[], Location], mode: FailureMode) -> None:
        super().__init__(name="rankwise-watchdog", daemon=True)
        self.probe = Probe(world, locate)
        self.verdict: Verdict | None = None
        self.asked_to_leave = False
        self.is_ending_process = False
        self.released = threading.Event()  # the watched thread may go on
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()  # safe to use in a signal handler
        self._world: dist.ProcessGroup | None = world
        self._mode = mode
        self._started_at = time.time()
        self._now = 0.0
        self._timers = Timers()
        self._judge: Judge | None = None
        self._announced: set[str] = set()
        self._last_notice = ""
        self._has_interrupted = False

        rank, space = world.rank(), pid_space()
        own = {"space": space, "process": RankProcess.current()}
        answer = check_in(START, own, introduce_neighbours, audience=space)
        self._name = answer["name"]
        self.neighbours = {other: RankProcess(*process) for other, process in answer["ranks"] if other != rank}
        self.board = Board(Link.to_job_store(self._name), rank, world.size())
        store = dist.PrefixStore(self._name, internals.default_store())
        self.board.create_keys(store, self.probe.heartbeat(self._now, self.neighbours))
        self.board.note_host(store)
        # This also waits until all ranks have created their keys.
        self.stragglers = StragglerFinder(self.board, store, internals.timeout_of(world))

    def wake(self) -> None:
        self._wake_ups.put(None)

    def run(self) -> None:
        try:
            last = time.monotonic()
            while True:
                leaving = self.asked_to_leave or not internals.is_alive(self._world)
                elapsed = time.monotonic() - last
                last += elapsed
                self._now += min(elapsed, _LONGEST_TICK * longest_interval(self.board.size))
                self.stragglers.compare_ended_epochs()
                if leaving or not self._tick():
                    break
                with contextlib.suppress(queue.Empty):
                    self._wake_ups.get(timeout=self._pause())
            self._leave()
        finally:
            self.board.link.close()
            self._world = None
            self.released.set()

    def _pause(self) -> float:
        # A rank that has raised keeps its program waiting, and the launcher may be about to kill it.
        hurried = max(0.1, self.board.size / 4096)
        return min(hurried, self.probe.interval) if self.probe.error else self.probe.interval

    def _tick(self) -> bool:
        """False when there is nothing left to watch."""
        board, now = self.board, self._now
        alert = board.is_alert(now) or self.verdict is not None
        heartbeat = self.probe.heartbeat(now, self.neighbours, alert=alert)
        troubled = self._is_troubled(heartbeat)
        self._print_new(board.post(heartbeat, self.probe.trace() if alert or troubled else "", now))
        if self.verdict is not None:
            return self._stay_after(self.verdict, heartbeat)

        if board.is_alert(now) and not alert:
            self.wake()  # to take a closer look at once
        board.offer_to_judge(heartbeat.serial, now, troubled=troubled)
        judging = board.is_judge if board.in_reach else troubled
        self._judge = (self._judge or Judge(board, self.probe.trace, self._announced)) if judging else None
        if self._judge and board.verdict is None:
            self._judge.judge(heartbeat, now)
        if board.verdict is not None:
            self._act_on(board.verdict, heartbeat)
        elif heartbeat.raised:
            others_go_on = board.in_reach and (board.count("out") or 0) < board.size
            return others_go_on and not self._timers.has_held("raised", True, seconds=_STAY_AFTER_RAISING, now=now)
        return True

    def _is_troubled(self, heartbeat: Heartbeat) -> bool:
        # A neighbour's end may be harmless. It calls for a look at who waits, not for a verdict.
        deaths = f"{len(heartbeat.dead)} dead"
        is_old_news = self._timers.has_held(deaths, True, seconds=_ALERT_AFTER_A_DEATH, now=self._now)
        new_death = bool(heartbeat.dead) and not is_old_news
        long_wait = heartbeat.wait is not None and heartbeat.wait.seconds >= self.probe.patience
        return long_wait or new_death or heartbeat.signalled or heartbeat.raised or heartbeat.gave_up

    def _print_new(self, notice: str) -> None:
        if notice and notice != self._last_notice:
            self._last_notice = notice
            ending.say(notice)

    def _act_on(self, verdict: Verdict, heartbeat: Heartbeat) -> None:
        self.verdict, self.is_ending_process = verdict, self._mode == "exit"
        if self.is_ending_process:
            ending.start_deadline(verdict)
        board = self.board
        if verdict.speaker == board.rank:
            ending.say(verdict.report)
        elif verdict.speaker is None and ending.first_on_host(self._name):
            # With no store to agree through, each host speaks once, and only the last one in full.
            in_full = board.size - 1 in (board.rank, *self.neighbours)
            ending.say(verdict.report if in_full else f"{verdict.report.splitlines()[0]} See the last node's output.")
        if self.is_ending_process:
            has_handlers = heartbeat.raised and isinstance(self.probe.error, Exception)
            unwind = self.released.set if has_handlers else None
            ending.end_process(verdict, board, self.neighbours, started_at=self._started_at, unwind=unwind)
        self.wake()

    def _stay_after(self, verdict: Verdict, heartbeat: Heartbeat) -> bool:
        """In the "raise" mode: break every wait. A stuck rank ends when the store has gone with the others."""
        if self.probe.error is not None:
            interrupting.abort_nccl_groups()  # so that the error's handlers can use the GPU
            return False
        if self.board.rank in verdict.stuck and self.board.link.down:
            ending.end_process(verdict, self.board, self.neighbours, started_at=self._started_at)
        wait = heartbeat.wait
        if wait is not None and wait.backend == "gloo":
            interrupting.close_gloo_group(wait)
        elif (wait is not None or heartbeat.gave_up) and not self._has_interrupted and not self.asked_to_leave:
            self._has_interrupted = True
            interrupting.raise_in_thread(self.probe.thread_id, verdict.report)
            interrupting.abort_nccl_groups()
        return True

    def _leave(self) -> None:
        board = self.board
        board.post(self.probe.heartbeat(self._now, self.neighbours, left=True), "", self._now)
        if self.verdict is None and board.verdict is not None and board.verdict.speaker == board.rank:
            ending.say(board.verdict.report)  # it came as this rank was leaving
        board.count("out")
        if board.rank == 0 and (board.link.hosted_by_rank_zero or self.stragglers.is_waiting):
            # The others must know that the store is about to go, or torch logs its loss as an error.
            board.wait_for_count("out", board.size, 2.5 * longest_interval(board.size))
            self.stragglers.compare_ended_epochs()


def introduce_neighbours(posts: list[dict[str, Any]]) -> dict[str, Any]:
    """Tells each rank of those whose process it can see, and all of a name for this run's keys."""
    name = f"rankwise-watchdog-{uuid.uuid4().hex}"  # a restarted job may find its old keys
    ranks_by_space = defaultdict(list)
    for rank, post in enumerate(posts):
        ranks_by_space[post["space"]].append((rank, post["process"]))
    return {space: {"name": name, "ranks": ranks} for space, ranks in ranks_by_space.items()}
