"""The figures that a trainer logs, made true for batches of any size."""

from typing import Any

import numpy as np
import torch

from accelerate_ext.trainer.losses import Mean
from accelerate_ext.trainer.trl_figures import TrlFigures
from rankwise.distributed.collectives import gather_objects
from rankwise.planning.arrays import Floats
from rankwise.progress.throughput import Throughput
from rankwise.state.position import StepInfo
from rankwise.training.background import on_device

_MOST_UNSUMMED = 256  # batches


class LossSum:
    """Sums mean losses with their counts. Nothing is read from the device until the sum is asked for."""

    def __init__(self, *, skips_nan: bool) -> None:
        self._skips_nan = skips_nan
        self._unsummed: list[list[Mean]] = []  # summing many at once spares each step several tensor operations
        self._sums: torch.Tensor | None = None

    def add(self, parts: list[Mean]) -> None:
        """Takes one batch's mean and count for each part of the loss."""
        self._unsummed.append(parts)
        if len(self._unsummed) >= _MOST_UNSUMMED:
            self._sum_up()

    def take(self) -> Floats:
        """All ranks' summed loss and count since the last call, in a row for each part. Every rank must call."""
        if self._unsummed:
            self._sum_up()
        own = [[0.0, 0.0]] if self._sums is None else self._sums.tolist()
        self._sums = None
        return sum(map(np.array, gather_objects(own)), start=np.zeros((1, 2)))

    def _sum_up(self) -> None:
        batches, self._unsummed = self._unsummed, []
        losses = torch.stack([loss.reshape(()) for parts in batches for loss, _ in parts]).view(len(batches), -1)
        dtype = torch.float64 if losses.is_cpu else torch.float32
        on_host = torch.tensor([[count for _, count in parts] for parts in batches], dtype=dtype, device="cpu")
        counts = on_device(on_host, losses.device, dtype)
        is_counted = (counts > 0) & (losses.isfinite() | (not self._skips_nan))
        sums = torch.where(is_counted[..., None], torch.stack([losses * counts, counts], dim=-1), 0).sum(dim=0)
        self._sums = sums if self._sums is None else self._sums + sums


def mean_of(sums: Floats) -> float:
    """The loss that these results of `LossSum.take` stand for. A part that has counted nothing adds nothing."""
    return sum((summed / count for summed, count in sums.tolist() if count), start=0.0)


class Figures:
    """Corrects what the Trainer logs. It takes a mean of the batches' means, and batches to be of one size."""

    def __init__(self, args: Any, of_trl: TrlFigures) -> None:
        self.of_trl = of_trl
        self.unit = "tokens"
        self.copies = 1  # the ranks that read each batch
        self._losses = LossSum(skips_nan=args.logging_nan_inf_filter)
        self._open_losses: list[list[Mean]] = []  # of the optimizer step in progress
        self._throughput = Throughput()
        self._reported = np.zeros((1, 2))  # the sums of all that has been logged
        self._own_examples = 0
        self._trained_length = 0.0
        self._run_length = 0.0  # the part of that which this call of `train` has trained

    def begin_step(self) -> None:
        """Starts an optimizer step. One that was cut off counts for nothing."""
        self._throughput.start()
        self._open_losses = []

    def add_loss(self, parts: list[Mean]) -> None:
        """Takes one batch's mean and count for each part of the loss."""
        self._open_losses.append(parts)

    def end_step(self, steps: list[StepInfo]) -> None:
        """Counts the batches of an optimizer step."""
        for parts in self._open_losses:
            self._losses.add(parts)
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
        return mean_of(self._reported)

    def _collect(self) -> float:
        self.of_trl.correct()
        sums = self._losses.take()
        self._reported = self._reported + sums
        return mean_of(sums)
