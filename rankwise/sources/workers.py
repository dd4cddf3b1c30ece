"""DataLoader workers, and what runs in them."""

import gc
import multiprocessing
import os
import random
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, get_worker_info

from rankwise.planning import PlanOptions
from rankwise.planning.arrays import Floats
from rankwise.planning.seeds import worker_seeds
from rankwise.sources.mix import Mix


@dataclass(frozen=True)
class WorkerOptions:
    """The options that a loader passes on to torch's DataLoader, under the same names."""

    num_workers: int = 0
    pin_memory: bool = False
    timeout: float = 0
    worker_init_fn: Callable[[int], None] | None = None
    multiprocessing_context: Any = None
    prefetch_factor: int | None = None
    persistent_workers: bool = False

    def data_loader(self, dataset: Any, *, seed_key: Sequence[int], sampler: Iterable[Any]) -> DataLoader[Any]:
        """A DataLoader over a dataset whose items are ready to use. `seed_key` is (seed, rank, epoch)."""
        options = vars(replace(self, worker_init_fn=partial(_start_worker, self.worker_init_fn)))
        # With a generator of its own, starting a pass draws nothing from the user's random stream.
        generator = torch.Generator().manual_seed(worker_seeds(*seed_key)[0])
        return DataLoader(
            dataset, batch_size=None, sampler=sampler, collate_fn=_unchanged, generator=generator, **options
        )


_INHERITED: list[Callable[[], None]] = []


def close_with(owner: object, close: Callable[[], None]) -> None:
    """Calls `close` when `owner` is freed, and keeps what it closes alive until then.

    Left to the garbage collector, idle workers would lose their queues before they are told to stop. And a worker
    that was forked meanwhile might collect them, and wait for threads that it does not have.
    """
    process = os.getpid()
    finalizer = weakref.finalize(owner, lambda: close() if os.getpid() == process else _INHERITED.append(close))
    finalizer.atexit = False


class WorkerPool:
    """Answers requests in order, in workers that outlive a pass if the options ask for that."""

    def __init__(self) -> None:
        self._idle: list[tuple[DataLoader[Any], _Requests]] = []
        close_with(self, self._idle.clear)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def answer(
        self, requests: Iterator[Any], make_server: Callable[[], Any], options: WorkerOptions, seed_key: Sequence[int]
    ) -> Generator[Any, None, None]:
        """Gives `server[request]` for each request. Workers are asked ahead."""
        if not options.num_workers and not options.pin_memory:
            # A DataLoader would only add its own time to each step.
            server = make_server()
            yield from (server[request] for request in requests)
            return
        # A pass takes the idle workers for itself, so that one inside another, as in validation, gets its own.
        idle = self._idle.pop() if self._idle else None
        if idle is None:
            sampler = _Requests()
            idle = options.data_loader(make_server(), seed_key=seed_key, sampler=sampler), sampler
        workers, sampler = idle
        sampler.current = requests
        try:
            yield from workers
        finally:
            if options.persistent_workers:
                self._idle[:] = [idle]

    def close(self) -> None:
        """Ends the idle workers."""
        self._idle.clear()


class _Requests:
    """The DataLoader's sampler. With persistent workers it outlives each pass."""

    current: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.current


def _unchanged(item: Any) -> Any:
    return item


class Examples(list[Any]):
    """What `collate_fn` gets: a list of examples, with what the loader knows of them.

    Attributes:
        shape: Under `FixedShapes`, the (rows, length) to pad to.
        lengths: The lengths that the batch was planned with, if the source keeps them.
        limits: The loader's budget and other options, in the first batches of a pass, for a collator to check.
    """

    def __init__(
        self, examples: Iterable[Any], shape: Sequence[int] | None = None, lengths: Floats | None = None
    ) -> None:
        super().__init__(examples)
        self.shape = shape
        self.lengths = lengths
        self.limits: PlanOptions | None = None

    def at(self, places: list[int]) -> "Examples":
        """Some of the examples, with what is known of them."""
        lengths = None if self.lengths is None else self.lengths[places]
        return Examples([self[place] for place in places], self.shape, lengths)


def _start_worker(worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    gc.freeze()  # or a forked worker's garbage collector would walk, and so copy, all of its parent's objects
    threading.Thread(target=_end_with_rank, args=(os.getppid(),), name="rankwise-end-with-rank", daemon=True).start()
    if worker_init_fn is not None:
        worker_init_fn(worker_id)


def _end_with_rank(parent_id: int) -> None:
    """Ends this worker once its rank has been killed.

    torch looks for that only between requests. A worker would wait for ever for the rest of a large request, or to
    send the examples that it has read.
    """
    rank = multiprocessing.parent_process()
    assert rank is not None
    # Processes that the rank forked later can keep the first sign from showing, and a fork server the second.
    while rank.is_alive() and os.getppid() == parent_id:
        rank.join(timeout=1)
    os._exit(1)


def seed_worker(*key: int) -> None:
    """Seeds a worker for one piece of work, so that resuming or reusing workers changes no augmentation."""
    if get_worker_info() is not None:  # the main process's random streams are the user's
        seed_random_streams(*key)


def seed_random_streams(*key: int) -> None:
    """Seeds Python's, NumPy's and torch's streams in this process. `key` begins with (seed, rank, epoch)."""
    python_seed, numpy_seed, torch_seed = worker_seeds(*key)
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    torch.default_generator.manual_seed(torch_seed)


def set_dataset_epoch(dataset: Any, epoch: int) -> None:
    """Calls the dataset's `set_epoch` if it has one. It looks inside torch's own wrappers, which have none."""
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    elif isinstance(dataset, Subset):
        set_dataset_epoch(dataset.dataset, epoch)
    elif isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            set_dataset_epoch(part, epoch)
    elif isinstance(dataset, Mix):
        for part in dataset.sources.values():
            set_dataset_epoch(part, epoch)


def read_examples(dataset: Any, indices: list[int]) -> list[Any]:
    """The examples at these indices, read in one call where the dataset offers that."""
    if isinstance(dataset, Mix):
        return _read_from_sources(dataset, indices)
    read_many = getattr(dataset, "__getitems__", None)
    if read_many:
        return read_many(indices)
    return [dataset[index] for index in indices]


def _read_from_sources(mix: Mix, indices: list[int]) -> list[Any]:
    examples: dict[int, Any] = {}
    for name, span in mix.spans.items():
        source = mix.sources[name]
        own = [index - span.start for index in indices if span.start <= index < span.stop]
        found = read_examples(source, own) if own else []
        if not isinstance(found, list):  # a ready batch, which cannot be joined with the other sources' examples
            found = [source[index] for index in own]
        examples.update(zip((index + span.start for index in own), found, strict=True))
    return [examples[index] for index in indices]


class DatasetProxy:
    """Passes attributes through, as a `worker_init_fn` expects `get_worker_info().dataset` to be its own."""

    _dataset: Any

    def __init__(self, dataset: Any, **own: Any) -> None:
        vars(self).update(own, _dataset=dataset)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_dataset":
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self._dataset, name, value)
