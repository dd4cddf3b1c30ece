"""Chooses the examples of each optimizer step, for every source, and whatever hardware will train on them.

A step is made of parts, each tight in length and of like time. They are planned as batches, in rows of `width`:

    sized by       a step's parts             a part
    batch_size     ranks x accumulation       has so many examples on average
    max_tokens     ranks x accumulation       is as large as fits the budget
    step_tokens    eight                      has about an eighth of it

The ranks and the accumulation are those that the run began with. `Cutter` makes batches of the parts.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from rankwise.planning.arrays import Floats, Ints, divide_up
from rankwise.planning.batches import Batcher, Batches
from rankwise.planning.cost import both_sides
from rankwise.planning.options import PlanOptions
from rankwise.planning.ordering import arrange
from rankwise.planning.parts import PARTS, PartMaker
from rankwise.planning.plan import EpochPlan
from rankwise.planning.seeds import shared_stream

_MOST_ROUNDING = 0.22  # of a step's size


@dataclass(frozen=True)
class Steps:
    """One epoch's optimizer steps. `plan` has the parts as its batches, and `parts` says more of each."""

    plan: EpochPlan
    parts: Batches


class Chooser:
    """Sizes the parts once, then draws their examples and puts the steps in order for each epoch.

    Args:
        lengths: Of the examples.
        groups: Their groups, if they have any.
        options: What sizes a step, and the order.
        replicas: The ranks that the run began with. With `step_tokens` they have no say.
        accumulation: Its accumulation, likewise.
        mix: False spends no padding on new batch-mates.
        rows: Makes so many rows if the limits allow, as for the rest of an epoch.
        share: Makes steps of this share of their size.

    Attributes:
        width: The parts in a row.
        accumulation: The rows in a step. An epoch's last step may have fewer.
        rows: The rows in an epoch.
        matches_time: Whether the parts of a row take like time.
    """

    batcher: Batcher

    def __init__(
        self,
        lengths: Floats,
        groups: Ints | None,
        options: PlanOptions,
        replicas: int,
        accumulation: int,
        *,
        mix: bool,
        rows: int | None = None,
        share: float = 1.0,
    ) -> None:
        self.lengths = lengths
        self.groups = groups
        self.options = options
        self.width, self.accumulation = replicas, accumulation
        self.matches_time = True
        maker = PartMaker(lengths, groups, options, mix=mix and options.shuffle)
        if options.batch_size is not None:
            if options.step_tokens is not None:
                self.width, self.accumulation = _batches_in_step_tokens(lengths, options, share), 1
            is_exact = rows is not None or (options.epoch_batches is not None and options.step_tokens is None)
            rows = rows or self._rows_of_batch_size(share)
            self.batcher = maker.of_batch_size(self.width, self.accumulation, rows, is_exact=is_exact)
        elif options.step_tokens is not None:
            self.accumulation = 1
            self.batcher, self.width, self.matches_time = maker.of_step_tokens(rows, share)
        else:
            self.batcher = maker.of_budget(replicas, accumulation, rows, share)
        self.rows = divide_up(self.batcher.count, self.width)
        if options.sync_groups:
            self.rows = len(self.layout().cost) // self.width

    @property
    def whole_steps(self) -> float:
        """The optimizer steps of an epoch, with a short last one counted as the fraction that it is."""
        return max(1, self.rows / self.accumulation)

    def layout(self) -> Batches:
        """The parts with no shuffling, fillers included."""
        return self._parts(None)

    def draw(self, seed: int, epoch: int) -> Steps:
        """One epoch's steps. Without shuffling they still come in one scrambled order, so any first few are fair."""
        options = self.options
        rng = shared_stream(seed, epoch) if options.shuffle else shared_stream(0, 0)
        parts = self._parts(rng if options.shuffle else None)
        rows, tiers = arrange(parts, self.lengths, options, self.width, self.accumulation, rng)
        plan = EpochPlan(
            members=parts.members,
            items=parts.members,
            bounds=parts.bounds,
            fillers=parts.fillers,
            shapes=parts.shapes,
            rows=rows,
            tiers=tiers,
            seed=seed if options.shuffle else None,
            epoch=epoch,
        )
        return Steps(plan, parts)

    def rows_of_layout(self, parts: Batches) -> Ints:
        """Which of `layout`'s parts share a row, as they do in every epoch if the rows are steady."""
        options = replace(self.options, costliest_first=False)
        return arrange(parts, self.lengths, options, self.width, self.accumulation, np.random.default_rng(0))[0]

    def _parts(self, rng: np.random.Generator | None) -> Batches:
        parts = self.batcher.draw(rng)
        return parts.with_fillers(self.lengths, self.width, for_each_group=self.options.sync_groups)

    def _rows_of_batch_size(self, share: float) -> int:
        options = self.options
        assert options.batch_size is not None
        rows = divide_up(len(self.lengths), self.width * options.batch_size)
        if options.step_tokens is not None:
            return rows
        return math.ceil((options.epoch_batches or rows) / share)


def _batches_in_step_tokens(lengths: Floats, options: PlanOptions, share: float) -> int:
    """With a `batch_size` too, a step is the number of such batches that comes nearest to `step_tokens`."""
    assert options.batch_size is not None
    batch_tokens = options.batch_size * float(both_sides(lengths).mean())
    batches = share * float(np.sum(options.step_tokens or 0)) / batch_tokens if batch_tokens else math.inf
    batches = min(batches, divide_up(len(lengths), options.batch_size))
    even = PARTS * round(batches / PARTS)
    # Full batches are never cut, so ranks that do not divide their number would be left with fillers.
    if options.has_full_batches and abs(even - batches) <= _MOST_ROUNDING * batches:
        return even
    return max(1, round(batches))
