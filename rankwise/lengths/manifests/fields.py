"""The fields of a delimited text file's rows."""

import csv
from collections.abc import Iterator

from rankwise.lengths.manifests.errors import ManifestError
from rankwise.lengths.manifests.lines import MAX_RECORD, Lines, too_long

SPACES = " "  # any run of spaces and tabs
ONE_COLUMN = "\x1f"  # a delimiter that no line holds


def take_row(lines: Lines, delimiter: str) -> list[str]:
    """Take one row, which may span lines. A blank row has no fields."""
    line = lines.take() or ""
    row = line.split() if delimiter == SPACES else line.split(delimiter)
    if '"' in line:
        row = _quoted_row(line, lines, delimiter, row)
        if row == [""]:
            return row  # how pandas writes a missing value in a table of one column
    return row if any(map(str.strip, row)) else []


def trimmed(row: list[str]) -> list[str]:
    """Drop the empty last fields, which spreadsheets add to pad every row to one width."""
    end = len(row)
    while end > 1 and not row[end - 1].strip():
        end -= 1
    return row[:end]


def _quoted_row(line: str, lines: Lines, delimiter: str, literal: list[str]) -> list[str]:
    start = lines.number

    def record() -> Iterator[str]:
        yield line + "\n"
        # Speech corpora write tab-separated text unquoted, so a quote may open and never close.
        if delimiter in "\t| ":
            following = lines.peek()
            if delimiter == SPACES or following is None or following.count(delimiter) == len(literal) - 1:
                return
        size = len(line)
        while (more := lines.take()) is not None:
            if (size := size + len(more) + 1) > MAX_RECORD:
                raise too_long(start)
            yield more + "\n"

    usual_limit = csv.field_size_limit(MAX_RECORD)
    try:
        return next(csv.reader(record(), delimiter=delimiter, strict=True, skipinitialspace=True))
    except csv.Error:
        if lines.number == start:
            return _loosely_quoted(line, delimiter, literal)
        raise ManifestError(
            "a quote opens here and is not closed properly, which would merge the rows after it. "
            'Close it, or write a quote inside a quoted field as "".',
            f"line {start}",
        ) from None
    finally:
        csv.field_size_limit(usual_limit)


def _loosely_quoted(line: str, delimiter: str, literal: list[str]) -> list[str]:
    if delimiter in "\t| " or line.count('"') % 2:
        return literal
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
