"""Keeps a bar at the foot of a terminal that all the ranks and workers of a job write to.

The bar is drawn *beneath* the cursor, which stays where the next line of text belongs. So any process can make way for
its own text without knowing whether there is a bar, or how tall it is. rich's `Live` leaves the cursor at the bar's
end instead: a line from another rank then tears the bar, and the next redraw erases that line.
"""

import logging
import os
import shutil
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, ClassVar, TextIO

from rich.console import Console
from rich.segment import Segment, Segments

from rankwise.progress.frame import Frame, Line

_DOWN = "\x1bD"  # one line, in the same column; at the foot of the screen it scrolls
_UP = "\x1b[A"
_SAVE_CURSOR, _RESTORE_CURSOR = "\x1b7", "\x1b8"
_WRAP_OFF, _WRAP_ON = "\x1b[?7l", "\x1b[?7h"
_ERASE_ONWARD = "\x1b[J"  # from the cursor to the foot of the screen

_REPAINT_SECONDS = 0.5


def is_terminal(stream: TextIO | None) -> bool:
    """Whether a stream leads to a terminal that can move its cursor."""
    can_move = os.environ.get("TERM", "").lower() not in ("dumb", "unknown")
    return can_move and not getattr(stream, "closed", False) and getattr(stream, "isatty", bool)()


class MakeWay:
    """Until it is closed, this process's prints, warnings and log records go above the bar, whichever rank draws it.

    A loader's workers do the same if they are forked in that time, so an adapter makes one before they start.
    """

    _open: ClassVar[set["MakeWay"]] = set()
    _detours: ClassVar[list["_AboveBar"]] = []

    def __init__(self) -> None:
        self._open.add(self)
        for holder, name in _outputs():
            stream = getattr(holder, name)
            if stream not in self._detours and is_terminal(stream):
                self._detours.append(_AboveBar(stream))
                _replace_stream(stream, self._detours[-1])

    def close(self) -> None:
        """The last to close gives the streams back."""
        self._open.discard(self)
        while self._detours and not self._open:
            detour = self._detours.pop()
            _replace_stream(detour, detour.stream)
            detour.flush()
            detour.has_ended = True


class Terminal:
    """Draws frames beneath the cursor of standard output."""

    drawing: ClassVar["Terminal | None"] = None  # the one of this process that has a frame on the screen

    def __init__(self) -> None:
        self._make_way = MakeWay()
        self._stream = sys.stdout.stream if isinstance(sys.stdout, _AboveBar) else sys.stdout
        self._console = Console(file=self._stream, force_terminal=True, force_jupyter=False)
        self._painting = ""  # the latest frame, with the moves of the cursor around it
        self._closed = threading.Event()
        self._repainter = threading.Thread(target=self._keep_painted, name="rankwise-bar", daemon=True)

    def show(self, frame: Frame) -> None:
        """Draws a frame in place of the last one."""
        height = max(2, shutil.get_terminal_size().lines - 2)
        lines = self._lay_out(frame)
        if len(lines) > height:  # the cursor cannot reach a line that has scrolled away
            lines[height - 1 :] = [[Segment(f"({len(lines) - height + 1} more lines)")]]
        make_room = _ERASE_ONWARD + _DOWN * len(lines) + _UP * len(lines)
        self._painting = f"{make_room}{_SAVE_CURSOR}{_WRAP_OFF}{self._render(lines)}{_RESTORE_CURSOR}{_WRAP_ON}"
        self.paint()
        if Terminal.drawing is not self:
            Terminal.drawing = self
            self._repainter.start()

    def paint(self) -> None:
        """Draws the latest frame again."""
        self._stream.write(self._painting)  # in one piece, so that no other process's text lands inside it
        self._stream.flush()

    def close(self, frame: Frame | None) -> None:
        """Leaves the last frame on the screen as ordinary text."""
        self._closed.set()
        if Terminal.drawing is self:
            Terminal.drawing = None
            self._repainter.join()
        sys.stdout.flush()
        self._make_way.close()
        if frame is not None:
            self._stream.write(f"{_ERASE_ONWARD}{self._render(self._lay_out(frame))}\n")
            self._stream.flush()

    def _lay_out(self, frame: Frame) -> list[Line]:
        width = max(2, shutil.get_terminal_size().columns - 1)  # terminals differ in how they treat the last column
        return frame.lines(width, ascii_only=not self._console.encoding.startswith("utf"))

    def _render(self, lines: list[Line]) -> str:
        segments = [segment for line in lines for segment in (Segment("\r\n"), *line)]
        with self._console.capture() as capture:
            self._console.print(Segments(segments), crop=False)
        return capture.get()

    def _keep_painted(self) -> None:
        """Brings the bar back after another process has erased it, however long a step takes."""
        # Past Python's buffer, whose lock would stay held for ever in a worker that was forked at that moment.
        with suppress(OSError, ValueError, AttributeError):
            while not self._closed.wait(_REPAINT_SECONDS):
                os.write(self._stream.fileno(), self._painting.encode(self._console.encoding, "replace"))


class _AboveBar:
    """Stands in for standard output or standard error. The text stays as it is, and on its own stream."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.has_ended = False  # then it passes text straight through, for whoever has kept hold of it
        self._unfinished_line = ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("stream"), name)

    def write(self, text: str) -> int:
        if self.has_ended:
            return self.stream.write(text)
        # Whole lines only, or two ranks' text could meet within one.
        lines, line_end, self._unfinished_line = (self._unfinished_line + text).rpartition("\n")
        self._write_above(lines + line_end)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        text, self._unfinished_line = self._unfinished_line, ""
        self._write_above(text)
        self.stream.flush()

    def _write_above(self, text: str) -> None:
        if text:
            self.stream.write(_ERASE_ONWARD + text)
            self.stream.flush()
            if (terminal := Terminal.drawing) is not None:
                terminal.paint()


def _outputs() -> Iterator[tuple[Any, str]]:
    """The attributes that hold Python's own output streams. A log handler keeps the one that it was made with."""
    yield from ((sys, "stdout"), (sys, "stderr"))
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        for handler in getattr(logger, "handlers", ()):
            if isinstance(handler, logging.StreamHandler) and "stream" in vars(handler):
                yield handler, "stream"


def _replace_stream(old: Any, new: Any) -> None:
    for holder, name in _outputs():
        if getattr(holder, name) is old:
            setattr(holder, name, new)
