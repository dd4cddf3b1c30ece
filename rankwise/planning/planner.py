"""Joins the steps: choose the items, lay out batches once, then draw and deal them for each epoch."""

import numpy as np

from rankwise.planning.arrays import Bools, Floats, Ints, index_type
from rankwise.planning.batches import Batches
from rankwise.planning.cost import both_sides, over_budget, oversize_error
from rankwise.planning.evening import whole_steps
from rankwise.planning.lengths import show
from rankwise.planning.options import Buckets, PlanOptions
from rankwise.planning.ordering import arrange, costliest
from rankwise.planning.packing import PackedLayout
from rankwise.planning.padded import PaddedLayout
from rankwise.planning.plan import EpochPlan
from rankwise.planning.seeds import shared_stream


def check_lengths(lengths: Floats, options: PlanOptions) -> None:
    """Raises if these options cannot batch these lengths, on any number of ranks."""
    over = over_budget(lengths, options)
    if over.any() and (options.oversize == "error" or (options.oversize == "drop" and over.all())):
        raise oversize_error(lengths, over, options)
    if options.buckets is not None and lengths.ndim == 2:
        raise ValueError("buckets sets edges on one length, but lengths has two columns. Give one, or their sum.")
    if isinstance(options.buckets, Buckets):
        outside = (lengths > options.buckets.edges[-1]) & ~(over & (options.oversize == "drop"))
        for index in np.flatnonzero(outside)[:1]:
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
    """Plans epochs of `steps` steps each, for all ranks at once and with no communication.

    `lengths` comes from `as_lengths`. Items marked in `done` are left out. `mix=False` spends no padding on
    new batch-mates, for data that is planned only once.
    """

    def __init__(
        self,
        lengths: Floats,
        options: PlanOptions,
        replicas: int,
        done: Bools | None = None,
        mix: bool = True,
    ) -> None:
        if len(lengths):
            check_lengths(lengths, options)
        self._options, self._replicas = options, replicas
        self._examples = item_examples(lengths, options)
        lengths = lengths if self._examples is None else lengths[self._examples]
        self.items = len(lengths)
        if options.oversize == "drop" and len(lengths):
            done = over_budget(lengths, options) | (False if done is None else done)
        self._items = None if done is None else np.flatnonzero(~done).astype(index_type(len(lengths)))
        self._lengths = lengths if self._items is None else lengths[self._items]
        layout = PackedLayout if options.packed else PaddedLayout
        self._layout = layout(self._lengths, options, replicas, mix and options.shuffle) if len(self._lengths) else None
        self.steps = whole_steps(self._layout.count, replicas) if self._layout else 0

    def plan(self, seed: int, epoch: int) -> EpochPlan:
        if self._layout is None:
            none = np.zeros(0, dtype=np.int64)
            rows = none.reshape(0, self._replicas)
            return EpochPlan(none, none, np.zeros(1, dtype=np.int64), 0, None, rows, none, None, epoch)
        shuffle = self._options.shuffle
        # Without shuffling the steps still come in one scrambled order, so that any first few are a fair sample.
        rng = shared_stream(seed, epoch) if shuffle else shared_stream(0, 0)
        fillers = -self._layout.count % self._replicas
        batches = self._with_fillers(self._layout.draw(rng if shuffle else None), fillers)
        rows, tiers = arrange(batches, self._lengths, fillers, self._options, self._replicas, rng)
        items, members = self._identify(batches.members)
        return EpochPlan(
            members,
            items,
            batches.bounds,
            fillers,
            batches.shapes,
            rows,
            tiers,
            seed if shuffle else None,
            epoch,
        )

    def worst_batches(self) -> tuple[list[tuple[list[int], tuple[int, ...] | None]], float]:
        """The few batches most likely to run out of memory in any epoch, with their fixed shapes, and the top cost."""
        if self._layout is None:
            return [], 0
        batches = self._layout.worst_case()
        members, bounds, shapes = self._identify(batches.members)[1], batches.bounds, batches.shapes
        return [
            (members[bounds[i] : bounds[i + 1]].tolist(), None if shapes is None else tuple(shapes[i].tolist()))
            for i in costliest(batches, self._lengths)
        ], float(batches.cost.max())

    def _identify(self, places: Ints) -> tuple[Ints, Ints]:
        items = places if self._items is None else self._items[places]
        return items, items if self._examples is None else self._examples[items]

    def _with_fillers(self, batches: Batches, fillers: int) -> Batches:
        """Puts copies of the shortest example's batch first. Fillers are needed only when each batch is one."""
        if not fillers:
            return batches
        shortest = both_sides(self._lengths[batches.members]).argmin()
        source = np.concatenate([np.full(fillers, shortest), np.arange(len(batches.cost))])
        shapes = None if batches.shapes is None else batches.shapes[source]
        return Batches(batches.members[source], np.arange(len(source) + 1), batches.cost[source], shapes)
