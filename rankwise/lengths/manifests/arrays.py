"""The binary formats: .npy and Parquet."""

from collections.abc import Sequence
from contextlib import suppress
from tokenize import TokenError
from typing import Any, BinaryIO

import numpy as np

from rankwise.lengths.manifests.blocks import arrow_columns, flatten, is_list
from rankwise.lengths.manifests.collector import MAX_LENGTH, Collector, Manifest, are_lengths, bad_length
from rankwise.lengths.manifests.columns import choose
from rankwise.lengths.manifests.errors import ManifestError, no_examples

_ROWS = 1 << 16
_LIST_ROWS = 1 << 9  # token lists are decoded to be counted, so take few at a time


def read_npy(file: BinaryIO, wanted: Sequence[str]) -> Manifest:
    try:
        values = np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, MemoryError, SyntaxError, TokenError) as error:
        raise ManifestError(f"cannot be read as .npy ({error}). Save an array of numbers again.") from None
    if values.dtype.kind not in "iuf" or values.ndim not in (1, 2):
        raise ManifestError(f"holds {values.dtype} of shape {values.shape}. Save numbers of shape (n,) or (n, 2).")
    if not values.size:
        raise no_examples()
    values = values.reshape(len(values), -1)
    names = tuple(str(at + 1) for at in range(values.shape[1]))
    if wanted or len(names) > 2:
        names = choose({name: [0] for name in names}, wanted).fields
        values = values[:, [int(name) - 1 for name in names]]
    if values.dtype.kind == "f":
        values = values.astype(np.float64, copy=False)
    if not are_lengths(values):
        index, side = np.argwhere(~((values >= 0) & (values < MAX_LENGTH)))[0]
        raise bad_length(names[side], values[index, side].item(), f"index {index}")
    if values.dtype.kind != "f" or (values == np.floor(values)).all():
        values = values.astype(np.int64, copy=False)
    return Manifest(values[:, 0] if len(names) == 1 else values, names, (None,) * len(names))


def read_parquet(file: BinaryIO, wanted: Sequence[str]) -> Manifest:
    import pyarrow as pa
    from pyarrow import parquet

    try:
        return _read_columns(parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False), wanted)
    except (pa.ArrowException, OSError) as error:
        raise ManifestError(f"cannot be read as Parquet ({error}). Write or download it again.") from None


def _read_columns(reader: Any, wanted: Sequence[str]) -> Manifest:
    import pyarrow as pa

    # The schema stands in for sample values, so that no text is decoded to choose a column.
    schema = flatten(pa.Table.from_batches([], reader.schema_arrow)).schema
    samples = {field.name: [_stand_in(field)] for field in schema}
    collector = Collector(choose(samples, wanted), place="row")
    fields = collector.selection.fields
    size = _ROWS if all(samples[name] == [0] for name in fields) else _LIST_ROWS
    done = 0
    for batch in reader.iter_batches(size, columns=list(dict.fromkeys(fields)), use_threads=False):
        table = flatten(pa.Table.from_batches([batch]))
        columns = None
        with suppress(ValueError, NotImplementedError):
            columns = arrow_columns(table, fields)
        if not collector.extend(columns):
            rows = zip(*(table[name].to_pylist() for name in fields), strict=True)
            for row, cells in enumerate(rows, done + 1):
                collector.add(cells, row)
        done += len(table)
    return collector.finish()


def _stand_in(field: Any) -> object:
    from pyarrow import types

    if types.is_integer(field.type) or types.is_floating(field.type) or types.is_decimal(field.type):
        return 0
    return [] if is_list(field.type) else ""
