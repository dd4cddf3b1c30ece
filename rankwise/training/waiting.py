"""Notices when ranks wait for the one with the long examples, and says once which `quadratic_length` to set.

Rank zero times its own first forward passes, which hold no wait for another rank's gradients. That shows what long
examples cost, and the plan shows what the other ranks got at the same steps. So no rank communicates.
"""

import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch

from rankwise.planning import FixedShapes, PlanOptions
from rankwise.planning.arrays import Floats, divide_up
from rankwise.planning.cost import example_costs, over_budget, padded_lengths
from rankwise.progress.rank_zero import is_rank_zero, print_once
from rankwise.sources.indexed import IndexedSource
from rankwise.sources.planned import ScheduleProgress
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
    return device.type in ("cpu", "cuda") and loader.membership.ranks()[0] > 1 and is_rank_zero()


def _advice(loader: "Loader[Any]", timed: list[_Timed]) -> str | None:
    """The line to print, if both halves of the batches show that long examples cost more, and ranks wait for it."""
    replicas, rank = loader.membership.ranks()
    options = loader.source.options
    assert options is not None
    readings = [(batch.step, batch.stopwatch.seconds()) for batch in timed if not batch.step.filler]
    rows = np.array([(*_work_at(step, rank, options), seconds) for step, seconds in readings if seconds])
    if len(rows) < _FIRST_LOOK // 2:
        return None
    # A slow spell of the machine can happen to fall on long examples, but hardly in both halves.
    if not all(_significant_fit(half) for half in np.array_split(rows, 2)):
        return None
    times = _significant_fit(rows)
    if times is None:
        return None

    steps = [batch.step for batch in timed]
    ranks = range(0, replicas, divide_up(replicas, _MOST_RANKS))
    work = _work_of_steps(steps, ranks, options)
    waiting = _waiting_share(times.seconds(work))
    if waiting - _waiting_share(work.tokens) < _LEAST_WAITING:
        return None  # what is left is no matter of length
    if isinstance(loader.source, IndexedSource):
        known_lengths = loader.source.lengths
    else:
        known_lengths = np.concatenate([_lengths_at(step, other) for step in steps for other in ranks])
    return (
        f"rankwise: ranks spend about {waiting:.0%} of their computing time waiting for the one with the longest "
        f"examples. To match them by cost, give the loader quadratic_length={times.quadratic_length:g}."
        f"{_oversize_advice(known_lengths, options, times.quadratic_length)}"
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


def _lengths_at(step: StepInfo, rank: int) -> Floats:
    """The lengths in one rank's batch at this point."""
    progress = cast(ScheduleProgress, step.progress)  # a stream's has the same two fields
    return progress.schedule.batch_lengths(progress.row - 1, rank)


def _work_at(step: StepInfo, rank: int, options: PlanOptions) -> tuple[float, float]:
    return work_of(_lengths_at(step, rank), packed=options.packed)


def _work_of_steps(steps: list[StepInfo], ranks: range, options: PlanOptions) -> Work:
    """Each rank's work in each optimizer step, shaped (optimizer steps, ranks)."""
    by_batch = np.array([[_work_at(step, rank, options) for rank in ranks] for step in steps])
    step_starts = [0, *(place + 1 for place, step in enumerate(steps[:-1]) if step.ends_step)]
    by_step = np.add.reduceat(by_batch, step_starts)
    return Work(tokens=by_step[..., 0], pairs=by_step[..., 1])


def _waiting_share(costs: Floats) -> float:
    return float(1 - costs.mean(axis=1).sum() / costs.max(axis=1).sum())


def _oversize_advice(lengths: Floats, options: PlanOptions, quadratic_length: float) -> str:
    """A sentence more, if examples that fit the budget now would not once they cost more."""
    fitting = lengths[~over_budget(lengths, options)]
    advised = replace(options, quadratic_length=quadratic_length)
    if options.oversize == "alone" or not over_budget(fitting, advised).any():
        return ""
    cost = np.ceil(example_costs(padded_lengths(fitting, advised), advised).max())
    other_way = "" if isinstance(options.buckets, FixedShapes) else " or give oversize='alone'"
    return f" The longest example then costs {cost:.0f}, so also raise max_tokens to that{other_way}."
