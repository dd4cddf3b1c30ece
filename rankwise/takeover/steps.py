"""Builds a loader that takes as many steps as a stock loader would."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import ArrayLike
from torch.utils.data import default_collate

from rankwise.loading.bucket_loader import BucketLoader
from rankwise.loading.loader import Loader
from rankwise.loading.step_size import recount
from rankwise.planning import as_lengths
from rankwise.planning.arrays import divide_up
from rankwise.sources.indexable import check_indexable, check_one_length_each
from rankwise.takeover.collator import Padding, probe_collator
from rankwise.takeover.memory import limits_for_padding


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
    stream_examples: int | None = None  # of all ranks, where a stream says how long it is
    before_pass: Callable[[], None] | None = None  # adapters call it, to follow what the script has changed

    @property
    def stream_batches(self) -> int | None:
        """One rank's batches in an epoch of a stream that says how long it is. Scripts size their schedule by it."""
        if self.stream_examples is None or self.stock is None:
            return None
        sizing, accumulation = self.loader.state.sizing, self.loader.accumulation
        step = sizing.in_use(self.loader.membership.ranks()[0])
        assert step is not None
        batches = divide_up(self.stream_examples, step.replicas * (step.batch_size or self.stock.batch_size))
        return recount(batches, before=step.accumulation, now=accumulation)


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
        takeover = Takeover(BucketLoader(dataset, lengths, **options), None, padding)
    elif stock.batches == 0:
        raise ValueError(
            f"With drop_last=True the {len(lengths)} examples fill no batch of {stock.batch_size} on every rank, so "
            "an epoch would have no steps. Lower the batch size, or leave drop_last out."
        )
    else:
        takeover = Takeover(BucketLoader(dataset, lengths, batch_size=stock.batch_size, **options), stock, padding)
        takeover.loader.source.revise(epoch_batches=stock.batches)
        if not padding.follows_lengths and not options.get("packed"):
            takeover.notes.append("The collator's batches do not shrink with their lengths, so rows limit them.")
    source = takeover.loader.source
    assert source.options is not None
    source.revise(**limits_for_padding(padding, lengths, source.options))
    return takeover
