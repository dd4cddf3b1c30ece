"""Gives the Trainer the accumulation that our loaders' optimizer steps need."""

from typing import Any

from lightning.pytorch import Trainer

from rankwise.loading.loader import Loader
from rankwise.loading.step_size import recount
from rankwise.progress import print_once

_ACCUMULATION = "accumulate_grad_batches"
_COUNTED_IN_BATCHES = ("limit_train_batches", "val_check_interval")


class Accumulation:
    """Sets `accumulate_grad_batches` under `step_tokens`, and where a resume keeps the saved step's size."""

    def __init__(self) -> None:
        self.users = 1  # what the user asked for
        self.batches = 1  # how many of the Trainer's batches really make an optimizer step
        self._replaced: dict[str, tuple[int, int]] = {}  # for each of the Trainer's settings, the user's and ours
        self._has_given_up = False

    def give_back(self, trainer: Trainer) -> None:
        """Puts back the user's own settings, except any that the user has changed since."""
        for name, (users, ours) in self._replaced.items():
            if getattr(trainer, name) == ours:
                setattr(trainer, name, users)
        self._replaced = {}

    def settle(self, trainer: Trainer, loaders: list[Loader[Any]], *, epoch: int, running: bool) -> None:
        """Makes the loaders and the Trainer agree. `running` says that the training loop has begun."""
        self.give_back(trainer)
        schedule = _schedule_of(trainer)
        wanted = trainer.accumulate_grad_batches if schedule is None else schedule.get_accumulate_grad_batches(epoch)
        for loader in loaders:
            if schedule is not None or (running and wanted != self.users):
                loader.sizing.change_accumulation(wanted)
            else:
                loader.sizing.set_accumulation(wanted)
            loader.sizing.check_no_conflict(_ACCUMULATION, wanted, needed=loader.accumulation)
        self.users = wanted
        needed = self.batches = self._needed(loaders)
        # A module that optimizes by hand accumulates by hand, and Lightning's schedule refuses a setting at the start.
        if trainer.lightning_module.automatic_optimization and (running or schedule is None):
            self._replace(trainer, _ACCUMULATION, needed)
        saved = loaders[0].sizing.saved if loaders else None
        if saved is None:
            return
        for name in _COUNTED_IN_BATCHES:
            value = getattr(trainer, name)
            if isinstance(value, int):
                self._replace(trainer, name, recount(value, before=saved.accumulation, now=needed))

    def is_settled(self, trainer: Trainer) -> bool:
        """Whether the Trainer's accumulation is still as `settle` left it."""
        schedule = _schedule_of(trainer)
        if schedule is not None and schedule.get_accumulate_grad_batches(trainer.current_epoch) != self.users:
            return False  # even if the new setting happens to be the number that we had put there
        _, ours = self._replaced.get(_ACCUMULATION, (None, None))
        return trainer.accumulate_grad_batches == ours or not trainer.lightning_module.automatic_optimization

    def _needed(self, loaders: list[Loader[Any]]) -> int:
        needs = {loader.accumulation for loader in loaders if loader.sizing.is_ours(loader.membership.ranks()[0])}
        if len(needs) <= 1:
            return needs.pop() if needs else self.users
        if any(loader.sizing.step_tokens is not None for loader in loaders):
            raise ValueError(
                f"The train loaders need {sorted(needs)} batches for an optimizer step, and the Trainer can accumulate "
                "only one number. Give them step_tokens and max_tokens in the same proportion."
            )
        if not self._has_given_up:
            print_once("rankwise: the train loaders cannot all keep the saved optimizer step, so its size changes.")
        self._has_given_up = True
        for loader in loaders:
            loader.sizing.resume(None)
        return self.users

    def _replace(self, trainer: Trainer, name: str, value: int) -> None:
        self._replaced[name] = getattr(trainer, name), value
        setattr(trainer, name, value)


def _schedule_of(trainer: Any) -> Any:
    """The Trainer's GradientAccumulationScheduler, from either of Lightning's packages, or None."""
    return next((each for each in trainer.callbacks if hasattr(each, "get_accumulate_grad_batches")), None)
