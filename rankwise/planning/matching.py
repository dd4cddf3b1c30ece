"""Cuts batches so that those which meet in a stratified row cost nearly the same.

A batch holds a whole number of examples, so it falls short of the budget by up to one. With a budget of 200, examples
of length 14 cost 196 and those of length 15.5 cost 186. A rank with the second would wait for one with the first.
But if the row aims at 186, then 13 of the first cost 182, and little is lost.

So the rows are divided into a few groups, and each group gets a target cost. Each stratum is divided into as many
slices, by length. A small search pairs slices with groups and picks the targets at which batches are fullest.
"""

from dataclasses import dataclass

import numpy as np

from rankwise.planning.arrays import Floats, Ints, divide_up
from rankwise.planning.bucket import Bucket, Runs, batch_count
from rankwise.planning.length_bins import LengthBins
from rankwise.planning.rebalancing import level
from rankwise.planning.strata import MOST_STRATA, Strata

_FEWEST_ROWS = 6
_GROUPS = 32
_GROUPS_OF_ALL_KINDS = 96  # more would match better, but plan slower
_SAMPLES_A_SLICE = 4
# The targets that are tried, as shares of the costliest batch.
_TARGETS = np.concatenate([np.linspace(1, 0.9, 40, endpoint=False), np.linspace(0.9, 0.7, 24)])
# A lower target makes more rows. For each 1% that it is lower, it must save this much of 1% in waiting.
_PRICE_OF_ROWS = 0.12
# Spare room is taken up by short rows, three for each row of it, so that none is under two thirds full.
_SHORT_ROWS = 3
# For a given number of rows, the time of a batch is searched for. Matching makes a few percent more batches.
_USUAL_RISE = 1.03
_ATTEMPTS = 5
_MOST_SPARE = 0.01
_MARGIN = 0.004
_NEGLIGIBLE = 0.0005  # spare room, as a share of the epoch


@dataclass(frozen=True)
class _Targets:
    """The slices of all strata, from the longest down, and the strata that the short rows draw on."""

    slices: list[tuple[int, float]]  # (first position among the sorted examples, cost target)
    short_batches: list[int]  # for each slice, how many batches of each short row come just before it
    highest: float

    def cut(self, bucket: Bucket, spare: float) -> Runs:
        """The batches, with `spare` rows' worth of room left in the short rows."""
        shortest_rows, last_room = divmod(spare, 1 / _SHORT_ROWS)  # one row gives up room after another
        slices = []
        for (first, target), short in zip(self.slices, self.short_batches, strict=True):
            if short:
                slices.append((0, self.highest * (1 - 1 / _SHORT_ROWS), short * int(shortest_rows)))
                slices.append((0, self.highest * (1 - last_room), short if last_room else 0))
            slices.append((first, target, bucket.stop))
        return bucket.cut_to_targets(slices)


def matched_bounds(bins: LengthBins, replicas: int) -> Ints | None:
    """The bounds of whole rows of batches, or None where there is too little to match."""
    match = _match(bins, replicas)
    if match is None:
        return None
    bucket, targets, runs = match
    return _in_rows(bucket, targets, runs, divide_up(batch_count(runs), replicas), replicas)


def matched_bounds_in(bins: LengthBins, replicas: int, rows: int, least_time: float) -> Ints | None:
    """The bounds of exactly `rows` rows, or None. Unmatched batches of `least_time` would just fill them."""
    time = least_time * _USUAL_RISE
    for attempt in range(_ATTEMPTS):
        match = _match(bins.within(time), replicas)
        if match is None:
            return None
        bucket, targets, runs = match
        fullness = batch_count(runs) / (rows * replicas)
        has_much_room = fullness < 1 - _MOST_SPARE and attempt == 0
        if fullness <= 1 and not has_much_room:
            return _in_rows(bucket, targets, runs, rows, replicas)
        time = max(least_time, time * fullness * (1 + _MARGIN * 2**attempt))
    return None


def _match(bins: LengthBins, replicas: int) -> tuple[Bucket, _Targets, Runs] | None:
    if replicas == 1 or len(bins.bucket_stops) > 1:
        return None
    bucket = Bucket(bins, 0, len(bins.stops))
    runs = bucket.cut(bucket.stop)
    fewest = batch_count(runs)
    if divide_up(fewest, replicas) < _FEWEST_ROWS:
        return None
    full_bounds = np.append(0, bucket.tops(bucket.stop, runs, fewest)[::-1])
    targets = _choose_targets(bins, full_bounds, replicas)
    return bucket, targets, targets.cut(bucket, spare=0)


def _in_rows(bucket: Bucket, targets: _Targets, runs: Runs, rows: int, replicas: int) -> Ints | None:
    """The bounds of `rows` rows, which are at least as many as `runs` fills."""
    count = rows * replicas
    if count > bucket.stop:
        return None
    # Spare room that is left in single batches is waste, so whole rows shrink until the count is met.
    low, high = 0.0, max(1.0, 2 * (rows - batch_count(runs) / replicas) - 1)
    while high - low > 1 / 32 and count - batch_count(runs) > count * _NEGLIGIBLE:
        spare = (low + high) / 2
        smaller_runs = targets.cut(bucket, spare)
        if batch_count(smaller_runs) <= count:
            low, runs = spare, smaller_runs
        else:
            high = spare
    tops = bucket.tops(bucket.stop, runs, count)
    # The shortest batches share what room is left, but not so many as to reach those of the short rows.
    sharing = min(4 * replicas, divide_up(count, 3 * MOST_STRATA) + 1)
    level(bucket, tops[-sharing:], replicas=1)
    return np.append(0, tops[::-1])


def _choose_targets(bins: LengthBins, full_bounds: Ints, replicas: int) -> _Targets:
    """`full_bounds` are those of the batches at the full budget, which tell what lengths each slice holds."""
    batches = len(full_bounds) - 1
    strata = Strata.spanning(divide_up(batches, replicas), replicas)
    groups = min(_GROUPS, _GROUPS_OF_ALL_KINDS // len(strata.rows), int(strata.rows.min()))
    top_bins = bins.highest_in(full_bounds)
    costs, limits = bins.cost[top_bins], bins.limit[top_bins]
    candidates = _candidates(costs, limits)

    # Where each slice is sampled, as a share of all batches, shaped (kinds, strata of a row, groups, samples).
    depths = np.arange(groups * _SAMPLES_A_SLICE).reshape(groups, -1) / (groups * _SAMPLES_A_SLICE)
    stratum_sizes = np.outer(strata.rows, strata.widths)
    places = strata.starts()[..., None, None] + depths * stratum_sizes[..., None, None]
    samples = (places * batches / stratum_sizes.sum()).astype(np.int64)

    targets = np.empty(samples.shape[:3])
    for kind, kind_samples in enumerate(samples):
        fills = _fills(costs[kind_samples], limits[kind_samples], candidates, replicas)
        shares_of_row = strata.widths[:, None, None] / replicas
        group_of_slice, group_targets = _search(fills * shares_of_row, candidates)
        targets[kind] = group_targets[group_of_slice]

    short_batches = np.zeros(targets.shape, dtype=np.int64)
    short_batches[len(targets) // 2, :, groups // 2] = strata.widths
    falling = np.argsort(places[..., 0], axis=None, kind="stable")[::-1]
    firsts = full_bounds[samples[..., 0]].ravel()[falling]
    slices = list(zip(firsts.tolist(), targets.ravel()[falling].tolist(), strict=True))
    return _Targets(slices, short_batches.ravel()[falling].tolist(), float(candidates[0]))


def _candidates(costs: Floats, limits: Ints) -> Floats:
    """The targets to try, falling: an even range, and those that batches of very common lengths meet exactly."""
    full_costs = costs * limits
    highest = full_costs[limits > 1].max(initial=np.median(full_costs))  # an oversize example must not set the scale
    common = np.linspace(0, len(costs) - 1, 8).astype(np.int64)
    exact = np.concatenate([full_costs[common], full_costs[common] - costs[common]])
    exact = exact[(exact >= _TARGETS[-1] * highest) & (exact <= highest)]
    return np.sort(np.concatenate([_TARGETS * highest, exact]))[::-1]


def _fills(costs: Floats, limits: Ints, candidates: Floats, replicas: int) -> Floats:
    """The share of each candidate target that each slice's batches fill, as a mean over the slice's samples."""
    costs, limits = costs[..., None], limits[..., None]
    sizes = np.clip(np.floor(candidates * (1 + 1e-12) / costs), 1, limits)
    filled = sizes * costs / candidates
    # A single example that is over its target makes all other ranks wait.
    excess = np.maximum(filled - 1, 0)
    return (filled - excess * replicas).mean(axis=-2)


def _search(fills: Floats, candidates: Floats) -> tuple[Ints, Floats]:
    """The group of each stratum's slices, and each group's target, at which the rows are fullest.

    `fills[stratum, slice, target]` is what a slice's batches add to the share of a row that is filled. Strata join
    from the longest down, as those have the fewest sizes to choose from.
    """
    strata, groups, _ = fills.shape
    scores = np.tile(_PRICE_OF_ROWS * candidates / candidates[0], (groups, 1))
    slice_of_group = np.tile(np.arange(groups), (strata, 1))
    scores += fills[-1]
    for stratum in reversed(range(strata - 1)):
        gains = (scores[:, None, :] + fills[stratum]).max(axis=2)
        slice_of_group[stratum] = _pair_up(gains)
        scores += fills[stratum, slice_of_group[stratum]]
    return np.argsort(slice_of_group, axis=1), candidates[scores.argmax(axis=1)]


def _pair_up(gains: Floats) -> Ints:
    """A slice for each group, with a high sum of `gains[group, slice]`. Two groups swap slices while that helps."""
    slices = np.arange(len(gains))
    for _ in range(2 * len(slices)):
        taking = gains[:, slices]
        taking = taking - taking.diagonal()[:, None]  # what a group gains by taking another's slice
        swapping = taking + taking.T
        first, second = divmod(int(swapping.argmax()), len(slices))
        if swapping[first, second] < 2e-5:
            break
        slices[first], slices[second] = slices[second], slices[first]
    return slices
