"""How a delimited text file is laid out: its delimiter, its header, and where the examples begin."""

import io
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import NamedTuple

from rankwise.lengths.manifests.columns import is_plain_name, is_sought
from rankwise.lengths.manifests.errors import ManifestError, no_examples, quote
from rankwise.lengths.manifests.fields import ONE_COLUMN, SPACES, take_row, trimmed
from rankwise.lengths.manifests.lines import Lines
from rankwise.lengths.manifests.spelling import is_number

_DELIMITERS = ["\t", ";", ",", "|", SPACES, ONE_COLUMN]
_HEAD_ROWS = 100
_MOST_TITLE_ROWS = 30
_NO_VALUE = re.compile(r"\W*(|[-+.,]?\d\S*|nan|na|n/a|null|none|inf)\W*", re.IGNORECASE)


class Row(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]  # without empty last fields
    padded: list[str]


class Layout(NamedTuple):
    delimiter: str
    header: list[str] | None
    skip: int  # lines above the first example
    rows: list[list[str]]  # the first examples

    @property
    def width(self) -> int:
        return len(self.header) if self.header else Counter(map(len, self.rows)).most_common(1)[0][0]


def find_layout(head: str, wanted: Sequence[str]) -> Layout:
    """Work the layout out from the file's first lines. A line that may be an example is never a title."""
    tables = {mark: _rows(head, mark) for mark in _DELIMITERS if mark in head or mark in (SPACES, ONE_COLUMN)}
    if not all(tables.values()):
        raise no_examples()
    # A header that names the length, with numbers below it, is the strongest evidence.
    for delimiter, rows in tables.items():
        if (index := _named_header(rows, wanted, delimiter)) is not None:
            return _below_header(delimiter, rows, index)
    delimiter = _steadiest(tables)
    if delimiter == "," and not wanted and all(_is_one_number(row.cells) for row in tables[","]):
        raise ManifestError(
            f"{quote(tables[ONE_COLUMN][0].cells[0])} could be one number or two columns. For one number, "
            "add a first line that says 'length'; for columns, name one or two, as in --column 1 2.",
            f"line {tables[','][0].first_line}",
        )
    return _by_shape(delimiter, tables[delimiter])


def _rows(head: str, delimiter: str) -> list[Row]:
    lines, rows = Lines(io.StringIO(head)), list[Row]()
    with suppress(ManifestError):  # the delimiter may be the wrong one, or the head cut inside a quote
        while len(rows) < _HEAD_ROWS and lines.peek() is not None:
            first_line = lines.number + 1
            whole_line = [lines.peek() or ""]
            rows.append(Row(first_line, first_line, whole_line, whole_line))  # stays if the row is broken
            cells = take_row(lines, delimiter)
            rows[-1:] = [Row(first_line, lines.number, trimmed(cells), cells)] if cells else []
    return rows


def _below_header(delimiter: str, rows: list[Row], index: int) -> Layout:
    header, body = rows[index], [row.cells for row in rows[index + 1 :]]
    if not body:
        raise no_examples()
    return Layout(delimiter, header.padded, header.last_line, body)


def _named_header(rows: list[Row], wanted: Sequence[str], delimiter: str) -> int | None:
    found, taken = None, list[int]()
    usual = _usual(rows)
    for index, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        cells, below = row.cells, [other.cells for other in rows[index + 1 :]]
        if any(map(is_number, cells)):
            if found is not None or (below and _numbers_at(cells) == _numbers_at(below[0]) == usual):
                break
            continue
        if (len(cells) == 1) != (delimiter == ONE_COLUMN) or (len(cells) == 1 and re.search("[\t;,]", cells[0])):
            continue
        widths = Counter(map(len, below))
        if widths and widths.most_common(1)[0][0] > len(row.padded):
            continue
        positions = [position for position, cell in enumerate(cells) if is_sought(cell[:200], wanted)]
        # Under a header, "too few frames" is a broken length and not a second header.
        plain = [at for at in positions if is_plain_name(cells[at])]
        positions = [at for at in positions if at in plain or at not in taken]
        has_numbers = any(is_number(other[at]) for at in positions for other in below if at < len(other))
        if has_numbers or (plain and not usual[1] and found is None):
            found, taken = index, positions  # a later match shows that the earlier one was a title
    return found


def _numbers_at(cells: list[str]) -> tuple[int, tuple[int, ...]]:
    return len(cells), tuple(position for position, cell in enumerate(cells) if is_number(cell))


def _usual(rows: list[Row]) -> tuple[int, tuple[int, ...]]:
    """The commonest width and positions of numbers; later rows win a tie, since titles come first."""
    shapes = [_numbers_at(row.cells) for row in reversed(rows)]
    return Counter([shape for shape in shapes if shape[1]] or shapes).most_common(1)[0][0]


def _is_one_number(cells: list[str]) -> bool:
    return len(cells) == 2 and is_number(",".join(cells))


def _steadiest(tables: dict[str, list[Row]]) -> str:
    """The delimiter that gives most rows the same width, with numbers in the same fields."""

    def score(delimiter: str) -> tuple[bool, int, bool]:
        rows = tables[delimiter]
        width, numbers = _usual(rows)
        if width == 1 and delimiter != ONE_COLUMN:
            return False, 0, False
        steady = sum(_numbers_at(row.cells) == (width, numbers) for row in rows)
        # In "utt1 4,35" the comma is a decimal one.
        splits_number = delimiter == "," and bool(re.search(r"\s\d+$", rows[-1].cells[0]))
        return bool(numbers), steady, not splits_number

    return max(tables, key=score)


def _by_shape(delimiter: str, rows: list[Row]) -> Layout:
    width, numbers = _usual(rows)
    typical = next(row.cells for row in reversed(rows) if _numbers_at(row.cells) == (width, numbers))
    for index, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        cells = row.cells
        if cells[0].startswith("#") and not typical[0].startswith("#"):
            continue
        if len(cells) > 1 and cells == ["", *map(str, range(len(cells) - 1))]:  # pandas' default names
            return _below_header(delimiter, rows, index)
        if numbers and _may_be_example(cells, typical, numbers):
            return Layout(delimiter, None, row.first_line - 1, [other.cells for other in rows[index:]])
        if len(cells) >= width and not any(map(is_number, cells)):
            below = rows[index + 1].cells if index + 1 < len(rows) else []
            is_title = delimiter in (SPACES, ONE_COLUMN) and len(" ".join(cells).split()) > width
            if not numbers or (not is_title and any(map(is_number, below))):
                return _below_header(delimiter, rows, index)
    raise ManifestError(
        f"found no header and no lengths in the first {_MOST_TITLE_ROWS} rows. Remove the lines above them."
    )


def _may_be_example(cells: list[str], typical: list[str], numbers: tuple[int, ...]) -> bool:
    if len(cells) == len(typical) and all(_NO_VALUE.fullmatch(cells[at]) for at in numbers):
        return True
    if 0 in numbers:
        return is_number(cells[0].strip().partition(" ")[0])
    # An example that has lost its length still has an id like the others'.
    suffix = PurePath(typical[0]).suffix
    if suffix and cells[0].endswith(suffix):
        return True
    alike = _pattern(cells[0]) == _pattern(typical[0])
    if len(cells) < len(typical):
        return alike or bool(re.fullmatch(r"[\w.-]*\d[\w.-]*", cells[0]))
    return alike and not cells[0].isalpha()  # a row of plain words is a header


def _pattern(text: str) -> str:
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d]+", "a", text[:200]))
