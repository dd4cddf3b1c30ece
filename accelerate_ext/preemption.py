"""Preemption under Accelerate."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from accelerate import Accelerator

from accelerate_ext import internals
from accelerate_ext.loader import PreparedLoader
from rankwise.distributed.collectives import gather_objects
from rankwise.preemption import Preemption
from rankwise.preemption.atomic import atomic_additions


class SaveOnPreemption(Preemption):
    """When any rank gets SIGTERM, all ranks stop after the same optimizer step, call `save_state`, and exit with 143.

    The save is atomic. Under SLURM it also listens for SIGUSR1, and requeues the job. Every rank must build one,
    before the loop.

    Args:
        accelerator: The job's Accelerator.
        folder: Where to save, for `accelerator.load_state(folder)`. Leave it out under `automatic_checkpoint_naming`.
        signals: The signals to stop for, in place of the usual ones.
        requeue: Whether to requeue a SLURM job after saving. A job that was cancelled is never requeued.

    Example:
        preemption = SaveOnPreemption(accelerator, "checkpoint")
        for batch in loader:
            with accelerator.accumulate(model):
                ...
            preemption.check()
    """

    def __init__(
        self,
        accelerator: Accelerator,
        folder: str | os.PathLike[str] | None = None,
        *,
        signals: Sequence[int] | None = None,
        requeue: bool = True,
    ) -> None:
        if (folder is None) != accelerator.project_configuration.automatic_checkpoint_naming:
            raise ValueError(
                f"folder={folder!r} does not say where to save. Give a folder, unless automatic_checkpoint_naming "
                "is on, under which Accelerate would ignore it."
            )
        place = accelerator.project_dir if folder is None else folder
        if place is None or "://" in os.fspath(place):
            raise ValueError(
                f"Accelerate cannot save to {place!r}, so a preempted job would lose its work. It needs a folder of "
                "this machine's file system: give one on a shared disk or a mounted bucket."
            )
        self._accelerator = accelerator
        self._has_put_off = False
        save = self._save_numbered if folder is None else accelerator.save_state
        super().__init__(save, folder, signals=signals, requeue=requeue)

    def check(self) -> None:
        """Call on every rank at the end of each batch. It acts only on those that made an optimizer step.

        After an epoch's last batch it waits for the next call. A resumed run begins with the next epoch, and would
        skip what the program does at the end of this one, such as stepping a scheduler.
        """
        if not self._accelerator.sync_gradients:
            return
        self._has_put_off = not self._has_put_off and self._is_at_epoch_end()
        if not self._has_put_off:
            super().check()

    def close(self) -> None:
        """Stop listening, after saving for a signal that came in the last step. Every rank must call."""
        has_put_off, self._has_put_off = self._has_put_off, False
        if has_put_off:
            super().check()
        super().close()

    def _is_at_epoch_end(self) -> bool:
        registered = internals.registered_objects(self._accelerator)
        loaders = [saved for saved in registered if isinstance(saved, PreparedLoader)]
        return any(loader.state.is_trained_on and loader.end_of_dataloader for loader in loaders)

    def _save_numbered(self) -> None:
        """Accelerate would delete old checkpoints first, and `load_state` would pick a half-written one."""
        accelerator, naming = self._accelerator, self._accelerator.project_configuration
        checkpoints = Path(naming.project_dir, "checkpoints").resolve()
        # Accelerate counts from 0 again in a resumed run.
        number = max(gather_objects(max(naming.iteration, max(_numbered(checkpoints), default=-1) + 1)))
        # The work folder stays out of `checkpoints` if it can, since `load_state` reads every name in there.
        home = checkpoints if os.path.ismount(checkpoints) else checkpoints.parent
        with atomic_additions(home, "checkpoints") as staged:
            naming.automatic_checkpoint_naming = False
            try:
                accelerator.save_state(str(staged / checkpoints.relative_to(home) / f"checkpoint_{number}"))
            finally:
                naming.automatic_checkpoint_naming = True
        naming.iteration = number + 1
        if naming.total_limit is not None and accelerator.is_main_process:
            for _, folder in sorted(_numbered(checkpoints).items())[: -max(1, naming.total_limit)]:
                shutil.rmtree(folder)


def _numbered(checkpoints: Path) -> dict[int, Path]:
    matches = {path: re.fullmatch(r"checkpoint_(\d+)", path.name) for path in checkpoints.glob("*")}
    return {int(match[1]): path for path, match in matches.items() if match}
