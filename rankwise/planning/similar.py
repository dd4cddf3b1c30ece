"""Lets examples of nearly equal length trade places, where a packing must stay as it is in every epoch."""

import numpy as np

from rankwise.planning.arrays import Floats, Ints, ascending, run_starts

# How far apart the lengths of one class may be, as a share. The narrowest that mixes well enough is taken.
_WIDTHS = (0.005, 0.02, 0.05, 0.1)
_EXAMPLES_A_CLASS = 6


class SimilarLengths:
    """Sorts examples into classes of one group and nearly equal length.

    `longest` is the longest of each example's class, so a batch that fits by it fits after any trade.
    """

    def __init__(self, lengths: Floats, groups: Ints | None) -> None:
        for width in _WIDTHS:
            traits = [*_levels(lengths, width), *([] if groups is None else [groups])]
            self._order = ascending(traits[0]) if len(traits) == 1 else np.lexsort(traits)
            starts = run_starts(*(trait[self._order] for trait in traits))
            if len(starts) * _EXAMPLES_A_CLASS <= len(lengths):
                break
        sizes = np.diff(starts, append=len(lengths))
        self._classes = np.repeat(np.arange(len(starts), dtype=self._order.dtype), sizes)
        self.longest = np.empty_like(lengths)
        self.longest[self._order] = np.maximum.reduceat(lengths[self._order], starts)[self._classes]

    def trade(self, examples: Ints, rng: np.random.Generator) -> Ints:
        """For each of `examples`, the example of its class that takes its place."""
        shuffled = ascending(self._classes + rng.random(len(self._classes)) / 2)
        substitutes = np.empty_like(self._order)
        substitutes[self._order] = self._order[shuffled]
        return substitutes[examples]


def _levels(lengths: Floats, width: float) -> list[Floats]:
    """For each side, a number for each example, shared by those whose lengths are within `width` of each other."""
    top = lengths.max() or 1.0
    levels = np.floor(np.log(top / np.maximum(lengths, top * 1e-7)) / width)
    return list(levels.reshape(len(lengths), -1).T)
