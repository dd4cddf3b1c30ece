"""What the stock trainer's loader would draw in an epoch, and how many batches each rank would get of that."""

import inspect
from dataclasses import replace
from typing import Any

from torch.utils.data import BatchSampler

from accelerate_ext.trainer import embeddings, internals, trl_trainers
from accelerate_ext.trainer.losses import bare_model
from rankwise.planning.arrays import divide_up
from rankwise.sources.mix import Mix
from rankwise.takeover import StockEpoch
from rankwise.takeover.samplers import Sampling, read_batch_sampler


def stock_sampling(trainer: Any, dataset: Any) -> Sampling:
    """The Trainer draws each example once, in random order. A subclass's own sampler is kept, or refused."""
    batch_size, drop_last = trainer.args.train_batch_size, trainer.args.dataloader_drop_last
    sampler = internals.own_train_sampler(trainer)
    if sampler is None:
        return Sampling(batch_size, drop_last, examples=len(dataset))
    own_way = f"{type(trainer).__name__} chooses its examples in its own way ({internals.TRAIN_SAMPLER})."
    try:
        sampling = read_batch_sampler(BatchSampler(sampler, batch_size, drop_last), dataset)
    except ValueError as error:
        raise TypeError(f"{own_way} {error}") from None
    if not sampling.shuffle or sampling.replicas is not None:
        raise TypeError(
            f"{own_way} Batches made by length cannot keep the order of a {type(sampler).__name__}, or its shares for "
            "the ranks. Remove that method, or use the class without bucketed."
        )
    return sampling


def stock_epoch(trainer: Any, sampling: Sampling, replicas: int) -> StockEpoch:
    """One rank's batches, as Accelerate deals them."""
    examples, size = sampling.examples, sampling.batch_size
    if embeddings.is_embedding_trainer(trainer) and examples is not None:
        # Each dataset of a dict ends with a short batch of its own.
        parts = map(len, embeddings.datasets_of(trainer))
        examples = size * sum(part // size if sampling.drop_last else divide_up(part, size) for part in parts)
    splits = trainer.accelerator.split_batches
    epoch = StockEpoch.of_dealt_batches(examples, size, replicas, drop_last=sampling.drop_last, split_batches=splits)
    # No stock trainer can read a mix, whose weights say how long its epoch is.
    return replace(epoch, batches=None) if isinstance(trainer.train_dataset, Mix) else epoch


def needs_full_batches(trainer: Any) -> bool:
    """Whether the loss compares the examples of a batch, so that a batch's size is a part of what is learned."""
    return embeddings.compares_examples(trainer) or trl_trainers.compares_pairs(trainer) or _is_contrastive(trainer)


def _is_contrastive(trainer: Any) -> bool:
    """CLIP and its kin take `return_loss` in place of labels, and score each text against the batch's other rows."""
    return {"return_loss", "input_ids"} <= inspect.signature(bare_model(trainer).forward).parameters.keys()
