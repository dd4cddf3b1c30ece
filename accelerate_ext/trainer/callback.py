"""The callback through which a run follows the Trainer, and is saved with it."""

from typing import TYPE_CHECKING, Any

from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

if TYPE_CHECKING:
    from accelerate_ext.trainer.run import TrainingRun


class RankwiseCallback(TrainerCallback, ExportableState):
    """It is the first of the trainer's callbacks, so that all others see the loader as it is."""

    run: "TrainingRun"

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
