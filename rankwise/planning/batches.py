"""One epoch's batches, before they are dealt to rows and ranks."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from rankwise.planning.arrays import Floats, Ints, bounds_of, run_starts
from rankwise.planning.cost import both_sides


@dataclass(frozen=True)
class Batches:
    """Batch `i` is `members[bounds[i]:bounds[i + 1]]`. Neighbours, counted from the end, are of like length."""

    members: Ints
    bounds: Ints
    cost: Floats  # in time
    longest: Floats | None = None  # the longest example that any epoch can give each batch, unless packed
    shapes: Ints | None = None  # (rows, padded length) of each batch, where shapes are fixed
    groups: Ints | None = None  # of each batch, rising
    rows: Ints | None = None  # the batches of each row, where their sizes were cut for just those rows
    fillers: int = 0  # how many of the first batches only repeat an example

    @property
    def sizes(self) -> Ints:
        """The examples in each batch."""
        return np.diff(self.bounds)

    def with_fillers(self, lengths: Floats, replicas: int, *, for_each_group: bool) -> "Batches":
        """Puts batches of one short example first, until all batches, or each group's, divide by the ranks."""
        count = len(self.cost)
        starts = run_starts(self.groups) if for_each_group and self.groups is not None else np.zeros(1, dtype=np.int64)
        stops = np.append(starts[1:], count)
        lacking = (starts - stops) % replicas
        if not lacking.any():
            return self
        size = self.cost if self.longest is None else both_sides(self.longest)
        models, examples = [], []  # for each filler, the batch that it is like and the example that it repeats
        for start, stop, fillers in zip(starts[lacking > 0], stops[lacking > 0], lacking[lacking > 0], strict=True):
            model = start + size[start:stop].argmin()
            members = self.members[self.bounds[model] : self.bounds[model + 1]]
            models += [model] * fillers
            examples += [members[both_sides(lengths[members]).argmin()]] * fillers

        def with_models(trait: Any) -> Any:
            return None if trait is None else np.concatenate([trait[models], trait])

        filler_costs = self.cost[models] / (self.sizes[models] if self.shapes is None else 1)
        return Batches(
            members=np.concatenate([np.array(examples, dtype=self.members.dtype), self.members]),
            bounds=bounds_of(np.append(np.ones(len(models), dtype=np.int64), self.sizes)),
            cost=np.append(filler_costs, self.cost),
            longest=with_models(self.longest),
            shapes=with_models(self.shapes),
            groups=with_models(self.groups),
            fillers=len(models),
        )


class Batcher(Protocol):
    """Settles the number of batches once, and fills them anew in each epoch."""

    @property
    def count(self) -> int:
        """The batches of any epoch, without fillers."""

    def draw(self, rng: np.random.Generator | None) -> Batches:
        """An epoch's batches, or with no `rng` always the same ones."""
