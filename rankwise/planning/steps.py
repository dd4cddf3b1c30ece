"""Chooses the examples of each optimizer step from `step_tokens`, with no regard to ranks or `max_tokens`.

A step is made of a few parts, which are planned as if they were the batches of so many ranks. Each part is tight in
length, so the step can later be split into batches that pad little. The parts of a step, and the longest example
that each place in them can hold, are the same in every epoch. That is what makes one accumulation safe for all.
"""

from dataclasses import dataclass, replace

import numpy as np

from rankwise.planning.arrays import Floats, Ints, bounds_of, ranges, sort_within_groups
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


class TokenSteps:
    """The optimizer steps under `options.step_tokens`. An example that is over it has a step of its own."""

    def __init__(self, lengths: Floats, options: PlanOptions, *, mix: bool) -> None:
        self._lengths = lengths
        self._options = options
        self._similar: SimilarLengths | None = None
        self.parts = _part_count(lengths, options)
        # A step too small for tight parts is a sample of all lengths, packed up to its budget.
        is_sample = self.parts < _PARTS and options.mixes_lengths and options.buckets is None
        if options.packed or is_sample:
            self._pack_parts()
        else:
            self._pad_parts(mix=mix)
        self.count = len(self._parts.cost) // self.parts
        self.whole_steps = float(self.count)

    def draw(self, seed: int, epoch: int) -> Steps:
        rng = epoch_stream(self._options, seed, epoch)
        places, bounds = self._places(rng)
        if not self._options.shuffle:
            members = self._parts.members[self._first_place :]
        elif self._similar is not None:
            members = self._similar.trade(rng)[self._parts.members[self._first_place :]]
        else:
            members = self._batcher.draw(rng).members
        return Steps(members[places], bounds)

    def most_batches(self, longest: Floats, options: PlanOptions, edges: Floats | None) -> int:
        """The batches that any step of any epoch can be split into, if no example is longer than `longest`."""
        places, bounds = self._places(np.random.default_rng(0))
        worst = np.minimum(self._longest[places], longest)
        return int(fewest_batches(worst, bounds, options, edges).max())

    @property
    def _first_place(self) -> int:
        return int(self._parts.bounds[self._parts.fillers])

    def _pad_parts(self, *, mix: bool) -> None:
        self._part_options = _part_options(self._lengths, self._options, self.parts)
        self._batcher = PaddedBatcher(self._lengths, self._part_options, self.parts, mix=mix and self._options.shuffle)
        self._longest = self._batcher.worst_lengths(self._lengths)
        self._parts = self._batcher.draw(None).with_fillers(self._lengths, self.parts)

    def _pack_parts(self) -> None:
        self._similar = SimilarLengths(self._lengths)
        longest = self._similar.longest
        parts = self._packed(longest, _PARTS) if self._options.packed else None
        self.parts = 1 if parts is None else _PARTS
        parts = parts or self._packed(longest, 1)
        assert parts is not None
        if not self._options.packed:
            by_length = sort_within_groups(both_sides(longest)[parts.members], parts.bounds)
            parts = replace(parts, members=parts.members[by_length])
        self._longest = longest[parts.members]
        self._parts = parts.with_fillers(self._lengths, self.parts)

    def _packed(self, lengths: Floats, parts: int) -> Batches | None:
        """The packed parts, or None if steps of so many parts would be over their budget or far under it."""
        options = self._part_options = replace(_part_options(lengths, self._options, parts), packed=True)
        if parts > 1 and over_budget(lengths, options).any():
            return None
        packs = batcher_for(lengths, options, parts, mix=False).draw(None)
        # The packs that round the epoch up to whole steps say nothing of how well the examples fit.
        needed = max(1, len(packs.cost) - parts)
        if parts > 1 and _total_share(lengths, options) < _LEAST_FILL * needed:
            return None
        return packs

    def _places(self, rng: np.random.Generator) -> tuple[Ints, Ints]:
        """The places in the parts, step by step in an epoch's order, and where each step's begin."""
        parts = self._parts
        rows, _ = arrange(parts, self._lengths, self._part_options, self.parts, 1, rng)
        ids = np.sort(rows, axis=1).ravel()
        if parts.longest is not None:
            row_bounds = np.arange(0, rows.size + 1, self.parts)
            ids = ids[sort_within_groups(both_sides(parts.longest)[ids], row_bounds)]
        sizes = np.where(ids < parts.fillers, 0, parts.sizes[ids])
        places = ranges(parts.bounds[ids] - self._first_place, sizes)
        return places, bounds_of(sizes.reshape(rows.shape).sum(axis=1))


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


def _part_count(lengths: Floats, options: PlanOptions) -> int:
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
