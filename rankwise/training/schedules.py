"""Keeps learning-rate schedules on course through a resume on other ranks.

A resume keeps the optimizer steps, and most schedulers save their own horizon. `LambdaLR`, which all of the schedules
in transformers use, does not. A script builds its function anew from `len(loader)`, before the checkpoint is loaded,
and that length changes with the ranks. So a checkpoint holds a few values of the function, to compare with.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from rankwise.state.position import Horizon

Factor = Callable[[Any], float]

_SAMPLED_AT = (0.25, 0.5, 1, 1.1, 1.5)  # as multiples of the scheduler's present step


class Schedules:
    """Saves what is needed to recognize the schedules, and puts them back as they were."""

    def __init__(self) -> None:
        self.first_horizon: Horizon | None = None  # of the run that set the schedules' course, if that is not this one

    def save(self, schedulers: Sequence[Any], horizon: Horizon) -> dict[str, Any]:
        """Plain data for a checkpoint."""
        functions = [
            _describe(scheduler.lr_lambdas[group], scheduler.last_epoch) for scheduler, group in _lambdas(schedulers)
        ]
        return {"horizon": list(self.first_horizon or horizon), "functions": functions}

    def restore(self, schedulers: Sequence[Any], saved: dict[str, Any], horizon: Horizon) -> None:
        """Undoes what the new `horizon` has done to the schedules. Call it only where the saved steps are kept."""
        first = self.first_horizon = Horizon(*saved["horizon"])
        if first == horizon:
            return
        lengths = (1, horizon.batches / first.batches, horizon.optimizer_steps / first.optimizer_steps)
        stretches = [length * ranks for length, ranks in product(lengths, (1, horizon.processes / first.processes))]
        for (scheduler, group), description in zip(_lambdas(schedulers), saved["functions"], strict=False):
            candidates = _candidates(scheduler.lr_lambdas[group], description["keywords"], stretches)
            same = next((function for function in candidates if _agrees(function, description["values"])), None)
            if same is not None:
                scheduler.lr_lambdas[group] = same
            else:
                warnings.warn(
                    "The learning-rate schedule is not the one in the checkpoint, and the new ranks or budget alone "
                    "do not explain that. If you did not mean to change it, do not build it from len(loader): give it "
                    "its number of optimizer steps as a constant.",
                    stacklevel=2,
                )


def _lambdas(schedulers: Sequence[Any]) -> Iterator[tuple[LambdaLR, int]]:
    for scheduler in schedulers:
        if isinstance(scheduler, LambdaLR):
            yield from ((scheduler, group) for group in range(len(scheduler.lr_lambdas)))


def _describe(function: Factor, step: int) -> dict[str, Any]:
    steps = sorted({round(step * multiple) for multiple in _SAMPLED_AT})
    keywords = function.keywords if isinstance(function, partial) else {}
    return {
        "values": [[at, value] for at in steps if (value := _value(function, at)) is not None],
        "keywords": {name: value for name, value in keywords.items() if type(value) in (int, float)},
    }


def _value(function: Factor, step: int) -> float | None:
    try:
        return float(function(step))
    except Exception:  # a user's function need not be defined past its end, and must not fail a checkpoint
        return None


def _agrees(function: Factor, values: Sequence[Sequence[Any]]) -> bool:
    found = [(_value(function, step), saved) for step, saved in values]
    return all(value is not None and math.isclose(value, saved, abs_tol=1e-12) for value, saved in found)


def _candidates(function: Factor, saved_keywords: dict[str, float], stretches: list[float]) -> Iterator[Factor]:
    """The function as it is, and as it would be without each change that the new horizon could have made."""
    yield function
    if isinstance(function, partial) and saved_keywords:
        changed = {name: saved for name, saved in saved_keywords.items() if function.keywords.get(name, saved) != saved}
        for stretch in stretches:
            # Scripts round, as in int(0.1 * steps).
            pairs = [(function.keywords[name], saved * stretch) for name, saved in changed.items()]
            if all(math.isclose(now, expected, rel_tol=0.02, abs_tol=1 + stretch) for now, expected in pairs):
                yield partial(function, **changed)
    for stretch in stretches:
        yield partial(_stretched, function, stretch)


def _stretched(function: Factor, stretch: float, step: int) -> float:
    return function(step * stretch)
