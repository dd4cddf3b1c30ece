"""The one bar that every adapter feeds."""

import atexit
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rankwise.progress.frame import Frame
from rankwise.progress.notebook import Notebook, is_notebook
from rankwise.progress.tally import Tally, amount, logged_value, plain
from rankwise.progress.terminal import Terminal, is_terminal
from rankwise.state.position import StepInfo

# The pause between draws doubles from the first of these to the second. Between plain lines it goes up to `interval`.
_FIRST_REDRAW_SECONDS, _REDRAW_SECONDS = 0.1, 0.5
_FIRST_LINE_SECONDS = 1.0

_open_bars: list["Bar"] = []  # the outermost first


class Bar:
    """Shows a pass over some data, and above it the run that the pass is an epoch of. It uses no collective.

    It is drawn in place on a terminal and in a notebook, and printed as plain lines anywhere else. A bar that opens
    while another is open, such as validation's, is a row of that one until it closes.

    Args:
        tally: The pass.
        run: The run's optimizer steps, if the pass is for training.
        values: Gives the user's values by name. It is called only for a draw, as it may read a device.
        interval: The most seconds between plain lines.
        shown: Whether this rank draws. The other ranks open a bar too, which keeps their prints clear of the drawn one.
    """

    def __init__(
        self,
        tally: Tally,
        *,
        run: Tally | None = None,
        values: Callable[[], Mapping[str, Any]] = dict,
        interval: float = 30.0,
        shown: bool = True,
    ) -> None:
        if run is not None and _open_bars and _open_bars[-1].is_between_epochs:
            _open_bars[-1].close()  # that run was stopped early
        self.tally = tally
        self.run = run
        self.values = values
        self.unit = "tokens"
        self.is_between_epochs: bool = False
        self._shown = shown
        self._real = self._padded = 0.0
        self._started = time.monotonic()
        self._inner_seconds = 0.0  # spent in bars within this one, which the rates leave out
        self._working_seconds = self._stepping_seconds = 0.0  # without those: to the last batch, and to the last step
        self._inner_values: dict[str, Any] = {}
        self._outer = _open_bars[-1] if _open_bars else None
        self._display: Terminal | Notebook | None = self._outer._display if self._outer else _open_display()
        self._longest_pause = _REDRAW_SECONDS if self._display else interval
        self._pause = min(_FIRST_REDRAW_SECONDS if self._display else _FIRST_LINE_SECONDS, self._longest_pause)
        self._due = self._started + (self._pause if self._outer and not self._display else 0)
        _open_bars.append(self)

    @property
    def is_open(self) -> bool:
        """Whether it is still to be closed."""
        return self in _open_bars

    def advance(self, count: int, *, steps: int | None = None, batches: Iterable[StepInfo] = ()) -> None:
        """Moves the pass to `count` and the run to `steps`. `batches` are those of ours that have just ended."""
        now = time.monotonic()
        tally, run = self.tally, self.run
        has_moved = count != tally.count
        tally.reach(count, now)
        self._working_seconds = now - self._started - self._inner_seconds
        if run is not None and steps is not None and steps != run.count:
            run.reach(steps, now)
            self._stepping_seconds = self._working_seconds
        for batch in batches:
            self._real += batch.real_length
            self._padded += batch.padded_length
        has_own_line = self._display is None and count == tally.total  # the end of a pass is printed in any case
        if now >= self._due and has_moved and not has_own_line:
            self._draw()
            self._due = now + self._pause
            self._pause = min(2 * self._pause, self._longest_pause)

    def end_epoch(self) -> None:
        """Shows the figures of the pass that has ended. The run goes on."""
        if not self.is_between_epochs:
            self.is_between_epochs = True
            self._draw()

    def begin_epoch(self, tally: Tally) -> None:
        """Goes on to the run's next pass."""
        self.end_epoch()
        self.tally = tally
        self.is_between_epochs = False

    def close(self) -> None:
        """Shows the final figures, and closes any bar within this one."""
        if not self.is_open:
            return
        while _open_bars[-1] is not self:
            _open_bars[-1].close()
        outer, display, frame = self._outer, self._display, None
        try:
            if display is None:
                if not self.is_between_epochs:
                    self._print_line(finished=True)
            elif self._shown and outer is not None:
                outer._inner_values |= {**self._inner_values, **self.values()}
            elif self._shown and self._working_seconds:
                frame = self._frame(finished=True)
        finally:  # reading a value fails after an error on the device
            _open_bars.pop()
            if outer is None and display is not None:
                display.close(frame)
        if outer is not None:
            outer._inner_seconds += time.monotonic() - self._started
            if display is not None:
                outer._draw()

    def __enter__(self) -> "Bar":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _draw(self) -> None:
        if not (self._shown and self.is_open):
            return
        if self._display is None:
            self._print_line(finished=False)
        else:
            self._display.show(_open_bars[0]._frame(finished=False))

    def _frame(self, *, finished: bool) -> Frame:
        """This bar and those within it."""
        bars = _open_bars[_open_bars.index(self) :]
        tallies = [tally for bar in bars for tally in (bar.run, bar.tally) if tally is not None]
        # Beneath the first row, a time is worth its room only while it tells how long there is to wait.
        rows = [(tallies[0], tallies[0].timing(finished=finished))]
        for tally in tallies[1:]:
            is_awaited = not finished and tally.seconds_left()
            rows.append((tally, tally.timing(finished=False) if is_awaited else ""))
        leading = next((bar for bar in bars if bar.run is not None), self)
        values = {**leading.values(), **self._inner_values}
        for bar in bars:
            if bar is not leading:
                values |= bar.values()
        return Frame(rows, [*leading._rate(), *leading._throughput()], _named(values))

    def _print_line(self, *, finished: bool) -> None:
        tally, run = self.tally, self.run
        if not (self._shown and tally.taken):
            return
        if run is None:
            positions = [tally.position() if tally.total is not None else f"{tally.count} {tally.name}"]
            timing = tally.timing(finished=finished)
        else:
            positions = [*([tally.position()] if tally.total is not None else []), f"step {run.position()}"]
            timing = run.timing(finished=finished or run.count == run.total)
            if run.total is None and not finished and tally.seconds_left():
                timing = f"{tally.timing(finished=False)} in the epoch"
        parts = [*positions, *self._rate(), timing, *self._throughput(), *_named(self.values())]
        print(f"{tally.title}: {', '.join(parts)}", flush=True)

    def _rate(self) -> list[str]:
        tally, seconds = (self.run, self._stepping_seconds) if self.run else (self.tally, self._working_seconds)
        return [f"{amount(tally.taken / seconds)} {tally.name}/s"] if tally.taken > 0 and seconds > 0 else []

    def _throughput(self) -> list[str]:
        figures = []
        if self._real and self._working_seconds > 0:
            figures.append(f"{amount(self._real / self._working_seconds)} {plain(self.unit)}/s")
        if self._padded:
            figures.append(f"{max(0, 1 - self._real / self._padded):.1%} padding")
        return figures


def _named(values: Mapping[str, Any]) -> list[str]:
    return [f"{plain(str(name))}={logged_value(value)}" for name, value in values.items()]


def _open_display() -> Terminal | Notebook | None:
    if is_notebook():  # first, as some kernels claim to be terminals
        return Notebook()
    return Terminal() if is_terminal(sys.stdout) else None


@atexit.register
def _close_all() -> None:
    if _open_bars:
        _open_bars[0].close()


def _forget_all() -> None:
    """A forked process, such as a loader's worker, has no part in its parent's bars."""
    _open_bars.clear()
    Terminal.drawing = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)
