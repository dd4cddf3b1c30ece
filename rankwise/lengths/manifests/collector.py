"""Turn the cells of any format into checked lengths, and into the labels of groups."""

import json
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from rankwise.lengths.manifests.columns import ChosenFields, is_duration, unit_of
from rankwise.lengths.manifests.errors import NO_EXAMPLES, ManifestError, quote
from rankwise.lengths.manifests.numbers import parse_number

Cells = list[Any] | np.ndarray  # one column of some rows
Locate = Callable[[int], str]  # from an index among those rows to a place such as "line 7"
Label = tuple[str, ...]  # an example's text in each of the columns that make its group

_MAX_LENGTH = 2**53  # whole numbers stay exact in a float up to here
_COUNTED_UNITS = {"tokens", "frames", "samples", "milliseconds"}
_NO_SKIPPING = "Correct or remove the row: skipping it would shift the index of every example after it."


class Manifest(NamedTuple):
    """One file's lengths, with the name and the unit (None if the file does not tell) of each column."""

    lengths: np.ndarray
    columns: tuple[str, ...]
    units: tuple[str | None, ...]
    path: str = ""
    groups: Sequence[Label] = ()  # a label for each example, if columns were named for that


class Collector:
    """Gathers the selected fields and those to `group_by`, some rows at a time, in 8 bytes a value."""

    def __init__(self, selection: ChosenFields, group_by: Sequence[str], *, usual_mark: str = ".") -> None:
        self.selection = selection
        self.group_by = group_by
        self.fields = (*selection.fields, *group_by)
        self._groups: list[Label] = []
        self._known_labels: dict[Label, Label] = {}  # so that the examples of a group share one object
        self._columns = [_Column(name, selection.unit or unit_of(name), usual_mark) for name in selection.fields]

    @property
    def decimal_mark(self) -> str:
        """The mark that further cells can be read with, or "" while only whole numbers are certain."""
        marks = {column.decimal_mark for column in self._columns}
        return marks.pop() if len(marks) == 1 else ""

    def add(self, cells_by_field: Sequence[Cells], locate: Locate) -> None:
        """Take some rows of each of `fields`, or raise with the place of the first that holds no length."""
        values = [column.add(cells, locate) for column, cells in zip(self._columns, cells_by_field, strict=False)]
        if self.selection.span and (backwards := values[1] < values[0]).any():
            row = int(backwards.argmax())
            problem = f"the end, {values[1][row]:g}, is before the start, {values[0][row]:g}."
            raise ManifestError(f"{problem} {_NO_SKIPPING}", locate(row))
        self._add_labels(cells_by_field[len(values) :], locate)

    def finish(self) -> Manifest:
        sides = [column.finish() for column in self._columns]
        if not len(sides[0]):
            raise ManifestError(NO_EXAMPLES)
        if self.selection.span:
            sides = [np.round(sides[1] - sides[0], 9)]  # 0.3 - 0.1 is to read as 0.2
        whole = [bool((side == np.floor(side)).all()) for side in sides]
        # A bare "duration" is in seconds in every toolkit; in whole numbers it may be milliseconds or frames.
        units = tuple(
            column.unit or ("seconds" if is_duration(column.name) and not is_whole else None)
            for column, is_whole in zip(self._columns, whole, strict=False)
        )
        lengths = sides[0] if len(sides) == 1 else np.stack(sides, axis=1)
        lengths = lengths.astype(np.int64) if all(whole) else lengths
        return Manifest(lengths, self.selection.labels, units, groups=self._groups)

    def _add_labels(self, cells_by_field: Sequence[Cells], locate: Locate) -> None:
        texts = [map(_as_text, cells) for cells in cells_by_field]
        for row, label in enumerate(zip(*texts, strict=True)):
            if label not in self._known_labels and "\ufffd" in "".join(label):
                problem = f"the label {quote(', '.join(label))} is not UTF-8, so two groups could be taken for one."
                raise ManifestError(f"{problem} Save the file as UTF-8.", locate(row))
            self._groups.append(self._known_labels.setdefault(label, label))


def _as_text(cell: Any) -> str:
    """A label as a table would hold it, so that files of several formats agree. A missing one is empty."""
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    if isinstance(cell, (list, dict)):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return "" if cell is None else str(cell).strip()


class _Column:
    """One field's values. What `1,234` means is settled at the end, from the whole column."""

    def __init__(self, name: str, unit: str | None, usual_mark: str) -> None:
        self.name, self.unit, self._usual_mark = name, unit, usual_mark
        self._values = array("d")
        self._decimal_marks: set[str] = set()
        self._thousands_marks: set[str] = set()
        self._ambiguous: dict[str, tuple[str, str, array[int]]] = {}  # by mark: first place, its text, all rows

    @property
    def decimal_mark(self) -> str:
        if len(self._decimal_marks) == 1:
            return next(iter(self._decimal_marks))
        is_open = self._decimal_marks or self._thousands_marks or self.unit in _COUNTED_UNITS or not self._values
        return "." if self._usual_mark == "." and not is_open else ""

    def add(self, cells: Cells, locate: Locate) -> np.ndarray:
        values = self._as_plain_numbers(cells)
        if values is None:
            values = np.array([self._parse(cell, row, locate) for row, cell in enumerate(cells)], dtype=float)
        valid = (values >= 0) & (values < _MAX_LENGTH)
        if not valid.all():
            row = int(valid.argmin())
            cell = cells[row].item() if isinstance(cells, np.ndarray) else cells[row]
            problem = f"holds {quote(cell)}, which is not a length (a number, 0 or more)"
            if cell is None or not str(cell).strip():
                problem = "has no value"
            raise ManifestError(f"column {quote(self.name)} {problem}. {_NO_SKIPPING}", locate(row))
        self._values.frombytes(values.tobytes())
        return values

    def _as_plain_numbers(self, cells: Cells) -> np.ndarray | None:
        """Convert all the cells at once, unless one of them needs a closer look."""
        with suppress(ValueError, TypeError, OverflowError):
            if isinstance(cells, np.ndarray) or {int, float}.issuperset(map(type, cells)):
                return np.asarray(cells, dtype=float)
            text = "".join(cells)
            if "_" not in text and ("." not in text or self.decimal_mark == "."):
                return np.fromiter(map(float, cells), dtype=float, count=len(cells))
        return None

    def _parse(self, cell: Any, row: int, locate: Locate) -> float:
        if isinstance(cell, list):
            return len(cell)
        number = parse_number(cell) if isinstance(cell, str) else None
        if number is None:
            return cell if type(cell) in (int, float) and abs(cell) < _MAX_LENGTH else np.nan
        if mark := number.ambiguous_mark:
            if mark not in self._ambiguous:
                self._ambiguous[mark] = (locate(row), cell.strip(), array("q"))
            self._ambiguous[mark][2].append(len(self._values) + row)
        self._decimal_marks.update(number.decimal_mark)
        self._thousands_marks.update(number.thousands_mark)
        return number.value

    def finish(self) -> np.ndarray:
        values = np.frombuffer(self._values)
        for mark, (place, text, rows) in self._ambiguous.items():
            marks_thousands = self._marks_thousands(mark, values[rows])
            if marks_thousands is None:
                raise ManifestError(
                    f"{quote(text)} in column {quote(self.name)} could be {text.replace(mark, '')} or "
                    f"{text.replace(mark, '.')}, and no other row tells which. Save the numbers "
                    "without thousands separators, and decimals with other than three digits.",
                    place,
                )
            if marks_thousands:
                values[rows] = np.rint(values[rows] * 1000)
        return values

    def _marks_thousands(self, mark: str, as_decimals: np.ndarray) -> bool | None:
        """Go by the other values, then by the unit and the file's usual mark. None if these leave it open."""
        if (mark in self._decimal_marks) != (mark in self._thousands_marks):
            return mark in self._thousands_marks
        if self._decimal_marks:
            return None
        is_usual = mark == self._usual_mark
        if self.unit in _COUNTED_UNITS:
            if not (as_decimals % 1).any():  # 512.000 may be a count that was printed as a float
                return False if is_usual else None
            return None if self.unit == "milliseconds" and is_usual else True
        if is_usual or self.unit == "seconds" or (mark == "." and is_duration(self.name)):
            return False
        return None
