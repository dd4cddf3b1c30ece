"""One epoch's batches, before they are dealt to rows and ranks."""

from dataclasses import dataclass, replace

import numpy as np

from rankwise.planning.arrays import Floats, Ints
from rankwise.planning.cost import both_sides


@dataclass(frozen=True)
class Batches:
    """Batch `i` is `members[bounds[i]:bounds[i + 1]]`. Neighbours, counted from the end, are of like length."""

    members: Ints
    bounds: Ints
    cost: Floats
    longest: Floats | None = None  # the longest example that any epoch can give each batch, unless packed
    shapes: Ints | None = None  # (rows, padded length) of each batch, where shapes are fixed
    fillers: int = 0  # how many of the first batches only repeat an example

    @property
    def sizes(self) -> Ints:
        return np.diff(self.bounds)

    def with_fillers(self, lengths: Floats, replicas: int) -> "Batches":
        """Puts copies of the shortest example's batch first, until the batches divide by the ranks.

        Batches fail to divide only where each already holds a single example.
        """
        count = len(self.cost)
        fillers = -count % replicas
        if not fillers:
            return self
        shortest = both_sides(lengths[self.members]).argmin()
        source = np.concatenate([np.full(fillers, shortest), np.arange(count)])
        return replace(
            self,
            members=self.members[source],
            bounds=np.arange(len(source) + 1),
            cost=self.cost[source],
            longest=None if self.longest is None else self.longest[source],
            shapes=None if self.shapes is None else self.shapes[source],
            fillers=fillers,
        )
