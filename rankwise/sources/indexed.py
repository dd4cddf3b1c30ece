"""Data that is read by index, and whose lengths are known."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from rankwise.sources.indexable import check_indexable, check_one_length_each
from rankwise.sources.mixed.repeats import AnyPlanner, planner_for
from rankwise.sources.planned import PlannedRows, ScheduleProgress, continue_schedule, saved_bits, steps_done_at
from rankwise.sources.row_order import without_order
from rankwise.sources.workers import WorkerPool, set_dataset_epoch
from rankwise.state.position import Position, StepInfo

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
        self._resumed: tuple[Any, PlannedRows, int] | None = None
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
        plan = schedule.plan
        batch_ids = plan.batch_ids(context.rank)
        seed_key = context.seed, context.rank, position.shuffle_epoch
        dataset_epoch = None if context.evaluation else position.epoch
        if dataset_epoch is not None:
            set_dataset_epoch(self.dataset, dataset_epoch)
        # Workers are asked ahead, and answer in order.
        asked: deque[BatchRequest] = deque()

        def requests() -> Iterator[BatchRequest]:
            for taken, indices in enumerate(plan.batches(context.rank, first_row)):
                shape = plan.shape(batch_ids[first_row + taken])
                batch_key = *seed_key, position.batches + taken
                asked.append(BatchRequest(indices, shape, batch_key, dataset_epoch, self.lengths[indices]))
                yield asked[-1]

        for row, made in enumerate(self._load(requests(), context, seed_key), first_row):
            step = self._describe(schedule, row, context.rank, asked.popleft(), made)
            yield step if made.is_ordered else without_order(step), made.batch

    def batch_maker(self, collate_fn: Callable[[Any], Any], *, skip: bool) -> BatchMaker:
        """What turns a request for a batch of this dataset into the batch."""
        return BatchMaker(self.dataset, collate_fn, skip=skip, packed=self.options.packed, spares=self._spares)

    def worst_batches(self, options: PlanOptions, replicas: int) -> WorstBatches:
        """The batches most likely to run out of memory under these options, and the top cost."""
        return planner_for(self.lengths, options, replicas, groups=self._group_numbers).worst_batches()

    def _describe(self, schedule: PlannedRows, row: int, rank: int, request: BatchRequest, made: MadeBatch) -> StepInfo:
        """What is known of a batch: from the plan for all ranks, and from the worker for this one."""
        plan = schedule.plan
        real_length, padded_length, own_length = schedule.lengths_at(row, rank)
        is_planned_filler = bool(plan.table[row, rank] < plan.fillers)
        filler = is_planned_filler or made.is_spare
        if filler:
            own_length = 0.0
        elif len(made.indices) < len(request.indices):
            own_length = float(self.lengths[made.indices].sum())
        return StepInfo(
            indices=made.indices,
            rows=request.shape[0] if request.shape else len(made.indices),
            filler=filler,
            fillers=schedule.fillers_at(row) + (filler and not is_planned_filler),
            last=row + 1 == len(plan),
            batches_left=len(plan) - row - 1,
            real_length=real_length,
            padded_length=padded_length,
            step_examples=schedule.mean_step[0],
            step_length=schedule.mean_step[1],
            own_length=own_length,
            progress=ScheduleProgress(schedule, row + 1),
            group=None if self.groups is None else self.groups.labels[self.groups.numbers[made.indices[0]]],
            skipped=[] if is_planned_filler else made.skipped,
        )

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

    def _schedule(self, position: Position, context: ReadContext, done: Bools | None, steps_done: int) -> PlannedRows:
        planner = self._planner(context)
        if done is not None:
            # The training loop has the accumulation and the schedule of whole epochs, so the rest of one keeps both.
            rows_left = planner.rows_after(steps_done)
            planner = self._new_planner(context, done, rows_a_step=planner.accumulation, rows_left=rows_left)
        plan = planner.plan(context.seed, position.shuffle_epoch)
        return PlannedRows(planner, plan, self.lengths, packed=self.options.packed, skipped=done)

    def _locate(self, position: Position, context: ReadContext) -> tuple[PlannedRows, int]:
        """The schedule to follow, and its row that comes next."""
        plan_without = partial(self._schedule, position, context)
        if not _has_done_bitmap(position):
            return plan_without(None, 0), 0
        key = position.progress, context.replicas, context.seed, context.accumulation, context.kept
        if self._resumed is None or self._resumed[0] != key:
            saved = position.saved()
            steps_done = steps_done_at(position, self.accumulation(context))
            self._resumed = key, *continue_schedule(saved, saved["items"], plan_without, steps_done=steps_done)
        return self._resumed[1:]

    def _load(self, requests: Iterator[BatchRequest], context: ReadContext, seed_key: Sequence[int]) -> Iterator[Any]:
        make_maker = partial(self.batch_maker, context.collate_fn, skip=context.skips_bad_examples)
        return self._workers.answer(requests, make_maker, context.workers, seed_key)


def _has_done_bitmap(position: Position) -> bool:
    """An epoch's start has none, though it may have what a mix or a stream left there before the data was changed."""
    return position.progress is not None and (position.batches > 0 or not {"mix", "stream"} & set(position.saved()))
