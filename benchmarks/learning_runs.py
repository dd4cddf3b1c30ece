"""Trains on the steps of several ranks in one process, and keeps the results between runs."""

import hashlib
import json
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.learning_samplers import Divisor, cut_by_cost
from benchmarks.learning_tasks import MeanLoss, Task

DEFAULT_CACHE = Path.home() / ".cache/rankwise"

_WARM_UP = 0.1  # the share of a run in which the learning rate rises; it then falls to zero
_LARGEST_NORM = 1.0
_BATCHES_A_STEP = 8
_EVALUATION_ROWS = 32


class Mean(NamedTuple):
    """A mean over seeds, with its standard error."""

    value: float
    error: float

    @classmethod
    def of(cls, values: Sequence[float] | np.ndarray) -> "Mean":
        return cls(float(np.mean(values)), float(np.std(values, ddof=1) / np.sqrt(len(values))))

    @classmethod
    def of_ratios(cls, ratios: np.ndarray) -> "Mean":
        """The geometric mean, which favors neither side of a ratio."""
        logarithm = cls.of(np.log(ratios))
        value = float(np.exp(logarithm.value))
        return cls(value, value * logarithm.error)

    def __format__(self, form: str) -> str:
        return f"{self.value:{form}} ± {self.error:{form}}"


class Run(NamedTuple):
    """All that a run's held-out loss depends on. Which rank takes an example changes no gradient."""

    task: Task
    steps: list[list[int]]
    divisor: Divisor
    seed: int


def digest(task: Task, *more: Any) -> str:
    """A name for a result that depends on the task's model and texts, and on `more`."""
    described = [repr(task), repr(task.model(seed=0)), task.all_lengths.tolist(), *more]
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:16]


class Results:
    """Results that are kept in a file, each under its `digest`."""

    def __init__(self, path: Path) -> None:
        self.folder = path.parent
        self._path = path
        self._saved = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}

    def get(self, key: str, compute: Callable[[], Any]) -> Any:
        if key not in self._saved:
            self._saved[key] = compute()
            self.folder.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps(self._saved), encoding="utf-8")
        return self._saved[key]

    def held_out_losses(self, runs: Sequence[Run]) -> np.ndarray:
        """Trains those of the runs that are new, one on each core."""
        keys = [digest(run.task, [sorted(step) for step in run.steps], run.divisor, run.seed) for run in runs]
        new = {key: run for key, run in zip(keys, runs, strict=True) if key not in self._saved}
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
            losses = pool.map(held_out_loss, new.values())
            for key in new:
                self.get(key, partial(next, losses))
        return np.array([self._saved[key] for key in keys])


def take_step(task: Task, model: MeanLoss, optimizer: torch.optim.Optimizer, step: list[int], divisor: float) -> None:
    """One optimizer step on these examples. They are batched by length, which only saves time."""
    optimizer.zero_grad()
    for batch in cut_by_cost(step, task.lengths, _BATCHES_A_STEP):
        (model.summed(task.batch(batch)) / divisor).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), _LARGEST_NORM)
    optimizer.step()


def held_out_loss(run: Run) -> float:
    """Trains the task's model on the run's steps, and gives its mean loss on the held-out texts."""
    task, steps = run.task, len(run.steps)
    model = task.model(run.seed)
    optimizer = task.optimizer(model)
    mean_terms = np.mean([task.terms(step) for step in run.steps])
    for done, step in enumerate(run.steps):
        share = min((done + 1) / (_WARM_UP * steps), (1 - done / steps) / (1 - _WARM_UP), 1)
        optimizer.param_groups[0]["lr"] = share * task.learning_rate
        take_step(task, model, optimizer, step, mean_terms if run.divisor == "constant" else task.terms(step))

    held_out = task.examples + task.all_lengths[task.examples :].argsort()
    with torch.no_grad():
        batches = np.array_split(held_out, max(1, len(held_out) // _EVALUATION_ROWS))
        return sum(float(model.summed(task.batch(batch))) for batch in batches) / task.terms(held_out)
