"""Compute a dataset's lengths once, and share them between ranks and runs through a folder."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from rankwise.lengths.fingerprint import file_stamp, fingerprint
from rankwise.lengths.reads import reads_files
from rankwise.lengths.workers import default_workers, join_chunks, measure
from rankwise.progress import Bar, Tally, is_rank_zero

Key = str | int | os.PathLike[str]
Report = Callable[[int], None]

_SCATTERED = 28
_POLL_SECONDS = 0.2


def compute_lengths(
    dataset: Any,
    length: Callable[[Any], Any],
    *,
    cache: str | os.PathLike[str] | None = None,
    key: Key | Sequence[Key] | None = None,
    num_workers: int | None = None,
) -> np.ndarray:
    """Return `length(dataset[i])` for every example, in the dataset's order.

    Any ranks may call this, before or after the process group exists: it uses no collective. Only global rank 0
    shows progress.

    Args:
        dataset: Anything with `__len__` and `__getitem__`.
        length: A function from an example to a number, or to a pair for a result of shape (n, 2).
        cache: A folder for results. One process measures while the others wait and then read its result, as
            later runs do. A result is reused while the hash of `dataset`, `length` and `key` is the same, and a
            sample of the examples, measured again on every call, still has the same lengths.
        key: Stands for what the hash cannot see, such as the files that examples are read from. It is a `Path`,
            whose files' sizes and times then count, or a string that you change, or a list of these.
        num_workers: Processes that measure. The default is one for each free core; 0 measures in this process.

    Example:
        lengths = compute_lengths(dataset, lambda row: len(row["input_ids"]), cache="lengths-cache")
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

    if cache is None:
        with _progress(count) as show:
            return measure_all(show)

    folder = Path(cache).expanduser()
    digest, unhashed = fingerprint(count, _stamps(key, folder), length, dataset)
    if unhashed and key is None:
        raise _needs_key(f"holds {', '.join(unhashed[:5])}, which cannot be hashed")
    entry = _Entry(folder, digest)
    sample_workers = min(num_workers, 1)

    def sample_agrees(lengths: np.ndarray) -> bool:
        indices = _sample(lengths)
        fresh = join_chunks(list(measure(dataset, length, indices, sample_workers)))
        return np.array_equal(fresh, lengths[indices])

    with _progress(count) as show:
        while True:
            version = entry.version()
            if (lengths := entry.load(count)) is not None and sample_agrees(lengths):
                return lengths
            with entry.locked(show):
                if entry.version() != version:
                    continue  # another process wrote it meanwhile
                if key is None and reads_files(dataset, length, _spread(count), sample_workers):
                    raise _needs_key("reads from files")
                lengths = measure_all(show, entry.publish_progress)
                if not sample_agrees(lengths):
                    raise ValueError(
                        "`length` gave different results for the same example, so no cached result would "
                        "hold. Measure without random augmentation, or return the longest it can give."
                    )
                entry.save(lengths)
                return lengths


def _needs_key(reason: str) -> ValueError:
    return ValueError(
        f"The dataset or `length` {reason}, so the lengths could change unnoticed and the cache go stale. Pass a "
        "key that changes with the data, such as key=Path('data/train') or key='corpus-v2', or pass cache=None."
    )


def _spread(count: int) -> list[int]:
    """Return the same scattered indices on every rank. Even steps could miss one of two interleaved sources."""
    return np.random.default_rng(0).choice(count, min(count, _SCATTERED), replace=False).tolist()


def _sample(lengths: np.ndarray) -> list[int]:
    """Choose examples to measure again. A new cap or minimum changes only the longest or the shortest ones."""
    count = len(lengths)
    sides = lengths.reshape(count, -1)
    return sorted({0, count - 1, *_spread(count), *sides.argmin(axis=0).tolist(), *sides.argmax(axis=0).tolist()})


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
            stamps = [file_stamp(os.path.join(parent, name)) for name in sorted(names)]
            digests.append(fingerprint(stamps).digest)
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
    with Bar(Tally("Lengths", total, name="examples"), shown=is_rank_zero()) as bar:
        yield bar.advance
        if bar.tally.taken:  # another rank may have done the last of them
            bar.advance(total)
