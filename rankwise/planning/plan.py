"""One epoch, for all ranks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np

from rankwise.planning.arrays import Bools, Ints, ascending, run_starts
from rankwise.planning.seeds import rank_stream


@dataclass(frozen=True, eq=False)
class EpochPlan:
    """The batches of one epoch, and which rank takes each when. A row is one batch for each rank.

    Batch `i` holds the dataset indices `members[bounds[i]:bounds[i + 1]]`, and `table[row, rank]` is such an `i`.
    The first `fillers` batches each repeat one example, only so that every rank has a batch in every row.
    """

    members: Ints
    items: Ints  # like `members`, but a number of its own for each repeat that `Buckets` asks for
    bounds: Ints
    fillers: int
    shapes: Ints | None  # (rows, padded length) of each batch, where shapes are fixed
    rows: Ints  # like `table`, but before each rank's own seed has had its say
    tiers: Ints  # for each row; a rank takes its batches of one tier in an order of its own
    seed: int | None  # None where nothing is shuffled
    epoch: int

    def __post_init__(self) -> None:
        for array in (self.members, self.items, self.bounds, self.rows, self.tiers):
            array.flags.writeable = False

    @classmethod
    def empty(cls, replicas: int, epoch: int) -> "EpochPlan":
        nothing = np.zeros(0, dtype=np.int64)
        return cls(
            members=nothing,
            items=nothing,
            bounds=np.zeros(1, dtype=np.int64),
            fillers=0,
            shapes=None,
            rows=nothing.reshape(0, replicas),
            tiers=nothing,
            seed=None,
            epoch=epoch,
        )

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def table(self) -> Ints:
        """The batch that each rank takes in each row, shaped (rows, ranks)."""
        ranks = range(self.rows.shape[1])
        return np.stack([self.batch_ids(rank) for rank in ranks], axis=1)

    @property
    def filler(self) -> Bools:
        """Whether each rank's batch in each row is a filler, shaped (rows, ranks)."""
        return self.table < self.fillers

    def batch(self, batch_id: int) -> Ints:
        """The dataset indices of one batch, before its rank shuffles them."""
        return self.members[self.bounds[batch_id] : self.bounds[batch_id + 1]]

    def shape(self, batch_id: int) -> tuple[int, ...] | None:
        """The (rows, length) to pad a batch to, where shapes are fixed."""
        return None if self.shapes is None else tuple(self.shapes[batch_id].tolist())

    def batch_ids(self, rank: int) -> Ints:
        """One rank's batches, in the order in which it takes them."""
        return self._own_order(rank, self._rank_stream(rank))

    def batches(self, rank: int, start: int = 0) -> Iterator[list[int]]:
        """The dataset indices of one rank's batches, from row `start` on."""
        return self._batches(rank, start, _as_lists)

    def batch_arrays(self, rank: int, start: int = 0) -> Iterator[Ints]:
        """Like `batches`, with an array for each."""
        return self._batches(rank, start, iter)

    def labels(self, examples: int, by_step: bool = False) -> Ints:
        """Each example's batch, or with `by_step` its row, for `mates_again`."""
        label_of_batch = np.arange(len(self.bounds) - 1)
        if by_step:
            label_of_batch[self.table] = np.arange(len(self))[:, None]
        labels = np.zeros(examples, dtype=np.int64)
        labels[self.members] = np.repeat(label_of_batch, np.diff(self.bounds))
        return labels

    def items_before(self, step: int) -> Ints:
        """The items that all ranks together take in the rows before `step`, fillers left out."""
        taken = np.zeros(len(self.bounds) - 1, dtype=bool)
        taken[self.table[:step]] = True
        taken[: self.fillers] = False
        return self.items[np.repeat(taken, np.diff(self.bounds))]

    def _batches(self, rank: int, start: int, rows_of: Callable[[Ints], Iterator[Any]]) -> Iterator[Any]:
        if not len(self):
            return iter(())
        rng = self._rank_stream(rank)
        ids = self._own_order(rank, rng)
        starts = self.bounds[ids]
        sizes = self.bounds[ids + 1] - starts

        # The batches of one size make one matrix, so that shuffling inside them takes no loop over batches.
        by_size = ascending(sizes)
        group_bounds = [*run_starts(sizes[by_size]).tolist(), len(ids)]
        batches_of_size = {}
        for first, last in pairwise(group_bounds):
            rows = by_size[first:last]
            size = int(sizes[rows[0]])
            matrix = self.members[starts[rows, None] + np.arange(size)].astype(np.intp)
            if rng is not None:
                rng.permuted(matrix, axis=1, out=matrix)
            skipped = rows.searchsorted(start)
            batches_of_size[size] = rows_of(matrix[skipped:])
        return map(next, map(batches_of_size.__getitem__, sizes[start:].tolist()))

    def _rank_stream(self, rank: int) -> np.random.Generator | None:
        return None if self.seed is None else rank_stream(self.seed, rank, self.epoch)

    def _own_order(self, rank: int, rng: np.random.Generator | None) -> Ints:
        """A rank's column of `rows`, shuffled within each tier."""
        ids = self.rows[:, rank].copy()
        if rng is not None:
            shuffled_by_tier = ascending(self.tiers + rng.random(len(ids)) / 2)
            ids[self._rows_by_tier] = ids[shuffled_by_tier]
        return ids

    @cached_property
    def _rows_by_tier(self) -> Ints:
        return ascending(self.tiers)


def _as_lists(matrix: Ints) -> Iterator[list[int]]:
    """Made into lists a few at a time, as Python's integers take several times the memory."""
    chunks = (matrix[first : first + 16].tolist() for first in range(0, len(matrix), 16))
    return chain.from_iterable(chunks)
