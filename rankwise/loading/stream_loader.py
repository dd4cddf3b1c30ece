"""The loader for data whose lengths are not known ahead."""

from collections.abc import Callable, Sequence
from multiprocessing.context import BaseContext
from typing import Any

from rankwise.distributed.membership import Membership
from rankwise.loading.loader import Batch, Loader
from rankwise.planning import PlanOptions
from rankwise.planning.options import Order, Oversize
from rankwise.sources.base import OnMismatch
from rankwise.sources.streams.source import StreamSource
from rankwise.sources.workers import WorkerOptions


class StreamBucketLoader(Loader[Batch]):
    """Batches a stream by length as it reads, with every example once and the same number of steps on all ranks.

    It has no `len`. Every rank must iterate. docs/streams.md says more about each option.

    Args:
        dataset: `Shards`, an iterable dataset, one that is read by index, or a `Mix` of these.
        length: Gives an example's length, or a pair for two-sided data, in tokens, frames or seconds.
        max_tokens: The budget of one batch, padding counted. A pair limits each side.
        sharded: True if the dataset gives each rank and worker its own part, False if it gives all the same
            examples. Leave it out for `Shards`.
        step_tokens: The budget of one optimizer step over all ranks.
        buffer_size: The most examples that a rank plans at once.
        buffer_bytes: The most bytes that those examples take.
        identify: Gives what tells an example from others, for the checks on ranks and resumes. By default that is
            all of its contents. Give it where some field is random in a way that cannot be seeded.
        order: How batches are dealt to steps. "stratified" makes each step a fair sample of all lengths.
        shuffle: False gives the same batches for any seed and epoch, as far as the dataset's own order is the same.
        packed: Whether the budget is for the summed length, as `collate_fn` joins examples and pads nothing.
        quadratic_length: With q, an example of length n costs n + n*n/q, as under attention.
        max_batch_size: The most examples in a batch.
        oversize: What becomes of an example that is over the budget.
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
        length: Callable[[Any], float | Sequence[float]],
        max_tokens: float | Sequence[float],
        sharded: bool | None = None,
        step_tokens: float | Sequence[float] | None = None,
        buffer_size: int = 10_000,
        buffer_bytes: int = 1_000_000_000,
        identify: Callable[[Any], Any] | None = None,
        order: Order = "stratified",
        shuffle: bool = True,
        packed: bool = False,
        quadratic_length: float | None = None,
        max_batch_size: int | None = None,
        oversize: Oversize = "error",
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
            max_tokens=max_tokens,
            step_tokens=step_tokens,
            order=order,
            shuffle=shuffle,
            packed=packed,
            quadratic_length=quadratic_length,
            max_batch_size=max_batch_size,
            oversize=oversize,
        )
        source = StreamSource(
            dataset,
            options,
            length=length,
            identify=identify,
            sharded=sharded,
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
