"""Examples with what is known of them, column by column, so that a buffer costs little Python for each."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np

from rankwise.distributed.exchange import StreamError
from rankwise.planning.arrays import Bools, Floats, Ints
from rankwise.sources.contents import FINGERPRINTS


@dataclass
class Items:
    """An item is an example, or for pre-bucketed data a whole batch. A column that is not needed is None."""

    lengths: Floats  # zero for an item with no examples
    counts: Ints  # of the examples to train: none if the item is bad or trained already
    groups: Any = None  # the label of each

    # These stay on the rank that read the items.
    examples: Any = None  # which may be packed; a `BadExample` stands for one that was skipped
    keys: Any = None  # from `Stream.keys`
    positions: Any = None  # in the shard
    fingerprints: Any = None
    sizes: Any = None  # in bytes

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, which: Any) -> "Items":
        columns: list[Any] = [None if column is None else column[which] for column in vars(self).values()]
        return Items(*columns)

    def __setitem__(self, which: Any, items: "Items") -> None:
        for name, column in vars(self).items():
            if column is not None:
                column[which] = getattr(items, name)

    @classmethod
    def none(cls) -> "Items":
        """No items."""
        numbers = np.zeros(0, dtype=np.int64)
        return cls(np.zeros(0), numbers, None, as_column([]), numbers, numbers, numbers, numbers)

    @classmethod
    def unknown(cls, lengths: Floats) -> "Items":
        """Places for items of these lengths, which this rank may come to hold."""
        counts, keys, positions, sizes = np.zeros((4, len(lengths)), dtype=np.int64)
        return cls(lengths.copy(), counts, None, np.full(len(lengths), None), keys, positions, sizes=sizes)

    @classmethod
    def joined(cls, parts: Sequence["Items"]) -> "Items":
        """The parts, one after another."""
        parts = [part for part in parts if len(part)] or [cls.none()]
        if len({part.lengths.shape[1:] for part in parts}) > 1:
            parts = _with_same_sides(parts)
        columns = ([getattr(part, column.name) for part in parts] for column in fields(cls))
        joined: list[Any] = [None if column[0] is None else np.concatenate(column) for column in columns]
        return cls(*joined)

    @property
    def is_usable(self) -> Bools:
        """Which items are to be trained."""
        return self.counts > 0

    @property
    def usable_lengths(self) -> Floats:
        """The lengths of those."""
        return self.lengths[self.is_usable]

    def for_other_ranks(self) -> "Items":
        """What they need to plan these items."""
        return Items(self.lengths, self.counts, self.groups)

    def holding(self, usable: int) -> int:
        """The longest run of first items among which no more than so many are usable."""
        return int(np.searchsorted(np.cumsum(self.is_usable), usable, side="right"))

    def leave_out(self, which: Bools) -> None:
        """Keeps these items from being trained, and lets go of their examples."""
        self.lengths[which] = self.counts[which] = self.sizes[which] = 0
        self.examples[which] = None

    def checksum(self) -> int:
        """Stands for these examples at these positions. The checksums of a shard's spans add up."""
        terms = self.fingerprints.astype(np.uint64) * (2 * self.positions + 1).astype(np.uint64)
        return int(terms.sum()) % FINGERPRINTS


class Offer(NamedTuple):
    """The next items of one dataset on one rank, of which a buffer takes the first few."""

    items: Items
    is_all: bool  # the rank has no others in this pass


def as_column(values: Sequence[Any]) -> Any:
    """An array of these objects, whatever they are."""
    return np.fromiter(values, dtype=object, count=len(values))


def mixed_sides() -> StreamError:
    """The error for lengths of several shapes."""
    return StreamError("length gave more numbers for some examples than for others. Give all the same sides.")


def _with_same_sides(parts: Sequence[Items]) -> list[Items]:
    """A part with no usable item cannot know how many sides a length has."""
    shapes = {part.lengths.shape[1:] for part in parts if part.counts.any()}
    if len(shapes) > 1:
        raise mixed_sides()
    sides = shapes.pop() if shapes else ()
    return [part if part.counts.any() else replace(part, lengths=np.zeros((len(part), *sides))) for part in parts]
