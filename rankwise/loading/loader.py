"""The loader for datasets whose lengths are known."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from rankwise.distributed.membership import Share
from rankwise.loading.base import SAMPLER_OPTIONS, EpochLoader, Steps, take_options
from rankwise.loading.position import Position, Step, continue_schedule, write_state
from rankwise.loading.sampler import DistributedBucketSampler, digest
from rankwise.loading.schedule import PlannedSteps
from rankwise.loading.workers import BatchMaker
from rankwise.planning import Planner
from rankwise.planning.arrays import Bools
from rankwise.planning.lengths import unit_of
from rankwise.planning.planner import item_examples


class BucketLoader(EpochLoader):
    """A DataLoader over `DistributedBucketSampler`'s batches that resumes exactly, on any number of ranks.

    It takes the sampler's options and the DataLoader's, and can be built before the process group exists.
    Every rank must iterate. `on_mismatch="restart"` starts an epoch afresh where its saved position would be
    refused.
    """

    def __init__(
        self,
        dataset: Any,
        lengths: Any,
        *,
        max_tokens: float | Sequence[float],
        on_mismatch: str = "error",
        **options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise TypeError(f"A {type(dataset).__name__} cannot be read by index. Use StreamBucketLoader for it.")
        self.buckets = DistributedBucketSampler(
            lengths, max_tokens=max_tokens, **take_options(options, SAMPLER_OPTIONS)
        )
        self.membership = self.buckets.membership
        if hasattr(dataset, "__len__") and len(dataset) != len(self.buckets.lengths):
            sizes = len(dataset), len(self.buckets.lengths)
            raise ValueError(
                f"The dataset has {sizes[0]} examples but lengths has {sizes[1]}, so index {min(sizes)} has no "
                "match. Give one length for each example, in dataset order, after any filtering or splitting."
            )
        super().__init__(dataset, on_mismatch, options)
        self._orders = _Orders()
        self._kept_workers: DataLoader[Any] | None = None
        self._resumed: tuple[Position, Share, PlannedSteps, int] | None = None

    def __len__(self) -> int:
        """The steps of a whole epoch."""
        return len(self.buckets)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_orders": _Orders(), "_kept_workers": None}

    @cached_property
    def data(self) -> dict[str, Any]:
        examples = item_examples(self.buckets.lengths, self.buckets.options)
        return self.buckets.data | ({} if examples is None else {"repeats": digest(examples.astype(float))})

    @cached_property
    def unit(self) -> str:
        return unit_of(self.buckets.lengths)

    def stop_workers(self) -> None:
        self._kept_workers = None

    def state_at(self, position: Position) -> dict[str, Any]:
        return write_state(position, self.membership.known_seed, self.data)

    def epoch_length(self, position: Position) -> int:
        if position.saved is None:
            return len(self)
        schedule, step = self._locate(position)
        return position.steps + len(schedule) - step

    def steps_from(self, position: Position) -> Steps:
        schedule, first = self._locate(position)
        share, plan, epoch = self.buckets.share(), schedule.plan, position.epoch
        batch_ids, offset = plan.batch_ids(share.rank), position.steps - first
        ordered: deque[tuple[list[int], int]] = deque()

        def orders() -> Iterator[Any]:
            for step, indices in enumerate(plan.batches(share.rank, first), first):
                shape = plan.shape(batch_ids[step])
                ordered.append((indices, shape[0] if shape else len(indices)))
                yield indices, shape, (share.seed, share.rank, epoch, offset + step)

        for step, batch in enumerate(self._load(orders(), share, epoch), first):
            after = Position(epoch, offset + step + 1, schedule, step + 1)
            filler, last = bool(batch_ids[step] < plan.fillers), step + 1 == len(plan)
            yield (
                Step(*ordered.popleft(), filler, schedule.fillers_at(step), offset + len(plan), last, after),
                batch,
            )

    def _load(self, orders: Iterator[Any], share: Share, epoch: int) -> Iterator[Any]:
        maker = BatchMaker(self.dataset, self.collate_fn)
        if not self.persistent_workers:
            return iter(self._workers(maker, share, epoch, sampler=orders))
        if self._kept_workers is None:
            self._kept_workers = self._workers(maker, share, epoch, sampler=self._orders)
        self._orders.current = orders
        return iter(self._kept_workers)

    def _locate(self, position: Position) -> tuple[PlannedSteps, int]:
        share = self.buckets.share()

        def plan_without(done: Bools | None) -> PlannedSteps:
            lengths, options = self.buckets.lengths, self.buckets.options
            planner = self.buckets.planner() if done is None else Planner(lengths, options, share.replicas, done, False)
            return PlannedSteps(planner.plan(share.seed, position.epoch), lengths, planner.items, options.packed, done)

        if position.saved is None:
            return plan_without(None), 0
        if self._resumed is None or self._resumed[0] is not position or self._resumed[1] != share:
            self._resumed = position, share, *continue_schedule(position.saved, plan_without)
        return self._resumed[2:]


class _Orders:
    """The sampler of persistent workers, which outlives each pass."""

    current: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.current
