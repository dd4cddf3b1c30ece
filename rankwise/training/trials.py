"""Makes batches of a loader's examples out of their turn, to count them or to try the user's step on them."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from rankwise.loading.loader import Loader
from rankwise.loading.loader_collator import LoaderCollator
from rankwise.planning import PlanOptions
from rankwise.sources.batch_maker import BatchRequest
from rankwise.sources.indexed import IndexedSource
from rankwise.sources.workers import WorkerPool, seed_random_streams
from rankwise.state.randomness import random_state, set_random_state


def indexed_source(loader: Loader[Any], *, caller: str) -> IndexedSource:
    """The loader's source, which must know every length for trial batches to be chosen from it."""
    source = getattr(loader, "source", None)
    if not isinstance(source, IndexedSource):
        raise TypeError(
            f"{caller} chooses its batches by length, and a {type(loader).__name__} does not know its lengths. Give "
            "it a BucketLoader. For a stream, make one from a sample of the examples that includes the longest."
        )
    return source


def trial_batch(loader: Loader[Any], options: PlanOptions, indices: list[int], shape: Sequence[int] | None) -> Any:
    """These examples, collated as a loader with these options would."""
    source = loader.source
    assert isinstance(source, IndexedSource)
    maker = source.batch_maker(LoaderCollator(loader.collate_fn, options), skip=loader.skipped.share > 0)
    return maker[BatchRequest(indices, shape, source.lengths[indices])].batch


def read_out_of_turn(
    loader: Loader[Any], wanted: Sequence[tuple[list[int], Sequence[int] | None]], *, epoch: int | None
) -> Generator[tuple[Any, list[int]], None, None]:
    """A batch for each (indices, shape), with the indices that could be read. It draws nothing from random streams.

    Where the loader has workers it uses some of its own, as a dataset may open files that a later fork must not share.
    Examples that cannot be read are left for the pass itself to report.
    """
    source = loader.source
    assert isinstance(source, IndexedSource)
    context = loader.context(needs_ranks=False)
    seed_key = 0, 0, 0
    requests = (
        BatchRequest(indices, shape, seed_key=(*seed_key, indices[0]), epoch=epoch) for indices, shape in wanted
    )
    make_maker = partial(source.batch_maker, context.collate_fn, skip=True)
    workers = replace(context.workers, persistent_workers=False, pin_memory=False)
    cpu = torch.device("cpu")
    users_streams = random_state(cpu)
    try:
        seed_random_streams(*seed_key)
        for made in WorkerPool().answer(requests, make_maker, workers, seed_key):
            yield made.batch, [] if made.is_spare else made.indices
    finally:
        set_random_state(users_streams, cpu)
