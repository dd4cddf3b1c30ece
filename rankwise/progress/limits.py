"""Where a run and its epochs will end."""

from dataclasses import dataclass

from rankwise.planning.arrays import divide_up


@dataclass(frozen=True)
class Limits:
    """The limits of a run, which ends at whichever comes first. None is no limit."""

    max_steps: int | None = None
    max_epochs: int | None = None

    def run_total(
        self,
        *,
        steps: int,
        epoch: int,
        batches: int,
        epoch_batches: int | None,
        accumulation: int,
        steps_at_once: float = 1,
    ) -> int | None:
        """The optimizer steps that the run will have taken at its end, or None if that is not known.

        Args:
            steps: The optimizer steps so far.
            epoch: The epoch in progress, from 0.
            batches: The batches of that epoch so far.
            epoch_batches: The batches of an epoch, or None for a stream.
            accumulation: The batches of an optimizer step.
            steps_at_once: How many steps are counted after those batches, as where there are two optimizers.
        """
        if self.max_epochs is None or epoch_batches is None:
            return self.max_steps
        in_an_epoch = divide_up(epoch_batches, accumulation)
        rest_of_epoch = in_an_epoch - batches // accumulation if batches < epoch_batches else 0
        later_epochs = max(0, self.max_epochs - epoch - 1)
        total = steps + round((rest_of_epoch + later_epochs * in_an_epoch) * steps_at_once)
        return total if self.max_steps is None else min(total, self.max_steps)

    def epoch_total(self, *, steps: int, batches: int, epoch_batches: int | None, accumulation: int) -> int | None:
        """The batch at which the epoch in progress will end. A stream's is not known, whatever the limits."""
        if self.max_steps is None or epoch_batches is None:
            return epoch_batches
        step_start = batches - batches % accumulation
        return min(epoch_batches, step_start + max(1, self.max_steps - steps) * accumulation)

    def go_beyond(self, *, steps: int, epoch: int) -> bool:
        """Whether they show that another epoch follows `epoch`, which has ended at `steps`."""
        has_steps_left = self.max_steps is None or steps < self.max_steps
        has_epochs_left = self.max_epochs is None or epoch + 1 < self.max_epochs
        return self != Limits() and has_steps_left and has_epochs_left
