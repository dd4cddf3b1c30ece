"""How much data and time each sampler needs to reach the held-out loss of random steps, on eight ranks' steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.learning_runs import DEFAULT_CACHE, Mean, Results, Run, digest
from benchmarks.learning_samplers import Sampler, Samplers, Step, examples_in
from benchmarks.learning_tasks import Task
from benchmarks.learning_times import attention_share, auto_rates, quadratic_length_of, seconds_per_token
from benchmarks.noise import task_gradients
from benchmarks.tables import heading, row

RANKS, BATCH_SIZE, SEEDS = 8, 16, 8
DEFAULT_RESULTS = DEFAULT_CACHE / "learning.json"
_TASK = partial(Task, examples=12_288, held_out=2048, width=32, learning_rate=3e-2)
TASKS = (_TASK("tokens"), _TASK("examples", network="Conformer"))

STOCK = "stock loader"
RANDOM = "random steps, cut by length"
LHOTSE = "Lhotse, defaults"
OURS = "rankwise"
_SHORTER = 2 / 3  # random steps also run for this share of the epoch, to show what data gains


@dataclass
class Outcome:
    """What a sampler gave with each seed."""

    steps: list[list[Step]]
    noise: np.ndarray
    loss: np.ndarray
    data_needed: np.ndarray  # over that of random steps


def peers_for(task: Task, results: Results, quadratic_length: float | None) -> dict[str, Sampler]:
    """Lhotse's settings are kept with the results, as another measurement would give other steps to train on."""
    make = Samplers(task.lengths, RANKS, BATCH_SIZE)
    first_measured = results.get(digest(task, "quadratic_length"), lambda: quadratic_length)
    tuned = partial(make.best_lhotse_settings, first_measured)
    lhotse_settings = {
        LHOTSE: make.lhotse_settings,
        "Lhotse, tuned, synced": partial(tuned, sync_buckets=True),
        "Lhotse, tuned, independent": partial(tuned, sync_buckets=False),
    }
    if task.unit == "examples":  # a batch of very many short examples would outweigh the rest of its step
        lhotse_settings["Lhotse, tuned, `max_cuts`"] = partial(tuned, sync_buckets=False, max_cuts=2 * BATCH_SIZE)
    peers = {STOCK: make.stock(), RANDOM: make.cut_by_length(quadratic_length)}
    for name, find in lhotse_settings.items():
        peers[name] = make.lhotse(results.get(digest(task, name, RANKS, BATCH_SIZE, first_measured), find))
    return peers


def ours_for(task: Task, results: Results, seeds: int) -> dict[str, Sampler]:
    """Each seed has its own measurement by "auto", which is kept with the results."""
    make = Samplers(task.lengths, RANKS, BATCH_SIZE)
    rates = results.get(digest(task, "auto", BATCH_SIZE, seeds), lambda: auto_rates([task], BATCH_SIZE, seeds)[0])
    return {OURS: make.ours(loss_unit=task.unit), f'{OURS}, `"auto"`': make.ours(rates, loss_unit=task.unit)}


def train(task: Task, samplers: dict[str, Sampler], results: Results, seeds: int) -> dict[str, Outcome]:
    """Trains every sampler with every seed, or reads the runs from `results`. None of this depends on a clock."""
    gradients = task_gradients(task, results.folder)
    steps = {name: [sampler.steps(seed) for seed in range(seeds)] for name, sampler in samplers.items()}
    examples = {name: [[examples_in([step]) for step in epoch] for epoch in steps[name]] for name in samplers}

    def losses(name: str, count: int | None = None) -> np.ndarray:
        divisor = samplers[name].divisor
        runs = [Run(task, epoch[:count], divisor, seed) for seed, epoch in enumerate(examples[name])]
        return results.held_out_losses(runs)

    # The loss is taken to fall in a straight line against the logarithm of the data.
    whole = len(steps[RANDOM][0])
    shorter = round(_SHORTER * whole)
    slope = np.mean(losses(RANDOM, shorter) - losses(RANDOM)) / np.log(whole / shorter)

    outcomes = {}
    for name, sampler in samplers.items():
        noise = np.array([gradients.noise(epoch, sampler.divisor) for epoch in examples[name]])
        # A sampler may leave examples out, or repeat some.
        trained = np.array([task.lengths[examples_in(epoch)].sum() for epoch in steps[name]]) / task.lengths.sum()
        loss = losses(name)
        outcomes[name] = Outcome(steps[name], noise, loss, trained * np.exp((loss - losses(RANDOM)) / slope))
    return outcomes


def _time(task: Task, outcomes: dict[str, Outcome]) -> dict[str, np.ndarray]:
    """Seconds a token. The seeds share an epoch's steps, and the stock loader's slow and alike steps are thinned."""
    steps = {}
    for name, outcome in outcomes.items():
        stride = len(outcome.steps) * (3 if name == STOCK else 1)
        steps[name] = [epoch[seed::stride] for seed, epoch in enumerate(outcome.steps)]
    return seconds_per_token(task, steps)


def _print_outcomes(title: str, outcomes: dict[str, Outcome], rates: dict[str, np.ndarray]) -> None:
    seconds = {name: rates[name] * outcome.data_needed for name, outcome in outcomes.items()}
    best_peer = min((name for name in seconds if not name.startswith(OURS)), key=lambda name: seconds[name].prod())
    references = {"Over stock": STOCK, "Over Lhotse's defaults": LHOTSE, "Over the best peer": best_peer}
    heading(title, "Sampler", "Noise", "Held-out loss", "Extra data", "Thousand tokens a second", *references)
    for name, outcome in outcomes.items():
        row(
            name,
            f"{Mean.of(outcome.noise):.2f}",
            f"{Mean.of(outcome.loss):.3f}",
            f"{Mean.of(outcome.data_needed - 1):.1%}",
            f"{Mean.of_ratios(1e-3 / rates[name]):,.0f}",
            *(f"{Mean.of_ratios(seconds[other] / seconds[name]):.2f}" for other in references.values()),
        )


def _print_settings(task: Task, samplers: dict[str, Sampler], outcomes: dict[str, Outcome]) -> None:
    heading(f"{task.name}: settings", "Sampler", "Steps", "Tokens a step", "Settings")
    for name, sampler in samplers.items():
        steps = outcomes[name].steps[0]
        settings = ", ".join(f"{option}={value!r}" for option, value in sampler.settings.items())
        row(name, len(steps), f"{task.lengths[examples_in(steps)].sum() / len(steps):,.0f}", f"`{settings}`")


def _draw(outcomes_by_task: dict[Task, dict[str, Outcome]], path: Path) -> None:
    """Extra data against noise, with the standard errors."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(4 * len(outcomes_by_task), 4), layout="constrained")
    panels = figure.subplots(1, len(outcomes_by_task), squeeze=False)[0]
    for panel, (task, outcomes) in zip(panels, outcomes_by_task.items(), strict=True):
        for name, outcome in outcomes.items():
            if name != STOCK:
                noise, extra = Mean.of(outcome.noise), Mean.of(outcome.data_needed - 1)
                marker = "o" if name.startswith(OURS) else "s"
                panel.errorbar(noise.value, extra.value, extra.error, noise.error, marker, label=name.replace("`", ""))
        panel.set(title=task.name, xlabel="Noise")
        panel.yaxis.set_major_formatter(PercentFormatter(xmax=1))
    panels[0].set(ylabel="Extra data")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def run(results_file: Path, plot: Path | None, tasks: Sequence[Task] = TASKS, seeds: int = SEEDS) -> None:
    torch.set_num_threads(1)  # a rank's share of the machine
    torch.set_flush_denormal(True)  # they would slow some runs of a CPU and not others
    results = Results(results_file)
    outcomes_by_task = {}
    for task in tasks:
        quadratic_length = quadratic_length_of(task, BATCH_SIZE)
        samplers = peers_for(task, results, quadratic_length) | ours_for(task, results, seeds)
        outcomes = outcomes_by_task[task] = train(task, samplers, results, seeds)
        title = f"{task.name}: attention is {attention_share(task, quadratic_length):.0%} of the work"
        _print_outcomes(title, outcomes, _time(task, outcomes))
        _print_settings(task, samplers, outcomes)
    if plot:
        _draw(outcomes_by_task, plot)
