"""A tqdm bar on a terminal, and plain lines anywhere else."""

import shutil
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from tqdm import tqdm

from rankwise.progress.figures import Figures, plain

_REDRAW_SECONDS = 0.2
# Our text goes in as the unit, which tqdm prints as it is.
_WITH_TOTAL, _WITHOUT_TOTAL = "{desc}: {percentage:3.0f}%|{bar}| {unit}", "{desc}: {unit}"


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
        self.figures = Figures(total, initial, step_name=step_name)
        self.description, self.shown = plain(description), shown
        self._metrics, self._interval, self._minor = metrics, interval, minor
        self._terminal = sys.stdout.isatty()
        self._tqdm: Any = None
        self._pause = _REDRAW_SECONDS if self._terminal else min(1.0, interval)
        self._started = time.monotonic()
        self._due = self._started + (self._pause if minor and not self._terminal else 0)

    def begin(self, total: int | None, initial: int) -> None:
        """Sets what only the first batch can tell, and leaves the wait for that batch out of the rates."""
        self.figures.total, self.figures.count, self._started = total, initial, time.monotonic()

    def update(self, *usages: tuple[float, float], steps: int = 1) -> None:
        """Counts finished steps, with each loader's real and padded length over all ranks if known."""
        figures, now = self.figures, time.monotonic()
        figures.count, figures.taken, figures.seconds = (
            figures.count + steps,
            figures.taken + steps,
            now - self._started,
        )
        for real, padded in usages:
            figures.real, figures.padded = figures.real + real, figures.padded + padded
        if steps and now >= self._due and (self._terminal or figures.count != figures.total):
            self._draw(finished=False)
            self._due = now + self._pause
            if not self._terminal:
                self._pause = min(2 * self._pause, self._interval)

    def close(self) -> None:
        if self.figures.taken:
            self._draw(finished=True)
        if self._tqdm is not None:
            self._tqdm.close()
        self.shown = False

    def __enter__(self) -> "Bar":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _draw(self, finished: bool) -> None:
        if not self.shown:
            return
        figures = self.figures
        text = ", ".join([figures.position(), *figures.details(self._metrics(), finished)])
        if not self._terminal:
            print(f"{self.description}: {text}", flush=True)
            return
        if self._tqdm is None:
            # It draws nothing until told what, nor on a terminal with no size, as under some launchers.
            self._tqdm = _Tqdm(file=sys.stdout, leave=not self._minor, bar_format="{unit}", unit="", nrows=24)
        shown = self._tqdm
        shown.desc, shown.n, shown.total, shown.unit = self.description, figures.count, figures.total, text
        shown.bar_format = _WITH_TOTAL if figures.total else _WITHOUT_TOTAL
        shown.ncols = (shutil.get_terminal_size().columns or 80) - 1
        shown.refresh()


class _Tqdm(tqdm):
    monitor_interval = 0  # its thread would outlive the bar
