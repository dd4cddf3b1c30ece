"""Data that is read by index, and whose lengths are known."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from rankwise.lengths.digest import digest, digests_of
from rankwise.planning import PlanOptions
from rankwise.planning.arrays import Bools, Ints
from rankwise.planning.checks import check_lengths
from rankwise.planning.cost import both_sides, over_budget
from rankwise.planning.groups import lengths_and_groups, members_by_group
from rankwise.planning.lengths import unit_of
from rankwise.planning.planner import WorstBatches, item_examples
from rankwise.sources.base import Batches, ReadContext, Source
from rankwise.sources.batch_maker import BatchMaker, BatchRequest, MadeBatch
from rankwise.sources.batches import Planned, made_batches
from rankwise.sources.indexable import check_indexable, check_one_length_each
from rankwise.sources.mixed.repeats import AnyPlanner, planner_for
from rankwise.sources.planned import Schedule, ScheduleProgress, continue_schedule, saved_bits, steps_done_at
from rankwise.sources.workers import WorkerPool, set_dataset_epoch
from rankwise.state.position import Position, Progress, StepInfo

_SPARES = 128
_SPARES_OF_A_GROUP = 32


@dataclass(frozen=True)
class _Spares:
    """Examples from all over the dataset, shortest first, of which a worker may make a filler."""

    groups: Ints | None
    by_group: dict[int, list[int]]
    others: list[int]  # none where a rank must run the same group as the rest

    def __call__(self, index: int) -> list[int]:
        return self.others if self.groups is None else self.by_group[int(self.groups[index])] + self.others


class IndexedSource(Source):
    """Plans each epoch whole, for all ranks, and loads this rank's batches."""

    options: PlanOptions

    def __init__(self, dataset: Any, lengths: Any, options: PlanOptions, groups: Any = None) -> None:
        check_indexable(dataset)
        self.dataset = dataset
        self.options = options
        self.lengths, self.groups = lengths_and_groups(lengths, groups, options)
        self._group_numbers = None if self.groups is None else self.groups.numbers
        self.examples = len(self.lengths)
        self.unit = unit_of(self.lengths)
        check_lengths(self.lengths, options)
        check_one_length_each(dataset, self.examples)
        self._planners: dict[Any, AnyPlanner] = {}
        self._resumed: tuple[Any, Schedule, int] | None = None
        self._workers = WorkerPool()

    def data(self, context: ReadContext) -> dict[str, Any]:
        return self._data

    def settings(self, context: ReadContext) -> dict[str, Any]:
        return {**super().settings(context), **digests_of(self.lengths, self.groups, self.options)}

    def revise(self, **changes: Any) -> None:
        earlier = self.options
        super().revise(**changes)
        if self.options != earlier:
            self._planners, self._resumed = {}, None

    def length(self, context: ReadContext) -> int:
        return self._planner(context).steps

    def accumulation(self, context: ReadContext) -> int:
        return self._planner(context).accumulation

    def batches_left(self, position: Position, context: ReadContext) -> int:
        if position.progress is None:
            return self.length(context)
        schedule, first_row = self._locate(position, context)
        return len(schedule) - first_row

    def check_saved(self, position: Position, saved_data: Mapping[str, Any], context: ReadContext) -> None:
        super().check_saved(position, saved_data, context)
        if _has_done_bitmap(position):
            examples = item_examples(self.lengths, self.options)
            saved_bits(position.saved(), items=len(self.lengths if examples is None else examples))

    def close(self) -> None:
        self._workers.close()

    def read(self, position: Position, context: ReadContext) -> Batches:
        schedule, first_row = self._locate(position, context)
        rank = context.rank
        if not context.evaluation:
            set_dataset_epoch(self.dataset, position.epoch)

        def planned() -> Iterator[Planned]:
            for row, indices in enumerate(schedule.plan.batches(rank, first_row), first_row):
                step = schedule.step_at(row, rank, self._progress(schedule, row + 1), indices)
                yield step, BatchRequest(indices, schedule.shape_at(row, rank), self.lengths[indices])

        def review(step: StepInfo, request: BatchRequest, made: MadeBatch) -> MadeBatch:
            if made.is_spare:
                step.group = schedule.group_of(made.indices[0])
            if (sources := schedule.sources) is not None:
                step.sources = [sources.names[number] for number in sources.numbers_of(made.indices).tolist()]
            return made

        make_maker = partial(self.batch_maker, context.collate_fn, skip=context.skips_bad_examples)
        yield from made_batches(planned(), position, context, pool=self._workers, make_maker=make_maker, review=review)

    def batch_maker(self, collate_fn: Callable[[Any], Any], *, skip: bool) -> BatchMaker:
        """What turns a request for a batch of this dataset into the batch."""
        return BatchMaker(self.dataset, collate_fn, skip=skip, packed=self.options.packed, spares=self._spares)

    def worst_batches(self, options: PlanOptions, replicas: int) -> WorstBatches:
        """The batches most likely to run out of memory under these options, and the top cost."""
        return planner_for(self.lengths, options, replicas, groups=self._group_numbers).worst_batches()

    def _progress(self, schedule: Any, row: int) -> Progress:
        return ScheduleProgress(schedule, row)

    @cached_property
    def _spares(self) -> "_Spares":
        is_usable = ~over_budget(self.lengths, self.options) | (self.options.oversize != "drop")

        def spread(indices: Ints, most: int) -> list[int]:
            indices = indices[:: max(1, len(indices) // most)]
            indices = indices[is_usable[indices]]
            return indices[np.argsort(both_sides(self.lengths[indices]), kind="stable")].tolist()

        numbers, anywhere = self._group_numbers, spread(np.arange(len(self.lengths)), _SPARES)
        if numbers is None:
            return _Spares(None, {}, anywhere)
        by_group = {int(numbers[own[0]]): spread(own, _SPARES_OF_A_GROUP) for own in members_by_group(numbers)}
        return _Spares(numbers, by_group, [] if self.options.sync_groups else anywhere)

    @cached_property
    def _data(self) -> dict[str, Any]:
        data = {"examples": self.examples, "lengths": digest(self.lengths)}
        examples = item_examples(self.lengths, self.options)
        if examples is not None:
            data["repeats"] = digest(examples)
        return data

    def _planner(self, context: ReadContext) -> AnyPlanner:
        """The planner of whole epochs, which is made once."""
        key = context.replicas, context.accumulation, context.kept
        if key not in self._planners:
            self._planners = {key: self._new_planner(context)}
        return self._planners[key]

    def _new_planner(self, context: ReadContext, done: Bools | None = None, **of_the_rest: Any) -> AnyPlanner:
        return planner_for(
            self.lengths,
            self.options,
            context.replicas,
            done,
            accumulation=context.accumulation,
            kept=context.kept,
            groups=self._group_numbers,
            **of_the_rest,
        )

    def _schedule(self, position: Position, context: ReadContext, done: Bools | None, steps_done: int) -> Schedule:
        planner = self._planner(context)
        if done is not None:
            # The training loop has the accumulation and the schedule of whole epochs, so the rest of one keeps both.
            rows_left = planner.rows_after(steps_done)
            planner = self._new_planner(context, done, rows_a_step=planner.accumulation, rows_left=rows_left)
        plan = planner.plan(context.seed, position.shuffle_epoch)
        return Schedule(
            plan,
            self.lengths,
            items=planner.items,
            accumulation=planner.accumulation,
            mean_step=planner.mean_step,
            packed=self.options.packed,
            skipped=done,
            groups=self.groups,
        )

    def _locate(self, position: Position, context: ReadContext) -> tuple[Schedule, int]:
        """The schedule to follow, and its row that comes next."""
        if not _has_done_bitmap(position):
            return self._schedule(position, context, None, 0), 0
        key = position.progress, context.replicas, context.seed, context.accumulation, context.kept
        if self._resumed is None or self._resumed[0] != key:
            self._resumed = key, *self._continued(position, context)
        return self._resumed[1:]

    def _continued(self, position: Position, context: ReadContext) -> tuple[Schedule, int]:
        saved = position.saved()
        steps_done = steps_done_at(position, self.accumulation(context))

        def plan_without(done: Bools | None, rows_done: int) -> Schedule:
            steps_ago = (saved["plan"]["step"] - rows_done) // (saved["plan"].get("accumulation") or 1)
            return self._schedule(position, context, done, steps_done - steps_ago)

        return continue_schedule(saved, saved["items"], plan_without)


def _has_done_bitmap(position: Position) -> bool:
    """An epoch's start has none, though it may have what a mix or a stream left there before the data was changed."""
    return position.progress is not None and (position.batches > 0 or not {"mix", "stream"} & set(position.saved()))
