"""Padded batches: their sizes are cut once, and their members are drawn anew each epoch."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from rankwise.planning.arrays import Floats, Ints
from rankwise.planning.batches import Batches
from rankwise.planning.evening import bounds_by_rung, even_bounds
from rankwise.planning.ladder import build_ladder
from rankwise.planning.mixing import MOST_MATES_AGAIN, draw_members, expected_mates_again, free_reach, mixing_reach
from rankwise.planning.options import FixedShapes, PlanOptions

_FEW_LENGTHS = 64


class PaddedBatcher:
    def __init__(self, lengths: Floats, options: PlanOptions, replicas: int, mix: bool) -> None:
        self._fixed_shapes = isinstance(options.buckets, FixedShapes)
        self._cut(lengths, options, replicas, mix, strips=True)
        if self.count % replicas and (mix or lengths.ndim == 2):
            # Fewer batches may do without fillers.
            self._cut(lengths, options, replicas, mix=False, strips=False)

    def _cut(self, lengths: Floats, options: PlanOptions, replicas: int, mix: bool, strips: bool) -> None:
        ladder = self._ladder = build_ladder(lengths, options, strips)
        automatic = options.buckets is None
        synced = automatic and not options.mixes_lengths

        def cut(reach: Ints, tails: Sequence[int] = ()) -> tuple[Ints, Ints]:
            bounds = even_bounds(ladder.reaching(reach), replicas, synced, tails)
            reach = reach[ladder.rung_of(bounds)]
            if options.shuffle and synced and replicas > 1:
                reach = free_reach(ladder, np.diff(bounds), reach, replicas)
            return bounds, reach

        # Per-rank order swaps batches of one cost, so there the whole epoch shares the spare room.
        tails = (32 if synced else len(lengths), 2, 1) if automatic else (1,)
        reach = mixing_reach(ladder, cut) if mix and automatic else np.arange(len(ladder.stops))
        self._bounds, self._reach = cut(reach, tails)
        # The search leaves evening out aside, which is quicker and seldom undoes the mixing.
        poorly_mixed = mix and automatic and expected_mates_again(ladder, self._bounds, self._reach) > MOST_MATES_AGAIN
        if poorly_mixed and expected_mates_again(ladder, *cut(reach)) <= MOST_MATES_AGAIN:
            self._bounds, self._reach = cut(mixing_reach(ladder, partial(cut, tails=tails)), tails)
        if synced and len(ladder.stops) <= _FEW_LENGTHS:
            self._try_by_rung(replicas, mix)
        self._sizes = np.diff(self._bounds)
        self.count = len(self._sizes)

    def _try_by_rung(self, replicas: int, mix: bool) -> None:
        """With only a few distinct lengths, all padding is in the batches that straddle two of them."""
        ladder = self._ladder

        def paid(bounds: Ints, reach: Ints) -> float:
            return float((np.diff(bounds) * ladder.cost[reach]).reshape(-1, replicas).max(axis=1).sum())

        bounds = bounds_by_rung(ladder, replicas)
        reach = ladder.rung_of(bounds)
        if len(reach) % replicas or len(self._reach) % replicas or len(reach) > len(self._reach) * 1.003:
            return
        mixed = not mix or expected_mates_again(ladder, bounds, reach) <= MOST_MATES_AGAIN
        if mixed and paid(bounds, reach) < paid(self._bounds, self._reach):
            self._bounds, self._reach = bounds, reach

    def draw(self, rng: np.random.Generator | None) -> Batches:
        ladder, reach = self._ladder, self._reach
        members = ladder.order if rng is None else draw_members(ladder, self._bounds, reach, rng)
        if not self._fixed_shapes:
            return Batches(members, self._bounds, self._sizes * ladder.cost[reach], ladder.longest[reach])
        shapes = np.stack([ladder.limit, ladder.longest.astype(np.int64)], axis=1)[reach]
        return Batches(members, self._bounds, shapes[:, 0] * ladder.cost[reach], ladder.longest[reach], shapes)

    def worst_case(self) -> Batches:
        """Every batch as the longest examples that any epoch can give it. Batches overlap."""
        batches = self.draw(None)
        shift: Ints = self._ladder.stops[self._reach] - self._bounds[1:]
        members = batches.members[np.arange(len(batches.members)) + np.repeat(shift, self._sizes)]
        return Batches(members, batches.bounds, batches.cost, batches.longest, batches.shapes)
