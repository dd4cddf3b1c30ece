"""The constant by which every optimizer step's summed loss is divided: the count of a mean step."""

import weakref
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from typing import Any, NamedTuple

from rankwise.distributed.collectives import gather_objects
from rankwise.state.position import StepInfo

# Plain data, as checkpoints hold it. It is empty until measured. Then "count" is the count of a mean step, and
# "budget" is the size of step for which that holds.
Divisor = dict[str, float]

_MOST_STEPS_HELD = 4


class CountSample(NamedTuple):
    """One batch's count, beside what the plan knows of that batch."""

    terms: float
    examples: int
    length: float


class Divisors:
    """A loader's divisors, which are saved with its position. Each loss that is trained on the loader has one."""

    def __init__(self) -> None:
        # Whole optimizer steps that the loader read at once, so that a divisor need not depend on how they are cut.
        self._whole_steps: deque[list[tuple[StepInfo, Any]]] = deque(maxlen=_MOST_STEPS_HELD)
        self._divisors: list[Divisor] = []
        self._owners: list[weakref.ref[Any]] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(Divisors()), "_divisors": self._divisors}

    def of(self, owner: object) -> Divisor:
        """The divisor of one loss. Losses are told apart by the order in which they first ask."""
        owners = [reference() for reference in self._owners]
        if owner not in owners:
            # A loss that is made anew, as for each epoch, takes the place of the one that is gone.
            place = owners.index(None) if None in owners else len(owners)
            self._owners[place : place + 1] = [weakref.ref(owner)]
            owners[place : place + 1] = [owner]
        place = owners.index(owner)
        self._divisors += [{} for _ in range(place + 1 - len(self._divisors))]
        return self._divisors[place]

    def share(self, owner: object, divisor: Divisor) -> None:
        """Makes a divisor that is saved elsewhere the loader's too."""
        own = self.of(owner)
        self._divisors = [divisor if other is own else other for other in self._divisors]

    def saved(self) -> list[Divisor]:
        """The divisors for a checkpoint; empty while none is measured."""
        return self._divisors if any(self._divisors) else []

    def load(self, divisors: list[Divisor]) -> None:
        """Takes a checkpoint's divisors, if it has any."""
        if divisors:
            self._divisors = divisors

    def step_with(self, step: StepInfo) -> list[tuple[StepInfo, Any]] | None:
        """All of this rank's batches in the optimizer step that holds `step`, if they were read at once."""
        return next((batches for batches in self._whole_steps if any(step is own for own, _ in batches)), None)

    def reading_whole_steps(
        self, batches: Iterable[tuple[StepInfo, Any]]
    ) -> Generator[tuple[StepInfo, Any], None, None]:
        """Passes the batches on, but reads a whole optimizer step at once while a divisor is still to be measured."""
        self._whole_steps.clear()
        held: deque[tuple[StepInfo, Any]] = deque()
        is_measuring = not self.saved()
        for step, batch in batches:
            if not is_measuring:
                yield step, batch
                continue
            held.append((step, batch))
            if step.ends_step:
                self._whole_steps.append(list(held))
                while held:
                    yield held.popleft()
                is_measuring = not all(self._divisors)  # a loss has counted nothing so far
                if self.saved() and not is_measuring:
                    self._whole_steps.clear()


def mean_step_count(samples: Sequence[CountSample], step: StepInfo | None, *, batches_in_step: int) -> float:
    """Estimates the count of a mean optimizer step from all ranks' samples, or gives 0 if nothing was counted.

    The plan knows a mean step's examples and length, so the samples only say how much each of those counts. For
    a loader that is not ours, `step` is None and the samples stand for all batches. Every rank must call.
    """
    everyone = [sample for own in gather_objects(list(samples)) for sample in own]
    terms = sum(sample.terms for sample in everyone)
    if not terms:
        return 0
    if step is None:
        return terms / len(everyone) * batches_in_step
    examples = sum(sample.examples for sample in everyone)
    length = sum(sample.length for sample in everyone)
    same_for_each_example = terms % examples == 0 and not length / 2 <= terms <= length * 2
    if terms == examples or same_for_each_example or not length:
        return terms / examples * step.step_examples
    return terms / length * step.step_length
