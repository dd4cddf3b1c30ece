"""How much data and time each sampler needs to reach the held-out loss of random steps, on eight ranks' steps."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import learning_samplers as samplers
from benchmarks.learning_runs import Curve, Results, curve, data_and_model, measure_quadratic_length, seconds_per_token
from benchmarks.learning_samplers import Sampler, examples_in
from benchmarks.learning_tasks import Task, classifier_task, language_tasks
from benchmarks.tables import heading, row
from rankwise.planning.measures import skew_of_steps

SEEDS = (0, 1, 2)
DEFAULT_RESULTS = Path.home() / ".cache/rankwise/learning.json"
RANDOM = "random steps, cut by length"
OURS = "rankwise"
_LONGER = 1.5  # random steps also run this much longer, to show what more data gains


@dataclass
class Comparison:
    task: Task
    samplers: dict[str, Sampler]
    curves: dict[str, list[Curve]]
    longer_random: list[Curve] | None

    def final(self, name: str, score: str) -> np.ndarray:
        """The score at the end of each seed's run."""
        return np.array([run[-1][score] for run in self.curves[name]])

    def extra_data(self, name: str) -> np.ndarray:
        """For each seed, with the loss taken to fall in a straight line against the logarithm of the data."""
        random_loss = self.final(RANDOM, "loss")
        gain = random_loss.mean() - np.mean([run[-1]["loss"] for run in self.longer_random])
        trained = self.final(name, "tokens") / self.final(RANDOM, "tokens")  # a sampler may leave examples out
        return trained * _LONGER ** ((self.final(name, "loss") - random_loss) / gain) - 1


def _samplers_for(task: Task, results: Results) -> dict[str, Sampler]:
    lengths, steps = task.lengths, task.steps_per_epoch
    setting = [*data_and_model(task)[:2], steps]
    # It is kept with the curves, as another measurement would give other batches.
    quadratic_length = results.get(["quadratic_length", *setting], partial(measure_quadratic_length, task))
    tune_lhotse = partial(samplers.best_lhotse_settings, lengths, steps, quadratic_length)
    synced = results.get(["Lhotse, synced", *setting], partial(tune_lhotse, sync=True))
    independent = results.get(["Lhotse, independent buckets", *setting], partial(tune_lhotse, sync=False))
    ours = samplers.ours(lengths, steps)
    mean_batch_size = len(lengths) / steps / samplers.RANKS
    return {
        "stock loader, one batch a rank": samplers.stock(len(lengths), steps, None),
        "stock loader, within our budget": samplers.stock(
            len(lengths), steps, int(ours.settings["max_tokens"] // lengths.max())
        ),
        RANDOM: samplers.cut_by_length(lengths, steps, quadratic_length),
        "Lhotse, synced": samplers.lhotse(lengths, synced),
        "Lhotse, independent": samplers.lhotse(lengths, independent),
        OURS: ours,
        f"{OURS}, measured cost": samplers.ours(lengths, steps, quadratic_length=quadratic_length),
        f"{OURS}, measured cost, max_batch_size": samplers.ours(
            lengths, steps, quadratic_length=quadratic_length, max_batch_size=round(2 * mean_batch_size)
        ),
    }


def compare(task: Task, results: Results) -> Comparison:
    """Trains every sampler with every seed, or reads the runs from `results`."""
    compared = _samplers_for(task, results)
    curves = {}
    for name, sampler in compared.items():
        # The stock loader has the same steps and gradients, and only takes longer over them.
        trained = compared[RANDOM] if name.startswith("stock") else sampler
        curves[name] = [curve(task, trained, seed, task.epochs, results) for seed in SEEDS]
    longer_epochs = task.epochs * _LONGER
    longer = None
    if longer_epochs.is_integer():
        longer = [curve(task, compared[RANDOM], seed, int(longer_epochs), results) for seed in SEEDS]
    return Comparison(task, compared, curves, longer)


def _time_samplers(comparison: Comparison, *, every: int) -> dict[str, float]:
    """Seconds a token, from one step in `every`. The stock loader's steps are slow and alike, so it has fewer."""
    steps = {}
    for name, sampler in comparison.samplers.items():
        stride = 3 * every if name.startswith("stock") else every
        steps[name] = sampler.steps(SEEDS[0], 0)[::stride]
    return seconds_per_token(comparison.task, steps)


def _skew(task: Task, sampler: Sampler) -> float:
    steps = [examples_in([step]) for step in sampler.steps(SEEDS[0], 0)]
    step_numbers = np.repeat(np.arange(len(steps)), [len(step) for step in steps])
    return skew_of_steps(task.lengths[np.concatenate(steps)].astype(float), step_numbers)


def _spread(values: np.ndarray, form: str) -> str:
    return f"{values.mean():{form}} ({values.min():{form}} to {values.max():{form}})"


def _speedups(seconds: dict[str, float], name: str) -> list[str]:
    """How much sooner than the better stock loader, and than Lhotse's best."""
    bests = (min(time for other, time in seconds.items() if other.startswith(peer)) for peer in ("stock", "Lhotse"))
    return [f"{best / seconds[name]:.2f}x" for best in bests]


def _print_settings(comparison: Comparison) -> None:
    task = comparison.task
    heading(f"{task.name}: settings for {len(task.train):,} texts", "Sampler", "Tokens a step", "Skew", "Settings")
    for name, sampler in comparison.samplers.items():
        settings = ", ".join(f"{option}={value}" for option, value in sampler.settings.items())
        steps = sampler.steps(SEEDS[0], 0)
        tokens = task.lengths[examples_in(steps)].sum()
        row(name, f"{tokens / len(steps):,.0f}", f"{_skew(task, sampler):.2f}", f"`{settings}`")


def _print_language(comparison: Comparison, rates: dict[str, float]) -> None:
    task = comparison.task
    tokens = task.epochs * task.lengths.sum()
    seconds = {name: rate * tokens * (1 + comparison.extra_data(name).mean()) for name, rate in rates.items()}
    columns = "Held-out loss", "Extra data", "Tokens a second", "Time to random steps' loss"
    heading(task.name, "Sampler", *columns, "Over stock", "Over Lhotse's best")
    for name, rate in rates.items():
        loss = f"{comparison.final(name, 'loss').mean():.3f}"
        extra = _spread(comparison.extra_data(name), ".1%")
        row(name, loss, extra, f"{1 / rate:,.0f}", f"{seconds[name]:.2f} s", *_speedups(seconds, name))


def _print_classifier(comparison: Comparison, rates: dict[str, float]) -> None:
    scores = {"loss": ".3f", "accuracy": ".1%", "calibration error": ".1%", "bias": "+.1%"}
    columns = "Held-out loss", "Accuracy", "Calibration error", "Predicted share less true", "Tokens a second"
    heading(comparison.task.name, "Sampler", *columns, "Speed over stock", "Over Lhotse's best")
    for name, rate in rates.items():
        cells = [_spread(comparison.final(name, score), form) for score, form in scores.items()]
        row(name, *cells, f"{1 / rate:,.0f}", *_speedups(rates, name))


def draw(timed: list[tuple[Comparison, dict[str, float]]], path: Path) -> None:
    """Held-out loss against data above, and against time below, as the mean over the seeds."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    figure = Figure(figsize=(4.4 * len(timed), 7.5), layout="constrained")
    columns = figure.subplots(2, len(timed), sharey="col", squeeze=False).T
    for (by_data, by_time), (comparison, rates) in zip(columns, timed, strict=True):
        for number, (name, runs) in enumerate(comparison.curves.items()):
            tokens, losses = np.mean([[(point["tokens"], point["loss"]) for point in run] for run in runs], axis=0).T
            shown = slice(len(tokens) // 4, None)  # the steep start would hide the differences
            width = 2.5 if name.startswith(OURS) else 1.2
            style = {"color": f"C{number}", "linewidth": width, "marker": ".", "label": name}
            by_time.plot(tokens[shown] * rates[name], losses[shown], **style)
            if not name.startswith("stock"):
                by_data.plot(tokens[shown] / 1e6, losses[shown], **style)
        for panel in (by_data, by_time):
            panel.axhline(comparison.final(RANDOM, "loss").mean(), color="grey", linestyle=":")
        by_data.set(title=comparison.task.name, xlabel="Millions of tokens")
        by_time.set(xlabel="Seconds", xscale="log")
        by_time.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        by_time.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        by_time.xaxis.set_minor_formatter(NullFormatter())
    figure.legend(*columns[0][1].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.supylabel("Held-out loss (the dotted line is where random steps end)")
    figure.savefig(path, dpi=100)


def run(results_file: Path, plot: Path | None) -> None:
    torch.set_num_threads(1)  # a rank's share of the machine
    torch.set_flush_denormal(True)  # they would slow some runs of a CPU and not others
    results = Results(results_file)
    by_token, by_example = (compare(task, results) for task in language_tasks(10_000, steps_per_epoch=90))
    classifier = compare(classifier_task(3000, steps_per_epoch=50), results)

    # The two losses share their model and batches, and so their times.
    language_rates = _time_samplers(by_token, every=1)
    classifier_rates = _time_samplers(classifier, every=3)
    _print_language(by_token, language_rates)
    _print_language(by_example, language_rates)
    _print_classifier(classifier, classifier_rates)
    _print_settings(by_token)
    _print_settings(classifier)
    if plot:
        draw([(by_token, language_rates), (by_example, language_rates), (classifier, classifier_rates)], plot)
