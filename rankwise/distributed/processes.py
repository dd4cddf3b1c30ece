"""The job's processes on this host."""

import contextlib
import os
import socket
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

_LOADER_WORKER = "pt_data_worker"  # the name that torch gives a DataLoader's worker process


class RankProcess(NamedTuple):
    pid: int
    started: float  # tells this process from a later one with its pid

    @classmethod
    def current(cls) -> "RankProcess":
        return cls(os.getpid(), _started(psutil.Process()))

    def state(self) -> Literal["alive", "stopped", "dead"]:
        try:
            process = psutil.Process(self.pid)
            status, is_another = process.status(), abs(_started(process) - self.started) > 2
        except psutil.NoSuchProcess:
            return "dead"
        except psutil.AccessDenied:
            return "alive"
        if is_another or status in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD):
            return "dead"
        return "stopped" if status == psutil.STATUS_STOPPED else "alive"

    def kill_loader_workers(self) -> None:
        """Every other child is the user's own, such as a log filter or an uploader, and is left alone."""
        if self.state() == "dead":
            return
        with contextlib.suppress(psutil.Error):
            for worker in _loader_workers(psutil.Process(self.pid)):
                with contextlib.suppress(psutil.Error):
                    worker.kill()

    def kill(self) -> None:
        """End the rank and its loader workers."""
        self.kill_loader_workers()
        if self.state() != "dead":
            with contextlib.suppress(psutil.Error):
                psutil.Process(self.pid).kill()


def pid_space() -> str:
    """The same for processes that mean the same process by a pid. Two containers may share a host name."""
    try:
        if os.readlink("/proc/self") == str(os.getpid()):
            boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            return f"{boot_id} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        pass
    return f"{socket.gethostname()} {os.getpid()} {os.urandom(8).hex()}"  # unknown, so shared with no one


def _started(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()  # unlike either alone, this holds when the clock is set


def _loader_workers(parent: psutil.Process) -> list[psutil.Process]:
    workers = []
    for child in parent.children():
        with contextlib.suppress(psutil.Error):
            if child.name() == _LOADER_WORKER:
                workers.append(child)
            elif "multiprocessing.forkserver" in " ".join(child.cmdline()):
                workers += [process for process in child.children() if process.name() == _LOADER_WORKER]
    return workers
