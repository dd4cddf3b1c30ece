"""Packed batches under one budget: each costs the sum of its examples, and every epoch is packed anew."""

import numpy as np

from rankwise.planning.arrays import Floats, Ints, ascending, divide_up, run_starts, sort_exactly
from rankwise.planning.batches import Batches
from rankwise.planning.cost import budgeted_costs, example_costs, whole_costs
from rankwise.planning.filling import LARGE_PACK, first_fit, to_lightest
from rankwise.planning.options import PlanOptions
from rankwise.planning.packed_rows import fair_rows
from rankwise.planning.packs import Packs

# Filling the last 0.3% of the budget would take most of the planning time.
_SPARE = 0.003
_MOST_DISTINCT_COSTS = 2048


class PackedBatcher:
    """Finds the number of packs once. `mix=False` lets only examples of equal length trade places.

    With `count`, it makes so many packs of like time, whatever the budget.
    """

    def __init__(
        self,
        lengths: Floats,
        options: PlanOptions,
        replicas: int,
        *,
        mix: bool,
        count: int | None = None,
        least_rows: int = 0,
    ) -> None:
        order, costs = sort_exactly(example_costs(lengths, options) if count else budgeted_costs(lengths, options))
        self._order = order[::-1]
        most = options.max_tokens if count is None else costs.sum() / count + costs[-1] or 1
        self._costs, budget, self._scale = whole_costs(costs[::-1], most)
        self._budget = int(budget)
        self._limit = options.max_batch_size or len(costs)
        self._replicas = replicas
        self._mixes_lengths = options.mixes_lengths
        self._repack = mix
        self._tied_costs = self._costs  # examples that are equal here may trade places in the first packing
        self._owner = self._fewest_packs(least_rows) if count is None else self._counted_packs(count, options)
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

    def _levelled(self, count: int, rng: np.random.Generator, *, jitter: bool) -> Packs | None:
        """`count` packs of level loads, or None if some stay over budget."""
        in_bulk = len(self._costs) > LARGE_PACK * count
        owner = to_lightest(self._costs, count, self._budget, self._limit, rng if jitter else None, in_bulk=in_bulk)
        packs = Packs(self._costs, owner, self._budget)
        packs.relieve(rng)
        return None if len(packs.overfull()) else packs

    def _counted_packs(self, count: int, options: PlanOptions) -> Ints:
        """Each cost's pack among `count`, or among as few more as the limit on their examples allows."""
        examples = len(self._costs)
        if options.has_full_batches:
            count, left_over = divmod(examples, self._limit)
        else:
            count, left_over = min(max(count, divide_up(examples, self._limit)), examples), 0
        owner = np.full(examples, count)
        if count:
            dealt = self._costs[: examples - left_over]
            in_bulk = examples > LARGE_PACK * count
            owner[: len(dealt)] = to_lightest(dealt, count, self._budget, self._limit, None, in_bulk=in_bulk)
        return owner

    def _attempt(self, rows: int) -> Packs | None:
        count = min(rows * self._replicas, len(self._costs))
        return self._levelled(count, np.random.default_rng(0), jitter=False)

    def _fewest_packs(self, least_rows: int) -> Ints:
        """Each cost's pack, in a packing into whole rows that any epoch can fall back on."""
        rows = max(self._hopeful_rows(), least_rows)
        if best := self._attempt(rows):
            return best.owner()
        too_few = rows

        coarse_costs = self._coarse_costs()
        owner = first_fit(coarse_costs, self._budget, self._limit)
        rows = max(divide_up(int(owner.max()) + 1, self._replicas), least_rows)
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
