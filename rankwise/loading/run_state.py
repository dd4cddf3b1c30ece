"""What a loader knows of the run that trains on it, which is what its checkpoints hold."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rankwise.loading.reading import next_epoch
from rankwise.loading.revisions import Revisions
from rankwise.loading.step_size import StepSizing
from rankwise.sources.base import Source
from rankwise.state.format import LoaderState
from rankwise.state.losses import LossStates
from rankwise.state.position import Position
from rankwise.state.tracker import Tracker


class RunState:
    """Where training stands in one source, and what it has settled. It reads no data, and knows no loop and no rank.

    Attributes:
        start: Of the pass in progress, or else of the next.
        tracker: Knows the position of the last optimizer step.
        sizing: How large those steps are.
        revisions: What training has shown the planner.
        losses: What each loss must remember.
        is_trained_on: Whether any pass was for training.
        loop_accumulates: Whether the loop has shown that it follows our optimizer steps.
        resumed_epoch: That of the latest checkpoint that was loaded.
        times_resumed: A pass in progress ends when this changes.
    """

    def __init__(self, source: Source, *, keep_step_size: bool) -> None:
        self.start = Position(0)
        self.tracker = Tracker(self.start)
        self.sizing = StepSizing(source, keep=keep_step_size)
        self.revisions = Revisions(source)
        self.losses = LossStates()
        self.is_trained_on = False
        self.loop_accumulates = False
        self.resumed_epoch = 0
        self.times_resumed = 0
        self._source = source

    def move_to(self, position: Position) -> None:
        """Makes `position` both what is trained and where the next pass begins."""
        self.start = position
        self.tracker.move_to(position)

    def next_epoch(self, previous: Position, *, finished: bool) -> Position:
        """The start of the epoch after `previous`. `finished` says that the data was read to its end."""
        return next_epoch(self._source, previous, finished=finished)

    def start_of(self, epoch: int) -> Position:
        """Where this epoch begins, given what is trained."""
        trained = self.tracker.trained
        if epoch == trained.epoch + 1:
            return self.next_epoch(trained, finished=False)
        if epoch == trained.epoch and not trained.batches:
            return trained
        return Position(epoch, tokens=trained.tokens, optimizer_steps=trained.optimizer_steps)

    def follow(self, earlier: "RunState") -> Position:
        """Takes over what was settled under a loader that this one replaces, and gives the position to go on from."""
        trained = earlier.tracker.trained
        self.sizing.follow(earlier.sizing)
        self.revisions.load(earlier.revisions.saved(), trained.optimizer_steps)
        return replace(trained, batches=0, cycle=0, progress=self._source.take_over(trained))

    def saved(self, *, replicas: int, seed: int | None, data: Mapping[str, Any]) -> LoaderState:
        """The state as of the last optimizer step."""
        position = self.tracker.trained
        return LoaderState(
            position=position,
            seed=seed,
            data=data,
            step_size=self.sizing.in_use(replicas) if self.is_trained_on else self.sizing.saved,
            divisors=self.losses.saved(position.optimizer_steps),
            learned=self.revisions.saved(),
        )

    def load(self, saved: LoaderState) -> None:
        """Takes over what the saved run had settled."""
        self.sizing.resume(saved.step_size)
        self.losses.load(saved.divisors)
        self.revisions.load(saved.learned, saved.position.optimizer_steps)
