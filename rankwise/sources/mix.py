"""Several sources of examples, and the share of training that each gets. It imports no torch."""

import hashlib
import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from numbers import Real
from types import MappingProxyType
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from rankwise.lengths.digest import digest
from rankwise.planning import as_lengths
from rankwise.planning.arrays import Floats
from rankwise.planning.cost import both_sides
from rankwise.planning.options import one_of, whole_number

ShareOf = Literal["examples", "length"]
Weights = Mapping[str, float | ArrayLike] | ArrayLike


class Mix:
    """Trains on several sources in set shares. Give it to `BucketLoader` or `StreamBucketLoader` as the dataset.

    Examples come unchanged, and `loader.step.sources` names the source of each. A source is gone through whole
    before any of it repeats, across epochs. Every rank must build the same mix.

    Args:
        sources: The datasets or streams, by name. One that is itself a `Mix` divides its share among its own sources,
            which are then named like "speech/english". Its `epoch_size`, if it has one, stands for its size.
        lengths: For sources that are read by index, each one's lengths, by name. `mix.lengths` joins them.
            A source that is a `Mix` has its own already.
        weights: Each source's weight, by name. Its share is its part of their sum. By default it is the source's
            size. An indexed source may have a weight for each example instead, and then weighs their sum. One
            array for all examples, in the order of `mix.lengths`, does the same.
        temperature: With T, each source's weight is raised to the power 1/T. A higher T evens the shares out.
        share_of: Whether shares are of the examples, or of their total length.
        epoch_size: The examples in an epoch. By default, as many as the sources hold together.

    Example:
        >>> texts = {"en": ["one", "two", "three"], "de": ["eins"]}
        >>> mix = Mix(texts, lengths={"en": [3, 3, 5], "de": [4]}, weights={"en": 1, "de": 1})
        >>> mix.shares()
        {'en': 0.5, 'de': 0.5}
    """

    def __init__(
        self,
        sources: Mapping[str, Any],
        *,
        lengths: Mapping[str, ArrayLike] | None = None,
        weights: Weights | None = None,
        temperature: float | None = None,
        share_of: ShareOf = "examples",
        epoch_size: int | None = None,
    ) -> None:
        if not isinstance(sources, Mapping) or not sources or not all(isinstance(name, str) for name in sources):
            raise TypeError(
                f"sources is {type(sources).__name__} {sources!r:.60}, so the parts of the mix have no names. "
                "Give a dict with at least one source, such as {'en': english, 'de': german}."
            )
        one_of("share_of", share_of, ("examples", "length"))
        self.share_of = share_of
        self._parts = dict(sources)  # as given
        self._mixes = {name: source for name, source in sources.items() if isinstance(source, Mix)}
        self.sources = self._flattened()
        self.epoch_size = None if epoch_size is None else whole_number("epoch_size", epoch_size)
        self.lengths: Floats | None = None  # of all sources' examples, source after source
        self.spans: dict[str, slice] = {}  # where each source is among them
        if lengths is not None or any(mix.lengths is not None for mix in self._mixes.values()):
            self._join_lengths({} if lengths is None else lengths)
        self._changes = 0
        self.weights = weights
        self.temperature = temperature

    @property
    def weights(self) -> Mapping[str, float | Floats] | None:
        """The weights by name. Assign new ones on every rank, and they hold from the loader's next pass."""
        return None if self._weights is None else MappingProxyType(self._weights)

    @weights.setter
    def weights(self, weights: Weights | None) -> None:
        self._weights = None if weights is None else self._checked_weights(weights)
        self._digests = [digest(weight) for weight in (self._weights or {}).values()]
        self._changes += 1

    @property
    def temperature(self) -> float | None:
        """The temperature. It may be assigned like `weights`."""
        return self._temperature

    @temperature.setter
    def temperature(self, temperature: float | None) -> None:
        if temperature is not None and not (_is_number(temperature) and temperature > 0):
            raise ValueError(
                f"temperature={temperature!r} cannot be used. Give a number above zero: 1 leaves the shares as they "
                "are, and a higher one evens them out."
            )
        self._temperature = None if temperature is None else float(temperature)
        self._changes += 1

    @property
    def changes(self) -> int:
        """How often weights or a temperature have been assigned."""
        return self._changes + sum(mix.changes for mix in self._mixes.values())

    def shares(self, sizes: Mapping[str, float] | None = None) -> dict[str, float]:
        """Each source's share of the next epoch, in the unit of `share_of`. They add up to 1.

        Args:
            sizes: Of any sources that cannot tell their own, for where there are no weights.
        """
        if self._weights is None:
            totals = np.array([self._size(name, sizes or {}) for name in self._parts])
        else:
            totals = np.array([np.sum(self._weights[name]) for name in self._parts])
        if not totals.any():
            raise ValueError(f"The mix's sources have no {self.share_of} to share out. Give weights=.")
        exponent = 1 / (self._temperature or 1)
        # Scaled first, so that a low temperature cannot overflow.
        tempered = np.where(totals > 0, (totals / totals.max()) ** exponent, 0)
        shares = {}
        for name, share in zip(self._parts, (tempered / tempered.sum()).tolist(), strict=True):
            if name not in self._mixes:
                shares[name] = share
                continue
            for inner, part in self._mixes[name].shares(_inside(name, sizes or {})).items():
                shares[f"{name}/{inner}"] = share * part
        return shares

    def sources_without_weight(self) -> list[str]:
        """The sources whose sizes decide shares."""
        if self._weights is None:
            return list(self.sources)
        return [f"{name}/{inner}" for name, mix in self._mixes.items() for inner in mix.sources_without_weight()]

    def example_weights(self, name: str) -> float | Floats:
        """What the examples of one of `sources` weigh against each other; one number if all weigh the same."""
        if name in self._parts:
            return 1.0 if self._weights is None else self._weights[name]
        inner = {f"{outer}/{own}": (mix, own) for outer, mix in self._mixes.items() for own in mix.sources}
        mix, own_name = inner[name]
        return mix.example_weights(own_name)

    def count_examples(self) -> None:
        """Gives every example the length 1, for sources that are read by index and batched by group alone."""
        for mix in self._mixes.values():
            mix.count_examples()
        self._join_lengths({name: np.ones(len(source)) for name, source in self._parts.items()})

    def weights_digest(self) -> str:
        """A short name for all that decides the shares, by which ranks and checkpoints compare it."""
        settings: tuple[Any, ...] = self._digests, self._temperature, self.share_of, self.epoch_size
        settings += tuple(mix.weights_digest() for mix in self._mixes.values())
        return hashlib.sha256(repr(settings).encode()).hexdigest()[:16]

    def locate(self, index: int) -> tuple[str, int]:
        """The source of an example that `loader.step.indices` names, and its index in that source."""
        if not 0 <= index < len(self):
            raise IndexError(f"The mix has {len(self)} examples, so there is none at index {index}.")
        name = self._names[bisect_right(self._stops, index)]
        return name, index - self.spans[name].start

    def __len__(self) -> int:
        if self.lengths is None:
            raise TypeError("A Mix with no lengths= is a stream, which has no length and cannot be read by index.")
        return len(self.lengths)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int) -> Any:
        name, own_index = self.locate(index)
        return self.sources[name][own_index]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        """Torch's DataLoader and Subset read through this method, and our loaders do not."""
        raise TypeError(
            "This Mix is being read as a plain dataset, which would ignore its weights. Give the mix itself to "
            "BucketLoader or StreamBucketLoader. Measure, split or wrap each source before you mix them."
        )

    def _flattened(self) -> dict[str, Any]:
        named = []
        for name, source in self._parts.items():
            if name not in self._mixes:
                named.append((name, source))
            elif source.share_of == self.share_of:
                named += [(f"{name}/{inner}", own) for inner, own in source.sources.items()]
            else:
                raise ValueError(
                    f"The source {name!r} is a Mix with share_of={source.share_of!r} inside one with "
                    f"{self.share_of!r}, so their shares cannot be multiplied. Give both the same."
                )
        if len(dict(named)) < len(named):
            raise ValueError(f"Two of the sources {[name for name, _ in named]} have one name. Rename one of them.")
        return dict(named)

    def _join_lengths(self, lengths: Mapping[str, ArrayLike]) -> None:
        if isinstance(lengths, Mapping):
            lengths = {**{name: mix.lengths for name, mix in self._mixes.items() if mix.lengths is not None}, **lengths}
        self._check_names("lengths", lengths)
        parts = []
        for name in self._parts:
            own, mix = self._checked_lengths(name, lengths[name]), self._mixes.get(name)
            if mix is not None and (mix.lengths is None or not np.array_equal(own, mix.lengths)):
                raise ValueError(
                    f"The source {name!r} is a Mix, and lengths has others for it. Give that mix its lengths=."
                )
            parts += [own] if mix is None else [own[span] for span in mix.spans.values()]
        if len({part.ndim for part in parts}) > 1:
            raise ValueError(
                "Some sources have one length for each example and some have two, so they cannot share a batch. "
                "Give all of them the same columns."
            )
        self.lengths = np.concatenate(parts)
        self.lengths.flags.writeable = False
        self._names = list(self.sources)
        self._stops = list(accumulate(len(part) for part in parts))
        for name, part, stop in zip(self._names, parts, self._stops, strict=True):
            self.spans[name] = slice(stop - len(part), stop)

    def _checked_lengths(self, name: str, lengths: ArrayLike) -> Floats:
        try:
            return as_lengths(lengths)
        except ValueError as error:
            raise ValueError(f"In the source {name!r}: {error}") from None

    def _check_names(self, argument: str, given: Any) -> None:
        if isinstance(given, Mapping) and set(given) == set(self._parts):
            return
        found = f"has the names {list(given)}" if isinstance(given, Mapping) else f"is a {type(given).__name__}"
        raise ValueError(
            f"{argument} {found}, so it cannot be matched to the sources. Give a dict with an entry for each of "
            f"{list(self._parts)}."
        )

    def _checked_weights(self, weights: Weights) -> dict[str, float | Floats]:
        by_name: Any = weights
        if (
            self.lengths is not None
            and not (self._mixes or isinstance(weights, Mapping))
            and np.shape(weights) == (len(self),)
        ):
            joined = np.asarray(weights)
            by_name = {name: joined[span] for name, span in self.spans.items()}
        self._check_names("weights", by_name)
        checked = {name: self._checked_weight(name, by_name[name]) for name in self._parts}
        if not any(np.any(weight) for weight in checked.values()):
            raise ValueError("All weights are zero, so there is nothing to train on. Give some source a weight.")
        return checked

    def _checked_weight(self, name: str, weight: Any) -> float | Floats:
        try:
            values = np.array(weight if not isinstance(weight, (str, bytes)) else None, dtype=np.float64)
        except (TypeError, ValueError):
            values = np.array(math.nan)
        if not np.all((values >= 0) & (values < math.inf)):
            raise ValueError(
                f"weights[{name!r}] is {weight!r:.60}, which gives no share. Give finite numbers, zero or more."
            )
        if values.ndim == 0:
            return float(values)
        if name in self._mixes:
            raise ValueError(f"weights[{name!r}] is for a Mix, which weighs its own examples. Give one number.")
        if self.lengths is None:
            raise ValueError(
                f"weights[{name!r}] has a weight for each example, which a stream cannot follow. Give one number, "
                "or give lengths= and use BucketLoader."
            )
        examples = len(self.lengths[self.spans[name]])
        if values.shape != (examples,):
            raise ValueError(
                f"weights[{name!r}] has the shape {values.shape}, but that source has {examples} examples. Give one "
                "number for the source, or one for each example."
            )
        values.flags.writeable = False
        return values

    def _size(self, name: str, sizes: Mapping[str, float]) -> float:
        """A source's weight where none is given."""
        if name in sizes:
            return sizes[name]
        if name in self._mixes:
            mix = self._mixes[name]
            if mix.epoch_size is not None and self.share_of == "examples":
                return mix.epoch_size
            return sum(mix._size(inner, _inside(name, sizes)) for inner in mix._parts)
        if self.lengths is not None:
            lengths = self.lengths[self.spans[name]]
            return float(both_sides(lengths).sum() if self.share_of == "length" else len(lengths))
        source = self.sources[name]
        # A lazy manifest counts itself by reading all of it, which for an endless one never ends.
        is_counted = hasattr(source, "__len__") and getattr(source, "is_lazy", False) is not True
        if self.share_of == "examples" and is_counted:
            return float(len(source))
        raise ValueError(
            f"The size of the stream {name!r} is not known, so its share cannot follow from it. Give weights= with "
            "each source's size, in examples or hours. A temperature then applies to those."
        )


def check_same_shares(by_rank: Sequence[tuple[dict[str, float], str | None]]) -> None:
    """Raises unless all ranks have the same shares, and the same digest of the weights where they give one."""
    for rank, own in enumerate(by_rank):
        if own != by_rank[0]:
            raise ValueError(
                f"The ranks were given different weights for the mix: rank 0 has the shares {by_rank[0][0]}, rank "
                f"{rank} has {own[0]}. Their plans would not match. Give every rank the same weights and temperature."
            )


def _inside(outer: str, by_name: Mapping[str, float]) -> dict[str, float]:
    """The entries for the sources of the mix that is called `outer`, by their names within it."""
    return {name.removeprefix(f"{outer}/"): value for name, value in by_name.items() if name.startswith(f"{outer}/")}


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
