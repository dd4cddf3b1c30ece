"""What a loader does around the user's `collate_fn`."""

import sys
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch.utils.data import default_collate

from rankwise.loading.pack_collator import PackCollator
from rankwise.loading.pad_collator import PadCollator
from rankwise.planning import PlanOptions
from rankwise.sources.workers import Examples

# A mismatch between lengths and data shows at once. A borderline batch must not end a job hours later.
CHECKED_BATCHES = 20

_BORDER_FIELDS = ("position_ids", "cu_seq_lens_q", "seq_idx")
_OURS = (PadCollator, PackCollator)  # a subclass may sort its examples, or need their lists


class LoaderCollator:
    """Tells `collate_fn` the loader's limits, and keeps apart the examples of a row packed for transformers."""

    def __init__(self, collate_fn: Callable[[Any], Any], options: PlanOptions | None) -> None:
        self.collate_fn = collate_fn
        self.keeps_order = getattr(collate_fn, "keeps_order", type(collate_fn) in _OURS) or collate_fn in (
            list,
            len,
            default_collate,
        )
        self.takes_arrays = type(collate_fn) in _OURS  # in place of lists of tokens
        self._options = options
        self._batches = 0

    def __call__(self, examples: Any) -> Any:
        self._batches += not isinstance(examples, Examples) or len(examples) > 1  # single ones may be only trials
        if isinstance(examples, Examples) and self._batches <= CHECKED_BATCHES:
            examples.limits = self._options
        batch = self.collate_fn(examples)
        is_flattening = type(self.collate_fn).__name__ == "DataCollatorWithFlattening"
        if is_flattening and not any(field in batch for field in _BORDER_FIELDS):
            raise ValueError(
                "DataCollatorWithFlattening(return_position_ids=False) does not mark where each example starts, so "
                "the examples of a row would attend to each other. Use PackCollator()."
            )
        is_packed = is_flattening or (self._options is not None and self._options.packed)
        if is_packed and "transformers" in sys.modules and isinstance(batch, MutableMapping) and marks_borders(batch):
            # Under sdpa a model that keeps a cache, as they do by default, ignores the borders in position_ids.
            batch.setdefault("use_cache", False)
        return batch


def marks_borders(batch: Any) -> bool:
    """Whether a batch has the form in which transformers takes several examples in one row."""
    if not isinstance(batch, Mapping):
        return False
    return "input_ids" in batch and "position_ids" in batch and "attention_mask" not in batch
