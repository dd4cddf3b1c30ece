"""How well batches use the ranks. The same measures serve plans, progress bars and other samplers."""

from dataclasses import dataclass

import numpy as np

from rankwise.planning.arrays import Floats, Ints
from rankwise.planning.cost import both_sides
from rankwise.planning.plan import EpochPlan


@dataclass(frozen=True)
class Usage:
    """Each array is shaped (steps, ranks), and lengths count both sides."""

    sizes: Ints
    real: Floats  # zero for a filler
    padded: Floats

    @property
    def paid(self) -> float:
        """What the job spends, as every rank waits for the costliest of its step."""
        return float(self.padded.max(axis=1).sum() * self.padded.shape[1])

    @property
    def padding(self) -> float:
        return float(self.padded.sum() - self.real.sum()) / (self.paid or 1)

    @property
    def waiting(self) -> float:
        return (self.paid - float(self.padded.sum())) / (self.paid or 1)

    @property
    def waste(self) -> float:
        return self.padding + self.waiting


def measure(lengths: Floats, members: Ints, bounds: Ints, table: Ints, packed: bool = False) -> Usage:
    """The usage of any batches: `table[step, rank]` is a batch `i`, of `members[bounds[i]:bounds[i + 1]]`."""
    taken, sizes = lengths[members], np.diff(bounds)
    real = both_sides(np.add.reduceat(taken, bounds[:-1]))
    padded = real if packed else sizes * both_sides(np.maximum.reduceat(taken, bounds[:-1]))
    return Usage(sizes[table], real[table], padded[table])


def measure_plan(lengths: Floats, plan: EpochPlan, packed: bool = False) -> Usage:
    usage = measure(lengths, plan.members, plan.bounds, plan.table, packed)
    padded = usage.padded if plan.shapes is None else plan.shapes.prod(axis=1)[plan.table].astype(np.float64)
    return Usage(usage.sizes, np.where(plan.filler, 0, usage.real), padded)


def mates_again(first: Ints, second: Ints) -> float:
    """Of the pairs that share a label in `first`, the share that do in `second`. Labels are per example."""

    def pairs(labels: Ints) -> float:
        counts = np.unique(labels, return_counts=True)[1].astype(np.float64)
        return float(np.sum(counts * (counts - 1)))

    return pairs(first.astype(np.int64) * (int(second.max()) + 1) + second) / max(pairs(first), 1)
