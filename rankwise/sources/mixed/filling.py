"""Decides which of a run's examples takes which of its slots, once it is known when each slot is trained."""

from itertools import cycle, islice

import numpy as np
from numpy.typing import NDArray

from rankwise.planning.arrays import Bools, Ints, index_type, run_starts, sort_exactly
from rankwise.sources.mixed.draws import Lineup
from rankwise.sources.mixed.slots import Slots

Fractions = NDArray[np.float32]

_TIME_BITS = 16
_MOST_ROUNDS = 30  # of trades
_MASKS_THAT_MOVE_CLASHES = 8
# Trading ends once there is less than one surplus copy for this many batches.
_BATCHES_FOR_EACH_SURPLUS = 500


def due_times(lineup: Lineup, places: Ints, seen: Ints, rng: np.random.Generator) -> Fractions:
    """When each of a source's draws should be trained, from 0 to 1.

    Args:
        lineup: The source's examples.
        places: The place among those of each draw, rising.
        seen: How often each example of the mix has been trained.
        rng: Decides what the turns leave open.
    """
    is_first = np.append(True, places[1:] != places[:-1])
    if is_first.all():
        phases, numbers = rng.random(len(places), dtype=np.float32), np.zeros(len(places), dtype=np.int32)
    else:
        firsts = np.flatnonzero(is_first).astype(np.int32)
        copies = np.diff(firsts, append=len(places))
        phases = np.repeat(rng.random(len(firsts), dtype=np.float32), copies)
        numbers = np.arange(len(places), dtype=np.int32) - np.repeat(firsts, copies)
        if lineup.weights is not None:
            return ((numbers + phases) / np.repeat(copies, copies)).astype(np.float32)
    if lineup.weights is None and seen.any():
        numbers += seen.take(lineup.examples.take(places))
    if not numbers.any():
        return phases
    # One time through the source after another, each for as long as its draws take.
    shares = (np.bincount(numbers) / len(places)).astype(np.float32)
    phases *= shares.take(numbers)
    phases += (np.cumsum(shares) - shares).take(numbers)
    return phases


def match_in_time(examples: Ints, due: Fractions, times: Ints, slots: Slots) -> Ints:
    """Gives each run's earliest slot to the example that is due first, and so on."""
    bounds, run_size = slots.bounds, slots.run_size
    is_slot = np.arange(run_size, dtype=np.int8) < np.diff(bounds).astype(np.int8)[:, None]
    first_slots = bounds[:-1, None].astype(index_type(len(examples)))

    def sorted_in_runs(values: NDArray[np.number], most: float) -> Ints:
        """Alike on every machine, as no two keys are equal."""
        keys = np.full(is_slot.shape, 1 << _TIME_BITS, dtype=first_slots.dtype)  # so that a short run's gaps come last
        keys[is_slot] = np.multiply(values, ((1 << _TIME_BITS) - 2) / most, dtype=np.float32)
        keys *= run_size
        keys += np.arange(run_size, dtype=keys.dtype)
        keys.sort(axis=1)
        keys &= run_size - 1
        keys += first_slots
        return keys[is_slot]

    matched = np.empty_like(examples)
    matched[sorted_in_runs(times, most=int(times.max()) + 1)] = examples.take(sorted_in_runs(due, most=1))
    return matched


def part_copies(examples: Ints, times: Ints, slots: Slots, is_repeated: Bools, rng: np.random.Generator) -> None:
    """Trades places within runs, in `examples`, until two copies of an example seldom have the same time.

    `is_repeated` says of each example of the mix whether it has copies.
    """
    bounds, run_size, time_count = slots.bounds, slots.run_size, int(times.max()) + 1

    def keys_of(example_slots: Ints, time_slots: Ints) -> Ints:
        return np.multiply(examples.take(example_slots), time_count, dtype=np.int64) + times.take(time_slots)

    repeated = np.flatnonzero(is_repeated.take(examples))
    taken = _Pairs(keys_of(repeated, repeated))
    is_doubled = np.zeros_like(is_repeated)
    is_doubled[taken.doubled_at_first() // time_count] = True
    suspects = np.flatnonzero(is_doubled.take(examples))

    # In each round a slot has one partner, whose partner it is in turn, so that no trade gets in another's way.
    for mask in islice(cycle(range(1, run_size)), _MOST_ROUNDS):
        suspects = rng.permutation(suspects)
        order, keys = sort_exactly(keys_of(suspects, suspects).astype(np.float64))
        is_clash = taken.count(keys.astype(np.int64)) > 1
        suspects, keys = suspects[order[is_clash]], keys[is_clash]
        movers = suspects[run_starts(keys)]  # one of each set of copies
        if len(movers) * _BATCHES_FOR_EACH_SURPLUS < time_count:
            return
        runs = np.searchsorted(bounds, movers, side="right") - 1
        partners = bounds[runs] + ((movers - bounds[runs]) ^ mask)
        pairs = np.stack([movers, partners])[:, partners < bounds[runs + 1]]
        clashes = np.count_nonzero(taken.count(keys_of(pairs, pairs[::-1])), axis=0)
        # A trade that only moves the clash may open the way for one that ends it.
        pairs = pairs[:, clashes <= (mask < _MASKS_THAT_MOVE_CLASHES)]

        moved = _distinct(pairs.ravel())
        given_up = keys_of(moved, moved)
        examples[pairs] = examples[pairs[::-1]]
        taken.replace(given_up, keys_of(moved, moved))
        suspects = _distinct(np.append(suspects, moved))


class _Pairs:
    """Counts pairs of an example and a time, each as one number. The few changes are kept apart from the many pairs."""

    def __init__(self, keys: Ints) -> None:
        keys.sort()
        self._first = keys
        self._gained = self._lost = keys[:0]

    def doubled_at_first(self) -> Ints:
        """The pairs that occurred more than once before any change."""
        return self._first[1:][self._first[1:] == self._first[:-1]]

    def count(self, keys: Ints) -> Ints:
        """How often each of these occurs now."""
        return _count(keys, self._first) + _count(keys, self._gained) - _count(keys, self._lost)

    def replace(self, old_keys: Ints, new_keys: Ints) -> None:
        """Notes the pairs of some slots before and after a trade."""
        self._lost = np.sort(np.append(self._lost, old_keys))
        self._gained = np.sort(np.append(self._gained, new_keys))


def _count(values: Ints, ordered: Ints) -> Ints:
    return ordered.searchsorted(values, side="right") - ordered.searchsorted(values)


def _distinct(values: Ints) -> Ints:
    """Several times quicker than `np.unique`, which hashes."""
    values = np.sort(values)
    return values[run_starts(values)]
