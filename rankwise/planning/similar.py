"""Lets examples of nearly equal length trade places, where a packing must stay as it is in every epoch."""

import numpy as np

from rankwise.planning.arrays import Floats, Ints, ascending, run_starts

# How far apart the lengths of one class may be, as a share. The narrowest that mixes well enough is taken.
_WIDTHS = (0.005, 0.02, 0.05, 0.1)
_EXAMPLES_A_CLASS = 6


class SimilarLengths:
    """Sorts examples into classes of nearly equal length.

    `longest` is the longest of each example's class, so a batch that fits by it fits after any trade.
    """

    def __init__(self, lengths: Floats) -> None:
        for width in _WIDTHS:
            classes = _classes(lengths, width)
            self._order = ascending(classes)
            starts = run_starts(classes[self._order])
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


def _classes(lengths: Floats, width: float) -> Floats:
    """A number for each example, shared by those whose lengths are within `width` of each other on each side."""
    top = lengths.max() or 1.0
    levels = np.floor(np.log(top / np.maximum(lengths, top * 1e-7)) / width)
    if lengths.ndim == 1:
        return levels
    return levels[:, 0] * (levels.max() + 1) + levels[:, 1]
