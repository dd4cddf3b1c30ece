"""The job's processes on this host, as /proc shows them. Without /proc, none is seen or ended."""

import contextlib
import os
import signal
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Status(NamedTuple):
    state: str
    parent: int
    session: int
    started: int


class Process(NamedTuple):
    host: str
    pid: int
    namespace: str  # two containers can share a host name, and still mean different processes by one pid
    started: int  # tells this process from a later one with its pid

    @classmethod
    def current(cls) -> "Process":
        namespace, status = "", _status(os.getpid())
        with contextlib.suppress(OSError):
            if os.readlink("/proc/self") == str(os.getpid()):
                boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
                namespace = f"{boot} {os.readlink('/proc/self/ns/pid')}"
        return cls(socket.gethostname(), os.getpid(), namespace, status.started if status else 0)

    def can_see(self, other: "Process") -> bool:
        return bool(self.namespace) and self.namespace == other.namespace

    def state(self) -> str:
        """One of "dead", "stopped" and "alive", for a process that this one can see."""
        status = _status(self.pid)
        if status is None or status.started != self.started or status.state in "ZX":
            return "dead"
        return "stopped" if status.state == "T" else "alive"


def kill_helpers(process: Process, ranks: Iterable[Process]) -> None:
    """End a rank's descendants, such as loader workers. Other ranks and detached services are left."""
    if not process.namespace or process.state() == "dead":
        return
    table = {int(name): status for name in os.listdir("/proc") if name.isdigit() and (status := _status(int(name)))}
    spared, family = {rank.pid for rank in ranks}, [process.pid]
    for parent in family:
        family += [
            pid
            for pid, status in table.items()
            if status.parent == parent and status.session == table[parent].session and pid not in spared
        ]
    for pid in family[1:]:
        _kill(pid)


def kill_rank(process: Process, ranks: Iterable[Process]) -> None:
    kill_helpers(process, ranks)
    if process.state() != "dead":
        _kill(process.pid)


def _kill(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, signal.SIGKILL)


def _status(pid: int) -> Status | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()  # the name before it may hold anything
        return Status(fields[0].decode(), int(fields[1]), int(fields[3]), int(fields[19]))
    except (OSError, IndexError):
        return None
