"""Keeps filler batches out of torchmetrics.

A rank must run its step on a filler, or the other ranks would hang in the step's collectives. So the step
runs, and what it added to any metric is taken back.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch


class MetricRollback:
    """Serves one pass over a loader. Metrics of the type `spared` are left alone."""

    def __init__(self, spared: type | tuple[()] = ()) -> None:
        self._spared = spared
        self._saved: list[tuple[Any, int, dict[str, Any]]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._spared,)

    @cached_property
    def _metrics(self) -> list[Any]:
        """Users keep metrics in modules, containers and local variables alike, so ask the collector."""
        if "torchmetrics" not in sys.modules:
            return []
        base = sys.modules["torchmetrics"].Metric
        types = [base]
        for known in types:
            types.extend(known.__subclasses__())
        found = [item for item in gc.get_referrers(*types) if issubclass(type(item), base)]
        return [item for item in found if not isinstance(item, self._spared) and hasattr(item, "metric_state")]

    def save(self) -> None:
        self._saved = [
            (
                metric,
                metric.update_count,
                {name: _snapshot(state) for name, state in metric.metric_state.items()},
            )
            for metric in self._metrics
        ]

    def cancel(self) -> None:
        """For a step whose updates come from all ranks' real examples."""
        self._saved = []

    def restore(self) -> None:
        for metric, updates, states in self._saved:
            if metric.update_count > updates:
                for name, snapshot in states.items():
                    setattr(metric, name, _restored(getattr(metric, name), *snapshot))
        self.cancel()

    @contextmanager
    def undoing(self, filler: bool) -> Iterator[None]:
        if filler:
            self.save()
        try:
            yield
        finally:
            self.restore()


def _snapshot(state: Any) -> tuple[Any, Any]:
    return state, len(state) if isinstance(state, list) else state.clone()


def _restored(now: Any, original: Any, saved: Any) -> Any:
    """The old value in the new type and shape: ranks whose states differ in those cannot be gathered."""
    if isinstance(now, list):
        now[saved:] = [torch.atleast_1d(entry)[:0] for entry in now[saved:] if isinstance(entry, torch.Tensor)]
        return now
    if (original.dtype, original.shape, original.device) == (now.dtype, now.shape, now.device):
        with torch.inference_mode(original.is_inference()), torch.no_grad():
            return original.copy_(saved)  # in place, as a MetricCollection shares states between metrics
    return (saved.expand_as(now) if saved.numel() == 1 else saved).to(now).clone()
