"""Chooses the examples of each optimizer step from `step_tokens`, with no regard to ranks or `max_tokens`.

A step is made of a few parts, which are planned as if they were the batches of so many ranks. Each part is tight in
length, so the step can later be split into batches that pad little. The parts of a step, and the longest example
that each place in them can hold, are the same in every epoch. That is what makes one accumulation safe for all.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rankwise.planning.arrays import Floats, Ints, bounds_of, divide_up, ranges, sort_within_groups
from rankwise.planning.batches import Batches
from rankwise.planning.cost import both_sides, budgeted_costs, over_budget, padded_lengths, size_limits
from rankwise.planning.options import Buckets, FixedShapes, PlanOptions
from rankwise.planning.ordering import arrange
from rankwise.planning.padded import PaddedBatcher
from rankwise.planning.rows import batcher_for, epoch_stream
from rankwise.planning.similar import SimilarLengths
from rankwise.planning.splitting import fewest_batches

# Eight lengths make a fair step, and eight parts split evenly over the usual numbers of ranks.
_PARTS = 8
# Parts that hold only an example or two can leave much of a step empty. Then there are fewer parts.
_LEAST_FILL = 0.85


@dataclass(frozen=True)
class Steps:
    """Optimizer step `i` holds `members[bounds[i]:bounds[i + 1]]`, part after part."""

    members: Ints
    bounds: Ints

    def sample(self, count: int) -> "Steps":
        """At most `count` of the steps, from all over the epoch."""
        sizes = np.diff(self.bounds)
        chosen = np.unique(np.linspace(0, len(sizes) - 1, count).astype(np.int64))
        return Steps(self.members[ranges(self.bounds[chosen], sizes[chosen])], bounds_of(sizes[chosen]))


@dataclass(frozen=True)
class _Parts:
    """The parts of all steps. Each of their places holds a new example in every epoch."""

    batches: Batches  # with no fillers
    options: PlanOptions  # under which a part is a batch
    each_step: int
    worst_lengths: Floats  # for each place; no epoch's part is longer, example for example
    draw: Callable[[np.random.Generator], Ints]  # the example in each place


class TokenSteps:
    """The optimizer steps under `options.step_tokens`. An example that is over it has a step of its own."""

    def __init__(self, lengths: Floats, options: PlanOptions, *, mix: bool) -> None:
        self._lengths = lengths
        self._options = options
        each_step = 0 if options.packed else _padded_part_count(lengths, options)
        # A step too small for tight parts is a sample of all lengths, packed up to its budget.
        is_sample = each_step < _PARTS and options.mixes_lengths and options.buckets is None
        if options.packed or is_sample:
            self._parts = _packed_parts(lengths, options)
        else:
            self._parts = _padded_parts(lengths, options, each_step, mix=mix and options.shuffle)
        self.parts = self._parts.each_step
        self.count = divide_up(len(self._parts.batches.cost), self.parts)
        self.whole_steps = float(self.count)

    def draw(self, seed: int, epoch: int) -> Steps:
        rng = epoch_stream(self._options, seed, epoch)
        places, bounds = self._places(rng)
        members = self._parts.draw(rng) if self._options.shuffle else self._parts.batches.members
        return Steps(members[places], bounds)

    def most_batches(self, longest: Floats, options: PlanOptions, edges: Floats | None) -> int:
        """The batches that any step of any epoch can be split into, if no example is longer than `longest`."""
        places, bounds = self._places(np.random.default_rng(0))
        worst = np.minimum(self._parts.worst_lengths[places], longest)
        return int(fewest_batches(worst, bounds, options, edges).max())

    def _places(self, rng: np.random.Generator) -> tuple[Ints, Ints]:
        """The places in the parts, step by step in an epoch's order, and where each step's begin."""
        parts = self._parts.batches.with_fillers(self._lengths, self.parts)
        rows, _ = arrange(parts, self._lengths, self._parts.options, replicas=self.parts, accumulation=1, rng=rng)
        # A step's parts come in one order in every epoch, from the longest down if they are padded.
        ids = np.sort(rows, axis=1).ravel()
        step_bounds = np.arange(0, len(ids) + 1, self.parts)
        if parts.longest is not None:
            ids = ids[sort_within_groups(both_sides(parts.longest)[ids], step_bounds)]
        sizes = np.where(ids < parts.fillers, 0, parts.sizes[ids])
        places = ranges(parts.bounds[ids] - parts.fillers, sizes)  # each filler took one place
        return places, bounds_of(sizes)[step_bounds]


def _padded_parts(lengths: Floats, options: PlanOptions, each_step: int, *, mix: bool) -> _Parts:
    part_options = _part_options(lengths, options, each_step)
    batcher = PaddedBatcher(lengths, part_options, each_step, mix=mix)
    return _Parts(
        batches=batcher.draw(None),
        options=part_options,
        each_step=each_step,
        worst_lengths=batcher.worst_lengths(lengths),
        draw=partial(_drawn_members, batcher),
    )


def _packed_parts(lengths: Floats, options: PlanOptions) -> _Parts:
    """Packs once, by lengths that are rounded up a little, so that like examples can trade places in any epoch."""
    similar = SimilarLengths(lengths)
    rounded = similar.longest
    for each_step in (_PARTS, 1) if options.packed else (1,):
        part_options = replace(_part_options(rounded, options, each_step), packed=True)
        if each_step > 1 and over_budget(rounded, part_options).any():
            continue
        packs = batcher_for(rounded, part_options, each_step, mix=False).draw(None)
        # The packs that round the epoch up to whole steps say nothing of how well the examples fit.
        needed = max(1, len(packs.cost) - each_step)
        if _total_share(rounded, part_options) >= _LEAST_FILL * needed:
            break

    if not options.packed:
        by_length = sort_within_groups(both_sides(rounded)[packs.members], packs.bounds)
        packs = replace(packs, members=packs.members[by_length])
    return _Parts(
        batches=packs,
        options=part_options,
        each_step=each_step,
        worst_lengths=rounded[packs.members],
        draw=partial(similar.trade, packs.members),
    )


def _drawn_members(batcher: PaddedBatcher, rng: np.random.Generator) -> Ints:
    return batcher.draw(rng).members


def _part_options(lengths: Floats, options: PlanOptions, parts: int) -> PlanOptions:
    """The options under which a batch is one part of a step. What limits a real batch has no say here."""
    budget = (np.asarray(options.step_tokens) / parts).tolist()
    options = replace(options, max_tokens=budget, step_tokens=None, max_batch_size=None)
    if isinstance(options.buckets, Buckets):
        return replace(options, buckets=Buckets(options.buckets.edges))
    if isinstance(options.buckets, FixedShapes):
        longest = padded_lengths(lengths.max(keepdims=True), options)
        if size_limits(longest, options)[0] < options.buckets.batch_multiple:
            return replace(options, buckets=replace(options.buckets, batch_multiple=1))
    return options


def _padded_part_count(lengths: Floats, options: PlanOptions) -> int:
    """The most padded parts, up to eight, that each hold any example and together nearly fill a step."""
    sample = padded_lengths(lengths[:: max(1, len(lengths) // 10_000)], options)
    for parts in range(_PARTS, 1, -1):
        part_options = _part_options(lengths, options, parts)
        needed = np.sum(1 / size_limits(sample, part_options))
        is_full = _total_share(sample, part_options) >= _LEAST_FILL * needed
        if is_full and not over_budget(lengths, part_options).any():
            return parts
    return 1


def _total_share(lengths: Floats, options: PlanOptions) -> float:
    """How many budgets the examples come to, on the side where that is most."""
    return float(np.max(budgeted_costs(lengths, options).sum(axis=0) / np.asarray(options.max_tokens)))
