"""Turns a mix's shares into a number of examples from each source."""

from dataclasses import dataclass

import numpy as np

from rankwise.planning.arrays import Bools, Floats, Ints, index_type
from rankwise.planning.cost import both_sides
from rankwise.planning.groups import members_by_group
from rankwise.sources.mix import Mix


@dataclass(frozen=True, eq=False)
class Quota:
    """What one source gives to an epoch."""

    examples: Ints  # those that may be drawn, as rising indices into the whole mix
    weights: Floats | None  # one for each of them, or None if all weigh the same
    count: int  # how many are drawn, repeats included

    @property
    def rates(self) -> Floats:
        """How often each example is drawn, on average."""
        if self.weights is None:
            return np.full(len(self.examples), self.count / len(self.examples))
        return self.weights * self.count / self.weights.sum()

    @property
    def picks(self) -> slice | Ints:
        """Indexes the examples in an array for the whole mix, with no copy where none is left out between them."""
        first, last = int(self.examples[0]), int(self.examples[-1])
        return slice(first, last + 1) if last - first + 1 == len(self.examples) else self.examples

    def total(self, lengths: Floats) -> float:
        """The summed length of an epoch's draws, on average."""
        return self.count * float(np.average(both_sides(lengths[self.picks]), weights=self.weights))


def quotas_of(mix: Mix, usable: Bools, size: int | None = None) -> list[Quota]:
    """The quotas that meet the mix's shares with `size` examples, by default a whole epoch's."""
    assert mix.lengths is not None
    if size is None:
        size = mix.epoch_size or int(usable.sum())
    candidates = []
    portions = []
    for name, share in mix.shares().items():
        if not share:
            continue
        examples, weights = _candidates(mix, name, usable)
        if mix.share_of == "length":
            mean_length = np.average(both_sides(mix.lengths[examples]), weights=weights)
            if not mean_length:
                raise ValueError(f"The source {name!r} has only lengths of 0, so it cannot have a share of the length.")
            share /= mean_length
        candidates.append((examples, weights))
        portions.append(share)
    counts = _apportion(np.array(portions), size)
    return [Quota(*candidate, count) for candidate, count in zip(candidates, counts, strict=True) if count]


def exact_quotas(sources: list[Ints], draws: Ints) -> list[Quota]:
    """The quotas under which each example is drawn as often as `draws` says. `sources` has each one's examples."""
    quotas = []
    for source in sources:
        examples = source[draws[source] > 0]
        if len(examples):
            weights = draws[examples].astype(np.float64)
            quotas.append(Quota(examples, _unless_equal(weights), int(weights.sum())))
    return quotas


def split_by_kind(quota: Quota, kinds: Ints, *, spare: float) -> list[Quota]:
    """A quota for each kind of a source's examples, with `spare` more draws than that kind gets on average."""
    rates = quota.rates
    return [
        Quota(
            quota.examples[own],
            None if quota.weights is None else _unless_equal(quota.weights[own]),
            max(1, round(rates[own].sum() + spare)),
        )
        for own in members_by_group(kinds[quota.examples])
    ]


def _candidates(mix: Mix, name: str, usable: Bools) -> tuple[Ints, Floats | None]:
    span = mix.spans[name]
    weights = np.asarray(mix.example_weights(name))
    is_candidate = usable[span] & (weights > 0) if weights.ndim else usable[span]
    if not is_candidate.any() or not weights.any():
        raise ValueError(
            f"oversize='drop' leaves out every example of the source {name!r}, so its share cannot be met. Raise "
            "max_tokens, or give that source a weight of 0."
        )
    examples = np.arange(span.start, span.stop, dtype=index_type(len(usable)))[is_candidate]
    return examples, _unless_equal(weights[is_candidate]) if weights.ndim else None


def _unless_equal(weights: Floats) -> Floats | None:
    return None if weights.min() == weights.max() else weights


def _apportion(portions: Floats, size: int) -> list[int]:
    """Whole numbers in these proportions that add up to `size`, by the largest remainders."""
    exact = portions * size / portions.sum()
    counts = np.floor(exact).astype(np.int64)
    by_remainder = np.argsort(counts - exact, kind="stable")
    counts[by_remainder[: size - counts.sum()]] += 1
    # Every epoch rounds alike, so a source that is rounded down to nothing would never be seen.
    for source in np.flatnonzero(counts == 0):
        if counts.max() > 1:
            counts[counts.argmax()] -= 1
            counts[source] = 1
    return counts.tolist()
