"""Ends this rank of a failed job, and the ranks near it that could not end by themselves."""

import contextlib
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NoReturn

from rankwise.distributed import internals
from rankwise.distributed.failure_modes import DUMP_WAIT, is_on
from rankwise.distributed.processes import RankProcess
from rankwise.watchdog.board import Board
from rankwise.watchdog.heartbeats import Verdict, longest_interval

_HANDLER_SECONDS = 3.0  # for the handlers of a rank that raised
_ENDING_SECONDS = 7.0


def say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # a closed pipe must not keep the job alive
        sys.stderr.write(f"\n{text}\n")
        sys.stderr.flush()


def first_on_host(name: str) -> bool:
    try:
        Path(tempfile.gettempdir(), name).touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


def start_deadline(verdict: Verdict) -> None:
    """Exit soon in any case: even printing can block, on a pipe that nobody reads."""
    timer = threading.Timer(_ENDING_SECONDS + _dump_seconds(verdict), os._exit, [1])
    timer.name, timer.daemon = "rankwise-deadline", True
    timer.start()


def kill_ranks(ranks: list[int], neighbours: Mapping[int, RankProcess]) -> None:
    for rank in set(ranks) & set(neighbours):
        neighbours[rank].kill()


def end_process(
    verdict: Verdict,
    board: Board,
    neighbours: Mapping[int, RankProcess],
    *,
    started_at: float,
    unwind: Callable[[], None] | None = None,
) -> NoReturn:
    """Exit with status 1. With `unwind`, first let this rank's own exception reach its handlers."""
    dump_deadline = time.monotonic() + _dump_seconds(verdict)
    if _dump_seconds(verdict) and any(map(internals.nccl_backend, internals.open_groups())):
        _wait_for_dump(board.rank, started_at, dump_deadline)
    # The first exit makes the launcher kill the rest, and may take the store along: all must be ready.
    patience = max(0, dump_deadline - time.monotonic()) + 2.5 * longest_interval(board.size)
    board.wait_for_count("ready to end", verdict.readers, patience)
    time.sleep(0.1 if board.in_reach else 1)  # for the others to see that count, or to decide as this one did
    if unwind is not None:
        unwind()
        time.sleep(_HANDLER_SECONDS)
    kill_ranks(verdict.frozen, neighbours)
    if board.rank not in verdict.culprits:
        _let_go_first([neighbours[rank] for rank in verdict.culprits if rank in neighbours])
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    RankProcess.current().kill_loader_workers()
    os._exit(1)


def _let_go_first(culprits: list[RankProcess]) -> None:
    """Launchers blame the rank that exits first."""
    deadline = time.monotonic() + _HANDLER_SECONDS
    while any(process.state() != "dead" for process in culprits) and time.monotonic() < deadline:
        time.sleep(0.05)
    time.sleep(0.2)


def _dump_seconds(verdict: Verdict) -> float:
    """How long torch itself would wait for the ranks to write their flight recorders."""
    if not verdict.torch_dumps or not is_on("TORCH_NCCL_DUMP_ON_TIMEOUT", default=True):
        return 0
    return 4 * int(os.environ.get(DUMP_WAIT, 15_000)) / 1000


def _wait_for_dump(rank: int, started_at: float, deadline: float) -> None:
    cache = os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")
    default = os.environ.get("TORCH_NCCL_DEBUG_INFO_TEMP_FILE", f"{cache}/torch/comm_lib_trace_rank_")
    path = Path(f"{os.environ.get('TORCH_FR_DUMP_TEMP_FILE', default)}{rank}")
    size = 0
    while time.monotonic() < deadline:
        time.sleep(0.2)
        with contextlib.suppress(OSError):
            status = path.stat()
            if status.st_mtime >= started_at and 0 < status.st_size == size:  # it has stopped growing
                return
            size = status.st_size
