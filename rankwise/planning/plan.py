"""One epoch, for all ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rankwise.planning.arrays import Bools, Ints, ascending, run_starts
from rankwise.planning.seeds import rank_stream


@dataclass(frozen=True, eq=False)
class EpochPlan:
    """Batch `i` holds the dataset indices `members[bounds[i]:bounds[i + 1]]`; `table` says who takes it when.

    The first `fillers` batches each repeat one example, only so that every rank has a batch at every step.
    """

    members: Ints
    items: Ints  # like `members`, but a number of its own for each repeat that `Buckets` asks for
    bounds: Ints
    fillers: int
    shapes: Ints | None
    rows: Ints
    tiers: Ints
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
        """The batch that each rank takes at each step, shaped (steps, ranks)."""
        return np.stack([self.batch_ids(rank) for rank in range(self.rows.shape[1])], axis=1)

    @property
    def filler(self) -> Bools:
        """Whether each rank's batch at each step is a filler, shaped (steps, ranks)."""
        return self.table < self.fillers

    def batch(self, batch_id: int) -> Ints:
        return self.members[self.bounds[batch_id] : self.bounds[batch_id + 1]]

    def shape(self, batch_id: int) -> tuple[int, ...] | None:
        """The (rows, length) to pad a batch to, where shapes are fixed."""
        return None if self.shapes is None else tuple(self.shapes[batch_id].tolist())

    def batch_ids(self, rank: int) -> Ints:
        return self._own_batches(rank)[0]

    def batches(self, rank: int, start: int = 0) -> Iterator[list[int]]:
        """The dataset indices of one rank's batches, from step `start` on."""
        ids, rng = self._own_batches(rank)
        starts = self.bounds[ids]
        sizes = self.bounds[ids + 1] - starts
        # Batches of one size make one matrix, so that shuffling inside them takes no loop over batches.
        by_size = ascending(sizes)
        block_of = np.empty_like(ids)
        blocks: list[Iterator[list[int]]] = []
        for steps in np.split(by_size, run_starts(sizes[by_size])[1:]) if len(ids) else []:
            block = sliding_window_view(self.members, sizes[steps[0]])[starts[steps]].astype(np.intp)
            if rng is not None:
                rng.permuted(block, axis=1, out=block)
            block_of[steps] = len(blocks)
            blocks.append(_rows_of(block[np.searchsorted(steps, start) :]))
        return map(next, map(blocks.__getitem__, block_of[start:].tolist()))

    def labels(self, examples: int, by_step: bool = False) -> Ints:
        """Each example's batch, or its step, for `mates_again`."""
        label = np.arange(len(self.bounds) - 1)
        if by_step:
            label[self.table] = np.arange(len(self))[:, None]
        labels = np.zeros(examples, dtype=np.int64)
        labels[self.members] = np.repeat(label, np.diff(self.bounds))
        return labels

    def items_before(self, step: int) -> Ints:
        """The items that all ranks together take in the steps before `step`, fillers left out."""
        taken = np.zeros(len(self.bounds) - 1, dtype=bool)
        taken[self.table[:step]] = True
        taken[: self.fillers] = False
        return self.items[np.repeat(taken, np.diff(self.bounds))]

    @cached_property
    def _steps_by_tier(self) -> Ints:
        return ascending(self.tiers)

    def _own_batches(self, rank: int) -> tuple[Ints, np.random.Generator | None]:
        ids = self.rows[:, rank].copy()
        if self.seed is None:
            return ids, None
        rng = rank_stream(self.seed, rank, self.epoch)
        ids[self._steps_by_tier] = ids[ascending(self.tiers + rng.random(len(ids)) / 2)]
        return ids, rng


def _rows_of(block: Ints) -> Iterator[list[int]]:
    """Made into lists a few at a time, as Python's integers take several times the memory."""
    return chain.from_iterable(block[first : first + 16].tolist() for first in range(0, len(block), 16))
