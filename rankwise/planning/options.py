"""What a user can ask of the planner, checked once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

Order = Literal["stratified", "synced", "per_rank", "fixed"]
Oversize = Literal["error", "drop", "alone"]
LossUnit = Literal["examples", "tokens"]
QuadraticLength = float | Literal["auto"] | None
Cost = Callable[..., Any]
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
    is_for_each_side = isinstance(value, (Sequence, np.ndarray)) and np.ndim(value) == 1 and len(value) > 1
    if is_for_each_side:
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


class TimeRates(NamedTuple):
    """The time that an example of length n takes: so much for each of n, n**2, n**3 and the user's `cost`."""

    token: float
    pair: float = 0.0
    cube: float = 0.0
    cost: float = 0.0


@dataclass
class PlanOptions:
    """The options that the sampler, the loaders and the command line share. They must be the same on every rank.

    `BucketLoader` describes those that users give. The size of a step comes from `step_tokens` or `batch_size`, and
    `max_tokens` then only limits memory. With neither, a step is as many full batches as the training loop takes.

    Attributes:
        epoch_batches: With `batch_size`, the exact batches of each rank in an epoch, as under `drop_last`.
        row_length: The memory of a batch's row apart from its length, in the unit of the lengths.
        loss_unit: What the loss is a mean over, if that is known. Steps are made fair in that unit.
        measured_time: What `quadratic_length="auto"` has measured, once it has.

    Example:
        PlanOptions(max_tokens=4096, step_tokens=32_768)
    """

    max_tokens: float | Sequence[float] | None = None
    order: Order = "stratified"
    shuffle: bool = True
    packed: bool = False
    quadratic_length: QuadraticLength = None
    max_batch_size: int | None = None
    oversize: Oversize = "error"
    buckets: Buckets | FixedShapes | None = None
    costliest_first: bool = False
    _: KW_ONLY
    step_tokens: float | Sequence[float] | None = None
    batch_size: int | None = None
    cost: Cost | None = None
    sync_groups: bool = False
    epoch_batches: int | None = None
    row_length: float = 0.0
    loss_unit: LossUnit | None = None
    measured_time: TimeRates | None = None

    def __post_init__(self) -> None:
        for name in ("max_tokens", "step_tokens"):
            if getattr(self, name) is not None:
                setattr(self, name, _budget(name, getattr(self, name)))
        for name in ("batch_size", "max_batch_size", "epoch_batches"):
            if getattr(self, name) is not None:
                setattr(self, name, whole_number(name, getattr(self, name)))
        if self.quadratic_length not in (None, "auto"):
            self.quadratic_length = _positive("quadratic_length", self.quadratic_length)
        if self.measured_time is not None:
            self.measured_time = TimeRates(*self.measured_time)
        one_of("order", self.order, ORDERS)
        one_of("oversize", self.oversize, OVERSIZE)
        self._check_sizes()
        self._check_buckets()
        self._check_cost()

    @property
    def mixes_lengths(self) -> bool:
        """Whether a step spans all lengths, and not one band of them."""
        return self.order in ("stratified", "per_rank")

    @property
    def is_sized_by_budget(self) -> bool:
        """Whether `max_tokens` also sets the size of a step, as nothing else does."""
        return self.batch_size is None and self.step_tokens is None

    @property
    def has_full_batches(self) -> bool:
        """Whether every batch but a group's last holds `batch_size` examples, and is never cut."""
        return self.batch_size is not None and self.batch_size == self.max_batch_size

    def settings(self) -> dict[str, Any]:
        """The options as values that ranks can compare, which a function is not."""
        return {**vars(self), "cost": self.cost is not None}

    def _check_sizes(self) -> None:
        if self.max_tokens is None and self.batch_size is None:
            raise ValueError(
                "Nothing says how large a batch is. Give batch_size, the mean number of examples in one, or "
                "max_tokens, the most that fits in memory."
            )
        if self.batch_size and self.max_batch_size and self.max_batch_size < self.batch_size:
            raise ValueError(
                f"max_batch_size={self.max_batch_size} is under batch_size={self.batch_size}, so the mean batch "
                "cannot have that size. Raise max_batch_size, or lower batch_size."
            )

    def _check_buckets(self) -> None:
        if not isinstance(self.buckets, (Buckets, FixedShapes, type(None))):
            raise TypeError(f"buckets={self.buckets!r} cannot be used. Give Buckets(...) or FixedShapes(...).")
        if self.packed and self.buckets is not None:
            raise ValueError("packed=True pads nothing, so buckets has no meaning. Leave one of them out.")
        if self.oversize == "alone" and isinstance(self.buckets, FixedShapes):
            raise ValueError("oversize='alone' would add shapes to FixedShapes. Use 'drop', or raise max_tokens.")
        if self.batch_size and isinstance(self.buckets, Buckets) and self.buckets.batch_size is not None:
            raise ValueError("batch_size and Buckets(batch_size=...) both size the batches. Leave one of them out.")

    def _check_cost(self) -> None:
        if self.cost is None:
            return
        if not callable(self.cost):
            raise TypeError(
                f"cost={self.cost!r:.60} is not a function. Give one of a batch's padded length on each side, such "
                "as lambda frames, labels: frames * labels."
            )
        if isinstance(self.max_tokens, tuple):
            raise ValueError(f"cost gives one number, so max_tokens={self.max_tokens} cannot limit it. Give one.")
        if isinstance(self.quadratic_length, float):
            raise ValueError(
                f"cost and quadratic_length={self.quadratic_length:g} both say what ranks are matched by. Leave "
                "quadratic_length out, or give 'auto'."
            )


@dataclass(frozen=True)
class StepSize:
    """How the optimizer steps of an earlier run were made, so that a resumed run can keep them.

    Args:
        replicas: The earlier run's dataloader ranks.
        accumulation: The batches that each rank took for one optimizer step.
        max_tokens: The budget of each of those batches, if that is what sized them.
        batch_size: Their mean number of examples, if that is what sized them.
        max_batch_size: The most examples in one, where there is a `batch_size`.
        epoch_batches: The batches of each rank in an epoch, if an adapter had set that.

    Example:
        Planner(lengths, options, replicas=2, kept=StepSize(replicas=8, accumulation=1, max_tokens=4096))
    """

    replicas: int
    accumulation: int
    max_tokens: float | tuple[float, ...] | None = None
    batch_size: int | None = None
    max_batch_size: int | None = None
    epoch_batches: int | None = None

    def __post_init__(self) -> None:
        whole_number("replicas", self.replicas)
        whole_number("accumulation", self.accumulation)
        checked = PlanOptions(
            self.max_tokens,
            batch_size=self.batch_size,
            max_batch_size=self.max_batch_size,
            epoch_batches=self.epoch_batches,
        )
        # A pair that was saved as JSON comes back as a list, and must still compare equal.
        object.__setattr__(self, "max_tokens", checked.max_tokens)

    @classmethod
    def of(cls, options: PlanOptions, replicas: int, accumulation: int) -> "StepSize":
        """The size of the steps that these options make, without `step_tokens`."""
        if options.batch_size is None:
            return cls(replicas, accumulation, options.max_tokens)  # type: ignore[arg-type]
        return cls(replicas, accumulation, None, options.batch_size, options.max_batch_size, options.epoch_batches)

    def applied_to(self, options: PlanOptions) -> PlanOptions:
        """The options under which these steps are made again."""
        has_batch_size = self.batch_size is not None or options.batch_size is not None
        return replace(
            options,
            max_tokens=self.max_tokens,
            batch_size=self.batch_size,
            max_batch_size=self.max_batch_size if has_batch_size else options.max_batch_size,
            epoch_batches=self.epoch_batches,
            row_length=0.0 if self.batch_size is None else options.row_length,  # a budget's steps counted no rows
        )
