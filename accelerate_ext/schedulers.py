"""Keeps an Accelerator's learning-rate schedulers on course through a resume on other ranks."""

from functools import partial
from typing import Any

from accelerate import Accelerator

from accelerate_ext import internals
from rankwise.training.schedules import Horizon, Schedules


class SchedulerKeeper:
    """Serves the schedulers that are prepared, or registered for checkpointing."""

    def __init__(self, accelerator: Accelerator, horizon: Horizon) -> None:
        self._accelerator = accelerator
        self._horizon = horizon
        self._schedules = Schedules()

    def save(self) -> dict[str, Any]:
        """Plain data for a checkpoint."""
        return self._schedules.save(self._schedulers(), self._horizon)

    def restore(self, saved: dict[str, Any]) -> None:
        """Makes the schedulers go on as they would have in the saved run."""
        self._schedules.restore(self._schedulers(), saved, self._horizon)
        processes = Horizon(*saved["horizon"]).processes
        if processes == self._horizon.processes:
            return
        for prepared in internals.prepared_schedulers(self._accelerator):
            # Accelerate steps it once for each process, and has no setting for another number.
            if prepared.step_with_optimizer and not prepared.split_batches:
                prepared.split_batches = True
                prepared.step = partial(_step_repeatedly, prepared, processes)

    def _schedulers(self) -> list[Any]:
        prepared = internals.prepared_schedulers(self._accelerator)
        return [wrapper.scheduler for wrapper in prepared] + internals.registered_objects(self._accelerator)


def _step_repeatedly(prepared: Any, times: int, *args: Any, **kwargs: Any) -> None:
    scheduler = prepared.scheduler
    for _ in range(times if prepared.gradient_state.sync_gradients else 1):
        if scheduler.last_epoch < getattr(scheduler, "total_steps", float("inf")):  # OneCycleLR raises past its end
            type(prepared).step(prepared, *args, **kwargs)
