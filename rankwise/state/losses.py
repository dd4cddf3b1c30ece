"""What the losses that train on a loader save with its position."""

import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar


class LossState(Protocol):
    """What one loss must remember."""

    def state(self, optimizer_steps: int | None) -> dict[str, Any]:
        """Plain data for a checkpoint that holds so many optimizer steps; empty if there is nothing to save."""


State = TypeVar("State", bound=LossState)


class LossStates:
    """One state for each loss. Losses are told apart by the order in which they first ask."""

    def __init__(self) -> None:
        self._states: list[Any] = []  # plain data, until a loss asks for it
        self._owners: list[weakref.ref[Any]] = []

    def __getstate__(self) -> dict[str, Any]:
        return {"_states": self._states, "_owners": []}

    def of(self, owner: object, make: Callable[[dict[str, Any]], State]) -> State:
        """The state of one loss. `make` builds it from what a checkpoint held, or from an empty dict."""
        owners = [reference() for reference in self._owners]
        if owner not in owners:
            # A loss that is made anew, as for each epoch, takes the place of the one that is gone.
            place = owners.index(None) if None in owners else len(owners)
            self._owners[place : place + 1] = [weakref.ref(owner)]
            owners[place : place + 1] = [owner]
        place = owners.index(owner)
        self._states += [{} for _ in range(place + 1 - len(self._states))]
        if isinstance(self._states[place], dict):
            self._states[place] = make(self._states[place])
        return self._states[place]

    def saved(self, optimizer_steps: int) -> list[dict[str, Any]]:
        """The states for a checkpoint; empty while no loss has anything to save."""
        states = [state if isinstance(state, dict) else state.state(optimizer_steps) for state in self._states]
        return states if any(states) else []

    def load(self, saved: list[dict[str, Any]]) -> None:
        """Takes a checkpoint's states, if it has any."""
        if saved:
            self._states = list(saved)
