"""The callback through which a run follows the Trainer, and is saved with it."""

from typing import Any

from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from accelerate_ext.trainer.checkpoints import FIRST_KEY, KEY
from accelerate_ext.trainer.run import TrainingRun


class RankwiseCallback(TrainerCallback, ExportableState):
    """It is the first of the trainer's callbacks, so that all others see the loader as it is."""

    def __init__(self, run: TrainingRun) -> None:
        self.run = run
        self._has_joined = False

    def join_state(self) -> None:
        """Joins the state that the Trainer has just made or loaded."""
        trainer = self.run.trainer
        trainer.state.global_step = self.run.checkpoint.global_step
        entries = trainer.state.stateful_callbacks
        entries.pop(FIRST_KEY, None)
        entries[KEY] = {"args": {}, "attributes": {}}  # the Trainer saves only entries that it has
        trainer.callback_handler.callbacks.insert(0, self)
        self._has_joined = True

    def refresh_state(self) -> None:
        """Writes the position into the Trainer's state. The Trainer does so itself only for a whole checkpoint."""
        if self._has_joined:
            self.run.trainer.state.stateful_callbacks[KEY] = self.state()

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {"saved": self.run.to_checkpoint().to_json()}}

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.run.restore_schedule()

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.run.announce_epoch()

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.run.note_optimizer_step()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.run.end_step()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self.run.end_epoch()

    def on_evaluate(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self.run.evaluated_at = state.global_step
