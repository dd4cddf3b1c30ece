"""The labels of groups are the same text in every format."""

import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from rankwise.lengths.manifests import ManifestError, read_manifest

COLUMNS = {"length": [5, 6, 7], "voice": ["007", "7", None], "width": [512, 768, 512]}
RECORDS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
TEXTS = {
    "a.csv": "length,voice,width\n5,007,512\n6,7,768\n7,,512\n",
    "spaced.csv": 'Title\n\nLength;Voice;Width\n5; "007";512\n\n6;7 ;768\n7;;512\n',
    "a.jsonl": "".join(json.dumps({**record, "width": float(record["width"])}) + "\n" for record in RECORDS),
    "records.json": json.dumps(RECORDS),
    "columns.json": json.dumps(COLUMNS),
}


@pytest.mark.parametrize("name", [*TEXTS, "a.parquet"])
def test_labels_are_read_beside_the_lengths(tmp_path, name):
    if name in TEXTS:
        (tmp_path / name).write_text(TEXTS[name])
    else:
        parquet.write_table(pa.table(COLUMNS), tmp_path / name)
    manifest = read_manifest(tmp_path / name, group_by=["voice", "width"])
    assert manifest.lengths.tolist() == [5, 6, 7]
    assert manifest.groups == [("007", "512"), ("7", "768"), ("", "512")]
    assert read_manifest(tmp_path / name, group_by=["length"]).groups == [("5",), ("6",), ("7",)]


def test_an_arrays_labels_are_not_taken_for_lengths(tmp_path):
    np.save(tmp_path / "a.npy", [[5.5, 0], [6, 1]])
    manifest = read_manifest(tmp_path / "a.npy", group_by=["2"])
    assert (manifest.lengths.tolist(), manifest.groups) == ([5.5, 6], [("0",), ("1",)])


def test_labels_in_another_encoding_are_not_merged(tmp_path):
    (tmp_path / "a.csv").write_bytes("length,word\n5,a\n6,père\n7,pére\n".encode("latin-1"))
    with pytest.raises(ManifestError, match=r"line 3.*Save the file as UTF-8"):
        read_manifest(tmp_path / "a.csv", group_by=["word"])
