"""Chooses how examples are packed: under one budget or several, by group, and anew in each epoch or once for all."""

from dataclasses import replace

import numpy as np

from rankwise.planning.arrays import Floats, Ints, ascending, bounds_of, divide_up, sort_within_groups
from rankwise.planning.batches import Batcher, Batches
from rankwise.planning.cost import both_sides, example_costs
from rankwise.planning.groups import members_by_group
from rankwise.planning.options import PlanOptions
from rankwise.planning.packed import PackedBatcher
from rankwise.planning.packed_pairs import PairBatcher
from rankwise.planning.rebalancing import share_out
from rankwise.planning.similar import SimilarLengths


def packer_for(
    lengths: Floats,
    groups: Ints | None,
    options: PlanOptions,
    replicas: int,
    *,
    mix: bool,
    count: int | None = None,
    least_rows: int | None = None,
) -> Batcher:
    """Packs up to the budget, in at least `least_rows` rows, or with `count` into so many packs of like time."""
    if groups is not None:
        return _GroupedPacks(lengths, groups, options, replicas, mix=mix, count=count, least_rows=least_rows or 0)
    if count is None and isinstance(options.max_tokens, tuple):
        return PairBatcher(lengths, options, replicas, mix=mix, least_rows=least_rows or 0)
    return PackedBatcher(lengths, options, replicas, mix=mix, count=count, least_rows=least_rows or 0)


class SteadyPacks:
    """Packs once, by lengths that are rounded up a little, and lets like examples trade places in each epoch.

    So the most that each pack can hold is known, as it must be where steps are cut for other ranks or less memory.
    With `falling`, each pack lists its examples from the longest down, for a step that is then cut and padded.
    """

    def __init__(self, packs: Batches, similar: SimilarLengths, *, falling: bool = False) -> None:
        if falling:
            by_length = sort_within_groups(both_sides(similar.longest)[packs.members], packs.bounds)
            packs = replace(packs, members=packs.members[by_length])
        self._packs = packs
        self._similar = similar
        self.count = len(packs.cost)

    def draw(self, rng: np.random.Generator | None) -> Batches:
        """An epoch's batches, or with no `rng` always the same ones."""
        if rng is None:
            return self._packs
        return replace(self._packs, members=self._similar.trade(self._packs.members, rng))

    def worst_lengths(self) -> Floats:
        """For each place in the packs, the longest example that any epoch can put there."""
        return self._similar.longest[self._packs.members]


class _GroupedPacks:
    """Packs each group by itself."""

    def __init__(
        self,
        lengths: Floats,
        groups: Ints,
        options: PlanOptions,
        replicas: int,
        *,
        mix: bool,
        count: int | None,
        least_rows: int,
    ) -> None:
        self._members = list(members_by_group(groups))
        self._groups = groups[[members[0] for members in self._members]]
        self._times = example_costs(lengths, options)
        width = replicas if options.sync_groups else 1  # each group's packs are a multiple of this
        counts = [None] * len(self._members) if count is None else self._counts(count, width, options)
        self._packers = [
            packer_for(lengths[members], None, options, width, mix=mix, count=own_count)
            for members, own_count in zip(self._members, counts, strict=True)
        ]
        packs = sum(packer.count for packer in self._packers)
        may_halve = not (options.sync_groups or options.has_full_batches)
        rows = max(divide_up(packs, replicas), least_rows)
        self.count = min(rows * replicas, len(lengths)) if may_halve else packs

    def draw(self, rng: np.random.Generator | None) -> Batches:
        """An epoch's batches, or with no `rng` always the same ones."""
        drawn = [packer.draw(rng) for packer in self._packers]
        members = np.concatenate([own[packs.members] for own, packs in zip(self._members, drawn, strict=True)])
        sizes = np.concatenate([packs.sizes for packs in drawn])
        groups = np.repeat(self._groups, [len(packs.cost) for packs in drawn])
        while len(sizes) < self.count:  # the packs with the most examples are halved, until all rows are whole
            halved = np.sort(ascending(sizes)[::-1][: min(self.count - len(sizes), np.count_nonzero(sizes > 1))])
            halves = sizes[halved] // 2
            sizes[halved] -= halves
            sizes, groups = np.insert(sizes, halved, halves), np.insert(groups, halved, groups[halved])
        bounds = bounds_of(sizes)
        return Batches(members, bounds, np.add.reduceat(self._times[members], bounds[:-1]), groups=groups)

    def _counts(self, count: int, width: int, options: PlanOptions) -> list[int]:
        """Each group's share of `count` packs, by its time."""
        examples = np.array([len(members) for members in self._members])
        times = [float(self._times[members].sum()) for members in self._members]
        fewest_rows = -(-examples // (width * (options.max_batch_size or examples)))
        rows = share_out(fewest_rows.tolist(), divide_up(examples, width).tolist(), times, total=count // width)
        return [own * width for own in rows]
