"""Builds a loader that takes as many steps as a stock loader would."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from numpy.typing import ArrayLike
from torch.utils.data import default_collate

from rankwise.loading.bucket_loader import BucketLoader
from rankwise.loading.loader import Loader
from rankwise.loading.step_size import recount
from rankwise.planning import as_lengths
from rankwise.planning.arrays import Floats, divide_up
from rankwise.planning.cost import example_memory
from rankwise.sources.indexable import check_indexable, check_one_length_each
from rankwise.takeover.collator import Padding, probe_collator

# A row that is taken to hold this many times the longest length makes memory go by rows alone.
_ROWS_ALONE = 2**16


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
        sizing, accumulation = self.loader.sizing, self.loader.accumulation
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
    row_length = _count_padding(padding, options)
    if options.get("step_tokens") is not None:
        loader: Loader[Any] = BucketLoader(dataset, lengths, **options)
        loader.source.revise(row_length=row_length)
        return Takeover(loader, None, padding)
    if stock.batches == 0:
        raise ValueError(
            f"With drop_last=True the {len(lengths)} examples fill no batch of {stock.batch_size} on every rank, so "
            "an epoch would have no steps. Lower the batch size, or leave drop_last out."
        )
    loader = BucketLoader(dataset, lengths, batch_size=stock.batch_size, **options)
    loader.source.revise(epoch_batches=stock.batches, row_length=row_length)
    if options.get("packed") and not padding.follows_lengths:
        return Takeover(loader, stock, padding)  # one row of a fixed length, which is limited by its tokens
    _count_rows(loader, lengths, padding)
    notes = ["The collator's batches do not shrink with their lengths, so they are limited by their rows."]
    return Takeover(loader, stock, padding, [] if padding.follows_lengths else notes)


def _count_padding(padding: Padding, options: dict[str, Any]) -> float:
    """Has the planner count the tokens that the collator adds: by a `cost` in `options`, or the returned row length."""
    if any(options.get(name) for name in ("cost", "buckets", "packed")):
        return 0  # these say what is padded to
    if not padding.follows_lengths and (options.get("step_tokens") is None or options.get("max_tokens") is None):
        return 0
    if padding.multiple > 1 and options.get("quadratic_length") in (None, "auto"):
        options["cost"] = padding.padded_length
        return 0
    return padding.multiple - 1 + padding.added


def _count_rows(loader: Loader[Any], lengths: Floats, padding: Padding) -> None:
    """Has the planner count what a row holds whatever its length: an image, or all of it at a fixed length."""
    options = loader.source.options
    assert options is not None
    longest = float(example_memory(lengths, replace(options, max_tokens=None)).max()) or 1
    row_length = padding.row_length
    if not padding.follows_lengths:
        longest = longest if options.cost else max(longest, padding.multiple)
        row_length = _ROWS_ALONE * longest
    max_tokens = options.max_tokens
    if isinstance(max_tokens, float):
        # The user's limit is in tokens. It still allows as many of the longest rows, and no batch of more tokens.
        max_tokens += row_length * max(1, max_tokens // longest)
    loader.source.revise(row_length=options.row_length + row_length, max_tokens=max_tokens)
