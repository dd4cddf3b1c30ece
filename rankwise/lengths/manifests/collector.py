"""Cells in, checked lengths out."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rankwise.lengths.manifests.columns import Selection, is_duration
from rankwise.lengths.manifests.errors import ManifestError, no_examples, quote
from rankwise.lengths.manifests.spelling import parse_number

MAX_LENGTH = 2**53  # whole numbers stay exact in a float up to here
_COUNTED_UNITS = {"tokens", "frames", "samples", "milliseconds"}
_NO_SKIPPING = "Correct or remove the row: skipping it would shift the index of every example after it."


class Manifest(NamedTuple):
    """One file's lengths, with the name and the unit (None if the file does not tell) of each column."""

    lengths: np.ndarray
    columns: tuple[str, ...]
    units: tuple[str | None, ...]
    path: str = ""


def are_lengths(values: np.ndarray) -> bool:
    return not values.size or bool(values.min() >= 0 and values.max() < MAX_LENGTH)  # NaN fails both


def bad_length(name: str, cell: object, place: str) -> ManifestError:
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        return ManifestError(f"column {quote(name)} has no value. {_NO_SKIPPING}", place)
    return ManifestError(
        f"column {quote(name)} holds {quote(cell)}, which is not a length (a number, 0 or more). " + _NO_SKIPPING,
        place,
    )


class _Column:
    """One field's values. What `1,234` means is settled at the end, from the whole column."""

    def __init__(self, name: str, unit: str | None, usual_mark: str) -> None:
        self.name, self.unit, self.usual_mark = name, unit, usual_mark
        self.values = array("d")
        self.decimals: set[str] = set()
        self.groupings: set[str] = set()
        self.doubtful: dict[str, tuple[int, str, array[int]]] = {}  # mark: first line, its text, all indices

    def add(self, cell: Any, line: int) -> bool:
        kind = type(cell)
        if kind is str:
            value = self._from_text(cell, line)
        elif kind is list:
            value = len(cell)
        else:
            value = cell if kind is int or kind is float else -1
        if not 0 <= value < MAX_LENGTH:
            return False
        self.values.append(value)
        return True

    def _from_text(self, text: str, line: int) -> float:
        if text.isdecimal():
            return float(text)
        if (number := parse_number(text)) is None:
            return -1
        if number.doubtful:
            if number.doubtful not in self.doubtful:
                self.doubtful[number.doubtful] = (line, text, array("q"))
            self.doubtful[number.doubtful][2].append(len(self.values))
        if number.decimal:
            self.decimals.add(number.decimal)
        if number.grouping:
            self.groupings.add(number.grouping)
        return number.value

    def sure_mark(self) -> str | None:
        """The decimal mark that further cells can be read with, or None if it is still open."""
        if len(self.decimals) == 1:
            return next(iter(self.decimals))
        is_open = self.decimals or self.groupings or self.unit in _COUNTED_UNITS
        return "." if self.usual_mark == "." and not is_open else None

    def finish(self, place: str) -> np.ndarray:
        values = np.frombuffer(self.values)
        for mark, (line, text, indices) in self.doubtful.items():
            parts_thousands = self._parts_thousands(mark, values[indices])
            if parts_thousands is None:
                raise ManifestError(
                    f"{quote(text)} in column {quote(self.name)} could be {text.replace(mark, '').strip()} "
                    f"or {text.replace(mark, '.').strip()}, and no other row tells which. Save the numbers "
                    "without thousands separators, and decimals with other than three digits.",
                    f"{place} {line}",
                )
            if parts_thousands:
                values[indices] = np.rint(values[indices] * 1000)
        return values

    def _parts_thousands(self, mark: str, as_decimals: np.ndarray) -> bool | None:
        if (mark in self.decimals) != (mark in self.groupings):
            return mark in self.groupings
        if self.decimals:
            return None
        if self.unit in _COUNTED_UNITS:
            if not (as_decimals % 1).any():  # 512.000 may be a count that was printed as a float
                return False if mark == self.usual_mark else None
            return None if self.unit == "milliseconds" and mark == self.usual_mark else True
        if self.unit == "seconds" or mark == self.usual_mark or (mark == "." and is_duration(self.name)):
            return False
        return None


class Collector:
    """Gathers the selected fields row by row or a block at a time, in 8 bytes a value."""

    def __init__(self, selection: Selection, usual_mark: str = ".", place: str = "line") -> None:
        self.selection, self._place = selection, place
        self.columns = [_Column(name, selection.unit(name), usual_mark) for name in selection.fields]

    def add(self, cells: Sequence[object], line: int) -> None:
        """Take one row, or raise with its line."""
        for column, cell in zip(self.columns, cells, strict=True):
            if not column.add(cell, line):
                raise bad_length(column.name, cell, f"{self._place} {line}")
        if self.selection.span and self.columns[1].values[-1] < self.columns[0].values[-1]:
            raise ManifestError(
                f"the end, {quote(cells[1])}, is before the start, {quote(cells[0])}. {_NO_SKIPPING}",
                f"{self._place} {line}",
            )

    def extend(self, block: Sequence[np.ndarray] | None) -> bool:
        """Take a block's columns if all is well; otherwise take nothing, so that `add` finds the line."""
        if block is None or not all(map(are_lengths, block)):
            return False
        if self.selection.span and (block[1] < block[0]).any():
            return False
        for column, values in zip(self.columns, block, strict=True):
            column.values.frombytes(values.astype(np.float64, copy=False).tobytes())
        return True

    def finish(self) -> Manifest:
        if not self.columns[0].values:
            raise no_examples()
        sides = [column.finish(self._place) for column in self.columns]
        if self.selection.span:
            sides = [np.round(sides[1] - sides[0], 9)]  # 0.3 - 0.1 is to read as 0.2
        whole = [bool((side == np.floor(side)).all()) for side in sides]
        # A bare "duration" is in seconds in every toolkit; in whole numbers it may be milliseconds or frames.
        units = tuple(
            column.unit or ("seconds" if is_duration(column.name) and not is_whole else None)
            for column, is_whole in zip(self.columns, whole, strict=False)
        )
        lengths = sides[0] if len(sides) == 1 else np.stack(sides, axis=1)
        return Manifest(lengths.astype(np.int64) if all(whole) else lengths, self.selection.labels, units)
