"""Finds the checkpoint that `ckpt_path="last"` means, where Lightning finds none and would start from step 0.

Lightning looks only in the folder of the new run, which a logger numbers afresh, and drops a remote folder's protocol.
"""

import os
import re
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_info

from lightning_ext import internals
from rankwise.distributed.collectives import gather_objects
from rankwise.preemption import slurm

_NUMBERED_FOLDER = re.compile(r"(.*)[/\\]version_(\d+)[/\\]checkpoints")


def keepers_of_last(trainer: Trainer) -> list[Any]:
    """The Trainer's `ModelCheckpoint` callbacks that have `save_last` on."""
    return [callback for callback in trainer.checkpoint_callbacks if getattr(callback, "save_last", None)]


def find_last(trainer: Trainer) -> str | None:
    """The checkpoint to resume from, if there is one. Every rank must call."""
    path, is_certain = gather_objects(_search(trainer) if trainer.is_global_zero else None)[0]
    if path is not None and not is_certain:
        raise RuntimeError(
            f'ckpt_path="last" finds nothing in the folder of this logger version, but the version before has {path}. '
            "If this is that run again, it would start from step 0: pass that file as ckpt_path. Give "
            "ModelCheckpoint a dirpath for each experiment, and the question does not arise."
        )
    if path is not None:
        rank_zero_info(f'rankwise: ckpt_path="last" resumes from {path}, which Lightning did not find.')
    return path


def _search(trainer: Trainer) -> tuple[str | None, bool]:
    """A checkpoint, and whether it surely belongs to this experiment."""
    keepers, preempted = keepers_of_last(trainer), internals.newest_hpc_checkpoint(trainer)
    if not keepers:
        return preempted, True
    if own := _newest([path for keeper in keepers for path in _last_files(keeper, keeper.dirpath)]):
        return own, True
    earlier = _newest([path for keeper in keepers for path in _in_earlier_version(trainer, keeper)])
    if _has_default_logger(trainer):
        return earlier, True
    # The user may have chosen this logger's version, one for each experiment. Nothing shows that any more.
    return (earlier if preempted else None), False


def _in_earlier_version(trainer: Trainer, keeper: Any) -> list[str]:
    """The last checkpoints of the latest run that has some, if this run's number is the next that a logger gives."""
    match = _NUMBERED_FOLDER.fullmatch(str(keeper.dirpath))
    if match is None or trainer.logger is None or str(trainer.logger.version) != match[2]:
        return []
    root, own_version = match[1], int(match[2])
    versions = {int(name[8:]) for name in _names_in(root) if re.fullmatch(r"version_\d+", name)} - {own_version}
    if own_version != max(versions, default=-1) + 1:
        return []
    found = (_last_files(keeper, f"{root}/version_{version}/checkpoints") for version in sorted(versions, reverse=True))
    return next(filter(None, found), [])


def _has_default_logger(trainer: Trainer) -> bool:
    logger = trainer.logger
    if logger is None or str(logger.version) == slurm.job_id():  # the job before may be another experiment
        return False
    return logger.name == "lightning_logs" and str(logger.save_dir) == trainer.default_root_dir


def _last_files(keeper: Any, folder: str) -> list[str]:
    pattern = rf"{re.escape(keeper.CHECKPOINT_NAME_LAST)}(-v\d+)?{re.escape(keeper.FILE_EXTENSION)}"
    return [f"{str(folder).rstrip('/')}/{name}" for name in _names_in(folder) if re.fullmatch(pattern, name)]


def _names_in(folder: str) -> list[str]:
    try:
        return [os.path.basename(path.rstrip("/")) for path in get_filesystem(folder).ls(folder, detail=False)]
    except FileNotFoundError:
        return []


def _newest(paths: list[str]) -> str | None:
    if len(paths) <= 1:  # some file systems keep no times
        return next(iter(paths), None)
    return max(paths, key=lambda path: get_filesystem(path).modified(path))
