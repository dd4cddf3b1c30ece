"""Times the steps of several ranks in one process, and measures what long examples cost a model."""

import contextlib
import io
import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks.launching import on_ranks
from benchmarks.learning_samplers import Step, examples_in
from benchmarks.learning_tasks import Batch, Task, collate
from rankwise import BucketLoader, TokenMeanLoss, find_quadratic_length

_TIMINGS = 3
_AUTO_RANKS = 2


def seconds_per_token(task: Task, steps_by_name: dict[str, list[list[Step]]]) -> dict[str, np.ndarray]:
    """For each name and each of its seeds. A step lasts as long as its slowest rank's passes, and the optimizer.

    Batches of one shape take one time, the best of three. All samplers' batches are timed in one shuffled order, as
    the machine's speed drifts. More timings only lower a time, so only the slowest ranks' batches need them all.
    """
    lengths, model = task.lengths, task.model(seed=0)
    times: dict[tuple[int, int], list[float]] = defaultdict(list)

    def shape(batch: list[int]) -> tuple[int, int]:
        return len(batch), lengths[batch].max()

    def best_time(batch: list[int]) -> float:
        return min(times[shape(batch)])

    def forward_and_backward(batch: Batch) -> None:
        model(batch).backward()

    all_steps = [step for seeds in steps_by_name.values() for steps in seeds for step in steps]
    due = {shape(batch): batch for step in all_steps for batch in step}
    while due:
        for batch in random.sample(list(due.values()), len(due)):
            times[shape(batch)].append(_seconds(forward_and_backward, task.batch(batch)))
        slowest = [max(step, key=best_time) for step in all_steps]
        due = {shape(batch): batch for batch in slowest if len(times[shape(batch)]) < _TIMINGS}
    optimizer = task.optimizer(model)
    optimizer_seconds = min(_seconds(optimizer.step) for _ in range(10))

    def rate(steps: list[Step]) -> float:
        seconds = sum(max(map(best_time, step)) + optimizer_seconds for step in steps)
        return seconds / lengths[examples_in(steps)].sum()

    return {name: np.array([rate(steps) for steps in seeds]) for name, seeds in steps_by_name.items()}


def _seconds(function: Callable[..., Any], *args: Any) -> float:
    started = time.perf_counter()
    function(*args)
    return time.perf_counter() - started


def quadratic_length_of(task: Task, batch_size: int) -> float | None:
    """What an expert would set by hand, from `find_quadratic_length`."""
    model = task.model(seed=0)
    budget = max(task.lengths.max(), 2 * batch_size * task.lengths.mean())  # its trials are full and half batches
    loader = BucketLoader(task.dataset, task.lengths, max_tokens=budget, collate_fn=collate, seed=0)
    return find_quadratic_length(loader, lambda batch: model(batch).backward(), model)


def attention_share(task: Task, quadratic_length: float | None) -> float:
    """Attention's share of the time that the texts take with no padding."""
    over_the_rest = np.average(task.lengths, weights=task.lengths) / (quadratic_length or np.inf)
    return over_the_rest / (1 + over_the_rest)


def auto_rates(tasks: Sequence[Task], batch_size: int, seeds: int) -> list[list[Any]]:
    """For each task and seed, the rates that `quadratic_length="auto"` measures on two real ranks."""
    return on_ranks(_AUTO_RANKS, _auto_rates_on_rank, tasks, batch_size, seeds)[0]


def _auto_rates_on_rank(tasks: Sequence[Task], batch_size: int, seeds: int) -> list[list[Any]]:
    with contextlib.redirect_stdout(io.StringIO()):  # the line with the value to pin must stay out of the tables
        return [[_train_until_measured(task, batch_size, seed) for seed in range(seeds)] for task in tasks]


def _train_until_measured(task: Task, batch_size: int, seed: int) -> Any:
    model = task.model(seed)
    loader = BucketLoader(
        task.dataset, task.lengths, batch_size=batch_size, quadratic_length="auto", collate_fn=collate, seed=seed
    )
    token_mean = TokenMeanLoss(loader, count=task.count)
    while True:
        for batch in loader:
            token_mean(model(batch), batch).backward()
            if loader.state.revisions.measured is not None:
                return loader.state.revisions.measured.rates
