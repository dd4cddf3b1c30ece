"""Counts batches as a script does, where the loader cuts each of its optimizer steps into another number."""

from dataclasses import dataclass
from typing import Any

from rankwise.loading.loader import Loader
from rankwise.planning.arrays import divide_up


@dataclass(frozen=True)
class ScriptBatches:
    """A script validates and saves after so many of its batches. This keeps those points at their optimizer steps.

    Attributes:
        in_step: The script's batches in an optimizer step. Under `step_tokens` that is 1, so it counts steps.
        ours_in_step: The loader's.
        in_epoch: The script's batches in an epoch, or None for a stream.
    """

    in_step: int
    ours_in_step: int
    in_epoch: int | None

    @classmethod
    def of(cls, loader: Loader[Any], *, in_step: int) -> "ScriptBatches":
        """For a loader that knows its ranks, in a script that accumulates `in_step` batches."""
        try:
            ours, steps = len(loader), loader.steps_per_epoch
        except TypeError:
            return cls(in_step, loader.accumulation, None)
        stock = getattr(loader.state.sizing.saved or loader.source.options, "epoch_batches", None)
        if stock is not None and divide_up(stock, in_step) == steps:
            in_epoch = stock  # whose last step may be short
        elif loader.accumulation == in_step:
            in_epoch = ours
        else:
            in_epoch = steps * in_step
        return cls(in_step, loader.accumulation, in_epoch)

    def done_after(self, ours: int, *, ends_epoch: bool = False) -> int:
        """How many of the script's batches of an epoch are done after so many of the loader's."""
        if ends_epoch:
            return self.in_epoch or divide_up(ours, self.ours_in_step) * self.in_step
        done = ours * self.in_step // self.ours_in_step
        return done if self.in_epoch is None else min(done, self.in_epoch - 1)

    def is_due(self, every: int, ours: int, *, ends_epoch: bool, earlier: int = 0) -> bool:
        """Whether the loader's batch with this number takes the script past a multiple of `every`.

        `earlier` is what the script has counted before this epoch.
        """
        before, after = self.done_after(ours - 1), self.done_after(ours, ends_epoch=ends_epoch)
        return (earlier + after) // every > (earlier + before) // every
