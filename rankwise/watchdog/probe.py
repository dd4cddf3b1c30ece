"""Turns the state of this rank into beats."""

import re
import sys
import threading
from collections.abc import Callable, Mapping

import torch.distributed as dist

from rankwise.watchdog import stacks
from rankwise.watchdog.beats import Beat, Position, Wait
from rankwise.watchdog.processes import Process
from rankwise.watchdog.waits import WaitFinder, shortest_timeout

# Gloo raises plain RuntimeErrors, told apart only by the source file that they name.
_GLOO_FAILURE = re.compile(r"gloo/transport|Application timeout caused pair closure")


class Probe:
    """Watches the thread that builds it. That thread sets the attributes; the monitor's calls `beat`."""

    def __init__(self, position: Callable[[], Position], neighbours: Mapping[int, Process]) -> None:
        self.error: BaseException | None = None
        self.signalled = False
        self.left = False
        self.interval = 1.0
        self._rank, self._thread = dist.get_rank(), threading.get_ident()
        self._position, self._neighbours = position, neighbours
        self._finder = WaitFinder()
        self._last_waits: list[Wait] = []
        self._last_waited = 0.0
        self._serial = 0

    @property
    def just_timed_out(self) -> bool:
        """Whether a wait has ended in the last moments, and at its timeout."""
        return any(wait.seconds >= wait.timeout - 1.5 * self.interval for wait in self._last_waits)

    def beat(self, now: float, alert: bool) -> Beat:
        """With `alert`, some rank is in trouble: look sooner, and add the stack."""
        timeout = shortest_timeout()
        self.interval = min(1.0, max(0.05, timeout / 20))
        self._serial += 1
        states = {rank: process.state() for rank, process in self._neighbours.items()}
        beat = Beat(
            self._rank,
            self._serial,
            self.interval,
            self._position(),
            signalled=self.signalled,
            left=self.left,
            dead=[rank for rank, state in states.items() if state == "dead"],
            stopped=[rank for rank, state in states.items() if state == "stopped"],
        )
        if self.error is not None:
            beat.error, beat.lost = stacks.format_error(self.error), is_failed_collective(self.error)
            beat.waits = self._last_waits if beat.lost else []  # what it gave up on
        elif not self.left:
            frame = sys._current_frames().get(self._thread)
            beat.activity, beat.stack = stacks.activity(frame), stacks.format_stack(frame) if alert else ""
            beat.waits = self._finder.find(now, self.interval if alert else min(10, timeout / 4), frame)
            if beat.waits:
                self._last_waits, self._last_waited = beat.waits, now
            elif now - self._last_waited > 2:
                self._last_waits = []
        return beat


def is_failed_collective(error: BaseException) -> bool:
    return any(
        isinstance(link, dist.DistError) or (isinstance(link, RuntimeError) and _GLOO_FAILURE.search(str(link)))
        for link in (error, error.__cause__)
    )
