"""Turns the figures that TRL logs, which are plain means over batches, into means over the data."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np

from accelerate_ext.trainer import internals
from accelerate_ext.trainer.overriding import UnevenGather
from accelerate_ext.trainer.trl_trainers import figure_counts, trl_name
from rankwise.distributed.collectives import gather_objects
from rankwise.state.position import StepInfo

_TOTALS = ("num_tokens",)  # figures that are no means


class TrlFigures:
    """TRL appends each batch's figures to lists, and logs each list's mean.

    A batch of a few long examples would so weigh as much as one of many short ones. Here each value is summed with
    its count, and just before TRL logs, each list is replaced by the true mean. For other trainers it does nothing.
    """

    def __init__(self, trainer: Any, mode: Literal["train", "eval"]) -> None:
        self._trainer = trainer
        self._mode = mode
        self._is_on = trl_name(trainer) is not None
        self._counts = figure_counts(trainer)
        self._sums: dict[str, Any] = defaultdict(float)  # for each figure, its weighted sum and its count

    @contextmanager
    def recording(self, batch: Any, step: StepInfo, gather: UnevenGather) -> Iterator[None]:
        """Goes around the code that computes this batch's figures."""
        lengths_before = {name: len(values) for name, values in self._lists().items()}
        yield
        for name, values in self._lists().items():
            if name in _TOTALS or step.filler or len(values) != lengths_before.get(name, 0) + 1:
                continue
            count = float(self._counts[name](batch)) if name in self._counts else len(step.indices)
            if count:
                self._sums[name] += np.array([float(gather.own_share(values[-1])) * count, count])

    def correct(self) -> None:
        """Gives TRL the means over all ranks since the last call. Every rank must call."""
        if not self._is_on:
            return
        of_ranks = gather_objects(dict(self._sums))
        self._sums.clear()
        for name, values in self._lists().items():
            sums = [own[name] for own in of_ranks if name in own]
            if sums:
                summed, count = np.sum(sums, axis=0).tolist()
                values[:] = [summed / count]

    def forget(self) -> None:
        """Takes back the figures of batches that will be evaluated again."""
        self._lists().clear()

    def _lists(self) -> dict[str, list[Any]]:
        return internals.trl_figure_lists(self._trainer, self._mode) if self._is_on else {}
