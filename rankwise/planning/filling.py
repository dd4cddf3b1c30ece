"""Two ways to put falling whole-number costs into packs. Both give the pack of each cost."""

from bisect import bisect_right

import numpy as np

from rankwise.planning.arrays import Ints, ascending, index_type, run_starts

LARGE_PACK = 256  # examples; larger packs are worth dealing in bulk
_JITTER = 32  # neighbours in length that are dealt in random order


def to_lightest(
    costs: Ints, count: int, budget: int, limit: int, rng: np.random.Generator | None, *, in_bulk: bool
) -> Ints:
    """Deals to the lightest of `count` packs, a round at a time. Loads come out level, but may pass the budget.

    No pack gets more than `limit` costs. With `rng`, each round is dealt in a slightly random order.
    `in_bulk` deals many rounds at a time while packs have much room, which is far quicker for large packs.
    """
    owner = np.empty(len(costs), dtype=index_type(count))
    owner[:count] = np.arange(count)
    load = costs[:count].copy()
    sizes = np.ones(count, dtype=np.int64)
    left = float(costs[count:].sum(dtype=np.float64))
    placed = count
    while placed < len(costs):
        roomy = np.flatnonzero((sizes < limit) & (load <= budget))
        if not len(roomy):
            roomy = np.flatnonzero(sizes < limit)
        takers = roomy[ascending(load[roomy])]
        # Only packs that the lightest would catch up with take part; the rest hold long examples.
        stride = max(costs[placed], left / count / 4)
        if costs[placed]:
            takers = takers[: np.count_nonzero(load[takers] < load[takers[0]] + stride)]
        takers = takers[: len(costs) - placed]
        if rng is not None:
            _jitter(takers, rng)

        rounds = 1
        if in_bulk:
            seats = min(limit - int(sizes[takers].max()), (len(costs) - placed) // len(takers))
            rounds = min(seats, int(stride / costs[placed])) if costs[placed] else seats
        dealt = slice(placed, placed + rounds * len(takers))
        if rounds == 1:
            owner[dealt] = takers
            load[takers] += costs[dealt]
        else:
            turns = np.tile(takers, (rounds, 1))
            owner[dealt] = (turns if rng is None else rng.permuted(turns, axis=1)).ravel()
            np.add.at(load, owner[dealt], costs[dealt])
        sizes[takers] += rounds
        left -= float(costs[dealt].sum(dtype=np.float64))
        placed = dealt.stop
    return owner


def _jitter(values: Ints, rng: np.random.Generator) -> None:
    whole = len(values) - len(values) % _JITTER
    blocks = values[:whole].reshape(-1, _JITTER)
    blocks[:] = blocks[:, rng.permutation(_JITTER)]
    rng.shuffle(values[whole:])


def first_fit(costs: Ints, budget: int, limit: int) -> Ints:
    """Fills each pack with the largest costs that fit, which packs tighter where a pack holds only a few.

    A pack's pattern is repeated for as long as its costs last, so the work grows with the distinct costs alone.
    """
    starts = run_starts(costs)[::-1]
    # For each distinct cost, rising: its value, the place of its next example, and how many are left.
    values = costs[starts].tolist()
    cursors = starts.tolist()
    stock = (-np.diff(starts, prepend=len(costs))).tolist()
    runs = []  # (first place, first pack, examples in each pack, examples)
    packs = 0
    while values:
        pattern = _fullest_pattern(values, stock, budget, limit)
        copies = min(stock[kind] // each for kind, each in pattern)
        for kind, each in pattern:
            runs.append((cursors[kind], packs, each, copies * each))
            cursors[kind] += copies * each
            stock[kind] -= copies * each
            if not stock[kind]:
                del values[kind], cursors[kind], stock[kind]
        packs += copies

    first_place, first_pack, each, examples = np.array(sorted(runs)).T
    place_in_run = np.arange(len(costs)) - np.repeat(first_place, examples)
    return np.repeat(first_pack, examples) + place_in_run // np.repeat(each, examples)


def _fullest_pattern(values: list[int], stock: list[int], budget: int, limit: int) -> list[tuple[int, int]]:
    """One pack, as (index in `values`, how many of them), from the largest value down."""
    kind = len(values) - 1
    if values[kind] > budget:
        return [(kind, 1)]
    pattern = []
    room, seats = budget, limit
    while kind >= 0 and seats:
        fitting = room // values[kind] if values[kind] else seats
        each = min(stock[kind], seats, fitting)
        pattern.append((kind, each))
        room -= each * values[kind]
        seats -= each
        kind = bisect_right(values, room, hi=kind) - 1
    return pattern
