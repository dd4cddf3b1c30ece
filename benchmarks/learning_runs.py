"""Trains and times the steps of eight ranks in one process."""

import hashlib
import json
import random
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.learning_samplers import RANKS, Sampler, Step, examples_in, our_loaders
from benchmarks.learning_tasks import Task, collate, count_examples
from rankwise import TokenMeanLoss, find_quadratic_length

_WARM_UP = 0.05  # the share of a run in which the learning rate rises; it then falls to zero
_TIMINGS = 3

Curve = list[dict[str, float]]  # the held-out scores at a few points of a run, each with the "tokens" trained so far


class Results:
    """Results that are kept in a file, each under a digest of all that it depends on."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._saved = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}

    def get(self, depends_on: Any, compute: Callable[[], Any]) -> Any:
        key = hashlib.sha256(json.dumps(depends_on).encode()).hexdigest()
        if key not in self._saved:
            self._saved[key] = compute()
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps(self._saved), encoding="utf-8")
        return self._saved[key]


def _new_model(task: Task, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return task.make_model().train()


def data_and_model(task: Task) -> list[Any]:
    """What stands for the task in the key of a result."""
    return [task.lengths.tolist(), len(task.held_out), repr(task.make_model())]


def measure_quadratic_length(task: Task) -> float | None:
    model = _new_model(task, 0)
    budget = max(task.lengths.max(), task.lengths.sum() / task.steps_per_epoch / RANKS)
    loader = our_loaders(task.train, task.lengths, 0, max_tokens=budget, collate_fn=collate)[0]
    return find_quadratic_length(loader, lambda batch: model(batch).backward(), model)


def curve(task: Task, sampler: Sampler, seed: int, epochs: int, results: Results) -> Curve:
    """The run's held-out scores. It is trained again only if the task, the weighting or any batch has changed."""
    steps = [step for epoch in range(epochs) for step in sampler.steps(seed, epoch)]
    if sampler.weighting == "TokenMeanLoss":
        gradients = partial(_our_gradients, task, sampler, seed, epochs)
    else:
        gradients = partial(_peer_gradients, task, steps)
    settings = [task.name, task.learning_rate, task.evaluations, sampler.weighting, seed]
    with redirect_stdout(sys.stderr):  # our line about waiting ranks must stay out of the tables
        return results.get(
            [*data_and_model(task), *settings, steps], partial(_train, task, seed, len(steps), gradients)
        )


def _train(task: Task, seed: int, steps: int, gradients: Callable[[nn.Module], Iterator[list[int]]]) -> Curve:
    """`gradients(model)` puts each step's gradient into the model, and then yields that step's examples."""
    model = _new_model(task, seed)
    optimizer = task.optimizer(model)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min((done + 1) / (_WARM_UP * steps), (1 - done / steps) / (1 - _WARM_UP))
    )
    evaluated = np.linspace(0, steps, task.evaluations + 1).round()
    points, tokens = [], 0
    for done, examples in enumerate(gradients(model), start=1):
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        tokens += int(task.lengths[examples].sum())
        if done in evaluated:
            with torch.no_grad():
                points.append({"tokens": tokens, **task.evaluate(model, task.held_out_batches)})
    return points


def _peer_gradients(task: Task, steps: list[Step], model: nn.Module) -> Iterator[list[int]]:
    """A step's summed loss over its own count on all ranks, as in the Trainer of transformers."""
    for step in steps:
        batches = [task.batch(batch) for rank in step for batch in rank]
        divisor = sum(map(task.count, batches))
        for batch in batches:
            (model(batch) * task.count(batch) / divisor).backward()
        yield examples_in([step])


def _our_gradients(task: Task, sampler: Sampler, seed: int, epochs: int, model: nn.Module) -> Iterator[list[int]]:
    loaders = our_loaders(task.train, task.lengths, seed, collate_fn=collate, **sampler.settings)
    count = "examples" if task.count is count_examples else "labels"
    token_means = [TokenMeanLoss(loader, count=count) for loader in loaders]
    for _ in range(epochs):
        for batches in zip(*loaders, strict=True):
            for token_mean, batch in zip(token_means, batches, strict=True):
                (token_mean(model(batch), batch) / RANKS).backward()  # as DDP averages the ranks' gradients
            yield [index for loader in loaders if not loader.filler for index in loader.step.indices]


def seconds_per_token(task: Task, steps_by_name: dict[str, list[Step]]) -> dict[str, float]:
    """A step lasts as long as its slowest rank's forward and backward passes, and then the optimizer.

    Batches of one shape take one time, the best of three. All samplers' batches are timed in one shuffled order, as
    the machine's speed drifts. More timings only lower a time, so only the slowest ranks' batches need them all.
    """
    model = _new_model(task, 0)
    optimizer = task.optimizer(model)
    times: dict[tuple[int, int], list[float]] = defaultdict(list)

    def shape(batch: list[int]) -> tuple[int, int]:
        return len(batch), task.lengths[batch].max()

    def rank_seconds(batches: list[list[int]]) -> float:
        return sum(min(times[shape(batch)], default=np.inf) for batch in batches)

    def forward_and_backward(batch: dict[str, torch.Tensor]) -> None:
        model(batch).backward()

    all_steps = [step for steps in steps_by_name.values() for step in steps]
    due = {shape(batch): batch for step in all_steps for rank in step for batch in rank}
    while due:
        for batch in random.sample(list(due.values()), len(due)):
            times[shape(batch)].append(_seconds(forward_and_backward, task.batch(batch)))
        slowest = [batch for step in all_steps for batch in max(step, key=rank_seconds)]
        due = {shape(batch): batch for batch in slowest if len(times[shape(batch)]) < _TIMINGS}
    optimizer_seconds = min(_seconds(optimizer.step) for _ in range(10))

    rates = {}
    for name, steps in steps_by_name.items():
        seconds = sum(max(map(rank_seconds, step)) + optimizer_seconds for step in steps)
        rates[name] = seconds / task.lengths[examples_in(steps)].sum()
    return rates


def _seconds(function: Callable[..., Any], *args: Any) -> float:
    started = time.perf_counter()
    function(*args)
    return time.perf_counter() - started
