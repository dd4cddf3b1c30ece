"""JSON records, one an example: which field is the length, and JSON Lines."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, TextIO

from rankwise.lengths.manifests.blocks import Columns, json_block, read_blocks
from rankwise.lengths.manifests.collector import Collector, Manifest
from rankwise.lengths.manifests.columns import choose, same_name
from rankwise.lengths.manifests.errors import ManifestError, no_examples
from rankwise.lengths.manifests.lines import Lines

Record = tuple[int, Any]  # the line, and the decoded value

DECODER = json.JSONDecoder(strict=False)  # a raw tab in a transcript does not make its length doubtful
_SAMPLED = 100
_DEEPEST = 4


def invalid_json(error: Exception, line: int) -> ManifestError:
    reason = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else str(error)
    return ManifestError(
        f"this is not valid JSON ({reason}). Correct the record, or write the file again in full.",
        f"line {line}",
    )


def read_records(records: Iterator[Record], wanted: Sequence[str]) -> Manifest:
    # The sampled records are kept without their text, since they cannot be read a second time.
    head = [(line, _outline(record)) for line, record in islice(records, _SAMPLED)]
    collector = Collector(choose(_samples(record for _, record in head), wanted))
    _collect(chain(head, records), collector)
    return collector.finish()


def read_json_lines(stream: TextIO, wanted: Sequence[str]) -> Manifest:
    probe = Lines(stream)
    samples = _samples(_outline(record) for _, record in islice(_decode(probe, to_end=True), _SAMPLED))
    collector = Collector(choose(samples, wanted))
    examples = {name: samples[name][0] for name in collector.selection.fields}
    stream.seek(0)
    lines = Lines(stream)

    def read_bulk(block: str) -> Columns:
        return json_block(block, examples, any(column.sure_mark() != "." for column in collector.columns))

    return read_blocks(lines, collector, lambda: _collect(_decode(lines), collector), read_bulk)


def _decode(lines: Lines, to_end: bool = False) -> Iterator[Record]:
    while lines.queue or (to_end and lines.peek() is not None):
        # Files joined end to end have a byte-order mark in the middle.
        if text := (lines.take() or "").strip().removeprefix("\ufeff"):
            try:
                yield lines.number, DECODER.decode(text)
            except (ValueError, RecursionError) as error:
                raise invalid_json(error, lines.number) from None


def _collect(records: Iterable[Record], collector: Collector) -> None:
    fields = collector.selection.fields
    for line, record in records:
        record = _as_object(record)
        collector.add([record[name] if name in record else _look_up(record, name) for name in fields], line)


def _as_object(record: Any) -> dict[str, Any]:
    """Number the fields of a bare value or a pair, and give Lhotse's mixed cuts their duration."""
    if isinstance(record, dict):
        if "tracks" in record and "duration" not in record:
            return {**record, "duration": _end_of_tracks(record)}
        return record
    if isinstance(record, list) and len(record) <= 2:
        return {str(at + 1): value for at, value in enumerate(record)}
    return {"1": None if isinstance(record, list) else record}


def _end_of_tracks(cut: dict[str, Any]) -> float | None:
    try:
        audible = [track for track in cut["tracks"] if not track.get("mute")] or cut["tracks"]
        return round(max(one.get("offset", 0) + _as_object(one["cut"])["duration"] for one in audible), 8)
    except (AttributeError, KeyError, TypeError, ValueError):
        return None  # reported as a missing length


def _look_up(record: dict[str, Any], name: str) -> Any:
    """Find a nested field by its dotted name, or one that is spelled in another case."""
    outer, dot, inner = name.partition(".")
    if dot and isinstance(record.get(outer), dict):
        return record[outer][inner] if inner in record[outer] else _look_up(record[outer], inner)
    return next((value for key, value in record.items() if same_name(key, name)), None)


def _outline(record: Any) -> dict[str, Any]:
    """Flatten a record to dotted names, with long text cut and the items of lists blanked."""
    return dict(_leaves(_as_object(record), "", _DEEPEST))


def _leaves(record: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict) and depth:
            yield from _leaves(value, f"{prefix}{key}.", depth - 1)
        elif isinstance(value, list):
            yield prefix + key, ["" if value and isinstance(value[0], str) else 0] * len(value)
        else:
            yield prefix + key, value[:100] if isinstance(value, str) else value


def _samples(outlines: Iterable[dict[str, Any]]) -> dict[str, list[object]]:
    samples: dict[str, list[object]] = {}
    spellings: dict[str, str] = {}
    for outline in outlines:
        for name, value in outline.items():
            # "Duration" in one record and "duration" in the next are one column; in one record they are two.
            first = spellings.setdefault(name.casefold().strip(), name)
            samples.setdefault(name if first in outline else first, []).append(value)
    if not samples:
        raise no_examples()
    return samples
