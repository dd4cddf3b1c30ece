"""Reads what a loss is a mean of from its autograd graph, where that shows it for certain."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any

import torch

from rankwise.distributed.collectives import gather_objects
from rankwise.loading.fields import Path, is_label

# One batch can fit a wrong reading, as when it has no padding. Each check makes the host wait, so they soon end.
_CHECKED_LOSSES = 10

_MEAN = 1  # torch's number for reduction="mean"
_CROSS_ENTROPY = ("NllLossBackward0", "NllLoss2DBackward0")
_BY_ELEMENT = ("MseLossBackward0", "SmoothL1LossBackward0", "BinaryCrossEntropyWithLogitsBackward0")


@dataclass(frozen=True)
class Targets:
    """A field of the batch that the loss takes for its targets, with one term for each."""

    path: Path
    ignored: int | None = None  # the value that gives no term
    shifted: bool = False  # whether a row's first place gives none, as in a causal language model
    divided_by: float = 1  # by the script, which leaves a mean a mean only if it is the same for every batch

    def __call__(self, batch: Any) -> Any:
        targets = reduce(getitem, self.path, batch)
        if self.shifted:
            targets = targets[..., 1:]
        return targets.numel() if self.ignored is None else torch.count_nonzero(targets != self.ignored)


class CountReader:
    """A `count` for `TokenMeanLoss`, learned from the first losses of a run."""

    def __init__(self) -> None:
        self._readings: list[Targets] | None = None  # that have fitted every loss so far, the likeliest first
        self._losses = 0

    def __call__(self, batch: Any) -> Any:
        assert self._readings
        return self._readings[0](batch)

    def learn(self, loss: torch.Tensor, batch: Any) -> bool:
        """Whether this loss too is a plain mean over the same targets. Every rank must call, and gets one answer."""
        self._losses += 1
        if self._losses <= _CHECKED_LOSSES:
            by_rank = gather_objects(_readings(loss, batch))
            earlier = by_rank[0] if self._readings is None else self._readings
            self._readings = [reading for reading in earlier if all(reading in own for own in by_rank)]
        return bool(self._readings)


def _readings(loss: torch.Tensor, batch: Any) -> list[Targets]:
    node, divided_by = _reduction_of(loss)
    if node is None or node._saved_reduction != _MEAN or getattr(node, "_saved_weight", None) is not None:
        return []
    used = node._saved_target.detach().flatten()
    # Torch saves the index without its sign.
    ignored = (node._saved_ignore_index + 2**63) % 2**64 - 2**63 if node.name() in _CROSS_ENTROPY else None
    readings = []
    for path, field in sorted(_fields(batch), key=lambda found: not any(map(is_label, found[0]))):
        forms = [(field, False)]
        if ignored is not None and field.ndim > 1:
            # transformers keeps a row's length, and ends it with a label that is ignored.
            forms += [(field[..., 1:], True), (torch.nn.functional.pad(field[..., 1:], (0, 1), value=ignored), True)]
        for form, shifted in forms:
            if form.numel() == used.numel() and torch.equal(form.flatten().to(used), used):
                readings.append(Targets(path, ignored, shifted, divided_by))
    return readings


def _reduction_of(loss: torch.Tensor) -> tuple[Any, float]:
    """The node of a loss function of torch's that only casts and divisions follow, and what those divide by."""
    node: Any = loss.grad_fn
    divided_by = 1.0
    while node is not None and node.name() not in (*_CROSS_ENTROPY, *_BY_ELEMENT):
        if node.name() == "DivBackward0" and not node._saved_other.requires_grad:
            divided_by *= float(node._saved_other)
        elif node.name() != "ToCopyBackward0":
            return None, divided_by
        node = node.next_functions[0][0]
    return node, divided_by


def _fields(value: Any, path: Path = ()) -> Iterator[tuple[Path, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, (Mapping, list, tuple)):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _fields(part, (*path, key))
