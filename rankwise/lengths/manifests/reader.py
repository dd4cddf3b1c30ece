"""Open a manifest, tell its format from its content, and join several files."""

import gzip
import io
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import numpy as np

from rankwise.lengths.manifests.arrays import read_npy, read_parquet
from rankwise.lengths.manifests.collector import Manifest
from rankwise.lengths.manifests.documents import document_records, value_stream
from rankwise.lengths.manifests.errors import ManifestError, quote, quote_all
from rankwise.lengths.manifests.records import DECODER, read_json_lines, read_records
from rankwise.lengths.manifests.tables import read_table

PathLike = str | os.PathLike[str]
Column = str | int | Sequence[str | int] | None

_PROBE = 1 << 20
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(\{\s*["\'}]|\[\s*([-\[\]{"]|[\d.]+\s*[,\]]|null|NaN))')


def read_lengths(path_or_paths: PathLike | Iterable[PathLike], column: Column = None) -> np.ndarray:
    """Return one length for each example of the manifests, in file order.

    Reads .npy, one number a line, JSON Lines, JSON, CSV, TSV and Parquet, gzipped or not. `column` names
    one column, or two for a result of shape (n, 2); without it the one obvious column is read. The result
    is int64 if every length is whole and float64 otherwise, in the file's own unit.

    No example is ever skipped: a missing or unreadable length raises `ManifestError`, a `ValueError`, with
    the file and line. Any rank may call this on its own.
    """
    paths = [path_or_paths] if isinstance(path_or_paths, (str, os.PathLike)) else path_or_paths
    return join([read_manifest(path, column) for path in paths])


def read_manifest(path: PathLike, column: Column = None, on_read: Callable[[int], object] | None = None) -> Manifest:
    """Read one file. `on_read` is told how many more of its bytes have been passed."""
    named = [] if column is None else [column] if isinstance(column, (str, int)) else column
    wanted = [str(name) for name in named]
    if len(wanted) > 2:
        raise ManifestError(f"got {len(wanted)} columns, {quote_all(wanted)}. Name one or two.")
    file = Path(path).expanduser()
    try:
        if file.exists() and not file.is_file():
            remedy = "Name the files in it" if file.is_dir() else "Save what it gives to a file"
            raise ManifestError(f"is {'a folder' if file.is_dir() else 'a pipe or device'}. {remedy}.")
        with io.BufferedReader(_WatchedFile(file, on_read), 1 << 16) as raw:
            return _read(raw, file.name.lower(), wanted)._replace(path=os.fspath(path))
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


def _read(raw: BinaryIO, name: str, wanted: Sequence[str]) -> Manifest:
    with ExitStack() as stack:
        file: Any = stack.enter_context(gzip.open(raw)) if _starts_with(raw, b"\x1f\x8b") else raw
        try:
            if _starts_with(file, b"\x93NUMPY"):
                return read_npy(file, wanted)
            if _starts_with(file, b"PAR1\x15") or name.endswith(".parquet"):
                if file is not raw:  # Parquet is read back and forth, which gzip does by starting over
                    zipped, file = file, stack.enter_context(tempfile.TemporaryFile())
                    shutil.copyfileobj(zipped, file)
                return read_parquet(file, wanted)
            # Only the numbers matter, so a transcript in another encoding may come out garbled.
            text = stack.enter_context(io.TextIOWrapper(file, encoding="utf-8-sig", errors="replace"))
            return _read_text(text, name.removesuffix(".gz"), wanted)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ManifestError(f"is a damaged gzip file ({error}). Write or download it again.") from None


def _starts_with(file: BinaryIO, magic: bytes) -> bool:
    start = file.read(len(magic))
    file.seek(0)
    return start == magic


def _read_text(text: TextIO, name: str, wanted: Sequence[str]) -> Manifest:
    head = text.read(_PROBE).lstrip()
    text.seek(0)
    if "\0" in head[:100]:
        raise ManifestError(
            "is not UTF-8 text, .npy or Parquet; it may be UTF-16, a workbook or an archive. "
            "Save it as UTF-8 CSV or JSON Lines, gzipped if you like."
        )
    by_line = name.endswith((".jsonl", ".ndjson"))
    if not _JSON_START.match(head) and not (name.endswith(_JSON_SUFFIXES) and re.search(r"[{\[]", head)):
        return read_table(text, name, wanted)
    try:
        _, end = DECODER.raw_decode(head)
    except (ValueError, RecursionError):
        # Cut off by the probe or invalid: a second record at the margin shows that each line is one.
        end, by_line = 0, by_line or bool(re.match(r"\{.+\n\s*^\{", head, re.MULTILINE))
    several = end > 0 and head[end:].lstrip().startswith(("{", "[", "\ufeff"))
    if (several or by_line) and head.startswith("{") and "\n" in head[:end]:
        return read_records(value_stream(text), wanted)
    if several or (by_line and not head.startswith("[")):
        return read_json_lines(text, wanted)
    return read_records(document_records(text, wanted), wanted)
