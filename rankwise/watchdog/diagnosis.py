"""From the ranks' heartbeats to who holds the job up, and whether it can still go on. No I/O.

A wait leads to the ranks that have not joined it, and their own waits lead further. The culprits are the
ranks at which that trail ends.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple

from rankwise.watchdog.heartbeats import Heartbeat, Wait
from rankwise.watchdog.stacks import BACKWARD

Cause = Literal["late", "short epoch", "other call", "stalled GPU", "deadlock", "unknown"]

NOTICE_AFTER = 60.0  # seconds, or half the timeout if that is less
# Collectives in which every member gives a tensor of one shape.
_SAME_SHAPE = ("all_reduce", "broadcast")


class Blame(NamedTuple):
    cause: Cause
    culprits: list[int]


class Diagnosis:
    """`heartbeats` holds every rank, unless the store is out of reach. Ranks that it lacks are never blamed."""

    def __init__(self, heartbeats: Mapping[int, Heartbeat], *, whole_view: bool = True) -> None:
        self.heartbeats, self.whole_view = heartbeats, whole_view
        self.left = self._ranks_where(lambda heartbeat: heartbeat.left)
        self.raised = self._ranks_where(lambda heartbeat: heartbeat.raised)
        self.gave_up = self._ranks_where(lambda heartbeat: heartbeat.gave_up)
        self.signalled = self._ranks_where(lambda heartbeat: heartbeat.signalled)
        self.silent = self._ranks_where(lambda heartbeat: heartbeat.is_silent) - self.left

        witnesses = [heartbeat for heartbeat in heartbeats.values() if not heartbeat.is_silent]
        self.dead = {rank for witness in witnesses for rank in witness.dead} & set(heartbeats)
        self.stopped = {rank for witness in witnesses for rank in witness.stopped} & set(heartbeats)
        self.answering = set(heartbeats) - self.left - self.silent - self.dead - self.stopped
        # A rank that stopped its watchdog before it ended had simply finished.
        self.vanished = self.dead - (self.left - self.raised)

        out_of_action = (self.left | self.dead | self.stopped) - self.gave_up
        self.waits = {
            rank: heartbeat.wait
            for rank, heartbeat in heartbeats.items()
            if heartbeat.wait and rank not in out_of_action
        }
        self._members: dict[str, set[int]] = defaultdict(set)
        for rank, heartbeat in heartbeats.items():
            for group in heartbeat.finished:
                self._members[group].add(rank)
        self._absent_from_collective: dict[tuple[str, int], frozenset[int]] = {}

        self.short_epoch = self._with_a_short_epoch()
        self.waiting_long = self._waiting(lambda wait: wait.seconds >= min(NOTICE_AFTER, wait.timeout / 2))
        self.waiting_for_raised = self._waiting_for(self.raised - self.left)
        self.waiting_for_vanished = {
            rank for rank in self.answering & set(self.waits) if self._only_lacks_vanished(rank)
        }

        troubled = self.gave_up or self.waiting_for_raised or self.waiting_for_vanished or self.waiting_long
        self.involved = self._follow_waits(troubled or self.signalled & set(self.waits))
        if not whole_view:  # the store is out of reach because of its host, whatever this rank waits in
            self.involved |= self.silent | self.stopped
        self.cause, self.culprits = self._blame()

    @property
    def is_certain(self) -> bool:
        """Whether the culprits have failed outright, so that fresher heartbeats could not change the blame."""
        return self.cause == "late" and set(self.culprits) <= self.raised | self.vanished

    @property
    def is_tangled_by_a_signal(self) -> bool:
        """Whether a SIGTERM handler has put the ranks in calls that cannot match, as Lightning's broadcast can."""
        stalled = [rank for rank in self.involved if rank in self.waits and not self._absent(rank)]
        return bool(self.signalled.intersection(stalled) and self._in_another_call(stalled))

    def _ranks_where(self, condition: Callable[[Heartbeat], bool]) -> set[int]:
        return {rank for rank, heartbeat in self.heartbeats.items() if condition(heartbeat)}

    def _waiting(self, condition: Callable[[Wait], bool]) -> set[int]:
        return {rank for rank, wait in self.waits.items() if rank in self.answering and condition(wait)}

    def _waiting_for(self, ranks: set[int]) -> set[int]:
        return {rank for rank in self.answering & set(self.waits) if not ranks.isdisjoint(self._absent(rank))}

    def _with_a_short_epoch(self) -> set[int]:
        locations = [heartbeat.location for heartbeat in self.heartbeats.values()]
        longest = max(location.epoch_length or location.batch or 0 for location in locations)
        return self._ranks_where(lambda heartbeat: (heartbeat.location.epoch_length or longest) < longest)

    def _absent(self, rank: int) -> frozenset[int]:
        """The ranks that `rank` waits for, since they have not joined its wait."""
        wait = self.waits[rank]
        if wait.peers is not None:
            known_peers = [peer for peer in wait.peers if peer in self.heartbeats]
            return frozenset(peer for peer in known_peers if not self._is_in_transfer_with(peer, rank))
        key = wait.group, wait.number
        if key not in self._absent_from_collective:
            members = self._members[wait.group]
            self._absent_from_collective[key] = frozenset(m for m in members if not self._has_joined(m, wait))
        return self._absent_from_collective[key]

    def _has_joined(self, rank: int, collective: Wait) -> bool:
        # Numbers decide, not steps or stacks: a CPU runs ahead of its GPU.
        own = self.waits.get(rank)
        if own and own.peers is None and own.group == collective.group:
            return own.number >= collective.number
        return self.heartbeats[rank].finished[collective.group] >= collective.number

    def _is_in_transfer_with(self, peer: int, rank: int) -> bool:
        theirs, ours = self.waits.get(peer), self.waits[rank]
        if theirs is None or theirs.group != ours.group or rank not in (theirs.peers or ()):
            return False
        return {theirs.operation, ours.operation} not in ({"send"}, {"recv"})

    def _only_lacks_vanished(self, rank: int) -> bool:
        """Whether a wait is stuck on ranks whose process has gone.

        Such a rank may have done its part and exited with 0 since its last heartbeat. So the wait is stuck
        only if it goes on although every other rank has joined it.
        """
        wait = self.waits[rank]
        if wait.is_rooted and (wait.backend == "gloo" or not self.whole_view):
            return False  # the others' part may take long; if gloo needs the rank, it raises by itself
        absent = self._absent(rank)
        return bool(absent) and absent <= self.vanished

    def _follow_waits(self, first_ranks: Iterable[int]) -> set[int]:
        """These ranks, and all that they wait for or with, directly or through others."""
        waiting_together = defaultdict(list)
        for rank, wait in self.waits.items():
            waiting_together[_identity(rank, wait)].append(rank)
        reached = set(first_ranks)
        unvisited = list(reached)
        while unvisited:
            rank = unvisited.pop()
            if rank not in self.waits:
                continue
            wait = self.waits[rank]
            if companions := waiting_together.pop(_identity(rank, wait), None):  # each wait is followed once
                peers = {peer for peer in wait.peers or () if peer in self.heartbeats}
                new_ranks = (self._absent(rank) | peers | set(companions)) - reached
                reached |= new_ranks
                unvisited += new_ranks
        return reached

    def _blame(self) -> Blame:
        if not self.involved:
            return Blame("unknown", [])
        cause, culprits = self._end_of_the_trail()
        # These two explain the others: a call that does not match can even crash gloo.
        suspects = culprits if cause == "late" and not culprits <= self.vanished else self.involved
        if not culprits & self.raised:
            if self.short_epoch & suspects:
                return Blame("short epoch", sorted(self.short_epoch))
            if self.signalled & suspects and self.signalled != set(self.heartbeats):
                return Blame("late", sorted(self.signalled & suspects))
        return Blame(cause, sorted(culprits))

    def _end_of_the_trail(self) -> tuple[Cause, set[int]]:
        busy_elsewhere = self.involved - set(self.waits) - self.gave_up
        if busy_elsewhere:
            # A rank that will never come outweighs one that is only on its way.
            never_coming = [busy_elsewhere & ranks for ranks in (self.raised, self.vanished, self.left)]
            return "late", next(filter(None, never_coming), busy_elsewhere)
        # A failure can cut a collective off before anyone has seen which one it was.
        if self.gave_up and (failed := self.raised or self.vanished - self.gave_up):
            return "late", failed
        if unresponsive := self.involved & self.silent - self.gave_up:
            return "late", unresponsive
        stalled = [rank for rank in self.involved if rank not in self.waits or not self._absent(rank)]
        if not stalled:
            return "deadlock", self.involved
        return self._among_stalled(stalled)

    def _among_stalled(self, stalled: list[int]) -> tuple[Cause, set[int]]:
        """The ranks are in waits that nobody is missing from."""
        waits = {rank: self.waits[rank] for rank in stalled if rank in self.waits}
        if astray := self._in_another_call(list(waits)):
            return "other call", astray
        not_started = {rank for rank, wait in waits.items() if not wait.started}
        if not_started and len(not_started) < len(waits):
            return "stalled GPU", not_started
        # Torch keeps no record of some waits. If just one rank is not waiting, it is the one that is late.
        was_seen = any(wait.seconds for wait in waits.values())
        others = set(self.heartbeats) - self.gave_up
        if self.gave_up and self.whole_view and not was_seen and len(others) == 1:
            return "late", others
        return "unknown", set()

    def _in_another_call(self, ranks: list[int]) -> set[int]:
        """Ranks whose call differs from that of the others in their collective. The fewer, or those not training."""
        calls_by_collective: dict[tuple[str, int], dict[int, tuple[str, str]]] = defaultdict(dict)
        for rank in ranks:
            wait = self.waits[rank]
            if wait.peers is None:
                shape = wait.shape if wait.operation in _SAME_SHAPE else ""
                calls_by_collective[wait.group, wait.number][rank] = wait.operation, shape
        astray: set[int] = set()
        for calls in calls_by_collective.values():
            counts = Counter(calls.values())
            training = {call for rank, call in calls.items() if self.heartbeats[rank].activity == BACKWARD}
            weights = {call: (call in training, count) for call, count in counts.items()}
            usual = [call for call in counts if weights[call] == max(weights.values())]
            if len(usual) > 1:
                astray.update(calls)  # a tie does not tell who erred
            else:
                astray.update(rank for rank, call in calls.items() if call != usual[0])
        return astray


def _identity(rank: int, wait: Wait) -> tuple[object, ...]:
    """The same for all ranks in one collective."""
    return (wait.group, wait.number) if wait.peers is None else (rank,)
