"""`transformers.Trainer` over a `BucketLoader`. Every use of that package's private names is here."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rankwise.extras import require

require("BucketTrainer", "transformers", extra="transformers")

import torch
from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME

from accelerate_ext.prepare import dataloader_ranks
from rankwise.loading.loader import BucketLoader

_KEY = "rankwise"


class _Epochs:
    """The Trainer leaves a loader once it has its batches, and must not take this for one to rebuild."""

    def __init__(self, loader: BucketLoader) -> None:
        self._loader, self.dataset, self.set_epoch = loader, loader.dataset, loader.set_epoch

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        # It reads a whole window ahead, so what is known of each batch has to travel with it.
        return self._loader.steps_from(self._loader.position)


class BucketTrainer(Trainer):
    """A Trainer whose training batches fill `max_tokens`, with each example once an epoch and exact resume.

    `lengths` is as for `BucketLoader`, and `bucketing` holds its further options. Evaluation is the Trainer's own.
    """

    def __init__(
        self,
        *args: Any,
        lengths: Any,
        max_tokens: float | Sequence[float],
        bucketing: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._lengths, self._bucketing = lengths, {"max_tokens": max_tokens, **(bucketing or {})}
        self._saved: Any = None

    def get_train_dataloader(self) -> Any:
        args, dataset, collate = self.args, self.train_dataset, self.data_collator
        if hasattr(dataset, "column_names"):
            dataset = self._remove_unused_columns(dataset, description="Training")
        else:
            collate = self._get_collator_with_removed_columns(collate, description="Training")
        options = {
            "collate_fn": collate,
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "num_workers": args.dataloader_num_workers,
            "pin_memory": args.dataloader_pin_memory,
            "persistent_workers": args.dataloader_persistent_workers,
            "prefetch_factor": args.dataloader_prefetch_factor,
        }
        self._loader = BucketLoader(dataset, self._lengths, **options | self._bucketing)
        self._loader.membership.bind(*dataloader_ranks(self.accelerator))
        if self._saved is not None:
            self._loader.load_state_dict(self._saved["stateful_callbacks"][_KEY]["attributes"])
        self._trained = self._loader.position
        return _Epochs(self._loader)

    def _inner_training_loop(self, *args: Any, resume_from_checkpoint: Any = None, **kwargs: Any) -> Any:
        self._saved = None
        if resume_from_checkpoint is not None and not self.args.ignore_data_skip:
            self._saved = json.loads(Path(resume_from_checkpoint, TRAINER_STATE_NAME).read_text(encoding="utf-8"))
            if _KEY not in (self._saved.get("stateful_callbacks") or {}):
                raise ValueError(
                    f"{resume_from_checkpoint} holds no position in the data, so resuming would lose and repeat "
                    "examples. Set ignore_data_skip=True to start its epoch afresh."
                )
        return super()._inner_training_loop(*args, resume_from_checkpoint=resume_from_checkpoint, **kwargs)

    def _windows(self, batches: int) -> int:
        return math.ceil(batches / self.args.gradient_accumulation_steps)

    def _batches_left(self) -> int:
        position = self._loader.position
        return self._loader.epoch_length(position) - position.steps

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """On other ranks the saved step count says nothing of how far the data has come."""
        epochs, per_epoch, *middle, max_steps = super().set_initial_training_values(args, dataloader)
        if self._saved is not None:
            epoch = self._loader.epoch
            at_epoch_end = self._saved["global_step"] + self._windows(self._batches_left())
            if args.max_steps > 0:
                epochs = epoch + 1 + max(0, math.ceil((max_steps - at_epoch_end) / per_epoch))
            else:
                max_steps = at_epoch_end + math.ceil((args.num_train_epochs - epoch - 1) * per_epoch)
        return epochs, per_epoch, *middle, max_steps

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        start = super()._init_training_state(*args, **kwargs)
        return start if self._saved is None else (self._loader.epoch, 0)

    def _run_epoch(self, *, epoch: int, **kwargs: Any) -> Any:
        self._loader.set_epoch(epoch)
        batches = self._batches_left()
        kwargs |= {"steps_in_epoch": batches, "num_update_steps_per_epoch": self._windows(batches)}
        return super()._run_epoch(epoch=epoch, **kwargs)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        taken = [pair for _, pair in zip(range(num_batches), epoch_iterator, strict=False)]
        self._window_end = taken[-1][0]
        batches = [batch for _, batch in taken]
        counts = [_label_count(batch, self._loss_shifts_labels) * (not step.filler) for step, batch in taken]
        # Models that sum their loss are divided by the Trainer's own count, which must not see fillers.
        real = [{**batch, **_unlabelled(batch)} if step.filler else batch for step, batch in taken]
        items = self._get_num_items_in_batch(real, device)
        if items is not None and self.args.average_tokens_across_devices:
            self._weights = [float(not step.filler) for step, _ in taken]
            return batches, items
        own = torch.tensor(counts, dtype=torch.float64)
        mean = self.accelerator.reduce(own.sum().float().to(device), "sum").item() / self.accelerator.num_processes
        self._weights = (own * len(batches) / (mean or 1)).tolist()
        return batches, None

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **kwargs: Any) -> Any:
        result = super().compute_loss(model, inputs, return_outputs, **kwargs)
        return result * self._weights.pop(0) if model.training and not return_outputs else result

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        step = self._window_end
        self._trained, self.state.epoch = step.resume_at, step.after.epoch + step.number / step.total
        return super()._maybe_log_save_evaluate(*args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        self.state.stateful_callbacks[_KEY] = {"args": {}, "attributes": self._loader.state_at(self._trained)}
        return super()._save_checkpoint(*args, **kwargs)


def _label_count(batch: Any, shifted: bool) -> int:
    labels = batch.get("labels")
    if not isinstance(labels, torch.Tensor):
        return len(next(iter(batch.values())))
    return int((labels[..., 1:] if shifted else labels).ne(-100).sum())


def _unlabelled(batch: Any) -> dict[str, torch.Tensor]:
    return {key: torch.full_like(batch[key], -100) for key in ("labels", "shift_labels") if key in batch}
