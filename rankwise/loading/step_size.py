"""Decides how large a loader's optimizer steps are: by `step_tokens`, by a resumed run, or by the hardware."""

from dataclasses import replace
from typing import Any

import numpy as np

from rankwise.planning import PlanOptions, StepSize
from rankwise.planning.arrays import divide_up
from rankwise.planning.lengths import show
from rankwise.progress import print_once

_NO_BUDGET = 1.0  # pre-bucketed batches are sized by examples, so only ranks and accumulation make their step


class StepSizing:
    """Without `step_tokens`, an optimizer step is ranks x accumulation batches. A resume keeps the saved step."""

    def __init__(self, options: PlanOptions | None, *, keep: bool) -> None:
        self.step_tokens = None if options is None else options.step_tokens
        self.keep = keep
        self.saved: StepSize | None = None  # of the run that is being resumed
        self._max_tokens = _NO_BUDGET if options is None else options.max_tokens
        self._accumulation = 1  # the training loop's own setting
        self._announced = False

    @property
    def planned_accumulation(self) -> int:
        """The accumulation that the steps are planned for, before they are cut for the present ranks."""
        return self._accumulation if self.saved is None else self.saved.accumulation

    @property
    def keeps_steps(self) -> bool:
        """Whether a resumed run has the optimizer steps of the saved one, on any ranks."""
        return self.step_tokens is not None or self.saved is not None

    def set_accumulation(self, batches: int) -> None:
        """Takes the training loop's own setting. A saved step size still comes first."""
        self._accumulation = batches

    def change_accumulation(self, batches: int) -> None:
        """Follows a schedule of accumulation, which a resumed run must follow as the unbroken one would."""
        self._accumulation = batches
        if self.saved is not None:
            self.saved = replace(self.saved, accumulation=batches)

    def resume(self, saved: StepSize | None) -> None:
        """Keeps a checkpoint's step size from now on, unless the user has said what the size is."""
        same_sides = saved is not None and np.shape(saved.max_tokens) == np.shape(self._max_tokens)
        self.saved = saved if same_sides and self.keep and self.step_tokens is None else None

    def follow(self, earlier: "StepSizing") -> None:
        """Goes on from the loader that this one replaces. A new budget between the two is the user's design."""
        if earlier.saved is None or np.shape(earlier._max_tokens) != np.shape(self._max_tokens):
            return
        scaled = np.multiply(self._max_tokens, np.divide(earlier.saved.max_tokens, earlier._max_tokens)).tolist()
        budget = tuple(scaled) if isinstance(scaled, list) else scaled
        unchanged = earlier._max_tokens == self._max_tokens
        self.resume(earlier.saved if unchanged else replace(earlier.saved, max_tokens=budget))
        self._announced = earlier._announced

    def in_use(self, replicas: int) -> StepSize | None:
        """The step size that a checkpoint records; None where `step_tokens` sets it."""
        if self.step_tokens is not None:
            return None
        return self.saved or self._own(replicas)

    def kept(self, replicas: int) -> StepSize | None:
        """The saved step size, if its steps must be cut again for these ranks and this budget."""
        saved = self.saved
        if saved is None or (saved.replicas, saved.max_tokens) == (replicas, self._max_tokens):
            return None
        return saved

    def is_ours(self, replicas: int) -> bool:
        """Whether the loader says how many batches make a step, as against the training loop."""
        return self.step_tokens is not None or self.in_use(replicas) != self._own(replicas)

    def budget(self, replicas: int) -> float:
        """The budget of one optimizer step over all ranks."""
        if self.step_tokens is not None:
            return _both_sides(self.step_tokens)
        if self.saved is not None:
            return self.saved.replicas * self.saved.accumulation * _both_sides(self.saved.max_tokens)
        return replicas * self._accumulation * _both_sides(self._max_tokens)

    def announce(self, replicas: int, accumulation: int) -> None:
        """Says once, on rank zero, that a resume keeps the saved step's size."""
        if self.saved is None or self._announced or not self.is_ours(replicas):
            return
        self._announced = True
        print_once(
            f"rankwise: keeping the saved optimizer step ({self._describe(self.saved)}), now as "
            f"{self._describe(replace(self._own(replicas), accumulation=accumulation))}. "
            "Give the loader keep_step_size=False to let it change."
        )

    def check_no_conflict(self, setting: str, value: int, *, needed: int) -> None:
        """Raises if the loop's own accumulation contradicts `step_tokens`. One batch a step is no setting at all."""
        if self.step_tokens is not None and value not in (1, needed):
            raise ValueError(
                f"{setting}={value} conflicts with step_tokens={show(self.step_tokens)}, which needs {needed} batches "
                f"a step on these ranks, so steps would have another size than you asked for. Leave {setting} out."
            )

    def refuse_unaccumulated(self, replicas: int, accumulation: int, *, fix: str) -> None:
        """Raises for a loop that does not accumulate as this loader's steps need, unless the steps are the loop's."""
        if not self.is_ours(replicas):
            return
        if self.step_tokens is not None:
            reason, other_fix = f"step_tokens={show(self.step_tokens)}", "raise max_tokens"
        else:
            reason, other_fix = "The checkpoint's step size", "give the loader keep_step_size=False"
        raise RuntimeError(
            f"{reason} needs {accumulation} batches for each optimizer step on these ranks, but this loop does not "
            f"accumulate them, so its steps and learning rates would differ. {fix} Or {other_fix}."
        )

    def _own(self, replicas: int) -> StepSize:
        return StepSize(replicas, self._accumulation, self._max_tokens)  # type: ignore[arg-type]

    def _describe(self, size: StepSize) -> str:
        budget = "" if self._max_tokens is _NO_BUDGET else f", max_tokens {show(size.max_tokens)}"
        return f"ranks {size.replicas}, accumulation {size.accumulation}{budget}"


def _both_sides(budget: Any) -> float:
    return sum(budget) if isinstance(budget, tuple) else budget


def recount(batches: int, *, before: int | None, now: int) -> int:
    """A count of batches that were accumulated `before` at a time, as if they had been `now` at a time."""
    if before is None or before == now:
        return batches
    optimizer_steps = divide_up(batches, before)
    return optimizer_steps * now
