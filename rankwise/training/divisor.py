"""The number by which an optimizer step's summed loss is divided: the count of a mean step.

Every example weighs the same only while that number stands still. So it is no running mean. It starts from a sample,
and moves only when the counts of earlier steps show that it is off by more than their noise explains.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rankwise.planning.arrays import Floats

_STEPS_KEPT = 128
_SUMS_KEPT = 32
_LASTING = 16  # steps; a shorter spell, such as an epoch's costliest steps, is no change in the data
_STANDARD_ERRORS = 4
_LEAST_CHANGE = 0.1
_LEAST_CORRECTION = 0.05
_MORE_PRECISE = 0.8  # an estimate with this share of the divisor's error may replace it
_ROUGH = 0.15  # a relative error
_STEADY_STEPS = 8
_STEADY_ERROR = 0.07


class Estimate(NamedTuple):
    """The count of a mean step, as some steps tell it."""

    terms: float
    error: float  # the relative standard error
    spread: float  # how far one step is from what its size predicts, relative to `terms`


def estimate(steps: Sequence[Sequence[float]]) -> Estimate:
    """Scales the steps' counts up to a mean step, by their examples or their length: whichever predicts them better.

    Each step is its count, and then its size by examples and by length as shares of a mean step.
    """
    terms, sizes = _terms_and_sizes(steps)
    if not terms.sum() or not sizes.sum():
        return Estimate(0.0, 1.0, 0.0)
    count = terms.sum() / sizes.sum()
    error = float(np.linalg.norm(terms - count * sizes) / terms.sum())
    luck = math.sqrt(0.5 / len(steps) ** 3)  # a few steps may agree by chance
    return Estimate(float(count), math.hypot(error, luck), error * math.sqrt(len(steps)))


def goes_by_length(steps: ArrayLike) -> bool:
    """Whether length predicts these counts better than the number of examples does."""
    terms, by_examples, by_length = np.transpose(steps)
    # Where both fit, rounding must not choose, as it differs with the ranks.
    return _misfit(terms, by_length) < _misfit(terms, by_examples) - 1e-9 * terms.sum()


def _terms_and_sizes(steps: Sequence[Sequence[float]]) -> tuple[Floats, Floats]:
    table = np.asarray(steps, dtype=np.float64)
    return table[:, 0], table[:, 2 if goes_by_length(table) else 1]


def _misfit(terms: Floats, sizes: Floats) -> float:
    return float(np.linalg.norm(terms - sizes * terms.sum() / sizes.sum())) if sizes.sum() else math.inf


@dataclass
class Divisor:
    """One loss's divisor, with the counts of the steps since the data last changed. All fields are plain data."""

    count: float
    error: float
    spread: float
    steps: int  # how many it was worked out from
    recent: list[list[float]] = field(default_factory=list)  # as `estimate` takes them
    # Rare labels take more steps to tell their mean, so steps that leave `recent` are added to these sums in turn.
    earlier: list[list[float]] = field(default_factory=list)
    earlier_steps: int = 0

    @property
    def is_rough(self) -> bool:
        """Whether it rests on so few batches that each further step is worth a look."""
        return self.error > _ROUGH

    @property
    def is_steady(self) -> bool:
        """Whether each of the latest steps had the count that its size predicts, so that one step shows a change."""
        latest = self.recent[-_STEADY_STEPS:]
        if len(latest) < _STEADY_STEPS:
            return False
        by_examples = max(abs(terms / self.count - examples) for terms, examples, _ in latest)
        by_length = max(abs(terms / self.count - length) for terms, _, length in latest)
        return min(by_examples, by_length) < _STEADY_ERROR

    def scale(self, factor: float) -> None:
        """Follows the user's own change of the step's size."""
        self.count *= factor
        self.recent = [[terms * factor, *sizes] for terms, *sizes in self.recent]
        self.earlier = [[terms * factor, *sizes] for terms, *sizes in self.earlier]

    def review(self, steps: list[list[float]]) -> None:
        """Takes the counts of further steps, and moves if the data has changed or they tell its mean better."""
        self.recent = [*self.recent, *steps]
        while len(self.recent) > _STEPS_KEPT:
            self._add_to_earlier(self.recent.pop(0))
        if self.recent and not self._follow_change():
            self._refine()

    def add_to_epoch(self, steps: list[list[float]]) -> None:
        """In an epoch that is sorted by length, counts drift with no change in the data. Only their sum is kept."""
        if steps:
            self.recent = [np.sum([*self.recent, *steps], axis=0).tolist()]

    def end_epoch(self) -> None:
        """Moves to the mean of what `add_to_epoch` was given."""
        count = estimate(self.recent).terms if self.recent else 0
        if count and self._distance_to(count) > _LEAST_CORRECTION:
            self.count = count
        self.recent = []

    def _add_to_earlier(self, step: list[float]) -> None:
        place = self.earlier_steps % _SUMS_KEPT
        if place < len(self.earlier):
            step = [old + new for old, new in zip(self.earlier[place], step, strict=True)]
        self.earlier = [*self.earlier[:place], step, *self.earlier[place + 1 :]]
        self.earlier_steps += 1

    def _follow_change(self) -> bool:
        terms, sizes = _terms_and_sizes(self.recent)
        excess = np.cumsum((terms - self.count * sizes)[::-1])
        steps = np.arange(1, len(terms) + 1)
        since_change = int(steps[np.argmax(np.abs(excess) / np.sqrt(steps))])
        if since_change < _LASTING:
            return False
        latest = self.recent[-(since_change * 3 // 4) :]  # the change itself may be placed a few steps too early
        found = estimate(latest)
        ratio = found.terms / self.count
        # A run of small counts looks precise by itself, even where the data has rare large ones.
        noise = max(self.spread, found.spread * ratio) / math.sqrt(since_change)
        if not found.terms or abs(ratio - 1) < max(_LEAST_CHANGE, _STANDARD_ERRORS * noise):
            return False
        self.count, self.error, self.spread, self.steps = *found, len(latest)
        self.recent, self.earlier, self.earlier_steps = latest, [], 0
        return True

    def _refine(self) -> None:
        found, steps = estimate(self.earlier + self.recent), self.earlier_steps + len(self.recent)
        error = max(found.error, self.spread / math.sqrt(steps))
        is_better = error < _MORE_PRECISE * self.error or (self.is_rough and steps > self.steps)
        if not found.terms or not is_better:
            return
        if self._distance_to(found.terms) > np.clip(1.5 * error, _LEAST_CORRECTION, _LEAST_CHANGE):
            self.count, self.error, self.spread, self.steps = found.terms, error, found.error * math.sqrt(steps), steps

    def _distance_to(self, count: float) -> float:
        return max(count / self.count, self.count / count) - 1
