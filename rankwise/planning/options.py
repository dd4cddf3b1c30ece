"""What a user can ask of the planner, checked once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, Literal, get_args

import numpy as np

Order = Literal["stratified", "synced", "per_rank", "fixed"]
Oversize = Literal["error", "drop", "alone"]
ORDERS: tuple[Order, ...] = get_args(Order)
OVERSIZE: tuple[Oversize, ...] = get_args(Oversize)


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name}={value!r} cannot be used. Give a whole number of at least {least}.")
    return int(value)


def _positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name}={value!r} cannot be used. Give a finite number above zero.")
    return float(value)


def _budget(name: str, value: Any) -> float | tuple[float, ...]:
    is_pair = isinstance(value, (Sequence, np.ndarray)) and len(value) == 2
    if is_pair:
        return tuple(_positive(name, side) for side in value)
    return _positive(name, value)


def one_of(name: str, value: Any, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name}={value!r} is not known. Choose from {', '.join(map(repr, choices))}.")


@dataclass
class Buckets:
    """Buckets set by hand, as in NeMo. No batch mixes two of them. Give the same on every rank.

    Args:
        edges: The buckets' longest lengths, rising.
        batch_size: One size for each bucket, or the longest bucket's: the next shorter gets twice that, the next
            three times. By default, as many examples as fit `max_tokens`.
        repeats: How often an epoch holds each bucket's examples. By default, once.

    Example:
        BucketLoader(dataset, lengths, max_tokens=1000, buckets=Buckets([50, 100, 200], batch_size=4))
    """

    edges: Sequence[float]
    batch_size: int | Sequence[int] | None = None
    repeats: Sequence[int] | None = None

    def __post_init__(self) -> None:
        self.edges = tuple(float(edge) for edge in self.edges)
        if not self.edges or not all(low < high for low, high in pairwise((-1, *self.edges))):
            raise ValueError(f"edges={self.edges} do not make buckets. Give lengths that rise strictly.")
        if self.batch_size is not None:
            self.batch_size = sizes_by_bucket(self.batch_size, len(self.edges))
        if self.repeats is not None:
            self.repeats = one_for_each_bucket("repeats", self.repeats, len(self.edges))


def one_for_each_bucket(name: str, values: Any, buckets: int) -> tuple[int, ...]:
    if np.shape(values) != (buckets,):
        raise ValueError(f"{name}={values!r} does not match the {buckets} buckets. Give one for each.")
    return tuple(whole_number(f"{name}[{index}]", value) for index, value in enumerate(values))


def sizes_by_bucket(batch_size: Any, buckets: int) -> tuple[int, ...]:
    if np.ndim(batch_size):
        return one_for_each_bucket("batch_size", batch_size, buckets)
    return tuple(whole_number("batch_size", batch_size) * scale for scale in range(buckets, 0, -1))


@dataclass
class FixedShapes:
    """Keeps batches to a few (batch size, padded length) shapes, for `torch.compile`. Give the same on every rank.

    Args:
        count: The most shapes. Their lengths are chosen to pad least.
        length_multiple: Padded lengths are multiples of this.
        batch_multiple: The shapes' batch sizes are multiples of this.

    Example:
        BucketLoader(dataset, lengths, max_tokens=1000, buckets=FixedShapes(4, length_multiple=8))
    """

    count: int
    length_multiple: int = 1
    batch_multiple: int = 1

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            setattr(self, name, whole_number(name, value))


@dataclass
class PlanOptions:
    """The options that the sampler, the loaders and the command line share. They must be the same on every rank.

    Args:
        max_tokens: A batch's budget, padding counted, or a pair with one for each side of two-sided lengths.
        order: Which batches meet in an optimizer step.
        shuffle: False gives the same batches for any seed and epoch.
        packed: Budgets the summed length, for batches that are joined and not padded.
        quadratic_length: With q, an example of length n costs n + n*n/q.
        max_batch_size: The most examples in a batch.
        oversize: What becomes of an example that is over `max_tokens`.
        buckets: Buckets set by hand, or fixed shapes.
        costliest_first: Starts each epoch with the steps most likely to run out of memory.
        step_tokens: The budget of one optimizer step over all ranks, in the unit of `max_tokens`.

    Example:
        PlanOptions(max_tokens=4096, step_tokens=32_768)
    """

    max_tokens: float | Sequence[float]
    order: Order = "stratified"
    shuffle: bool = True
    packed: bool = False
    quadratic_length: float | None = None
    max_batch_size: int | None = None
    oversize: Oversize = "error"
    buckets: Buckets | FixedShapes | None = None
    costliest_first: bool = False
    step_tokens: float | Sequence[float] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self.max_tokens = _budget("max_tokens", self.max_tokens)
        if self.step_tokens is not None:
            self.step_tokens = _budget("step_tokens", self.step_tokens)
        if self.quadratic_length is not None:
            self.quadratic_length = _positive("quadratic_length", self.quadratic_length)
        if self.max_batch_size is not None:
            self.max_batch_size = whole_number("max_batch_size", self.max_batch_size)
        one_of("order", self.order, ORDERS)
        one_of("oversize", self.oversize, OVERSIZE)
        if not isinstance(self.buckets, (Buckets, FixedShapes, type(None))):
            raise TypeError(f"buckets={self.buckets!r} cannot be used. Give Buckets(...) or FixedShapes(...).")
        if self.packed and self.buckets is not None:
            raise ValueError("packed=True pads nothing, so buckets has no meaning. Leave one of them out.")
        if self.oversize == "alone" and isinstance(self.buckets, FixedShapes):
            raise ValueError("oversize='alone' would add shapes to FixedShapes. Use 'drop', or raise max_tokens.")

    @property
    def mixes_lengths(self) -> bool:
        """Whether a step spans all lengths, and not one band of them."""
        return self.order in ("stratified", "per_rank")


@dataclass(frozen=True)
class StepSize:
    """How the optimizer steps of an earlier run were made, so that a resumed run can keep them.

    Args:
        replicas: The earlier run's dataloader ranks.
        accumulation: The batches that each rank took for one optimizer step.
        max_tokens: The budget of each of those batches.

    Example:
        Planner(lengths, options, replicas=2, kept=StepSize(replicas=8, accumulation=1, max_tokens=4096))
    """

    replicas: int
    accumulation: int
    max_tokens: float | tuple[float, ...]

    def __post_init__(self) -> None:
        # A pair that was saved as JSON comes back as a list, and must still compare equal.
        object.__setattr__(self, "max_tokens", _budget("max_tokens", self.max_tokens))
        object.__setattr__(self, "replicas", whole_number("replicas", self.replicas))
        object.__setattr__(self, "accumulation", whole_number("accumulation", self.accumulation))
