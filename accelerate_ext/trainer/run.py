"""One call of a trainer's `train`."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from accelerate.utils.memory import clear_device_cache
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers.optimization import GreedyLR

from accelerate_ext.trainer import internals
from accelerate_ext.trainer.batch_checks import BatchChecks
from accelerate_ext.trainer.checkpoints import Checkpoint, read_checkpoint
from accelerate_ext.trainer.figures import Figures
from accelerate_ext.trainer.groups import can_skip_modules
from accelerate_ext.trainer.loaders import to_device
from accelerate_ext.trainer.losses import TrainerLoss
from accelerate_ext.trainer.memory import MemoryWatch
from accelerate_ext.trainer.overriding import overridden, uneven_batch
from accelerate_ext.trainer.progress import close_bar
from accelerate_ext.trainer.trl_figures import TrlFigures
from rankwise.hooks.optimizers import optimizer_steps
from rankwise.loading.loader import Loader
from rankwise.planning.arrays import divide_up
from rankwise.planning.lengths import show
from rankwise.progress import print_once
from rankwise.state.position import StepInfo
from rankwise.takeover import start_line
from rankwise.training.schedules import Schedules


class TrainingRun:
    """Drives a loader for the Trainer, which reads a whole optimizer step's batches before it trains the first."""

    def __init__(self, trainer: Any, resume_from: str | None) -> None:
        args = trainer.args
        self.trainer = trainer
        self.checkpoint = read_checkpoint(resume_from, ignore_data_skip=args.ignore_data_skip)
        self.evaluated_at = self.checkpoint.evaluated_at
        self.figures = Figures(args, TrlFigures(trainer, "train"))
        self.loss = TrainerLoss(trainer, self.figures.add_loss)
        self.memory = MemoryWatch(trainer)
        self.step: StepInfo | None = None  # of the batch in hand
        self.users_accumulation = args.gradient_accumulation_steps
        self._schedules = Schedules()
        self._pass: Generator[Any, None, None] | None = None
        self._is_pass_due = False
        self._before_pass: Callable[[], None] | None = None  # follows a sampler's weights
        self._handed_out: deque[StepInfo] = deque()
        self._window: list[StepInfo] = []  # the batches of the optimizer step in progress
        self._waiting: deque[StepInfo] = deque()  # those of them that are not yet in hand
        self._is_in_batch = False
        self._steps_trained = self.checkpoint.global_step
        self._optimizer_steps_before: int | None = None  # while an optimizer step is in progress
        self._is_resumed = resume_from is not None
        self.loader = self._new_loader(self.checkpoint.position)
        self._checks = BatchChecks(trainer)
        if args.ignore_data_skip and self._is_resumed:
            epoch = self.checkpoint.epoch or self.loader.epoch
            self.loader.move_to(replace(self.loader.state.start, epoch=epoch, batches=0, progress=None))

    @contextmanager
    def attached(self) -> Iterator["TrainingRun"]:
        """Fits the trainer to this run, and afterwards leaves it as it was."""
        trainer = self.trainer
        with ExitStack() as stack:
            stack.enter_context(overridden(trainer, "bucket_run", self))
            stack.enter_context(overridden(trainer.args, "gradient_accumulation_steps", self.loader.accumulation))
            if trainer.bucket_loaders.has_modalities and can_skip_modules(trainer):
                stack.enter_context(overridden(trainer.accelerator.ddp_handler, "find_unused_parameters", True))
            training_step = partial(self.training_step, trainer.training_step)
            stack.enter_context(overridden(trainer, "training_step", training_step))
            backward = partial(self._backward, trainer.accelerator.backward)
            stack.enter_context(overridden(trainer.accelerator, "backward", backward))
            stack.callback(close_bar, trainer)
            stack.callback(self._close_loader)
            yield self

    # The loader calls these two.

    def batches(self) -> Iterator[Any]:
        """The rest of the epoch. Only the Trainer's own pass is followed, and not one that a callback makes."""
        batches = self._read(is_followed=self._is_pass_due)
        if self._is_pass_due:
            self._pass, self._is_pass_due = batches, False
        return batches

    def forget_batches(self) -> None:
        self._handed_out.clear()

    # The Trainer's overrides and the callback call the rest, in this order.

    def steps_left(self) -> int | None:
        """The optimizer steps in the rest of the epoch, or None for a stream."""
        batches = self.loader.batches_left(self.loader.state.start)
        return None if batches is None else divide_up(batches, self.loader.accumulation)

    def restore_schedule(self) -> None:
        """Puts the learning rate where the unbroken run had it."""
        scheduler = self.trainer.lr_scheduler
        saved = self.checkpoint.schedules
        if saved is not None and self.loader.state.sizing.keeps_steps and internals.has_users_scheduler(self.trainer):
            self._schedules.restore([scheduler], saved, self._horizon)
        follows_steps = not isinstance(scheduler, (ReduceLROnPlateau, GreedyLR))
        if self.checkpoint.is_scheduler_behind and follows_steps:
            scheduler.step()

    def announce_epoch(self) -> None:
        """Moves the loader to the next epoch before any callback looks at it."""
        self.loader.move_to(self.loader.state.tracker.trained)
        self.step = None

    def owes_evaluation(self) -> bool:
        """Whether the checkpoint was taken just before an evaluation that was due. It is true at most once."""
        args, state = self.trainer.args, self.trainer.state
        is_first_epoch, self._is_resumed = self._is_resumed, False
        if not is_first_epoch or self.evaluated_at in (None, state.global_step) or not state.global_step:
            return False
        if args.eval_strategy == "epoch":
            return not self.loader.state.start.batches and args.eval_delay <= self.loader.epoch
        is_due = args.eval_strategy == "steps" and state.global_step % state.eval_steps == 0
        return is_due and args.eval_delay <= state.global_step

    def begin_epoch(self, epoch: int) -> None:
        """Call before the Trainer starts a pass."""
        if self._before_pass is not None:
            self._before_pass()
        self.loader.set_epoch(epoch)
        self._is_pass_due = True

    def begin_step(self, batches: list[Any]) -> None:
        """Takes the batches of one optimizer step."""
        if len(batches) > len(self._handed_out):
            raise RuntimeError(
                "The trainer has batches that its bucketed loader did not give, so checkpoints and loss weights would "
                "be wrong. An override of get_train_dataloader must yield the batches of super()'s loader, in order."
            )
        self._window = [self._handed_out.popleft() for _ in batches]
        self._waiting = deque(self._window)
        self._checks.check(self.loader, zip(self._window, batches, strict=True))
        if not batches:
            self.trainer.control.should_epoch_stop = True
            return
        self.step = self._window[0]
        self.figures.begin_step()
        tracker = self.loader.state.tracker
        tracker.move_to(tracker.trained)  # settles the last step, before `_has_stepped` is about this one
        self._optimizer_steps_before = optimizer_steps()
        tracker.begin(self._window[-1].resume_at, self._has_stepped)

    def training_step(
        self, own_step: Callable[..., Any], model: Any, inputs: Any, num_items_in_batch: Any = None
    ) -> Any:
        """Goes around the trainer's `training_step`, whichever class that comes from."""
        trainer = self.trainer
        step = self.step = self._waiting.popleft()
        self._is_in_batch = True
        with (
            self.loss.weighing(inputs, self.loader, step) as num_items,
            uneven_batch(trainer, step, before_gathering=self.memory.meet) as gather,
            self.figures.of_trl.recording(inputs, step, gather),
        ):
            # It is moved only now, so that its counts were read on the host.
            loss = own_step(model, to_device(trainer, inputs), num_items)
        self._is_in_batch = False
        return loss

    def step_in_work(self) -> StepInfo | None:
        """The batch whose forward and backward passes are running, if any."""
        return self.step if self._is_in_batch else None

    def note_optimizer_step(self) -> None:
        """Counts the step as trained, even if a loss scaler skipped it: its batches are spent."""
        self._steps_trained += 1
        self._optimizer_steps_before = None

    def end_step(self) -> None:
        """Call once the Trainer has counted the step."""
        step = self._window[-1]
        self.figures.end_step(self._window)
        self.trainer.state.epoch = step.epoch + (step.last if step.total is None else step.number / step.total)
        if step.last and step.total is None:
            self.trainer.control.should_epoch_stop = True

    def end_epoch(self) -> None:
        """Call when the Trainer leaves a pass, which a callback may have cut short."""
        self._close_pass()
        self.step = None
        state, trained = self.loader.state, self.loader.state.tracker.trained
        if trained.epoch == self.loader.epoch and not self.trainer.control.should_training_stop:
            state.tracker.move_to(state.next_epoch(trained, finished=False))

    def to_checkpoint(self) -> Checkpoint:
        """What to save now. It is right from any hook or signal handler, and uses no communication."""
        trainer = self.trainer
        is_uncounted = self._optimizer_steps_before is not None and self._has_stepped()
        steps = self._steps_trained + is_uncounted
        has_users_scheduler = internals.has_users_scheduler(trainer)
        return Checkpoint(
            position=self.loader.state_dict(),
            global_step=steps,
            is_scheduler_behind=getattr(trainer.lr_scheduler, "last_epoch", steps) == trainer.state.global_step < steps,
            evaluated_at=self.evaluated_at or 0,
            choices=trainer.bucket_loaders.choices,
            schedules=self._schedules.save([trainer.lr_scheduler], self._horizon) if has_users_scheduler else None,
        )

    def lower_budget(self) -> None:
        """Goes on from the last optimizer step with half the budget, and with the same steps."""
        assert self.step is not None
        mean_batch = self.step.padded_length / self.loader.membership.ranks()[0]
        too_much = self.trainer.bucket_loaders.max_tokens or mean_batch
        budget = (np.asarray(too_much) / 2).tolist()
        print_once(f"rankwise: memory ran out, so max_tokens goes from {show(too_much)} to {show(budget)}.")
        position = self.loader.state_dict()
        self._close_loader()
        self._is_in_batch = False
        self.trainer.model.zero_grad()
        clear_device_cache(garbage_collection=True)
        self.loader = self._new_loader(position, lowered_budget=budget)
        self.trainer.args.gradient_accumulation_steps = self.loader.accumulation
        self.trainer.callback_handler.train_dataloader = self.loader

    def _new_loader(self, position: dict[str, Any] | None, lowered_budget: Any = None) -> Loader[Any]:
        takeover = self.trainer.bucket_loaders.for_training(self.checkpoint.choices, lowered_budget)
        loader, self._before_pass = takeover.loader, takeover.before_pass
        loader.loop = self
        loader.state.is_trained_on = loader.state.loop_accumulates = True
        loader.state.sizing.set_accumulation(self.users_accumulation)
        if lowered_budget is None:
            self._horizon = loader.horizon(processes=self.trainer.accelerator.num_processes)
        if position is not None:
            loader.load_state_dict(position)
        if lowered_budget is None:
            setting = "gradient_accumulation_steps"
            loader.state.sizing.check_no_conflict(setting, self.users_accumulation, needed=loader.accumulation)
            if loader.state.sizing.saved is None and not loader.source.options.is_sized_by_budget:
                print_once(start_line(takeover))  # a resumed run's steps are the saved ones, as the loader says
        self.figures.unit = loader.source.unit
        self.figures.copies = self.trainer.accelerator.num_processes // loader.membership.ranks()[0]
        return loader

    def _backward(self, stock_backward: Callable[..., None], loss: Any, **options: Any) -> None:
        if not self._is_in_batch:
            return stock_backward(loss, **options)  # a callback's own
        self.memory.meet()
        self.memory.is_reducing = not self._waiting
        self.loss.backward(stock_backward, loss, **options)
        self.memory.is_reducing = False
        may_have_skipped = self.trainer.bucket_loaders.has_modalities and len(self._window) > 1
        if may_have_skipped and not self._waiting and internals.is_loaded_sharded(self.trainer):
            internals.average_unsharded_gradients(self.trainer)

    def _read(self, *, is_followed: bool) -> Generator[Any, None, None]:
        with closing(self.loader.read(self.loader.state.start)) as batches:
            for step, batch in batches:
                if is_followed:
                    self._handed_out.append(step)
                yield batch if is_followed else to_device(self.trainer, batch)

    def _has_stepped(self) -> bool:
        return self._optimizer_steps_before is None or optimizer_steps() > self._optimizer_steps_before

    def _close_pass(self) -> None:
        if self._pass is not None:
            self._pass.close()
            self._pass = None

    def _close_loader(self) -> None:
        self._close_pass()
        self.loader.source.close()
