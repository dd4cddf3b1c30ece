"""Jobs whose ranks may be killed or stopped. No launcher tidies up, so the ranks must end by themselves."""

import atexit
import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

import psutil
import torch

from tests.ranks import CONTEXT, free_port, torchrun_variables


@dataclass
class Outcome:
    codes: list  # None for a rank that had to be killed at the limit
    logs: list
    orphans: list

    @property
    def text(self):
        return "".join(self.logs)

    def report(self):
        """The one full report of the failure."""
        heading = "rankwise: the job has failed"
        assert self.text.count(heading) == 1, self.text
        return next(log[log.index(heading) :] for log in self.logs if heading in log)

    def failed_cleanly(self):
        assert all(code not in (0, None) for code in self.codes), (self.codes, self.text)
        assert not self.orphans
        return self.report()


def _main(function, args, variables, folder, scratch):
    os.environ.update(variables)
    os.chdir(folder)
    os.environ["TORCH_FR_DUMP_TEMP_FILE"] = f"{folder}/flight-recorder-"
    tempfile.tempdir = scratch
    os.setpgid(0, 0)  # what the rank starts can then be found after it has died
    log = os.open(f"{variables['RANK']}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    atexit._clear()
    code = 0
    # End as a script does, which multiprocessing does not.
    try:
        function(*args)
    except SystemExit as request:
        code = request.code or 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
        code = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def _survivors(groups):
    found = []
    for process in psutil.process_iter():
        try:
            if os.getpgid(process.pid) in groups and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process.pid)
        except (psutil.Error, OSError):
            continue
    return found


class Job:
    """Starts at once, so that a test can have several wait out their timeouts side by side."""

    def __init__(self, folder, function, world, *args, nodes=1):
        self.folder, port = Path(tempfile.mkdtemp(dir=folder)), free_port()
        self.scratch = tempfile.TemporaryDirectory()  # pytest's own paths are too long for a worker's socket
        each_rank = [torchrun_variables(rank, world, nodes, port) for rank in range(world)]
        self.processes = [
            CONTEXT.Process(target=_main, args=(function, args, variables, self.folder, self.scratch.name))
            for variables in each_rank
        ]
        for process in self.processes:
            process.start()

    def finish(self, limit=120):
        processes, groups = self.processes, {process.pid for process in self.processes}
        try:
            deadline = time.monotonic() + limit
            while (running := [p.sentinel for p in processes if p.is_alive()]) and time.monotonic() < deadline:
                wait(running, 1)
            codes = [process.exitcode for process in processes]
            deadline = time.monotonic() + 2
            while (orphans := _survivors(groups)) and time.monotonic() < deadline:
                time.sleep(0.05)
        finally:
            for pid in _survivors(groups):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self.scratch.cleanup()
        return Outcome(codes, [(self.folder / f"{r}.log").read_text() for r in range(len(codes))], orphans)


def run_job(folder, function, world, *args, nodes=1):
    return Job(folder, function, world, *args, nodes=nodes).finish()
