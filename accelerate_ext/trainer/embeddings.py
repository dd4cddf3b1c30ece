"""What the trainers of sentence-transformers need of their batches. That package is never imported."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset

from rankwise.planning.arrays import Ints
from rankwise.takeover.duplicates import without_duplicates

_NO_DUPLICATES = ("no_duplicates", "no_duplicates_hashed")
# Each of these is a mean of losses that need one example alone. Any other may compare the examples of a batch.
_POINTWISE_LOSSES = {
    "BinaryCrossEntropyLoss", "ContrastiveLoss", "CosineSimilarityLoss", "CrossEntropyLoss", "MarginMSELoss",
    "MSELoss", "SoftmaxLoss", "TripletLoss",
}  # fmt: skip


def is_from_sentence_transformers(some_class: type) -> bool:
    """Whether sentence-transformers defines this class."""
    return some_class.__module__.startswith("sentence_transformers.")


def is_embedding_trainer(trainer: Any) -> bool:
    """Such a trainer builds its own loader, but from plain random batches unless it is told otherwise."""
    return any(map(is_from_sentence_transformers, type(trainer).__mro__))


def compares_examples(trainer: Any) -> bool:
    """Whether an example's loss may depend on the others of its batch, as with in-batch negatives."""
    return is_embedding_trainer(trainer) and not all(
        is_from_sentence_transformers(type(loss)) and type(loss).__name__ in _POINTWISE_LOSSES
        for loss in _losses(trainer)
    )


def limits_its_own_memory(trainer: Any) -> bool:
    """Whether the loss is a cached one, which embeds a batch of any size a few rows at a time."""
    return is_embedding_trainer(trainer) and all(
        any(getattr(module, "uses_gradient_cache", False) for module in loss.modules()) for loss in _losses(trainer)
    )


def refuse_settings(trainer: Any) -> None:
    """Raises for a setting of sentence-transformers that batches made by length could not obey."""
    args = trainer.args
    for parent in type(trainer).__mro__:
        own = [name for name in ("get_batch_sampler", "get_multi_dataset_batch_sampler") if name in vars(parent)]
        if own and not is_from_sentence_transformers(parent):
            raise TypeError(
                f"{parent.__name__}.{own[0]} builds batches in its own way, which batches made by length would "
                "replace. Remove that method, or use the class without bucketed."
            )
    if args.batch_sampler not in ("batch_sampler", *_NO_DUPLICATES):
        raise ValueError(
            f"batch_sampler={args.batch_sampler!r:.60} chooses each batch's examples, which batches made by length "
            "cannot obey. Leave it out, give 'no_duplicates', or use the trainer without bucketed."
        )
    if isinstance(trainer.train_dataset, Mapping) and args.multi_dataset_batch_sampler != "proportional":
        raise ValueError(
            f"multi_dataset_batch_sampler={args.multi_dataset_batch_sampler!r:.60} cannot be obeyed, as every example "
            "of every dataset is trained once an epoch. Leave it out, and cut the datasets to the sizes that you want."
        )
    modules = [module for loss in _losses(trainer) for module in loss.modules()]
    if args.world_size > 1 and any(getattr(module, "gather_across_devices", False) for module in modules):
        raise ValueError(
            "gather_across_devices=True needs batches of one size on all ranks, and would hang on an epoch's last "
            "batches, from which no example is dropped. Leave it out, or use the trainer without bucketed."
        )


def as_one_dataset(dataset: Any) -> Any:
    """A dict of datasets end to end, and any other dataset as it is."""
    return ConcatDataset(dataset.values()) if isinstance(dataset, Mapping) else dataset


def datasets_of(trainer: Any) -> list[Any]:
    """The training datasets, each of which has batches of its own."""
    dataset = trainer.train_dataset
    return list(dataset.values()) if isinstance(dataset, Mapping) else [dataset]


def groups_of(trainer: Any, batch_size: int) -> Ints | None:
    """Groups within which any examples may share a batch: of one dataset, and if asked, with no text in common."""
    if not is_embedding_trainer(trainer):
        return None
    parts: list[Ints] = []
    for dataset in datasets_of(trainer):
        own = np.zeros(len(dataset), dtype=np.int64)
        if trainer.args.batch_sampler in _NO_DUPLICATES:
            ignored = {"dataset_name", *trainer.data_collator.valid_label_columns}
            rows = [{str(value) for name, value in row.items() if name not in ignored} for row in dataset]
            own = without_duplicates(rows, batch_size)
        parts.append(own + (parts[-1].max() + 1 if parts else 0))
    groups = np.concatenate(parts)
    return groups if groups.any() else None


def _losses(trainer: Any) -> list[Any]:
    return list(trainer.loss.values()) if isinstance(trainer.loss, Mapping) else [trainer.loss]
