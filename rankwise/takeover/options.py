"""What a user can add to the one line."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy as np

from rankwise.planning import Buckets, FixedShapes
from rankwise.planning.options import Order, Oversize
from rankwise.sources.base import OnMismatch

Lengths = Sequence[float] | Sequence[Sequence[float]] | np.ndarray | Callable[[Any], Any]


class TakeoverOptions(TypedDict, total=False):
    """The options of `BucketLoader` and `StreamBucketLoader` that an ordinary DataLoader says nothing about."""

    max_tokens: float | Sequence[float] | None
    step_tokens: float | Sequence[float] | None
    order: Order
    packed: bool
    quadratic_length: float | Literal["auto"] | None
    max_batch_size: int | None
    oversize: Oversize
    buckets: Buckets | FixedShapes | None
    groups: Sequence[int] | Sequence[str] | Callable[[Any], Any] | None
    sync_groups: bool
    cost: Callable[..., Any] | None
    costliest_first: bool
    seed: int | None
    on_mismatch: OnMismatch
    keep_step_size: bool
    skip_bad_examples: float
    # For an iterable dataset only.
    sharded: bool
    buffer_size: int
    buffer_bytes: int
    identify: Callable[[Any], Any] | None


def same_length(example: Any) -> int:
    """The length of every example, where `groups` alone says which fit together."""
    return 1


def checked_lengths(caller: str, lengths: Lengths | None, options: Mapping[str, Any]) -> Lengths | None:
    """The lengths to take a DataLoader over by, or None. It raises for an option that would not be obeyed."""
    if lengths is None and options.get("groups") is not None:
        lengths = same_length
    for name in options:
        if name not in TakeoverOptions.__annotations__:
            raise TypeError(
                f"{caller} has no option {name!r}. The batch size, the collator and the workers are the DataLoader's, "
                f"so set them there. The options are {', '.join(TakeoverOptions.__annotations__)}."
            )
        if lengths is None:
            raise ValueError(
                f"{caller} was given {name}= but no lengths=, so it takes over no DataLoader and {name} would do "
                "nothing. Give lengths= too, or give the option to the loader that you build."
            )
    return lengths
