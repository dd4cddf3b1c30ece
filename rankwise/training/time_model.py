"""A batch's time as a fixed part, and a part for each of its tokens, pairs, triples and the user's `cost`."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from rankwise.planning import PlanOptions
from rankwise.planning.arrays import Bools, Floats
from rankwise.planning.cost import users_costs

# The columns of a batch's work. The first four are those of `TimeRates`.
TOKENS, PAIRS, CUBES, COST, FIXED = range(5)
# By how many standard errors each must improve a fit to be part of it. Where two fit alike, the likelier is taken.
_EVIDENCE = {TOKENS: 0.0, PAIRS: 1.5, CUBES: 3.0, COST: 0.0, FIXED: 2.0}
_EXACT = 1e-6  # a relative misfit that is only rounding
_LATE = 3  # standard deviations; a batch that is later was held up by something else


def work_of(lengths: Floats, options: PlanOptions) -> Floats:
    """What one batch of these examples asks of a model, padding counted, over all sides."""
    computed = lengths if options.packed else np.broadcast_to(lengths.max(axis=0, initial=0), lengths.shape)
    cost = 0.0 if options.cost is None else users_costs(computed, options).sum()
    return np.array([computed.sum(), np.sum(computed**2), np.sum(computed**3), cost, 1.0])


class TimeModel(NamedTuple):
    """The seconds for each column of a batch's work."""

    rates: Floats
    misfit: float  # the typical relative distance of a batch's time from the model's

    def seconds(self, work: Floats) -> Floats:
        """The time of each batch."""
        return work @ self.rates

    @property
    def quadratic_length(self) -> float | None:
        """The length at which an example's pairs cost as much as its tokens. Times give it to two digits at best."""
        return two_digits(self.rates[TOKENS] / self.rates[PAIRS]) if self.rates[PAIRS] else None


def two_digits(value: float) -> float:
    """The value, rounded to two significant digits."""
    return float(f"{value:.2g}")


def fit_times(work: Floats, seconds: Floats, columns: Sequence[int], *, caution: float = 1) -> TimeModel:
    """The simplest model over these columns that explains the times. A rate that is lost in the noise is zero.

    `caution` multiplies the evidence that is asked of each part.
    """
    columns = [column for column in columns if work[:, column].any()]
    on_time = _on_time(work[:, columns], seconds)
    work, seconds = work[on_time], seconds[on_time]
    subsets = [subset for size in range(len(columns)) for subset in combinations(columns, size + 1)]
    # Batches under a budget hold about as many tokens, so a fixed part alone could pass for the tokens' part.
    subsets = [subset for subset in subsets if FIXED not in subset or TOKENS in subset or COST in subset]
    scored = []
    for subset in subsets:
        rates = np.zeros(work.shape[1])
        rates[list(subset)] = _least_relative_error(work[:, subset], seconds)
        if (rates >= 0).all() and len(subset) < max(len(seconds), 2):
            misfit = max(float(np.sqrt(np.mean(np.square(work @ rates / seconds - 1)))), _EXACT)
            evidence = sum((caution * _EVIDENCE[column]) ** 2 + 1 for column in subset)
            scored.append((2 * len(seconds) * np.log(misfit) + evidence, TimeModel(rates, misfit)))
    model = min(scored, key=lambda pair: pair[0])[1]
    if not model.rates[COST] and work[:, TOKENS].any():
        # Noise can hide the tokens' part where attention is nearly all of the time.
        model.rates[TOKENS] = max(model.rates[TOKENS], 0.01 * seconds.sum() / work[:, TOKENS].sum())
    return model


def _least_relative_error(work: Floats, seconds: Floats) -> Floats:
    design = work / seconds[:, None]  # a slow batch's time varies more, so each is scaled to a time of one
    scales = np.linalg.norm(design, axis=0)
    scales[scales == 0] = 1
    return np.linalg.lstsq(design / scales, np.ones(len(seconds)), rcond=_EXACT)[0] / scales


def _on_time(work: Floats, seconds: Floats) -> Bools:
    """Leaves out the batches that compiled a new shape, or that other work on the machine held up."""
    kept = np.ones(len(seconds), dtype=bool)
    for _ in range(2):
        expected = np.abs(work @ _least_relative_error(work[kept], seconds[kept]))
        lateness = np.log(seconds) - np.log(np.maximum(expected, _EXACT * seconds))
        usual = np.median(lateness[kept])
        deviation = 1.48 * np.median(np.abs(lateness[kept] - usual))  # as for a normal distribution
        kept = lateness <= usual + _LATE * deviation + 0.02
    return kept
