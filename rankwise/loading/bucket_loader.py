"""The loader for datasets whose lengths are known."""

from collections.abc import Callable, Sequence
from multiprocessing.context import BaseContext
from typing import Any

from numpy.typing import ArrayLike

from rankwise.distributed.membership import Membership
from rankwise.loading.loader import Batch, Loader
from rankwise.planning import Buckets, FixedShapes, PlanOptions
from rankwise.planning.options import Cost, Order, Oversize, QuadraticLength
from rankwise.sources.base import OnMismatch
from rankwise.sources.indexed import IndexedSource
from rankwise.sources.mix import Mix
from rankwise.sources.mixed.source import MixedSource
from rankwise.sources.workers import WorkerOptions


class BucketLoader(Loader[Batch]):
    """Loads batches of like length, with every example once an epoch over all ranks.

    It resumes exactly, on any number of ranks, and can be built before the process group exists. Every rank must
    iterate. docs/batching.md says more about each option.

    Args:
        dataset: Anything that can be read by index, or a `Mix` of such datasets, for which `lengths` is `mix.lengths`.
        lengths: One length for each example, or one for each of its sides, in tokens, frames or seconds. With `groups`
            whose examples are each of one size, it may be left out.
        batch_size: The mean number of examples in a batch. An epoch then has as many batches as random ones of
            that size would make, and none takes more memory than the largest of those could.
        max_tokens: The most memory for one batch: its examples times its longest. Several numbers limit each side.
            Without `batch_size` and `step_tokens`, every batch is filled up to it.
        step_tokens: The real tokens of an optimizer step, at most. With it, the run is the same on any ranks.
        order: How batches are dealt to steps. "stratified" makes each step a fair sample of all lengths.
        shuffle: False gives the same batches for any seed and epoch.
        packed: Whether the budget is for the summed length, as `collate_fn` joins examples and pads nothing.
        quadratic_length: With q, ranks are matched as if an example of length n took the time n + n*n/q.
            "auto" measures that on the first steps of the run.
        max_batch_size: The most examples in a batch. If it equals `batch_size`, batches are full and never cut.
        groups: A label for each example, or "sources" for those of a `Mix`. A batch holds one group.
        sync_groups: Whether all ranks hold the same group at the same time.
        cost: Gives the memory and time of one row, from an array of padded lengths for each side.
        oversize: What becomes of an example that is over the budget.
        buckets: Buckets that you set by hand, or a fixed number of shapes.
        costliest_first: Whether each epoch starts with the steps that are most likely to run out of memory.
        num_replicas: The number of dataloader ranks. By default it is the job's.
        rank: This process's dataloader rank. Give it together with `num_replicas`, or not at all.
        seed: The seed of the order. By default it is the one given to torch or the framework, else 0.
        on_mismatch: "restart" starts an epoch afresh where its saved position would be refused.
        keep_step_size: Whether a resume on other ranks or with another budget keeps the saved optimizer steps.
        skip_bad_examples: The largest share of the examples that may be skipped because they cannot be read.
        collate_fn: Makes a batch from a list of examples. It and the arguments below are as in torch's DataLoader.
        num_workers: How many processes load and collate.
        pin_memory: Whether batches are put in pinned memory.
        timeout: The most seconds to wait for a worker, or 0 for no limit.
        worker_init_fn: Runs in each worker as it starts.
        multiprocessing_context: How workers are started.
        prefetch_factor: How many batches each worker loads ahead.
        persistent_workers: Whether workers outlive an epoch.

    Example:
        >>> words = ["a", "longer", "one"]
        >>> loader = BucketLoader(words, [1, 6, 3], max_tokens=6, collate_fn=sorted)
        >>> sorted(loader)
        [['a', 'one'], ['longer']]
    """

    def __init__(
        self,
        dataset: Any,
        lengths: Sequence[float] | Sequence[Sequence[float]] | ArrayLike | None = None,
        *,
        batch_size: int | None = None,
        max_tokens: float | Sequence[float] | None = None,
        step_tokens: float | Sequence[float] | None = None,
        order: Order = "stratified",
        shuffle: bool = True,
        packed: bool = False,
        quadratic_length: QuadraticLength = None,
        max_batch_size: int | None = None,
        groups: Any = None,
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
        workers = WorkerOptions(
            num_workers=num_workers,
            pin_memory=pin_memory,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
        )
        source = MixedSource if isinstance(dataset, Mix) else IndexedSource
        super().__init__(
            source(dataset, lengths, options, groups),
            Membership(num_replicas, rank, seed),
            workers,
            collate_fn=collate_fn,
            on_mismatch=on_mismatch,
            keep_step_size=keep_step_size,
            skip_bad_examples=skip_bad_examples,
        )
