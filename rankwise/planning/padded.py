"""Padded batches: their sizes are cut once, and their members are drawn anew each epoch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from rankwise.planning.arrays import Floats, Ints, ranges
from rankwise.planning.batches import Batches
from rankwise.planning.length_bins import LengthBins, sort_into_bins
from rankwise.planning.matching import matched_bounds, matched_bounds_in
from rankwise.planning.mixing import (
    MATES_AGAIN,
    MOST_MATES_AGAIN,
    DrawWindows,
    cheapest_mixing,
    draw_members,
    expected_mates_again,
    mixing_price,
    top_bins_at_price,
    widen_for_free,
)
from rankwise.planning.options import FixedShapes, PlanOptions
from rankwise.planning.rebalancing import balanced_bounds, bounds_by_bin, least_time
from rankwise.planning.row_tokens import bounds_within
from rankwise.planning.strata import FAIR_STRATA, Strata, waits_long

_FEW_LENGTHS = 64
_SAMPLED_BUCKETS = 5
# The most that mixing may add where it is dear: groups are often small, and a cost multiplies its sides' padding.
_LITTLE_PADDING = 0.02
_PADDING_FOR_VARIETY = 0.035
_FEW_ROWS = 100
_ROWS_THAT_SHARE_SPARE_ROOM = 32
_MOST_SHARING_GROUPS = 8
_HOPEFUL_GOALS = (MATES_AGAIN, 0.12, 0.1)  # for mates again, as a hopeful cut mixes more than the final one


class PaddedBatcher:
    """Cuts the batches once.

    Args:
        lengths: Of the examples.
        groups: Their groups, if they have any.
        options: The limits on a batch, and the order.
        replicas: The batches in a row.
        mix: False spends no padding on new batch-mates.
        rows: Makes so many rows of batches of like time, or as few more as the limits allow. By default each
            batch is as large as they allow.
        row_tokens: Tries to keep each row within so many padded tokens. `has_level_rows` says if that worked.
    """

    def __init__(
        self,
        lengths: Floats,
        groups: Ints | None,
        options: PlanOptions,
        replicas: int,
        *,
        mix: bool,
        rows: int | None = None,
        row_tokens: float | None = None,
    ) -> None:
        self._lengths = lengths
        self._options = options
        self._replicas = replicas
        self._wanted_rows = rows
        self._is_automatic = options.buckets is None
        self._is_synced = self._is_automatic and not options.mixes_lengths  # neighbours in length share a row
        self._may_widen = row_tokens is None and groups is None and not options.has_full_batches
        self._multiple = options.buckets.batch_multiple if isinstance(options.buckets, FixedShapes) else 1

        self._use(sort_into_bins(lengths, groups, options, strips=not options.has_full_batches))
        self._windows = self._mixed_cut() if mix and self._is_automatic else self._tight_cut()
        has_fillers = self.count % replicas and not (options.has_full_batches or options.sync_groups)
        has_more_rows = rows is not None and self.count > rows * replicas and lengths.ndim == 2
        if has_more_rows or (has_fillers and (mix or lengths.ndim == 2)):
            # Fewer batches may do without those.
            self._use(sort_into_bins(lengths, groups, options, strips=False))
            self._windows = self._tight_cut()
        if mix and options.loss_unit == "examples" and replicas < FAIR_STRATA:
            self._windows = self._with_varied_large_batches(self._windows)

        self._level_rows = None if row_tokens is None else self._keep_rows_within(row_tokens)
        self.has_level_rows = self._level_rows is not None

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
            rows = self._timed_bins.limit[windows.top_bins]
            shapes = np.stack([rows, longest.astype(np.int64)], axis=1)
        groups = None if bins.groups is None else bins.groups[windows.top_bins]
        costs = rows * bins.cost[windows.top_bins]
        return Batches(members, windows.bounds, costs, longest, shapes, groups, self._level_rows)

    def worst_case(self) -> Batches:
        """Every batch as the longest examples that any epoch can give it. Batches overlap."""
        sizes = self._windows.sizes
        window_stops = self._bins.stops[self._windows.top_bins]
        return replace(self.draw(None), members=self._bins.order[ranges(window_stops - sizes, sizes)])

    def worst_lengths(self) -> Floats:
        """For each place in the batches, a length. No epoch's batch is longer, example for example once sorted."""
        if self._lengths.ndim == 1:
            return self._lengths[self.worst_case().members]
        return np.repeat(self._bins.longest[self._windows.top_bins], self._windows.sizes, axis=0)

    def _use(self, bins: LengthBins) -> None:
        self._bins = self._timed_bins = bins  # the second have about the sizes that batches will have
        if self._wanted_rows is not None and not self._options.has_full_batches:
            time = self._least_time(bins, is_rough=self._is_automatic and bins.groups is not None)
            self._timed_bins = bins.within(time, self._multiple)

    def _least_time(self, bins: LengthBins, *, is_rough: bool = False) -> float:
        assert self._wanted_rows is not None
        if is_rough:
            return bins.total_cost / (self._wanted_rows * self._replicas)
        sync_groups = self._options.sync_groups
        return least_time(bins, self._replicas, self._wanted_rows, sync_groups=sync_groups, multiple=self._multiple)

    def _keep_rows_within(self, row_tokens: float) -> Ints | None:
        """Moves examples between batches until no row is over `row_tokens`, and gives the rows, or else None."""
        bins, windows = self._bins, self._windows
        if len(bins.bucket_stops) > 1 or self.count % self._replicas or not self._is_automatic:
            return None
        rows = self._rows(windows)
        bounds = bounds_within(bins.padded_to(self._top_bins), windows.bounds, rows, row_tokens)
        if bounds is None:
            return None
        self._windows = self._windows_of(bounds, self._top_bins)
        return rows

    def _tight_cut(self) -> DrawWindows:
        windows = self._final_cut(np.arange(len(self._bins.stops)))
        return self._or_by_bin(windows, mix=False)

    def _mixed_cut(self) -> DrawWindows:
        bins = self._timed_bins
        if bins.groups is not None or (self._options.cost is not None and bins.longest.ndim == 2):
            return self._final_cut(self._frugal_mixing())
        # A lone rank waits for no one, so nothing is free for it. Two-sided batches would change strata.
        can_mix_for_free = self._options.mixes_lengths and self._replicas > 1 and bins.longest.ndim == 1
        if can_mix_for_free and self._may_widen:
            for windows in self._cuts_that_mix_for_free():
                if self._mixes_well(windows):
                    return windows

        top_bins = cheapest_mixing(bins, self._trial_cut)
        windows = self._final_cut(top_bins)
        # The search leaves the spare room where it falls, which is quicker and seldom undoes the mixing.
        if not self._mixes_well(windows) and self._mixes_well(self._trial_cut(top_bins)):
            windows = self._final_cut(cheapest_mixing(bins, self._final_cut))
        return self._or_by_bin(windows, mix=True)

    def _frugal_mixing(self) -> Ints:
        """A few of the buckets show what mixing is worth, as trying it on a thousand would be slow."""
        sample = self._timed_bins.sample(_SAMPLED_BUCKETS)

        def cut(top_bins: Ints) -> DrawWindows:
            bounds = sample.padded_to(top_bins).rough_bounds()
            return DrawWindows(bounds, top_bins[sample.highest_in(bounds)])

        return top_bins_at_price(self._timed_bins, mixing_price(sample, cut, most_padding=_LITTLE_PADDING))

    def _cuts_that_mix_for_free(self) -> Iterator[DrawWindows]:
        """Cuts that mix by using the room that batches have below their row's cost, from the cheapest up."""
        bins = self._timed_bins
        if expected_mates_again(bins, self._trial_cut(np.arange(len(bins.stops)))) <= MATES_AGAIN:
            yield self._tight_cut()
        for goal in _HOPEFUL_GOALS:
            yield self._widened(self._final_cut(cheapest_mixing(bins, self._hopeful_cut, goal)))

    def _trial_cut(self, top_bins: Ints) -> DrawWindows:
        return self._cut(self._timed_bins.padded_to(top_bins), top_bins, shared_by=())

    def _hopeful_cut(self, top_bins: Ints) -> DrawWindows:
        """A trial in which every row is taken to cost the whole budget, so that a batch under it mixes for free."""
        windows = self._trial_cut(top_bins)
        return widen_for_free(self._timed_bins, windows, np.full(len(windows.top_bins), np.inf))

    def _final_cut(self, top_bins: Ints) -> DrawWindows:
        self._top_bins = top_bins
        bins = self._bins.padded_to(top_bins)
        if self._options.has_full_batches:
            return self._cut(bins, top_bins, shared_by=())
        time = None if self._wanted_rows is None else self._least_time(bins)
        timed_bins = bins if time is None else bins.within(time, self._multiple)
        all_rows = len(bins.order)
        if not self._is_automatic:
            return self._cut(timed_bins, top_bins, shared_by=(1,) if time is None else (all_rows,), is_final=True)
        if bins.groups is not None:
            # Groups divide those rows among them, unless each must fill whole rows and so has more to spare.
            sharers = 1 if self._options.sync_groups else min(len(bins.bucket_stops), _MOST_SHARING_GROUPS)
            sharing = _ROWS_THAT_SHARE_SPARE_ROOM // sharers
            return self._cut(timed_bins, top_bins, shared_by=(sharing,), is_final=True)
        is_alone = self._replicas == 1 and self._options.order == "stratified"
        if self._is_synced or is_alone:
            sharing = _ROWS_THAT_SHARE_SPARE_ROOM if time is None else all_rows
            return self._cut(timed_bins, top_bins, shared_by=(sharing, 2, 1), is_final=True)

        # Batches of any lengths meet in a row. They are matched stratum by stratum, or else all cut to one cost.
        if time is None or self._wanted_rows is None:
            bounds = matched_bounds(bins, self._replicas)
        else:
            bounds = matched_bounds_in(bins, self._replicas, self._wanted_rows, time)
        cuts = [] if bounds is None else [self._windows_of(bounds, top_bins)]
        if bounds is None or len(bounds) < _FEW_ROWS * self._replicas:
            cuts.append(self._cut(timed_bins, top_bins, shared_by=(all_rows, 2, 1), is_final=True))
        return min(cuts, key=self._paid) if len(cuts) > 1 else cuts[0]

    def _cut(
        self, padded_bins: LengthBins, top_bins: Ints, *, shared_by: Sequence[int], is_final: bool = False
    ) -> DrawWindows:
        is_full = self._options.has_full_batches  # fillers then make the rows whole, and no batch shrinks for that
        bounds = balanced_bounds(
            padded_bins,
            1 if is_full else self._replicas,
            match_neighbours=self._is_synced,
            shared_by=shared_by,
            sync_groups=self._options.sync_groups,
            least_rows=(self._wanted_rows or 0) if is_final else 0,
        )
        windows = self._windows_of(bounds, top_bins)
        return self._widened(windows) if self._is_synced and self._replicas > 1 and self._may_widen else windows

    def _windows_of(self, bounds: Ints, top_bins: Ints) -> DrawWindows:
        return DrawWindows(bounds, top_bins[self._bins.highest_in(bounds)])

    def _widened(self, windows: DrawWindows) -> DrawWindows:
        if not self._options.shuffle:
            return windows
        costs, rows = self._costs(windows), self._rows(windows)
        row_costs = np.empty_like(costs)
        row_costs[rows] = costs[rows].max(axis=1, keepdims=True)
        if self._options.batch_size is not None and waits_long([rows], costs):
            row_costs = np.minimum(row_costs, np.median(costs))  # the outliers will move, and the room with them
        return widen_for_free(self._bins, windows, row_costs)

    def _with_varied_large_batches(self, windows: DrawWindows) -> DrawWindows:
        """Lets the batches with most examples span more lengths, which few ranks leave no free room for.

        Under a loss by example they weigh most in their steps, and short examples of one length are much alike.
        """
        if not (self._may_widen and self._is_automatic and self._options.mixes_lengths) or self._lengths.ndim > 1:
            return windows
        costs, weights = self._costs(windows), windows.sizes**2.0
        return widen_for_free(self._bins, windows, costs + _PADDING_FOR_VARIETY * costs.sum() * weights / weights.sum())

    def _or_by_bin(self, windows: DrawWindows, *, mix: bool) -> DrawWindows:
        """With only a few distinct lengths, all padding is in the batches that straddle two of them."""
        is_free = self._may_widen and self._wanted_rows is None
        if not (self._is_synced and is_free) or len(self._bins.stops) > _FEW_LENGTHS:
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
