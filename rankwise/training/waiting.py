"""Times a run's first batches, so that ranks need not wait for the one with the long examples.

Under `quadratic_length="auto"` all ranks pool their times, and the loader then matches them by the result.
Without it rank zero alone looks, reads what the other ranks got from the plan, and says once what to set.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from rankwise.distributed.collectives import gather_objects, world_size
from rankwise.loading.loader import Loader
from rankwise.planning import PlanOptions
from rankwise.planning.arrays import Floats, divide_up
from rankwise.progress.rank_zero import is_rank_zero, print_once
from rankwise.state.format import MeasuredTime
from rankwise.state.position import StepInfo
from rankwise.training.time_model import COST, CUBES, FIXED, PAIRS, TOKENS, TimeModel, fit_times, two_digits, work_of
from rankwise.training.timer import BatchTimer

_WARM_UP = 4  # batches that are slow for reasons of their own
_FEWEST_READINGS = 10
# Under "auto" the ranks pool their batches at each of these numbers, until the mean time is known so precisely.
_POOLED_AT = (12, 24, 48)
_FEWEST_POOLED = 32
_PRECISION = 0.008
# For the advice, each later look has twice as many batches. After the last the watch costs nothing.
_FIRST_LOOK = 32
_LAST_LOOK = 256
_LEAST_WAITING = 0.05
_MOST_RANKS = 64  # so many show the wait as well as thousands would
_QUADRATIC = (TOKENS, PAIRS, FIXED)
_ANY_COST = (TOKENS, PAIRS, CUBES, COST, FIXED)


class _Timed(NamedTuple):
    step: StepInfo
    timer: BatchTimer


class WaitWatch:
    """Call `start` before a batch's forward pass, and `stop` with its loss. Every rank must call."""

    def __init__(self) -> None:
        self._is_done_advising = False
        self._device: torch.device | None = None  # None while nothing is being timed
        self._warm_up_left = _WARM_UP
        self._looked_at = 0  # so many batches
        self._running: _Timed | None = None
        self._timed: list[_Timed] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def start(self, step: StepInfo) -> None:
        """Starts timing a batch, unless that has been done. If the call comes late, only backward is timed."""
        if self._device is not None and (self._running is None or self._running.step is not step):
            self._running = _Timed(step, BatchTimer(self._device))

    def stop(self, loader: Loader[Any], step: StepInfo, loss: torch.Tensor) -> None:
        """Ends the forward pass of the batch in hand, and looks at the times if there are enough."""
        is_auto = loader.state.revisions.wants_time
        self._is_done_advising = self._is_done_advising or not (is_auto or _may_advise(loader))
        if self._is_done_advising and not is_auto:
            self._device, self._running, self._timed, self._looked_at = None, None, [], 0
            return
        if self._device is None:
            self._warm_up_left -= 1
            if self._warm_up_left <= 0 and step.ends_step:  # ranks wait by whole optimizer steps
                self._device = loss.device
            return
        self.start(step)
        running, self._running = self._running, None
        assert running is not None
        running.timer.end_forward(loss)
        self._timed.append(running)
        if not step.ends_step:
            return
        batches = len(self._timed) - 1  # the last has not run its backward pass
        if is_auto and any(self._looked_at < look <= batches for look in _POOLED_AT):
            self._looked_at = batches
            _match_ranks(loader, self._timed[:-1], is_last_look=batches >= _POOLED_AT[-1])
        elif not is_auto and batches >= max(_FIRST_LOOK, 2 * self._looked_at):
            self._looked_at = batches
            advice = _advice(loader, self._timed)
            if advice is not None:
                print_once(advice)
            self._is_done_advising = advice is not None or batches >= _LAST_LOOK


def _may_advise(loader: Loader[Any]) -> bool:
    options = loader.source.options
    if options is None or options.quadratic_length is not None or options.cost is not None:
        return False
    return loader.membership.ranks()[0] > 1 and is_rank_zero()


def _match_ranks(loader: Loader[Any], timed: list[_Timed], *, is_last_look: bool) -> None:
    """Agrees on the rates, and on the optimizer step from which the loader plans by them, if the times suffice."""
    options = loader.source.options
    assert options is not None
    readings = np.stack(gather_objects(_readings(loader, timed)), axis=1)
    # Processors of different kinds may round the fit differently, and plans must agree exactly.
    found = gather_objects(_rates(readings, options) if is_last_look or _is_precise(readings) else None)[0]
    if found is None:
        return
    rates, words = found
    with loader.state.revisions.holding_reader() as steps_read:
        all_steps_read = gather_objects(steps_read)
        if world_size() < loader.membership.ranks()[0]:
            rates, words = None, f"{words} But with no process group the ranks cannot agree, so no batch changes."
        loader.state.revisions.measured = MeasuredTime(rates, from_step=max(all_steps_read))
    print_once(f'rankwise: quadratic_length="auto" {words}')


def _is_precise(readings: Floats) -> bool:
    model, pooled = _pooled_fit(readings, _ANY_COST), int(np.count_nonzero(readings[..., -1]))
    return model is not None and pooled >= _FEWEST_POOLED and model.misfit <= _PRECISION * pooled**0.5


def _rates(readings: Floats, options: PlanOptions) -> tuple[list[float] | None, str]:
    """The fields of `TimeRates`, or None if the plan is right as it is, and what to tell the user."""
    model = _pooled_fit(readings, _ANY_COST)
    rates = np.zeros(FIXED) if model is None else model.rates[:FIXED]
    if options.cost is not None:
        if not rates[:COST].any():
            return None, "found that `cost` matches the ranks as it is. To pin that, leave quadratic_length out."
        found = [two_digits(rate) for rate in rates / (rates[COST] or rates[TOKENS])]
        return found, f"found that time goes as {_formula(found)}."
    if not rates[PAIRS] and not rates[CUBES]:
        return None, (
            "found that long examples take no measurably longer for each token. To pin that, leave quadratic_length "
            "out. Under FSDP the ranks' waits can hide the cost, which find_quadratic_length would show."
        )
    quadratic = _pooled_fit(readings, _QUADRATIC) if rates[CUBES] else model
    value = None if quadratic is None else quadratic.quadratic_length
    pin = "" if value is None else f' To pin it, give quadratic_length={value:g} in place of "auto".'
    if pin and options.is_sized_by_budget:
        pin += " With max_tokens alone that makes more steps, so give a batch_size too to keep them."
    if not rates[CUBES] and value is not None:
        return [1.0, 1 / value, 0.0, 0.0], f"has timed the first steps, to match the ranks.{pin}"
    found = [two_digits(rate) for rate in rates / rates[TOKENS]]
    return found, f"found that time goes as {_formula(found)}.{pin}"


def _formula(rates: list[float]) -> str:
    return " + ".join(
        f"{rate:g} {term}" for rate, term in zip(rates, ("n", "n**2", "n**3", "cost"), strict=True) if rate
    )


def _pooled_fit(readings: Floats, columns: tuple[int, ...]) -> TimeModel | None:
    """Fits readings of shape (batches, ranks, columns)."""
    own = _fit(readings.reshape(-1, readings.shape[-1]), columns)
    if own is None or readings.shape[1] == 1:
        return own
    # Under FSDP the passes themselves hold collectives, so that every rank takes the time of the slowest.
    slowest = readings[np.arange(len(readings)), readings[..., PAIRS].argmax(axis=1)]
    in_lockstep = np.concatenate([slowest[:, None, :-1].repeat(readings.shape[1], axis=1), readings[..., -1:]], axis=-1)
    shared = _fit(in_lockstep.reshape(-1, readings.shape[-1]), columns)
    return _fit(slowest, columns) if shared is not None and shared.misfit < own.misfit / 2 else own


def _fit(readings: Floats, columns: tuple[int, ...], *, caution: float = 1) -> TimeModel | None:
    usable = readings[(readings[:, -1] > 0) & (readings[:, TOKENS] > 0)]
    if len(usable) < _FEWEST_READINGS:
        return None
    return fit_times(usable[:, :-1], usable[:, -1], columns, caution=caution)


def _advice(loader: Loader[Any], timed: list[_Timed]) -> str | None:
    """The line to print, if both halves of the batches show that long examples cost more, and ranks wait for it."""
    readings = _readings(loader, timed[:-1])
    # A slow spell of the machine can happen to fall on long examples, but hardly in both halves.
    for rows in (*np.array_split(readings, 2), readings):
        model = _fit(rows, _QUADRATIC, caution=2)
        if model is None or not model.quadratic_length:
            return None
    assert model is not None
    replicas = loader.membership.ranks()[0]
    steps = [batch.step for batch in timed]
    ranks = range(0, replicas, divide_up(replicas, _MOST_RANKS))
    by_batch = np.array([[_work_at(loader, step, rank) for rank in ranks] for step in steps])
    step_starts = [0, *(place + 1 for place, step in enumerate(steps[:-1]) if step.ends_step)]
    work = np.add.reduceat(by_batch, step_starts)
    waiting = _waiting_share(model.seconds(work))
    if waiting - _waiting_share(work[..., TOKENS]) < _LEAST_WAITING:
        return None  # what is left is no matter of length
    return (
        f"rankwise: ranks spend about {waiting:.0%} of their computing time waiting for the one with the longest "
        f'examples. To match them by time, give the loader quadratic_length="auto". It would measure about '
        f"quadratic_length={model.quadratic_length:g}."
    )


def _readings(loader: Loader[Any], timed: list[_Timed]) -> Floats:
    """For each of this rank's batches, its work and then its seconds, which are zero if they are not known."""
    rank = loader.membership.ranks()[1]
    seconds = [0.0 if batch.step.filler else batch.timer.seconds() or 0.0 for batch in timed]
    return np.column_stack([[_work_at(loader, batch.step, rank) for batch in timed], seconds])


def _work_at(loader: Loader[Any], step: StepInfo, rank: int) -> Floats:
    """The work of any rank's batch at this point."""
    progress: Any = step.progress
    assert loader.source.options is not None
    return work_of(progress.schedule.batch_lengths(progress.row - 1, rank), loader.source.options)


def _waiting_share(costs: Floats) -> float:
    return float(1 - costs.mean(axis=1).sum() / costs.max(axis=1).sum())
