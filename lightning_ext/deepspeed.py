"""What differs under Lightning's DeepSpeed strategy, where the engine accumulates and steps."""

from typing import Any

from lightning.pytorch import Trainer

from rankwise.distributed.deepspeed import check_data_parallel


def engine_of(trainer: Trainer) -> Any:
    """The running DeepSpeed engine, or None under any other strategy."""
    return getattr(trainer.strategy, "deepspeed_engine", None)


def check_strategy(trainer: Trainer) -> None:
    """Refuses a DeepSpeed set-up whose dataloader ranks are not known."""
    if hasattr(type(trainer.strategy), "init_deepspeed"):
        check_data_parallel(getattr(trainer.strategy, "config", None) or {})
