"""Noise: how far the gradients of a plan's steps are from the whole dataset's, over the same for random steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.corpora import CORPORA
from benchmarks.learning_runs import DEFAULT_CACHE, Mean, digest, take_step
from benchmarks.learning_samplers import Divisor
from benchmarks.learning_tasks import MeanLoss, Task
from benchmarks.tables import heading, row
from rankwise.planning import EpochPlan, Planner, PlanOptions, as_lengths
from rankwise.planning.options import LossUnit

UNITS: tuple[LossUnit, ...] = ("tokens", "examples")
LAYOUTS = ((8, 1), (2, 4), (1, 8), (1, 1))  # ranks and accumulation
SIZES = (("batch_size", 4), ("batch_size", 16), ("max_tokens", 2048))

_MOST_EXAMPLES = 4096
_SKETCH_SIZE = 256
_TRAINING_STEPS = 100
_TRAINING_EXAMPLES = 64  # in a step
_RANDOM_STEPS = 8192  # so many make the reference
_PLAN_SEEDS = 8


@dataclass
class Gradients:
    """Each example's sketched gradient, under a loss that is a mean over `unit`."""

    sketches: np.ndarray  # of each example's summed loss; by example, that is its own mean loss
    lengths: np.ndarray
    unit: LossUnit
    _random_errors: dict[tuple[int, int], float] = field(default_factory=dict)

    def noise(self, steps: Sequence[Sequence[int]], divisor: Divisor) -> float:
        """The steps' mean squared error, over that of as many random steps of the same mean number of examples.

        The random steps are divided by their own count.
        """
        size = len(steps), sum(map(len, steps))
        if size not in self._random_errors:
            self._random_errors[size] = self._random_error(*size)
        return self._squared_error(steps, divisor) / self._random_errors[size]

    def noise_of_plan(self, plan: EpochPlan, accumulation: int) -> float:
        """The noise of our own plan. An epoch's last step is left out if it has fewer batches."""
        steps = plan.table[: len(plan) // accumulation * accumulation].reshape(len(plan) // accumulation, -1)
        examples = [np.concatenate([plan.batch(batch) for batch in step if batch >= plan.fillers]) for step in steps]
        return self.noise(examples, "constant")

    def _squared_error(self, steps: Sequence[Sequence[int]], divisor: Divisor) -> float:
        counts = self.lengths if self.unit == "tokens" else np.ones(len(self.lengths))
        sums = np.stack([self.sketches[step].sum(axis=0) for step in steps])
        step_counts = np.array([counts[step].sum() for step in steps])
        divisors = step_counts.mean() if divisor == "constant" else step_counts[:, None]
        errors = sums / divisors - self.sketches.sum(axis=0) / counts.sum()
        return float(np.square(errors).sum(axis=1).mean())

    def _random_error(self, steps: int, examples: int) -> float:
        rng = np.random.default_rng(0)
        # A sampler may repeat a few examples to fill its last step.
        orders = (np.resize(rng.permutation(len(self.lengths)), examples) for _ in range(4 + _RANDOM_STEPS // steps))
        return float(np.mean([self._squared_error(np.array_split(order, steps), "own count") for order in orders]))


def task_gradients(task: Task, cache: Path = DEFAULT_CACHE) -> Gradients:
    """The gradients of the task's model after brief training. They are worked out once, and kept."""
    file = cache / f"noise-{digest(task)}.npz"
    if not file.exists():
        cache.mkdir(parents=True, exist_ok=True)
        np.savez(file, sketches=_sketches(task, *_briefly_trained(task)))
    with np.load(file) as saved:
        return Gradients(saved["sketches"], task.lengths, task.unit)


def corpus_gradients(corpus: str, unit: LossUnit, cache: Path = DEFAULT_CACHE) -> Gradients:
    """Those of a transformer on one of `CORPORA`."""
    examples = min(len(CORPORA[corpus]()), _MOST_EXAMPLES) // 128 * 128  # whole steps at every batch size
    return task_gradients(Task(unit, examples, corpus=corpus), cache)


def _briefly_trained(task: Task) -> tuple[MeanLoss, torch.optim.AdamW]:
    model = task.model(seed=0)
    optimizer = task.optimizer(model)
    rng = np.random.default_rng(0)
    for _ in range(_TRAINING_STEPS):
        step = rng.choice(task.examples, _TRAINING_EXAMPLES, replace=False).tolist()
        take_step(task, model, optimizer, step, task.terms(step))
    return model, optimizer


def _sketches(task: Task, model: MeanLoss, optimizer: torch.optim.AdamW) -> np.ndarray:
    """The gradient of each example's loss, scaled by Adam's second moment to the power -1/4, in 256 numbers."""
    parameters = list(model.parameters())
    moments = torch.cat([optimizer.state[parameter]["exp_avg_sq"].flatten() for parameter in parameters])
    scale = (moments.sqrt() + optimizer.defaults["eps"]).rsqrt()
    # A count sketch: each entry is added with a random sign to a random one of the numbers, which keeps distances.
    generator = torch.Generator().manual_seed(0)
    places = torch.randint(_SKETCH_SIZE, scale.shape, generator=generator)
    signed_scale = scale * (2 * torch.randint(2, scale.shape, generator=generator) - 1)
    sketches = torch.zeros(task.examples, _SKETCH_SIZE)
    for index, sketch in enumerate(sketches):
        parts = torch.autograd.grad(model.summed(task.batch([index])), parameters)
        sketch.index_add_(0, places, torch.cat([part.flatten() for part in parts]) * signed_scale)
    return sketches.numpy()


def noise_of_options(gradients: Gradients, ranks: int, accumulation: int, **options: Any) -> Mean:
    """The noise of our plans under these `PlanOptions`, over several seeds."""
    planner = Planner(as_lengths(gradients.lengths), PlanOptions(**options), ranks, accumulation=accumulation)
    plans = (planner.plan(seed, epoch=0) for seed in range(_PLAN_SEEDS))
    return Mean.of([gradients.noise_of_plan(plan, planner.accumulation) for plan in plans])


def run(cache: Path = DEFAULT_CACHE) -> None:
    torch.set_num_threads(1)
    layouts = [f"{ranks} x {accumulation}" for ranks, accumulation in LAYOUTS]
    for unit in UNITS:
        title = f"Noise with a loss by {unit[:-1]}, on ranks x accumulation"
        heading(title, "Corpus", "Size", *layouts, '8 x 1, `"auto"`')
        for corpus in CORPORA:
            gradients = corpus_gradients(corpus, unit, cache)
            # What "auto" would measure if attention were a fifth of the work.
            rates = (1, 0.25 / np.average(gradients.lengths, weights=gradients.lengths))
            for option, size in SIZES:
                options = {"loss_unit": unit, option: size}
                means = [noise_of_options(gradients, *layout, **options) for layout in LAYOUTS]
                means.append(noise_of_options(gradients, 8, 1, quadratic_length="auto", measured_time=rates, **options))
                row(corpus, f"`{option}={size}`", *(f"{mean:.2f}" for mean in means))
