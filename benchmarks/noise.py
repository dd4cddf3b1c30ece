"""Noise: how far the gradients of a plan's steps are from the whole dataset's, over the same for random steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import nn

from benchmarks import corpora
from benchmarks.tables import heading, row
from rankwise import PadCollator
from rankwise.demo import LanguageModel, TokenDataset
from rankwise.planning import EpochPlan, Planner, PlanOptions, as_lengths

DEFAULT_CACHE = Path.home() / ".cache/rankwise"
CORPORA = {"functions": corpora.docstrings_and_functions, "classes": corpora.classes, "paragraphs": corpora.paragraphs}
LAYOUTS = ((8, 1), (2, 4), (1, 8), (1, 1))  # ranks and accumulation

_MOST_EXAMPLES = 4096
_LONGEST = 512
_SKETCH_SIZE = 256
_TRAINING_STEPS = 100
_TRAINING_EXAMPLES = 64  # in a step
_RANDOM_STEPS = 8192  # so many make the reference
_PLAN_SEEDS = 8

Unit = Literal["tokens", "examples"]
# A step's summed loss is divided by the count of a mean step, as in rankwise, or by its own, as in stock trainers.
Divisor = Literal["constant", "own count"]
Example = dict[str, torch.Tensor]
UNITS: tuple[Unit, ...] = ("tokens", "examples")


class Mean(NamedTuple):
    """A mean over seeds, with its standard error."""

    value: float
    error: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Mean":
        return cls(float(np.mean(values)), float(np.std(values, ddof=1) / np.sqrt(len(values))))

    def __format__(self, form: str) -> str:
        return f"{self.value:{form}} ± {self.error:{form}}"


@dataclass
class Gradients:
    """Each example's sketched gradient, under a loss that is a mean over `unit`."""

    sketches: np.ndarray  # of each example's summed loss; by example, that is its own mean loss
    lengths: np.ndarray
    unit: Unit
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


def sketch_gradients(
    model: nn.Module, optimizer: torch.optim.Adam, summed_loss: Callable[[int], torch.Tensor], examples: int
) -> np.ndarray:
    """The gradient of each example's loss, scaled by Adam's second moment to the power -1/4, in 256 numbers."""
    parameters = list(model.parameters())
    moments = torch.cat([optimizer.state[parameter]["exp_avg_sq"].flatten() for parameter in parameters])
    scale = (moments.sqrt() + optimizer.defaults["eps"]).rsqrt()
    # A count sketch: each entry is added with a random sign to a random one of the numbers, which keeps distances.
    generator = torch.Generator().manual_seed(0)
    places = torch.randint(_SKETCH_SIZE, scale.shape, generator=generator)
    signed_scale = scale * (2 * torch.randint(2, scale.shape, generator=generator) - 1)
    sketches = torch.zeros(examples, _SKETCH_SIZE)
    for index, sketch in enumerate(sketches):
        gradient = torch.cat([part.flatten() for part in torch.autograd.grad(summed_loss(index), parameters)])
        sketch.index_add_(0, places, gradient * signed_scale)
    return sketches.numpy()


def corpus_gradients(corpus: str, unit: Unit, cache: Path = DEFAULT_CACHE) -> Gradients:
    """The gradients of a briefly trained transformer on one of `CORPORA`. They are worked out once, and kept."""
    file = cache / f"noise-{corpus}-{unit}.npz"
    if not file.exists():
        texts = CORPORA[corpus]()[:_MOST_EXAMPLES]
        data = TokenDataset(texts[: len(texts) // 128 * 128], _LONGEST)  # whole steps at every size that is scored
        sketches = _train_and_sketch(data, unit)
        cache.mkdir(parents=True, exist_ok=True)
        np.savez(file, sketches=sketches, lengths=data.lengths)
    with np.load(file) as saved:
        return Gradients(saved["sketches"], saved["lengths"], unit)


def _train_and_sketch(data: TokenDataset, unit: Unit) -> np.ndarray:
    torch.manual_seed(0)
    model = LanguageModel(width=48, layers=1, longest=_LONGEST)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    lengths, collate = np.array(data.lengths), PadCollator()

    def summed_loss(indices: Sequence[int]) -> torch.Tensor:
        losses = model.label_losses(collate([data[index] for index in indices])).sum(dim=1)
        return losses.sum() if unit == "tokens" else (losses / torch.tensor(lengths[indices])).sum()

    rng = np.random.default_rng(0)
    for _ in range(_TRAINING_STEPS):
        step = rng.choice(len(data), _TRAINING_EXAMPLES, replace=False)
        count = lengths[step].sum() if unit == "tokens" else len(step)
        optimizer.zero_grad()
        for batch in np.array_split(step[lengths[step].argsort()], 8):  # by length, which only saves time
            (summed_loss(batch) / count).backward()
        optimizer.step()
    return sketch_gradients(model, optimizer, lambda index: summed_loss([index]), len(data))


def noise_of_options(gradients: Gradients, ranks: int, accumulation: int, **options: Any) -> Mean:
    """The noise of our plans under these `PlanOptions`, over several seeds."""
    planner = Planner(as_lengths(gradients.lengths), PlanOptions(**options), ranks, accumulation=accumulation)
    plans = (planner.plan(seed, epoch=0) for seed in range(_PLAN_SEEDS))
    return Mean.of([gradients.noise_of_plan(plan, planner.accumulation) for plan in plans])


def run(cache: Path = DEFAULT_CACHE) -> None:
    torch.set_num_threads(1)
    layouts = [f"{ranks} x {accumulation}" for ranks, accumulation in LAYOUTS]
    for unit in UNITS:
        heading(f"Noise with a loss by {unit[:-1]}, on ranks x accumulation", "Corpus", "Size", *layouts)
        for corpus in CORPORA:
            gradients = corpus_gradients(corpus, unit, cache)
            sizes = [("batch_size", size) for size in (1, 2, 4, 16)] + [("max_tokens", 4 * _LONGEST)]
            for option, size in sizes:
                means = [noise_of_options(gradients, *layout, loss_unit=unit, **{option: size}) for layout in LAYOUTS]
                row(corpus, f"`{option}={size}`", *(f"{mean:.2f}" for mean in means))
