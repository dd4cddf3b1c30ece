"""Ends this rank of a failed job, and whatever near it could not end by itself."""

import contextlib
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NoReturn

from rankwise.watchdog.beats import Verdict
from rankwise.watchdog.board import Board
from rankwise.watchdog.processes import Process, kill_helpers, kill_rank

_LAST_WORDS = 3.0  # seconds for the handlers of a rank that raised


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


def start_deadline() -> None:
    """Exit soon in any case: even printing can block, on a pipe that nobody reads."""
    timer = threading.Timer(6, os._exit, [1])
    timer.name, timer.daemon = "rankwise-deadline", True
    timer.start()


def kill_stuck(ranks: list[int], neighbours: Mapping[int, Process]) -> None:
    for rank in set(ranks) & set(neighbours):
        kill_rank(neighbours[rank], [Process.current(), *neighbours.values()])


def end_process(
    verdict: Verdict, board: Board, neighbours: Mapping[int, Process], unwind: Callable[[], None] | None
) -> NoReturn:
    """Exit with status 1. With `unwind`, first let this rank's own exception reach its handlers."""
    me = Process.current()
    if unwind is None:
        kill_helpers(me, neighbours.values())
    # The first exit makes the launcher kill the rest, and may take the store along: all must be ready.
    board.wait_for_count("ended", board.size - len(verdict.absent), 2.5)
    time.sleep(0.1 if board.in_reach else 1)  # for the others to see that count, or to decide as this one did
    if unwind is not None:
        unwind()
        time.sleep(_LAST_WORDS)
        kill_helpers(me, neighbours.values())
    kill_stuck(verdict.absent, neighbours)
    if board.rank not in verdict.culprits:
        # Launchers blame the rank that exits first.
        nearby = [neighbours[rank] for rank in verdict.culprits if rank in neighbours]
        deadline = time.monotonic() + _LAST_WORDS
        while any(process.state() != "dead" for process in nearby) and time.monotonic() < deadline:
            time.sleep(0.02)
        time.sleep(0.2)
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(1)
