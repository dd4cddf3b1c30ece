"""Measures how much more a token costs in a long example than in a short one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from rankwise.distributed.collectives import gather_objects
from rankwise.loading.bucket_loader import BucketLoader
from rankwise.planning import FixedShapes, PlanOptions
from rankwise.planning.arrays import Floats, Ints, divide_up
from rankwise.planning.cost import both_sides, over_budget, padded_lengths, size_limits, stock_budget
from rankwise.training.restoring import accelerators_of, after_training
from rankwise.training.time_model import FIXED, PAIRS, TOKENS, fit_times, work_of
from rankwise.training.timer import Stopwatch
from rankwise.training.trials import indexed_source, trial_batch

# The trial lengths are those below which these shares of the data's tokens lie.
_TOKEN_SHARES = (0.05, 0.25, 0.5, 0.7, 0.85, 0.95, 0.99)
_FEWEST_ROUNDS = 4
_MOST_ROUNDS = 24
_SPARE_SECONDS = 10
_LEAST_GAIN = 0.02  # if attention adds less than this share to the longest batch, matching ranks by it gains nothing


class _Trial(NamedTuple):
    indices: list[int]
    shape: tuple[int, int] | None
    work: Floats


def find_quadratic_length(
    loader: BucketLoader[Any],
    step: Callable[[Any], Any],
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
) -> float | None:
    """Measures the loader's `quadratic_length` on your training step, so that no rank waits for long examples.

    It times 56 steps, and more for up to ten seconds, on batches of short to long examples within the loader's budget.
    Every rank must call, and all get the same value. The model, the optimizer and the random streams are left as they
    were. Times vary, so measure once and write the value into your configuration.

    Args:
        loader: Gives the data, `collate_fn` and budget. It is not changed.
        step: Takes a batch as the loader yields it, and runs forward, backward and the optimizer.
        model: The model that `step` trains.
        optimizer: The optimizer that `step` uses, if any.

    Returns:
        The length q at which an example of length n takes time in proportion to n + n*n/q. It is None, the loader's
        default, if long examples take no measurably longer for each token.

    Example:
        >>> def step(batch):
        ...     model(batch).backward()
        ...     optimizer.step()
        ...     optimizer.zero_grad()
        >>> find_quadratic_length(loader, step, model, optimizer)
        640.0
    """
    source = indexed_source(loader, caller="find_quadratic_length")
    options = source.options
    if options.max_tokens is None:
        options = replace(options, max_tokens=stock_budget(source.lengths, options))
    trials = _choose_trials(source.lengths, None if source.groups is None else source.groups.numbers, options)
    if not trials:
        return None
    devices = accelerators_of(model)

    def time_all() -> list[float]:
        # Batches are made anew each time, as a step may change its batch.
        batches = (trial_batch(loader, options, trial.indices, trial.shape) for trial in trials)
        return [_time_step(step, batch, devices) for batch in batches]

    with after_training(model, optimizer):
        rounds = [time_all() for _ in range(_FEWEST_ROUNDS)]
        # Short steps are the noisiest, and the cheapest to repeat. The ranks must agree, in case `step` communicates.
        affordable = min(gather_objects(int(_SPARE_SECONDS / sum(rounds[-1]))))
        rounds += [time_all() for _ in range(min(affordable, _MOST_ROUNDS - _FEWEST_ROUNDS))]

    # Compiling a new shape and other work on the machine only ever add time, so a batch's best time is its own.
    seconds = np.median(gather_objects(np.min(rounds, axis=0)), axis=0)
    work = np.array([trial.work for trial in trials])
    times = fit_times(work, seconds, (TOKENS, PAIRS, FIXED))
    is_measurable = len(np.unique(work[:, PAIRS] / work[:, TOKENS])) > 1
    matters = np.max(times.rates[PAIRS] * work[:, PAIRS] / seconds) >= _LEAST_GAIN
    found = times.quadratic_length if is_measurable and matters else None
    # Processors of different kinds may round the fit differently, and plans must agree exactly.
    return gather_objects(found)[0]


def _time_step(step: Callable[[Any], Any], batch: Any, devices: set[torch.device]) -> float:
    for device in devices:
        torch.accelerator.synchronize(device)
    stopwatch = Stopwatch(torch.device("cpu"))  # the step may span several devices
    step(batch)
    for device in devices:
        torch.accelerator.synchronize(device)
    stopwatch.stop()
    return stopwatch.seconds() or 0.0


def _choose_trials(lengths: Floats, groups: Ints | None, options: PlanOptions) -> list[_Trial]:
    """A full and a half batch at each of a few lengths. The halves show the time that any batch takes."""
    usable = np.flatnonzero(~over_budget(lengths, options) & (both_sides(lengths) > 0))
    if not len(usable):
        return []
    by_length = usable[np.argsort(both_sides(lengths)[usable], kind="stable")]
    tokens_so_far = np.cumsum(both_sides(lengths)[by_length])
    places = np.searchsorted(tokens_so_far, np.multiply(_TOKEN_SHARES, tokens_so_far[-1]))
    trials = []
    for place in np.unique(places):
        longest_first = by_length[place::-1]
        if groups is not None:
            longest_first = longest_first[groups[longest_first] == groups[longest_first[0]]]
        full = _full_batch(longest_first, lengths, options)
        half = full[: divide_up(len(full), 2)]
        trials += [_trial_of(full, lengths, options), _trial_of(half, lengths, options)]
    return trials


def _full_batch(longest_first: Ints, lengths: Floats, options: PlanOptions) -> Ints:
    """As many of the first examples as fit the budget together."""
    most = size_limits(padded_lengths(lengths[longest_first[:1]], options), options)[0]
    candidates = longest_first[:most]
    # With two sides, a later example may be the longest on one of them.
    longest_so_far = np.maximum.accumulate(padded_lengths(lengths[candidates], options))
    fits = np.arange(len(candidates)) < size_limits(longest_so_far, options)
    return candidates[fits]


def _trial_of(indices: Ints, lengths: Floats, options: PlanOptions) -> _Trial:
    if not isinstance(options.buckets, FixedShapes):
        return _Trial(indices.tolist(), None, work_of(lengths[indices], options))
    multiple = options.buckets.batch_multiple
    rows = max(len(indices) // multiple, 1) * multiple
    length = int(padded_lengths(lengths[indices], options).max())
    return _Trial(indices[:rows].tolist(), (rows, length), work_of(np.full(rows, float(length)), options))
