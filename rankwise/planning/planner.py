"""The planner's front door: picks an epoch's items, and joins the chooser of their steps to the cutter."""

from dataclasses import replace

import numpy as np

from rankwise.planning.arrays import Bools, Floats, Ints, divide_up, index_type
from rankwise.planning.checks import check_lengths
from rankwise.planning.chooser import Chooser, Steps
from rankwise.planning.cost import in_tokens, over_budget, stock_budget
from rankwise.planning.cutter import Cutter
from rankwise.planning.options import Buckets, PlanOptions, StepSize, whole_number
from rankwise.planning.ordering import costliest
from rankwise.planning.packing import packer_for
from rankwise.planning.padded import PaddedBatcher
from rankwise.planning.parts import LARGEST_SIZE
from rankwise.planning.plan import EpochPlan

WorstBatches = tuple[list[tuple[list[int], tuple[int, ...] | None]], float]

# The shares of their size at which steps are tried, where they must fit a given accumulation.
_SHARES = np.cumprod([1] + [0.96] * 8 + [0.85] * 32).tolist()
# The rest of an epoch is fitted to the steps that are left if it would take about so many anyway.
_NEAR_SHARE = 0.05
_NEAR_STEPS = 2


def item_examples(lengths: Floats, options: PlanOptions) -> Ints | None:
    """The example behind each item of an epoch, or None where each example is one item."""
    if not isinstance(options.buckets, Buckets) or options.buckets.repeats is None:
        return None
    repeats = np.take(options.buckets.repeats, np.searchsorted(options.buckets.edges, lengths), mode="clip")
    return np.repeat(np.arange(len(lengths), dtype=index_type(len(lengths))), repeats)


class Planner:
    """Plans epochs for all ranks at once. Each rank makes its own, and they agree with no communication.

    Args:
        lengths: From `as_lengths`.
        options: The sizes, the limits and the order.
        replicas: The number of dataloader ranks.
        done: Marks the items to leave out. An item is an example, or one of the repeats that `Buckets` asks for.
        mix: False spends no padding on new batch-mates, for data that is planned only once.
        accumulation: The training loop's own setting. It is ignored with `step_tokens` or `kept`.
        kept: Keeps the optimizer steps of an earlier run, and cuts them for these ranks and this budget. It
            is ignored with `step_tokens`.
        rows_a_step: The accumulation that the training loop already has, as when the rest of an epoch is planned.
            Steps that would need more rows are made smaller.
        groups: A number from 0 up for each example. A batch holds one group.
        rows_left: For the rest of an epoch, what `rows_after` says of the planner of the whole.
        is_whole_epoch: Whether `rows_left` are those of a whole epoch, and so are met however far off they are.
        examples: Where `lengths` are those of slots, the lengths and groups of the examples that will fill them.

    Attributes:
        items: The number of items, done ones included.
        steps: The rows of an epoch, which is the batches of each rank. It is the same in every epoch.
        accumulation: The consecutive rows that make one optimizer step. Only an epoch's last may have fewer.

    Example:
        planner = Planner(as_lengths([5, 9, 3, 7]), PlanOptions(max_tokens=20), replicas=2)
        batches = list(planner.plan(seed=0, epoch=0).batches(rank=0))
    """

    def __init__(
        self,
        lengths: Floats,
        options: PlanOptions,
        replicas: int,
        done: Bools | None = None,
        mix: bool = True,
        *,
        accumulation: int = 1,
        kept: StepSize | None = None,
        rows_a_step: int | None = None,
        groups: Ints | None = None,
        rows_left: int | None = None,
        is_whole_epoch: bool = False,
        examples: tuple[Floats, Ints | None] | None = None,
    ) -> None:
        if len(lengths) and examples is None:
            check_lengths(lengths, options)
        accumulation = whole_number("accumulation", accumulation) if kept is None else kept.accumulation
        own = StepSize.of(options, replicas, accumulation)
        self._first = kept or own  # what the run began with
        self._is_own = self._first == own and options.step_tokens is None
        self._first_options = first_options(options, kept, len(lengths))
        if (done is not None or rows_left is not None) and not is_whole_epoch:
            self._first_options = replace(self._first_options, epoch_batches=None)  # `rows_left` says what is left
        self._replicas = replicas
        self._mix = mix
        # A measured time comes in the middle of an epoch, whose length the training loop has read already.
        self._must_meet_rows = is_whole_epoch or options.measured_time is not None

        self._examples = item_examples(lengths, options)
        if self._examples is not None:
            lengths, groups = lengths[self._examples], _picked(groups, self._examples)
        self.items = len(lengths)
        if options.oversize == "drop" and len(lengths) and examples is None:
            done = never_planned(lengths, options, kept) | (False if done is None else done)
        self._items = None if done is None else np.flatnonzero(~done).astype(index_type(len(lengths)))
        self._lengths = lengths if self._items is None else lengths[self._items]
        self._groups = groups if self._items is None else _picked(groups, self._items)
        self._cut_lengths, self._cut_groups = examples or (self._lengths, self._groups)

        self._chooser: Chooser | None = None
        self.steps, self.accumulation = 0, rows_a_step or (1 if options.step_tokens else accumulation)
        if not len(self._lengths) or (options.oversize == "drop" and over_budget(self._cut_lengths, options).all()):
            return
        self._options = _limits_on_a_batch(lengths, options)
        self._chooser, self._cutter = self._chooser_and_cutter(rows_a_step, rows_left)
        self.steps, self.accumulation = self._cutter.rows, self._cutter.accumulation

    @property
    def mean_step(self) -> tuple[float, float]:
        """The examples and the real length of a mean whole optimizer step, over all ranks and all sides."""
        if self._chooser is None:
            return 0.0, 0.0
        steps = self._chooser.whole_steps
        return len(self._lengths) / steps, float(self._lengths.sum()) / steps

    def rows_after(self, optimizer_steps: int) -> int | None:
        """The chooser's rows that an epoch has left after so many steps, or None if it has none."""
        rows = 0 if self._chooser is None else self._chooser.rows - optimizer_steps * self._chooser.accumulation
        return rows if rows > 0 else None

    def plan(self, seed: int, epoch: int) -> EpochPlan:
        """One epoch's batches for all ranks."""
        steps = self.choose(seed, epoch)
        if steps is None:
            return EpochPlan.empty(self._replicas, epoch)
        plan = self.cut(steps, seed)
        items, members = self._identify(plan.members)
        return replace(plan, members=members, items=items)

    def choose(self, seed: int, epoch: int) -> Steps | None:
        """The first half of `plan`: the optimizer steps, which no hardware changes. None if there are none."""
        return None if self._chooser is None else self._chooser.draw(seed, epoch)

    def cut(self, steps: Steps, seed: int) -> EpochPlan:
        """The second half of `plan`: the batches of these steps."""
        return self._cutter.cut(steps, seed)

    def worst_batches(self) -> WorstBatches:
        """The few batches most likely to run out of memory in any epoch, with their fixed shapes, and the top cost."""
        if self._chooser is None:
            return [], 0
        options, places, batcher = self._options, np.arange(len(self._lengths)), self._chooser.batcher
        if not (self._cutter.is_idle and options.is_sized_by_budget):
            # A batch that is cut from a step may come up to the budget at any length, as these do.
            places = places[~(over_budget(self._lengths, options) & (options.oversize == "drop"))]
            make = packer_for if options.packed else PaddedBatcher
            batcher = make(self._lengths[places], _picked(self._groups, places), _to_fill(options), 1, mix=False)
        batches = batcher.worst_case() if isinstance(batcher, PaddedBatcher) else batcher.draw(None)
        _, members = self._identify(places[batches.members])
        worst = []
        for batch in costliest(batches, self._lengths[places]):
            indices = members[batches.bounds[batch] : batches.bounds[batch + 1]].tolist()
            shape = None if batches.shapes is None else tuple(batches.shapes[batch].tolist())
            worst.append((indices, shape))
        return worst, float(batches.cost.max())

    def _chooser_and_cutter(self, rows_a_step: int | None, rows_left: int | None) -> tuple[Chooser, Cutter]:
        options = self._first_options
        unmeasured = replace(options, measured_time=None)
        if options.measured_time is not None and rows_a_step is None:
            # A measured time comes when the training loop has its accumulation already.
            rows_a_step = self._cutter_for(self._choose(unmeasured, rows_left), None).accumulation
        attempts = [(options, 1.0)] if options.measured_time is not None else []
        for attempt, share in attempts + [(unmeasured, share) for share in _SHARES]:
            chooser = self._choose(attempt, rows_left if share == 1 else None, share)
            cutter = self._cutter_for(chooser, rows_a_step)
            if rows_a_step in (None, cutter.accumulation):
                break
        return chooser, cutter

    def _choose(self, options: PlanOptions, rows_left: int | None, share: float = 1.0) -> Chooser:
        arguments = self._lengths, self._groups, options, self._first.replicas, self._first.accumulation
        chooser = Chooser(*arguments, mix=self._mix, share=share)
        if rows_left is None or rows_left == chooser.rows:
            return chooser
        is_near = abs(chooser.rows - rows_left) <= _NEAR_SHARE * rows_left + _NEAR_STEPS * chooser.accumulation
        return Chooser(*arguments, mix=self._mix, rows=rows_left) if is_near or self._must_meet_rows else chooser

    def _cutter_for(self, chooser: Chooser, rows_a_step: int | None) -> Cutter:
        lengths, groups, options = self._cut_lengths, self._cut_groups, self._options
        return Cutter(chooser, lengths, groups, options, self._replicas, is_own=self._is_own, rows_a_step=rows_a_step)

    def _identify(self, places: Ints) -> tuple[Ints, Ints]:
        """The items and the dataset indices at these places among the planned lengths."""
        items = places if self._items is None else self._items[places]
        return items, items if self._examples is None else self._examples[items]


def first_options(options: PlanOptions, kept: StepSize | None, examples: int) -> PlanOptions:
    """The options that the run's steps are chosen by."""
    if kept is None or options.step_tokens is not None:
        return options
    first = kept.applied_to(options)
    if first.epoch_batches is None or first.batch_size is None or first == options:
        return first
    # The data may have changed since, between two epochs.
    is_for_this_data = abs(first.epoch_batches - divide_up(examples, kept.replicas * first.batch_size)) <= 1
    return first if is_for_this_data else replace(first, epoch_batches=None)


def never_planned(lengths: Floats, options: PlanOptions, kept: StepSize | None) -> Bools:
    """The oversize items that `oversize="drop"` leaves out before steps are made.

    Where steps must not depend on `max_tokens`, the others are dropped afterwards, from their steps.
    """
    first = first_options(options, kept, len(lengths))
    if first.is_sized_by_budget:
        return over_budget(lengths, first)
    if first.step_tokens is None:
        return np.zeros(len(lengths), dtype=bool)
    return over_budget(lengths, options) & over_budget(lengths, replace(in_tokens(first), max_tokens=first.step_tokens))


def _limits_on_a_batch(lengths: Floats, options: PlanOptions) -> PlanOptions:
    """The options, with the limits that a `batch_size` implies where the user gives none."""
    if options.batch_size is None:
        return options
    multiple = getattr(options.buckets, "batch_multiple", 1)
    return replace(
        options,
        max_tokens=options.max_tokens or stock_budget(lengths, options),
        max_batch_size=options.max_batch_size or divide_up(LARGEST_SIZE * options.batch_size, multiple) * multiple,
    )


def _to_fill(options: PlanOptions) -> PlanOptions:
    """The options under which batches are as large as the limits allow, and cost their memory."""
    quadratic_length = options.quadratic_length if options.is_sized_by_budget else None
    return replace(options, batch_size=None, step_tokens=None, quadratic_length=quadratic_length, measured_time=None)


def _picked(groups: Ints | None, places: Ints) -> Ints | None:
    return None if groups is None else groups[places]
