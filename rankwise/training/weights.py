"""Weights each batch's mean loss so that every example, or every label, weighs the same over an epoch.

A batch's mean times its count is its summed loss. That is divided by one constant, the count of a mean optimizer
step. Dividing by each step's own count would make a step of a few long examples weigh as much as one of many short
ones. A constant also needs no knowledge of the other batches of the step, and no collective.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from rankwise.distributed.collectives import world_size
from rankwise.state.position import StepInfo
from rankwise.training.counts import Count, Counter, Number
from rankwise.training.divisor import CountSample, Divisor, mean_step_count
from rankwise.training.step_loss import StepLoss

if TYPE_CHECKING:
    from rankwise.loading.loader import Loader

UNWEIGHTED = (
    "Batches under a budget differ in size, so training on their plain mean losses would favor long examples and "
    "bias the model. {fix} Give count='examples' if your loss is a mean over examples, count='labels' if it is a mean "
    "over batch['labels'], or count=None if it is a sum or weighted already."
)

# The autograd nodes that a loss's last reduction is made of.
_ARITHMETIC = ("Div", "Mul", "Add", "Sub", "Neg", "Sum", "Mean", "ToCopy", "Stack", "View", "Clone")
_SEARCH_DEPTH = 8


@dataclass
class _InHand:
    """The batch that is being trained."""

    count: Callable[[], Number]
    loader: "Loader[Any] | None"
    step: StepInfo | None
    filler: bool
    accumulation: int
    ends_step: bool
    losses: int  # how many have been weighted for it


class LossWeights:
    """The loss weighting of every adapter. For each batch call `begin_batch`, then `weigh` before each backward."""

    def __init__(self, count: Count) -> None:
        self.counter = Counter(count)
        self.divisor: Divisor = {}
        self.step_loss = StepLoss()
        self._in_hand: _InHand | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_in_hand": None}

    def begin_batch(
        self,
        batch: Any,
        origins: "list[tuple[Loader[Any], StepInfo]]",
        *,
        accumulation: int,
        ends_step: bool,
        divisor_in_loader: bool = True,
    ) -> None:
        """Counts a batch.

        Args:
            batch: The batch, as the training step gets it.
            origins: Each of our loaders that the batch came from, with what is known of its part.
            accumulation: How many of a rank's batches make an optimizer step.
            ends_step: Whether the optimizer will step after this batch.
            divisor_in_loader: Whether the loader saves the divisor. If not, the caller saves `self.divisor`.
        """
        if len(origins) > 1 and any(step.fillers for _, step in origins):
            raise ValueError(
                "This step joins batches of several loaders, and on some rank one is a filler, which cannot be "
                "weighted apart from the rest. Raise that loader's max_tokens, or use fewer ranks."
            )
        loader, step = origins[0] if len(origins) == 1 else (None, None)
        if loader is not None and self.counter.count is not None:
            if divisor_in_loader:
                self.divisor = loader.divisors.of(self)
            else:
                loader.divisors.share(self, self.divisor)
        filler = step is not None and step.filler
        earlier = self._in_hand
        losses = earlier.losses if earlier is not None and step is not None and step is earlier.step else 0
        count = self.counter.prepare(batch, step)
        self._in_hand = _InHand(count, loader, step, filler, accumulation, ends_step, losses)

    def weigh(self, loss: torch.Tensor, *, divided_by: float = 1, was_divided_by: float = 1) -> None:
        """Scales the gradient of `loss`, and leaves its value alone. Every rank must call.

        Args:
            loss: The batch's mean loss.
            divided_by: What the framework will divide the loss by, for accumulation. This is undone.
            was_divided_by: What it has divided the loss by already. This is undone too.
        """
        batch = self._in_hand
        assert batch is not None
        self.counter.stop_watching()
        if batch.loader is not None and batch.step is not None:
            batch.loader.wait_watch.stop(batch.loader, batch.step, loss.device)
        terms = 0.0 if batch.filler else batch.count()
        if is_on_host(terms):
            terms = _read(terms)  # it costs no wait there, and spares several tensor operations
        if self.counter.count is None:
            weight = terms  # the user's own scale, but nothing for a filler
        else:
            factor = self._weight_of_one_term(batch, terms) * divided_by * was_divided_by
            weight = _times(terms, factor, like=loss)
            batch.losses += 1
            is_only_loss = batch.losses == 1
            self.step_loss.add(loss, terms, scale=was_divided_by, ends_step=batch.ends_step, is_only_loss=is_only_loss)
        if isinstance(weight, torch.Tensor):
            loss.register_hook(lambda gradient: (gradient * weight).to(gradient.dtype))
        else:
            loss.register_hook(lambda gradient: gradient * weight)
        if isinstance(weight, torch.Tensor) or weight == 0:
            _silence_empty_mean(loss, weight)

    def _weight_of_one_term(self, batch: _InHand, terms: Number) -> float:
        if batch.loader is None:
            replicas = world_size()  # ranks that share a batch count it alike, which cancels
            budget = float(replicas * batch.accumulation)
        else:
            replicas = batch.loader.membership.ranks()[0]
            budget = batch.loader.sizing.budget(replicas)
        if not self.divisor:
            count = self._measure(batch, terms, batches_in_step=replicas * batch.accumulation)
            if not count:
                return 0.0  # no rank has counted anything yet
            self.divisor.update(count=count, budget=budget)
        # Only the user's own change of the step's size changes the divisor.
        divisor = self.divisor["count"] * (budget / self.divisor["budget"])
        return replicas / divisor  # the ranks' gradients are averaged, and we want their sum

    def _measure(self, batch: _InHand, terms: Number, *, batches_in_step: int) -> float:
        """The count of a mean step. This is the one time in a run that the ranks wait for each other here."""
        step = batch.step
        if step is None or batch.loader is None:
            return mean_step_count([CountSample(_read(terms), 0, 0)], None, batches_in_step=batches_in_step)
        if self.counter.count == "examples":
            return step.step_examples
        counted = [(step, terms)]
        for other, other_batch in batch.loader.divisors.step_with(step) or []:
            if other.number > step.number:
                counted.append((other, self._count_unseen(other_batch, other)))
        samples = [
            CountSample(_read(terms), len(own.indices), own.own_length) for own, terms in counted if not own.filler
        ]
        return mean_step_count(samples, step, batches_in_step=batches_in_step)

    def _count_unseen(self, batch: Any, step: StepInfo) -> Number:
        try:
            return self.counter.prepare(batch, step)()
        except Exception as error:
            raise ValueError(
                "With step_tokens, `count` also measures the first optimizer step's batches as the loader yields them, "
                f"so that the run is the same on any ranks. It failed on one: {error!r}. Make what it needs in "
                "collate_fn, or give count='examples'."
            ) from error


def is_on_host(terms: Number) -> bool:
    """Whether a count can be read without waiting for a device."""
    return not isinstance(terms, torch.Tensor) or terms.is_cpu


def _read(terms: Number) -> float:
    return float(terms.tolist() if isinstance(terms, torch.Tensor) else terms)  # type: ignore[arg-type]


def _times(terms: Number, factor: float, *, like: torch.Tensor) -> Number:
    """Keeps a count on its device, as reading it would make the host wait, and in enough precision for the loss."""
    if not isinstance(terms, torch.Tensor):
        return terms * factor
    dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
    return terms.to(like.device, dtype, non_blocking=like.device.type != "cpu") * factor


def _silence_empty_mean(loss: torch.Tensor, weight: Number) -> None:
    """A mean of no terms is 0/0, and its NaN survives a weight of zero. This stops it with no host sync."""

    def zero_if_empty(gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
        counted = torch.as_tensor(weight != 0)
        return tuple(None if gradient is None else torch.where(counted, gradient, 0) for gradient in gradients)

    nodes = {loss.grad_fn}
    for _ in range(_SEARCH_DEPTH):
        below: set[Any] = set()
        for node in filter(None, nodes):
            name = node.name().partition("Backward")[0]
            if name in ("Div", "Mul"):
                node.register_hook(zero_if_empty)
            if name in _ARITHMETIC:
                below.update(following for following, _ in node.next_functions)
        nodes = below
