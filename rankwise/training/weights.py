"""Weights each batch's mean loss so that every example, or every label, weighs the same over an epoch.

A batch's mean times its count is its summed loss. That is divided by the count of a mean optimizer step. Dividing by
each step's own count would make a step of a few long examples weigh as much as one of many short ones. It would also
need the other batches of the step, and a collective that every step waits for.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from rankwise.loading.loader import Loader
from rankwise.loading.loop import UserLoop
from rankwise.state.position import StepInfo
from rankwise.training.background import on_device
from rankwise.training.counts import Count, Counter, Number, is_on_host, read
from rankwise.training.parts import parts_of
from rankwise.training.step_counts import CountedBatch, StepCounts
from rankwise.training.step_loss import StepLoss
from rankwise.training.waiting import WaitWatch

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

    batch: CountedBatch
    count: Callable[[], list[Number]]
    ends_step: bool  # by the training loop's word
    losses: int  # how many have been weighted for it


class LossWeights:
    """The loss weighting of every adapter. For each batch call `begin_batch`, then `weigh` before each backward."""

    def __init__(self, count: Count) -> None:
        self.counter = Counter(count)
        self.step_counts = StepCounts()
        self.step_loss = StepLoss()
        self.wait_watch = WaitWatch()
        self._in_hand: _InHand | None = None
        self._first_loader: Loader[Any] | None = None  # of those that gave the batch in hand

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_in_hand": None, "_first_loader": None}

    def state_dict(self) -> dict[str, Any]:
        """The divisors as plain data, for a caller that saves them itself. It starts no collective."""
        loader = self._first_loader
        return self.step_counts.state(None if loader is None else loader.state.tracker.trained.optimizer_steps)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The inverse of `state_dict`. With an empty dict the divisors are measured anew."""
        self.step_counts = StepCounts(state)
        self._in_hand = self._first_loader = None

    def report_to(self, loop: UserLoop) -> None:
        """Joins a loop of the user's own, in which `begin_batch` comes only after the forward pass."""
        loop.step_loss = self.step_loss
        loop.before_forward = self.wait_watch.start

    def begin_batch(
        self,
        batch: Any,
        origins: list[tuple[Loader[Any], StepInfo]],
        *,
        accumulation: int,
        ends_step: bool,
        divisor_in_loader: bool = True,
    ) -> None:
        """Counts a batch, and starts timing it unless `wait_watch.start` has.

        Args:
            batch: The batch, as the training step gets it.
            origins: Each of our loaders that the batch came from, with what is known of its part.
            accumulation: How many of a rank's batches make an optimizer step.
            ends_step: Whether the optimizer will step after this batch.
            divisor_in_loader: Whether the loader saves the divisor. If not, the caller saves `state_dict()`.
        """
        if len(origins) > 1 and any(step.fillers for _, step in origins):
            raise ValueError(
                "This step joins batches of several loaders, and on some rank one is a filler, which cannot be "
                "weighted apart from the rest. Raise that loader's max_tokens, or use fewer ranks."
            )
        if len(origins) > 1 and any(loader.state.revisions.wants_time for loader, _ in origins):
            raise ValueError(
                'This step joins batches of several loaders, so quadratic_length="auto" cannot tell what each took. '
                "Give each the number that find_quadratic_length measures."
            )
        self._first_loader = origins[0][0] if origins else None
        trained_at = origins[0][1].after.optimizer_steps if origins else None
        loader, step = origins[0] if len(origins) == 1 else (None, None)
        if loader is not None and divisor_in_loader and self.counter.count is not None:
            self.step_counts = loader.state.losses.of(self, StepCounts)
        earlier = self._in_hand
        losses = earlier.losses if earlier is not None and step is not None and step is earlier.batch.step else 0
        counted = CountedBatch(loader, step, accumulation, ends_step if step is None else step.ends_step, trained_at)
        count = self.counter.prepare_parts(batch, None if step is None else len(step.indices))
        self._in_hand = _InHand(counted, count, ends_step, losses)
        if step is not None and not losses:
            self.wait_watch.start(step)

    def weigh(
        self, loss: torch.Tensor, *, divided_by: float = 1, was_divided_by: float = 1, was_scaled_by: Number = 1
    ) -> None:
        """Scales the gradient of `loss`, and leaves its value alone. Every rank must call.

        Args:
            loss: The batch's mean loss.
            divided_by: What the framework will divide the loss by, for accumulation. This is undone.
            was_divided_by: What it has divided the loss by already. This is undone too.
            was_scaled_by: What a GradScaler has multiplied the loss by. The scaler undoes that itself.
        """
        in_hand = self._in_hand
        assert in_hand is not None
        batch = in_hand.batch
        self.counter.end_forward()
        in_hand.losses += 1
        if batch.loader is not None and batch.step is not None and in_hand.losses == 1:
            self.wait_watch.stop(batch.loader, batch.step, loss)
        is_filler = batch.step is not None and batch.step.filler
        if self.counter.count is None:
            _scale_gradient(loss, 0.0 if is_filler else 1.0)  # the user's own scale, but nothing for a filler
            return

        names = list(self.counter.parts)
        counts: list[Number] = [0.0] * len(names) if is_filler else in_hand.count()
        # On the host, reading costs no wait, and spares several tensor operations.
        counts = [read(count) if is_on_host(count) else count for count in counts]
        if in_hand.losses == 1:
            self.step_counts.add(batch, self.counter, counts, loss.device)
        has_parts = isinstance(self.counter.count, Mapping)
        means = list(parts_of(loss, names).values()) if has_parts else [loss]
        self.step_loss.add(
            list(zip(means, counts, strict=True)),
            scale=1 if has_parts else was_divided_by,
            scaled_by=1 if has_parts else was_scaled_by,
            ends_step=in_hand.ends_step,
            is_only_loss=in_hand.losses == 1,
        )
        for name, mean, count in zip(names, means, counts, strict=True):
            divisor = self.step_counts.divisors.get(name)  # there is none until some rank has counted something
            # The ranks' gradients are averaged, and we want their sum.
            factor = 0.0 if divisor is None else batch.replicas * divided_by * was_divided_by / divisor.count
            if mean.requires_grad or not has_parts:
                _scale_gradient(mean, _times(count, factor, like=mean))

    def refuse_if_nothing_counted(self) -> None:
        """Call at an epoch's end. Only our own loaders say themselves when that is."""
        self.step_counts.refuse_if_nothing_counted(self.counter)


def _times(terms: Number, factor: float, *, like: torch.Tensor) -> Number:
    """Keeps a count on its device, as reading it would make the host wait, and in enough precision for the loss."""
    if not isinstance(terms, torch.Tensor):
        return terms * factor
    return on_device(terms, like.device, torch.float64 if like.dtype == torch.float64 else torch.float32) * factor


def _scale_gradient(loss: torch.Tensor, weight: Number) -> None:
    if isinstance(weight, torch.Tensor):
        loss.register_hook(lambda gradient: (gradient * weight).to(gradient.dtype))
    else:
        loss.register_hook(lambda gradient: gradient * weight)
    if isinstance(weight, torch.Tensor) or weight == 0:
        _silence_empty_mean(loss, weight)


def _silence_empty_mean(loss: torch.Tensor, weight: Number) -> None:
    """A mean of no terms is 0/0, and its NaN survives a weight of zero. This stops it with no host sync."""

    def zero_if_empty(gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
        if not isinstance(weight, torch.Tensor):
            return tuple(None if gradient is None else torch.zeros_like(gradient) for gradient in gradients)
        counted = weight != 0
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
