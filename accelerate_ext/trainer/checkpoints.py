"""Our entry in a checkpoint's trainer_state.json. docs/transformers.md describes it."""

import base64
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_pt_utils import safe_globals

KEY = "RankwiseCallback"  # the Trainer saves a callback's state under its class's name
FIRST_KEY = "rankwise"  # under which version 0.1 saved the bare position
_DATASET_STATES = "dataset_states"


@dataclass(frozen=True)
class Choices:
    """What the trainer chose for its loader by itself, and a resume must keep."""

    quadratic_length: float | None = None
    steps_count_attention: bool = False  # in version 0.2, an example counted n + n*n/q toward its step
    is_sized_by_budget: bool = False  # version 0.1 made its steps of full batches, and did not save their size


@dataclass(frozen=True)
class Checkpoint:
    """What a run saves. The default is a new run's."""

    position: dict[str, Any] | None = None  # the loader's state
    epoch: int | None = None  # to start afresh, for a checkpoint that holds no position
    global_step: int = 0  # the optimizer steps up to the position, which the Trainer's own count may not have reached
    is_scheduler_behind: bool = False  # whether it was saved between the optimizer's step and the scheduler's
    evaluated_at: int | None = None  # the step of the latest evaluation, where that is known
    choices: Choices | None = None
    schedules: dict[str, Any] | None = None

    def to_json(self) -> dict[str, Any]:
        """As plain data. A dataset's own state may hold tensors, tuples and number keys, which JSON would not keep."""
        saved = {**vars(self), "choices": vars(self.choices or Choices())}
        if self.position is not None and _DATASET_STATES in self.position:
            file = io.BytesIO()
            torch.save(self.position[_DATASET_STATES], file)
            saved["position"] = {**self.position, _DATASET_STATES: base64.b64encode(file.getvalue()).decode()}
        return saved


def _from_json(saved: dict[str, Any]) -> Checkpoint:
    position = saved["position"]
    if _DATASET_STATES in position:
        file = io.BytesIO(base64.b64decode(position[_DATASET_STATES]))
        with safe_globals():
            position[_DATASET_STATES] = torch.load(file, weights_only=True)
    choices = Choices(**{"steps_count_attention": True, **saved["choices"]})  # version 0.2 has no such entry
    return Checkpoint(**{**saved, "choices": choices})


def read_checkpoint(folder: str | None, *, ignore_data_skip: bool) -> Checkpoint:
    """The entry of the checkpoint in `folder`, if there is one to resume from."""
    if folder is None:
        return Checkpoint()
    state = json.loads(Path(folder, TRAINER_STATE_NAME).read_text(encoding="utf-8"))
    entries = state.get("stateful_callbacks") or {}
    if entries.get(KEY, {}).get("attributes"):
        return _from_json(entries[KEY]["attributes"]["saved"])
    if FIRST_KEY in entries:
        position = entries[FIRST_KEY]["attributes"]
        return Checkpoint(position, global_step=state["global_step"], choices=Choices(is_sized_by_budget=True))
    if not ignore_data_skip:
        raise ValueError(
            f"{folder} holds no position in the data, so resuming would lose and repeat examples. Set "
            "ignore_data_skip=True to start its epoch afresh."
        )
    return Checkpoint(global_step=state["global_step"], epoch=int(state["epoch"] or 0))
