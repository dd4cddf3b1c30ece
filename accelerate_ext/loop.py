"""Follows a user's training loop under an Accelerator."""

import warnings
from collections.abc import Generator
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin

from accelerate_ext import internals
from accelerate_ext.shared import shared
from rankwise.hooks.optimizers import optimizer_steps, stop_listening
from rankwise.loading.loader import Loader
from rankwise.loading.loop import UserLoop
from rankwise.planning.arrays import divide_up
from rankwise.progress.throughput import Throughput
from rankwise.state.position import Position, StepInfo
from rankwise.training.weights import UNWEIGHTED

_LOG_EVERY = 50  # optimizer steps, as in Lightning


class LastBatchSignal(DataLoaderStateMixin):
    """What `accelerator.accumulate` asks whether the batch that it is about to train is the epoch's last."""

    def __init__(self, loop: "AcceleratorLoop") -> None:
        self.loop = loop
        self.gradient_state = loop.accelerator.gradient_state

    def __getattribute__(self, name: str) -> Any:
        # The mixin gives each subclass a plain value under this name, which would replace a property.
        if name == "end_of_dataloader":
            step = self.loop.handover.next_up
            return step is not None and step.last
        return super().__getattribute__(name)


class AcceleratorLoop(UserLoop):
    """A loop in which batches count as trained once an optimizer has stepped, and Accelerate accumulates."""

    def __init__(self, accelerator: Accelerator, loader: Loader[Any]) -> None:
        super().__init__(loader)
        self.accelerator = accelerator
        self.examples_read = 0  # by this rank in the latest pass
        self.fillers_read = 0  # by all ranks in the latest pass
        self.has_ended = False  # whether the latest pass has, though a wrapper may still hold some of its batches
        self.weighted_backward: Any = None  # what `accelerator.backward` does with a loss of this loop's batches
        self.leaves_unfinished_epoch = False  # whether a pass after one that was broken off is the next epoch's
        self.loaded_start: Position | None = None  # where `load_state` has put the loader
        self.batches_to_skip = 0  # of the script's, at the start of the next pass
        self._signal = LastBatchSignal(self)
        self._throughput = Throughput()

    def batches(self) -> Generator[Any, None, None]:
        for other in running_loops(self.accelerator):
            if other.has_ended or other is self:
                other._signal.end()
        is_nested = self.accelerator.gradient_state.in_dataloader
        if not (is_nested and self.looks_like_evaluation()):  # which must not disturb the steps around it
            self.settle_accumulation(is_only_pass=not is_nested)
        self._leave_unfinished_epoch()
        if not self._skip_batches():
            return
        if self.weighted_backward is not None:
            self.weighted_backward.begin_pass()
        self.examples_read = self.fillers_read = 0
        self.has_ended = False
        shared(self.accelerator).latest_loop = self
        self._signal.begin()
        self._throughput.start()
        try:
            with closing(super().batches()) as batches:
                yield from batches
        finally:
            self.has_ended = True
            if self.weighted_backward is not None:
                self.weighted_backward.end_pass()
            # Behind a wrapper the last batches are still to be trained, and `accumulate` must hear of the very last.
            handover = self.handover
            is_untouched = handover.reads_ahead is None and not is_nested
            may_be_trained = handover.reads_ahead or is_untouched
            if not (handover.waiting and may_be_trained):
                self._signal.end()

    def hand_out(self, step: StepInfo, batch: Any) -> None:
        super().hand_out(step, batch)
        self.examples_read += len(step.indices)
        self.fillers_read += step.fillers
        if self.weighted_backward is not None:
            self.weighted_backward.hand_out(batch)

    def may_be_in_training(self, batch: Any) -> bool:
        """Whether a batch that is now being trained could come from this loader."""
        if not self.has_ended or self.handover.reads_ahead:
            return self.handover.in_hand is not None
        # The pass has ended with no batch taken up. Either a wrapper has read all of it ahead, or it was not trained.
        is_innermost = self.accelerator.gradient_state.active_dataloader is self._signal
        if self.handover.has_seen(batch) or (is_innermost and not self.guard.was_noticed):
            return True
        self._signal.end()
        return False

    def take_up(self, batch: Any) -> StepInfo:
        step = super().take_up(batch)
        accelerator = self.accelerator
        if (
            accelerator.sync_gradients
            and not accelerator.step
            and not step.ends_step
            and not self.loader.state.loop_accumulates
        ):
            fix = "Put the training step under `with accelerator.accumulate(model):`."
            self.loader.state.sizing.refuse_unaccumulated(
                self.loader.membership.ranks()[0], self.loader.accumulation, fix=fix
            )
        if self.has_ended and not self.handover.waiting:
            self._signal.end()
        return step

    def forget_batches(self) -> None:
        super().forget_batches()
        if self.has_ended:
            self._signal.end()

    def looks_like_evaluation(self) -> bool:
        models = internals.models(self.accelerator)
        in_eval_mode = bool(models) and not any(model.training for model in models)
        return in_eval_mode or super().looks_like_evaluation()

    def begin_batch(self, step: StepInfo) -> None:
        # In a job that trains, only `take_up` begins a batch. Any other, such as inference, is a plain loop.
        if not self.has_trained and not internals.has_prepared_optimizer(self.accelerator):
            super().begin_batch(step)

    def begin_training(self, step: StepInfo) -> None:
        self.loader.state.tracker.begin(step.resume_at, partial(self._has_stepped, optimizer_steps()))

    def before_optimizer_step(self) -> None:
        self.guard.note_use()
        if shared(self.accelerator).has_weighted_loss:
            stop_listening(self)  # there is nothing more to check in this pass
        elif self.accelerator.gradient_state.active_dataloader is self._signal:
            fix = (
                "Give prepare_loader count= and call accelerator.backward(loss), or use "
                "accelerate_ext.TokenMeanLoss(accelerator, count=...)."
            )
            raise RuntimeError(UNWEIGHTED.format(fix=fix))

    @property
    def users_accumulation(self) -> int:
        """The script's own setting, which the loader may have replaced."""
        return shared(self.accelerator).users_accumulation

    def settle_accumulation(self, *, tell_accelerator: bool = True, is_only_pass: bool = False) -> None:
        """Makes the loader and the Accelerator agree on how many batches make an optimizer step.

        A loader that needs only the script's own setting leaves another loader's in place, until it `is_only_pass`.
        """
        accelerator, record, sizing = self.accelerator, shared(self.accelerator), self.loader.state.sizing
        if accelerator.gradient_accumulation_steps != (record.our_accumulation or record.users_accumulation):
            record.users_accumulation = accelerator.gradient_accumulation_steps  # the user has changed it since
            record.our_accumulation = None
            sizing.change_accumulation(record.users_accumulation)
        sizing.set_accumulation(record.users_accumulation)
        needed = self.loader.accumulation
        is_ours = sizing.is_ours(self.loader.membership.ranks()[0])
        insists = sizing.keeps_steps or (is_ours and needed != record.users_accumulation)
        if tell_accelerator and (insists or is_only_pass):
            sizing.check_no_conflict("gradient_accumulation_steps", record.users_accumulation, needed=needed)
            accelerator.gradient_accumulation_steps = record.our_accumulation = needed

    def log_throughput(self, step: StepInfo) -> None:
        """Counts a trained batch, and now and then gives the figures to the Accelerator's trackers."""
        self._throughput.add(step)
        number = step.after.optimizer_steps
        if not self.accelerator.trackers or not (step.last or (step.ends_step and number % _LOG_EVERY == 0)):
            return
        figures = self._throughput.report(trained=step.after.tokens, unit=self.loader.source.unit)
        figures |= self.loader.skipped.figures()
        for tracker in self.accelerator.trackers:
            if tracker.name == "wandb":  # it drops any row whose step is lower than one that it has seen
                tracker.log(figures, commit=False)
            else:
                tracker.log(figures, step=number)

    def _leave_unfinished_epoch(self) -> None:
        """A stock loader shuffles anew after a `break`. Starting over would train on the same batches again."""
        loader = self.loader
        was_broken_off = self.has_ended and self.has_trained and loader.state.start is self._pass_start
        if self.leaves_unfinished_epoch and was_broken_off:
            loader.set_epoch(loader.epoch + 1)

    def _skip_batches(self) -> bool:
        """Serves `skip_first_batches`, and says whether anything is left of the epoch."""
        loader = self.loader
        skipped, self.batches_to_skip = self.batches_to_skip, 0
        if not skipped:
            return True
        if loader.state.start.batches:  # `load_state` has brought the loader there already
            self._warn_if_miscounted(skipped // self.users_accumulation)
            return True
        if loader.state.start is self.loaded_start:  # saved at an epoch's end, which a script may take to be within it
            return not self._is_whole_epoch(skipped)
        if loader.accumulation != self.users_accumulation:
            raise RuntimeError(
                f"skip_first_batches was given {skipped} batches, but a step is now cut into {loader.accumulation} "
                f"where the script accumulates {self.users_accumulation}, so it cannot be told which are meant, and "
                "examples could be lost. Resume with accelerator.load_state, which restores the loader's position."
            )
        epoch = loader.epoch
        with closing(loader.read(loader.state.start)) as batches:
            for step, _ in islice(batches, skipped):
                if step.ends_step:  # a checkpoint holds no gradients, so an unfinished step is trained again
                    loader.move_to(step.resume_at)
        return loader.epoch == epoch

    def _is_whole_epoch(self, skipped: int) -> bool:
        """Whether this is an epoch's number of batches, as the script or as the loader counts them."""
        try:
            batches, steps = len(self.loader), self.loader.steps_per_epoch
        except TypeError:
            return True  # a script cannot know that a stream has ended
        return skipped == batches or divide_up(skipped, self.users_accumulation) == steps

    def _warn_if_miscounted(self, skipped_steps: int) -> None:
        """On other ranks a script's `len(loader)` is not the saved run's, and neither is an epoch that it works out."""
        loader = self.loader
        trained = loader.batches_before(loader.state.start) // loader.accumulation
        if skipped_steps != trained and loader.state.sizing.kept(loader.membership.ranks()[0]) is not None:
            warnings.warn(
                f"The script skips {skipped_steps} optimizer steps, but the loader goes on after {trained} of epoch "
                f"{loader.epoch}, where it was saved. The script's epoch may be wrong too, and the run too long or too "
                "short. Loop over range(loader.epoch, epochs), and skip nothing.",
                stacklevel=2,
            )

    def _has_stepped(self, steps_before: int) -> bool:
        if optimizer_steps() > steps_before:
            return True
        # A step that the loss scaler skipped counts: its batches are spent, as in an unbroken run.
        return self.accelerator.sync_gradients and self.accelerator.optimizer_step_was_skipped


def running_loops(accelerator: Accelerator) -> list[AcceleratorLoop]:
    """The loops over our loaders that are in a pass, or whose last batches may still be on their way."""
    signals = accelerator.gradient_state.dataloader_references
    loops = [signal.loop for signal in signals if isinstance(signal, LastBatchSignal)]
    return [loop for loop in loops if loop.accelerator is accelerator]


def loops_in_training(accelerator: Accelerator, batch: Any) -> list[AcceleratorLoop]:
    """The loops over our loaders that a batch which is now being trained comes from."""
    loops = [loop for loop in running_loops(accelerator) if loop.may_be_in_training(batch)]
    if len(loops) <= 1:
        return loops
    # Other passes are open too, such as a validation that is read a batch at a time.
    recognized = [loop for loop in loops if loop.handover.has_seen(batch)]
    return recognized or [loop for loop in loops if not loop.began_as_evaluation] or loops
