"""Data that is read by index, and whose lengths are known."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from rankwise.lengths.digest import digest
from rankwise.planning import Planner, PlanOptions, as_lengths
from rankwise.planning.arrays import Bools, Floats
from rankwise.planning.lengths import unit_of
from rankwise.planning.planner import check_lengths, item_examples
from rankwise.sources.base import Batches, ReadContext, Source
from rankwise.sources.planned import PlannedRows, ScheduleProgress, continue_schedule, saved_bits
from rankwise.sources.workers import DatasetProxy, Examples, read_examples, seed_worker, set_dataset_epoch
from rankwise.state.position import Position, StepInfo


class IndexedSource(Source):
    """Plans each epoch whole, for all ranks, and loads this rank's batches."""

    options: PlanOptions

    def __init__(self, dataset: Any, lengths: Any, options: PlanOptions) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise TypeError(f"A {type(dataset).__name__} cannot be read by index. Use StreamBucketLoader for it.")
        self.dataset = dataset
        self.options = options
        self.lengths = as_lengths(lengths)
        self.examples = len(self.lengths)
        self.unit = unit_of(self.lengths)
        check_lengths(self.lengths, options)
        if hasattr(dataset, "__len__") and len(dataset) != self.examples:
            raise ValueError(
                f"The dataset has {len(dataset)} examples but lengths has {self.examples}, so index "
                f"{min(len(dataset), self.examples)} has no match. Give one length for each example, in dataset "
                "order, after any filtering or splitting."
            )
        self._planners: dict[Any, Planner] = {}
        self._resumed: tuple[Any, PlannedRows, int] | None = None
        self._idle_workers: tuple[DataLoader[Any], _Requests] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle_workers": None}

    def data(self, context: ReadContext) -> dict[str, Any]:
        return self._data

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
        if position.progress is not None:
            examples = item_examples(self.lengths, self.options)
            saved_bits(position.saved(), items=len(self.lengths if examples is None else examples))

    def close(self) -> None:
        self._idle_workers = None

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

        for row, batch in enumerate(self._load(requests(), context, seed_key), first_row):
            request = asked.popleft()
            real_length, padded_length, own_length = schedule.lengths_at(row, context.rank)
            step = StepInfo(
                indices=request.indices,
                rows=request.shape[0] if request.shape else len(request.indices),
                filler=bool(batch_ids[row] < plan.fillers),
                fillers=schedule.fillers_at(row),
                last=row + 1 == len(plan),
                batches_left=len(plan) - row - 1,
                real_length=real_length,
                padded_length=padded_length,
                step_examples=schedule.mean_step[0],
                step_length=schedule.mean_step[1],
                own_length=own_length,
                progress=ScheduleProgress(schedule, row + 1),
            )
            yield step, batch

    @cached_property
    def _data(self) -> dict[str, Any]:
        data = {"examples": self.examples, "lengths": digest(self.lengths)}
        examples = item_examples(self.lengths, self.options)
        if examples is not None:
            data["repeats"] = digest(examples)
        return data

    def _planner(self, context: ReadContext) -> Planner:
        """The planner of whole epochs, which is made once."""
        key = context.replicas, context.accumulation, context.kept
        if key not in self._planners:
            self._planners = {key: self._new_planner(self.options, context, done=None)}
        return self._planners[key]

    def _new_planner(self, options: PlanOptions, context: ReadContext, done: Bools | None) -> Planner:
        return Planner(
            self.lengths,
            options,
            context.replicas,
            done=done,
            mix=done is None,  # the rest of an epoch is planned once, so it needs no new batch-mates
            accumulation=context.accumulation,
            kept=context.kept,
        )

    def _schedule(
        self, position: Position, context: ReadContext, options: PlanOptions, done: Bools | None
    ) -> PlannedRows:
        is_whole_epoch = done is None and options is self.options
        planner = self._planner(context) if is_whole_epoch else self._new_planner(options, context, done)
        plan = planner.plan(context.seed, position.shuffle_epoch)
        return PlannedRows(planner, plan, self.lengths, packed=options.packed, skipped=done)

    def _locate(self, position: Position, context: ReadContext) -> tuple[PlannedRows, int]:
        """The schedule to follow, and its row that comes next."""
        plan_without = partial(self._schedule, position, context, self.options)
        if position.progress is None:
            return plan_without(None), 0
        key = position.progress, context.replicas, context.seed, context.accumulation, context.kept
        if self._resumed is None or self._resumed[0] != key:
            saved = position.saved()
            other_ways = []
            if self.options.order == "stratified" and self.options.step_tokens is None:
                # Checkpoints of format version 1 were planned with this default, and finish their epoch with it.
                other_ways.append(partial(self._schedule, position, context, replace(self.options, order="synced")))
            self._resumed = key, *continue_schedule(saved, saved["items"], plan_without, *other_ways)
        return self._resumed[1:]

    def _load(self, requests: Iterator["BatchRequest"], context: ReadContext, seed_key: Sequence[int]) -> Iterator[Any]:
        # A pass takes the idle workers for itself, so that one inside another, as in validation, gets its own.
        idle, self._idle_workers = self._idle_workers, None
        if idle is None:
            sampler = _Requests()
            maker = BatchMaker(self.dataset, context.collate_fn)
            idle = context.workers.data_loader(maker, seed_key=seed_key, sampler=sampler), sampler
        workers, sampler = idle
        sampler.current = requests
        try:
            yield from workers
        finally:
            if context.workers.persistent_workers:
                self._idle_workers = idle


class BatchRequest(NamedTuple):
    """What a worker needs to make one batch."""

    indices: list[int]
    shape: Sequence[int] | None
    seed_key: tuple[int, ...]
    epoch: int | None  # for the dataset's `set_epoch`
    lengths: Floats | None = None  # for the collator to check the examples against


class BatchMaker(DatasetProxy):
    """A dataset whose index is a `BatchRequest`, and whose item is the collated batch."""

    def __init__(self, dataset: Any, collate_fn: Callable[[Any], Any]) -> None:
        super().__init__(dataset, _collate_fn=collate_fn, _epoch=None)

    def __getitem__(self, request: BatchRequest) -> Any:
        # A persistent worker has its own copy of the dataset, which the main process's call does not reach.
        if request.epoch not in (None, self._epoch) and get_worker_info() is not None:
            set_dataset_epoch(self._dataset, request.epoch)
            self._epoch: int | None = request.epoch
        seed_worker(*request.seed_key)
        examples = read_examples(self._dataset, request.indices)
        # Some datasets' __getitems__ give a ready batch, which is not ours to take apart.
        if isinstance(examples, list):
            examples = Examples(examples, request.shape, request.lengths)
        return self._collate_fn(examples)


class _Requests:
    """The DataLoader's sampler. With persistent workers it outlives each pass."""

    current: Iterator[BatchRequest]

    def __iter__(self) -> Iterator[BatchRequest]:
        return self.current
