"""Sorts a source's examples into groups of like length. Any example of a group fits any slot of that group.

A group costs padding, as its slots are as long as its longest example. So groups are as small as two needs allow.
Each group must give an example to every epoch, and a group whose examples repeat must hold more of them than one
batch takes from it.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rankwise.planning import Buckets, PlanOptions
from rankwise.planning.arrays import Floats, Ints, ascending, group_numbers, run_starts, sort_exactly
from rankwise.planning.cost import both_sides, over_budget, size_limits
from rankwise.sources.mixed.quotas import Quota

_LEAST_DRAWS = 2  # from a group in an epoch, so that rounding never leaves it with none
_LENGTH_BINS = 32  # in which a source's share of the batches is estimated
_SAMPLED_EXAMPLES = 4096
_DEVIATIONS = 3  # by which a batch may take more than its usual number from a source, and still repeat nothing


@dataclass(frozen=True, eq=False)
class Groups:
    """Group `i` of one source holds the examples `order[bounds[i]:bounds[i + 1]]`."""

    count: int  # the source's draws in an epoch
    order: Ints  # indices into the whole mix
    bounds: Ints
    weights: Floats | None  # in that order, or None if all weigh the same
    longest: Floats  # in each group, on each side
    kinds: Ints  # of each group; see `length_kinds`
    most_draws: float  # of any one example in an epoch, on average

    def expected_before(self, places: Ints) -> Floats:
        """How many of an epoch's draws come from the examples before these places in `order`, on average."""
        if self.weights is None:
            return places.astype(np.float64) * self.count / len(self.order)
        sums = np.concatenate([[0], np.cumsum(self.weights)])
        return np.where(
            places == len(self.order), self.count, np.minimum(sums[places] * self.count / sums[-1], self.count)
        )

    def shuffled(self, rng: np.random.Generator) -> Ints:
        """`order`, with each group's examples in random order."""
        return self.order[ascending(group_numbers(self.bounds) + rng.random(len(self.order)) / 2)]


def make_groups(quotas: list[Quota], lengths: Floats, options: PlanOptions, batch: PlanOptions) -> list[Groups]:
    """The groups of each source. `batch` says how many examples a batch holds."""
    if not quotas:
        return []
    edges, local_shares = _local_shares(quotas, lengths)
    groups = []
    for quota, shares in zip(quotas, local_shares, strict=True):
        own = lengths[quota.examples]
        rates = quota.rates
        batch_sizes = size_limits(own, batch) if rates.max() > 0.5 else np.ones(len(own), dtype=np.int64)
        usual = batch_sizes * shares[np.searchsorted(edges, both_sides(own))]
        in_one_batch = np.minimum(batch_sizes, usual + _DEVIATIONS * np.sqrt(usual) + 1)
        parts = rates / _draws_of_a_group(rates, in_one_batch)
        groups.append(_cut(quota, own, parts, length_kinds(own, options)))
    return groups


def length_kinds(lengths: Floats, options: PlanOptions) -> Ints:
    """A number for each example. Examples of two kinds share no batch: they differ in bucket, or one is oversize."""
    kinds = over_budget(lengths, options).astype(np.int64)
    if isinstance(options.buckets, Buckets):
        kinds += np.searchsorted(options.buckets.edges, lengths)
    return kinds


def _local_shares(quotas: list[Quota], lengths: Floats) -> tuple[Floats, Floats]:
    """The edges of some bins of length, and each source's share of the draws in each bin."""
    sampled_lengths = []
    sampled_draws = []
    for quota in quotas:
        stride = max(1, len(quota.examples) // _SAMPLED_EXAMPLES)
        sampled_lengths.append(both_sides(lengths[quota.examples[::stride]]))
        sampled_draws.append(quota.rates[::stride] * stride)
    order, ordered = sort_exactly(np.concatenate(sampled_lengths))
    draws_up_to = np.cumsum(np.concatenate(sampled_draws)[order])
    edges = ordered[np.searchsorted(draws_up_to, draws_up_to[-1] * np.arange(1, _LENGTH_BINS) / _LENGTH_BINS)]
    draws = np.array(
        [
            np.bincount(np.searchsorted(edges, own), weights=own_draws, minlength=_LENGTH_BINS)
            for own, own_draws in zip(sampled_lengths, sampled_draws, strict=True)
        ]
    )
    return edges, draws / np.maximum(draws.sum(axis=0), 1e-12)


def _draws_of_a_group(rates: Floats, in_one_batch: Floats) -> Floats:
    """For each example, the fewest draws that its group may have in an epoch."""
    most = rates.max()
    if (rates == 1).all():
        return rates
    if most >= 1:
        return np.maximum(np.ceil(in_one_batch) * most, _LEAST_DRAWS)
    # Rounding may add a draw to a group, so it needs an example to spare, or else room for a repeat.
    examples = np.minimum(1 / (1 - most), np.maximum(in_one_batch, len(rates) / 128))
    return np.maximum(np.ceil(examples) * most, _LEAST_DRAWS)


def _cut(quota: Quota, lengths: Floats, parts: Floats, kinds: Ints) -> Groups:
    """Cuts the examples, in order of length, into groups whose `parts` add up to about one."""
    order = _length_order(lengths, kinds, groups=parts.sum())
    parts, kinds = parts[order], kinds[order]
    starts = []
    kind_bounds = np.append(run_starts(kinds), len(kinds)).tolist()
    for start, stop in pairwise(kind_bounds):
        # From the longest down, so that the shortest group takes what is left over.
        sums = np.cumsum(parts[start:stop][::-1])
        numbers = np.floor(sums - parts[start:stop][::-1] / 2)
        numbers = np.minimum(numbers, max(np.floor(sums[-1] + 1e-6) - 1, 0))
        starts.append(start + run_starts(numbers[::-1]))
    firsts = np.concatenate(starts)
    return Groups(
        count=quota.count,
        order=quota.examples[order],
        bounds=np.append(firsts, len(order)),
        weights=None if quota.weights is None else quota.weights[order],
        longest=np.maximum.reduceat(lengths[order], firsts),
        kinds=kinds[firsts],
        most_draws=float(quota.rates.max()),
    )


def _length_order(lengths: Floats, kinds: Ints, *, groups: float) -> Ints:
    """An order in which neighbours are alike in length, and each kind is together."""
    if lengths.ndim == 1:
        return sort_exactly(lengths)[0]
    # Strips of the first side, which go up and down the second in turn.
    strips = np.empty(len(lengths), dtype=np.int64)
    strips[ascending(lengths[:, 0])] = np.arange(len(lengths)) * max(1, round(groups**0.5)) // len(lengths)
    along = np.where(strips % 2, -lengths[:, 1], lengths[:, 1])
    return np.lexsort((along, strips, kinds))
