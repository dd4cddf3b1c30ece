"""The fast path: pyarrow reads each regular block, and any other block is read line by line.

The line-by-line readers define the result and word the errors. pyarrow is imported only past the
first block, so small files do not pay for it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rankwise.lengths.manifests.collector import Collector, Manifest
from rankwise.lengths.manifests.lines import Lines

FIRST_BLOCK = 1 << 17
BLOCK = 1 << 21

Columns = list[np.ndarray] | None


def read_blocks(
    lines: Lines, collector: Collector, read_queue: Callable[[], None], read_bulk: Callable[[str], Columns]
) -> Manifest:
    """Feed all of `lines` to `collector`. `read_queue` must empty the lines' queue."""
    lines.enqueue(lines.block(FIRST_BLOCK))
    read_queue()
    while block := lines.block(BLOCK):
        try:
            columns = read_bulk(block)
        except (ValueError, NotImplementedError):  # pyarrow's errors derive from these
            columns = None
        # One row for each line that is not blank proves that no stray quote swallowed a row.
        count = block.count("\n")
        rows = len(columns[0]) if columns else -1
        is_whole = rows == count or (rows > 0 and rows == count - block.split("\n").count("") + 1)
        if is_whole and collector.extend(columns):
            lines.number += count
        else:
            lines.enqueue(block)
            read_queue()
    return collector.finish()


def table_block(block: str, delimiter: str, width: int, positions: Sequence[int], mark: str | None) -> Columns:
    """Read `positions` of rows that have `width` fields; with no decimal `mark`, whole numbers only."""
    import pyarrow as pa
    from pyarrow import csv

    if block.count('"', block.rfind("\n", 0, -1) + 1) % 2:
        return None  # the last record goes on in the next block
    if delimiter == " ":
        if "\t" in block:
            return None
        block = block.replace(" \n", "\n")
    data = block.encode()
    names = [str(position) for position in positions]
    table = csv.read_csv(
        pa.BufferReader(data),
        csv.ReadOptions(column_names=list(map(str, range(width))), use_threads=False, block_size=len(data)),
        csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
        csv.ConvertOptions(
            include_columns=list(dict.fromkeys(names)),
            column_types=dict.fromkeys(names, pa.float64() if mark else pa.int64()),
            decimal_point=mark or ".",
        ),
    )
    return arrow_columns(table, names)


def json_block(block: str, examples: dict[str, object], whole: bool) -> Columns:
    """Read the fields that `examples` names, each of the type of its example value.

    With `whole`, a number in a string must be a whole one, since "1.234" could be read in two ways.
    """
    import pyarrow as pa
    from pyarrow import json

    if not block.lstrip("\n").startswith("{"):
        return None
    data = block.encode()
    fields: dict[str, Any] = {}
    for name, example in examples.items():
        kind = pa.string() if isinstance(example, str) else pa.float64()
        if isinstance(example, list):
            kind = pa.list_(pa.string() if example and isinstance(example[0], str) else pa.float64())
        outer, *inner = name.split(".")
        for part in reversed(inner):
            kind = pa.struct([(part, kind)])
        fields[outer] = pa.struct([*fields[outer], *kind]) if inner and outer in fields else kind
    table = json.read_json(
        pa.BufferReader(data),
        json.ReadOptions(use_threads=False, block_size=len(data)),
        json.ParseOptions(explicit_schema=pa.schema(fields), unexpected_field_behavior="ignore"),
    )
    return arrow_columns(flatten(table), list(examples), whole)


def flatten(table: Any) -> Any:
    """Give each nested field a column of its own, under a dotted name."""
    while (flat := table.flatten()).column_names != table.column_names:
        table = flat
    return table


def is_list(kind: Any) -> bool:
    from pyarrow import types

    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def arrow_columns(table: Any, names: Sequence[str], whole: bool = True) -> Columns:
    """Return the named columns as numbers, lists counted, or None if a value is missing."""
    import pyarrow as pa

    columns = []
    for name in names:
        column = table[name]
        if column.null_count or pa.types.is_boolean(column.type):
            return None
        values = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        if is_list(values.type):
            from pyarrow import compute

            values = compute.list_value_length(values)
        if values.type not in (pa.float64(), pa.int64(), pa.int32()):
            is_text = pa.types.is_string(values.type) or pa.types.is_large_string(values.type)
            values = values.cast(pa.int64() if whole and is_text else pa.float64())
        columns.append(np.from_dlpack(values))  # to_numpy() would import pandas
    return columns
