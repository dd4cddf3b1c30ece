"""Refuses the trainers and settings under which a bucketed run would be wrong."""

from typing import Any

from transformers import Trainer

from accelerate_ext.trainer import embeddings, internals
from accelerate_ext.trainer.trl_trainers import is_from_trl

_MAKERS_OF_BATCHES = ("get_train_dataloader", "get_batch_samples")


def refuse_class(trainer_class: Any) -> None:
    """Raises for a class that is no Trainer, or whose own way of batching ours would silently replace."""
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, Trainer)):
        raise TypeError(
            f"bucketed takes transformers.Trainer or a subclass, not {trainer_class!r:.80}. Give it the class itself, "
            "as in bucketed(SFTTrainer)(model, arguments)."
        )
    for parent in trainer_class.__mro__:
        # A user's own sampler is read later. TRL's serve losses that need certain examples side by side.
        methods = [*_MAKERS_OF_BATCHES, internals.TRAIN_SAMPLER] if is_from_trl(parent) else _MAKERS_OF_BATCHES
        own = [name for name in methods if name in vars(parent)]
        if own and parent is not Trainer and not embeddings.is_from_sentence_transformers(parent):
            raise TypeError(
                f"{trainer_class.__name__} builds its batches in its own way ({parent.__name__}.{own[0]}), as trainers "
                "do that generate or group their examples. Such batches cannot be sized in advance, and replacing "
                "them would change what is trained. Use the class without bucketed, or remove that method."
            )


def refuse_settings(trainer: Any) -> None:
    """Raises for a setting that the trainer has accepted and that a bucketed run could not obey."""
    args = trainer.args
    if args.n_gpu > 1:
        raise ValueError(
            f"This process would drive {args.n_gpu} GPUs through DataParallel, which cuts each batch in parts whose "
            "losses cannot be weighted. Start one process for each GPU with torchrun, or set CUDA_VISIBLE_DEVICES."
        )
    if trainer.get_cp_size() * trainer.get_sp_size() > 1:
        raise ValueError(
            "Context and sequence parallelism cut each batch in parts whose losses cannot be weighted, so gradients "
            "would be wrong. Use the trainer without bucketed."
        )
    if args.train_sampling_strategy == "sequential":
        raise ValueError(
            "train_sampling_strategy='sequential' cannot be obeyed, as batches are made by length. Leave it out. "
            "For the same batches in every epoch, give bucketing={'shuffle': False}."
        )
    if embeddings.is_embedding_trainer(trainer):
        embeddings.refuse_settings(trainer)
