"""One progress bar for an Accelerate job."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from accelerate.state import GradientState

from rankwise.loading.loader import Loader
from rankwise.loading.loop import UserLoop
from rankwise.loading.wrappers import loader_inside
from rankwise.planning.options import whole_number
from rankwise.progress import Bar, Limits, MakeWay, Tally, is_rank_zero
from rankwise.state.position import StepInfo


class progress:  # lower case, as it is used like a function
    """Iterates any loader with one bar for the job, on global rank zero. It adds no collective.

    Give it `max_epochs` or `max_steps`, and one bar lasts for the whole run and shows its time left. A second
    `progress` in the meantime, such as validation's, is a row of that bar. Off a terminal it prints plain lines.

    Args:
        loader: What to iterate. With one of our loaders the bar also shows throughput, padding and the step's loss.
        description: The title of this pass. By default it is the epoch.
        max_epochs: The epochs of the whole run. It only informs the bar, and does not end the loop.
        max_steps: The optimizer steps of the whole run, likewise. The run ends at whichever comes first.
        total: The number of batches in this pass, if the loop will leave it early.
        per_node: Whether each node shows a bar.
        interval: Off a terminal, the most seconds between plain lines.
        unit: What to call the lengths, such as "frames". By default whole numbers are tokens, and others seconds.

    Example:
        >>> for epoch in range(3):
        ...     for batch in (bar := progress(loader, max_epochs=3)):
        ...         bar.log(accuracy=train(batch))
    """

    # A run between two epochs: its bar, its limits and its next epoch. Scripts make a new `progress` for each.
    _resting: ClassVar[tuple[Bar, Limits, int] | None] = None

    def __init__(
        self,
        loader: Iterable[Any],
        description: str | None = None,
        *,
        max_epochs: int | None = None,
        max_steps: int | None = None,
        total: int | None = None,
        per_node: bool = False,
        interval: float = 30.0,
        unit: str | None = None,
    ) -> None:
        self._iterable = loader
        self._description = description
        self._limits = Limits(
            max_steps=None if max_steps is None else whole_number("max_steps", max_steps),
            max_epochs=None if max_epochs is None else whole_number("max_epochs", max_epochs),
        )
        self._total = total
        self._per_node = per_node
        self._interval = interval
        self._unit = unit
        self._logged: dict[str, Any] = {}
        self._epoch = 0

    def log(self, **metrics: Any) -> None:
        """Shows these values. A tensor is read only when the bar is drawn, so most steps have no device sync."""
        self._logged.update({name: getattr(value, "data", value) for name, value in metrics.items()})

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        loader = loader_inside(self._iterable, ambiguous_ok=True)
        loop = loader.loop if loader is not None and isinstance(loader.loop, UserLoop) else None
        bar, is_whole, make_way = None, False, MakeWay()
        try:
            for batch in self._iterable:
                bar = bar or self._begin(loader, loop)
                try:
                    yield batch
                finally:  # a loop that breaks has still taken this batch
                    _advance(bar, None if loop is None else loop.handover.in_hand)
            is_whole = True
        finally:
            make_way.close()
            if bar is not None:
                self._end(bar, is_whole=is_whole or bar.tally.count == bar.tally.total)

    def _begin(self, loader: Loader[Any] | None, loop: UserLoop | None) -> Bar:
        """Opens a bar, or goes on with the run's. It waits for the first batch, which tells where a resumed run is."""
        first = None if loop is None else loop.handover.next_up
        bar, self._epoch = self._resume_run()
        steps, batches = (bar.run.count if bar and bar.run else 0), 0
        if first is not None:
            self._epoch, steps, batches = first.epoch, first.after.optimizer_steps - first.ends_step, first.number - 1
        is_evaluation = loop is not None and loop.began_as_evaluation
        is_training = self._limits != Limits() or (loop is not None and not is_evaluation)
        place: dict[str, Any] = {
            "steps": steps,
            "batches": batches,
            "epoch_batches": self._epoch_batches(first),
            "accumulation": GradientState().num_steps if loader is None else loader.accumulation,
        }
        default_title = f"Epoch {self._epoch}" if is_training else "Validation" if is_evaluation else "Steps"
        tally = Tally(self._description or default_title, self._limits.epoch_total(**place), batches)
        if bar is None:
            run = Tally.of_run(steps) if is_training else None
            bar = Bar(tally, run=run, interval=self._interval, shown=is_rank_zero(per_node=self._per_node))
        else:
            bar.begin_epoch(tally)
        if bar.run is not None:
            bar.run.total = self._limits.run_total(epoch=self._epoch, **place)
        bar.values = lambda: self._values(loop)
        bar.unit = self._unit or ("" if loader is None else loader.source.unit)
        return bar

    def _resume_run(self) -> tuple[Bar | None, int]:
        """The bar of the run that this pass goes on with, if any, and the pass's epoch."""
        if progress._resting is not None:
            bar, limits, epoch = progress._resting
            if limits == self._limits and bar.is_open:
                progress._resting = None
                return bar, epoch
        return None, 0

    def _end(self, bar: Bar, *, is_whole: bool) -> None:
        if is_whole and bar.run is not None and self._limits.go_beyond(steps=bar.run.count, epoch=self._epoch):
            bar.end_epoch()
            progress._resting = bar, self._limits, self._epoch + 1
        else:
            bar.close()

    def _epoch_batches(self, first: StepInfo | None) -> int | None:
        try:
            length = len(self) if first is None else first.total
        except TypeError:
            length = None
        return min((known for known in (length, self._total) if known is not None), default=None)

    def _values(self, loop: UserLoop | None) -> dict[str, Any]:
        if loop is None or loop.step_loss is None:
            return self._logged
        return {**loop.step_loss.shown(), **self._logged}


def _advance(bar: Bar, step: StepInfo | None) -> None:
    """Counts a batch. With a loader that is not ours, Accelerate knows whether it ended an optimizer step."""
    if step is not None:
        bar.advance(bar.tally.count + 1, steps=step.after.optimizer_steps, batches=[step])
    elif bar.run is not None:
        bar.advance(bar.tally.count + 1, steps=bar.run.count + GradientState().sync_gradients)
    else:
        bar.advance(bar.tally.count + 1)
