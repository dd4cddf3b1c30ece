"""Decides when a job has failed. When unsure, it gives notice and waits."""

from collections.abc import Callable

from rankwise.watchdog import ending
from rankwise.watchdog.board import Board
from rankwise.watchdog.diagnosis import Diagnosis
from rankwise.watchdog.heartbeats import Heartbeat, Verdict
from rankwise.watchdog.report import write_report

# Seconds for which a finding must hold, since heartbeats are not all of one instant.
_RAISED_FOR = 1.0
_VANISHED_FOR = 3.0
_TANGLED_FOR = 4.0
_MOST_RANKS_LISTED = 256  # every rank reads the verdict


class Timers:
    """For how long named conditions have held without a break."""

    def __init__(self) -> None:
        self._since: dict[str, float] = {}

    def has_held(self, name: str, condition: object, *, seconds: float, now: float) -> bool:
        if not condition:
            self._since.pop(name, None)
            return False
        return now - self._since.setdefault(name, now) >= seconds


class Judge:
    """One spell of a rank as the judge. `announced` holds the causes that it has told of in earlier spells."""

    def __init__(self, board: Board, own_trace: Callable[[], str], announced: set[str]) -> None:
        self._board, self._own_trace, self._announced = board, own_trace, announced
        self._timers = Timers()
        self._gave_notice = False

    def judge(self, own: Heartbeat, now: float) -> None:
        """Read the heartbeats, and post a verdict or a notice if one is due."""
        whole_view = self._board.in_reach
        heartbeats = self._board.read_heartbeats(own, now)
        if heartbeats is None:
            return
        found = Diagnosis(heartbeats, whole_view=whole_view)
        # The ranks need a moment to hear of the trouble and say where they stand.
        settle = 2 * max(heartbeat.interval for heartbeat in heartbeats.values()) + 0.5
        has_settled = self._timers.has_held("judging", True, seconds=settle, now=now)
        if self._has_failed(found, now, has_settled=has_settled):
            self._condemn(found)
        elif has_settled and found.waiting_long and not found.gave_up and not self._gave_notice:
            self._give_notice(found)

    def _has_failed(self, found: Diagnosis, now: float, *, has_settled: bool) -> bool:
        """A job fails when torch has failed a wait, or when a wait needs a rank that has really failed."""
        findings = [
            ("raised", found.waiting_for_raised, _RAISED_FOR),
            ("vanished", found.waiting_for_vanished, _VANISHED_FOR),
            ("tangled", found.is_tangled_by_a_signal, _TANGLED_FOR),
            # A failure spreads from rank to rank, so only certain blame is passed at once.
            ("gave up", found.gave_up, 0 if found.is_certain else 0.5),
        ]
        held = [self._timers.has_held(name, ranks, seconds=seconds, now=now) for name, ranks, seconds in findings]
        return any(held) and (has_settled or found.is_certain)

    def _condemn(self, found: Diagnosis) -> None:
        board = self._board
        # After a death the launcher leaves no time to hand the report to another rank.
        speaker = board.rank if found.vanished else min(found.answering, default=board.rank)
        # A culprit that waits itself will get an error like the others, unless its GPU hangs.
        will_end = found.raised | found.gave_up | found.left | (found.answering & set(found.waits))
        stuck = found.culprits if found.cause == "stalled GPU" else sorted(set(found.culprits) - will_end)
        nccl_has_failed = any(heartbeat.nccl_has_failed for heartbeat in found.heartbeats.values())
        verdict = Verdict(
            report=write_report(found, self._trace_of, final=True),
            speaker=speaker if found.whole_view else None,
            culprits=found.culprits[:_MOST_RANKS_LISTED],
            stuck=stuck[:_MOST_RANKS_LISTED],
            frozen=sorted((found.silent | found.stopped) - found.dead)[:_MOST_RANKS_LISTED],
            readers=len(found.answering),
            torch_dumps=nccl_has_failed and not board.link.is_stalled,  # torch asks for the dump through the store
        )
        if found.whole_view:
            board.propose(verdict)
        else:
            board.verdict = verdict

    def _give_notice(self, found: Diagnosis) -> None:
        self._gave_notice = True
        board = self._board
        # A wait that comes back, such as for each checkpoint, is told of once.
        cause = str([(rank, found.heartbeats[rank].activity) for rank in found.culprits[:_MOST_RANKS_LISTED]])
        if found.whole_view:
            if board.count(f"announced/{cause}") == 1 and cause not in self._announced:
                board.send_notice(min(found.answering), write_report(found, self._trace_of, final=False))
        elif board.rank == board.size - 1 and cause not in self._announced:
            ending.say(write_report(found, self._trace_of, final=False))
        self._announced.add(cause)

    def _trace_of(self, rank: int) -> str:
        return self._own_trace() if rank == self._board.rank else self._board.read_trace(rank)
