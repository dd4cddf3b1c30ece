"""Decides what counts as trained."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

Place = TypeVar("Place")


class Tracker(Generic[Place]):
    """Knows the place of the last optimizer step, which is the only place that a checkpoint may hold.

    A checkpoint holds no gradients, so a batch counts as trained only once the optimizer has stepped on it. The
    tracker asks whether that has happened at the moment when it is read. It is therefore right from any hook or
    signal handler, in whatever order those run.
    """

    def __init__(self, trained: Place) -> None:
        self._trained = trained
        self._open: tuple[Place, Callable[[], bool]] | None = None

    @property
    def trained(self) -> Place:
        """The place after the last batch that is part of the weights."""
        if self._open is not None:
            after, has_stepped = self._open
            if has_stepped():
                self.move_to(after)
        return self._trained

    def begin(self, after: Place, has_stepped: Callable[[], bool]) -> None:
        """Starts work on a batch. Once `has_stepped()` is true, everything up to `after` counts as trained."""
        self._trained = self.trained
        self._open = after, has_stepped

    def move_to(self, trained: Place) -> None:
        """Sets the place, and forgets any batch that is in work."""
        self._trained = trained
        self._open = None

    def __getstate__(self) -> dict[str, Any]:
        # `has_stepped` belongs to a running loop, and does not travel.
        return {"_trained": self.trained, "_open": None}
