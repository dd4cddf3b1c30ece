"""The speed of `quadratic_length="auto"` against the best value set by hand, on eight ranks' steps."""

from collections.abc import Sequence
from functools import partial

import torch

from benchmarks.learning import BATCH_SIZE, RANKS
from benchmarks.learning_runs import Mean
from benchmarks.learning_samplers import Samplers
from benchmarks.learning_tasks import Task
from benchmarks.learning_times import attention_share, auto_rates, quadratic_length_of, seconds_per_token
from benchmarks.tables import heading, row

# On a CPU, attention is about 5%, 25% and 60% of these models' work.
_TASK = partial(Task, "tokens", examples=4096)
TASKS = (_TASK(longest=128, width=64, heads=1), _TASK(width=32, heads=1), _TASK(width=32, heads=8))
_FACTORS = (0.5, 1, 2)  # of the measured value, to try by hand
_AUTO = "auto"


def run(tasks: Sequence[Task] = TASKS, seeds: int = 3) -> None:
    torch.set_num_threads(1)
    columns = "Measured value", "Best by hand", '`"auto"` over the best', "No value over the best"
    heading('Speed with `quadratic_length="auto"`', "Attention", *columns)
    for task, rates in zip(tasks, auto_rates(tasks, BATCH_SIZE, seeds), strict=True):
        measured = quadratic_length_of(task, BATCH_SIZE)
        by_hand = [None] if measured is None else [None, *(factor * measured for factor in _FACTORS)]
        ours = partial(Samplers(task.lengths, RANKS, BATCH_SIZE).ours, loss_unit=task.unit)
        samplers = {str(value): ours(quadratic_length=value) for value in by_hand} | {_AUTO: ours(rates)}

        steps = {name: [sampler.steps(seed) for seed in range(seeds)] for name, sampler in samplers.items()}
        seconds = seconds_per_token(task, steps)
        best = min(map(str, by_hand), key=lambda name: seconds[name].prod())
        speeds = [Mean.of_ratios(seconds[best] / seconds[name]) for name in (_AUTO, str(None))]
        row(f"{attention_share(task, measured):.0%}", measured, best, *(f"{speed:.3f}" for speed in speeds))
