"""What one row of a bar has counted, and how its figures are written."""

import time
from typing import Any


class Tally:
    """A count on its way to a total. Rates cover only what this process did, so that they are right after a resume.

    Args:
        title: What the row is called.
        total: Where the count will end, or None if that is not known.
        count: Where it starts.
        name: What is counted, in the plural.
    """

    def __init__(self, title: str, total: int | None, count: int = 0, *, name: str = "batches") -> None:
        self.title = plain(title)
        self.total = total
        self.count = count
        self.name = name
        self.started = time.monotonic()
        self.taken = 0  # since `started`
        self.seconds = 0.0  # from `started` until the count last rose
        self._first: tuple[int, float] = (0, 0.0)  # `taken` and `seconds` when it first rose

    @classmethod
    def of_run(cls, steps: int, total: int | None = None) -> "Tally":
        """The row of a whole run, which has taken `steps` optimizer steps so far."""
        return cls("Training", total, steps, name="steps")

    def reach(self, count: int, now: float) -> None:
        """Moves the count. `now` is from `time.monotonic`."""
        if count == self.count:
            return
        is_first = not self.taken
        self.taken += count - self.count
        self.count = count
        self.seconds = now - self.started
        if is_first:
            self._first = self.taken, self.seconds

    def seconds_left(self) -> float | None:
        """The time until the total, if that can be told. The first step is often slow, so it soon stops counting."""
        if self.total is None or self.taken <= 0:
            return None
        taken, seconds = self._first if self.taken > self._first[0] else (0, 0.0)
        return max(0, self.total - self.count) * (self.seconds - seconds) / (self.taken - taken)

    def position(self) -> str:
        """Such as "3/10", or "3" if there is no total."""
        return str(self.count) if self.total is None else f"{self.count}/{self.total}"

    def timing(self, *, finished: bool) -> str:
        """The time that is left, or else the time so far."""
        left = None if finished else self.seconds_left()
        if left is None:
            return f"{duration(time.monotonic() - self.started)} elapsed"
        return f"{duration(left)} left"


def plain(text: str) -> str:
    """Users' names and values must not steer the terminal or break the line."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def amount(value: float) -> str:
    """Three digits of a rate, such as "35.4k"."""
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size * 0.9995:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.3g}"


def duration(seconds: float) -> str:
    """Such as "7s", "3m07s" or "26h03m"."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def logged_value(value: Any) -> str:
    """A user's value as text. A tensor is read from its device here."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if not isinstance(value, float):
        return plain(str(value))
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e15 else f"{value:.4g}"
