"""Checks a trainer's first batches: that they fit their budget, and that packed examples stay apart."""

from collections.abc import Iterable
from typing import Any

from accelerate_ext.trainer.losses import bare_model
from accelerate_ext.trainer.measuring import flattens, input_sizes, media_in
from rankwise.distributed.collectives import gather_objects
from rankwise.loading.budget_check import PACKED_BUT_PADDED, check_size
from rankwise.loading.loader import Loader
from rankwise.loading.loader_collator import CHECKED_BATCHES, marks_borders
from rankwise.loading.pack_collator import PackCollator
from rankwise.state.position import StepInfo
from rankwise.training.packing_check import check_packing

_TWO_EXAMPLES = [{"input_ids": [1, 2], "labels": [1, 2]}] * 2


class BatchChecks:
    """The checks of one call of `train`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._checked = 0

    def check(self, loader: Loader[Any], batches: Iterable[tuple[StepInfo, Any]]) -> None:
        """Raises on every rank if any rank's batch is wrong. Every rank must call."""
        if self._checked >= CHECKED_BATCHES:
            return
        batches = list(batches)
        problem = None
        try:
            for step, batch in batches:
                self._check_batch(loader, step, batch)
        except ValueError as error:
            problem = str(error)
        for problem_of_rank in filter(None, gather_objects(problem)):
            raise ValueError(problem_of_rank)
        if batches and not self._checked:
            check_model_if_packed(self._trainer, self._trainer.model_wrapped, loader, batches[0][1])
        self._checked += len(batches)

    def _check_batch(self, loader: Loader[Any], step: StepInfo, batch: Any) -> None:
        options = loader.source.options
        sizes = input_sizes(batch)
        if options is None or not sizes:
            return
        examples = len(step.indices)
        if options.packed and examples > 1 and len(batch.get("input_ids", ())) >= examples:
            raise ValueError(PACKED_BUT_PADDED)
        loaders = self._trainer.bucket_loaders
        scale = loaders.inputs_per_length if media_in(batch) or loaders.has_modalities else 1.0
        if scale is not None:
            check_size(sum(sizes) / scale, examples, options)
        count = self._trainer.bucket_count
        count.refuse_unknown(count.counter(batch), batch, step)


def check_model_if_packed(trainer: Any, model: Any, loader: Loader[Any], batch: Any) -> None:
    """Raises if the loader's batches hold several examples in a row, and the model would not keep them apart."""
    options = loader.source.options
    is_packed = options is not None and options.packed
    if not (is_packed or marks_borders(batch)) or not hasattr(bare_model(trainer), "get_input_embeddings"):
        return
    try:
        collator_flattens = flattens(loader.collate_fn, _TWO_EXAMPLES)
    except Exception:  # a user's collator may need fields that these examples lack
        collator_flattens = False
    if collator_flattens:
        check_packing(model, loader.collate_fn)
    elif is_packed or "cu_seq_lens_q" in batch:  # TRL's packing=True joins the examples before the collator
        check_packing(model, PackCollator())
