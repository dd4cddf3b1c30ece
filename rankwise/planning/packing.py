"""Packed batches: each costs the sum of its examples, and every epoch is packed anew."""

import numpy as np

from rankwise.planning.arrays import Floats, Ints, ascending, run_starts, sort_exactly
from rankwise.planning.batches import Batches
from rankwise.planning.bins import Bins
from rankwise.planning.cost import example_costs
from rankwise.planning.dealing import first_fit, to_lightest
from rankwise.planning.evening import whole_steps
from rankwise.planning.options import PlanOptions

# Filling the last 0.3% of the budget would take most of the planning time.
_SPARE = 0.003
_MOST_KINDS = 2048


class PackedLayout:
    def __init__(self, lengths: Floats, options: PlanOptions, replicas: int, mix: bool) -> None:
        order, costs = sort_exactly(example_costs(lengths, options))
        self._order = order[::-1]
        # Whole numbers add up exactly, so no order of summing takes a batch past the budget.
        self._scale = 2.0 ** (36 - np.frexp(options.max_tokens)[1])
        self._budget = int(np.asarray(options.max_tokens) * self._scale)
        self._costs = np.ceil(np.minimum(costs[::-1] * self._scale, self._budget + 1)).astype(np.int64)
        self._limit = options.max_batch_size or len(costs)
        self._replicas, self._repack, self._ties = replicas, mix, self._costs
        self._owner = self._fewest_bins()
        self.count = int(self._owner.max()) + 1

    def _levelled(self, count: int, rng: np.random.Generator, jitter: bool = False) -> Bins | None:
        owner = to_lightest(self._costs, count, self._budget, self._limit, rng if jitter else None)
        bins = Bins(self._costs, owner, self._budget)
        bins.relieve(rng)
        return None if len(bins.overfull()) else bins

    def _fewest_bins(self) -> Ints:
        """A packing into whole steps that any epoch can fall back on."""
        examples, replicas = len(self._costs), self._replicas

        def attempt(steps: int) -> Bins | None:
            return self._levelled(min(steps * replicas, examples), np.random.default_rng(0))

        filled = np.minimum(self._costs, self._budget).sum(dtype=np.float64) / self._budget
        least = max(int(np.sum(2 * self._costs > self._budget)), -(-examples // self._limit), int(np.ceil(filled)))
        steps = max(whole_steps(least, replicas), int(filled * (1 + _SPARE) / replicas))
        if best := attempt(steps):
            return best.owner()
        failed, coarse = steps, self._coarse_costs()
        owner = first_fit(coarse, self._budget, self._limit)
        steps = whole_steps(int(owner.max()) + 1, replicas)
        if not (best := attempt(steps)):
            self._repack, self._ties = False, coarse
            return _split_into(owner, min(steps * replicas, examples))
        while steps - failed > max(1, steps * _SPARE):
            middle = failed + max(1, (steps - failed) // 4)
            if tighter := attempt(middle):
                best, steps = tighter, middle
            else:
                failed = middle
        return best.owner()

    def _coarse_costs(self) -> Ints:
        """Costs rounded up to a few thousand values, which bounds the work of `first_fit`."""
        starts = run_starts(self._costs)
        if len(starts) > _MOST_KINDS:
            starts = run_starts(np.ceil(self._costs * (_MOST_KINDS / self._budget)))
        return np.repeat(self._costs[starts], np.diff(starts, append=len(self._costs)))

    def draw(self, rng: np.random.Generator | None) -> Batches:
        order, costs, bins = self._order, self._costs, None
        if rng is not None and self._repack:
            bins = self._levelled(self.count, rng, jitter=True)
        if rng is not None and bins is None:
            # A packing so tight that a random one fails still gets new mates, of equal length.
            kind = np.cumsum(np.diff(self._ties, prepend=self._ties[0]) != 0)
            shuffled = ascending(kind + rng.random(len(kind)) / 2)
            order, costs = order[shuffled], costs[shuffled]
        bins = bins or Bins(costs, self._owner, self._budget)
        places, bounds, loads = bins.in_steps(self._replicas, rng or np.random.default_rng(0))
        return Batches(order[places], bounds, loads / self._scale)

    def worst_case(self) -> Batches:
        return self.draw(None)


def _split_into(owner: Ints, count: int) -> Ints:
    """Moves the shortest examples that share a bin to bins of their own, until there are `count`."""
    sharing = np.delete(np.arange(len(owner)), np.unique(owner, return_index=True)[1])
    fresh = np.arange(owner.max() + 1, count)
    owner[sharing[len(sharing) - len(fresh) :]] = fresh
    return owner
