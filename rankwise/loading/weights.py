"""Weights each batch's mean loss so that an optimizer step's gradient is that of one mean over everything."""

from collections.abc import Iterable
from numbers import Real
from typing import Any

import torch
import torch.distributed as dist

from rankwise.distributed.collectives import world_size
from rankwise.loading.position import Step

# The autograd nodes that a loss's last reduction is made of.
_ARITHMETIC = ("Div", "Mul", "Add", "Sub", "Neg", "Sum", "Mean", "ToCopy", "Stack", "View", "Clone")
_SEARCH_DEPTH = 8
_LEAST_TOTAL = 1e-12  # where nothing was counted, all weights are zero, not 0/0


def check_count(count: Any) -> Any:
    if not callable(count):
        raise TypeError(
            f"count={count!r:.60} is not a function. Give one such as lambda batch: (batch[1] != -100).sum()."
        )
    return count


def is_filler(steps: list[Step]) -> bool:
    """Whether a batch is a filler, given the steps of the loaders that it came from."""
    if len(steps) > 1 and any(step.fillers for step in steps):
        raise ValueError(
            "This step joins batches of several loaders, and on some rank one is a filler, which cannot be "
            "weighted apart from the rest. Raise that loader's max_tokens, or use fewer ranks."
        )
    return any(step.filler for step in steps)


class LossWeights:
    """For each batch call `announce`, then `weigh` before backward; after a window's last backward, `finish`.

    The window's total count is not known until its last batch. Earlier batches are therefore weighted by count
    over a reference, and `finish` rescales their sum. The reference is a power of two, so that it changes no
    rounding, and under float16 it follows the counts, to keep gradients in range.
    """

    def __init__(self, device: torch.device, float16: bool) -> None:
        self._device = device
        self._dtype = torch.float32 if device.type == "mps" else torch.float64
        self._float16 = float16
        self._reference: Any = None if float16 else 1024
        self.reset()

    def reset(self) -> None:
        # A step's few tensor operations are most of what the callback costs, so none is spent on a known value.
        self._sum: torch.Tensor | None = None
        self._total: torch.Tensor | None = None
        self._work: Any = None
        self._batches, self._rescale = 0, False

    def _tensor(self, count: Any) -> torch.Tensor:
        if isinstance(count, torch.Tensor) and count.numel() == 1:
            return count.detach().to(self._device, self._dtype, non_blocking=True).squeeze()
        if isinstance(count, Real) and 0 <= float(count) < float("inf"):
            return torch.full((), float(count), dtype=self._dtype, device=self._device)
        raise ValueError(
            f"count returned {count!r:.80}, which cannot weight a loss. Return one number, zero or more: how many "
            "terms the loss averaged, such as (labels != -100).sum()."
        )

    def announce(self, count: Any, filler: bool, closes_window: bool) -> None:
        """Starts the window's one collective if this batch closes it. Every rank must call."""
        self._count = self._tensor(0 if filler else count)
        self._may_be_empty = filler or isinstance(count, torch.Tensor) or count == 0
        self._weighed = False
        if closes_window:
            self._total = self._count.clone() if self._sum is None else self._sum + self._count
            if world_size() > 1:
                self._work = dist.all_reduce(self._total, async_op=True)
                if self._device.type != "cpu":
                    self._wait()  # orders the streams without holding up the host
        elif self._reference is None:
            first = self._count.clone()
            if world_size() > 1:
                dist.all_reduce(first)
            self._follow(first)

    def weigh(self, loss: torch.Tensor, divided_by: int, just_announced: bool = False) -> None:
        """Scales the gradient of `loss`, not its value. The framework divides it by `divided_by`."""
        # With no forward pass to hide the collective behind, rescaling after backward is cheaper than waiting.
        overlap = just_announced and self._work is not None and self._reference is not None
        if not self._weighed:
            self._weighed, self._batches = True, self._batches + 1
            self._sum = self._count if self._sum is None else self._sum + self._count
        self._rescale = self._total is None or self._batches > 1 or overlap
        if self._rescale:
            weight = self._count * divided_by / self._reference
        else:
            weight = self._count * (divided_by * world_size()) / self._whole_count()
        loss.register_hook(lambda gradient: (gradient * weight).to(gradient.dtype))
        if self._may_be_empty:
            _silence_empty_mean(loss, self._count > 0)

    def finish(self, optimizers: Iterable[Any]) -> None:
        """Completes the gradients once the window is closed; until then, does nothing."""
        if self._total is None:
            return
        if not self._weighed:  # a skipped step, which only a single process can make
            self._total = self._sum
        if self._rescale:
            factor = self._reference * world_size() / self._whole_count()
            with torch.no_grad():
                for parameter in {p for o in optimizers for group in o.param_groups for p in group["params"]}:
                    if (gradient := parameter.grad) is not None:
                        (gradient.to_local() if hasattr(gradient, "to_local") else gradient).mul_(factor)
            if self._float16:
                self._follow(self._whole_count())
        self.reset()

    def _wait(self) -> None:
        if self._work is not None:
            self._work.wait()
            self._work = None

    def _whole_count(self) -> torch.Tensor:
        """The window's count on all ranks. Weights are times the world's size, as ranks' gradients are averaged.

        Ranks that hold parts of one model count the same batch, which cancels against that size.
        """
        assert self._total is not None
        self._wait()
        return self._total.clamp(min=_LEAST_TOTAL)

    def _follow(self, total: torch.Tensor) -> None:
        self._reference = (total / world_size()).clamp(min=1).log2().round().exp2()


def _silence_empty_mean(loss: torch.Tensor, counted: torch.Tensor) -> None:
    """A mean of no terms is 0/0, and its NaN survives a weight of zero. This stops it with no host sync."""

    def zero_if_empty(gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
        return tuple(None if gradient is None else torch.where(counted, gradient, 0) for gradient in gradients)

    nodes = {loss.grad_fn}
    for _ in range(_SEARCH_DEPTH):
        names = {node: node.name().partition("Backward")[0] for node in nodes if node is not None}
        for node, name in names.items():
            if name in ("Div", "Mul"):
                node.register_hook(zero_if_empty)
        nodes = {below for node, name in names.items() if name in _ARITHMETIC for below, _ in node.next_functions}
