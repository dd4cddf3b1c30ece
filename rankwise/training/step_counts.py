"""Keeps a loss's divisors right through a run, from a sample and then from each step's counts over all ranks.

The counts travel in the background and are looked at a fixed number of steps later. So no step waits for them, and
the divisors are the same on any ranks and after a resume. While the counts hold no surprise, only one step in eight
sends them, as even a small all-reduce shows in a short step's time.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import torch

from rankwise.distributed.collectives import gather_objects, world_size
from rankwise.loading.loader import Loader
from rankwise.sources.indexed import IndexedSource
from rankwise.state.position import StepInfo
from rankwise.training.background import BackgroundSum
from rankwise.training.counts import Counter, Number, read
from rankwise.training.divisor import Divisor, estimate
from rankwise.training.sample import Sample, count_sample

_LAG = 4  # optimizer steps; no host runs so far ahead of its device
_REVIEW_EVERY = 8
_PATIENCE = 50  # the steps that may pass with nothing counted
_WIDER_SAMPLE = 8
_PRECISE = 0.05  # the relative error of a sample that need not be widened
# By what factor a plan's mean step must change for the data to count as other data. A stream's varies by buffer.
_OTHER_DATA = 1.1
_OTHER_STREAM = 1.5


class CountedBatch(NamedTuple):
    """The batch that is being trained."""

    loader: Loader[Any] | None  # None, like `step`, if it comes from no single loader of ours
    step: StepInfo | None
    accumulation: int
    ends_step: bool
    trained_at: int | None  # the optimizer steps in a position that includes this batch, if any loader knows

    @property
    def replicas(self) -> int:
        """The ranks that get different batches. Where that is unknown, the copies are counted too, which cancels."""
        return world_size() if self.loader is None else self.loader.membership.ranks()[0]


class StepCounts:
    """The divisor of each part of one loss. Every rank must call `add` for each batch."""

    def __init__(self, saved: Mapping[str, Any] | None = None) -> None:
        # Format version 2 saved a count from one batch, which is not to be trusted.
        saved = saved if saved and "parts" in saved else {}
        self.divisors = {name: Divisor(**fields) for name, fields in saved.get("parts", {}).items()}
        self._steps: int = saved.get("steps", 0)  # that have ended
        self._reviewed_at: int = saved.get("reviewed_at", 0)
        self._budget: float = saved.get("budget", 0.0)  # of the optimizer step that the divisors are for
        self._mean_step: list[float] = saved.get("mean_step", [])  # its examples and length, when they were measured
        self._unread: list[BackgroundSum | list[float]] = list(saved.get("unread", []))
        self._last_trained_at: int | None = None  # of the step that ended last
        self._sums: list[Number] = []  # of the step in progress: its two sizes, then each part's count
        self._latest: StepInfo | None = None
        self._has_sampled = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.state(None),)

    def state(self, optimizer_steps: int | None) -> dict[str, Any]:
        """Plain data for a checkpoint that holds so many optimizer steps. It starts no collective."""
        if not self.divisors:
            return {}
        is_last_untrained = optimizer_steps is not None and (self._last_trained_at or 0) > optimizer_steps
        unread = self._unread[:-1] if is_last_untrained and self._is_sent(self._steps) else self._unread
        return {
            "parts": {name: asdict(divisor) for name, divisor in self.divisors.items()},
            "steps": self._steps - is_last_untrained,
            "reviewed_at": self._reviewed_at,
            "budget": self._budget,
            "mean_step": self._mean_step,
            "unread": [_result(row) for row in unread],
        }

    def add(self, batch: CountedBatch, counter: Counter, counts: Sequence[Number], device: torch.device) -> None:
        """Makes the divisors ready for this batch, and notes its counts for later steps."""
        if not self._sums or self._begins_another_step(batch.step):
            self._sums = [0.0] * (2 + len(counts))
            self._begin_step(batch, list(counter.parts))
        if len(self.divisors) < len(counter.parts):
            self._measure(batch, counter, counts)
        self._latest = batch.step
        self._sums = [total + own for total, own in zip(self._sums, [*_sizes(batch), *counts], strict=True)]
        if batch.ends_step:
            self._send(batch, counter, device)

    def refuse_if_nothing_counted(self, counter: Counter) -> None:
        """Call at the end of an epoch."""
        if not self.divisors and self._steps:
            raise _nothing_counted(counter, f"the first {self._steps} optimizer steps")

    def _begins_another_step(self, step: StepInfo | None) -> bool:
        """Whether the loop has skipped the end of a step, or has gone back."""
        latest = self._latest
        if step is None or latest is None:
            return False
        return (
            step.number <= latest.number or step.after.optimizer_steps - step.ends_step != latest.after.optimizer_steps
        )

    def _begin_step(self, batch: CountedBatch, names: list[str]) -> None:
        loader, step = batch.loader, batch.step
        budget = batch.replicas * batch.accumulation if loader is None else loader.state.sizing.budget(batch.replicas)
        if self.divisors and (not set(self.divisors) <= set(names) or self._has_other_data(batch)):
            self.divisors, self._unread, self._steps, self._reviewed_at = {}, [], 0, 0
            self._last_trained_at, self._has_sampled = None, False
        is_indexed = loader is not None and isinstance(loader.source, IndexedSource)
        if self.divisors and budget != self._budget and not is_indexed:
            factor = budget / self._budget
            self._unread = [[*row[:2], *(count * factor for count in row[2:])] for row in map(_result, self._unread)]
            for divisor in self.divisors.values():
                divisor.scale(factor)
        self._budget = float(budget)
        if not self.divisors:
            self._mean_step = [] if step is None else [float(step.step_examples), float(step.step_length)]
        elif self._reviewed_at != self._steps:
            self._review(names, step, is_sorted=is_indexed and loader.source.options.order == "fixed")  # type: ignore[union-attr]

    def _has_other_data(self, batch: CountedBatch) -> bool:
        if batch.loader is None or batch.step is None or not self._mean_step:
            return (batch.step is None) != (not self._mean_step)
        is_indexed = isinstance(batch.loader.source, IndexedSource)
        if not is_indexed and batch.step.number > 1:
            return False
        factor = _OTHER_DATA if is_indexed else _OTHER_STREAM
        pairs = zip((batch.step.step_examples, batch.step.step_length), self._mean_step, strict=True)
        return any(now > factor * then or then > factor * now for now, then in pairs)

    def _review(self, names: list[str], step: StepInfo | None, *, is_sorted: bool) -> None:
        ends_sorted_epoch = is_sorted and step is not None and step.number == 1
        if ends_sorted_epoch:
            lag = 0
        elif self._steps < _REVIEW_EVERY and any(divisor.is_rough for divisor in self.divisors.values()):
            lag = 1
        elif self._steps % _REVIEW_EVERY == 0:
            lag = 0 if self._is_steady else _LAG  # a steady run has sent nothing in its last steps
        else:
            return
        self._reviewed_at = self._steps
        due = max(len(self._unread) - lag, 0)
        rows, self._unread = [_result(row) for row in self._unread[:due]], self._unread[due:]
        for name, divisor in self.divisors.items():
            steps = _of_part(rows, names.index(name))
            if is_sorted:
                divisor.add_to_epoch(steps)
            else:
                divisor.review(steps)
            if ends_sorted_epoch:
                divisor.end_epoch()

    def _send(self, batch: CountedBatch, counter: Counter, device: torch.device) -> None:
        if self._unread and isinstance(self._unread[-1], BackgroundSum):
            self._unread[-1].fetch()
        self._steps += 1
        if self.divisors and self._is_sent(self._steps):
            self._unread.append(self._over_all_ranks(batch, counter, device))
        self._sums = []
        self._last_trained_at = batch.trained_at
        if not self.divisors and (self._steps >= _PATIENCE or (batch.step is not None and batch.step.last)):
            self.refuse_if_nothing_counted(counter)

    def _over_all_ranks(
        self, batch: CountedBatch, counter: Counter, device: torch.device
    ) -> BackgroundSum | list[float]:
        if batch.step is not None and _counts_examples(counter):
            return [1.0, 1.0, *[float(batch.step.step_examples)] * len(counter.parts)]  # the plan knows
        return BackgroundSum(self._sums, device)

    @property
    def _is_steady(self) -> bool:
        """This is the same on every rank, and changes only at a review."""
        return all(divisor.is_steady for divisor in self.divisors.values())

    def _is_sent(self, step_number: int) -> bool:
        """Whether the step with this number, from 1, sends its counts."""
        return (step_number + _LAG) % _REVIEW_EVERY == 0 or not self._is_steady

    def _measure(self, batch: CountedBatch, counter: Counter, counts: Sequence[Number]) -> None:
        """Gives the first divisors. This is the one place at which the ranks wait for each other."""
        if batch.step is not None and _counts_examples(counter):
            self.divisors = {
                name: Divisor(float(batch.step.step_examples), error=0.0, spread=0.0, steps=0) for name in counter.parts
            }
            return
        in_hand = [read(count) for count in counts]
        sample = None if self._has_sampled else self._sample(batch, counter, in_hand)
        self._has_sampled = True
        if sample is not None:
            rows = sample.rows.tolist()
        else:
            rows = [np.sum(gather_objects([*_sizes(batch), *in_hand]), axis=0).tolist()]
        for place, name in enumerate(counter.parts):
            count, error, spread = estimate(_of_part(rows, place))
            if count and name not in self.divisors:
                error = 1.0 if sample is None else 0.0 if sample.is_whole_epoch else error
                self.divisors[name] = Divisor(count, error, spread, steps=0 if sample is None else len(rows))
        if self.divisors and (sample is not None or self._steps >= _PATIENCE):
            for name in counter.parts:  # a part that is this rare has about one term in a step that has any
                self.divisors.setdefault(name, Divisor(1.0, error=1.0, spread=0.0, steps=0))

    def _sample(self, batch: CountedBatch, counter: Counter, in_hand: list[float]) -> Sample | None:
        if batch.loader is None or batch.step is None:
            return None
        is_indexed = isinstance(batch.loader.source, IndexedSource)
        sample = count_sample(batch.loader, batch.step, counter, in_hand)
        if sample is not None and is_indexed and not sample.is_whole_epoch:
            errors = [estimate(_of_part(sample.rows.tolist(), place)).error for place in range(len(counter.parts))]
            if max(errors) > _PRECISE:
                sample = count_sample(batch.loader, batch.step, counter, in_hand, scale=_WIDER_SAMPLE)
        if sample is None or sample.rows[:, 2:].any():
            return sample
        if sample.is_whole_epoch:
            raise _nothing_counted(counter, "the whole epoch")
        if is_indexed:
            raise _nothing_counted(counter, f"{len(sample.rows)} optimizer steps from all over the epoch")
        return None


def _sizes(batch: CountedBatch) -> tuple[float, float]:
    """This rank's batch as a share of a mean optimizer step, by examples and by length."""
    step = batch.step
    if step is None:
        return 1 / (batch.replicas * batch.accumulation), 0.0
    if step.filler:
        return 0.0, 0.0
    return len(step.indices) / (step.step_examples or math.inf), step.own_length / (step.step_length or math.inf)


def _of_part(rows: list[list[float]], place: int) -> list[list[float]]:
    return [[row[2 + place], row[0], row[1]] for row in rows]


def _result(row: BackgroundSum | list[float]) -> list[float]:
    return row.result() if isinstance(row, BackgroundSum) else row


def _counts_examples(counter: Counter) -> bool:
    return all(count == "examples" for count in counter.parts.values())


def _nothing_counted(counter: Counter, where: str) -> ValueError:
    has_labels = "labels" in counter.parts.values()
    found = "Every label is masked (-100)" if has_labels else "`count` is zero, as when every label is masked,"
    return ValueError(
        f"{found} in {where}, so the loss has no terms and the model would learn nothing. Check that truncation has "
        "not cut the answers off, and that the collator or chat template leaves some labels unmasked."
    )
