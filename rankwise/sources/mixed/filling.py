"""Decides which of a group's examples takes which of its slots, once it is known when each slot is trained."""

import numpy as np

from rankwise.planning.arrays import Bools, Floats, Ints, bounds_of, group_numbers
from rankwise.sources.mixed.draws import Lineup
from rankwise.sources.mixed.slots import GROUP_SIZE

_TIME_BITS = 16
# Trading ends once there is less than one surplus copy for this many batches.
_BATCHES_FOR_EACH_SURPLUS = 500


def due_times(lineup: Lineup, draws: Ints, seen: Ints, rng: np.random.Generator) -> Floats:
    """When each of a source's draws should be trained, from 0 to 1. The arguments are in the lineup's order."""
    bounds = bounds_of(draws)
    places = group_numbers(bounds)
    numbers = np.arange(lineup.count) - bounds[places]
    phases = rng.random(len(draws))[places]
    if lineup.weights is not None:
        return (numbers + phases) / draws[places]
    # One time through the source after another, each for as long as its draws take.
    rounds = seen[places] + numbers
    sizes = np.bincount(rounds)
    return (bounds_of(sizes)[rounds] + phases * sizes[rounds]) / lineup.count


def match_in_time(examples: Ints, due: Floats, times: Ints, bounds: Ints) -> Ints:
    """Gives each group's earliest slot to the example that is due first, and so on."""
    matched = np.empty_like(examples)
    matched[_sort_each_group(times / (times.max() + 1), bounds)] = examples[_sort_each_group(due, bounds)]
    return matched


def part_copies(examples: Ints, times: Ints, bounds: Ints, rng: np.random.Generator) -> None:
    """Trades places within groups, in `examples`, until two copies of an example seldom have the same time."""
    time_count = int(times.max()) + 1
    is_repeated = np.bincount(examples) > 1

    def keys_of(example_slots: Ints, time_slots: Ints) -> Ints:
        return examples[example_slots].astype(np.int64) * time_count + times[time_slots]

    # In each round a slot has one partner, whose partner it is in turn, so that no trade gets in another's way.
    for mask in 2 * list(range(1, GROUP_SIZE)):
        repeated = np.flatnonzero(is_repeated[examples])
        keys = keys_of(repeated, repeated)
        taken = np.sort(keys)
        doubled = taken[1:][taken[1:] == taken[:-1]]
        if len(doubled) * _BATCHES_FOR_EACH_SURPLUS < time_count:
            return
        is_doubled = np.zeros_like(is_repeated)
        is_doubled[doubled // time_count] = True
        suspects = rng.permutation(repeated[is_doubled[examples[repeated]]])
        suspects = suspects[_are_among(keys_of(suspects, suspects), doubled)]
        slots = suspects[np.unique(keys_of(suspects, suspects), return_index=True)[1]]  # one of each set of copies

        groups = np.searchsorted(bounds, slots, side="right") - 1
        partners = bounds[groups] + ((slots - bounds[groups]) ^ mask)
        has_partner = partners < bounds[groups + 1]
        slots, partners = slots[has_partner], partners[has_partner]
        slot_clashes = _are_among(keys_of(slots, partners), taken)
        partner_clashes = _are_among(keys_of(partners, slots), taken)
        # A trade that only moves the clash may open the way for one that ends it.
        allows_one_clash = mask < GROUP_SIZE // 2
        is_refused = slot_clashes & partner_clashes if allows_one_clash else slot_clashes | partner_clashes
        slots, partners = slots[~is_refused], partners[~is_refused]
        examples[slots], examples[partners] = examples[partners], examples[slots]


def _are_among(values: Ints, ordered: Ints) -> Bools:
    places = np.minimum(np.searchsorted(ordered, values), len(ordered) - 1)
    return ordered[places] == values


def _sort_each_group(fractions: Floats, bounds: Ints) -> Ints:
    """Indices that sort each group by a number from 0 to 1, alike on every machine."""
    groups = group_numbers(bounds).astype(np.int64)
    starts = bounds[groups]
    coarse = np.minimum(fractions * (1 << _TIME_BITS), (1 << _TIME_BITS) - 1).astype(np.int64)
    keys = ((groups << _TIME_BITS) + coarse) * GROUP_SIZE + np.arange(len(groups)) - starts
    keys.sort()
    return starts + keys % GROUP_SIZE
