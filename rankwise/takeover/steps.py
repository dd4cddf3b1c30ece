"""Builds a loader that takes as many steps as a stock loader would."""

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import ArrayLike
from torch.utils.data import default_collate

from rankwise.loading.bucket_loader import BucketLoader
from rankwise.loading.loader import Loader
from rankwise.planning import as_lengths
from rankwise.planning.arrays import divide_up
from rankwise.sources.indexable import check_indexable, check_one_length_each
from rankwise.takeover.collator import Padding, probe_collator


@dataclass(frozen=True)
class StockEpoch:
    """What one rank gets from the stock loader in an epoch."""

    batch_size: int
    batches: int | None  # None for a stream

    @classmethod
    def of_dealt_examples(cls, examples: int, batch_size: int, replicas: int, *, drop_last: bool) -> "StockEpoch":
        """As under `DistributedSampler`, which repeats examples until the ranks have as many each."""
        own = divide_up(examples, replicas)
        return cls(batch_size, own // batch_size if drop_last else divide_up(own, batch_size))

    @classmethod
    def of_dealt_batches(
        cls, examples: int | None, batch_size: int, replicas: int, *, drop_last: bool, split_batches: bool = False
    ) -> "StockEpoch":
        """As under Accelerate, which deals whole batches to the ranks, or with `split_batches` a part of each."""
        if split_batches and batch_size % replicas:
            raise ValueError(
                f"split_batches=True cannot split batch_size={batch_size} evenly over {replicas} ranks. Give the "
                f"DataLoader a multiple of {replicas}."
            )
        own_size = batch_size // replicas if split_batches else batch_size
        if examples is None:
            return cls(own_size, None)
        all_ranks = own_size * replicas
        return cls(own_size, examples // all_ranks if drop_last else divide_up(examples, all_ranks))


@dataclass
class Takeover:
    """One of our loaders, standing in for a stock one."""

    loader: Loader[Any]
    stock: StockEpoch | None  # None where the user has sized the steps anew, with `step_tokens`
    padding: Padding = field(default_factory=Padding)
    notes: list[str] = field(default_factory=list)  # sentences for the line at the start


def keep_steps(dataset: Any, lengths: ArrayLike, stock: StockEpoch, **options: Any) -> Takeover:
    """A `BucketLoader` with the stock loader's number of batches, none of which needs more memory than its largest.

    Args:
        dataset: Anything that can be read by index, or a `Mix`.
        lengths: One length for each example, or one for each of its sides.
        stock: What the stock loader gives a rank.
        options: For `BucketLoader`. They come before anything that is learned from the collator.
    """
    lengths = as_lengths(lengths)
    check_indexable(dataset)
    check_one_length_each(dataset, len(lengths))
    padding = probe_collator(dataset, lengths, options.get("collate_fn") or default_collate)
    if padding.packs and options.get("buckets") is None:
        options.setdefault("packed", True)
    if options.get("step_tokens") is not None:
        return Takeover(BucketLoader(dataset, lengths, **options), None, padding)
    if stock.batches == 0:
        raise ValueError(
            f"With drop_last=True the {len(lengths)} examples fill no batch of {stock.batch_size} on every rank, so "
            "an epoch would have no steps. Lower the batch size, or leave drop_last out."
        )
    notes = []
    if not padding.follows_lengths and options.get("max_batch_size") is None:
        options["max_batch_size"] = stock.batch_size
        notes.append("The collator's batches do not shrink with their lengths, so none gets more examples.")
    if padding.multiple > 1 and not any(options.get(name) for name in ("cost", "buckets", "packed")):
        options["cost"] = padding.padded_length
    loader: Loader[Any] = BucketLoader(dataset, lengths, batch_size=stock.batch_size, **options)
    loader.source.revise(epoch_batches=stock.batches, row_length=padding.row_length)
    return Takeover(loader, stock, padding, notes)
