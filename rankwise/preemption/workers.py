"""Keeps loader workers alive through a signal that goes to the whole job.

torchrun and SLURM signal every process, and a worker's death would make its rank raise before it could save.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Sequence
from multiprocessing.util import register_after_fork


class WorkerShield:
    """For as long as it exists, DataLoader workers that this process forks ignore these signals from outside."""

    def __init__(self, signals: Sequence[int]) -> None:
        self._signals = signals
        if hasattr(signal, "sigwaitinfo"):  # not on macOS or Windows
            register_after_fork(self, WorkerShield._after_fork)

    def _after_fork(self) -> None:
        target = getattr(multiprocessing.current_process(), "_target", None)
        if getattr(target, "__name__", "") == "_worker_loop":
            # A handler would not do: torch is about to install its own.
            signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)
            threading.Thread(target=self._obey_only_the_rank, args=(os.getppid(),), daemon=True).start()

    def _obey_only_the_rank(self, rank_pid: int) -> None:
        while signal.sigwaitinfo(self._signals).si_pid != rank_pid:
            pass
        os._exit(0)  # as torch does when a DataLoader ends its worker
