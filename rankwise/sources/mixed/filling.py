"""Decides which of a run's examples takes which of its slots, once it is known when each slot is trained."""

import numpy as np
from numpy.typing import NDArray

from rankwise.planning.arrays import Bools, Ints, index_type
from rankwise.sources.mixed.draws import Lineup
from rankwise.sources.mixed.slots import RUN_SIZE

Fractions = NDArray[np.float32]

_TIME_BITS = 16
# Trading ends once there is less than one surplus copy for this many batches.
_BATCHES_FOR_EACH_SURPLUS = 500


def due_times(lineup: Lineup, draws: Ints, seen: Ints, rng: np.random.Generator) -> Fractions:
    """When each of a source's draws should be trained, from 0 to 1. The arguments are in the lineup's order."""
    phases = rng.random(len(draws), dtype=np.float32)
    if draws.max() == 1 and (lineup.weights is not None or np.ptp(seen[draws > 0]) == 0):
        return phases[draws > 0]
    numbers = np.arange(lineup.count, dtype=np.int32)
    numbers -= np.repeat((np.cumsum(draws) - draws).astype(np.int32), draws)
    phases = np.repeat(phases, draws)
    if lineup.weights is not None:
        return ((numbers + phases) / np.repeat(draws, draws)).astype(np.float32)
    # One time through the source after another, each for as long as its draws take.
    numbers += np.repeat(seen, draws)
    shares = (np.bincount(numbers) / lineup.count).astype(np.float32)
    return (np.cumsum(shares) - shares)[numbers] + phases * shares[numbers]


def match_in_time(examples: Ints, due: Fractions, times: Ints, bounds: Ints) -> Ints:
    """Gives each run's earliest slot to the example that is due first, and so on."""
    matched = np.empty_like(examples)
    earliest_first = _sort_each_run(np.divide(times, times.max() + 1, dtype=np.float32), bounds)
    matched[earliest_first] = examples[_sort_each_run(due, bounds)]
    return matched


def part_copies(examples: Ints, times: Ints, bounds: Ints, rng: np.random.Generator) -> None:
    """Trades places within runs, in `examples`, until two copies of an example seldom have the same time."""
    time_count = int(times.max()) + 1

    def keys_of(example_slots: Ints, time_slots: Ints) -> Ints:
        return examples[example_slots].astype(np.int64) * time_count + times[time_slots]

    repeated = np.flatnonzero((np.bincount(examples) > 1)[examples])
    taken = np.sort(keys_of(repeated, repeated))  # each pair of an example and a time, as often as it occurs
    is_doubled = np.zeros(int(examples.max()) + 1, dtype=bool)
    is_doubled[taken[1:][taken[1:] == taken[:-1]] // time_count] = True
    suspects = repeated[is_doubled[examples[repeated]]]

    # In each round a slot has one partner, whose partner it is in turn, so that no trade gets in another's way.
    for mask in 2 * list(range(1, RUN_SIZE)):
        keys = keys_of(suspects, suspects)
        suspects = rng.permutation(suspects[taken.searchsorted(keys, side="right") - taken.searchsorted(keys) > 1])
        slots = suspects[np.unique(keys_of(suspects, suspects), return_index=True)[1]]  # one of each set of copies
        if len(slots) * _BATCHES_FOR_EACH_SURPLUS < time_count:
            return
        runs = np.searchsorted(bounds, slots, side="right") - 1
        partners = bounds[runs] + ((slots - bounds[runs]) ^ mask)
        has_partner = partners < bounds[runs + 1]
        slots, partners = slots[has_partner], partners[has_partner]
        slot_clashes = _are_among(keys_of(slots, partners), taken)
        partner_clashes = _are_among(keys_of(partners, slots), taken)
        # A trade that only moves the clash may open the way for one that ends it.
        allows_one_clash = mask < RUN_SIZE // 2
        is_refused = slot_clashes & partner_clashes if allows_one_clash else slot_clashes | partner_clashes
        slots, partners = slots[~is_refused], partners[~is_refused]

        moved = np.union1d(slots, partners)
        given_up = keys_of(moved, moved)
        examples[slots], examples[partners] = examples[partners], examples[slots]
        taken = np.delete(taken, taken.searchsorted(given_up[_are_among(given_up, taken)]))
        new_keys = np.sort(keys_of(moved, moved))
        taken = np.insert(taken, taken.searchsorted(new_keys), new_keys)
        suspects = np.union1d(suspects, moved)


def _are_among(values: Ints, ordered: Ints) -> Bools:
    places = np.minimum(np.searchsorted(ordered, values), len(ordered) - 1)
    return ordered[places] == values


def _sort_each_run(fractions: Fractions, bounds: Ints) -> Ints:
    """Indices that sort each run of slots by a number from 0 to 1, alike on every machine."""
    sizes = np.diff(bounds)
    is_slot = np.arange(RUN_SIZE) < sizes[:, None]
    keys = np.full(is_slot.shape, 1 << _TIME_BITS, dtype=np.int32)  # so that a short run's gaps come last
    keys[is_slot] = np.minimum(fractions * (1 << _TIME_BITS), (1 << _TIME_BITS) - 1)
    keys *= RUN_SIZE
    keys += np.arange(RUN_SIZE, dtype=np.int32)
    keys.sort(axis=1)
    keys &= RUN_SIZE - 1
    return (keys + bounds[:-1, None].astype(index_type(len(fractions))))[is_slot]
