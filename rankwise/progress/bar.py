"""A tqdm bar on a terminal, and plain lines anywhere else."""

import shutil
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from tqdm import tqdm

from rankwise.progress.tally import Tally, plain

_REDRAW_SECONDS = 0.2
_LEAST_BAR_WIDTH = 10
# Our text goes in as the unit, which tqdm prints as it is.
_WITH_BAR = "{desc}: {percentage:3.0f}%|{bar}| {unit}"
_TEXT_ONLY = "{desc}: {unit}"


class Bar:
    """Counts steps from `initial`. It uses no collective, and calls `metrics` only when it draws.

    Off a terminal, the pause between lines doubles from one second up to `interval`. A `minor` bar, such as
    validation's within an epoch, leaves the terminal when done and prints no line for its first step.
    """

    def __init__(
        self,
        description: str,
        total: int | None,
        initial: int = 0,
        *,
        metrics: Callable[[], Mapping[str, Any]] = dict,
        interval: float = 30.0,
        step_name: str = "steps",
        shown: bool = True,
        minor: bool = False,
    ) -> None:
        self.tally = Tally(total, initial, step_name=step_name)
        self.description = plain(description)
        self.shown = shown
        self._metrics = metrics
        self._interval = interval
        self._minor = minor
        self._terminal = sys.stdout.isatty()
        self._tqdm: Any = None
        self._pause = _REDRAW_SECONDS if self._terminal else min(1.0, interval)
        self._started = time.monotonic()
        self._due = self._started + (self._pause if minor and not self._terminal else 0)

    def begin(self, total: int | None, initial: int) -> None:
        """Sets what only the first batch can tell, and leaves the wait for that batch out of the rates."""
        self.tally.total = total
        self.tally.count = initial
        self._started = time.monotonic()

    def update(self, *, steps: int = 1, real: float = 0, padded: float = 0) -> None:
        """Counts finished steps, with their real and padded length over all ranks if known."""
        tally = self.tally
        now = time.monotonic()
        tally.count += steps
        tally.taken += steps
        tally.seconds = now - self._started
        tally.real += real
        tally.padded += padded
        close_prints_it = not self._terminal and tally.count == tally.total
        if steps and now >= self._due and not close_prints_it:
            self._draw(finished=False)
            self._due = now + self._pause
            if not self._terminal:
                self._pause = min(2 * self._pause, self._interval)

    def close(self) -> None:
        """Shows the final figures."""
        if self.tally.taken:
            self._draw(finished=True)
        if self._tqdm is not None:
            self._tqdm.close()
        self.shown = False

    def __enter__(self) -> "Bar":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _draw(self, *, finished: bool) -> None:
        if not self.shown:
            return
        if self._terminal:
            self._draw_on_terminal(finished=finished)
        else:
            print(f"{self.description}: {self.tally.text(self._metrics(), finished=finished)}", flush=True)

    def _draw_on_terminal(self, *, finished: bool) -> None:
        """The user's metrics come first for room, then the bar, then the rates."""
        if self._tqdm is None:
            # It draws nothing until told what, nor on a terminal with no size, as under some launchers.
            self._tqdm = _Tqdm(file=sys.stdout, leave=not self._minor, bar_format="{unit}", unit="", nrows=24)
        columns = (shutil.get_terminal_size().columns or 80) - 1
        room = columns - len(f"{self.description}: ")
        room_beside_bar = room - len("100%|| ") - _LEAST_BAR_WIDTH
        metrics = self._metrics()
        text = self.tally.text(metrics, finished=finished, width=room_beside_bar)
        has_bar = bool(self.tally.total) and len(text) <= room_beside_bar
        if not has_bar:
            text = self.tally.text(metrics, finished=finished, width=room)
        drawn = self._tqdm
        drawn.desc = self.description
        drawn.n, drawn.total = self.tally.count, self.tally.total
        drawn.unit = text
        drawn.bar_format = _WITH_BAR if has_bar else _TEXT_ONLY
        drawn.ncols = columns
        drawn.refresh()


class _Tqdm(tqdm):
    monitor_interval = 0  # its thread would outlive the bar
