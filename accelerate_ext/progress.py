"""One progress bar for an Accelerate job."""

from collections.abc import Iterable, Iterator
from typing import Any

from rankwise.loading.loader import Loader
from rankwise.loading.loop import UserLoop
from rankwise.loading.wrappers import loader_inside
from rankwise.progress import Bar, is_rank_zero
from rankwise.state.position import StepInfo


class progress:  # lower case, as it is used like a function
    """Iterates any loader with one bar for the job, on global rank zero. It adds no collective.

    Args:
        loader: What to iterate. With one of our loaders the bar also shows throughput, padding and the step's loss.
        description: The bar's title. By default it is the epoch.
        total: The number of batches, if the loop will stop early.
        per_node: Whether each node shows a bar.
        interval: Off a terminal, the most seconds between plain lines.
        unit: What to call the lengths, such as "frames".

    Example:
        >>> for batch in (bar := progress(loader)):
        ...     bar.log(accuracy=train(batch))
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
        self._iterable = loader
        self._description = description
        self._total = total
        self._per_node = per_node
        self._interval = interval
        self._unit = unit
        self._metrics: dict[str, Any] = {}

    def log(self, **metrics: Any) -> None:
        """Shows these values. A tensor is read only when the bar is drawn, so most steps have no device sync."""
        self._metrics.update({name: getattr(value, "data", value) for name, value in metrics.items()})

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        if not is_rank_zero(per_node=self._per_node):
            yield from self._iterable
            return
        loader = loader_inside(self._iterable, ambiguous_ok=True)
        loop = loader.loop if loader is not None and isinstance(loader.loop, UserLoop) else None
        name = self._description or ("Steps" if loader is None else f"Epoch {loader.epoch}")
        with Bar(name, None, metrics=lambda: self._shown_metrics(loop), interval=self._interval) as bar:
            for batch in self._iterable:
                if not bar.tally.taken:
                    self._begin(bar, loader, None if loop is None else loop.handover.next_up)
                try:
                    yield batch
                finally:  # a loop that breaks has still taken this step
                    step = None if loop is None else loop.handover.in_hand
                    bar.update(real=step.real_length if step else 0, padded=step.padded_length if step else 0)

    def _begin(self, bar: Bar, loader: Loader[Any] | None, first: StepInfo | None) -> None:
        try:
            length = len(self) if first is None else first.total
        except TypeError:
            length = None
        total = min((known for known in (length, self._total) if known is not None), default=None)
        bar.begin(total, 0 if first is None else first.number - 1)
        bar.tally.unit = self._unit or ("" if loader is None else loader.source.unit)

    def _shown_metrics(self, loop: UserLoop | None) -> dict[str, Any]:
        if loop is None or loop.step_loss is None:
            return self._metrics
        return {**loop.step_loss.shown(), **self._metrics}
