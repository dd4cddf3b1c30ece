"""Delimited text: which column holds the lengths, by the header or by a format that has none."""

import re
from collections.abc import Sequence
from typing import TextIO

import numpy as np

from rankwise.lengths.manifests.collector import Collector, Manifest
from rankwise.lengths.manifests.columns import ChosenFields, choose, find_all, is_sought, unit_of
from rankwise.lengths.manifests.errors import ManifestError, quote
from rankwise.lengths.manifests.headers import SPACES, TableHead, read_head
from rankwise.lengths.manifests.numbers import is_number, parse_number
from rankwise.lengths.manifests.rows import RowReader

_AUDIO_FILE = re.compile(r"\.(wav|flac|mp3|ogg|opus|sph)$", re.IGNORECASE)
_LABEL_FILE = re.compile(r"(utt|reco|spk)2|label|speaker")
_SHAPE = re.compile(r"\d+(,[1-9]\d*)+")
_TOTAL = re.compile(r"\b(totals?|sum)\b", re.IGNORECASE)


def read_table(text: TextIO, start: str, file_name: str, wanted: Sequence[str], group_by: Sequence[str]) -> Manifest:
    """Read a table whose text begins with `start`."""
    head = read_head(start, wanted)
    names = _names(head)
    samples = {name: [row[at] for row in head.rows if at < len(row)] for at, name in enumerate(names)}
    selection = _known_format(head, file_name) if list(wanted) in ([], names[-1:]) else None
    if selection is None or (wanted and selection.span):
        selection = choose(samples, wanted)
    holds_shapes = not head.header and head.width == 2 and _are_shapes(samples["2"], head, file_name)
    # Spreadsheets part fields with semicolons where the comma is the decimal mark.
    collector = Collector(selection, find_all(samples, group_by), usual_mark="," if head.delimiter == ";" else ".")
    reader = RowReader(head, [names.index(field) for field in collector.fields], collector)
    reader.read(text, shapes=holds_shapes)
    manifest = collector.finish()

    others, last = manifest.lengths[:-1], manifest.lengths[-1]
    if len(others) > 1 and _TOTAL.search(reader.last_row) and np.allclose(last, others.sum(axis=0), rtol=1e-4):
        raise ManifestError(
            f"the last row, {quote(reader.last_row)}, equals the sum of the others, so it could be a total or an "
            "example. Remove it if it is a total; if not, write the lengths to a file of their own, one a line."
        )
    return manifest


def _names(head: TableHead) -> list[str]:
    """Name the columns uniquely; those of a file with no header are numbered from 1."""
    names: dict[str, None] = {}
    for number, cell in enumerate(head.header or map(str, range(1, head.width + 1)), start=1):
        name = cell.removeprefix("#").strip() or "unnamed"
        names[f"{name} ({number})" if name in names else name] = None
    return list(names)


def _known_format(head: TableHead, file_name: str) -> ChosenFields | None:
    """What the formats that have no header mean by their columns. Any other unnamed number may be a label."""
    if head.header:
        return ChosenFields(("0",)) if head.header == ["", "0"] else None  # a pandas Series
    if head.width == 1:
        return ChosenFields(("1",))
    first_id = head.rows[0][0]
    last_numbers = [number for row in head.rows if (number := parse_number(row[: head.width][-1]))]
    has_fractions = any(number.value % 1 for number in last_numbers)
    if head.width == 4:  # Kaldi's `utterance recording start end`; two whole numbers may be two lengths
        times = [(parse_number(row[2]), parse_number(row[3])) for row in head.rows if len(row) >= 4]
        ascending = all(start and end and start.value < end.value for start, end in times)
        if "segments" in file_name or (head.delimiter == SPACES and ascending and has_fractions):
            return ChosenFields(("3", "4"), span=True, unit="seconds")
    if head.width != 2:
        return None
    if re.search("(utt|reco)2(dur|num_)", file_name):
        return ChosenFields(("2",), unit="seconds" if "2dur" in file_name else unit_of(file_name))
    if head.lines_above and _AUDIO_FILE.search(first_id):  # fairseq, which has a folder on line 1
        return ChosenFields(("2",), unit=None if any(number.decimal_mark for number in last_numbers) else "samples")
    # Kaldi's `id number`. Files with a whole number each are how class labels are listed.
    has_ids = all(len(row[0].split()) == 1 for row in head.rows) and not is_number(first_id)
    may_be_labels = not has_fractions and re.search(r"\.[a-z]\w{1,3}$", first_id, re.IGNORECASE)
    named_as_labels = _LABEL_FILE.search(file_name)
    is_kaldi_table = head.delimiter in " \t" and has_ids and not may_be_labels and not named_as_labels
    is_shape_file = head.delimiter in " \t" and ("shape" in file_name or _SHAPE.fullmatch(head.rows[0][-1]))
    named_as_lengths = is_sought(file_name) and not is_number(first_id)
    return ChosenFields(("2",)) if is_kaldi_table or is_shape_file or named_as_lengths else None


def _are_shapes(values: Sequence[str], head: TableHead, file_name: str) -> bool:
    """Whether `64,80` is ESPnet's shape of an array, whose first size is the length, and not a number."""
    if head.delimiter not in " \t":
        return False
    if "shape" in file_name:
        return True
    if "dur" in file_name or not all(map(_SHAPE.fullmatch, values)):
        return False
    if len({value.partition(",")[2] for value in values}) > 1:
        raise ManifestError(
            f"{quote(values[0])} could be a number or the shape of an array. For shapes, put 'shape' in the "
            "file's name, as ESPnet does; for numbers, add a header that says 'id length'."
        )
    return True
