"""Finds one of our loaders inside a user's wrapper, such as a prefetcher."""

from typing import Any

from torch.nn import Module
from torch.utils.data import DataLoader, Dataset

from rankwise.loading.loader import Loader

_MOST_LAYERS = 3


def loader_inside(iterable: Any, *, ambiguous_ok: bool = False) -> Loader[Any] | None:
    """`iterable` itself if it is one of our loaders, else the one that it holds in an attribute, if any.

    Several are an error, or with `ambiguous_ok` count as none.
    """
    layer = [iterable]
    for _ in range(_MOST_LAYERS + 1):
        found = {id(value): value for value in layer if isinstance(value, Loader)}
        if len(found) > 1 and ambiguous_ok:
            return None
        if len(found) > 1:
            raise ValueError(
                f"This {type(iterable).__name__} wraps {len(found)} of our loaders, so it cannot be told which batch "
                "comes from which, and checkpoints would be wrong. Wrap each by itself, and pass them as a list."
            )
        if found:
            return found.popitem()[1]
        layer = [inner for value in layer if _may_wrap(value) for inner in vars(value).values()]
    return None


def _may_wrap(value: Any) -> bool:
    is_iterable = hasattr(type(value), "__iter__") and hasattr(value, "__dict__")
    return is_iterable and not isinstance(value, (DataLoader, Dataset, Module))
