"""The user's functions that measure and identify an example."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rankwise.planning import PlanOptions, as_lengths
from rankwise.planning.arrays import Floats
from rankwise.planning.planner import check_lengths
from rankwise.sources.contents import describe


@dataclass(frozen=True)
class Measuring:
    """What is asked of each example."""

    length: Callable[[Any], Any]
    identify: Callable[[Any], Any] | None
    options: PlanOptions | None
    skips_bad: bool = False

    def __post_init__(self) -> None:
        for name, function in (("length", self.length), ("identify", self.identify or self.length)):
            if not callable(function):
                raise TypeError(f"{name}={function!r:.60} is not a function. Give one that takes an example.")

    def describe(self, example: Any) -> tuple[int, int]:
        """The example's fingerprint, and its size in bytes."""
        fingerprint, size = describe(example)
        if self.identify is not None:
            fingerprint, _ = describe(self.identify(example))
        return fingerprint, size

    def checked(self, lengths: list[Any]) -> Floats:
        """The lengths as an array. It raises `ValueError` if they cannot be batched."""
        values, options = as_lengths(lengths), self.options
        if options is not None:
            # Unlike a dataset, a chunk may well hold nothing but examples to drop.
            check_lengths(values, replace(options, oversize="alone") if options.oversize == "drop" else options)
        return values

    def of_batches(self) -> "Measuring":
        """The same for items that are lists of examples."""
        identify = None if self.identify is None else partial(_for_each, self.identify)
        return replace(self, length=partial(_total_length, self.length), identify=identify)


def _for_each(function: Callable[[Any], Any], batch: list[Any]) -> list[Any]:
    return [function(example) for example in batch]


def _total_length(length: Callable[[Any], Any], batch: list[Any]) -> float:
    return float(as_lengths(_for_each(length, batch)).sum())
