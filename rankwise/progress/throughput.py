"""The throughput figures that go to a framework's loggers."""

import time
from collections import Counter

from rankwise.state.position import StepInfo


class Throughput:
    """Sums the plan's lengths between reports, so it needs no collective."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._real = 0.0
        self._padded = 0.0
        self._source_amounts: Counter[str] = Counter()

    def start(self) -> None:
        """Starts the clock, unless it is running."""
        if self._since is None:
            self._since = time.monotonic()

    def add(self, step: StepInfo) -> None:
        """Counts a batch that is trained."""
        self._real += step.real_length
        self._padded += step.padded_length
        if step.source_amounts is not None:
            self._source_amounts.update(step.source_amounts)
        elif step.sources is not None and not step.filler:
            self._source_amounts.update(step.sources)  # this rank's batches stand for all

    def report(self, *, trained: float, unit: str) -> dict[str, float]:
        """The whole job's figures since the last report. `trained` is the real length of the whole run so far."""
        now = time.monotonic()
        figures = {f"rankwise/{unit}_trained": trained}
        if self._since is not None and now > self._since:
            figures[f"rankwise/{unit}_per_second"] = self._real / (now - self._since)
        if self._padded:
            figures["rankwise/padding"] = max(0.0, 1 - self._real / self._padded)
        if total := self._source_amounts.total():
            figures |= {f"rankwise/share/{name}": amount / total for name, amount in self._source_amounts.items()}
        self._source_amounts = Counter(dict.fromkeys(self._source_amounts, 0))  # so that a share of 0 is logged too
        self._since, self._real, self._padded = now, 0.0, 0.0
        return figures
