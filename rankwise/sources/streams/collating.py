"""Makes batches of planned examples, in workers where the loader has any."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from rankwise.planning.arrays import Floats
from rankwise.sources.base import Batches, ReadContext
from rankwise.sources.collating import Collated, Collator
from rankwise.sources.contents import pack, unpack
from rankwise.sources.row_order import without_order
from rankwise.sources.workers import DatasetProxy, Examples, WorkerPool, ignore_inherited_objects, seed_worker
from rankwise.state.position import StepInfo

_MOST_SPARES_TRIED = 64


class Planned(NamedTuple):
    """One rank's batch before it is collated."""

    step: StepInfo
    examples: list[Any]  # which may be packed
    lengths: Floats | None  # None where `examples` holds one ready list of them
    size: int  # in bytes


class _Job(NamedTuple):
    seed_key: tuple[int, ...]
    examples: list[Any]
    lengths: Floats | None
    keys: list[Any]
    evaluation: bool = False


class _BatchMaker(DatasetProxy):
    """A dataset whose index is a `_Job`, and whose item is the collated batch."""

    def __init__(self, dataset: Any, collator: Collator) -> None:
        super().__init__(dataset, _collator=collator)

    def __getitem__(self, job: _Job) -> Collated:
        ignore_inherited_objects()
        seed_worker(*job.seed_key)
        examples = [unpack(example) for example in job.examples]
        if job.lengths is None:
            (examples,) = examples
        return self._collator(
            Examples(examples, None, job.lengths), lambda place: f"example {job.keys[place]}", evaluation=job.evaluation
        )


class Collators:
    """The workers that run `collate_fn`, and with it any decoding that the user has put there."""

    def __init__(self, dataset: Any, *, packed: bool) -> None:
        self._dataset = dataset
        self._packed = packed
        self._pool = WorkerPool()

    def close(self) -> None:
        self._pool.close()

    def collate(
        self,
        planned: Iterator[Planned],
        context: ReadContext,
        *,
        seed_key: Sequence[int],
        first_number: int,
        spares: Callable[[], Iterable[Planned]],
    ) -> Batches:
        """The batches in order. `spares()` gives single examples at hand, for a first batch that turns out empty."""
        asked: deque[Planned] = deque()
        collator = Collator(context.collate_fn, skip=context.skips_bad_examples, packed=self._packed)
        make_maker = partial(_BatchMaker, self._dataset, collator)

        def jobs() -> Iterator[_Job]:
            for number, batch in enumerate(planned, first_number):
                asked.append(batch._replace(examples=[]))
                examples = [pack(each) for each in batch.examples] if context.workers.num_workers else batch.examples
                yield _Job((*seed_key, number), examples, batch.lengths, batch.step.indices, context.evaluation)

        is_first = True
        with closing(self._pool.answer(jobs(), make_maker, context.workers, seed_key)) as answers:
            for collated in answers:
                step, batch = _as_collated(asked.popleft(), collated), collated.batch
                # The loader makes fillers of earlier batches. With none yet it would read on, out of step with
                # the other ranks.
                if batch is None and is_first:
                    batch = _make_filler(step, spares(), make_maker(), seed_key)
                is_first = False
                yield step if collated.is_ordered else without_order(step), batch


def _as_collated(planned: Planned, collated: Collated) -> StepInfo:
    """What is known of a batch, without the examples that `collate_fn` failed on or dropped."""
    step = planned.step
    if not step.filler:
        step.skipped = [*step.skipped, *collated.skipped]
    if collated.batch is None:
        return step
    if planned.lengths is None:
        step.own_length *= len(collated.kept) / len(step.indices)
    else:
        step.own_length = float(np.sum(planned.lengths[collated.kept]))
    step.indices = [step.indices[place] for place in collated.kept]
    step.rows = len(step.indices)
    if step.sources is not None:
        step.sources = [step.sources[place] for place in collated.kept]
    return step


def _make_filler(step: StepInfo, spares: Iterable[Planned], maker: _BatchMaker, seed_key: Sequence[int]) -> Any:
    for spare in islice(spares, _MOST_SPARES_TRIED):
        batch = maker[_Job(tuple(seed_key), spare.examples, spare.lengths, spare.step.indices)].batch
        if batch is not None:
            step.indices, step.rows, step.sources = spare.step.indices, spare.step.rows, spare.step.sources
            step.fillers += not step.filler
            step.filler = True
            step.own_length = 0.0
            return batch
    return None
