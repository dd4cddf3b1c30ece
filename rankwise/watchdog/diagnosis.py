"""From the ranks' beats to who holds the job up, and whether it can still go on. No I/O."""

from collections import Counter
from collections.abc import Iterable, Mapping

from rankwise.watchdog.beats import Beat, Wait
from rankwise.watchdog.stacks import BACKWARD

NOTICE_AFTER = 60.0  # seconds, or half the timeout if that is less
_SURE_AFTER = 1.0  # a collective that a rank finished before it ended has long ended for the others too
_SIGTERM_GRACE = 4.0


class Diagnosis:
    """`beats` may lack ranks, when the store is out of reach; those are never blamed."""

    def __init__(self, beats: Mapping[int, Beat]) -> None:
        self.beats = beats
        fresh = [beat for beat in beats.values() if not beat.silent]
        self.dead = {rank for beat in fresh for rank in beat.dead}
        self.stopped = {rank for beat in fresh for rank in beat.stopped}
        self.answering = {beat.rank for beat in fresh if not beat.left} - self.dead - self.stopped
        self.lost = self._where("lost")
        self.signalled = self._where("signalled")
        self.raised = self._where("error") - self.lost
        self.waits = {r: beats[r].waits for r in sorted(self.answering | self.lost) if beats[r].waits}
        self.short_epoch = self._short_epoch()
        self.kind, culprits = self._blame()
        self.culprits = sorted(culprits)

    @property
    def overdue(self) -> bool:
        return any(wait.overdue for wait in self._all_waits())

    @property
    def worth_a_notice(self) -> bool:
        return any(wait.seconds >= min(NOTICE_AFTER, wait.timeout / 2) for wait in self._all_waits())

    @property
    def hopeless(self) -> bool:
        """The job cannot go on, however long it is given, and the cause is certain."""
        ended = self.dead | self.raised
        if any(wait.seconds >= _SURE_AFTER and ended & set(wait.members) for wait in self._all_waits()):
            return True
        if self.lost and ended - self.lost:
            return True
        # While any rank still works, it may be saving the checkpoint that the signal asked for.
        blocked = {r for r, waits in self.waits.items() if max(w.seconds for w in waits) >= _SIGTERM_GRACE}
        working = set(self.beats) - self._where("left") - blocked
        return bool(self.signalled & blocked) and not working

    def _where(self, attribute: str) -> set[int]:
        return {rank for rank, beat in self.beats.items() if getattr(beat, attribute)}

    def _all_waits(self) -> list[Wait]:
        return [wait for waits in self.waits.values() for wait in waits]

    def _missing(self) -> set[int]:
        """Ranks that have not joined a collective that another rank is in."""
        if self.lost - set(self.waits):
            return set(self.beats)  # the collective failed before it was seen, so anyone may be missing
        members = {wait.group: wait.members for wait in self._all_waits()}
        joined = {(wait.group, rank) for rank, waits in self.waits.items() for wait in waits}
        absent = {rank for group, ranks in members.items() for rank in ranks if (group, rank) not in joined}
        return absent & set(self.beats)

    def _short_epoch(self) -> set[int]:
        positions = {rank: beat.position for rank, beat in self.beats.items()}
        longest = max(position.epoch_length or position.batch or 0 for position in positions.values())
        return {rank for rank, p in positions.items() if p.epoch_length is not None and p.epoch_length < longest}

    def _blame(self) -> tuple[str, Iterable[int]]:
        missing = self._missing()
        idle = missing - set(self.waits)
        died = self.dead - self._where("left") - self.lost
        for kind, ranks in (
            ("late", idle & self.raised),
            # Collectives of different sizes can crash gloo, so a death may be an effect of these two.
            ("short", self.short_epoch if (idle - self.lost <= died or self.short_epoch & idle) else set()),
            ("late", idle & died),
            ("late", idle & self.dead - self.lost),
            ("late", self.signalled if idle <= self.signalled | self.lost else set()),
            ("late", idle - self.lost),
            ("late", idle if self.waits else set()),
            ("deadlock", missing if self.waits else set()),
            ("astray", self._out_of_step()),
        ):
            if ranks:
                return kind, ranks
        return "unknown", ()

    def _out_of_step(self) -> set[int]:
        """All ranks wait on one group, but not in the same call. The fewer, or those not training, erred."""
        calls = {r: (waits[0].operation, self.beats[r].position.text) for r, waits in self.waits.items()}
        counts = Counter(calls.values())
        training = {calls[rank] for rank in calls if self.beats[rank].activity == BACKWARD}
        usual = max(counts, key=lambda call: (call in training, counts[call]), default=None)
        return {rank for rank, call in calls.items() if call != usual}
