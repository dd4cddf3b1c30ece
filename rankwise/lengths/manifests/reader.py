"""Open a manifest, tell its format from its content, and join several files."""

import gzip
import io
import os
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import numpy as np

from rankwise.lengths.manifests.arrays import read_npy, read_parquet
from rankwise.lengths.manifests.collector import Manifest
from rankwise.lengths.manifests.errors import ManifestError, quote
from rankwise.lengths.manifests.tables import read_table

PathLike = str | os.PathLike[str]
Column = str | int | Sequence[str | int] | None

_START_SIZE = 1 << 20
_MOST_EXPANSION = 200  # real manifests shrink 5 to 50 times under gzip
_ALWAYS_UNPACKED = 1 << 27
_JSON_START = re.compile(r'\s*(\{\s*["\'}]|\[\s*([-\[\]{"]|[\d.]+\s*[,\]]|null|NaN))')
_JSON_LINES_START = re.compile(r"\s*+\{.*\}[ \t]*\n[\s\ufeff]*\{")


def read_lengths(path_or_paths: PathLike | Iterable[PathLike], column: Column = None) -> np.ndarray:
    """Return one length for each example of the manifests, in file order and in the files' own unit.

    Reads JSON Lines, JSON, CSV, TSV, Parquet, .npy and the tables of Kaldi, ESPnet and fairseq, gzipped or not.
    No example is ever skipped: a missing or unreadable length raises `ManifestError`, a `ValueError`, with the
    file and line. Any rank may call this on its own.

    Args:
        path_or_paths: A file, or several whose lengths are joined in the order given.
        column: The column to read, or several for a result of shape (n, columns). Columns with no header are
            numbered from 1. By default, the one column that is named like a length is read.

    Returns:
        An array of int64 if every length is whole, and of float64 otherwise.

    Example:
        lengths = read_lengths("train.jsonl", column="duration")
    """
    paths = [path_or_paths] if isinstance(path_or_paths, (str, os.PathLike)) else path_or_paths
    return join([read_manifest(path, column) for path in paths])


def read_manifest(
    path: PathLike,
    column: Column = None,
    on_read: Callable[[int], object] | None = None,
    group_by: Sequence[str] = (),
) -> Manifest:
    """Read one file, with labels from the columns to `group_by`. `on_read` is told how many more bytes have passed."""
    named = [] if column is None else [column] if isinstance(column, (str, int)) else column
    wanted = [str(name) for name in named]
    file = Path(path).expanduser()
    try:
        if file.exists() and not file.is_file():
            remedy = "Name the files in it" if file.is_dir() else "Save what it gives to a file"
            raise ManifestError(f"is {'a folder' if file.is_dir() else 'a pipe or device'}. {remedy}.")
        with io.BufferedReader(_WatchedFile(file, on_read), 1 << 16) as raw:
            return _read(raw, file.name.lower(), wanted, group_by)._replace(path=os.fspath(path))
    except ManifestError as error:
        error.path = os.fspath(path)
        raise


def join(manifests: Sequence[Manifest]) -> np.ndarray:
    """Return the files' lengths end to end, unless they measure different things."""
    if not manifests:
        raise ManifestError("got no files to read. If a pattern was to find them, check its folder.")
    first = manifests[0]
    told: dict[int, Manifest] = {}
    for other in manifests:
        if len(other.columns) != len(first.columns):
            raise ManifestError(
                f"{quote(first.path)} and {quote(other.path)} give {len(first.columns)} and "
                f"{len(other.columns)} lengths an example. Name the same columns for both."
            )
        for side, unit in enumerate(other.units):
            if unit and (earlier := told.setdefault(side, other)).units[side] != unit:
                raise ManifestError(
                    f"{quote(earlier.path)} is in {earlier.units[side]} and {quote(other.path)} in {unit}, "
                    "so one budget cannot serve both. Read them one by one and convert to one unit."
                )
    return first.lengths if len(manifests) == 1 else np.concatenate([one.lengths for one in manifests])


class _WatchedFile(io.FileIO):
    """Reports how far the file has been read, which for a gzipped one only the raw bytes can tell."""

    def __init__(self, path: Path, on_read: Callable[[int], object] | None) -> None:
        super().__init__(os.fspath(path))
        self._on_read, self._passed = on_read, 0

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        if self._on_read:
            self._on_read(self.tell() - self._passed)
            self._passed = self.tell()
        return count


class _BoundedGzip(gzip.GzipFile):
    """Refuses a small file that would take minutes to unpack."""

    def read1(self, size: int = -1) -> bytes:
        if self.tell() > max(_ALWAYS_UNPACKED, _MOST_EXPANSION * self.fileobj.tell()):  # type: ignore[union-attr]
            raise ManifestError(f"unpacks to over {_MOST_EXPANSION} times its size. If that is right, gunzip it first.")
        return super().read1(size)


def _read(raw: BinaryIO, name: str, wanted: Sequence[str], group_by: Sequence[str]) -> Manifest:
    file: Any = _BoundedGzip(fileobj=raw) if _starts_with(raw, b"\x1f\x8b") else raw
    try:
        if _starts_with(file, b"\x93NUMPY"):
            return read_npy(file, wanted, group_by)
        if _starts_with(file, b"PAR1\x15") or name.endswith(".parquet"):
            # Parquet is read back and forth, which gzip does by starting over.
            unpacked = file if file is raw else io.BytesIO(b"".join(iter(file.read1, b"")))
            return read_parquet(unpacked, wanted, group_by)
        # Only the numbers matter, so a transcript in another encoding may come out garbled.
        with io.TextIOWrapper(file, encoding="utf-8-sig", errors="replace") as text:
            return _read_text(text, name.removesuffix(".gz"), wanted, group_by)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ManifestError(f"is a damaged gzip file ({error}). Write or download it again.") from None


def _starts_with(file: BinaryIO, magic: bytes) -> bool:
    start = file.read(len(magic))
    file.seek(0)
    return start == magic


def _read_text(text: TextIO, name: str, wanted: Sequence[str], group_by: Sequence[str]) -> Manifest:
    start = text.read(_START_SIZE)
    text.seek(0)
    if "\0" in start[:100]:
        raise ManifestError(
            "is not UTF-8 text, .npy or Parquet; it may be UTF-16, a workbook or an archive. "
            "Save it as UTF-8 CSV or JSON Lines, gzipped if you like."
        )
    named_lines = name.endswith((".jsonl", ".ndjson"))
    named_json = named_lines or name.endswith(".json")
    if not _JSON_START.match(start) and not (named_json and ("{" in start or "[" in start)):
        return read_table(text, start, name, wanted, group_by)
    # Imported here, so that a job which reads no JSON runs without the JSON parser.
    from rankwise.lengths.manifests.documents import document_batches
    from rankwise.lengths.manifests.records import line_batches, read_records

    if _JSON_LINES_START.match(start):
        return read_records(line_batches(text), wanted, group_by)
    one_record = named_lines and start.lstrip().startswith("{")
    return read_records(document_batches(text, [*wanted, *group_by], one_record=one_record), wanted, group_by)
