"""A slot is a place for one example in an epoch. It has a length, and takes any example that is no longer.

Batches are cut by length, so the copies of an example would share one if their slots had its own length. They get
longer ones, about a batch apart. A few neighbouring slots then make a run of one length, whose examples may trade
places.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rankwise.planning import Buckets, PlanOptions
from rankwise.planning.arrays import (
    GOLDEN_RATIO,
    Bools,
    Floats,
    Ints,
    ascending,
    ascending_scrambled,
    divide_up,
    narrowed,
    run_starts,
)
from rankwise.planning.cost import over_budget, size_limits
from rankwise.sources.mixed.draws import Lineup, length_keys

# Powers of two. A long run trains its examples more nearly when they are due, and pads too much where they are few.
_SHORT_RUN, _LONG_RUN = 16, 64
_SLOTS_FOR_LONG_RUNS = 400_000  # of one kind
_SHARE_IN_LONG_RUNS = 0.95  # the longest examples are few in any data
# Copies are two batches apart, less this many over all of them: the planner's own mixing spreads a few far enough.
_SPREAD_BY_MIXING = 6
# With two sides, the strips of the order are made for this many batches, as the planner's own are about as wide.
_BATCHES_IN_A_RUN = 3
# The share of all slots that may be lengthened to make batches for the copies of the very longest examples.
_MOST_LENGTHENED = 0.25
_MOST_SIZED = 1 << 16  # draws for which the size of a batch is worked out


@dataclass(frozen=True, eq=False)
class Slots:
    """The slots of an epoch, from short to long. Run `i` is the slots from `bounds[i]` to `bounds[i + 1]`."""

    lengths: Floats
    bounds: Ints
    draws: Ints  # the draw that each slot starts with; draws are counted source by source, in order of length
    run_size: int  # of the longest runs


def make_slots(lineups: list[Lineup], lengths: Floats, kinds: Ints | None, batch: PlanOptions) -> Slots:
    """The slots that any epoch's draws fit. `batch` says how many examples a batch holds."""
    longest = np.concatenate([lengths[:0], *(_longest_draws(lineup, lengths) for lineup in lineups)])
    count = len(longest)
    if all(lineup.count == len(lineup.examples) and lineup.weights is None for lineup in lineups):
        return Slots(longest, np.arange(count + 1), np.arange(count), run_size=1)

    usual_size = float(np.median(size_limits(longest[:: divide_up(count, 1024)], batch)))
    keys = length_keys(longest, run=_BATCHES_IN_A_RUN * usual_size)
    # Scrambled, so that the sources are interleaved where lengths are equal.
    if batch.shuffle:
        draws = ascending_scrambled(keys)
    else:  # nothing but the stagger will part an example's copies, so they start from one place
        draws = np.lexsort((last_examples(lineups) * GOLDEN_RATIO % 1, keys))
    kind_of_draw = None if kinds is None else kinds[last_examples(lineups)]
    kind_bounds = [*_put_kinds_apart(draws, over_budget(longest, batch), kind_of_draw).tolist(), count]
    copies = narrowed(np.concatenate([_copies_of_draws(lineup) for lineup in lineups]))
    run_starts_by_kind, run_lengths = [], []
    for start, stop in pairwise(kind_bounds):
        own = draws[start:stop]
        is_staggered = not batch.packed and _stagger(own, copies, longest, batch)
        starts = _starts_of_runs(len(own), is_one_sided=lengths.ndim == 1)
        run_starts_by_kind.append(start + starts)
        own_lengths = np.maximum.reduceat(longest.take(own, axis=0), starts)
        # The copies of the longest examples have been moved down, and need batches of their length there.
        run_lengths.append(np.maximum.accumulate(own_lengths) if is_staggered and lengths.ndim == 1 else own_lengths)
    bounds = np.concatenate([*run_starts_by_kind, [count]])
    sizes = np.diff(bounds)
    run_size = _LONG_RUN if sizes.max() > _SHORT_RUN else _SHORT_RUN
    return Slots(np.repeat(np.concatenate(run_lengths), sizes, axis=0), bounds, draws, run_size)


def last_examples(lineups: list[Lineup]) -> Ints:
    """For each draw, the last example in its lineup that it can be."""
    examples = (lineup.examples.take(lineup.places_of_draws(lineup.deviation)) for lineup in lineups)
    return np.concatenate([np.zeros(0, dtype=np.int32), *examples])


def _starts_of_runs(slots: int, *, is_one_sided: bool) -> Ints:
    long_runs = int(_SHARE_IN_LONG_RUNS * slots / _LONG_RUN) if is_one_sided and slots >= _SLOTS_FOR_LONG_RUNS else 0
    return np.append(np.arange(long_runs) * _LONG_RUN, np.arange(long_runs * _LONG_RUN, slots, _SHORT_RUN))


def _longest_draws(lineup: Lineup, lengths: Floats) -> Floats:
    """The longest that each of a source's draws can be in any epoch, with the draws in order of length."""
    if lengths.ndim == 1:
        return lengths.take(last_examples([lineup]))
    own, last = lengths[lineup.examples], lineup.places_of_draws(lineup.deviation)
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


def _stagger(draws: Ints, copies: Ints, lengths: Floats, batch: PlanOptions) -> bool:
    """Reorders draws that are in order of length, so that each further copy is a batch or two further up.

    `copies` and `lengths` are those of all draws. It says whether there was anything to move.
    """
    count = len(draws)
    copies = copies.take(draws)
    repeated = np.flatnonzero(copies > 1)
    if not len(repeated):
        return False
    copies = copies.take(repeated)
    gaps = (copies - 1).astype(np.float32)
    batches_apart = np.maximum(2 - _SPREAD_BY_MIXING / (gaps + 1), 1) if batch.shuffle else 2
    alike = divide_up(len(repeated), _MOST_SIZED)  # neighbors that all go by the last of them
    lasts = repeated[np.minimum(np.arange(alike, len(repeated) + alike, alike), len(repeated)) - 1]
    batch_sizes = size_limits(lengths[draws[lasts]], batch).astype(np.float32)
    spans = gaps * batches_apart * np.repeat(batch_sizes, alike)[: len(repeated)]
    firsts = repeated.astype(np.float64)
    # Near the top there is no room above, so the first copy moves down.
    top = slice(int(np.searchsorted(repeated, count - spans.max())), None)
    firsts[top] = np.minimum(firsts[top], count - np.minimum(spans[top], _MOST_LENGTHENED * count))
    spans[top] = np.minimum(spans[top], count - firsts[top])
    numbers = draws.take(repeated) % copies  # a source's neighboring draws are the copies of one example
    firsts += spans / gaps * numbers.astype(np.float32)
    places = np.arange(count, dtype=np.float64)
    places[repeated] = firsts
    draws[:] = draws.take(ascending(places))
    return True
