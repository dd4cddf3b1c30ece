"""Has planned batches made, for any source, and notes in each one's `StepInfo` what became of its examples."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Any

import numpy as np

from rankwise.sources.base import Batches, ReadContext
from rankwise.sources.batch_maker import BatchMaker, BatchRequest, MadeBatch
from rankwise.sources.row_order import without_order
from rankwise.sources.workers import WorkerPool
from rankwise.state.position import Position, StepInfo

Planned = tuple[StepInfo, BatchRequest]


def made_batches(
    planned: Iterable[Planned],
    position: Position,
    context: ReadContext,
    *,
    pool: WorkerPool,
    make_maker: Callable[[], BatchMaker],
    review: Callable[[StepInfo, BatchRequest, MadeBatch], MadeBatch],
) -> Batches:
    """The batches that follow `position`, collated in the pool's workers.

    Args:
        planned: What the plan says of each batch, and the request for it, which gets its seed here.
        position: Where they begin.
        context: The rank and its workers.
        pool: The source's.
        make_maker: Gives what answers the requests.
        review: Sees each answer first, and adds to the step what only the source knows. It may give another answer.
    """
    seed_key = context.seed, context.rank, position.shuffle_epoch
    asked: deque[Planned] = deque()  # workers are asked ahead, and answer in order

    def requests() -> Iterator[BatchRequest]:
        for number, (step, request) in enumerate(planned, position.batches):
            request.seed_key = *seed_key, number
            request.epoch = None if context.evaluation else position.epoch
            asked.append((step, request))
            yield request

    with closing(pool.answer(requests(), make_maker, context.workers, seed_key)) as answers:
        for made in answers:
            step, request = asked.popleft()
            made = review(step, request, made)
            _note(step, request, made)
            yield step if made.is_ordered else without_order(step), made.batch


def _note(step: StepInfo, request: BatchRequest, made: MadeBatch) -> None:
    """Takes out of the step the examples that could not be read, or that `collate_fn` dropped."""
    if made.skipped and not step.filler:
        step.skipped = [*step.skipped, *made.skipped]
    if made.is_spare and not step.filler:
        step.fillers += 1
        step.filler = True
    if step.filler:
        step.own_length = 0.0
    elif len(made.indices) < len(request.indices):
        step.own_length = _length_left(step, request, made.indices)
    step.indices = made.indices
    step.rows = request.shape[0] if request.shape else len(made.indices)


def _length_left(step: StepInfo, request: BatchRequest, left: list[Any]) -> float:
    if request.lengths is None:  # a ready batch has only its total
        return step.own_length * len(left) / len(request.indices)
    length_of = dict(zip(request.indices, request.lengths, strict=True))
    return float(np.sum([length_of[index] for index in left]))
