"""Two ways to put falling whole-number costs into bins. Both give the bin of each cost."""

from bisect import bisect_right

import numpy as np

from rankwise.planning.arrays import Ints, ascending, index_type, run_starts

_JITTER = 32  # neighbours in length that are dealt in random order


def to_lightest(costs: Ints, count: int, budget: int, limit: int, rng: np.random.Generator | None) -> Ints:
    """Deals to the lightest of `count` bins, a round at a time. Loads come out level, but may pass the budget."""
    owner = np.empty(len(costs), dtype=index_type(count))
    owner[:count] = np.arange(count)
    load, sizes = costs[:count].copy(), np.ones(count, dtype=np.int64)
    left, placed = float(costs[count:].sum(dtype=np.float64)), count
    while placed < len(costs):
        roomy = np.flatnonzero((sizes < limit) & (load <= budget))
        roomy = roomy if len(roomy) else np.flatnonzero(sizes < limit)
        lightest = roomy[ascending(load[roomy])]
        # Only bins that the lightest would catch up with take part; the rest hold long examples.
        level = load[lightest[0]] + max(costs[placed], left / count / 4)
        takers = np.count_nonzero(load[lightest] < level) if costs[placed] else len(lightest)
        lightest = lightest[: min(takers, len(costs) - placed)]
        if rng is not None:
            _jitter(lightest, rng)
        dealt = costs[placed : placed + len(lightest)]
        owner[placed : placed + len(lightest)] = lightest
        load[lightest] += dealt
        sizes[lightest] += 1
        left -= float(dealt.sum(dtype=np.float64))
        placed += len(lightest)
    return owner


def _jitter(values: Ints, rng: np.random.Generator) -> None:
    whole = len(values) - len(values) % _JITTER
    blocks = values[:whole].reshape(-1, _JITTER)
    blocks[:] = blocks[:, rng.permutation(_JITTER)]
    rng.shuffle(values[whole:])


def first_fit(costs: Ints, budget: int, limit: int) -> Ints:
    """Fills each bin with the largest costs that fit, which packs tighter where a bin holds only a few.

    A bin's pattern is repeated for as long as its costs last, so the work grows with the distinct costs alone.
    """
    starts = run_starts(costs)[::-1]
    values, cursors = costs[starts].tolist(), starts.tolist()
    stock = (-np.diff(starts, prepend=len(costs))).tolist()
    runs, bins = [], 0
    while values:
        room, seats, kind, pattern = max(budget, values[-1]), limit, len(values) - 1, []
        while kind >= 0 and seats:
            each = min(stock[kind], seats, room // values[kind] if values[kind] else seats)
            pattern.append((kind, each))
            room, seats = room - each * values[kind], seats - each
            kind = bisect_right(values, room, hi=kind) - 1 if values[kind] <= budget else -1
        copies = min(stock[kind] // each for kind, each in pattern)
        for kind, each in pattern:
            runs.append((cursors[kind], bins, each, copies * each))
            cursors[kind] += copies * each
            stock[kind] -= copies * each
            if not stock[kind]:
                del values[kind], cursors[kind], stock[kind]
        bins += copies
    begin, first_bin, per_bin, length = np.array(sorted(runs)).T
    return np.repeat(first_bin, length) + (np.arange(len(costs)) - np.repeat(begin, length)) // np.repeat(
        per_bin, length
    )
