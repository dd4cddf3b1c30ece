"""A JSON document, read one example at a time so that its text is never all in memory."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from rankwise.lengths.manifests.columns import is_sought
from rankwise.lengths.manifests.errors import ManifestError, quote, quote_all
from rankwise.lengths.manifests.lines import MAX_RECORD, too_long
from rankwise.lengths.manifests.records import DECODER, Record, invalid_json
from rankwise.lengths.manifests.spelling import is_number

_CHUNK = 1 << 18
_MARGIN = 64  # longer than any number, so that none is decoded cut short
_MOST_METADATA = 50  # an object with more members than this is keyed by example
_BLANK = re.compile(r"\s*")
_SEQUENCE = re.compile(r'\[|\{\s*"\d+"\s*:')  # pandas writes a column as an object keyed by row


class _Cursor:
    """A position in a JSON text, with a window of the text after it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._text, self._at, self._counted, self._line = stream, "", 0, 0, 1

    @property
    def line(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def _read_more(self) -> bool:
        line, waiting = self.line, len(self._text) - self._at
        if waiting > MAX_RECORD:
            raise too_long(line)
        if more := self._stream.read(max(_CHUNK, waiting)):
            self._text, self._at, self._counted = self._text[self._at :] + more, 0, 0
        return bool(more)

    def peek(self) -> str:
        """Move past white space and return the next character, or "" at the end."""
        while True:
            self._at = _BLANK.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at + _MARGIN < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def at_sequence(self) -> bool:
        return bool(self.peek() and _SEQUENCE.match(self._text, self._at))

    def value(self) -> Record:
        self.peek()
        while True:
            try:
                line = self.line
                value, self._at = DECODER.raw_decode(self._text, self._at)
                return line, value
            except json.JSONDecodeError as error:
                cut_short = error.pos + _MARGIN > len(self._text) or error.msg.startswith("Unterminated")
                if not (cut_short and self._read_more()):
                    raise invalid_json(error, line + self._text.count("\n", self._at, error.pos)) from None
            except (ValueError, RecursionError) as error:
                raise invalid_json(error, line) from None

    def _expect(self, marks: str) -> str:
        mark = self.peek()
        if not mark or mark not in marks:
            raise invalid_json(ValueError(f"Expecting {' or '.join(map(repr, marks))}"), self.line)
        self._at += 1
        return mark

    def keys(self) -> Iterator[str]:
        """Step through an object, or an array with "" for keys. The caller reads each value."""
        closing = "]" if self._expect("[{") == "[" else "}"
        while self.peek() != closing:
            key = ""
            if closing == "}":
                key = str(self.value()[1])
                self._expect(":")
            yield key
            if self._expect("," + closing) == closing:
                return
        self._at += 1

    def items(self) -> Iterator[Record]:
        return (self.value() for _ in self.keys())


def value_stream(stream: TextIO) -> Iterator[Record]:
    """Yield JSON values that follow one another, each on any number of lines."""
    cursor = _Cursor(stream)
    while cursor.peek():
        yield cursor.value()


def document_records(stream: TextIO, wanted: Sequence[str]) -> Iterator[Record]:
    """Yield the examples of an array, of an object keyed by example, or of an object that wraps them."""
    cursor = _Cursor(stream)
    yield from cursor.items() if cursor.peek() == "[" else _object_records(cursor, wanted)
    if cursor.peek():
        raise ManifestError(
            "more follows the end of the JSON document. If each line is an example, name the file .jsonl.",
            f"line {cursor.line}",
        )


def _object_records(cursor: _Cursor, wanted: Sequence[str]) -> Iterator[Record]:
    members: dict[str, Record] = {}
    columns: dict[str, list[Record]] = {}
    wrapper = None
    keys = cursor.keys()
    for key in keys:
        if not cursor.at_sequence():
            members[key] = cursor.value()
            if len(members) > _MOST_METADATA and not columns and wrapper is None:
                yield from members.values()
                yield from (cursor.value() for _ in keys)
                return
            continue
        items = cursor.items()
        if (first := next(items, None)) is None:
            continue
        if isinstance(first[1], dict):
            if wrapper is not None:
                raise ManifestError(
                    f"both {quote(wrapper)} and {quote(key)} hold records. Save the examples alone in a file."
                )
            wrapper = key
            yield first
            yield from items
        elif is_sought(key, wanted) or (not isinstance(first[1], str) and is_number(first[1])):
            columns[key] = [first, *items]
        else:
            for _ in items:
                pass
    if wrapper is not None:
        return
    if any(is_sought(key, wanted) and is_number(value) for key, (_, value) in members.items()) and not any(
        is_sought(key, wanted) for key in columns
    ):
        yield 1, {key: value for key, (_, value) in members.items()}  # the document is one example
    elif columns:
        yield from _rows_of(columns, wanted)
    else:
        yield from members.values()


def _rows_of(columns: dict[str, list[Record]], wanted: Sequence[str]) -> Iterator[Record]:
    columns = {key: cells for key, cells in columns.items() if is_sought(key, wanted)} or columns
    if len({len(cells) for cells in columns.values()}) > 1:
        raise ManifestError(f"the lists {quote_all(columns)} differ in size. Give each a value an example.")
    for row in zip(*columns.values(), strict=True):
        fields: dict[str, Any] = {key: value for key, (_, value) in zip(columns, row, strict=True)}
        yield row[0][0], fields
