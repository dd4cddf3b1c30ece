"""The watchdog as its users see it."""

import atexit
import multiprocessing
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from types import TracebackType
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from rankwise.distributed.check_in import require_world
from rankwise.distributed.failure_modes import current_mode
from rankwise.distributed.groups import connect_world, uses_nccl
from rankwise.distributed.signals import Preempted, SignalListener
from rankwise.watchdog import children, ending, interrupting
from rankwise.watchdog.heartbeats import Location
from rankwise.watchdog.monitor import START, Monitor
from rankwise.watchdog.probe import is_failed_collective

_LONG_EPOCH = 10.0  # seconds; reading torch's records takes about a 400th of that


class Watchdog:
    """Names the rank that holds a job up, and ends a job that has failed.

    Every rank must start it at the same point, from the thread that trains, after the process group has
    started. It fails a job only when torch has failed a wait, as at its timeout, or when a wait needs a
    rank that has raised or died. In a job of one process it does nothing.

    Args:
        position: Says where this rank is, such as `lambda: f"step {step}"`. It is called from another
            thread. By default the watchdog counts optimizer steps.

    Example:
        with Watchdog() as watchdog:
            for epoch in range(epochs):
                train_one_epoch()
                watchdog.end_epoch()
    """

    def __init__(self, position: Callable[[], str | Location] | None = None) -> None:
        self._position = position
        self._monitor: Monitor | None = None
        self._undo: list[Callable[[], object]] = []

    def start(self) -> "Watchdog":
        """Watch until `stop`, the end of the process group or the end of the program. Every rank must call."""
        if not dist.is_initialized() and os.environ.get("WORLD_SIZE", "1") == "1":
            return self
        world = require_world(START)
        if world.size() == 1 or (self._monitor and self._monitor.is_alive()):
            return self
        self.stop()
        self._steps: Counter[int] = Counter()
        self._epochs, self._epoch_began = 0, time.time()
        self._pid = os.getpid()
        connect_world(START)
        self._monitor = Monitor(world, self._locate, current_mode())
        self._monitor.start()

        if self._position is None:
            self._undo.append(register_optimizer_step_post_hook(torch.compiler.disable(self._count)).remove)
        if current_mode() == "raise" and uses_nccl():
            hook = torch.compiler.disable(interrupting.wait_for_gradients)
            self._undo.append(register_optimizer_step_pre_hook(hook).remove)
        self._hear_exceptions()
        self.hear_sigterm()
        atexit.register(self._at_exit)
        self._undo.append(lambda: atexit.unregister(self._at_exit))
        if multiprocessing.parent_process() is not None:
            # A child of multiprocessing, as under "ddp_spawn", may run neither of those two hooks.
            self._undo.append(children.call_at_end(self._at_exit))
        return self

    def stop(self) -> None:
        """Stop watching on this rank. The others need not call at the same time."""
        monitor, self._monitor = self._monitor, None
        if monitor is None or os.getpid() != self._pid:
            return
        monitor.asked_to_leave = True
        monitor.wake()
        monitor.released.wait()  # if the job is being ended, this thread must not get to exit with 0
        if not monitor.is_ending_process:
            monitor.join()
        while self._undo:
            self._undo.pop()()

    def fail(self, error: BaseException) -> None:
        """Tell the job that this rank has raised, and stop. `with` and uncaught exceptions do this for you.

        Waits a few seconds at most to learn whether the others raised too. If the job has failed, the
        process ends, or in the "raise" mode a failed collective's error gains the report.
        """
        monitor = self._monitor
        if monitor is None or os.getpid() != self._pid:
            return
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        is_preemption = isinstance(error, Preempted) or isinstance(error.__cause__, Preempted)
        if not is_clean_exit and not is_preemption and not isinstance(error, KeyboardInterrupt | GeneratorExit):
            monitor.probe.error = error
            monitor.wake()
            monitor.released.wait()
        self.stop()
        verdict = monitor.verdict
        if verdict is not None and not monitor.is_ending_process:
            atexit.register(ending.kill_ranks, verdict.stuck, monitor.neighbours)
            if is_failed_collective(error) and verdict.report not in str(error):
                error.args = (f"{verdict.report}\n{error}",)

    def end_epoch(self, epoch: int | None = None) -> None:
        """Have rank 0 print a line if one rank was steadily slower. Every rank should call; none waits."""
        monitor = self._monitor
        if monitor is None:
            return
        self._epochs += 1
        began, self._epoch_began = self._epoch_began, time.time()
        # Of short epochs only the 1st, 2nd, 4th and so on are looked at, to keep the cost down.
        if self._epoch_began - began >= _LONG_EPOCH or self._epochs.bit_count() == 1:
            monitor.stragglers.end_epoch(self._epochs - 1 if epoch is None else epoch, began=began)
            monitor.wake()

    def hear_sigterm(self) -> None:
        """Note SIGTERM before the present handler runs. Call again after installing another handler.

        Without a handler none is added, since SIGTERM would then no longer end a blocked process.
        """
        monitor = self._monitor
        handler = signal.getsignal(signal.SIGTERM)
        if monitor is None or not callable(handler) or isinstance(handler, SignalListener):
            return

        def note(_number: int) -> None:
            monitor.probe.signalled = True
            monitor.wake()

        self._undo.append(SignalListener(signal.SIGTERM, note).remove)

    def __enter__(self) -> "Watchdog":
        return self.start()

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is None:
            self.stop()
        else:
            self.fail(error)

    def _at_exit(self) -> None:
        monitor, error = self._monitor, sys.exc_info()[1]
        if isinstance(error, SystemExit) and error.code and error.__context__:
            error = error.__context__  # torch.multiprocessing turns an exception into an exit
        self.__exit__(None, error, None)
        if monitor is not None and monitor.verdict is not None and error is not None:
            ending.kill_ranks(monitor.verdict.stuck, monitor.neighbours)

    def _hear_exceptions(self) -> None:
        previous = sys.excepthook

        def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
            self.fail(error)
            previous(kind, error, traceback)

        def remove() -> None:
            if sys.excepthook is hook:
                sys.excepthook = previous

        sys.excepthook = hook
        self._undo.append(remove)

    def _count(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._steps[id(optimizer)] += 1

    def _locate(self) -> Location:
        if self._position is None:
            step = f"step {max(list(self._steps.values()), default=0)}"
            return Location(f"epoch {self._epochs}, {step}" if self._epochs else step)
        try:
            position = self._position()
        except Exception as error:  # it reads state that the training thread may not have set yet
            position = f"an unknown step ({error!r})"
        return position if isinstance(position, Location) else Location(str(position)[:200])
