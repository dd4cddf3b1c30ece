"""Compute a dataset's lengths once, and share them between ranks and runs through a folder."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from rankwise.lengths.fingerprint import Fingerprint, file_stamp
from rankwise.lengths.workers import default_workers, join_chunks, measure
from rankwise.progress import Bar, is_rank_zero

Key = str | int | os.PathLike[str]
Report = Callable[[int], None]

_SPOT_CHECKS = 32
_POLL_SECONDS = 0.2


def compute_lengths(
    dataset: Any,
    length: Callable[[Any], Any],
    *,
    cache: str | os.PathLike[str] | None = None,
    key: Key | Sequence[Key] | None = None,
    num_workers: int | None = None,
) -> np.ndarray:
    """Return `length(dataset[i])` for every i, of shape (n,), or (n, 2) if `length` returns pairs.

    With a `cache` folder, one process measures while the others wait and then read its result, as later
    runs do. A result is reused only while the data, the code and the tokenizer that gave it are the same.
    Where the dataset or `length` reads something else, such as files, caching needs a `key` that changes
    with it: a string, or a `Path` whose files' sizes and times then count, or a list of these.

    Any ranks may call this, before or after the process group exists: it uses no collective. Only global
    rank 0 shows progress. `num_workers` defaults to the free cores; 0 measures in this process.
    """
    count = _count(dataset)
    if not callable(length):
        raise TypeError(f"length={length!r} is not a function. Pass one, as in lambda row: len(row['ids']).")
    if num_workers is None:
        num_workers = default_workers(1 if cache else int(os.environ.get("LOCAL_WORLD_SIZE", 1)))

    def measure_all(*reports: Report) -> np.ndarray:
        chunks, done = [], 0
        for chunk in measure(dataset, length, range(count), num_workers):
            chunks.append(chunk)
            done += len(chunk)
            for report in reports:
                report(done)
        return join_chunks(chunks)

    def still_holds(lengths: np.ndarray) -> bool:
        """Catch most changes that the key missed, by measuring a few examples again."""
        if not fingerprint.unseen:
            return True
        indices = np.unique(np.linspace(0, count - 1, _SPOT_CHECKS).astype(int)).tolist()
        fresh = join_chunks(list(measure(dataset, length, indices, min(num_workers, 1))))
        return np.array_equal(fresh, lengths[indices])

    if cache is None:
        with _progress(count) as show:
            return measure_all(show)

    folder = Path(cache).expanduser()
    fingerprint = Fingerprint(count, _stamps(key, folder), dataset, length)
    if fingerprint.unseen and key is None:
        raise ValueError(
            f"The dataset or `length` uses {', '.join(list(fingerprint.unseen)[:5])}, so the lengths could "
            "change unnoticed and the cache go stale. Pass a key that changes with what they read, such as "
            "key=Path('data/train') or key='corpus-v2', or pass cache=None."
        )
    entry = _Entry(folder, fingerprint.digest)
    with _progress(count) as show:
        while True:
            version = entry.version()
            if (lengths := entry.load(count)) is not None and still_holds(lengths):
                return lengths
            with entry.locked(show):
                if entry.version() != version:
                    continue  # another process wrote it meanwhile
                lengths = measure_all(show, entry.publish_progress)
                if not still_holds(lengths):
                    raise ValueError(
                        "`length` gave different results for the same example, so no cached result would "
                        "hold. Measure without random augmentation, or return the longest it can give."
                    )
                entry.save(lengths)
                return lengths


def _count(dataset: Any) -> int:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise TypeError(
            f"A {type(dataset).__name__} cannot be indexed, so its examples have no place in a list of "
            "lengths. Pass a dataset with __len__ and __getitem__, or use StreamBucketLoader for a stream."
        )
    if len(dataset) == 0:
        raise ValueError("The dataset is empty, so there is nothing to measure. Check its path or filter.")
    return len(dataset)


def _stamps(key: Key | Sequence[Key] | None, cache: Path) -> object:
    """Replace each path in `key` by the names, sizes and times of its files, the cache's own left out."""
    if isinstance(key, (list, tuple)):
        return [_stamps(part, cache) for part in key]
    if not isinstance(key, os.PathLike):
        return key
    path = Path(key).expanduser().resolve()
    if not path.is_dir():
        return file_stamp(path)
    digests, cache = [], cache.resolve()
    for parent, _, names in os.walk(path, followlinks=True):
        if Path(parent) == cache:
            names = [name for name in names if not name.startswith(_Entry.PREFIX)]
        if names:
            digests.append(Fingerprint([file_stamp(os.path.join(parent, name)) for name in sorted(names)]).digest)
    return sorted(digests)


class _Entry:
    """One result in the cache. It appears whole or not at all, and its lock ends with its holder."""

    PREFIX = "lengths-"

    def __init__(self, folder: Path, digest: str) -> None:
        if folder.is_file():
            raise NotADirectoryError(f"cache={str(folder)!r} is a file. Name a folder to keep results in.")
        self._path = folder / f"{self.PREFIX}{digest}.npy"
        self._progress = self._path.with_suffix(".progress")
        self._published = 0.0

    def version(self) -> object:
        with suppress(FileNotFoundError):
            return file_stamp(self._path)
        return None

    def load(self, count: int) -> np.ndarray | None:
        with suppress(FileNotFoundError, ValueError), self._path.open("rb") as file:
            if (lengths := np.lib.format.read_array(file)).shape in [(count,), (count, 2)]:
                return lengths
        return None

    def save(self, lengths: np.ndarray) -> None:
        # A name of its own, so that the result is whole even on a file system that ignores locks.
        partial = self._path.with_suffix(f".{os.urandom(8).hex()}.partial")
        try:
            with partial.open("wb") as file:
                np.save(file, lengths)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self._path)
        finally:
            partial.unlink(missing_ok=True)

    def publish_progress(self, done: int) -> None:
        """Let rank 0 show the progress of whichever rank got the lock."""
        if time.monotonic() - self._published > _POLL_SECONDS:
            self._published = time.monotonic()
            self._progress.write_text(str(done))

    @contextmanager
    def locked(self, show: Report) -> Iterator[None]:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._path.with_suffix(".lock"))
        while not lock.is_locked:
            try:
                lock.acquire(timeout=_POLL_SECONDS)
            except Timeout:
                with suppress(OSError, ValueError):  # not there yet, or half written
                    show(int(self._progress.read_text()))
        try:
            yield
        finally:
            self._progress.unlink(missing_ok=True)
            lock.release()


@contextmanager
def _progress(total: int) -> Iterator[Report]:
    """Shows nothing where the lengths come from the cache."""
    with Bar("Lengths", total, step_name="examples", shown=is_rank_zero()) as bar:
        yield lambda done: bar.update(steps=done - bar.tally.count)
        if bar.tally.taken:  # another rank may have done the last of them
            bar.update(steps=total - bar.tally.count)
