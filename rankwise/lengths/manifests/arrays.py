"""The binary formats: .npy and Parquet."""

from collections.abc import Sequence
from functools import partial
from tokenize import TokenError
from typing import Any, BinaryIO

import numpy as np

from rankwise.lengths.manifests.collector import Cells, Collector, Manifest
from rankwise.lengths.manifests.columns import ChosenFields, choose, find_all
from rankwise.lengths.manifests.errors import ManifestError


def read_npy(file: BinaryIO, wanted: Sequence[str], group_by: Sequence[str]) -> Manifest:
    try:
        values = np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, MemoryError, SyntaxError, TokenError) as error:
        raise ManifestError(f"cannot be read as .npy ({error}). Save an array of numbers again.") from None
    if values.dtype.kind not in "iuf" or values.ndim not in (1, 2) or not values.size:
        raise ManifestError(f"holds {values.dtype} of shape {values.shape}. Save numbers of shape (n,) or (n, 2).")
    sides = values.reshape(len(values), -1).T
    names = tuple(str(number) for number in range(1, min(len(sides), 1000) + 1))
    samples = {name: [0] for name in names}
    group_by = find_all(samples, group_by)
    others = tuple(name for name in names if name not in group_by)
    selection = ChosenFields(others) if not wanted and len(others) in (1, 2) else choose(samples, wanted)
    collector = Collector(selection, group_by)
    collector.add([sides[int(name) - 1] for name in collector.fields], "index {}".format)
    return collector.finish()


def read_parquet(file: BinaryIO, wanted: Sequence[str], group_by: Sequence[str]) -> Manifest:
    import pyarrow as pa
    from pyarrow import parquet

    try:
        reader = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        # The schema stands in for sample values, so that no text is decoded to choose a column.
        schema = _flatten(pa.Table.from_batches([], reader.schema_arrow)).schema
        samples = {field.name: [_stand_in(field.type)] for field in schema}
        collector = Collector(choose(samples, wanted), find_all(samples, group_by))
        fields = collector.selection.fields
        has_lists = any(samples[name] == [[]] for name in fields)
        batch_size = 512 if has_lists else 65_536  # token lists are decoded to be counted
        first_row = 1
        for batch in reader.iter_batches(batch_size, columns=list(set(collector.fields)), use_threads=False):
            table = _flatten(pa.Table.from_batches([batch]))
            lengths = [_cells(table[name].chunk(0)) for name in fields]
            labels = [table[name].to_pylist() for name in collector.group_by]
            collector.add(lengths + labels, partial(_place, first_row))
            first_row += len(table)
    except (pa.ArrowException, OSError) as error:
        raise ManifestError(f"cannot be read as Parquet ({error}). Write or download it again.") from None
    return collector.finish()


def _place(first_row: int, row: int) -> str:
    return f"row {first_row + row}"


def _flatten(table: Any) -> Any:
    """Give each nested field a column of its own, under a dotted name."""
    while (flat := table.flatten()).column_names != table.column_names:
        table = flat
    return table


def _stand_in(arrow_type: Any) -> object:
    if str(arrow_type).startswith(("int", "uint", "halffloat", "float", "double", "decimal")):
        return 0
    return [] if str(arrow_type).startswith(("list", "large_list", "fixed_size_list")) else ""


def _cells(column: Any) -> Cells:
    if _stand_in(column.type) == []:
        column = column.value_lengths()
    if column.null_count or _stand_in(column.type) != 0:
        return column.to_pylist()
    if str(column.type).startswith("decimal"):
        column = column.cast("float64")
    return np.from_dlpack(column)  # to_numpy() would import pandas
