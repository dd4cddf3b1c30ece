"""Gives the Trainer the accumulation that our loaders' optimizer steps need."""

from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer

from lightning_ext import internals
from rankwise.loading.loader import Loader
from rankwise.loading.step_size import recount
from rankwise.planning.arrays import divide_up
from rankwise.progress import print_once
from rankwise.takeover.script_batches import ScriptBatches

_ACCUMULATION = "accumulate_grad_batches"


class Accumulation:
    """Sets `accumulate_grad_batches` under `step_tokens`, and wherever else a step is cut into other batches."""

    def __init__(self) -> None:
        self.users = 1  # what the user asked for
        self.batches = 1  # how many of the Trainer's batches really make an optimizer step
        self._replaced: dict[str, tuple[int, int]] = {}  # for each of the Trainer's settings, the user's and ours
        self._has_given_up = False
        self._script: ScriptBatches | None = None  # where the script counts batches otherwise than the Trainer
        self._validates_every: int | None = None  # in the script's batches

    def give_back(self, trainer: Trainer) -> None:
        """Puts back the user's own settings, except any that the user has changed since."""
        for name, (users, ours) in self._replaced.items():
            if getattr(trainer, name) == ours:
                setattr(trainer, name, users)
        self._replaced = {}
        self._script = self._validates_every = None

    def settle(self, trainer: Trainer, loaders: list[Loader[Any]], *, epoch: int, running: bool) -> None:
        """Makes the loaders and the Trainer agree. `running` says that the training loop has begun."""
        self.give_back(trainer)
        schedule = _schedule_of(trainer)
        wanted = trainer.accumulate_grad_batches if schedule is None else schedule.get_accumulate_grad_batches(epoch)
        for loader in loaders:
            if schedule is not None or (running and wanted != self.users):
                loader.state.sizing.change_accumulation(wanted)
            else:
                loader.state.sizing.set_accumulation(wanted)
            loader.state.sizing.check_no_conflict(_ACCUMULATION, wanted, needed=loader.accumulation)
        self.users = wanted
        needed = self.batches = self._needed(loaders)
        # A module that optimizes by hand accumulates by hand, and Lightning's schedule refuses a setting at the start.
        if trainer.lightning_module.automatic_optimization and (running or schedule is None):
            self._replace(trainer, _ACCUMULATION, needed)
        if loaders:
            self._keep_batch_counts(trainer, loaders)

    def time_validation(self, trainer: Trainer, *, optimizer_steps: int) -> None:
        """Has the Trainer validate after the current batch if the script's own count of batches says so.

        `optimizer_steps` are those of all epochs, up to the end of this batch.
        """
        script, every = self._script, self._validates_every
        if script is None or every is None:
            return
        number, ends_epoch = internals.batch_number(trainer), internals.closes_epoch(trainer)
        earlier = 0
        if trainer.check_val_every_n_epoch is None:  # the count then runs on over the epochs
            steps = divide_up(number, script.ours_in_step) if ends_epoch else number // script.ours_in_step
            earlier = (optimizer_steps - steps) * script.in_step
            if script.in_epoch is not None and script.in_epoch % script.in_step:  # each epoch's last step is short
                earlier = trainer.current_epoch * script.in_epoch
        internals.set_validation_due(trainer, script.is_due(every, number, ends_epoch=ends_epoch, earlier=earlier))

    def is_settled(self, trainer: Trainer) -> bool:
        """Whether the Trainer's accumulation is still as `settle` left it."""
        schedule = _schedule_of(trainer)
        if schedule is not None and schedule.get_accumulate_grad_batches(trainer.current_epoch) != self.users:
            return False  # even if the new setting happens to be the number that we had put there
        _, ours = self._replaced.get(_ACCUMULATION, (None, None))
        return trainer.accumulate_grad_batches == ours or not trainer.lightning_module.automatic_optimization

    def _keep_batch_counts(self, trainer: Trainer, loaders: list[Loader[Any]]) -> None:
        """Keeps the settings that count batches at their optimizer steps, where those are cut otherwise."""
        saved = loaders[0].state.sizing.saved
        in_step = self.users if saved is None else saved.accumulation
        script = replace(ScriptBatches.of(loaders[0], in_step=in_step), ours_in_step=self.batches)
        if len(loaders) > 1:
            script = replace(script, in_epoch=None)  # the epoch's length may be another loader's
        if in_step == self.batches and (script.in_epoch is None or script.in_epoch == len(loaders[0])):
            return
        limit = _in_batches(trainer.limit_train_batches, script.in_epoch)
        if limit is not None and limit != script.in_epoch:
            self._replace(trainer, "limit_train_batches", recount(limit, before=in_step, now=self.batches))
            script = replace(script, in_epoch=script.in_epoch and min(limit, script.in_epoch))
        interval = trainer.val_check_interval
        if isinstance(interval, float) and interval == 1:
            return  # at the end of each epoch, however that is cut
        self._script, self._validates_every = script, _in_batches(interval, script.in_epoch)
        if isinstance(interval, int):
            # Lightning only checks that this fits in an epoch, as `time_validation` does the rest.
            ours = recount(interval, before=in_step, now=self.batches)
            fits = script.in_epoch is not None and interval <= script.in_epoch
            self._replace(trainer, "val_check_interval", min(ours, len(loaders[0])) if fits else ours)

    def _needed(self, loaders: list[Loader[Any]]) -> int:
        needs = {loader.accumulation for loader in loaders if loader.state.sizing.is_ours(loader.membership.ranks()[0])}
        if len(needs) <= 1:
            return needs.pop() if needs else self.users
        if any(loader.state.sizing.step_tokens is not None for loader in loaders):
            raise ValueError(
                f"The train loaders need {sorted(needs)} batches for an optimizer step, and the Trainer can accumulate "
                "only one number. Give them step_tokens and max_tokens in the same proportion."
            )
        if not self._has_given_up:
            print_once("rankwise: the train loaders cannot all keep the saved optimizer step, so its size changes.")
        self._has_given_up = True
        for loader in loaders:
            loader.state.sizing.resume(None)
        return self.users

    def _replace(self, trainer: Trainer, name: str, value: int) -> None:
        self._replaced[name] = getattr(trainer, name), value
        setattr(trainer, name, value)


def _in_batches(setting: Any, in_epoch: int | None) -> int | None:
    """A setting that is a number of batches or a share of the epoch, as a number of batches if that is known."""
    if isinstance(setting, float) and in_epoch is not None:
        return max(1, int(setting * in_epoch))
    return setting if isinstance(setting, int) else None


def _schedule_of(trainer: Any) -> Any:
    """The Trainer's GradientAccumulationScheduler, from either of Lightning's packages, or None."""
    return next((each for each in trainer.callbacks if hasattr(each, "get_accumulate_grad_batches")), None)
