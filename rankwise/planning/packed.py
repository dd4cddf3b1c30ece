"""Packed batches under one budget: each costs the sum of its examples, and every epoch is packed anew."""

import numpy as np

from rankwise.planning.arrays import Floats, Ints, ascending, divide_up, run_starts, sort_exactly
from rankwise.planning.batches import Batches
from rankwise.planning.cost import example_costs, whole_costs
from rankwise.planning.filling import LARGE_PACK, first_fit, to_lightest
from rankwise.planning.options import PlanOptions
from rankwise.planning.packed_rows import fair_rows
from rankwise.planning.packs import Packs

# Filling the last 0.3% of the budget would take most of the planning time.
_SPARE = 0.003
_MOST_DISTINCT_COSTS = 2048
# Checkpoints under "synced" and "fixed" resume by planning again, so any pack that could be trained on is dealt
# in the way that they were saved with.
_LARGE_SYNCED_PACK = 10_000


class PackedBatcher:
    """Finds the number of packs once. `mix=False` lets only examples of equal length trade places."""

    def __init__(self, lengths: Floats, options: PlanOptions, replicas: int, *, mix: bool) -> None:
        order, costs = sort_exactly(example_costs(lengths, options))
        self._order = order[::-1]
        self._costs, budget, self._scale = whole_costs(costs[::-1], options.max_tokens)
        self._budget = int(budget)
        self._limit = options.max_batch_size or len(costs)
        self._replicas = replicas
        self._mixes_lengths = options.mixes_lengths
        self._repack = mix
        self._tied_costs = self._costs  # examples that are equal here may trade places in the first packing
        self._owner = self._fewest_packs()
        self.count = int(self._owner.max()) + 1

    def draw(self, rng: np.random.Generator | None) -> Batches:
        """An epoch's batches, or with no `rng` always the same ones."""
        order, costs, packs = self._order, self._costs, None
        if rng is not None and self._repack:
            packs = self._levelled(self.count, rng, jitter=True)
        if rng is not None and packs is None:
            # A packing so tight that a random one fails still gets new mates, of equal length.
            ties = np.cumsum(np.diff(self._tied_costs, prepend=self._tied_costs[0]) != 0)
            shuffled = ascending(ties + rng.random(len(ties)) / 2)
            order, costs = order[shuffled], costs[shuffled]
        packs = packs or Packs(costs, self._owner, self._budget)

        short_row = self.count % self._replicas
        if self._mixes_lengths and not short_row:
            packed_costs = costs[packs.places].astype(np.float64)
            in_rows = fair_rows(packed_costs, packs.sizes, packs.work(), self._replicas).ravel()
        else:
            in_rows = ascending(packs.work())
        packs.level(in_rows[short_row:].reshape(-1, self._replicas), rng or np.random.default_rng(0))
        places, bounds = packs.contents(in_rows)
        return Batches(order[places], bounds, packs.load[in_rows] / self._scale)

    def worst_case(self) -> Batches:
        return self.draw(None)

    def _levelled(self, count: int, rng: np.random.Generator, *, jitter: bool) -> Packs | None:
        """`count` packs of level loads, or None if some stay over budget."""
        large_pack = LARGE_PACK if self._mixes_lengths else _LARGE_SYNCED_PACK
        in_bulk = len(self._costs) > large_pack * count
        owner = to_lightest(self._costs, count, self._budget, self._limit, rng if jitter else None, in_bulk=in_bulk)
        packs = Packs(self._costs, owner, self._budget)
        packs.relieve(rng)
        return None if len(packs.overfull()) else packs

    def _attempt(self, rows: int) -> Packs | None:
        count = min(rows * self._replicas, len(self._costs))
        return self._levelled(count, np.random.default_rng(0), jitter=False)

    def _fewest_packs(self) -> Ints:
        """Each cost's pack, in a packing into whole rows that any epoch can fall back on."""
        rows = self._hopeful_rows()
        if best := self._attempt(rows):
            return best.owner()
        too_few = rows

        coarse_costs = self._coarse_costs()
        owner = first_fit(coarse_costs, self._budget, self._limit)
        rows = divide_up(int(owner.max()) + 1, self._replicas)
        best = self._attempt(rows)
        if not best:
            self._repack = False
            self._tied_costs = coarse_costs
            return _split_into(owner, min(rows * self._replicas, len(owner)))

        while rows - too_few > max(1, rows * _SPARE):
            middle = too_few + max(1, (rows - too_few) // 4)
            if tighter := self._attempt(middle):
                best, rows = tighter, middle
            else:
                too_few = middle
        return best.owner()

    def _hopeful_rows(self) -> int:
        """The fewest rows that are worth a try."""
        filled = np.minimum(self._costs, self._budget).sum(dtype=np.float64) / self._budget
        over_half = int(np.sum(2 * self._costs > self._budget))
        least = max(over_half, divide_up(len(self._costs), self._limit), int(np.ceil(filled)))
        return max(divide_up(least, self._replicas), int(filled * (1 + _SPARE) / self._replicas))

    def _coarse_costs(self) -> Ints:
        """Costs rounded up to a few thousand values, which bounds the work of `first_fit`."""
        starts = run_starts(self._costs)
        if len(starts) > _MOST_DISTINCT_COSTS:
            starts = run_starts(np.ceil(self._costs * (_MOST_DISTINCT_COSTS / self._budget)))
        return np.repeat(self._costs[starts], np.diff(starts, append=len(self._costs)))


def _split_into(owner: Ints, count: int) -> Ints:
    """Moves the shortest examples that share a pack to packs of their own, until there are `count`."""
    _, firsts = np.unique(owner, return_index=True)
    sharing = np.delete(np.arange(len(owner)), firsts)
    new_packs = np.arange(owner.max() + 1, count)
    owner[sharing[len(sharing) - len(new_packs) :]] = new_packs
    return owner
