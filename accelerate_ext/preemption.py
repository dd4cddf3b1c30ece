"""Preemption under Accelerate."""

import contextlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from accelerate import Accelerator

from rankwise.preemption import Preemption

_UNFINISHED = "unfinished"


class SaveOnPreemption(Preemption):
    """When any rank gets SIGTERM, all ranks stop after the same optimizer step, call `save_state`, and exit with 0.

    Under SLURM it also listens for SIGUSR1, and requeues the job. Every rank must build one, before the loop.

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
        self._accelerator, self._folder = accelerator, folder
        super().__init__(self._save_state, signals=signals, requeue=requeue)

    def check(self) -> None:
        """Call on every rank at the end of each batch. It acts only on those that made an optimizer step."""
        if self._accelerator.sync_gradients:
            super().check()

    def _save_state(self) -> None:
        accelerator = self._accelerator
        if self._folder is None:
            accelerator.save_state()
            return
        # The job may be killed while it saves, so an earlier checkpoint is replaced only once the new one is whole.
        unfinished = Path(self._folder, _UNFINISHED)
        if accelerator.is_local_main_process:
            shutil.rmtree(unfinished, ignore_errors=True)
        accelerator.wait_for_everyone()
        accelerator.save_state(str(unfinished))
        accelerator.wait_for_everyone()
        if accelerator.is_local_main_process:
            _move_files(unfinished, Path(self._folder))
        accelerator.wait_for_everyone()
        if accelerator.is_local_main_process:
            shutil.rmtree(unfinished, ignore_errors=True)


def _move_files(source: Path, target: Path) -> None:
    for path in [path for path in source.rglob("*") if path.is_file()]:
        destination = target / path.relative_to(source)
        destination.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # on a shared file system, another node has moved it
            path.replace(destination)
