"""A trainer's collator as our loaders use it."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from transformers import DataCollatorWithFlattening

from accelerate_ext.trainer import internals
from accelerate_ext.trainer.embeddings import is_embedding_trainer
from accelerate_ext.trainer.losses import bare_model
from accelerate_ext.trainer.measuring import Collator
from rankwise.loading.loader_collator import LoaderCollator
from rankwise.loading.pack_collator import PackCollator
from rankwise.loading.pad_collator import PadCollator
from rankwise.sources.workers import Examples
from rankwise.training.counts import is_causal_language_model


class TrainerCollator:
    """Leaves out the fields that the model does not take, as the Trainer does, and keeps what the loader knows."""

    def __init__(self, collator: Collator, column_filter: Callable[[list[Any]], list[Any]]) -> None:
        self.collator = collator
        self.keeps_order = LoaderCollator(collator, None).keeps_order
        self._column_filter = column_filter

    def __call__(self, examples: Any) -> Any:
        if not isinstance(examples, list):
            return self.collator(examples)
        kept = copy.copy(examples) if isinstance(examples, Examples) else []
        kept[:] = self._column_filter(examples)
        return self.collator(kept)

    def is_known_to_flatten(self) -> bool:
        """Whether its type says that it packs. A stream's examples cannot be read just to try it."""
        is_packer = isinstance(self.collator, (PackCollator, DataCollatorWithFlattening))
        return is_packer or bool(getattr(self.collator, "padding_free", False))


def removes_columns(trainer: Any) -> bool:
    """The trainers of sentence-transformers take every column for an input, whatever their arguments say."""
    return trainer.args.remove_unused_columns and not is_embedding_trainer(trainer)


def collator_for(trainer: Any, collator: Collator, *, generates: bool) -> TrainerCollator:
    """`collator`, fitted to the trainer's model."""
    if isinstance(collator, PadCollator):
        model = bare_model(trainer)
        is_causal = is_causal_language_model(model)
        collator = copy.copy(collator)
        if is_causal and generates:
            collator.padding_side = "left"  # generation goes on from each row's last place
        # Only a causal model that is padded on the right never looks at the padding.
        sees_padding = not is_causal or collator.padding_side == "left"
        collator.adds_attention_mask |= sees_padding and "attention_mask" in inspect.signature(model.forward).parameters
    return TrainerCollator(collator, internals.column_filter(trainer) if removes_columns(trainer) else list)
