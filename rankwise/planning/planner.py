"""The planner's front door: chooses an epoch's items, and the way in which they are planned."""

from dataclasses import replace

import numpy as np

from rankwise.planning.accumulating import StepPlanner
from rankwise.planning.arrays import Bools, Floats, Ints, index_type
from rankwise.planning.cost import check_sides, over_budget, oversize_error
from rankwise.planning.kept import KeptSteps
from rankwise.planning.lengths import show
from rankwise.planning.options import Buckets, PlanOptions, StepSize, whole_number
from rankwise.planning.ordering import costliest
from rankwise.planning.plan import EpochPlan
from rankwise.planning.rows import RowPlanner, batcher_for
from rankwise.planning.steps import TokenSteps

_SHRINKING = 0.96
_MOST_SHRINKINGS = 32


def check_lengths(lengths: Floats, options: PlanOptions) -> None:
    """Raises if these options cannot batch these lengths, on any number of ranks."""
    check_sides("step_tokens", options.step_tokens, lengths)
    over = over_budget(lengths, options)
    if over.any() and (options.oversize == "error" or (options.oversize == "drop" and over.all())):
        raise oversize_error(lengths, over, options)
    if options.buckets is not None and lengths.ndim == 2:
        raise ValueError("buckets sets edges on one length, but lengths has two columns. Give one, or their sum.")
    if isinstance(options.buckets, Buckets):
        outside = (lengths > options.buckets.edges[-1]) & ~(over & (options.oversize == "drop"))
        if outside.any():
            index = outside.argmax()
            raise ValueError(
                f"lengths[{index}] = {show(lengths[index])} is past the last bucket edge, "
                f"{show(options.buckets.edges[-1])}, and would be lost. Add an edge, such as math.inf."
            )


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
        options: The budgets and the order. With `options.step_tokens`, the examples of each optimizer step
            depend neither on `replicas` nor on `max_tokens`.
        replicas: The number of dataloader ranks.
        done: Marks the items to leave out. An item is an example, or one of the repeats that `Buckets` asks for.
        mix: False spends no padding on new batch-mates, for data that is planned only once.
        accumulation: The training loop's own setting. It changes only how batches are dealt to rows, and is
            ignored with `step_tokens` or `kept`.
        kept: Keeps the optimizer steps of an earlier run, and splits them for these ranks and this budget. It
            is ignored with `step_tokens`.
        rows_a_step: With `step_tokens` or `kept`, the accumulation that the training loop already has, as when the
            rest of an epoch is planned. Steps that would need more rows are made a little smaller.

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
    ) -> None:
        if len(lengths):
            check_lengths(lengths, options)
        accumulation = whole_number("accumulation", accumulation)
        if options.step_tokens is not None:
            accumulation, kept = 1, None
        elif kept is not None:
            accumulation = kept.accumulation
            if (kept.replicas, kept.max_tokens) == (replicas, options.max_tokens):
                kept = None
        self._options = options
        self._replicas = replicas
        self._mix = mix

        self._examples = item_examples(lengths, options)
        if self._examples is not None:
            lengths = lengths[self._examples]
        self.items = len(lengths)
        if options.oversize == "drop" and len(lengths):
            done = _never_planned(lengths, options, kept) | (False if done is None else done)
        self._items = None if done is None else np.flatnonzero(~done).astype(index_type(len(lengths)))
        self._lengths = lengths if self._items is None else lengths[self._items]

        self._dropped: Bools | None = None  # among those lengths, from steps that are already made
        self._planner = self._choose_planner(accumulation, kept, rows_a_step)
        self.steps = 0 if self._planner is None else self._planner.rows
        self.accumulation = accumulation if self._planner is None else self._planner.accumulation

    @property
    def mean_step(self) -> tuple[float, float]:
        """The examples and the real length of a mean whole optimizer step, over all ranks and both sides."""
        if self._planner is None:
            return 0.0, 0.0
        steps = self._planner.whole_steps
        return len(self._lengths) / steps, float(self._lengths.sum()) / steps

    def plan(self, seed: int, epoch: int) -> EpochPlan:
        """One epoch's batches for all ranks."""
        if self._planner is None:
            return EpochPlan.empty(self._replicas, epoch)
        plan = self._planner.plan(seed, epoch)
        items, members = self._identify(plan.members)
        return replace(plan, members=members, items=items)

    def worst_batches(self) -> tuple[list[tuple[list[int], tuple[int, ...] | None]], float]:
        """The few batches most likely to run out of memory in any epoch, with their fixed shapes, and the top cost."""
        if self._planner is None:
            return [], 0
        places = np.arange(len(self._lengths))
        if isinstance(self._planner, RowPlanner):
            batcher = self._planner.batcher
        else:
            # A split step's batches may come up to the budget at any length, as these do.
            places = places if self._dropped is None else places[~self._dropped]
            batcher = batcher_for(self._lengths[places], self._options, replicas=1, mix=False)
        batches = batcher.worst_case()
        _, members = self._identify(places[batches.members])
        worst = []
        for batch in costliest(batches, self._lengths[places]):
            indices = members[batches.bounds[batch] : batches.bounds[batch + 1]].tolist()
            shape = None if batches.shapes is None else tuple(batches.shapes[batch].tolist())
            worst.append((indices, shape))
        return worst, float(batches.cost.max())

    def _choose_planner(
        self, accumulation: int, kept: StepSize | None, rows_a_step: int | None
    ) -> RowPlanner | StepPlanner | None:
        lengths, options = self._lengths, self._options
        if not len(lengths):
            return None
        if options.step_tokens is None and kept is None:
            return RowPlanner(lengths, options, self._replicas, accumulation, mix=self._mix)

        self._dropped = over_budget(lengths, options) if options.oversize == "drop" else None
        if self._dropped is not None and self._dropped.all():
            return None
        for shrinkings in range(_MOST_SHRINKINGS):
            steps = self._steps(kept, share=_SHRINKING**shrinkings)
            planner = StepPlanner(steps, lengths, options, self._replicas, self._dropped, rows_a_step)
            if rows_a_step in (None, planner.accumulation):
                break
        return planner

    def _steps(self, kept: StepSize | None, *, share: float) -> TokenSteps | KeptSteps:
        """The optimizer steps, made with this share of their budget."""
        if kept is None:
            options = replace(self._options, step_tokens=np.multiply(self._options.step_tokens or 0, share).tolist())
            return TokenSteps(self._lengths, options, mix=self._mix)
        options = replace(self._options, max_tokens=np.multiply(kept.max_tokens, share).tolist())
        return KeptSteps(RowPlanner(self._lengths, options, kept.replicas, kept.accumulation, mix=self._mix))

    def _identify(self, places: Ints) -> tuple[Ints, Ints]:
        """The items and the dataset indices at these places among the planned lengths."""
        items = places if self._items is None else self._items[places]
        return items, items if self._examples is None else self._examples[items]


def _never_planned(lengths: Floats, options: PlanOptions, kept: StepSize | None) -> Bools:
    """The oversize items that are dropped before steps are made.

    Where steps must not depend on `max_tokens`, the others are dropped afterwards, from their steps.
    """
    if kept is not None:
        return over_budget(lengths, replace(options, max_tokens=kept.max_tokens))
    over = over_budget(lengths, options)
    if options.step_tokens is not None:
        over &= over_budget(lengths, replace(options, max_tokens=options.step_tokens))
    return over
