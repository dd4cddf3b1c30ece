"""A position in the data, and what is known of each batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

_AFRESH = "To start that epoch afresh instead, give the loader on_mismatch='restart'."


class PositionError(ValueError):
    """A saved position that cannot be continued exactly. `problem` is the message without its last remedy."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem} {_AFRESH}")
        self.problem = problem

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.problem,)


class Progress(Protocol):
    """A source's own record of how far it has come. One is made for every batch, so making it must be cheap."""

    def entries(self) -> dict[str, Any]:
        """The record as plain data for a checkpoint, the same on every rank. It uses no communication."""


@dataclass(frozen=True)
class SavedProgress:
    """A record that came from a checkpoint."""

    saved: Mapping[str, Any]

    def entries(self) -> dict[str, Any]:
        return dict(self.saved)


@dataclass(frozen=True)
class Position:
    """The place between two batches. It is the same on every rank."""

    epoch: int
    batches: int = 0  # taken by each rank in this epoch
    progress: Progress | None = None  # None where the source has nothing to remember
    accumulation: int | None = None  # how many of those batches made an optimizer step, if that is known
    cycle: int = 0  # beside a longer loader, a loader goes through its data several times in an epoch
    tokens: float = 0.0  # the real length of all batches up to here, over all ranks and epochs
    optimizer_steps: int = 0  # up to here, over all epochs

    @property
    def shuffle_epoch(self) -> int:
        """Stands for the epoch in seeds, so that each cycle has an order of its own."""
        return self.epoch + (self.cycle << 32)

    def saved(self) -> dict[str, Any]:
        """The source's record as plain data; empty if there is none."""
        return {} if self.progress is None else self.progress.entries()


class Horizon(NamedTuple):
    """The numbers from which a script may work out the length of its schedule."""

    batches: int  # len(loader)
    optimizer_steps: int  # the same over the script's own accumulation
    processes: int


class BadExample(NamedTuple):
    """An example that was skipped because it could not be read."""

    name: str  # such as "example 17"
    error: str


@dataclass
class StepInfo:
    """What is known of one batch. `loader.step` gives it for the batch in hand.

    Attributes:
        indices: Where the batch's examples are in the dataset.
        rows: The batch's rows, which are more than its examples where a fixed shape has spare rows.
        filler: Whether the batch only repeats an example, to keep this rank in step with the others.
        fillers: How many ranks have a filler at this point.
        last: Whether this is the epoch's last batch.
        batches_left: How many batches of the epoch follow, or None for a stream.
        real_length: The summed length of the examples in all ranks' batches at this point.
        padded_length: The same with padding, or 0 if that is unknown.
        step_examples: The examples of a mean optimizer step, over all ranks.
        step_length: Their summed length.
        own_length: The summed length of this rank's examples.
        sources: For a mix, the name of each example's source.
        source_amounts: For a mix, how much of each source all ranks' batches hold, in the unit of its shares.
        group: The label of the batch's group, if the loader has `groups`.
        skipped: The examples that were meant for this batch and could not be read.
        ends_step: Whether the optimizer is due to step after this batch.

    Example:
        >>> for batch in loader:
        ...     print(f"batch {loader.step.number} of {loader.step.total} holds {loader.step.indices}")
    """

    # A source gives these.
    indices: list[Any]
    rows: int
    filler: bool
    fillers: int
    last: bool
    batches_left: int | None
    real_length: float
    padded_length: float
    step_examples: float
    step_length: float
    own_length: float
    progress: Progress = field(repr=False)  # the source's record after this batch
    sources: list[str] | None = None
    source_amounts: dict[str, float] | None = None
    group: Any = None
    skipped: list[BadExample] = field(default_factory=list)

    # The loader adds these.
    ends_step: bool = field(init=False, default=True)
    after: Position = field(init=False, repr=False)  # right after this batch
    resume_at: Position = field(init=False, repr=False)  # the same, but the next epoch's start after the last batch

    @property
    def epoch(self) -> int:
        """The epoch that the batch belongs to."""
        return self.after.epoch

    @property
    def number(self) -> int:
        """The batch's number in its epoch. It counts from 1, and includes the batches before a resume."""
        return self.after.batches

    @property
    def total(self) -> int | None:
        """The number of batches in this epoch, or None for a stream."""
        return None if self.batches_left is None else self.number + self.batches_left
