"""The loader for data that is already sorted into buckets."""

from collections.abc import Callable, Sequence
from multiprocessing.context import BaseContext
from typing import Any

from rankwise.distributed.membership import Membership
from rankwise.loading.loader import Batch, Loader
from rankwise.sources.base import OnMismatch
from rankwise.sources.chain import BucketOrder, ChainSource
from rankwise.sources.workers import WorkerOptions


class BucketChainLoader(Loader[Batch]):
    """Reads one iterable dataset for each bucket, a whole bucket at a time, in batches of a set size.

    It has no `len`. Every rank must iterate. docs/streams.md says more about each option.

    Args:
        datasets: One for each bucket, shortest first.
        length: Gives an example's length, for the reports and the loss's divisor.
        batch_size: One size for each bucket, or the longest bucket's: the next shorter gets twice that, and so on.
        sharded: True if the datasets give each rank and worker its own part, False if they give all the same.
        repeats: How often an epoch visits each bucket.
        order: The order of the buckets: shuffled alike on all ranks, shuffled for each rank, or as given.
        buffer_size: The most batches that a rank reads ahead.
        buffer_bytes: The most bytes that those batches take.
        identify: Gives what tells an example from others, as for `StreamBucketLoader`.
        num_replicas: The number of dataloader ranks. By default it is the job's.
        rank: This process's dataloader rank. Give it together with `num_replicas`, or not at all.
        seed: The seed of the order. By default it is the one given to torch or the framework, else 0.
        on_mismatch: "restart" starts an epoch afresh where its saved position would be refused.
        keep_step_size: Whether a resume on other ranks keeps the saved optimizer steps.
        skip_bad_examples: The largest share of the examples that may be skipped because `collate_fn` fails on them.
        collate_fn: Makes a batch from a list of examples. It and the arguments below are as in torch's DataLoader.
        num_workers: How many processes read, and how many more collate.
        pin_memory: Whether batches are put in pinned memory.
        timeout: The most seconds to wait for a worker, or 0 for no limit.
        worker_init_fn: Runs in each worker as it starts.
        multiprocessing_context: How workers are started.
        prefetch_factor: How many batches each worker loads ahead.
        persistent_workers: Whether workers outlive an epoch.

    Example:
        >>> buckets = [["a", "b"], ["longer"]]
        >>> list(BucketChainLoader(buckets, length=len, batch_size=1, sharded=False, order="fixed", collate_fn=list))
        [['a', 'b'], ['longer']]
    """

    def __init__(
        self,
        datasets: Sequence[Any],
        *,
        length: Callable[[Any], float | Sequence[float]],
        batch_size: int | Sequence[int],
        sharded: bool,
        repeats: Sequence[int] | None = None,
        order: BucketOrder = "synced",
        buffer_size: int = 32,
        buffer_bytes: int = 1_000_000_000,
        identify: Callable[[Any], Any] | None = None,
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
        source = ChainSource(
            datasets,
            length=length,
            identify=identify,
            batch_size=batch_size,
            sharded=sharded,
            repeats=repeats,
            order=order,
            buffer_size=buffer_size,
            buffer_bytes=buffer_bytes,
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
        super().__init__(
            source,
            Membership(num_replicas, rank, seed),
            workers,
            collate_fn=collate_fn,
            on_mismatch=on_mismatch,
            keep_step_size=keep_step_size,
            skip_bad_examples=skip_bad_examples,
        )
