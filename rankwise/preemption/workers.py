"""Keeps loader workers alive through a signal that goes to the whole job.

torchrun and SLURM signal every process, and a worker's death would make its rank raise before it could save.
"""

import mmap
import multiprocessing
import os
import signal
import threading
from collections.abc import Sequence
from multiprocessing.util import register_after_fork
from typing import Any


class WorkerShield:
    """Until it is lifted, DataLoader workers that this process forks ignore these signals.

    Their DataLoader can still end them. The sender does not show when it does, as a rank may signal its own
    process group. But a DataLoader always asks its workers to finish first.
    """

    def __init__(self, signals: Sequence[int]) -> None:
        self._signals = signals
        self._is_lifted = mmap.mmap(-1, 1)  # memory that the forked workers share
        if hasattr(signal, "sigwaitinfo"):  # not on macOS or Windows
            register_after_fork(self, WorkerShield._after_fork)

    def lift(self) -> None:
        """Lets the signals end the workers again, as multiprocessing needs when the program exits."""
        self._is_lifted[0] = True

    def _after_fork(self) -> None:
        process = multiprocessing.current_process()
        is_worker = getattr(getattr(process, "_target", None), "__name__", "") == "_worker_loop"
        if is_worker and not self._is_lifted[0]:
            events = [argument for argument in vars(process)["_args"] if hasattr(argument, "is_set")]
            # A handler would not do: torch is about to install its own.
            signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)
            threading.Thread(target=self._take_signals, args=(events,), daemon=True).start()

    def _take_signals(self, finish_events: list[Any]) -> None:
        while True:
            signal.sigwaitinfo(self._signals)
            if self._is_lifted[0] or any(event.is_set() for event in finish_events):
                os._exit(0)  # as torch does when a DataLoader ends its worker
