"""A real pseudo-terminal for the ranks of a job, and an emulator that says what a person would see on it."""

import fcntl
import os
import pty
import struct
import sys
import termios
import threading

import pyte

from tests.ranks import run_ranks

SNAPSHOT = "\x1b]snapshot\x07"  # terminals ignore it


def snapshot():
    """Call in a job, to keep the screen as it is now."""
    os.write(1, SNAPSHOT.encode())


def _on_terminal(path, function, args):
    os.environ.pop("NO_COLOR", None)
    os.environ.update(TERM="xterm-256color", COLUMNS="", LINES="")
    terminal = os.open(path, os.O_WRONLY | os.O_NOCTTY)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(terminal, descriptor)
        stream = open(descriptor, "w", buffering=1, encoding="utf-8", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
    return function(*args)


def record(function, *args, world=1, columns=80, rows=24):
    """All that `function(*args)` writes to a terminal that its ranks share."""
    reader, writer = pty.openpty()
    fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
    written = bytearray()

    def read():
        while not written.endswith(b"\0"):
            written.extend(os.read(reader, 65536))

    reading = threading.Thread(target=read)
    reading.start()
    try:
        run_ranks(_on_terminal, world, os.ttyname(writer), function, args, init=False)
    finally:
        os.write(writer, b"\0")
        reading.join()
        os.close(reader)
        os.close(writer)
    return written[:-1].decode()


def screens(function, *args, world=1, columns=80, rows=24):
    """The lines that are not blank, with those that have scrolled away: at each `snapshot`, and at the end."""
    screen = pyte.HistoryScreen(columns, rows, history=10_000)
    stream, seen = pyte.Stream(screen), []
    for part in record(function, *args, world=world, columns=columns, rows=rows).split(SNAPSHOT):
        stream.feed(part)
        scrolled = ["".join(line[column].data for column in range(columns)) for line in screen.history.top]
        seen.append([line.rstrip() for line in (*scrolled, *screen.display) if line.strip()])
    return seen
