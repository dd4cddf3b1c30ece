"""Weights the loss inside `accelerator.backward`, so that a script needs no other change than `prepare_loader`."""

import copy
import threading
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import torch
from accelerate import Accelerator

from accelerate_ext.loop import AcceleratorLoop, running_loops
from accelerate_ext.loss import TokenMeanLoss
from accelerate_ext.shared import shared
from rankwise.takeover.loss_terms import CountReader
from rankwise.training.counts import Count
from rankwise.training.weights import UNWEIGHTED

_NAME_THE_BATCH = (
    "Make token_mean = accelerate_ext.TokenMeanLoss(accelerator, count=...), and call "
    "token_mean.backward(loss, batch) in place of accelerator.backward(loss)."
)


class WeightedBackward:
    """Gives `TokenMeanLoss` the batch that one loader has handed out last, which `accelerator.backward` is not told."""

    def __init__(self, loop: AcceleratorLoop, count: Count | Literal["unset"]) -> None:
        accelerator = self._accelerator = loop.accelerator
        self._reader = CountReader() if isinstance(count, str) and count == "unset" else None
        self._token_mean = None if self._reader else TokenMeanLoss(accelerator, count=count)  # type: ignore[arg-type]
        self._batch: Any = None
        self._batch_as_given: Any = None
        self._reading_thread = 0
        self._batches_before_first_loss = 0
        self._has_seen_loss = False
        loop.weighted_backward = self
        record = shared(accelerator)
        if not record.replaces_backward:
            # Accelerate has no hook for this, so it is replaced on this one object.
            record.replaces_backward, record.plain_backward = True, accelerator.backward
            accelerator.backward = partial(_backward, accelerator)

    def begin_pass(self) -> None:
        """Forgets batches that the script only looked at."""
        self._batches_before_first_loss = 0

    def hand_out(self, batch: Any) -> None:
        """Notes a batch that is leaving the loader."""
        self._batch = batch
        self._batch_as_given = copy.copy(batch) if isinstance(batch, Mapping) else batch
        self._reading_thread = threading.get_ident()
        self._batches_before_first_loss += not self._has_seen_loss

    def end_pass(self) -> None:
        """Frees the last batch."""
        self._batch = self._batch_as_given = None

    def __call__(self, loss: torch.Tensor, **options: Any) -> None:
        if self._batches_before_first_loss > 1 or self._reading_thread != threading.get_ident():
            raise RuntimeError(
                "This loop reads batches ahead or skips its first ones, so accelerator.backward cannot tell which "
                f"batch a loss is of, and would weight it wrongly. {_NAME_THE_BATCH} After load_state, skip no "
                "batches by hand: the loader goes on from where it was saved."
            )
        self._has_seen_loss = True
        batch = self._batch
        if isinstance(batch, Mapping) and not all(key in batch for key in self._batch_as_given):
            batch = {**self._batch_as_given, **batch}  # as after batch.pop("labels")
        if self._reader is not None and not self._reader.learn(loss, batch):
            fix = "What this loss is a mean of cannot be read from it for certain, so add count= to prepare_loader."
            raise RuntimeError(UNWEIGHTED.format(fix=fix))
        if self._token_mean is None:
            self._token_mean = TokenMeanLoss(self._accelerator, count=self._reader)
        self._token_mean.backward(loss, batch, **options)


def _backward(accelerator: Accelerator, loss: torch.Tensor, **options: Any) -> None:
    record = shared(accelerator)
    loops = [loop for loop in running_loops(accelerator) if not loop.has_ended]
    loops = [loop for loop in loops if not loop.began_as_evaluation] or loops
    if len(loops) == 1 and loops[0].weighted_backward is not None:
        return loops[0].weighted_backward(loss, **options)
    if any(loop.weighted_backward is not None for loop in loops):
        raise RuntimeError(
            f"{len(loops)} bucketed loaders are being read at once, so accelerator.backward cannot tell which batch a "
            f"loss is of, and would weight it wrongly. {_NAME_THE_BATCH}"
        )
    latest = record.latest_loop
    in_other_loader = any(_is_stock(loader) for loader in accelerator.gradient_state.dataloader_references)
    if not loops and not in_other_loader and latest is not None and latest.weighted_backward is not None:
        raise RuntimeError(
            "accelerator.backward was called after the pass over the bucketed loader had ended, as happens with "
            "itertools.cycle(loader), list(loader) or next(iter(loader)), so the loss cannot be matched to its batch "
            "and weighted. Train inside `for batch in loader:`, and start that loop again for each epoch."
        )
    return record.plain_backward(loss, **options)


def _is_stock(loader: Any) -> bool:
    return isinstance(loader, torch.utils.data.DataLoader)
