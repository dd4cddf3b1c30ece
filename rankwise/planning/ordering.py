"""Deals batches to rows and ranks, and puts the rows in order.

Rows also get a tier. The rows of one tier are so alike that each rank may take its batches of them in any order.
"""

from typing import Any

import numpy as np

from rankwise.planning.arrays import (
    Floats,
    Ints,
    ascending,
    bounds_of,
    divide_up,
    group_numbers,
    run_starts,
    sort_within_groups,
)
from rankwise.planning.batches import Batches
from rankwise.planning.cost import both_sides
from rankwise.planning.options import PlanOptions
from rankwise.planning.seeds import shared_stream
from rankwise.planning.strata import (
    FAIR_STRATA,
    MOST_STRATA,
    Strata,
    band_order,
    by_group,
    gather_outliers,
    spread_out,
    trade_fairness_for_speed,
    wait_less_than_at_random,
    waits_long,
)


def arrange(
    batches: Batches,
    lengths: Floats,
    options: PlanOptions,
    replicas: int,
    accumulation: int,
    rng: np.random.Generator,
) -> tuple[Ints, Ints]:
    """The batch of each row and rank, shaped (rows, ranks), and each row's tier."""
    if options.sync_groups:
        rows, tiers = _one_group_a_row(batches, options, replicas, rng)
    elif options.order == "fixed":
        rows, tiers = _shortest_first(batches, lengths, options, replicas)
    elif options.order == "synced":
        rows, tiers = _synced(batches, replicas, rng)
    else:
        rows, tiers = _stratified(batches, options, replicas, accumulation, rng)
    if options.costliest_first:
        rows, tiers = _costliest_first(rows, tiers, batches, lengths)
    if not options.mixes_lengths:
        return rng.permuted(rows, axis=1), tiers
    # A rank gets the same stratum in all rows of a tier, so that its own order leaves each row a fair sample.
    columns = rng.permuted(np.tile(np.arange(replicas), (tiers.max() + 1, 1)), axis=1)
    return np.take_along_axis(rows, columns[tiers], axis=1), tiers


def has_steady_rows(options: PlanOptions) -> bool:
    """Whether the same batches, in size and longest possible length, share a row in every epoch."""
    return options.order != "fixed" or options.step_tokens is not None


def _shortest_first(batches: Batches, lengths: Floats, options: PlanOptions, replicas: int) -> tuple[Ints, Ints]:
    longest = longest_in(batches, lengths)
    if batches.longest is None:
        ids = np.arange(len(longest))  # packs are already in rows of level load
    else:
        ids = ascending(both_sides(batches.longest) if has_steady_rows(options) else longest)
    rows = ids.reshape(-1, replicas)
    return rows[ascending(longest[rows].max(axis=1))], np.arange(len(rows))


def _one_group_a_row(
    batches: Batches, options: PlanOptions, replicas: int, rng: np.random.Generator
) -> tuple[Ints, Ints]:
    """Rows of one group each, in an order in which any run of them holds the groups in their proportions."""
    assert batches.groups is not None
    lengths = batches.cost if batches.longest is None else both_sides(batches.longest)
    ids = np.lexsort((lengths, batches.groups))
    group_rows = np.diff(run_starts(batches.groups[ids]), append=len(ids)) // replicas
    first_rows = bounds_of(group_rows)
    rows = ids.reshape(-1, replicas)  # of neighbours in length
    if options.mixes_lengths and batches.longest is not None:
        # A group has a stratum for each rank, and its row takes the batches of the same rank in cost.
        stratum_bounds = bounds_of(np.repeat(group_rows, replicas))
        by_cost = ids[sort_within_groups(batches.cost[ids], stratum_bounds)]
        stratum = group_numbers(stratum_bounds)
        row = first_rows[stratum // replicas] + np.arange(len(ids)) - stratum_bounds[stratum]
        fair_rows = by_cost[ascending(row)].reshape(-1, replicas)
        if not (options.has_full_batches and waits_long([fair_rows], batches.cost)):
            rows = fair_rows
    if options.order == "fixed":
        return rows[ascending(lengths[rows].max(axis=1))], np.arange(len(rows))

    # Each group's rows are shuffled, and then fall due at even intervals through the epoch.
    group = group_numbers(first_rows)
    rows = rows[sort_within_groups(rng.random(len(rows)), first_rows)]
    due = (np.arange(len(rows)) - first_rows[group] + rng.random(len(group_rows))[group]) / group_rows[group]
    return rows[ascending(due)], np.arange(len(rows))


def _synced(batches: Batches, replicas: int, rng: np.random.Generator) -> tuple[Ints, Ints]:
    """Neighbours in length make a row, and the rows come in random order."""
    ids = np.arange(len(batches.cost))
    rows = ids.reshape(-1, replicas)
    joins_last = np.ones(len(rows), dtype=bool)
    for trait in _traits(batches):
        trait = trait.astype(np.float64).reshape(len(ids), -1)
        low = trait[rows].min(axis=1)
        high = trait[rows].max(axis=1)
        joins_last[1:] &= ((low[1:] == high[:-1]) & (high[1:] == low[:-1])).all(axis=1)
    tiers = np.cumsum(~joins_last) if batches.longest is not None else np.arange(len(rows))
    order = rng.permutation(len(rows))
    return rows[order], tiers[order]


def _stratified(
    batches: Batches, options: PlanOptions, replicas: int, accumulation: int, rng: np.random.Generator
) -> tuple[Ints, Ints]:
    """Rows that span all lengths, or bands of them, in an order in which any run of rows is a fair sample."""
    count = len(batches.cost) // replicas
    are_in_rows = batches.longest is None and batches.groups is None
    is_banded = options.order == "stratified" and accumulation > 1 and not are_in_rows
    strata = Strata.in_bands(count, replicas, accumulation) if is_banded else Strata.spanning(count, replicas)
    if are_in_rows:
        # Packs come in rows of level load already, from the rows of the shortest examples up.
        rows = np.arange(len(batches.cost)).reshape(count, replicas)
    elif batches.rows is not None:
        rows = batches.rows[ascending(batches.rows[:, 0])]
    else:
        kinds, places = _dealt(batches, options, strata)
        rows = np.concatenate([kind[ascending(places[kind[:, 0]])] for kind in kinds])
    tiers = np.arange(count) if batches.longest is None else _tiers_of_equal_rows(rows, batches)

    if options.order == "per_rank":
        order = rng.permutation(count)
    elif is_banded:
        order = _band_after_band(strata.rows, rng)
    else:
        order = spread_out(count, rng.random(), replicas)
    return rows[order], tiers[order]


def _dealt(batches: Batches, options: PlanOptions, strata: Strata) -> tuple[list[Ints], Floats]:
    """The rows of each kind, and each batch's place on the scale that was divided into strata."""
    has_fixed_sizes = options.batch_size is None or options.has_full_batches
    must_stay_fair = options.measured_time is not None and options.is_sized_by_budget  # whatever a measurement shows
    if batches.groups is not None:
        places = by_group(batches.groups)
        kinds = strata.deal(places, batches.cost)
        if batches.longest is not None and has_fixed_sizes and not must_stay_fair:
            lengths = both_sides(batches.longest)
            kinds = trade_fairness_for_speed(kinds, lengths, batches.cost, batches.sizes, batches.groups)
        return kinds, places
    assert batches.longest is not None
    lengths = both_sides(batches.longest)
    kinds = strata.deal(batches.longest, batches.cost, batches.sizes)
    if must_stay_fair:
        return kinds, lengths
    if has_fixed_sizes:
        return trade_fairness_for_speed(kinds, lengths, batches.cost, batches.sizes), lengths
    if options.batch_size == 1:
        kinds = wait_less_than_at_random(kinds, lengths, batches.cost)
    return [gather_outliers(rows, batches.cost) for rows in kinds], lengths


def _traits(batches: Batches) -> list[Any]:
    """What two batches must have in common to take each other's place."""
    is_filler = np.arange(len(batches.cost)) < batches.fillers
    traits = batches.cost, batches.sizes, batches.longest, batches.groups, is_filler
    return [trait for trait in traits if trait is not None]


def _tiers_of_equal_rows(rows: Ints, batches: Batches) -> Ints:
    """Numbers the runs of rows whose batches have the same sizes and lengths, column by column."""
    differs = np.zeros(len(rows), dtype=bool)
    for trait in _traits(batches):
        trait = trait[rows].reshape(len(rows), -1)
        differs[1:] |= (trait[1:] != trait[:-1]).any(axis=1)
    return np.cumsum(differs)


def _band_after_band(band_rows: Ints, rng: np.random.Generator) -> Ints:
    """An order of rows that are listed band by band, in which each optimizer step takes one from each band.

    A step's rows are at the same depth in their bands, and so evenly spaced in length.
    """
    bands = band_order(len(band_rows))
    firsts = bounds_of(band_rows)[bands]
    whole_steps = int(band_rows.min())
    # The rows of a short last step come from the middle of their bands.
    has_extra = band_rows[bands] > whole_steps
    depths = spread_out(whole_steps, rng.random())[:, None]
    rows = firsts + depths + (has_extra & (depths >= whole_steps // 2))
    return np.append(rows, firsts[has_extra] + whole_steps // 2)


def _costliest_first(rows: Ints, tiers: Ints, batches: Batches, lengths: Floats) -> tuple[Ints, Ints]:
    first = np.flatnonzero(np.isin(rows, costliest(batches, lengths)).any(axis=1))
    row_costs = batches.cost[rows[first]].max(axis=1)
    first = first[ascending(row_costs)[::-1]]
    tiers[first] = len(rows) + np.arange(len(first))  # so that no rank trades them for later ones
    order = np.concatenate([first, np.delete(np.arange(len(rows)), first)])
    return rows[order], tiers[order]


def stratified_order(lengths: Floats, costs: Floats, rank: int, replicas: int, seed: int, epoch: int = 0) -> Ints:
    """The order in which one rank takes batches that it cut alone, so that each row spans all lengths.

    It is for ranks that each hold a like sample of the data, cut into the same number of batches. Each calls
    with its own batches, and they need no communication.

    Args:
        lengths: The padded length of each of this rank's batches, with both sides summed; 0 for a filler.
        costs: What each of them costs; 0 for a filler.
        rank: This dataloader rank.
        replicas: The number of dataloader ranks.
        seed: The same on all ranks.
        epoch: The same on all ranks, and different for each buffer.

    Example:
        ordered = [batches[index] for index in stratified_order(lengths, costs, rank, replicas, seed=0)]
    """
    count = len(lengths)
    if not count:
        return np.zeros(0, dtype=np.int64)
    rng = shared_stream(seed, epoch)
    # Each rank lists its batches stratum by stratum, and by cost within each. At a row all ranks are at the same
    # depth in a stratum, and so at a like cost, but each starts its list at another stratum.
    strata = min(count, replicas * divide_up(FAIR_STRATA, replicas), MOST_STRATA)
    by_length = ascending(np.asarray(lengths))
    stratum = np.arange(count) * strata // count
    listed = by_length[np.lexsort((np.asarray(costs)[by_length], stratum))]
    shift = round((rank * strata // replicas) * count / strata)

    # Rows are spread over what all ranks together hold at each place, which repeats `replicas` times along the list.
    places = np.arange(count)
    repeats = min(replicas, strata)
    by_content = ascending(places * repeats % count + rng.random(count) * repeats)
    order = by_content[spread_out(count, rng.random(), replicas)]
    return listed[(order + shift) % count]


def longest_in(batches: Batches, lengths: Floats) -> Floats:
    return both_sides(np.maximum.reduceat(lengths[batches.members], batches.bounds[:-1]))


def costliest(batches: Batches, lengths: Floats) -> Ints:
    """The batches most likely to run out of memory: by cost, by attention, by length and by examples."""
    longest = longest_in(batches, lengths)
    filled = np.add.reduceat(both_sides(lengths)[batches.members], batches.bounds[:-1])
    by_cost = batches.cost + filled * 1e-6  # of equal costs, the fullest
    scores = (by_cost, filled * longest, longest, batches.sizes)
    return np.unique([score.argmax() for score in scores])
