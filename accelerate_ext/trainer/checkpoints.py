"""Our entry in a checkpoint's trainer_state.json. docs/transformers.md describes it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME

KEY = "RankwiseCallback"  # the Trainer saves a callback's state under its class's name
FIRST_KEY = "rankwise"  # under which version 0.1 saved the bare position


@dataclass(frozen=True)
class Checkpoint:
    """What a run saves. The default is a new run's."""

    position: dict[str, Any] | None = None  # the loader's state
    global_step: int = 0  # the optimizer steps up to the position, which the Trainer's own count may not have reached
    is_scheduler_behind: bool = False  # whether it was saved between the optimizer's step and the scheduler's
    evaluated_at: int | None = None  # the step of the latest evaluation, where that is known
    choices: dict[str, Any] = field(default_factory=dict)  # the loader's options that the trainer chose by itself
    schedules: dict[str, Any] | None = None


def read_checkpoint(folder: str | None, *, ignore_data_skip: bool) -> Checkpoint:
    """The entry of the checkpoint in `folder`, if there is one to resume from."""
    if folder is None:
        return Checkpoint()
    state = json.loads(Path(folder, TRAINER_STATE_NAME).read_text(encoding="utf-8"))
    entries = state.get("stateful_callbacks") or {}
    if entries.get(KEY, {}).get("attributes"):
        return Checkpoint(**entries[KEY]["attributes"]["saved"])
    if FIRST_KEY in entries:
        return Checkpoint(entries[FIRST_KEY]["attributes"], state["global_step"], choices={"quadratic_length": None})
    if not ignore_data_skip:
        raise ValueError(
            f"{folder} holds no position in the data, so resuming would lose and repeat examples. Set "
            "ignore_data_skip=True to start its epoch afresh."
        )
    return Checkpoint(global_step=state["global_step"], choices={"epoch": int(state["epoch"] or 0)})
