"""The loader for data whose lengths are not known ahead."""

from collections.abc import Callable, Sequence
from multiprocessing.context import BaseContext
from typing import Any, Literal

from rankwise.distributed.membership import Membership
from rankwise.loading.loader import Batch, Loader
from rankwise.planning import Buckets, FixedShapes, PlanOptions
from rankwise.planning.options import Cost, Order, Oversize, QuadraticLength
from rankwise.sources.base import OnMismatch
from rankwise.sources.mix import Mix
from rankwise.sources.streams.layout import Layout, streams_of
from rankwise.sources.streams.reading import Measures
from rankwise.sources.streams.source import StreamSource
from rankwise.sources.workers import WorkerOptions


class StreamBucketLoader(Loader[Batch]):
    """Batches a stream by length as it reads, with every example once and the same number of steps on all ranks.

    It has no `len`. Every rank must iterate. docs/streams.md says more about each option.

    Args:
        dataset: `Shards`, an iterable dataset, one that is read by index, or a `Mix` of these.
        length: Gives an example's length, or one for each of its sides, in tokens, frames or seconds. With `groups`
            whose examples are each of one size, it may be left out.
        batch_size: The mean number of examples in a batch. An epoch then has as many batches as random ones of
            that size would make.
        max_tokens: The most memory for one batch: its examples times its longest. Several numbers limit each side.
            Without `batch_size` and `step_tokens`, every batch is filled up to it.
        sharded: True if the dataset gives each rank and worker its own part, False if it gives all the same
            examples. Leave it out for `Shards`.
        step_tokens: The real tokens of an optimizer step over all ranks, at most.
        buffer_size: The most examples that a rank plans at once. A larger buffer pads less.
        buffer_bytes: The most bytes that those examples take, measured as they would be serialized.
        identify: Gives what tells an example from others, for the checks on ranks and resumes. By default that is
            all of its contents. Give it where some field is random in a way that cannot be seeded.
        order: How batches are dealt to steps. "stratified" makes each step a fair sample of all lengths.
        shuffle: False gives the same batches for any seed and epoch, as far as the dataset's own order is the same.
        packed: Whether the budget is for the summed length, as `collate_fn` joins examples and pads nothing.
        quadratic_length: With q, ranks are matched as if an example of length n took the time n + n*n/q.
            "auto" measures that on the first steps of the run.
        max_batch_size: The most examples in a batch. If it equals `batch_size`, batches are full and never cut.
        groups: Gives an example's label, or is "sources" for those of a `Mix`. A batch holds one group.
        sync_groups: Whether all ranks hold the same group at the same time.
        cost: Gives the memory and time of one row, from an array of padded lengths for each side.
        oversize: What becomes of an example that is over the budget.
        buckets: Buckets that you set by hand, without `repeats`, or a fixed number of shapes.
        costliest_first: Whether each epoch starts with the first buffer's steps that need the most memory.
        num_replicas: The number of dataloader ranks. By default it is the job's.
        rank: This process's dataloader rank. Give it together with `num_replicas`, or not at all.
        seed: The seed of the order. By default it is the one given to torch or the framework, else 0.
        on_mismatch: "restart" starts an epoch afresh where its saved position would be refused.
        keep_step_size: Whether a resume on other ranks or with another budget keeps the saved optimizer steps.
        skip_bad_examples: The largest share of the examples that may be skipped because they cannot be read.
        collate_fn: Makes a batch from a list of examples. It and the arguments below are as in torch's DataLoader.
        num_workers: How many processes read, and how many more collate.
        pin_memory: Whether batches are put in pinned memory.
        timeout: The most seconds to wait for a worker, or 0 for no limit.
        worker_init_fn: Runs in each worker as it starts.
        multiprocessing_context: How workers are started.
        prefetch_factor: How many batches each worker loads ahead.
        persistent_workers: Whether workers outlive an epoch.

    Example:
        >>> words = iter(["a", "longer", "one"])
        >>> loader = StreamBucketLoader(words, length=len, max_tokens=6, sharded=False, collate_fn=sorted)
        >>> sorted(loader)
        [['a', 'one'], ['longer']]
    """

    def __init__(
        self,
        dataset: Any,
        *,
        length: Callable[[Any], float | Sequence[float]] | None = None,
        batch_size: int | None = None,
        max_tokens: float | Sequence[float] | None = None,
        sharded: bool | None = None,
        step_tokens: float | Sequence[float] | None = None,
        buffer_size: int = 10_000,
        buffer_bytes: int = 1_000_000_000,
        identify: Callable[[Any], Any] | None = None,
        order: Order = "stratified",
        shuffle: bool = True,
        packed: bool = False,
        quadratic_length: QuadraticLength = None,
        max_batch_size: int | None = None,
        groups: Callable[[Any], Any] | Literal["sources"] | None = None,
        sync_groups: bool = False,
        cost: Cost | None = None,
        oversize: Oversize = "error",
        buckets: Buckets | FixedShapes | None = None,
        costliest_first: bool = False,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int | None = None,
        on_mismatch: OnMismatch = "error",
        keep_step_size: bool = True,
        skip_bad_examples: float = 0,
        collate_fn: Callable[[list[Any]], Batch] | None = None,
        num_workers: int = 0,
        pin_memory: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: str | BaseContext | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
    ) -> None:
        options = PlanOptions(
            batch_size=batch_size,
            max_tokens=max_tokens,
            step_tokens=step_tokens,
            order=order,
            shuffle=shuffle,
            packed=packed,
            quadratic_length=quadratic_length,
            max_batch_size=max_batch_size,
            sync_groups=sync_groups,
            cost=cost,
            oversize=oversize,
            buckets=buckets,
            costliest_first=costliest_first,
        )
        _check_options(dataset, options, length=length, groups=groups)
        by_source = isinstance(groups, str)
        layout = Layout(
            streams_of(dataset, sharded, shuffle=shuffle),
            sharded=sharded,
            buffer_size=buffer_size,
            buffer_bytes=buffer_bytes,
            shuffle=shuffle,
            groups_by_source=by_source,
        )
        measures = Measures(_one if length is None else length, identify, None if isinstance(groups, str) else groups)
        workers = WorkerOptions(
            num_workers=num_workers,
            pin_memory=pin_memory,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
        )
        super().__init__(
            StreamSource(dataset, layout, measures, options),
            Membership(num_replicas, rank, seed),
            workers,
            collate_fn=collate_fn,
            on_mismatch=on_mismatch,
            keep_step_size=keep_step_size,
            skip_bad_examples=skip_bad_examples,
        )


def _check_options(dataset: Any, options: PlanOptions, *, length: Any, groups: Any) -> None:
    if isinstance(groups, str) and not (groups == "sources" and isinstance(dataset, Mix)):
        raise ValueError(
            f"groups={groups!r} names no groups of this dataset. Give a function of an example, or 'sources' for a Mix."
        )
    if groups is None and options.sync_groups:
        raise ValueError("sync_groups=True has no groups to keep in step. Give groups=, a function of an example.")
    has_budget = options.max_tokens or options.step_tokens or options.cost
    if length is None and (groups is None or has_budget):
        raise TypeError(
            "length is missing, so batches cannot be sized. Give a function of an example. It may be left out only "
            "with groups= and batch_size=, and no budget, where each group's examples are of one size."
        )
    if isinstance(options.buckets, Buckets) and options.buckets.repeats is not None:
        raise ValueError(
            "Buckets(repeats=...) needs each example again later in the epoch, which a stream cannot give. Give each "
            "bucket's data its weight in a Mix, or use BucketChainLoader(repeats=...)."
        )


def _one(_: Any) -> int:
    return 1
