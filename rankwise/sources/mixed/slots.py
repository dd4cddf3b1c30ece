"""A slot is a place for one example in an epoch. It has a length, and takes any example that is no longer.

Batches are cut by length, so the copies of an example would share one if their slots had its own length. They get
longer ones, about a batch apart. A few neighbouring slots then make a run of one length, whose examples may trade
places.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rankwise.planning import Buckets, PlanOptions
from rankwise.planning.arrays import Bools, Floats, Ints, ascending, divide_up, index_type, run_starts
from rankwise.planning.cost import over_budget, size_limits
from rankwise.sources.mixed.draws import Lineup, length_order

RUN_SIZE = 16  # a power of two
# Copies are two batches apart, less this many over all of them: the planner's own mixing spreads a few far enough.
_SPREAD_BY_MIXING = 6
# With two sides, the strips of the order are made for this many batches, as the planner's own are about as wide.
_BATCHES_IN_A_RUN = 3
# The share of all slots that may be lengthened to make batches for the copies of the very longest examples.
_MOST_LENGTHENED = 0.25


@dataclass(frozen=True, eq=False)
class Slots:
    """The slots of an epoch, from short to long. Run `i` is the slots from `bounds[i]` to `bounds[i + 1]`."""

    lengths: Floats
    bounds: Ints
    draws: Ints  # the draw that each slot starts with; draws are counted source by source, in order of length
    examples: Ints  # for each slot, a long one of the examples that it can get


def make_slots(lineups: list[Lineup], lengths: Floats, kinds: Ints | None, batch: PlanOptions) -> Slots:
    """The slots that any epoch's draws fit. `batch` says how many examples a batch holds."""
    longest = np.concatenate([lengths[:0], *(_longest_draws(lineup, lengths) for lineup in lineups)])
    last_examples = (lineup.examples[lineup.places_of_draws(lineup.deviation)] for lineup in lineups)
    examples = np.concatenate([np.zeros(0, dtype=np.int32), *last_examples])
    count = len(longest)
    if all(lineup.count == len(lineup.examples) and lineup.weights is None for lineup in lineups):
        return Slots(longest, np.arange(count + 1), np.arange(count), examples)

    # Scrambled first, so that the sources are interleaved where lengths are equal.
    draws = np.arange(count, dtype=index_type(count))
    np.random.default_rng(0).shuffle(draws)
    usual_size = float(np.median(size_limits(longest[draws[:1024]], batch)))
    draws = draws[length_order(longest[draws], run=_BATCHES_IN_A_RUN * usual_size)]
    kind_starts = _put_kinds_apart(draws, over_budget(longest, batch), None if kinds is None else kinds[examples])
    copies = np.concatenate([_copies_of_draws(lineup) for lineup in lineups])
    longest = longest[draws]
    run_starts_by_kind = []
    for start, stop in pairwise([*kind_starts.tolist(), count]):
        run_starts_by_kind.append(np.arange(start, stop, RUN_SIZE))
        own, own_lengths = draws[start:stop], longest[start:stop]
        order = None if batch.packed else _staggered(own, copies[own], own_lengths, batch)
        if order is not None:
            own[:], own_lengths[:] = own[order], own_lengths[order]
            if lengths.ndim == 1:
                # The copies of the longest examples have been moved down, and need batches of their length there.
                np.maximum.accumulate(own_lengths, out=own_lengths)
    bounds = np.append(np.concatenate(run_starts_by_kind), count)
    slot_lengths = np.repeat(np.maximum.reduceat(longest, bounds[:-1]), np.diff(bounds), axis=0)
    return Slots(slot_lengths, bounds, draws, examples[draws])


def _longest_draws(lineup: Lineup, lengths: Floats) -> Floats:
    """The longest that each of a source's draws can be in any epoch, with the draws in order of length."""
    last = lineup.places_of_draws(lineup.deviation)
    if lengths.ndim == 1:
        return lengths[lineup.examples[last]]
    own = lengths[lineup.examples]
    first = lineup.places_of_draws(1 - lineup.deviation - 1e-6)
    ranges = np.stack([np.minimum(first, last), last + 1], axis=1).ravel()
    return np.maximum.reduceat(np.concatenate([own, own[-1:]]), ranges)[::2]


def _put_kinds_apart(draws: Ints, is_oversize: Bools, kinds: Ints | None) -> Ints:
    """Sorts `draws` by kind, and gives where each kind begins. An oversize example is a kind apart too."""
    if kinds is None and not is_oversize.any():
        return np.zeros(1, dtype=np.int64)
    keys = (is_oversize if kinds is None else is_oversize + 2 * kinds)[draws]
    order = ascending(keys)
    draws[:] = draws[order]
    return run_starts(keys[order])


def _copies_of_draws(lineup: Lineup) -> Ints:
    """For each of a source's draws, the most copies that its example has in an epoch."""
    if lineup.weights is None:
        return np.full(lineup.count, divide_up(lineup.count, len(lineup.examples)), dtype=np.int32)
    rates = np.diff(lineup.expected)[lineup.places_of_draws(0.5)]
    return np.maximum(np.ceil(rates - 1e-6), 1).astype(np.int32)


def kinds_of(lengths: Floats, groups: Ints | None, options: PlanOptions) -> Ints | None:
    """A number for each example's group and bucket, or None if there are neither. Two kinds share no batch."""
    if not isinstance(options.buckets, Buckets):
        return groups
    buckets = np.searchsorted(options.buckets.edges, lengths)
    return buckets if groups is None else groups.astype(np.int64) * (len(options.buckets.edges) + 1) + buckets


def _staggered(draws: Ints, copies: Ints, lengths: Floats, batch: PlanOptions) -> Ints | None:
    """A new order of draws that are in order of length, in which each further copy is a batch or two further up."""
    count = len(draws)
    repeated = np.flatnonzero(copies > 1)
    if not len(repeated):
        return None
    copies = copies[repeated]
    numbers = draws[repeated] % copies  # a source's neighbouring draws are the copies of one example
    batches_apart = np.maximum(2 - _SPREAD_BY_MIXING / copies, 1) if batch.shuffle else 2
    spans = (copies - 1) * batches_apart * size_limits(lengths[repeated], batch)
    # Near the top there is no room above, so the first copy moves down.
    firsts = np.minimum(repeated, count - np.minimum(spans, _MOST_LENGTHENED * count))
    places = np.arange(count, dtype=np.float64)
    places[repeated] = firsts + np.minimum(spans, count - firsts) * numbers / (copies - 1)
    return ascending(places)
