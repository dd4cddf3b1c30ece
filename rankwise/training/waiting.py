"""Notices when ranks wait for the one with the long examples, and says once which `quadratic_length` to set.

Rank zero times its own first forward passes, which hold no wait for another rank's gradients. That shows what long
examples cost, and the plan shows what the other ranks got at the same steps. So no rank communicates.
"""

import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rankwise.planning import PlanOptions
from rankwise.planning.arrays import Floats
from rankwise.planning.cost import example_costs, over_budget, padded_lengths
from rankwise.progress.rank_zero import is_rank_zero, print_once
from rankwise.sources.indexed import IndexedSource
from rankwise.sources.planned import PlannedRows, ScheduleProgress
from rankwise.state.position import StepInfo
from rankwise.training.time_model import TimeModel, Work, fit_times, work_of

if TYPE_CHECKING:
    from rankwise.loading.loader import Loader

_WARM_UP = 4  # batches that are slow for reasons of their own
_FIRST_LOOK = 32  # batches; each later look has twice as many
_LAST_LOOK = 256  # after this the watch is over, and costs nothing
_LEAST_WAITING = 0.05
_STANDARD_ERRORS = 4
_KEPT_SHARE = 0.8  # the other batches are taken to have been held up by something else
_MOST_RANKS = 64  # so many show the wait as well as thousands would


class _Stopwatch:
    """On a GPU it queues two events, which are read only once the device has passed them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start = self._end = self._now()

    def stop(self) -> None:
        self._end = self._now()

    def seconds(self) -> float | None:
        """None while the device is still at work."""
        if isinstance(self._end, float):
            return self._end - self._start
        return self._start.elapsed_time(self._end) / 1000 if self._end.query() else None

    def _now(self) -> Any:
        if self._device.type == "cpu":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event


@dataclass
class _Timed:
    step: StepInfo
    stopwatch: _Stopwatch


class WaitWatch:
    """Call `start` before a batch's forward pass and `stop` after it. It only prints, and never changes a plan."""

    def __init__(self) -> None:
        self._is_over = False
        self._device: torch.device | None = None  # known once the loader is seen to be trained on
        self._warm_up_left = _WARM_UP
        self._next_look = _FIRST_LOOK
        self._running: _Timed | None = None
        self._timed: list[_Timed] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def start(self, step: StepInfo) -> None:
        if self._device is not None and not self._is_over:
            self._running = _Timed(step, _Stopwatch(self._device))

    def stop(self, loader: "Loader[Any]", step: StepInfo, device: torch.device) -> None:
        if self._is_over:
            return
        if self._device is None:
            self._is_over = not _is_worth_watching(loader, device)
            self._warm_up_left -= 1
            if self._warm_up_left <= 0 and step.ends_step:  # ranks wait by whole optimizer steps
                self._device = device
            return
        running, self._running = self._running, None
        if running is None or running.step is not step:  # a batch's second loss, or one that was read ahead
            return
        running.stopwatch.stop()
        self._timed.append(running)
        if step.ends_step and len(self._timed) >= self._next_look:
            self._look(loader)

    def _look(self, loader: "Loader[Any]") -> None:
        advice = _advice(loader, self._timed)
        if advice is not None:
            print_once(advice)
        self._next_look = 2 * len(self._timed)
        if advice is not None or len(self._timed) >= _LAST_LOOK:
            self._is_over = True
            self._timed = []


def _is_worth_watching(loader: "Loader[Any]", device: torch.device) -> bool:
    options = loader.source.options
    if options is None or options.quadratic_length is not None:
        return False
    if not isinstance(loader.source, IndexedSource) and (options.packed or not options.mixes_lengths):
        return False  # with no plan to read, the other ranks' batches can be told only from this one's
    return device.type in ("cpu", "cuda") and loader.membership.ranks()[0] > 1 and is_rank_zero()


def _advice(loader: "Loader[Any]", timed: list[_Timed]) -> str | None:
    """The line to print, if both halves of the batches show that long examples cost more, and ranks wait for it."""
    replicas, rank = loader.membership.ranks()
    readings = [(batch.step, batch.stopwatch.seconds()) for batch in timed if not batch.step.filler]
    rows = np.array([(*_work_at(loader, step, rank), seconds) for step, seconds in readings if seconds])
    if len(rows) < _FIRST_LOOK // 2:
        return None
    # A slow spell of the machine can happen to fall on long examples, but hardly in both halves.
    if not all(_significant_fit(half) for half in np.array_split(rows, 2)):
        return None
    times = _significant_fit(rows)
    if times is None:
        return None

    steps = [batch.step for batch in timed]
    work = _work_of_steps(loader, steps, replicas)
    waiting = _waiting_share(times.seconds(work))
    if waiting - _waiting_share(work.tokens) < _LEAST_WAITING:
        return None  # what is left is no matter of length
    options = replace(loader.source.options, quadratic_length=times.quadratic_length)  # type: ignore[type-var]
    assert options is not None
    return (
        f"rankwise: ranks spend about {waiting:.0%} of their computing time waiting for the one with the longest "
        f"examples. To match them by cost, give the loader quadratic_length={times.quadratic_length:g}."
        f"{_oversize_advice(loader, options, steps)}"
    )


def _significant_fit(rows: Floats) -> TimeModel | None:
    """Fits rows of (tokens, pairs, seconds). It gives None unless pairs cost time well beyond the noise."""
    times = fit_times(Work(rows[:, 0], rows[:, 1]), rows[:, 2], has_fixed_part=False)
    if times is None:
        return None
    lateness = rows[:, 2] / np.abs(times.seconds(Work(rows[:, 0], rows[:, 1])))
    kept = rows[lateness <= np.quantile(lateness, _KEPT_SHARE)]
    times = fit_times(Work(kept[:, 0], kept[:, 1]), kept[:, 2], has_fixed_part=False)
    return times if times is not None and times.pair > _STANDARD_ERRORS * times.pair_error else None


def _work_at(loader: "Loader[Any]", step: StepInfo, rank: int) -> tuple[float, float]:
    """The tokens and pairs of one rank's batch at this point. Of a stream, only this rank's own are known."""
    source, progress = loader.source, step.progress
    if not isinstance(source, IndexedSource):
        mean_length = step.own_length / max(len(step.indices), 1)
        return step.own_length, step.own_length * mean_length
    assert isinstance(progress, ScheduleProgress) and isinstance(progress.schedule, PlannedRows)  # noqa: PT018
    plan = progress.schedule.plan
    batch_id = plan.table[progress.row - 1, rank]
    shape = plan.shape(batch_id)
    lengths = source.lengths[plan.batch(batch_id)] if shape is None else np.full(shape[0], float(shape[1]))
    return work_of(lengths, packed=source.options.packed)


def _work_of_steps(loader: "Loader[Any]", steps: list[StepInfo], replicas: int) -> Work:
    """Each rank's work in each optimizer step, shaped (optimizer steps, ranks)."""
    is_planned = isinstance(loader.source, IndexedSource)
    ranks = range(0, replicas, -(-replicas // _MOST_RANKS)) if is_planned else [0]
    by_batch = np.array([[_work_at(loader, step, rank) for rank in ranks] for step in steps])
    step_starts = [0, *(place + 1 for place, step in enumerate(steps[:-1]) if step.ends_step)]
    by_step = np.add.reduceat(by_batch, step_starts)
    if not is_planned:
        # Each step of a stream spans all lengths, so this rank's own steps, from short to long, stand for the ranks.
        own = by_step[np.argsort(by_step[:, 0, 1]), 0]
        columns = min(replicas, len(own))
        by_step = own[len(own) % columns :].reshape(columns, -1, 2).swapaxes(0, 1)
    return Work(by_step[..., 0], by_step[..., 1])


def _waiting_share(costs: Floats) -> float:
    return float(1 - costs.mean(axis=1).sum() / costs.max(axis=1).sum())


def _oversize_advice(loader: "Loader[Any]", options: PlanOptions, steps: list[StepInfo]) -> str:
    """A sentence more, if the longest examples would no longer fit the budget once they cost more."""
    source = loader.source
    if isinstance(source, IndexedSource):
        lengths = source.lengths[~over_budget(source.lengths, source.options)]
    elif isinstance(options.max_tokens, float):
        lengths = np.array([step.own_length / max(len(step.indices), 1) for step in steps])
    else:
        return ""
    if not over_budget(lengths, options).any():
        return ""
    cost = np.ceil(example_costs(padded_lengths(lengths, options), options).max())
    return f" The longest example then costs {cost:,.0f}, so also raise max_tokens to that or give oversize='alone'."
