"""Padded batches: their sizes are cut once, and their members are drawn anew each epoch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from rankwise.planning.arrays import Floats, Ints, ranges
from rankwise.planning.batches import Batches
from rankwise.planning.length_bins import sort_into_bins
from rankwise.planning.matching import matched_bounds
from rankwise.planning.mixing import (
    MATES_AGAIN,
    MOST_MATES_AGAIN,
    DrawWindows,
    cheapest_mixing,
    draw_members,
    expected_mates_again,
    widen_for_free,
)
from rankwise.planning.options import FixedShapes, PlanOptions
from rankwise.planning.rebalancing import balanced_bounds, bounds_by_bin
from rankwise.planning.strata import Strata

_FEW_LENGTHS = 64
_FEW_ROWS = 100
_ROWS_THAT_SHARE_SPARE_ROOM = 32
_HOPEFUL_GOALS = (MATES_AGAIN, 0.12, 0.1)  # for mates again, as a hopeful cut mixes more than the final one


class PaddedBatcher:
    """Cuts the batches once. `mix=False` spends no padding on new batch-mates."""

    def __init__(self, lengths: Floats, options: PlanOptions, replicas: int, *, mix: bool) -> None:
        self._options = options
        self._replicas = replicas
        self._is_automatic = options.buckets is None
        self._is_synced = self._is_automatic and not options.mixes_lengths  # neighbours in length share a row

        self._bins = sort_into_bins(lengths, options)
        self._windows = self._mixed_cut() if mix and self._is_automatic else self._tight_cut()
        if self.count % replicas and (mix or lengths.ndim == 2):
            # Fewer batches may do without fillers.
            self._bins = sort_into_bins(lengths, options, strips=False)
            self._windows = self._tight_cut()

    @property
    def count(self) -> int:
        return len(self._windows.top_bins)

    def draw(self, rng: np.random.Generator | None) -> Batches:
        """An epoch's batches, or with no `rng` always the same ones."""
        bins, windows = self._bins, self._windows
        members = bins.order
        if rng is not None:
            members = draw_members(bins, windows, rng, quick=self._options.order == "stratified")
        longest = bins.longest[windows.top_bins]
        rows, shapes = windows.sizes, None
        if isinstance(self._options.buckets, FixedShapes):
            rows = bins.limit[windows.top_bins]
            shapes = np.stack([rows, longest.astype(np.int64)], axis=1)
        return Batches(members, windows.bounds, rows * bins.cost[windows.top_bins], longest, shapes)

    def worst_case(self) -> Batches:
        """Every batch as the longest examples that any epoch can give it. Batches overlap."""
        sizes = self._windows.sizes
        window_stops = self._bins.stops[self._windows.top_bins]
        return replace(self.draw(None), members=self._bins.order[ranges(window_stops - sizes, sizes)])

    def worst_lengths(self, lengths: Floats) -> Floats:
        """For each place in the batches, a length. No epoch's batch is longer, example for example once sorted."""
        if lengths.ndim == 1:
            return lengths[self.worst_case().members]
        return np.repeat(self._bins.longest[self._windows.top_bins], self._windows.sizes, axis=0)

    def _tight_cut(self) -> DrawWindows:
        windows = self._final_cut(np.arange(len(self._bins.stops)))
        return self._or_by_bin(windows, mix=False)

    def _mixed_cut(self) -> DrawWindows:
        bins = self._bins
        # A lone rank waits for no one, so nothing is free for it. Two-sided batches would change strata.
        can_mix_for_free = self._options.mixes_lengths and self._replicas > 1 and bins.longest.ndim == 1
        if can_mix_for_free:
            for windows in self._cuts_that_mix_for_free():
                if self._mixes_well(windows):
                    return windows

        top_bins = cheapest_mixing(bins, self._trial_cut)
        windows = self._final_cut(top_bins)
        # The search leaves the spare room where it falls, which is quicker and seldom undoes the mixing.
        if not self._mixes_well(windows) and self._mixes_well(self._trial_cut(top_bins)):
            windows = self._final_cut(cheapest_mixing(bins, self._final_cut))
        return self._or_by_bin(windows, mix=True)

    def _cuts_that_mix_for_free(self) -> Iterator[DrawWindows]:
        """Cuts that mix by using the room that batches have below their row's cost, from the cheapest up."""
        bins = self._bins
        if expected_mates_again(bins, self._trial_cut(np.arange(len(bins.stops)))) <= MATES_AGAIN:
            yield self._tight_cut()
        for goal in _HOPEFUL_GOALS:
            yield self._widened(self._final_cut(cheapest_mixing(bins, self._hopeful_cut, goal)))

    def _trial_cut(self, top_bins: Ints) -> DrawWindows:
        return self._cut(top_bins, shared_by=())

    def _hopeful_cut(self, top_bins: Ints) -> DrawWindows:
        """A trial in which every row is taken to cost the whole budget, so that a batch under it mixes for free."""
        windows = self._trial_cut(top_bins)
        return widen_for_free(self._bins, windows, np.full(len(windows.top_bins), np.inf))

    def _final_cut(self, top_bins: Ints) -> DrawWindows:
        if not self._is_automatic:
            return self._cut(top_bins, shared_by=(1,))
        is_alone = self._replicas == 1 and self._options.order == "stratified"
        if self._is_synced or is_alone:
            return self._cut(top_bins, shared_by=(_ROWS_THAT_SHARE_SPARE_ROOM, 2, 1))

        # Batches of any lengths meet in a row. They are matched stratum by stratum, or else all cut to one cost.
        cuts = []
        bounds = matched_bounds(self._bins.padded_to(top_bins), self._replicas)
        if bounds is not None:
            cuts.append(DrawWindows(bounds, top_bins[self._bins.highest_in(bounds)]))
        if bounds is None or len(bounds) < _FEW_ROWS * self._replicas:
            cuts.append(self._cut(top_bins, shared_by=(len(self._bins.order), 2, 1)))
        return min(cuts, key=self._paid) if len(cuts) > 1 else cuts[0]

    def _cut(self, top_bins: Ints, *, shared_by: Sequence[int]) -> DrawWindows:
        padded_bins = self._bins.padded_to(top_bins)
        bounds = balanced_bounds(padded_bins, self._replicas, match_neighbours=self._is_synced, shared_by=shared_by)
        windows = DrawWindows(bounds, top_bins[self._bins.highest_in(bounds)])
        return self._widened(windows) if self._is_synced and self._replicas > 1 else windows

    def _widened(self, windows: DrawWindows) -> DrawWindows:
        if not self._options.shuffle:
            return windows
        costs, rows = self._costs(windows), self._rows(windows)
        row_costs = np.empty_like(costs)
        row_costs[rows] = costs[rows].max(axis=1, keepdims=True)
        return widen_for_free(self._bins, windows, row_costs)

    def _or_by_bin(self, windows: DrawWindows, *, mix: bool) -> DrawWindows:
        """With only a few distinct lengths, all padding is in the batches that straddle two of them."""
        if not self._is_synced or len(self._bins.stops) > _FEW_LENGTHS:
            return windows
        bounds = bounds_by_bin(self._bins, self._replicas)
        by_bin = DrawWindows(bounds, self._bins.highest_in(bounds))
        is_better = self._is_cheaper(by_bin, windows) and (not mix or self._mixes_well(by_bin))
        return by_bin if is_better else windows

    def _mixes_well(self, windows: DrawWindows) -> bool:
        return expected_mates_again(self._bins, windows) <= MOST_MATES_AGAIN

    def _is_cheaper(self, new: DrawWindows, old: DrawWindows) -> bool:
        """Whether ranks pay less for `new`, with no fillers and hardly more rows."""
        new_count, old_count = len(new.top_bins), len(old.top_bins)
        if new_count % self._replicas or old_count % self._replicas or new_count > old_count * 1.003:
            return False
        return self._paid(new) < self._paid(old)

    def _paid(self, windows: DrawWindows) -> float:
        """What each rank spends in an epoch, waiting included. The batches must divide by the ranks."""
        return float(self._costs(windows)[self._rows(windows)].max(axis=1).sum())

    def _costs(self, windows: DrawWindows) -> Floats:
        return windows.sizes * self._bins.cost[windows.top_bins]

    def _rows(self, windows: DrawWindows) -> Ints:
        """The batches that will share each row. The first batch stands in for any fillers."""
        count = len(windows.top_bins)
        fillers = -count % self._replicas
        if self._is_synced or fillers:
            return np.maximum(np.arange(-fillers, count), 0).reshape(-1, self._replicas)
        strata = Strata.spanning(count // self._replicas, self._replicas)
        return np.concatenate(strata.deal(self._bins.longest[windows.top_bins], self._costs(windows), windows.sizes))
