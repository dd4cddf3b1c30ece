"""What a loader needs from a source of batches."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from rankwise.planning import PlanOptions, StepSize
from rankwise.sources.workers import WorkerOptions
from rankwise.state.position import Position, PositionError, Progress, StepInfo

OnMismatch = Literal["error", "restart"]
Batches = Generator[tuple[StepInfo, Any], None, None]


@dataclass(frozen=True)
class ReadContext:
    """Who reads a source, and how."""

    replicas: int
    rank: int
    seed: int  # the ranks have agreed on it by the time of `read` and `batches_left`
    accumulation: int  # the training loop's own setting
    kept: StepSize | None  # the optimizer steps of the run that this one resumes, if they were made otherwise
    evaluation: bool  # the pass must give the same batches every time, and leave the dataset's epoch alone
    collate_fn: Callable[[Any], Any]
    workers: WorkerOptions
    on_mismatch: OnMismatch
    skips_bad_examples: bool = False  # if so, a source lists them in `StepInfo.skipped` and does not raise

    def restart_or_raise(self, error: PositionError, epoch: int) -> None:
        """Raises `error`, unless the user asked to start the epoch afresh in such a case."""
        restart_or_raise(error, epoch, self.on_mismatch)


def restart_or_raise(error: PositionError, epoch: int, on_mismatch: OnMismatch) -> None:
    """Raises `error`, or under "restart" warns that the epoch starts afresh."""
    if on_mismatch == "error":
        raise error
    warnings.warn(f"Starting epoch {epoch} afresh. {error.problem}", stacklevel=3)


class Source(ABC):
    """Gives one rank's batches from any position. It holds no position itself, and knows no framework."""

    dataset: Any
    options: PlanOptions | None  # None where batches are not cut to a budget
    unit: str = "tokens"  # what to call the lengths in a report
    examples: int | None = None  # in the dataset, where that is known

    @abstractmethod
    def read(self, position: Position, context: ReadContext) -> Batches:
        """The rest of the position's epoch, collated. Every rank must iterate, and gets as many batches."""

    @abstractmethod
    def data(self, context: ReadContext) -> dict[str, Any]:
        """Plain data that tells this source from others. It must not change within an epoch."""

    def settings(self, context: ReadContext) -> dict[str, Any]:
        """What must be the same on every rank."""
        options = {} if self.options is None else self.options.settings()
        return {**self.data(context), **options}

    def revise(self, **changes: Any) -> None:
        """Replaces options with what an adapter has learned of the run. It holds from the next `read`."""
        if self.options is not None:
            self.options = replace(self.options, **changes)

    def length(self, context: ReadContext) -> int | None:
        """One rank's batches in a whole epoch, or None if that is not known in advance. No communication."""
        return None

    def epoch_examples(self, context: ReadContext) -> int | None:
        """How many different examples an epoch holds, or None if that is not known in advance."""
        return self.examples

    def batches_left(self, position: Position, context: ReadContext) -> int | None:
        """How many batches `read` will give from this position, or None if that is not known in advance."""
        return None

    def accumulation(self, context: ReadContext) -> int:
        """How many of a rank's batches make an optimizer step. No communication."""
        return context.accumulation

    def carry_over(self, previous: Position, *, finished: bool) -> Progress | None:
        """What the next epoch must remember of `previous`. `finished` says that the data was read to its end."""
        return None

    def take_over(self, previous: Position) -> Progress | None:
        """What this source remembers of another, whose loader this one's replaces between two epochs."""
        return None

    def check_saved(self, position: Position, saved_data: Mapping[str, Any], context: ReadContext) -> None:
        """Raises `PositionError` if a loaded position cannot be continued exactly. No communication."""
        if not position.batches:
            return  # the data may change between epochs
        data = self.data(context)
        changes = [
            f"{name}: saved {saved_data.get(name)}, current {data.get(name)}"
            for name in {**saved_data, **data}
            if saved_data.get(name) != data.get(name)
        ]
        if changes:
            raise PositionError(
                f"The position in epoch {position.epoch} was saved with other data ({'; '.join(changes)}), so "
                "resuming would lose and repeat examples. Restore what was saved."
            )

    def close(self) -> None:  # noqa: B027
        """Ends any workers that outlive a pass. The next pass starts new ones."""
