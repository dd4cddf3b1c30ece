"""Changes a loader's plan by what training shows: what the loss is a mean over, and what long examples cost."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rankwise.distributed.collectives import gather_objects
from rankwise.planning.arrays import divide_up
from rankwise.planning.options import LossUnit, TimeRates
from rankwise.progress import print_once
from rankwise.sources.base import ReadContext, Source
from rankwise.state.format import Learned, MeasuredTime
from rankwise.state.position import Position


class Revisions:
    """Revises the source's options, at points that are the same on every rank and after a resume."""

    def __init__(self, source: Source) -> None:
        self.is_length_known = False  # whether a script may have built a schedule on `len(loader)`
        self.measured: MeasuredTime | None = None
        self._source = source
        self._is_unit_settled = False
        self._steps_read = 0  # the optimizer steps that the reader had finished when it last asked what is due
        self._lock = threading.Lock()  # a prefetcher may read in a thread of its own

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    @property
    def wants_loss_unit(self) -> bool:
        """Whether `learn_loss_unit` could still change anything."""
        return self._source.options is not None and not self._is_unit_settled

    @property
    def wants_time(self) -> bool:
        """Whether `quadratic_length="auto"` is still to be measured."""
        options = self._source.options
        return options is not None and options.quadratic_length == "auto" and self.measured is None

    def learn_loss_unit(self, unit: LossUnit | None, size: Callable[[], object]) -> None:
        """Makes steps fair in this unit, unless that changes a `size()` that was read. Every rank must call."""
        options = self._source.options
        assert options is not None
        self._is_unit_settled = True
        is_known = self.is_length_known
        if options.max_tokens is not None:  # with a `batch_size` alone, no unit changes the size
            is_known = any(gather_objects(is_known))  # one rank alone may have read it, to print it
        size_before = size() if is_known else None
        self._source.revise(loss_unit=unit)
        if is_known and size() != size_before:
            self._source.revise(loss_unit=options.loss_unit)

    @contextmanager
    def holding_reader(self) -> Iterator[int]:
        """Keeps the reader within its present optimizer step, and gives the steps that it will then have read."""
        with self._lock:
            yield self._steps_read + 1

    def apply_due(self, position: Position, context: ReadContext) -> bool:
        """The reader calls this between two optimizer steps. Returns whether the options have just changed."""
        with self._lock:
            self._is_unit_settled = True
            self._steps_read = position.optimizer_steps
            measured, options = self.measured, self._source.options
        if measured is None or options is None or position.optimizer_steps < measured.from_step:
            return False
        if _rates_of(measured) == options.measured_time:
            return False
        # A loop stops at the length that it has read, so any further batches would be lost.
        whole, left = self._batch_counts(position, context)
        self._source.revise(measured_time=_rates_of(measured))
        new_whole, new_left = self._batch_counts(position, context)
        if (new_whole, new_left) == (whole, left):
            return True
        self._source.revise(measured_time=options.measured_time)
        if new_whole == whole and left is not None:
            next_epoch = position.optimizer_steps + divide_up(left, position.accumulation or 1)
            self.measured = measured._replace(from_step=next_epoch)
        else:
            self.measured = measured._replace(rates=None)
            print_once("rankwise: matching the ranks by time would change the number of steps, so no batch changes.")
        return False

    def saved(self) -> Learned:
        """What a checkpoint holds."""
        options = self._source.options
        return Learned(None if options is None else options.loss_unit, self.measured)

    def load(self, learned: Learned, optimizer_steps: int) -> None:
        """Goes on as the saved run would have, after so many optimizer steps."""
        options = self._source.options
        if options is None:
            return
        self.measured = learned.measured_time if options.quadratic_length == "auto" else None
        is_in_use = self.measured is not None and optimizer_steps > self.measured.from_step
        self._source.revise(loss_unit=learned.loss_unit, measured_time=_rates_of(self.measured) if is_in_use else None)
        self._is_unit_settled = True

    def _batch_counts(self, position: Position, context: ReadContext) -> tuple[Any, int | None]:
        """The batches of a whole epoch and of a step, and those that are left of this epoch."""
        source = self._source
        return (source.length(context), source.accumulation(context)), source.batches_left(position, context)


def _rates_of(measured: MeasuredTime | None) -> TimeRates | None:
    return None if measured is None or measured.rates is None else TimeRates(*measured.rates)
