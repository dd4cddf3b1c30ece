"""Reads what a loss is a mean of from its autograd graph, where that shows it for certain."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any, Literal, NamedTuple

import torch

from rankwise.distributed.collectives import gather_objects
from rankwise.loading.fields import Path, is_label

# One batch can fit a wrong reading, as when it has no padding. Each check makes the host wait, so they soon end.
_CHECKED_LOSSES = 10

_MEAN, _SUM = 1, 2  # torch's numbers for a loss function's reduction
_CROSS_ENTROPY = ("NllLossBackward0", "NllLoss2DBackward0")
_BY_ELEMENT = (
    "MseLossBackward0",
    "SmoothL1LossBackward0",
    "HuberLossBackward0",
    "BinaryCrossEntropyBackward0",
    "BinaryCrossEntropyWithLogitsBackward0",
)
_USUAL_PADDING = (-100, 0)  # of labels, and of masks


@dataclass(frozen=True)
class Reading:
    """A way to count a loss's terms in one field of the batch."""

    path: Path
    kind: Literal["rows", "elements", "unpadded", "lengths"]
    padding: int = 0  # the value that gives no term
    shifted: bool = False  # whether a row's first place gives none, as in a causal language model
    divided_by: float = 1  # by the script, which leaves a mean a mean only if it is the same for every batch

    def __call__(self, batch: Any) -> Any:
        field = reduce(getitem, self.path, batch)
        if self.shifted:
            field = field[..., 1:]
        if self.kind == "unpadded":
            return torch.count_nonzero(field != self.padding)
        if self.kind == "lengths":
            return field.sum()
        return len(field) if self.kind == "rows" else field.numel()


class CountReader:
    """A `count` for `TokenMeanLoss`, learned from the first losses of a run."""

    def __init__(self) -> None:
        self._readings: list[Reading] | None = None  # that have fitted every loss so far, the likeliest first
        self._losses = 0

    def __call__(self, batch: Any) -> Any:
        assert self._readings
        return self._readings[0](batch)

    def learn(self, loss: torch.Tensor, batch: Any) -> bool:
        """Whether this loss too is a plain mean over the same terms. Every rank must call, and gets one answer."""
        self._losses += 1
        if self._losses <= _CHECKED_LOSSES:
            by_rank = gather_objects(_fitting_readings(loss, batch))
            earlier = by_rank[0] if self._readings is None else self._readings
            self._readings = [reading for reading in earlier if all(reading in own for own in by_rank)]
        return bool(self._readings)


class _Mean(NamedTuple):
    """A loss's last reduction."""

    terms: float
    divided_by: float  # afterwards, as for accumulation
    likeliest: str = "unpadded"  # kind of reading
    padding: int | None = None  # the loss function's `ignore_index`


def _fitting_readings(loss: torch.Tensor, batch: Any) -> list[Reading]:
    """The ways of counting that give the number which this loss was divided by, the likeliest first."""
    mean = _mean_of(loss)
    if mean is None:
        return []
    fields = sorted(_fields(batch), key=lambda found: not any(map(is_label, found[0])))
    readings = [reading for path, field in fields for reading in _readings_of(path, field, mean)]
    readings.sort(key=lambda reading: reading.kind != mean.likeliest)
    # Scripts guard against a batch with no terms, by a floor of 1 or a tiny addend.
    terms = max(mean.terms, 1)
    return [reading for reading in readings if math.isclose(max(float(reading(batch)), 1), terms, abs_tol=0.01)]


def _readings_of(path: Path, field: torch.Tensor, mean: _Mean) -> Iterator[Reading]:
    divided_by = mean.divided_by
    for shifted in (False, True) if field.ndim > 1 else (False,):
        for padding in _USUAL_PADDING if mean.padding is None else (mean.padding,):
            yield Reading(path, "unpadded", padding, shifted, divided_by)
        yield Reading(path, "elements", shifted=shifted, divided_by=divided_by)
    yield Reading(path, "rows", divided_by=divided_by)
    if field.ndim == 1 and not field.is_floating_point():
        yield Reading(path, "lengths", divided_by=divided_by)


def _mean_of(loss: torch.Tensor) -> _Mean | None:
    """Goes down the graph to a mean, or to a sum that is divided, past steps that leave a mean a mean."""
    node: Any = loss.grad_fn
    divisors: list[float] = []
    while node is not None:
        name = node.name()
        reduction = node._saved_reduction if name in (*_CROSS_ENTROPY, *_BY_ELEMENT) else None
        if reduction == _MEAN:
            return _mean_of_loss_function(node, math.prod(divisors))
        if name == "MeanBackward0" and (shape := node._saved_self_sym_sizes):
            return _Mean(math.prod(shape), math.prod(divisors), "rows" if len(shape) == 1 else "elements")
        if reduction == _SUM or (name == "SumBackward0" and node._saved_self_sym_sizes):
            return _Mean(divisors[-1], math.prod(divisors[:-1])) if divisors else None
        if name == "DivBackward0" and not node._saved_other.requires_grad and node._saved_other.numel() == 1:
            divisors.append(float(node._saved_other))
        elif name not in ("ToCopyBackward0", "NegBackward0", "MeanBackward0", "SumBackward0"):
            return None
        node = node.next_functions[0][0]
    return None


def _mean_of_loss_function(node: Any, divided_by: float) -> _Mean | None:
    if node.name() in _BY_ELEMENT:
        return _Mean(node._saved_target.numel(), divided_by, "elements")
    if node._saved_weight is not None:
        return None  # it is divided by the summed weights of its classes
    ignored = (node._saved_ignore_index + 2**63) % 2**64 - 2**63  # torch saves it without its sign
    return _Mean(int(torch.count_nonzero(node._saved_target != ignored)), divided_by, padding=ignored)


def _fields(value: Any, path: Path = ()) -> Iterator[tuple[Path, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        if value.ndim and not value.is_nested and value.layout == torch.strided:
            yield path, value
    elif isinstance(value, Mapping):
        for key, part in value.items():
            yield from _fields(part, (*path, key))
    elif isinstance(value, tuple) or (isinstance(value, list) and not path):  # an inner list goes by example
        for place, part in enumerate(value):
            yield from _fields(part, (*path, place))
