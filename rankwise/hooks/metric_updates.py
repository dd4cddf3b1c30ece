"""Sees torchmetrics objects being updated. Every use of that package's private names is here.

Users keep metrics in modules, containers and local variables alike, and torchmetrics has no hook. But every update
begins by setting the metric's update count. So for as long as someone listens, which is a batch or two in a pass,
`Metric.__setattr__` reports that.
"""

import sys
from functools import cache
from typing import Any, Protocol
from weakref import WeakSet

_UPDATE_COUNT = "_update_count"
_LOGGED_VALUE = "_ResultMetric"  # Lightning keeps each `self.log` value in one, and its adapter weights those


class UpdateListener(Protocol):
    """Is told before a metric changes, and may raise to stop it."""

    def before_metric_update(self, metric: Any) -> None: ...


_listeners: WeakSet[UpdateListener] = WeakSet()
_stock_setattr: Any = None


def listen(listener: UpdateListener) -> None:
    """Tells the listener of every update, until `stop_listening` or the end of its life."""
    global _stock_setattr
    if "torchmetrics" not in sys.modules:
        return
    metric_class = sys.modules["torchmetrics"].Metric
    _check_updates_are_seen()
    _listeners.add(listener)
    if _stock_setattr is None:
        _stock_setattr = metric_class.__setattr__
        metric_class.__setattr__ = _reporting_setattr


def stop_listening(listener: UpdateListener | None = None) -> None:
    """Undoes `listen`. Once nobody listens, torchmetrics is as it was."""
    global _stock_setattr
    if listener is not None:
        _listeners.discard(listener)
    if _stock_setattr is not None and not _listeners:
        sys.modules["torchmetrics"].Metric.__setattr__ = _stock_setattr
        _stock_setattr = None


def _reporting_setattr(metric: Any, name: str, value: Any) -> None:
    stock_setattr = _stock_setattr
    is_update = name == _UPDATE_COUNT and _UPDATE_COUNT in vars(metric)  # the constructor sets it too
    if is_update and type(metric).__name__ != _LOGGED_VALUE:
        for listener in list(_listeners):
            listener.before_metric_update(metric)
    stock_setattr(metric, name, value)


@cache
def _check_updates_are_seen() -> None:
    torchmetrics = sys.modules["torchmetrics"]
    probe = torchmetrics.SumMetric()
    probe.update(1.0)
    if vars(probe).get(_UPDATE_COUNT) != 1:
        raise RuntimeError(
            f"torchmetrics {torchmetrics.__version__} no longer counts updates in {_UPDATE_COUNT!r}, so filler batches "
            "cannot be kept out of metrics. Upgrade rankwise, or install an earlier torchmetrics."
        )
