"""The figures that a bar shows, as text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass
class Figures:
    """Rates count only what this run did, so that they are right after a resume."""

    total: int | None
    count: int = 0
    taken: int = 0
    seconds: float = 0.0
    real: float = 0.0
    padded: float = 0.0
    unit: str = "tokens"
    step_name: str = "steps"

    def position(self) -> str:
        return (
            f"{self.step_name.removesuffix('s')} {self.count}" if self.total is None else f"{self.count}/{self.total}"
        )

    def details(self, metrics: Mapping[str, Any], finished: bool) -> list[str]:
        parts = []
        if self.taken and self.seconds:
            rate = self.taken / self.seconds
            parts.append(f"{_amount(rate)} {self.step_name}/s")
            if self.total is not None and not finished:
                parts.append(f"{_duration(max(0, self.total - self.count) / rate)} left")
            else:
                parts.append(f"{_duration(self.seconds)} elapsed")
            if self.real:
                parts.append(f"{_amount(self.real / self.seconds)} {self.unit}/s")
            if self.padded:
                parts.append(f"{max(0, 1 - self.real / self.padded):.1%} padding")
        return parts + [plain(f"{name}={_metric(value)}") for name, value in metrics.items()]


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
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def _metric(value: Any) -> str:
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    return f"{value:.4g}" if isinstance(value, float) else str(value)
