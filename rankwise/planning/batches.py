"""One epoch's batches, before they are dealt to steps and ranks."""

from dataclasses import dataclass

from rankwise.planning.arrays import Floats, Ints


@dataclass(frozen=True)
class Batches:
    """Batch `i` is `members[bounds[i]:bounds[i + 1]]`. Neighbours, counted from the end, make a good step."""

    members: Ints
    bounds: Ints
    cost: Floats
    shapes: Ints | None = None  # (rows, padded length) of each batch, where shapes are fixed
