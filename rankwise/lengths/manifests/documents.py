"""Where the examples are in a JSON document."""

import mmap
import re
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, TextIO

from msgspec import Raw, json

from rankwise.lengths.manifests.columns import is_sought
from rankwise.lengths.manifests.errors import ManifestError, quote, quote_all
from rankwise.lengths.manifests.records import JSON_ERRORS, Batch, invalid_json, standard_json
from rankwise.lengths.manifests.text import BLOCK_SIZE, blocks

_BATCH_SIZE = 1024
_MOST_METADATA = 50  # an object with more members than this is keyed by example
_SEQUENCE = re.compile(rb'\[|\{\s*"\d+"\s*:')  # pandas writes a column as an object keyed by row
_RECORDS = re.compile(rb'(\[|\{\s*"\d+"\s*:)\s*\{')
_NUMBER = re.compile(rb'"?\d')


def document_batches(text: TextIO, wanted: Sequence[str], *, one_record: bool) -> Iterator[Batch]:
    """Yield the examples inside one JSON value, or several values that are an example each."""
    # The parser needs the whole text. In a mapped file it takes no memory that the system cannot take back.
    with tempfile.TemporaryFile() as copy:
        copy.writelines(map(standard_json, blocks(text, ending=",")))
        copy.flush()
        document = mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)
    try:
        records: Sequence[Any] = json.Decoder(Raw).decode_lines(document)
    except JSON_ERRORS as error:
        offset = re.search(r"\(byte (\d+)\)", str(error))
        raise invalid_json(error, _line_at(document, int(offset[1]) if offset else len(document) - 1)) from None
    if len(records) == 1 and not one_record:
        records = _examples_in(records[0], wanted)

    def locate(first: int, row: int) -> str:
        start = end = 0
        for record in records[: first + row + 1]:
            if (start := document.find(record, end)) < 0:  # it was put together from columns
                return f"example {first + row + 1}"
            end = start + len(record)
        return _line_at(document, start)

    for first in range(0, len(records), _BATCH_SIZE):
        yield Batch(records[first : first + _BATCH_SIZE], partial(locate, first))


def _examples_in(document: Any, wanted: Sequence[str]) -> Sequence[Any]:
    members = json.decode(document, type=list[Raw] | dict[str, Raw])
    if isinstance(members, list):
        return members
    if len(members) > _MOST_METADATA and not any(map(_SEQUENCE.match, islice(members.values(), _MOST_METADATA))):
        return list(members.values())
    wrappers = [key for key, value in members.items() if _RECORDS.match(value)]
    if len(wrappers) > 1:
        first, second = map(quote, wrappers[:2])
        raise ManifestError(f"both {first} and {second} hold records. Save the examples alone in a file.")
    if wrappers:
        return _items(members[wrappers[0]])

    sought = {key: value for key, value in members.items() if is_sought(key, wanted)}
    columns = {key: _items(value) for key, value in sought.items() if _SEQUENCE.match(value)}
    if len(set(map(len, columns.values()))) > 1:
        raise ManifestError(f"the lists {quote_all(columns)} differ in size. Give each a value an example.")
    if columns:
        return [json.encode(dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]
    is_one_example = any(map(_NUMBER.match, sought.values()))
    return [document] if is_one_example else list(members.values())


def _items(sequence: Any) -> list[Raw]:
    items = json.decode(sequence, type=list[Raw] | dict[str, Raw])
    return items if isinstance(items, list) else list(items.values())


def _line_at(document: mmap.mmap, offset: int) -> str:
    pieces = (document[start : min(start + BLOCK_SIZE, offset)] for start in range(0, offset, BLOCK_SIZE))
    line = 1 + sum(piece.count(b"\n") for piece in pieces)
    return f"line {line}"
