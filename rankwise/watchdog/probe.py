"""Turns the state of this rank into heartbeats."""

import contextlib
import os
import re
import socket
import sys
import threading
from collections.abc import Callable, Mapping

import torch.distributed as dist

from rankwise.distributed import internals
from rankwise.distributed.processes import RankProcess
from rankwise.watchdog import stacks
from rankwise.watchdog.heartbeats import Heartbeat, Location, Wait, longest_interval
from rankwise.watchdog.waits import WaitFinder, shortest_timeout

# Gloo raises plain RuntimeErrors, told apart only by the source file that they name.
_GLOO_FAILURE = re.compile(r"gloo/transport|Application timeout caused pair closure")


class Probe:
    """Watches the thread that builds it. That thread sets `error` and `signalled`; the monitor's does the rest."""

    def __init__(self, world: dist.ProcessGroup, locate: Callable[[], Location]) -> None:
        self.error: BaseException | None = None
        self.signalled = False
        self.thread_id = threading.get_ident()
        self.interval = 1.0
        self.patience = 10.0  # a shorter wait is no cause for a closer look
        self._rank, self._size = world.rank(), world.size()
        self._locate = locate
        self._finder = WaitFinder(world)
        self._failed_wait: Wait | None = None
        self._has_given_up = False
        self._serial = 0

    def heartbeat(
        self, now: float, neighbours: Mapping[int, RankProcess], *, alert: bool = False, left: bool = False
    ) -> Heartbeat:
        """With `alert`, some rank is in trouble, which calls for a closer look."""
        timeout = shortest_timeout()
        self.interval = longest_interval(self._size) * min(1.0, max(0.1, timeout / 20))
        self.patience = min(10.0, timeout / 4)
        self._serial += 1
        states = {rank: process.state() for rank, process in neighbours.items()}
        heartbeat = Heartbeat(
            rank=self._rank,
            host=socket.gethostname(),
            pid=os.getpid(),
            serial=self._serial,
            interval=self.interval,
            location=self._locate(),
            signalled=self.signalled,
            nccl_has_failed=internals.nccl_has_failed(),
            left=left,
            dead=[rank for rank, state in states.items() if state == "dead"],
            stopped=[rank for rank, state in states.items() if state == "stopped"],
        )
        error, nccl_has_failed = self.error, heartbeat.nccl_has_failed
        frame = None if error or left else sys._current_frames().get(self.thread_id)
        urgent = alert or left or nccl_has_failed or error is not None
        if not self._has_given_up:  # from then on, the wait that failed is all that matters
            with contextlib.suppress(KeyError, ValueError):  # the watched thread is just opening or closing a group
                self._finder.update(now, frame, patience=self.patience, urgent=urgent)
            self._has_given_up = error is not None and is_failed_collective(error)
            self._failed_wait = self._finder.failed_wait(error, now) if error and self._has_given_up else None
        heartbeat.activity = stacks.activity(frame)
        heartbeat.finished = self._finder.finished
        heartbeat.raised = error is not None and not self._has_given_up
        if self._has_given_up:
            heartbeat.wait, heartbeat.gave_up = self._failed_wait, True
        elif error is None and not left:
            heartbeat.wait, heartbeat.gave_up = self._finder.wait, nccl_has_failed or self._finder.is_overdue
        return heartbeat

    def trace(self) -> str:
        """The traceback of this rank's exception, or else its stack."""
        if self.error is not None:
            return stacks.format_error(self.error)
        return stacks.format_stack(sys._current_frames().get(self.thread_id))


def is_failed_collective(error: BaseException) -> bool:
    for link in (error, error.__cause__):
        if isinstance(link, dist.DistError) or (isinstance(link, RuntimeError) and _GLOO_FAILURE.search(str(link))):
            return True
    return False
