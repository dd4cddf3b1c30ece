"""The figures that a trainer logs, made true for batches of any size."""

from typing import Any

import torch

from accelerate_ext.trainer.losses import on_device
from accelerate_ext.trainer.trl_figures import TrlFigures
from rankwise.distributed.collectives import gather_objects
from rankwise.progress.throughput import Throughput
from rankwise.state.position import StepInfo
from rankwise.training.counts import Number


class LossSum:
    """Sums mean losses with their counts. Nothing is read from the device until the sum is asked for."""

    def __init__(self, *, skips_nan: bool) -> None:
        self._skips_nan = skips_nan
        self._sums: torch.Tensor | None = None

    def add(self, loss: torch.Tensor, terms: Number) -> None:
        """Takes one batch's mean loss and its count."""
        dtype = torch.float64 if loss.device.type == "cpu" else torch.float32
        loss = loss.reshape(()).to(dtype)
        count = on_device(terms, loss.device).to(dtype)
        counts = (count > 0) & (loss.isfinite() | (not self._skips_nan))
        sums = torch.where(counts, torch.stack([loss * count, count]), 0)
        self._sums = sums if self._sums is None else self._sums + sums

    def take(self) -> tuple[float, float]:
        """All ranks' summed loss and count since the last call. Every rank must call."""
        own = [0.0, 0.0] if self._sums is None else self._sums.tolist()
        self._sums = None
        summed, count = map(sum, zip(*gather_objects(own), strict=True))
        return summed, count


class Figures:
    """Corrects what the Trainer logs. It takes a mean of the batches' means, and batches to be of one size."""

    def __init__(self, args: Any, of_trl: TrlFigures) -> None:
        self.of_trl = of_trl
        self.unit = "tokens"
        self.copies = 1  # the ranks that read each batch
        self._losses = LossSum(skips_nan=args.logging_nan_inf_filter)
        self._open_losses: list[tuple[torch.Tensor, Number]] = []  # of the optimizer step in progress
        self._throughput = Throughput()
        self._summed_loss = self._count = 0.0
        self._own_examples = 0
        self._trained_length = 0.0
        self._run_length = 0.0  # the part of that which this call of `train` has trained

    def begin_step(self) -> None:
        """Starts an optimizer step. One that was cut off counts for nothing."""
        self._throughput.start()
        self._open_losses = []

    def add_loss(self, loss: torch.Tensor, terms: Number) -> None:
        """Takes one batch's mean loss and its count."""
        self._open_losses.append((loss, terms))

    def end_step(self, steps: list[StepInfo]) -> None:
        """Counts the batches of an optimizer step."""
        for loss, terms in self._open_losses:
            self._losses.add(loss, terms)
        for step in steps:
            self._throughput.add(step)
            self._own_examples += 0 if step.filler else len(step.indices)
            self._run_length += step.real_length
            self._trained_length = step.after.tokens

    def correct(self, logs: dict[str, float], *, is_due: bool) -> None:
        """Changes the Trainer's own reports, which every rank makes. Users' reports may come from one rank alone."""
        if is_due and "loss" in logs and "learning_rate" in logs:
            logs["loss"] = self._collect()
            logs |= self._throughput.report(trained=self._trained_length, unit=self.unit)
        elif "train_loss" in logs and "train_runtime" in logs:
            self._collect()
            logs["train_loss"] = self.mean_loss()
            examples = sum(gather_objects(self._own_examples)) / self.copies
            if logs["train_runtime"]:
                logs["train_samples_per_second"] = round(examples / logs["train_runtime"], 3)
                logs[f"rankwise/{self.unit}_per_second"] = self._run_length / logs["train_runtime"]

    def mean_loss(self) -> float:
        """The mean over everything that has been reported."""
        return self._summed_loss / self._count if self._count else 0.0

    def _collect(self) -> float:
        self.of_trl.correct()
        summed, count = self._losses.take()
        self._summed_loss += summed
        self._count += count
        return summed / count if count else 0.0
