"""Writes a checkpoint so that a kill or a full disk at any moment leaves the old one or the new one.

All ranks write into a hidden *work folder* beside the checkpoint. What they wrote then takes its place in one rename.

No rename can replace a folder that has files in it, and such a folder may be a mount point or hold the user's own
files. So each file is first replaced by a symbolic link that leads, through one link named `current`, to the file's old
contents. Renaming `current` switches all of them to the new contents at once. The links then give way to the files.
"""

import errno
import os
import shutil
import uuid
import warnings
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import torch.distributed as dist
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from rankwise.distributed.collectives import gather_objects

_UNSUPPORTED = (errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


def local_path(path: str | os.PathLike[str]) -> Path | None:
    """The absolute path on this machine, or None for the URL of a remote file system."""
    file_system, stripped = url_to_fs(os.fspath(path))
    return Path(stripped) if type(file_system) is LocalFileSystem else None


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[str]:
    """Gives a path to write a file or a folder to, which becomes `path` when the block ends. Every rank must enter."""
    local = local_path(path)
    staging: AbstractContextManager[str | Path]
    if local is None:
        folder, _, name = os.fspath(path).rstrip("/").rpartition("/")
        staging = _remote_additions(folder, name)
    elif local.is_dir():
        staging, name = atomic_additions(local, local.name), ""
    else:
        staging, name = atomic_additions(local.parent, local.name), local.name
    with staging as staged:
        yield f"{staged}/{name}" if name else str(staged)


@contextmanager
def atomic_additions(folder: Path, name: str) -> Iterator[Path]:
    """Gives an empty folder, whose contents all appear in `folder` at once when the block ends. Every rank must enter.

    Args:
        folder: A local folder. Its other files stay.
        name: What is being saved. The leftovers of a killed save of the same name are cleared away.
    """
    folder = folder.resolve()
    prefix, work_name = _work_names(name)
    work = folder / work_name
    folder.mkdir(parents=True, exist_ok=True)
    is_owner = _claim(work)
    try:
        if is_owner:
            # The first save of a folder worked beside it, and later ones work inside it.
            places = [folder, folder.parent] if folder.name == name else [folder]
            for leftover in {path for place in places for path in place.glob(f"{prefix}*")} - {work}:
                _settle(leftover)
        (work / "new").mkdir(exist_ok=True)
        yield work / "new"
        _wait_for_all()
        has_files = is_owner and _publish(work)
    except BaseException:
        if is_owner:
            with suppress(OSError):  # the next save will do it
                _settle(work)
        raise
    _require_files(has_files, name)


@contextmanager
def _remote_additions(folder: str, name: str) -> Iterator[str]:
    """A remote file system has no links, so each file appears whole, but several appear one by one."""
    prefix, work_name = _work_names(name)
    file_system, root = url_to_fs(folder)
    root = root.rstrip("/")
    work = f"{root}/{work_name}"
    file_system.makedirs(work, exist_ok=True)
    yield f"{folder}/{work_name}"
    _wait_for_all()
    files = []
    if not dist.is_initialized() or dist.get_rank() == 0:
        file_system.invalidate_cache()
        files = file_system.find(work)
        for file in files:
            destination = root + file.partition(work_name)[2]
            file_system.makedirs(destination.rpartition("/")[0], exist_ok=True)
            file_system.mv(file, destination)
        for leftover in file_system.ls(root, detail=False):
            if leftover.rstrip("/").rpartition("/")[2].startswith(prefix):
                with suppress(FileNotFoundError):  # in an object store, a folder goes with its last file
                    file_system.rm(leftover, recursive=True)
    _require_files(bool(files), name)


def _work_names(name: str) -> tuple[str, str]:
    """How the work folders of all saves of `name` begin, and this save's own, which is the same on all ranks."""
    # The name itself is left out, as frameworks find checkpoints by matching names.
    prefix = f".saving-{zlib.crc32(os.fsencode(name)):08x}-"
    return prefix, prefix + gather_objects(uuid.uuid4().hex[:8])[0]


def _wait_for_all() -> None:
    gather_objects(None)


def _require_files(has_files: bool, name: str) -> None:
    """Also holds every rank until the checkpoint is in place."""
    if not any(gather_objects(has_files)):
        raise RuntimeError(
            f"Saving {name!r} wrote no file, so there is no new checkpoint. The function that saves must write to "
            "the path that it is given, and finish before it returns."
        )


def _claim(work: Path) -> bool:
    """True on one rank for each file system, whether the nodes share one or each has its own."""
    try:
        work.mkdir()
    except FileExistsError:
        return False
    return True


def _publish(work: Path) -> bool:
    """Puts the new files in their places, and returns whether there were any."""
    files = _new_files(work)
    for path in (work / "new").rglob("*"):
        _flush(path)  # or a power cut could leave the new name on an empty file
    if files and not _rename_at_once(work / "new", work.parent):
        if _has_symbolic_links(work):
            _switch_links(work, files)
        else:
            _move_one_by_one(work, files)
    _settle(work)
    return bool(files)


def _rename_at_once(source: Path, target: Path) -> bool:
    """Does the job in one rename, if all that is new is one file, or one folder that replaces no other."""
    while len(entries := list(source.iterdir())) == 1:
        source, target = entries[0], target / entries[0].name
        if not (source.is_dir() and target.is_dir()):
            source.replace(target)
            _flush(target.parent)
            return True
    return False


def _has_symbolic_links(work: Path) -> bool:
    try:
        (work / "current").symlink_to("old")
    except OSError as error:
        if error.errno in _UNSUPPORTED or os.name == "nt":
            return False
        raise
    return True


def _switch_links(work: Path, files: list[Path]) -> None:
    spare = work / "link"
    for file in files:
        target = work.parent / file
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists():
            _duplicate(target.resolve(), work / "old" / file)
        spare.symlink_to(os.path.relpath(work / "current" / file, target.parent.resolve()))
        spare.replace(target)
    spare.symlink_to("new")
    spare.replace(work / "current")  # the moment at which the new checkpoint takes over
    _flush(work)


def _move_one_by_one(work: Path, files: list[Path]) -> None:
    warnings.warn(
        f"{work.parent} is on a file system with no symbolic links, so its checkpoint cannot be replaced at once. "
        "If the job is killed just now, the checkpoint will lack files and fail to load. Save each to a new folder.",
        stacklevel=1,
    )
    for file in files:  # all of them first, as a mix of old and new files would load without an error
        (work.parent / file).unlink(missing_ok=True)
    for file in files:
        (work.parent / file).parent.mkdir(parents=True, exist_ok=True)
        (work / "new" / file).replace(work.parent / file)


def _settle(work: Path) -> None:
    """Replaces each link into a work folder by the file that it leads to, and removes the work folder."""
    for file in _new_files(work):
        target = work.parent / file
        if target.is_symlink() and work.name in target.readlink().parts:
            if target.exists():
                target.resolve().replace(target)
            else:
                target.unlink()  # a file that only the unfinished checkpoint had
    _flush(work.parent)
    shutil.rmtree(work, ignore_errors=True)


def _new_files(work: Path) -> list[Path]:
    return sorted(path.relative_to(work / "new") for path in (work / "new").rglob("*") if path.is_file())


def _duplicate(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
        _flush(target)


def _flush(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Some file systems cannot flush a folder, or a file that is open for reading.
        if error.errno not in (*_UNSUPPORTED, errno.EINVAL, errno.EBADF, errno.EACCES):
            raise
