"""Decides how large a loader's optimizer steps are: by its options and the hardware, or by a resumed run."""

from dataclasses import replace
from typing import Any

import numpy as np

from rankwise.planning import PlanOptions, StepSize
from rankwise.planning.arrays import divide_up
from rankwise.planning.lengths import show
from rankwise.progress import print_once
from rankwise.sources.base import Source

# Pre-bucketed batches are sized by their buckets, so only ranks and accumulation make their step.
_NO_BUDGET = PlanOptions(max_tokens=1)


class StepSizing:
    """Without `step_tokens`, an optimizer step is ranks x accumulation batches. A resume keeps the saved step."""

    def __init__(self, source: Source, *, keep: bool) -> None:
        self.keep = keep
        self.saved: StepSize | None = None  # of the run that is being resumed
        self._source = source
        self._accumulation = 1  # the training loop's own setting
        self._announced = False
        self._last_own: tuple[tuple[PlanOptions, int, int], StepSize] | None = None

    @property
    def step_tokens(self) -> Any:
        """The loader's option."""
        return self._options.step_tokens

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
        budgets = (None if saved is None else saved.max_tokens, self._options.max_tokens)
        same_sides = None in budgets or np.shape(budgets[0]) == np.shape(budgets[1])  # type: ignore[arg-type]
        self.saved = saved if same_sides and self.keep and self.step_tokens is None else None

    def follow(self, earlier: "StepSizing") -> None:
        """Goes on from the loader that this one replaces. A new size between the two is the user's design."""
        saved, before, now = earlier.saved, earlier._own(1), self._own(1)
        if saved is None:
            return
        if saved.batch_size and before.batch_size and now.batch_size and before.batch_size != now.batch_size:
            size = max(1, round(saved.batch_size * now.batch_size / before.batch_size))
            most = now.max_batch_size and divide_up(now.max_batch_size * size, now.batch_size)
            saved = replace(saved, batch_size=size, max_batch_size=most, epoch_batches=None)
        elif saved.max_tokens and before.max_tokens and now.max_tokens and before.max_tokens != now.max_tokens:
            if np.shape(before.max_tokens) != np.shape(now.max_tokens):
                return
            budget = np.multiply(now.max_tokens, np.divide(saved.max_tokens, before.max_tokens))
            saved = replace(saved, max_tokens=budget.tolist())
        self.resume(saved)
        self._announced = earlier._announced

    def in_use(self, replicas: int) -> StepSize | None:
        """The step size that a checkpoint records; None where `step_tokens` sets it."""
        if self.step_tokens is not None:
            return None
        return self.saved or self._own(replicas)

    def kept(self, replicas: int) -> StepSize | None:
        """The saved step size, if its steps must be cut again for these ranks and this budget."""
        saved = self.saved
        if saved is None or saved == replace(self._own(replicas), accumulation=saved.accumulation):
            return None
        return saved

    def is_ours(self, replicas: int) -> bool:
        """Whether the loader says how many batches make a step, as against the training loop.

        With a `batch_size` it does, as memory may call for more batches than the loop has asked for.
        """
        return not self._options.is_sized_by_budget or self._is_resized(replicas)

    def budget(self, replicas: int) -> float:
        """The size of one optimizer step over all ranks: its examples under `batch_size`, and else its budget."""
        size = self.in_use(replicas)
        if size is None:
            return float(np.sum(self.step_tokens))
        return size.replicas * size.accumulation * (size.batch_size or float(np.sum(size.max_tokens or 0)))

    def announce(self, replicas: int, accumulation: int) -> None:
        """Says once, on rank zero, that a resume keeps the saved step's size."""
        if self.saved is None or self._announced or not self._is_resized(replicas):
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
        is_loops_own = accumulation == self._accumulation and not self._is_resized(replicas)
        if self.step_tokens is None and is_loops_own:
            return
        if self.step_tokens is not None:
            reason, other_fix = f"step_tokens={show(self.step_tokens)}", "raise max_tokens"
        elif self._is_resized(replicas):
            reason, other_fix = "The checkpoint's step size", "give the loader keep_step_size=False"
        else:
            reason, other_fix = "The limit on a batch's memory", "raise max_tokens"
        raise RuntimeError(
            f"{reason} needs {accumulation} batches for each optimizer step on these ranks, but this loop does not "
            f"accumulate them, so its steps and learning rates would differ. {fix} Or {other_fix}."
        )

    @property
    def _options(self) -> PlanOptions:
        return self._source.options or _NO_BUDGET

    def _own(self, replicas: int) -> StepSize:
        # This is asked in every step, and a StepSize checks its values when it is made.
        key = self._options, replicas, self._accumulation
        if self._last_own is None or self._last_own[0] != key:
            self._last_own = key, StepSize.of(*key)
        return self._last_own[1]

    def _is_resized(self, replicas: int) -> bool:
        """Whether a saved step is kept that these ranks and options would not make."""
        return self.saved not in (None, self._own(replicas))

    def _describe(self, size: StepSize) -> str:
        words = f"ranks {size.replicas}, accumulation {size.accumulation}"
        if size.batch_size is not None:
            return f"{words}, batch_size {size.batch_size}"
        return words if self._source.options is None else f"{words}, max_tokens {show(size.max_tokens)}"


def recount(batches: int, *, before: int | None, now: int) -> int:
    """A count of batches that were accumulated `before` at a time, as if they had been `now` at a time."""
    if before is None or before == now:
        return batches
    optimizer_steps = divide_up(batches, before)
    return optimizer_steps * now
