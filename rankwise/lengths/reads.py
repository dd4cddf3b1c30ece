"""Watch some examples being measured, to learn whether they come from files, which no hash of memory covers."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from rankwise.lengths.fingerprint import INSTALLED
from rankwise.lengths.workers import join_chunks, measure

# Linux counts each thread's reads here. psutil has only the process's count, which a logger's thread adds to.
_READ_COUNTERS = "/proc/thread-self/io"
_watchers: list[list[str]] = []  # each collects the data files that Python opens


def reads_files(dataset: Any, length: Callable[[Any], Any], indices: Sequence[int], workers: int) -> bool:
    """Whether measuring opens a data file in Python, or usually reads or names one in any other way."""

    def watch(index: int) -> tuple[int, int]:
        _watch_opens()
        opened: list[str] = []
        _watchers.append(opened)
        try:
            reads_before = _reads_so_far()
            example = dataset[index]
            length(example)
            has_read = _reads_so_far() > reads_before + 1  # asking is itself one read
        finally:
            _watchers.pop()
        is_a_file = isinstance(example, (str, os.PathLike)) and os.path.isfile(example)
        return len(opened), int(has_read or is_a_file)

    opens, reads = join_chunks(list(measure(range(len(dataset)), watch, indices, workers))).T
    # A few examples read without touching data: the first may import a module or start a library's threads.
    return bool(opens.any() or np.count_nonzero(reads) > max(1, len(indices) // 4))


@cache
def _watch_opens() -> None:
    """Python cannot remove an audit hook, so this one is added once and is idle while nothing watches."""

    def note_open(event: str, arguments: tuple[Any, ...]) -> None:
        if _watchers and event == "open" and not isinstance(arguments[0], int):
            path, is_read = os.fsdecode(arguments[0]), not arguments[2] & os.O_WRONLY
            is_code = path.endswith((".py", ".pyc")) or INSTALLED.search(path)
            is_system = path.startswith(("/proc/", "/sys/", "/etc/", "/usr/share/"))
            if is_read and not is_code and not is_system and os.path.isfile(path):
                _watchers[-1].append(path)

    sys.addaudithook(note_open)


def _reads_so_far() -> int:
    if not os.path.exists(_READ_COUNTERS):
        return 0
    with open(_READ_COUNTERS, "rb", buffering=0) as counters:
        return int(counters.read(1024).partition(b"syscr:")[2].split()[0])
