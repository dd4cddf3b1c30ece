"""A slot is a place for one example in an epoch. It has a length, and takes any example that is no longer.

Batches are cut by length, so the copies of an example would share one if their slots had its own length. They get
longer ones, about a batch apart. A few neighbouring slots then make a group of one length, whose examples may trade
places.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rankwise.planning import Buckets, PlanOptions
from rankwise.planning.arrays import Floats, Ints, ascending, group_numbers, run_starts
from rankwise.planning.cost import over_budget, size_limits
from rankwise.sources.mixed.draws import Lineup, length_order

GROUP_SIZE = 16  # a power of two
# Copies are two batches apart, less this many over all of them: the planner's own mixing spreads a few far enough.
_SPREAD_BY_MIXING = 6
# With two sides, the strips of the order are made for this many batches, as the planner's own are about as wide.
_BATCHES_IN_A_RUN = 3
# The share of all slots that may be lengthened to make batches for the copies of the very longest examples.
_MOST_LENGTHENED = 0.25


@dataclass(frozen=True, eq=False)
class Slots:
    """The slots of an epoch, from short to long. Group `i` is the slots from `bounds[i]` to `bounds[i + 1]`."""

    lengths: Floats
    bounds: Ints
    draws: Ints  # the draw that each slot starts with; draws are counted source by source, in order of length
    examples: Ints  # for each slot, a long one of the examples that it can get


def make_slots(lineups: list[Lineup], lengths: Floats, kinds: Ints | None, batch: PlanOptions) -> Slots:
    """The slots that any epoch's draws fit. `batch` says how many examples a batch holds."""
    found = [_longest_draws(lineup, lengths) for lineup in lineups]
    longest = np.concatenate([lengths[:0], *(own for own, _ in found)])
    examples = np.concatenate([np.zeros(0, dtype=np.int32), *(own for _, own in found)])
    count = len(longest)
    if all(lineup.count == len(lineup.examples) and lineup.weights is None for lineup in lineups):
        return Slots(longest, np.arange(count + 1), np.arange(count), examples)

    # Scrambled first, so that the sources are interleaved where lengths are equal.
    draws = np.random.default_rng(0).permutation(count)
    usual_size = float(np.median(size_limits(longest[draws[:1024]], batch)))
    draws = draws[length_order(longest[draws], run=_BATCHES_IN_A_RUN * usual_size)]
    # An example that is over the budget has a batch of its own too.
    kinds = over_budget(longest[draws], batch) + (0 if kinds is None else 2 * kinds[examples[draws]])
    by_kind = ascending(kinds)
    draws, kinds = draws[by_kind], kinds[by_kind]
    copies, numbers = (np.concatenate(parts) for parts in zip(*map(_copies_of_draws, lineups), strict=True))
    slot_lengths = longest[draws]
    starts = []
    for start, stop in pairwise([*run_starts(kinds).tolist(), count]):
        starts.append(np.arange(start, stop, GROUP_SIZE))
        own = draws[start:stop]
        if batch.packed or copies[own].max() == 1:
            continue
        own[:] = own[_staggered(copies[own], numbers[own], size_limits(longest[own], batch), mixes=batch.shuffle)]
        # The copies of the longest examples have been moved down, and need batches of their length there.
        slot_lengths[start:stop] = np.maximum.accumulate(longest[own]) if lengths.ndim == 1 else longest[own]
    bounds = np.append(np.concatenate(starts), count)
    slot_lengths = np.maximum.reduceat(slot_lengths, bounds[:-1])[group_numbers(bounds)]
    return Slots(slot_lengths, bounds, draws, examples[draws])


def _longest_draws(lineup: Lineup, lengths: Floats) -> tuple[Floats, Ints]:
    """The longest that each of a source's draws can be in any epoch, and the last example that it can be."""
    own = lengths[lineup.examples]
    draws = np.arange(lineup.count)
    last = np.searchsorted(lineup.expected[:-1], draws + lineup.deviation, side="right") - 1
    if own.ndim == 1:
        return own[last], lineup.examples[last]
    first = np.searchsorted(lineup.expected[1:], draws + 1 - lineup.deviation)
    ranges = np.stack([np.minimum(first, last), last + 1], axis=1).ravel()
    return np.maximum.reduceat(np.concatenate([own, own[-1:]]), ranges)[::2], lineup.examples[last]


def _copies_of_draws(lineup: Lineup) -> tuple[Ints, Ints]:
    """For each of a source's draws, the most copies that its example has in an epoch, and which of them it is."""
    draws = np.arange(lineup.count)
    rates = np.diff(lineup.expected)
    places = np.searchsorted(lineup.expected[1:], draws + 0.5)
    copies = np.maximum(np.ceil(rates[places] - 1e-6), 1).astype(np.int64)
    return copies, draws % copies


def kinds_of(lengths: Floats, groups: Ints | None, options: PlanOptions) -> Ints | None:
    """A number for each example's group and bucket, or None if there are neither. Two kinds share no batch."""
    if not isinstance(options.buckets, Buckets):
        return groups
    buckets = np.searchsorted(options.buckets.edges, lengths)
    return buckets if groups is None else groups.astype(np.int64) * (len(options.buckets.edges) + 1) + buckets


def _staggered(copies: Ints, numbers: Ints, batch_sizes: Ints, *, mixes: bool) -> Ints:
    """A new order of draws that are in order of length, in which each further copy is a batch or two further up."""
    count = len(copies)
    batches_apart = np.maximum(2 - _SPREAD_BY_MIXING / copies, 1) if mixes else 2
    spans = (copies - 1) * batches_apart * batch_sizes
    places = np.arange(count)
    # Near the top there is no room above, so the first copy moves down.
    firsts = np.minimum(places, count - np.minimum(spans, _MOST_LENGTHENED * count))
    spans = np.minimum(spans, count - firsts)
    return ascending(firsts + spans * numbers / np.maximum(copies - 1, 1))
