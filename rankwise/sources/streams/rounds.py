"""A round is the steps that empty every rank's buffer. This holds what is planned for one."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankwise.planning.arrays import Bools, Floats, Ints, ascending, bounds_of
from rankwise.planning.cost import both_sides

UNPLANNED = -1


@dataclass(frozen=True)
class Round:
    """All ranks' buffers, one after another. Where the ranks read the same data there is only one."""

    lengths: Floats
    examples: Ints  # in each item: none if it is bad or trained already, and many if it is a ready batch
    starts: Ints  # where each rank's buffer begins, and where the last ends
    key: int  # stands for the epoch in the planner's seeds
    is_last: bool
    size: int = 0  # of all the examples, in bytes

    def left_out(self, skipped: Bools | None) -> Bools:
        """The items that must not be planned."""
        return (self.examples == 0) if skipped is None else (self.examples == 0) | skipped

    def part_of(self, holder: int) -> slice:
        return slice(int(self.starts[holder]), int(self.starts[holder + 1]))


@dataclass(frozen=True)
class Dealing:
    """Who takes which item when. A row is one batch for each rank, and a rank with no items there has a filler."""

    row_of: Ints  # for each item, or UNPLANNED
    rank_of: Ints
    rows: int
    own: list[list[int]]  # this rank's items in each row, in their order within the batch

    @classmethod
    def from_cells(cls, cell_of: Ints, rows: int, replicas: int, rank: int) -> "Dealing":
        """`cell_of` is each item's row * replicas + rank, or UNPLANNED."""
        row_of, rank_of = np.divmod(cell_of, replicas)  # UNPLANNED stays so as a row
        own: list[list[int]] = [[] for _ in range(rows)]
        for item in np.flatnonzero((rank_of == rank) & (row_of != UNPLANNED)).tolist():
            own[row_of[item]].append(item)
        return cls(row_of, rank_of, rows, own)


class RoundSchedule:
    """A round's dealing, as a checkpoint and a step's info need it. It is alike on all ranks but for `dealing.own`."""

    def __init__(
        self, round: Round, dealing: Dealing, skipped: Bools | None, *, replicas: int, accumulation: int, padded: bool
    ) -> None:
        self.round = round
        self.dealing = dealing
        self.skipped = skipped
        self.accumulation = accumulation
        self._replicas = replicas
        self._is_padded = padded
        self._left_out = round.left_out(skipped)
        # As an unsigned number UNPLANNED is after every row.
        unsigned = np.uint16 if dealing.rows < 2**16 - 1 else np.uint32
        self._rows_unsigned: NDArray[Any] = dealing.row_of.astype(unsigned)

    def __len__(self) -> int:
        return self.dealing.rows

    def done_before(self, row: int) -> Bools:
        return (self._rows_unsigned < min(row, len(self))) | self._left_out

    def batch_lengths(self, row: int, rank: int) -> Floats:
        """The lengths in any rank's batch; none for a filler."""
        items, bounds = self._items_by_batch
        cell = row * self._replicas + rank
        return self.round.lengths[items[bounds[cell] : bounds[cell + 1]]]

    @cached_property
    def planned(self) -> Ints:
        """The items that are in some batch."""
        return np.flatnonzero(self.dealing.row_of != UNPLANNED)

    @cached_property
    def sizes(self) -> Ints:
        """The items in each batch, shaped (rows, ranks)."""
        return self._by_batch(None).astype(np.int64)

    @cached_property
    def real(self) -> Floats:
        """The summed length of each batch, shaped (rows, ranks)."""
        return self._by_batch(both_sides(self.round.lengths)[self.planned])

    @cached_property
    def padded(self) -> Floats:
        """The padded length of each row, over all ranks."""
        if not self._is_padded:
            return self.real.sum(axis=1)
        sides = self.round.lengths[self.planned].reshape(len(self.planned), -1).T
        longest = np.zeros((len(sides), self.sizes.size))
        for side, lengths in zip(longest, sides, strict=True):
            np.maximum.at(side, self._cells, lengths)
        return (self.sizes * longest.sum(axis=0).reshape(self.sizes.shape)).sum(axis=1)

    @cached_property
    def mean_step(self) -> tuple[float, float]:
        """The examples and the real length of a mean optimizer step, over all ranks."""
        steps = max(1, len(self) / self.accumulation)
        length = both_sides(self.round.lengths)[self.planned].sum()
        return float(self.round.examples[self.planned].sum() / steps), float(length / steps)

    @cached_property
    def _cells(self) -> Ints:
        return self.dealing.row_of[self.planned].astype(np.int64) * self._replicas + self.dealing.rank_of[self.planned]

    @cached_property
    def _items_by_batch(self) -> tuple[Ints, Ints]:
        return self.planned[ascending(self._cells)], bounds_of(self.sizes.ravel())

    def _by_batch(self, values: Floats | None) -> Floats:
        totals = np.bincount(self._cells, values, minlength=len(self) * self._replicas)
        return totals.astype(np.float64).reshape(len(self), self._replicas)
