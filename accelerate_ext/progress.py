"""One progress bar for an Accelerate job."""

from collections.abc import Iterable, Iterator
from typing import Any

from accelerate_ext.loader import PreparedLoader
from rankwise.loading.base import EpochLoader
from rankwise.progress import Bar, speaks


class progress:  # lower case, as it is used like a function
    """Iterates any loader with one bar for the job, on global rank zero, or with `per_node` one on each node.

    Off a terminal it prints plain lines, at most `interval` seconds apart and at the end. Give `total` if the loop
    will stop early. `unit` names the lengths' unit, such as "frames". It adds no collective.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        description: str | None = None,
        *,
        total: int | None = None,
        per_node: bool = False,
        interval: float = 30.0,
        unit: str | None = None,
    ) -> None:
        self._loader, self._description, self._total = loader, description, total
        self._per_node, self._interval, self._unit = per_node, interval, unit
        self._metrics: dict[str, Any] = {}

    def log(self, **metrics: Any) -> None:
        """Shows these values. A tensor is read only when the bar is drawn, so most steps have no device sync."""
        self._metrics.update({name: getattr(value, "data", value) for name, value in metrics.items()})

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        loader: Any = self._loader
        if not speaks(self._per_node):
            yield from loader
            return
        ours = isinstance(loader, (EpochLoader, PreparedLoader))
        name = self._description or (f"Epoch {loader.epoch}" if ours else "Steps")
        with Bar(name, None, metrics=lambda: self._metrics, interval=self._interval) as bar:
            for batch in loader:
                step = loader.step if ours else None
                if not bar.figures.taken:
                    bar.begin(self._length(step), step.number - 1 if step else 0)
                    bar.figures.unit = self._unit or (loader.unit if ours else "")
                try:
                    yield batch
                finally:  # a loop that breaks has still taken this step
                    bar.update(*([step.usage()] if step else []))

    def _length(self, step: Any) -> int | None:
        try:
            length = step.total if step else len(self)
        except TypeError:
            length = None
        return min((known for known in (length, self._total) if known is not None), default=None)
