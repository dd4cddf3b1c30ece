"""The rows of a delimited file, parsed by pyarrow a block at a time."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any, TextIO

import numpy as np

from rankwise.lengths.manifests.collector import Collector, Locate
from rankwise.lengths.manifests.errors import ManifestError
from rankwise.lengths.manifests.headers import MAX_COLUMNS, SPACES, TableHead
from rankwise.lengths.manifests.text import MAX_RECORD, blocks, locate_line


class RowReader:
    """Gives `collector` the cells at `positions` of every row.

    pyarrow lets a stray quote swallow the rows after it, so each block must give one row for each line. A line
    break inside a properly quoted field is first turned into a carriage return, which does not count as a line.
    """

    def __init__(self, head: TableHead, positions: Sequence[int], collector: Collector) -> None:
        self._head, self._collector = head, collector
        self._names = [str(position) for position in positions]
        self.last_row = ""
        delimiter = re.escape(head.delimiter)
        blank = rf"[\s{delimiter}]*"
        if head.width > 1:  # in a single column, "" is how pandas writes a missing value
            blank += rf'(?:""{blank}){{0,{head.width}}}'
        header = delimiter.join(f' *"?{re.escape(name)}"? *' for name in head.header or [])
        self._skipped = re.compile(rf"\n(?:{blank}|\ufeff?{header})(?=\n)")  # joined files repeat the header
        self._quoted = re.compile(rf'"(?<![^\n{delimiter}]")(?:[^"]++|"")*+(?P<closed>"(?= *[\n{delimiter}]))?')

    def read(self, text: TextIO, *, shapes: bool) -> None:
        """Read all of `text`. With `shapes`, a cell such as `64,80` counts as its first number."""
        for _ in range(self._head.lines_above):
            text.readline()
        line = self._head.lines_above + 1
        unfinished = ""  # a row whose quoted field goes on in the next block
        for block in blocks(text):
            if self._head.delimiter == SPACES:
                block = _with_single_spaces(block)
            if shapes:
                block = re.sub(r"(,\d+)+$", "", block, flags=re.MULTILINE)
            if len(unfinished) > MAX_RECORD:
                break
            if unfinished and '"' not in block:
                unfinished += block
            elif not unfinished and (line_count := self._read_as_numbers(block, line)):
                line += line_count
            else:
                block = unfinished + block
                unfinished = self._read_as_text(block, line)
                line += block.count("\n") - unfinished.count("\n")
        if unfinished:
            raise _unclosed_quote(line)

    def _read_as_numbers(self, block: str, line: int) -> int:
        """Read a block in which every line is a full row with plain numbers, and count them. Otherwise return 0."""
        if self._collector.group_by:
            return 0  # labels are text, in which 007 is not 7
        mark = self._collector.decimal_mark
        table = self._parse(block, cell_type="float64" if mark else "int64", decimal_mark=mark or ".")
        if table is None:
            return 0
        cells = [np.from_dlpack(table[name].chunk(0)) for name in self._names]  # to_numpy() would import pandas
        self._collector.add(cells, lambda row: f"line {line + row}")
        self.last_row = _last_line(block)
        return len(table)

    def _read_as_text(self, block: str, line: int) -> str:
        """Read any block, and return its end if a quoted field is still open there."""
        delimiter, unfinished = self._head.delimiter, ""
        block = block.replace(f'{delimiter} "', f'{delimiter}"')
        rows = self._without_skipped(block)
        odd_rows: list[Any] = []
        table = self._parse(rows, odd_rows=odd_rows)
        if table is None and delimiter not in ",;":  # speech corpora write tabs, and quotes as they come
            table = self._parse(rows, quotes=False)
            odd_rows.clear()
        if table is None:
            block, unfinished = self._join_quoted_lines(block, line)
            rows = self._without_skipped(block)
            odd_rows.clear()
            table = self._parse(rows, odd_rows=odd_rows)
        locate = partial(locate_line, block, self._skipped, line)
        if table is not None and odd_rows:
            table = self._parse(self._evened(rows, odd_rows, locate))
        if table is None:
            raise _unclosed_quote(line + block.count("\n", 0, block.find('"')))
        self._collector.add([table[name].to_pylist() for name in self._names], locate)
        self.last_row = _last_line(rows) or self.last_row
        return unfinished

    def _without_skipped(self, block: str) -> str:
        return self._skipped.sub("", "\n" + block)[1:]

    def _parse(
        self,
        rows: str,
        *,
        cell_type: str = "string",
        decimal_mark: str = ".",
        quotes: bool = True,
        odd_rows: list[Any] | None = None,
    ) -> Any:
        """Return a table with a row for each line, or else None. Rows of another width may go to `odd_rows`."""
        from pyarrow import ArrowInvalid, BufferReader, csv

        def set_aside(row: Any) -> str:
            if odd_rows is None:
                return "error"
            odd_rows.append(row)
            return "skip"

        delimiter, width = self._head.delimiter, self._head.width
        # A quote that the last line leaves open shows only by swallowing another row, so one is added.
        data = (rows + delimiter.join("0" * width) + "\n").encode()
        types = dict.fromkeys(self._names, cell_type)
        reading = csv.ReadOptions(use_threads=False, block_size=len(data), column_names=list(map(str, range(width))))
        parsing = csv.ParseOptions(delimiter=delimiter, quote_char=quotes and '"', newlines_in_values=True)
        parsing.invalid_row_handler = set_aside
        converting = csv.ConvertOptions(include_columns=list(types), column_types=types, decimal_point=decimal_mark)
        converting.null_values = []
        try:
            table = csv.read_csv(BufferReader(data), reading, parsing, converting)
        except ArrowInvalid:
            return None
        return table[:-1] if len(table) + len(odd_rows or []) == data.count(b"\n") else None

    def _join_quoted_lines(self, block: str, line: int) -> tuple[str, str]:
        """Return the block's finished rows, each on one line, and the rest of it."""

        def join(field: re.Match[str]) -> str:
            if not field["closed"] and field.end() < len(block) and "\n" in field[0]:
                raise _unclosed_quote(line + block.count("\n", 0, field.start()))
            return field[0].replace("\n", "\r")

        joined = self._quoted.sub(join, block)
        end = joined.rfind("\n") + 1
        return joined[:end], block[end:]

    def _evened(self, rows: str, odd_rows: list[Any], locate: Locate) -> str:
        """Add the empty last fields that short rows leave out, and take off those that long rows add."""
        delimiter, width = self._head.delimiter, self._head.width
        lines = rows.split("\n")
        for row in odd_rows:
            extra = row.actual_columns - width
            kept, *cut = row.text.rsplit(delimiter, max(extra, 0))
            is_far_off = extra > MAX_COLUMNS or -extra * len(odd_rows) > MAX_RECORD
            if is_far_off or "".join(cut).strip('" '):
                raise ManifestError(
                    f"the row has {row.actual_columns} fields where {width} are expected, so its length cannot be "
                    "told from its neighbours. Put quotes around a value that holds the separator.",
                    locate(row.number - 1),
                )
            lines[row.number - 1] = kept + delimiter * -extra
        return "\n".join(lines)


def _with_single_spaces(block: str) -> str:
    block = block.replace("\t", " ").replace("\xa0", " ")
    while "  " in block:
        block = block.replace("  ", " ")
    return block.replace(" \n", "\n").replace("\n ", "\n").lstrip(" ")


def _last_line(rows: str) -> str:
    return rows[rows.rfind("\n", 0, -1) + 1 : -1]


def _unclosed_quote(line: int) -> ManifestError:
    return ManifestError(
        "a quote opens here and is not closed properly, which would merge the rows after it. "
        'Close it, or write a quote inside a quoted field as "".',
        f"line {line}",
    )
