"""Delimited text: CSV, TSV, Kaldi's tables and one number a line."""

import re
from collections.abc import Sequence
from typing import TextIO

import numpy as np

from rankwise.lengths.manifests.blocks import Columns, read_blocks, table_block
from rankwise.lengths.manifests.collector import Collector, Manifest
from rankwise.lengths.manifests.columns import Selection, choose
from rankwise.lengths.manifests.errors import ManifestError
from rankwise.lengths.manifests.fields import SPACES, take_row, trimmed
from rankwise.lengths.manifests.layout import Layout, find_layout
from rankwise.lengths.manifests.lines import Lines
from rankwise.lengths.manifests.spelling import is_number, parse_number

_HEAD = 1 << 18
_HEAD_LINES = 8
_KALDI_UNITS = {"utt2dur": "seconds", "reco2dur": "seconds", "utt2num_frames": "frames"}
_TOTAL = re.compile(r"\b(totals?|sum)\b", re.IGNORECASE)
_AUDIO_FILE = re.compile(r"\.(wav|flac|mp3|ogg|opus|sph)$", re.IGNORECASE)


def read_table(stream: TextIO, file_name: str, wanted: Sequence[str]) -> Manifest:
    layout = find_layout(_head(stream), wanted)
    names = _names(layout)
    samples = {name: [row[at] for row in layout.rows if at < len(row)] for at, name in enumerate(names)}
    selection = _convention(layout, file_name, wanted) or choose(samples, wanted)
    positions = [names.index(field) for field in selection.fields]
    # Spreadsheets part fields with semicolons where the comma is the decimal mark.
    collector = Collector(selection, usual_mark="," if layout.delimiter == ";" else ".")
    delimiter, width = layout.delimiter, layout.width
    lines = Lines(stream)
    for _ in range(layout.skip):
        lines.take()

    def read_queue() -> None:
        while lines.queue:
            line = lines.number + 1
            row = take_row(lines, delimiter)
            if not row or row == layout.header:  # files joined end to end repeat the header
                continue
            if len(row) > width and len(trimmed(row)) > width:
                raise ManifestError(
                    f"the row has {len(row)} fields where {width} are expected, so its length cannot be "
                    "told from its neighbours. Put quotes around a value that holds the separator.",
                    f"line {line}",
                )
            collector.add([row[at] if at < len(row) else None for at in positions], line)

    def read_bulk(block: str) -> Columns:
        marks = {column.sure_mark() for column in collector.columns}
        return table_block(block, delimiter, width, positions, marks.pop() if len(marks) == 1 else None)

    return _without_total(read_blocks(lines, collector, read_queue, read_bulk), lines)


def _without_total(manifest: Manifest, lines: Lines) -> Manifest:
    """Drop a last row that is labelled as the total and is one; being last, it shifts no index."""
    last_line = lines.latest_block.rstrip("\n\t ,;").rpartition("\n")[2]
    rest, last = manifest.lengths[:-1], manifest.lengths[-1]
    if len(rest) > 1 and _TOTAL.search(last_line) and np.allclose(last, rest.sum(axis=0), rtol=1e-4):
        return manifest._replace(lengths=rest)
    return manifest


def _head(stream: TextIO) -> str:
    lines = Lines(stream)
    head = lines.block(_HEAD)
    while head.count("\n") < _HEAD_LINES and (more := lines.block(1)):
        head += more
    stream.seek(0)
    return head


def _names(layout: Layout) -> list[str]:
    """Name the columns uniquely; those of a file with no header are numbered from 1."""
    if not layout.header:
        return [str(at + 1) for at in range(layout.width)]
    names: dict[str, None] = {}
    for at, cell in enumerate(layout.header):
        name = cell.strip().removeprefix("#").strip() or "unnamed"
        names[f"{name} ({at + 1})" if name in names else name] = None
    return list(names)


def _convention(layout: Layout, file_name: str, wanted: Sequence[str]) -> Selection | None:
    """What the toolkits that write no header mean by their columns."""
    if layout.header or list(wanted) not in ([], ["2"]):
        return None
    if layout.width == 2:
        for name, unit in _KALDI_UNITS.items():
            if name in file_name:
                return Selection(("2",), known_unit=unit)
        if layout.skip and layout.delimiter == "\t" and _AUDIO_FILE.search(layout.rows[0][0]):
            counts = not any((number := parse_number(row[-1])) and number.decimal for row in layout.rows)
            return Selection(("2",), known_unit="samples" if counts else None)  # fairseq
    if layout.width == 4 and not wanted and ("segments" in file_name or _are_segments(layout)):
        return Selection(("3", "4"), span=True, known_unit="seconds")
    return None


def _are_segments(layout: Layout) -> bool:
    """Whether the rows are Kaldi's `utterance recording start end`; two whole numbers may be two lengths."""
    spans = [[parse_number(cell) for cell in row[2:]] for row in layout.rows if len(row) == 4]
    times = [(start.value, end.value) for start, end in spans if start and end]
    return (
        layout.delimiter == SPACES
        and not is_number(layout.rows[0][0])
        and all(start < end for start, end in times)
        and any(end % 1 for _, end in times)
    )
