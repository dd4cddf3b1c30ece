"""The watchdog's thread: beats, judges when ranks wait, and acts on the verdict."""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable

import torch.distributed as dist

from rankwise.distributed.rings import internals
from rankwise.distributed.rings.modes import FailureMode
from rankwise.watchdog import ending
from rankwise.watchdog.beats import Beat, Position, Verdict
from rankwise.watchdog.board import Board
from rankwise.watchdog.diagnosis import Diagnosis
from rankwise.watchdog.probe import Probe
from rankwise.watchdog.report import write_report
from rankwise.watchdog.stragglers import Arrivals, find_straggler
from rankwise.watchdog.waits import interrupt

_JUDGES = 8  # reading all beats on all ranks would swamp the store of a large job
_HOLD = 5.0  # how long a rank that raised stays, to learn whether it leaves others waiting
_LONGEST_TICK = 3.0  # time in which this process was itself suspended does not count as waiting


class Monitor(threading.Thread):
    def __init__(self, position: Callable[[], Position], mode: FailureMode) -> None:
        super().__init__(name="rankwise-watchdog", daemon=True)
        self._world = dist.group.WORLD
        self.board = board = Board()
        me = board.processes[board.rank]
        self.neighbours = {r: p for r, p in enumerate(board.processes) if r != board.rank and me.can_see(p)}
        self.probe = Probe(position, self.neighbours)
        self.verdict: Verdict | None = None
        self.leaving = False
        self.ending = False
        self.released = threading.Event()  # the watched thread may go on
        # A SimpleQueue, since a signal handler may put into it.
        self.wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.ended_epochs: deque[tuple[int, Arrivals]] = deque()
        self._mode = mode
        self._now = 0.0
        self._began: dict[str, float] = {}
        self._noticed = False
        self._open_epoch: int | None = None

    def run(self) -> None:
        try:
            last = time.monotonic()
            while True:
                leaving = self.leaving or not internals.is_alive(self._world)
                elapsed = time.monotonic() - last
                last, self._now = last + elapsed, self._now + min(elapsed, _LONGEST_TICK)
                self._post_epochs()
                if leaving or not self._tick():
                    break
                pause = min(0.05 if self.probe.error else 1, self.probe.interval)
                with contextlib.suppress(queue.Empty):
                    self.wake.get(timeout=pause)
            self._leave()
        finally:
            self.board.link.close()
            self._world = None
            self.released.set()

    def _lasted(self, name: str, condition: object) -> float:
        """For how long a condition has held, or -1 if it does not."""
        if not condition:
            self._began.pop(name, None)
            return -1
        return self._now - self._began.setdefault(name, self._now)

    def _tick(self) -> bool:
        """False when there is nothing left to watch."""
        board, alert = self.board, self.board.is_alert(self._now)
        beat = self.probe.beat(self._now, alert)
        troubled = bool(beat.waits or beat.error or beat.signalled or beat.dead)
        failed = self._lasted("failed", beat.lost or any(wait.overdue for wait in beat.waits))
        # The last rank is the likeliest to outlive the first node. Any rank judges if none of these does.
        on_duty = board.rank < _JUDGES or board.rank == board.size - 1 or failed > 3
        judging = on_duty and (alert or troubled)
        board.post(beat, self._now, troubled, read_all=judging)
        if self.verdict is not None:
            return self._linger(beat)
        self._noticed &= alert
        if board.verdict is None and (judging or not board.in_reach):
            self._judge(Diagnosis(board.beats(beat, self._now)))
        if board.verdict is not None:
            self._act(board.verdict, beat)
        elif beat.error and not beat.lost:
            alone = (board.count("out") or 0) < board.size and board.in_reach
            return alone and self._lasted("raised", True) < _HOLD
        return True

    def _judge(self, found: Diagnosis) -> None:
        board = self.board
        if board.in_reach and len(found.beats) < board.size:
            return
        first = min(found.answering, default=board.rank) if board.in_reach else board.size - 1
        # After a collective fails, the ranks need a moment to say where they stand.
        settle = 2 * max(beat.interval for beat in found.beats.values()) + 0.5
        settled = self._lasted("lost", found.lost) >= settle
        over = self._lasted("over", found.hopeless or settled or (found.overdue and not found.lost))
        # One voice, rank 0's if it can. But after a death the launcher leaves no time to defer.
        delay = 0 if board.rank == first or found.dead or not board.in_reach else settle
        if over >= delay:
            absent = sorted(set(found.beats) - found.answering)
            stuck = [rank for rank in found.culprits if not found.beats[rank].error and not found.beats[rank].left]
            report = write_report(found, board.processes, True, board.in_reach)
            if board.in_reach:
                board.propose(Verdict(report, board.rank, found.culprits, absent, stuck))
            else:
                board.verdict = Verdict(report, None, found.culprits, absent, stuck)
        elif over < 0 and found.worth_a_notice and not found.lost and board.rank == first and not self._noticed:
            self._noticed = True
            # A wait that comes back, such as for each checkpoint, is told of once.
            cause = f"notice/{[(rank, found.beats[rank].activity) for rank in found.culprits]}"
            if self._lasted(cause, True) == 0:
                ending.say(write_report(found, board.processes, False, board.in_reach))

    def _act(self, verdict: Verdict, beat: Beat) -> None:
        self.verdict, self.ending = verdict, self._mode == "exit"
        if self.ending:
            ending.start_deadline()
        board = self.board
        if verdict.speaker == board.rank:
            ending.say(verdict.report)
        elif verdict.speaker is None and ending.first_on_host(board.name):
            # With no store to agree through, each host speaks once, and only the last one in full.
            in_full = board.processes[-1].host == board.processes[board.rank].host
            ending.say(verdict.report if in_full else f"{verdict.report.splitlines()[0]} See the last node's output.")
        if self.ending:
            unwinds = isinstance(self.probe.error, Exception) and not beat.lost
            ending.end_process(verdict, self.board, self.neighbours, self.released.set if unwinds else None)
        self.wake.put(None)

    def _linger(self, beat: Beat) -> bool:
        """After a verdict in the "raise" mode: a stuck rank ends when the store has gone with the others."""
        if self.verdict and self.board.rank in self.verdict.stuck and self.board.link.down and not beat.error:
            ending.end_process(self.verdict, self.board, self.neighbours, None)
        for wait in beat.waits if not beat.lost else ():
            interrupt(wait)
        return not beat.error

    def _post_epochs(self) -> None:
        while self.ended_epochs:
            self._name_straggler()
            self._open_epoch, arrivals = self.ended_epochs.popleft()
            self.board.post_arrivals(self._open_epoch, arrivals)
        self._name_straggler()

    def _name_straggler(self) -> None:
        board, epoch = self.board, self._open_epoch
        if board.rank != 0 or epoch is None or (arrivals := board.arrivals(epoch)) is None:
            return
        self._open_epoch = None
        if found := find_straggler(arrivals):
            rank, share = found
            ending.say(
                f"rankwise: rank {rank} (host {board.processes[rank].host}) is a straggler: in epoch "
                f"{epoch} the other ranks spent {share:.0%} of the time waiting for it."
            )

    def _leave(self) -> None:
        board = self.board
        self.probe.left = True
        board.post(self.probe.beat(self._now, False), self._now, troubled=False, read_all=False)
        board.count("out")
        if board.rank == 0 and (board.link.hosted_by_rank_zero or self._open_epoch is not None):
            # The others must know that the store is about to go, or torch logs its loss as an error.
            board.wait_for_count("out", board.size, 2.5)
            self._name_straggler()
