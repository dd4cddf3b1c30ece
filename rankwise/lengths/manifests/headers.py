"""What the first lines of a delimited file tell: its delimiter, its header, and where the examples begin."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from os.path import splitext
from typing import NamedTuple

from rankwise.lengths.manifests.columns import is_only_about_length, is_sought
from rankwise.lengths.manifests.errors import NO_EXAMPLES, ManifestError, quote
from rankwise.lengths.manifests.numbers import is_number

SPACES = " "  # any run of spaces and tabs
ONE_COLUMN = "\x1f"  # a delimiter that no line holds
MAX_COLUMNS = 10_000

_MOST_TITLE_ROWS = 30
_SAMPLED_LINES = 5000
_SAMPLED_ROWS = 100
_SAMPLED_CELLS = 30_000
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")  # a spreadsheet's #DIV/0! is a broken length
_NUMBER_OR_MISSING = re.compile(r"[^\w#]*+(|\d\S*+|nan|na|n/a|null|none|inf|#\S+)\W*", re.IGNORECASE)


class TableHead(NamedTuple):
    delimiter: str
    header: list[str] | None
    lines_above: int  # those above the first example
    rows: list[list[str]]  # the first examples
    width: int


class _Row(NamedTuple):
    lines: range
    cells: list[str]
    width: int  # without the empty last fields that spreadsheets add
    numbers: tuple[int, ...]  # the positions that hold one


def read_head(start: str, wanted: Sequence[str]) -> TableHead:
    """Work the table's form out from the `start` of its text."""
    lines = start.split("\n", _SAMPLED_LINES)[:_SAMPLED_LINES]
    delimiters = [delimiter for delimiter in "\t;,|" if delimiter in start] + [SPACES, ONE_COLUMN]
    usual_limit = csv.field_size_limit(len(start) + _SAMPLED_LINES)
    try:
        splits = {delimiter: rows for delimiter in delimiters if (rows := list(_split(lines, delimiter)))}
    finally:
        csv.field_size_limit(usual_limit)
    if not splits:
        raise ManifestError(NO_EXAMPLES)

    # A header that names the length, with numbers below it, is the strongest evidence.
    for delimiter, rows in splits.items():
        if header := _named_header(delimiter, rows, wanted):
            return _below(header, delimiter, rows)
    delimiter = max(splits, key=lambda delimiter: _steadiness(delimiter, splits[delimiter]))
    rows = splits[delimiter]
    if delimiter == "," and not wanted and all(row.width == 2 and is_number(",".join(row.cells)) for row in rows):
        raise ManifestError(
            f"{quote(','.join(rows[0].cells))} could be one number or two columns. For one number, "
            "add a first line that says 'length'; for columns, name them, as in --column 1 2.",
            f"line {rows[0].lines.stop}",
        )
    return _skip_titles(delimiter, rows)


def _split(lines: list[str], delimiter: str) -> Iterator[_Row]:
    """Yield the first rows that are not blank, as `delimiter` would split them."""
    if delimiter == SPACES:
        lines = [line.replace("\t", " ").replace("\xa0", " ").strip() for line in lines]
    # Speech corpora write tabs, and quotes as they come. It shows in lines that are all equally wide.
    widths = {line.count(delimiter) for line in lines[:_SAMPLED_ROWS] if delimiter in line}
    has_stray_quotes = any(line.count('"') % 2 for line in lines[:_SAMPLED_ROWS])
    if delimiter not in ",;" and has_stray_quotes and (len(widths) <= 1 or delimiter == SPACES):
        lines = [line.replace('"', "") if line.count('"') % 2 else line for line in lines]
    reader = csv.reader((line + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    first_line = row_count = cell_count = 0
    for cells in reader:
        if "".join(cells).strip() or lines[first_line] == '""':  # which is how pandas writes a missing value
            cells = [cell.strip() for cell in cells[:MAX_COLUMNS]]
            width = max((position + 1 for position, cell in enumerate(cells) if cell), default=1)
            numbers = tuple(position for position, cell in enumerate(cells) if is_number(cell[:100]))
            yield _Row(range(first_line, reader.line_num), cells, width, numbers)
            row_count += 1
        first_line = reader.line_num
        cell_count += len(cells)
        if row_count == _SAMPLED_ROWS or cell_count > _SAMPLED_CELLS:
            return


def _typical(rows: list[_Row]) -> tuple[_Row, int]:
    """Return a row of the commonest shape, and their count. Later rows win a tie, since titles come first."""
    rows = [row for row in rows if row.numbers] or rows
    shape, count = Counter((row.width, row.numbers) for row in reversed(rows)).most_common(1)[0]
    return next(row for row in reversed(rows) if (row.width, row.numbers) == shape), count


def _steadiness(delimiter: str, rows: list[_Row]) -> tuple[bool, int, bool]:
    """Rank a delimiter by how many rows it gives the same width, with numbers in the same fields."""
    typical, count = _typical(rows)
    if typical.width == 1 and delimiter != ONE_COLUMN:
        return False, 0, False
    splits_a_value = delimiter == "," and re.fullmatch(r"\S+\s+\d+", typical.cells[0])  # as in "utt1 64,80"
    return bool(typical.numbers), count, not splits_a_value


def _named_header(delimiter: str, rows: list[_Row], wanted: Sequence[str]) -> _Row | None:
    typical, _ = _typical(rows)
    filled = {position for row in rows for position in row.numbers}
    header = None
    for row in rows[:_MOST_TITLE_ROWS]:
        if row.numbers and (header or (row.width, row.numbers) == (typical.width, typical.numbers)):
            break
        is_split = len(row.cells) > 1 or (delimiter == ONE_COLUMN and not re.search("[\t;,]", row.cells[0]))
        if row.numbers or not is_split or len(row.cells) < typical.width:
            continue
        names = [cell for position, cell in enumerate(row.cells) if position in filled and is_sought(cell, wanted)]
        if not filled:  # the length is missing in every row, or lies beyond the sampled text
            names = [cell for cell in row.cells if is_sought(cell, wanted) and is_only_about_length(cell)]
        # A later match shows that an earlier one was a title, unless it is a broken length: "too few frames".
        if names and (header is None or any(map(is_only_about_length, names))):
            header = row
    return header


def _below(header: _Row, delimiter: str, rows: list[_Row]) -> TableHead:
    examples = [row.cells for row in rows[rows.index(header) + 1 :]]
    if len(header.cells) == MAX_COLUMNS:
        raise _too_wide()
    if not examples:
        raise ManifestError(NO_EXAMPLES)
    return TableHead(delimiter, header.cells, header.lines.stop, examples, len(header.cells))


def _skip_titles(delimiter: str, rows: list[_Row]) -> TableHead:
    """Find the first example, or a header that names no length. A line that may be an example is never a title."""
    typical, _ = _typical(rows)
    if len(typical.cells) == MAX_COLUMNS:
        raise _too_wide()
    for index, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        if _COMMENT.match(row.cells[0]) and not _COMMENT.match(typical.cells[0]):
            continue
        if len(row.cells) > 1 and row.cells == ["", *map(str, range(len(row.cells) - 1))]:  # pandas' default names
            return _below(row, delimiter, rows)
        if typical.numbers and _may_be_example(row, typical):
            return TableHead(delimiter, None, row.lines.start, [row.cells for row in rows[index:]], typical.width)
        if row.width >= typical.width and not row.numbers:
            is_sentence = delimiter in (SPACES, ONE_COLUMN) and len(" ".join(row.cells).split()) > typical.width
            numbers_follow = any(below.numbers for below in rows[index + 1 : index + 2])
            if not typical.numbers or (numbers_follow and not is_sentence):
                return _below(row, delimiter, rows)
    raise ManifestError(f"found no header and no lengths in the first {_MOST_TITLE_ROWS} rows. Remove those above.")


def _may_be_example(row: _Row, typical: _Row) -> bool:
    if row.width == typical.width and all(_NUMBER_OR_MISSING.fullmatch(row.cells[at]) for at in typical.numbers):
        return True
    name, typical_name = row.cells[0][:200], typical.cells[0][:200]
    if 0 in typical.numbers:
        return is_number(name.partition(" ")[0])
    # An example that has lost its length still has an id like the others'.
    suffix = splitext(typical_name)[1]
    is_id = re.fullmatch(r"[\w.-]*\d[\w.-]*", name) or (suffix and name.endswith(suffix))
    outlines = {re.sub(r"\d+", "0", re.sub(r"[^\W\d]+", "a", text)) for text in (name, typical_name)}
    return bool(is_id) or (len(outlines) == 1 and (row.width < typical.width or not name.isalpha()))


def _too_wide() -> ManifestError:
    return ManifestError(f"a row has {MAX_COLUMNS:,} fields or more. Put each example on a line of its own.")
