"""A slot is a place for one example in an epoch. It has a length, and takes an example that is no longer."""

import numpy as np

from rankwise.planning.arrays import Floats, Ints, ascending, bounds_of, group_numbers
from rankwise.sources.mixed.groups import Groups

# After a change of weights some groups are a few draws behind, and catch up in slots that are this much too long.
_MOST_SPARE_SLOTS = 4
_SLOTS_FOR_EACH_SPARE = 500
# A group's slots all have one length unless its examples repeat more often than this.
_MOST_DRAWS_UNSPREAD = 2


def slot_lengths(groups: Groups, *, longest_of_kind: dict[int, Floats], packed: bool) -> Floats:
    """The lengths of one source's slots, group after group. `longest_of_kind` is over the whole mix."""
    expected = groups.expected_before(groups.bounds[1:])
    slots = np.arange(groups.count)
    # A group's draws are rounded up in one epoch and down in another, so a slot may serve two groups.
    lower = np.searchsorted(np.ceil(expected), slots, side="right")
    upper = np.searchsorted(np.floor(expected), slots, side="right")
    lengths = np.maximum(groups.longest[lower], groups.longest[upper])
    if groups.most_draws > _MOST_DRAWS_UNSPREAD and not packed:
        lengths = np.maximum(lengths, _spread(groups, lower, longest_of_kind))
    is_one_run = lengths.ndim == 1 and groups.kinds[0] == groups.kinds[-1]
    if is_one_run and groups.count % len(groups.order) and groups.weights is None:
        spare = min(_MOST_SPARE_SLOTS, groups.count // _SLOTS_FOR_EACH_SPARE)
        lengths = lengths[np.minimum(slots + spare, groups.count - 1)]
    return lengths


def _spread(groups: Groups, slot_groups: Ints, longest_of_kind: dict[int, Floats]) -> Floats:
    """Lengths that rise evenly from each group's longest to the next group's.

    Many slots of one length would fill batches by themselves, and such batches would hold one source alone.
    """
    longest = groups.longest
    following = np.concatenate([longest[1:], longest[-1:]])
    for last in np.flatnonzero(np.diff(groups.kinds, append=-1)).tolist():
        width = longest[last] - longest[max(last - 1, 0)]
        following[last] = np.minimum(longest[last] + width, longest_of_kind[int(groups.kinds[last])])
    sizes = np.bincount(slot_groups, minlength=len(longest))
    depth = (np.arange(groups.count) - bounds_of(sizes)[slot_groups]) / sizes[slot_groups]
    if longest.ndim == 2:
        depth = depth[:, None]
    rise = depth * np.maximum(following - longest, 0)[slot_groups]
    # Between two whole lengths there would be no slots of other sources.
    is_whole = np.all(longest == np.floor(longest))
    return longest[slot_groups] + (np.floor(rise) if is_whole else rise)


def fits(groups: Groups, lengths: Floats, draws: Ints) -> bool:
    """Whether these draws, given for the whole mix, fill the source's slots, which have these lengths."""
    by_group = np.add.reduceat(draws[groups.order], groups.bounds[:-1])
    if by_group.sum() != groups.count:
        return False
    return bool(np.all(np.repeat(groups.longest, by_group, axis=0) <= lengths))


def fill(groups: Groups, draws: Ints, seen: Ints, times: Ints, rng: np.random.Generator) -> Ints:
    """The example in each of a source's slots. `times` says when each slot is trained.

    The examples of a group take turns, so that the copies of one are as far apart in time as they can be.
    """
    own_draws = draws[groups.order]
    if own_draws.max() <= 1:
        return groups.order[own_draws > 0]
    example_groups = group_numbers(groups.bounds)
    copy_bounds = bounds_of(own_draws)
    places = group_numbers(copy_bounds)  # of each copy's example, in `groups.order`
    copy_numbers = np.arange(groups.count) - copy_bounds[places]
    turns = rng.random(len(own_draws))
    if groups.weights is None:
        # Round after round in one order, in which those that are drawn most, and then those seen least, are first.
        own_seen = seen[groups.order]
        turns = (own_draws.max() - own_draws + (own_seen + turns) / (own_seen.max() + 1)) / (np.ptp(own_draws) + 1)
        due = (copy_numbers + turns[places]) / own_draws.max()
    else:
        due = (copy_numbers + turns[places]) / own_draws[places]
    slot_groups = example_groups[places]
    examples = np.empty(groups.count, dtype=groups.order.dtype)
    examples[_sort_by_group(slot_groups, times / (times.max() + 1))] = groups.order[
        places[_sort_by_group(slot_groups, due)]
    ]
    return examples


def _sort_by_group(groups: Ints, fractions: Floats) -> Ints:
    """Indices that sort by group, and within a group by a number from 0 to 1."""
    return ascending(groups + fractions / 2)
