"""Follows a training loop that the user wrote, through its passes over a loader."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

import torch

from rankwise.hooks import optimizers
from rankwise.hooks.metrics import FillerGuard
from rankwise.loading.guards import LOADER_MISUSE, refuse_callers
from rankwise.state.handover import Handover
from rankwise.state.position import Position, StepInfo

if TYPE_CHECKING:
    from rankwise.loading.loader import Loader

WRAPPER_DEPTH = 8  # the most calls that are looked through, between a framework and a loader that it reads


class Loop(Protocol):
    """Whoever drives a loader: a user's own loop, or a framework's adapter."""

    @property
    def step(self) -> StepInfo | None:
        """What is known of the batch in hand."""

    def batches(self) -> Iterator[Any]:
        """One pass over the loader."""

    def forget_batches(self) -> None:
        """The loader has been put at another position, so any batches that were read ahead no longer count."""


class UserLoop:
    """Hands out batches, and tells the loader's tracker which of them the loop has trained.

    As it stands it serves plain PyTorch and Fabric, where the batch in hand counts as trained. The Accelerate
    adapter overrides the public methods below `batches` with what that framework knows.
    """

    def __init__(self, loader: "Loader[Any]") -> None:
        self.loader = loader
        self.to_device: Callable[[Any], Any] | None = None
        self.handover = Handover()
        self.guard = FillerGuard()
        # The TokenMeanLoss that the loop uses sets these: the first for the progress bar, the second to time batches.
        self.step_loss: Any = None
        self.before_forward: Callable[[StepInfo], None] | None = None
        self.began_as_evaluation = False  # of the latest pass, like the next
        self.has_trained = False
        self._pass_start = loader.state.start
        self._start_after_evaluation: Position | None = None

    @property
    def step(self) -> StepInfo | None:
        """What is known of the batch in hand."""
        self.guard.note_question()
        return self.handover.in_hand

    def forget_batches(self) -> None:
        self.handover = Handover()

    def batches(self) -> Generator[Any, None, None]:
        """One pass. A whole one moves the loader to the next epoch, and one that is left early starts over."""
        loader = self.loader
        start = self._pass_start = loader.state.start
        self.began_as_evaluation = self.looks_like_evaluation()
        self.has_trained = False
        if not (self.handover.reads_ahead and self.handover.waiting):  # a wrapper may read on into the next epoch
            self.handover = Handover()
        handover = self.handover
        guard = self.guard = FillerGuard()
        has_peers = loader.membership.ranks()[0] > 1
        step, finished = None, False
        optimizers.listen(self)
        try:
            with closing(loader.read(start, evaluation=not torch.is_grad_enabled())) as batches:
                for step, batch in batches:
                    # Not in __iter__, as Lightning buries an error there under its own.
                    refuse_callers(LOADER_MISUSE, depth=WRAPPER_DEPTH)
                    batch = batch if self.to_device is None else self.to_device(batch)
                    if has_peers or step.filler:
                        guard.hand_out(step)
                    self.hand_out(step, batch)
                    if self.before_forward is not None and not handover.reads_ahead:
                        self.before_forward(step)
                    yield batch
                    guard.hand_back(step)
            finished = True
        finally:
            optimizers.stop_listening(self)
            guard.end(finished=finished)
            if not finished and handover is self.handover and handover.reads_ahead:
                self.forget_batches()
            if loader.state.start is start and (finished or (step is not None and step.last)):
                self._end_whole_pass(step)

    def hand_out(self, step: StepInfo, batch: Any) -> None:
        """Notes a batch that is leaving the loader. It is the one in hand, unless the loop is known to read ahead."""
        self.handover.hand_out(step, batch)
        if not self.handover.reads_ahead:
            self.begin_batch(step)

    def take_up(self, batch: Any) -> StepInfo:
        """What is known of a batch that the loop is about to train on, even behind a wrapper that reads ahead."""
        loader = self.loader
        step = self.handover.take_up(batch)
        if self.handover.reads_ahead and not self.has_trained and self._is_first(step):
            loader.state.tracker.move_to(self._pass_start)  # the batches that were read ahead are not trained
        if step.last and loader.state.start is self._start_after_evaluation:
            loader.state.start = step.resume_at  # the pass was read to its end before it turned out to be for training
        self.guard.note_use()
        self.has_trained = loader.state.is_trained_on = True
        self.begin_training(step)
        return step

    def looks_like_evaluation(self) -> bool:
        """Whether a pass that begins now is for evaluation, unless the loop goes on to train on it."""
        return not torch.is_grad_enabled()

    def begin_batch(self, step: StepInfo) -> None:
        """Tells the tracker of a batch that is handed out."""
        # A loop that follows our steps has gradients in hand until the step's end.
        is_trained = step.ends_step or not self.loader.state.loop_accumulates
        self.loader.state.tracker.begin(step.resume_at, has_stepped=lambda: is_trained)
        self.loader.state.is_trained_on |= not self.began_as_evaluation

    def begin_training(self, step: StepInfo) -> None:
        """Tells the tracker of a batch that the loop is seen to train on."""
        self.begin_batch(step)

    def before_optimizer_step(self) -> None:
        """Refuses a loop that steps in the middle of one of our optimizer steps."""
        self.guard.note_use()
        self.has_trained = True
        self.loader.check_loop_accumulates(self.handover.in_hand)
        if self.loader.state.revisions.wants_time and self.before_forward is None and not self.began_as_evaluation:
            raise RuntimeError(
                'quadratic_length="auto" times each batch through TokenMeanLoss, which this loop does not use, so the '
                "ranks would never be matched. Run backward on TokenMeanLoss(loader, count=...)(loss, batch), or give "
                "the number that find_quadratic_length measures."
            )

    def _is_first(self, step: StepInfo) -> bool:
        start = self._pass_start
        return (step.epoch, step.number) == (start.epoch, self.loader.batches_before(start) + 1)

    def _end_whole_pass(self, last: StepInfo | None) -> None:
        state, start = self.loader.state, self._pass_start
        if self.began_as_evaluation and not self.has_trained:
            # Evaluation gets the same batches every time, and does not move a run that trains on this loader.
            state.move_to(replace(start) if state.is_trained_on else Position(start.epoch))
            self._start_after_evaluation = state.start
        elif last is None:
            state.move_to(state.next_epoch(start, finished=True))
        else:
            state.start = last.resume_at
