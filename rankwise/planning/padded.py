"""Padded batches: their sizes are cut once, and their members are drawn anew each epoch."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rankwise.planning.arrays import Floats, Ints, ranges, run_starts
from rankwise.planning.batches import Batches
from rankwise.planning.length_bins import sort_into_bins
from rankwise.planning.matching import matched_bounds
from rankwise.planning.mixing import (
    MOST_MATES_AGAIN,
    Windows,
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
_MOST_MATES_AGAIN_FOR_FREE = 0.143
_ROWS_THAT_SHARE_SPARE_ROOM = 32


class PaddedBatcher:
    """Cuts the batches once. `mix=False` spends no padding on new batch-mates."""

    def __init__(self, lengths: Floats, options: PlanOptions, replicas: int, *, mix: bool) -> None:
        self._options = options
        self._replicas = replicas
        self._is_automatic = options.buckets is None
        self._is_synced = self._is_automatic and not options.mixes_lengths
        # A lone rank waits for no one, so nothing is free for it. Two-sided batches would change strata.
        is_stratified = self._is_automatic and options.mixes_lengths
        self._widens_in_strata = is_stratified and mix and replicas > 1 and lengths.ndim == 1

        self._bins = sort_into_bins(lengths, options)
        self._windows = self._best_cut(mix=mix and self._is_automatic)
        if self.count % replicas and (mix or lengths.ndim == 2):
            # Fewer batches may do without fillers.
            self._bins = sort_into_bins(lengths, options, strips=False)
            self._windows = self._best_cut(mix=False)

    @property
    def count(self) -> int:
        return len(self._windows.top_bins)

    def draw(self, rng: np.random.Generator | None) -> Batches:
        """An epoch's batches, or with no `rng` always the same ones."""
        bins, windows = self._bins, self._windows
        members = bins.order if rng is None else draw_members(bins, windows, rng)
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

    def _best_cut(self, *, mix: bool) -> Windows:
        own_bins = np.arange(len(self._bins.stops))
        if self._widens_in_strata and mix:
            # A batch that falls short of the budget can draw longer examples for free, if its row costs as much.
            # That is a hope, as rows are not made yet.
            windows = self._final_cut(cheapest_mixing(self._bins, self._hopeful_cut))
            if expected_mates_again(self._bins, windows) <= _MOST_MATES_AGAIN_FOR_FREE:
                return windows
        top_bins = cheapest_mixing(self._bins, self._trial_cut) if mix else own_bins
        windows = self._final_cut(top_bins)
        # The search leaves the spare room where it falls, which is quicker and seldom undoes the mixing.
        if mix and not self._mixes_well(windows) and self._mixes_well(self._trial_cut(top_bins)):
            windows = self._final_cut(cheapest_mixing(self._bins, self._final_cut))
        if self._is_synced and len(own_bins) <= _FEW_LENGTHS:
            by_bin = self._cut_by_bin()
            if self._is_cheaper(by_bin, windows) and (not mix or self._mixes_well(by_bin)):
                return by_bin
        return windows

    def _trial_cut(self, top_bins: Ints) -> Windows:
        return self._cut(top_bins, shared_by=())

    def _hopeful_cut(self, top_bins: Ints) -> Windows:
        windows = self._trial_cut(top_bins)
        return widen_for_free(self._bins, windows, np.full(len(windows.top_bins), np.inf))

    def _final_cut(self, top_bins: Ints) -> Windows:
        if not self._is_automatic:
            return self._cut(top_bins, shared_by=(1,))
        if self._is_synced:
            return self._cut(top_bins, shared_by=(_ROWS_THAT_SHARE_SPARE_ROOM, 2, 1))
        cuts = []
        bounds = matched_bounds(self._bins.padded_to(top_bins), self._replicas)
        if bounds is not None:
            cuts.append(Windows(bounds, top_bins[self._bins.highest_in(bounds)]))
        if bounds is None or len(bounds) < _FEW_ROWS * self._replicas:
            # Any two batches may meet in a row, so all are cut to one cost.
            cuts.append(self._cut(top_bins, shared_by=(len(self._bins.order), 2, 1)))
        windows = min(cuts, key=self._paid) if len(cuts) > 1 else cuts[0]
        return self._widened(windows) if self._widens_in_strata else windows

    def _cut(self, top_bins: Ints, *, shared_by: Sequence[int]) -> Windows:
        padded_bins = self._bins.padded_to(top_bins)
        bounds = balanced_bounds(padded_bins, self._replicas, match_neighbours=self._is_synced, shared_by=shared_by)
        windows = Windows(bounds, top_bins[self._bins.highest_in(bounds)])
        return self._widened(windows) if self._is_synced and self._replicas > 1 else windows

    def _widened(self, windows: Windows) -> Windows:
        if not self._options.shuffle:
            return windows
        return widen_for_free(self._bins, windows, self._row_costs(windows))

    def _cut_by_bin(self) -> Windows:
        """With only a few distinct lengths, all padding is in the batches that straddle two of them."""
        bounds = bounds_by_bin(self._bins, self._replicas)
        return Windows(bounds, self._bins.highest_in(bounds))

    def _mixes_well(self, windows: Windows) -> bool:
        return expected_mates_again(self._bins, windows) <= MOST_MATES_AGAIN

    def _is_cheaper(self, new: Windows, old: Windows) -> bool:
        """Whether ranks pay less for `new`, with no fillers and hardly more rows."""
        new_count, old_count = len(new.top_bins), len(old.top_bins)
        if new_count % self._replicas or old_count % self._replicas or new_count > old_count * 1.003:
            return False
        return self._paid(new) < self._paid(old)

    def _paid(self, windows: Windows) -> float:
        return float(self._row_costs(windows).sum())

    def _row_costs(self, windows: Windows) -> Floats:
        """For each batch, the cost of the costliest in its row."""
        example_costs = self._bins.cost[windows.top_bins]
        costs = windows.sizes * example_costs
        fillers = -len(costs) % self._replicas
        if self._is_synced or fillers:
            row = (np.arange(len(costs)) + fillers) // self._replicas
            return np.maximum.reduceat(costs, run_starts(row))[row]
        strata = Strata.spanning(len(costs) // self._replicas, self._replicas)
        rows = np.concatenate(strata.deal(example_costs, costs, windows.sizes))
        row_costs = np.empty_like(costs)
        row_costs[rows] = costs[rows].max(axis=1, keepdims=True)
        return row_costs
