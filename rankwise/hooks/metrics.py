"""Keeps filler batches out of torchmetrics.

A rank must run its step on a filler, or the other ranks would hang in the step's collectives. So the step runs,
and what it added to any metric is taken back.
"""

import threading
from typing import Any, ClassVar
from weakref import WeakSet

import torch

from rankwise.distributed.collectives import world_size
from rankwise.hooks import metric_updates
from rankwise.state.position import StepInfo

READS_AHEAD = (
    "This pass has filler batches, which only repeat an example, and its batches are being read ahead of their use. "
    "It cannot be told which results come from a filler, so they would count twice. Evaluate straight from the "
    "loader, with no prefetching wrapper, and update metrics inside the loop."
)


class MetricRollback:
    """Takes back every metric update between `begin` and `take_back`."""

    def __init__(self) -> None:
        self._before: dict[int, tuple[Any, dict[str, Any]]] = {}

    def begin(self) -> None:
        """Starts noting the state of each metric that is updated."""
        metric_updates.listen(self)

    def before_metric_update(self, metric: Any) -> None:
        if id(metric) not in self._before:
            states = {name: _snapshot(state) for name, state in metric.metric_state.items()}
            self._before[id(metric)] = metric, states

    def keep(self) -> None:
        """Lets all updates stand."""
        metric_updates.stop_listening(self)
        self._before = {}

    def take_back(self) -> None:
        """Restores the metrics. Without `begin` it does nothing."""
        updated = list(self._before.values())
        self.keep()
        # Metrics of a collection share states, and only the first that was noted saw them unchanged.
        for metric, states in reversed(updated):
            if metric.update_count:  # one that was reset holds nothing of the filler
                for name, (original, saved) in states.items():
                    setattr(metric, name, _restored(getattr(metric, name), original, saved))


def _snapshot(state: Any) -> tuple[Any, Any]:
    return state, len(state) if isinstance(state, list) else state.clone()


def _restored(now: Any, original: Any, saved: Any) -> Any:
    """The old value in the new type and shape: ranks whose states differ in those cannot be gathered."""
    if isinstance(now, list):
        added = [entry for entry in now[saved:] if isinstance(entry, torch.Tensor)]
        now[saved:] = [torch.atleast_1d(entry)[:0] for entry in added]
        return now
    if (original.dtype, original.shape, original.device) == (now.dtype, now.shape, now.device):
        with torch.inference_mode(original.is_inference()), torch.no_grad():
            return original.copy_(saved)  # in place, as a collection shares states between metrics
    if saved.numel() == 1:
        saved = saved.expand_as(now)
    return saved.to(now).clone()


class FillerGuard:
    """Keeps fillers out of metrics in one pass of a user's own loop, where no hook says when a batch is used.

    A loop that uses its first batch before it asks for the second is in step with the loader. Whatever it adds to
    a metric while it holds a filler is taken back. Any other loop may be reading ahead, so it is refused if it
    updates a metric in a pass that has fillers.
    """

    _unused_passes: ClassVar[WeakSet["FillerGuard"]] = WeakSet()

    def __init__(self) -> None:
        self.rollback = MetricRollback()
        self._in_step: bool | None = None  # None until the first batch shows it
        self._reading_thread = threading.get_ident()
        self._has_fillers = False
        self._updates_metrics = False
        self._gathers_in_loop = False
        self._batches_are_used = False
        self._asked_about_filler = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    @classmethod
    def release_earlier_passes(cls) -> None:
        """Stops watching for late updates from passes that have ended, as a new one begins."""
        for guard in list(cls._unused_passes):
            metric_updates.stop_listening(guard)
        cls._unused_passes.clear()

    @property
    def was_noticed(self) -> bool:
        """Whether the loop has given any sign of working on this pass."""
        return self._batches_are_used or self._asked_about_filler

    def hand_out(self, step: StepInfo) -> None:
        """Call before a batch leaves the loader."""
        self._has_fillers |= step.fillers > 0 or step.filler
        if self._updates_metrics:
            self._refuse_if_unsure()
        if not self._in_step:
            metric_updates.listen(self)
        if step.filler and self._in_step is not False:
            self.rollback.begin()

    def hand_back(self, step: StepInfo) -> None:
        """Call when the loop asks for the next batch."""
        self.rollback.take_back()
        was_skipped_on_purpose = step.filler and self._asked_about_filler
        if self._in_step is None and not was_skipped_on_purpose:
            self._in_step = False
        if self._in_step:
            metric_updates.stop_listening(self)

    def end(self, *, finished: bool) -> None:
        """Call when the pass ends, or is left early."""
        self.rollback.take_back()
        if finished and self._has_fillers and not self.was_noticed and world_size() > 1:
            # A wrapper may have read the whole pass ahead, and then the updates are still to come.
            self._unused_passes.add(self)
        else:
            metric_updates.stop_listening(self)

    def note_use(self) -> None:
        """Call when the loop is seen to work on a batch."""
        self._batches_are_used = True
        if self._reading_thread != threading.get_ident():
            self._in_step = False
        elif self._in_step is None:
            self._in_step = True

    def note_question(self) -> None:
        """Call when the loop asks what the batch in hand is."""
        self._asked_about_filler = True

    def note_gathering(self, *, in_loop: bool) -> bool:
        """Call when results are gathered. Returns whether they might be a filler's, without our knowing it."""
        if in_loop:
            self._gathers_in_loop = True
            self.note_use()
        # After the loop they may still be one batch's, if a wrapper has read the rest of the pass ahead.
        may_be_one_batch = self._gathers_in_loop or not self.was_noticed
        return may_be_one_batch and self._is_unsure()

    def before_metric_update(self, metric: Any) -> None:
        if not self._gathers_in_loop:  # then the gathering says whether its results can be trusted
            self._updates_metrics = True
            self.note_use()
            self._refuse_if_unsure()

    def _is_unsure(self) -> bool:
        return self._has_fillers and self._in_step is False

    def _refuse_if_unsure(self) -> None:
        if self._is_unsure():
            metric_updates.stop_listening(self)
            raise RuntimeError(READS_AHEAD)
