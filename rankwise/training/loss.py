"""Loss weighting for plain PyTorch loops and Fabric."""

from typing import Any

import torch

from rankwise.loading.loader import Loader
from rankwise.loading.loop import UserLoop
from rankwise.training.counts import Count
from rankwise.training.loss_unit import tell_loss_unit
from rankwise.training.weights import LossWeights


class TokenMeanLoss:
    """Makes every example, or every label, weigh the same over an epoch, in a plain loop or under Fabric.

    Pass each batch's mean loss through it before backward, on every rank. Do not divide the loss for accumulation:
    the weights of a step's batches already add up to one on average.

    Args:
        loader: The loader that the batches come from.
        count: What the loss is a mean of: "examples", "labels" (those of `batch["labels"]` that are not -100), or
            a function from a batch to the number of terms. None leaves a loss alone that is a sum or weighted already.
            For a loss made by `sum_of_parts`, give a dict with one count for each part.

    Example:
        >>> token_mean = TokenMeanLoss(loader, count="labels")
        >>> for batch in loader:
        ...     token_mean(model(batch), batch).backward()
        ...     if loader.ends_step:
        ...         optimizer.step()
        ...         optimizer.zero_grad()
    """

    def __init__(self, loader: Loader[Any], *, count: Count) -> None:
        if not isinstance(loader, Loader):
            raise TypeError(
                f"rankwise.TokenMeanLoss takes one of our loaders first, not a {type(loader).__name__}. Under "
                "Lightning's Trainer or Accelerate, import TokenMeanLoss from lightning_ext or accelerate_ext."
            )
        self._loader = loader
        self._weights = LossWeights(count)
        self._weights.counter.watch_models()
        tell_loss_unit(loader, self._weights.counter)
        if isinstance(loader.loop, UserLoop):
            self._weights.report_to(loader.loop)

    def __call__(self, loss: torch.Tensor, batch: Any) -> torch.Tensor:
        """Returns `loss` with its value unchanged, and its gradient weighted."""
        loop = self._loader.loop
        assert isinstance(loop, UserLoop)
        step = loop.take_up(batch)
        self._weights.report_to(loop)
        accumulation = step.after.accumulation or 1
        self._weights.begin_batch(batch, [(self._loader, step)], accumulation=accumulation, ends_step=step.ends_step)
        weighted = loss.view_as(loss)  # a node of its own, so that other uses of `loss` keep their gradient
        self._weights.weigh(weighted)
        return weighted
