"""JSON records, one an example. msgspec parses them, and skips the fields that are not asked for."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from operator import attrgetter
from typing import Any, NamedTuple, TextIO

import msgspec

from rankwise.lengths.manifests.collector import Collector, Locate, Manifest
from rankwise.lengths.manifests.columns import ChosenFields, choose, find_all, same_name
from rankwise.lengths.manifests.errors import NO_EXAMPLES, ManifestError
from rankwise.lengths.manifests.text import blocks, locate_line

JSON_ERRORS = (ValueError, RecursionError, msgspec.DecodeError)
_SAMPLED_RECORDS = 100
_SAMPLED_FIELDS = 1000
_BARE_VALUE = "1"  # the name of the only column where the examples are numbers and not objects
_BLANK = re.compile(r"\n[\s\ufeff]*(?=\n)")
_CONTROLS_TO_SPACES = bytes(32 if code < 32 and code != 10 else code for code in range(256))


class Batch(NamedTuple):
    records: Sequence[Any]  # the JSON text of each example
    locate: Locate


def standard_json(text: str) -> bytes:
    """Replace what Python's json module accepts and the standard does not. None of it is part of a length."""
    data = text.replace("\ufeff", "").encode().translate(_CONTROLS_TO_SPACES)
    if b"NaN" in data or b"Infinity" in data:
        data = re.sub(rb'(NaN|-?Infinity)(?!")', b"null", data)
    return data.replace(rb"\ud", rb"\/ud")  # text that was cut short may hold half of a surrogate pair


def invalid_json(error: Exception, place: str) -> ManifestError:
    reason = re.sub(r"JSON is malformed: | \(byte \d+\)", "", str(error))
    return ManifestError(f"this is not valid JSON ({reason}). Correct the record, or write the file again.", place)


def line_batches(text: TextIO) -> Iterator[Batch]:
    first_line = 1
    for block in blocks(text):
        lines = _BLANK.sub("", "\n" + block).split("\n")[1:-1]
        yield Batch(lines, partial(locate_line, block, _BLANK, first_line))
        first_line += block.count("\n")


def read_records(batches: Iterator[Batch], wanted: Sequence[str], group_by: Sequence[str]) -> Manifest:
    head: list[Batch] = []
    samples: dict[str, list[object]] = {}
    spellings: dict[str, str] = {}
    missing = _SAMPLED_RECORDS
    while missing and (batch := next(batches, None)):
        head += [batch] if batch.records else []
        for row in range(min(missing, len(batch.records))):
            missing -= 1
            fields = dict(_flatten(_decode(batch, row)))
            for name, value in fields.items():
                # "Duration" in one record and "duration" in the next are one column; in one record they are two.
                usual = spellings.setdefault(name.casefold().strip(), name)
                samples.setdefault(name if usual in fields else usual, []).append(value)
    if not samples:
        raise ManifestError(NO_EXAMPLES)

    holds_bare_numbers = list(samples) == [_BARE_VALUE] and not wanted
    selection = ChosenFields((_BARE_VALUE,)) if holds_bare_numbers else choose(samples, wanted)
    collector = Collector(selection, find_all(samples, group_by))
    for batch in chain(head, batches):
        collector.add([_cells(batch, name) for name in collector.fields], batch.locate)
    return collector.finish()


def _cells(batch: Batch, name: str) -> list[Any]:
    """Return each record's value of one field. Only the records that seem to lack it are decoded in full."""
    cells: list[Any] = [None] * len(batch.records)
    with suppress(*JSON_ERRORS):
        path = name.split(".")
        shape: Any = Any
        for key in reversed(path):
            field = ("inner", shape, None) if shape is Any else ("inner", shape)
            shape = msgspec.defstruct("Record", [field], rename={"inner": key}, gc=False)
        records = map(msgspec.json.Decoder(shape).decode, batch.records)
        cells = list(map(attrgetter(".".join("inner" for _ in path)), records))
    if None in cells:
        return [_look_up(_decode(batch, row), name) if cell is None else cell for row, cell in enumerate(cells)]
    return cells


def _decode(batch: Batch, row: int) -> dict[str, Any]:
    text = batch.records[row]
    try:
        return _as_object(msgspec.json.decode(standard_json(text) if isinstance(text, str) else text))
    except JSON_ERRORS as error:
        raise invalid_json(error, batch.locate(row)) from None


def _as_object(record: Any) -> dict[str, Any]:
    """Number the fields of a bare value or a pair, and give Lhotse's mixed cuts their duration."""
    if isinstance(record, list):
        return {"1": record[0], "2": record[1]} if len(record) == 2 else {_BARE_VALUE: None}
    if not isinstance(record, dict):
        return {_BARE_VALUE: record}
    if "tracks" in record and "duration" not in record:
        with suppress(AttributeError, KeyError, TypeError, ValueError):  # then reported as a missing length
            audible = [track for track in record["tracks"] if not track.get("mute")] or record["tracks"]
            ends = [track.get("offset", 0) + _as_object(track["cut"])["duration"] for track in audible]
            record["duration"] = round(max(ends), 8)
    return record


def _look_up(record: dict[str, Any], name: str) -> Any:
    """Find a field, also by a dotted name or in another spelling."""
    if name in record:
        return record[name]
    outer, _, inner = name.partition(".")
    if inner and isinstance(record.get(outer), dict):
        return _look_up(record[outer], inner)
    return next((value for key, value in record.items() if same_name(key, name)), None)


def _flatten(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the fields under dotted names, with just enough of each value to tell its kind."""
    for key, value in islice(record.items(), _SAMPLED_FIELDS):
        if isinstance(value, dict) and prefix.count(".") < 4:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value[:100] if isinstance(value, (str, list)) else value
