"""The figures that a bar shows, as text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# From the first figure to be left out of a narrow terminal to the last.
_LEAST_NEEDED = ("rate", "padding", "throughput", "time")


@dataclass
class Tally:
    """What a bar has counted. Rates count only what this run did, so that they are right after a resume."""

    total: int | None
    count: int = 0
    taken: int = 0  # in this run
    seconds: float = 0.0
    real: float = 0.0
    padded: float = 0.0
    unit: str = "tokens"
    step_name: str = "steps"

    def text(self, metrics: Mapping[str, Any], *, finished: bool, width: float = float("inf")) -> str:
        """The position, the rates and the user's metrics. Rates give way until the text fits `width`."""
        rates = self._rates(finished=finished)
        shown_metrics = [plain(f"{name}={_metric(value)}") for name, value in metrics.items()]
        for name in (*_LEAST_NEEDED, None):
            text = ", ".join([self._position(), *rates.values(), *shown_metrics])
            if name is None or len(text) <= width:
                break
            rates.pop(name, None)
        return text

    def _position(self) -> str:
        if self.total is None:
            return f"{self.step_name.removesuffix('s')} {self.count}"
        return f"{self.count}/{self.total}"

    def _rates(self, *, finished: bool) -> dict[str, str]:
        if not (self.taken and self.seconds):
            return {}
        rate = self.taken / self.seconds
        rates = {"rate": f"{_amount(rate)} {self.step_name}/s"}
        if self.total is not None and not finished:
            rates["time"] = f"{_duration(max(0, self.total - self.count) / rate)} left"
        else:
            rates["time"] = f"{_duration(self.seconds)} elapsed"
        if self.real:
            rates["throughput"] = f"{_amount(self.real / self.seconds)} {plain(self.unit)}/s"
        if self.padded:
            rates["padding"] = f"{max(0, 1 - self.real / self.padded):.1%} padding"
        return rates


def plain(text: str) -> str:
    """Users' names and values must not steer the terminal or break the line."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _amount(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size * 0.9995:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.3g}"


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def _metric(value: Any) -> str:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    return f"{value:.4g}" if isinstance(value, float) else str(value)
