import io
import json
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from rankwise.lengths.manifests import ManifestError, read_lengths, read_manifest, reader, text


def npy(values):
    file = io.BytesIO()
    np.save(file, values)
    return file.getvalue()


def parquet_of(**columns):
    file = io.BytesIO()
    parquet.write_table(pa.table(columns), file, row_group_size=2)
    return file.getvalue()


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize(
    "content",
    [
        npy(np.array([3, 1, 4], np.uint16)),
        npy(np.array([[3], [1], [4]], np.float32)),
        parquet_of(text=["a", "b", "c"], Length=pa.array([3, 1, 4], pa.int16())),
        parquet_of(num_tokens=["3", " 1", "4"]),
        parquet_of(input_ids=[[1, 1, 1], [1], [1, 1, 1, 1]]),
        parquet_of(audio=[{"path": "a", "duration": n} for n in (3, 1, 4)]),
    ],
    ids=["npy", "npy column", "parquet", "strings", "lists", "nested"],
)
def test_binary_formats_are_known_by_content(save, content, suffix):
    lengths = read_lengths(save("data" + suffix, content))
    assert (lengths.tolist(), lengths.dtype) == ([3, 1, 4], np.int64)


def test_an_array_of_pairs_keeps_both_sides_unless_one_is_named(save):
    path = save("a.npy", npy([[1, 2], [3, 4]]))
    assert read_lengths(path).tolist() == [[1, 2], [3, 4]]
    assert read_lengths(path, 2).tolist() == [2, 4]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.npy", npy([1, np.nan]), "index 1: .* holds nan"),
        ("a.npy", npy([1, 2])[:-3], "cannot be read as .npy"),
        ("a.npy", npy(np.array([{}])), "cannot be read as .npy"),
        ("a.npy", npy(["a"]), "Save numbers"),
        ("a.npy", npy([[1, 2, 3]]), "'1', '2', '3'. Name one or more"),
        ("a.parquet", parquet_of(length=[1, 2, None]), "row 3: .* has no value"),
        ("a.parquet", parquet_of(length=[True]), "row 1: .* holds True"),
        ("a.parquet", parquet_of(length=[1, 2])[:-9], "cannot be read as Parquet"),
        ("a.csv", b"\x1f\x8b\x08\x00cut short", "damaged gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_binary_file_names_the_cause(save, name, content, message):
    with pytest.raises(ManifestError, match=f"{name}.*{message}"):
        read_lengths(save(name, content))


def test_files_are_joined_in_the_order_given(save):
    paths = [save("b.txt", "5\n6\n"), str(save("a.jsonl", '{"duration": 1.5}\n'))]
    assert read_lengths(iter(paths)).tolist() == [5, 6, 1.5]


def test_files_that_measure_different_things_are_not_joined(save):
    seconds = save("a.csv", "duration\n1.5\n")
    with pytest.raises(ManifestError, match=r"in seconds and .* in milliseconds"):
        read_lengths([seconds, save("b.csv", "duration_ms\n1500\n")])
    with pytest.raises(ManifestError, match="1 and 2 lengths an example"):
        read_lengths([seconds, save("c.npy", npy([[1, 2]]))])


def test_wrong_arguments_are_answered_with_the_right_ones(save, tmp_path):
    path = save("a.csv", "id,length\na,1\n")
    with pytest.raises(ManifestError, match=r"no column 'size'.*'id', 'length'"):
        read_lengths(path, "size")
    with pytest.raises(ManifestError, match="no column 'a'"):
        read_lengths(path, ["a", "b", "c"])
    with pytest.raises(ManifestError, match="is a folder"):
        read_lengths(tmp_path)
    with pytest.raises(ManifestError, match="no files"):
        read_lengths([])


def test_progress_adds_up_to_the_size_on_disk(save):
    path, steps = save("a.txt.gz", "12\n" * 1000), []
    read_manifest(path, on_read=steps.append)
    assert sum(steps) == path.stat().st_size


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_record_past_the_limit_is_refused(save, monkeypatch, name):
    monkeypatch.setattr(text, "MAX_RECORD", 1000)
    record = {"length": 1, "text": "a" * 1_000_000}
    with pytest.raises(ManifestError, match="a record is longer than"):
        read_lengths(save(name, json.dumps(record if name == "a.jsonl" else [record])))


def wide_file(name, width):
    records = [{"length": n, "text": "a" * width} for n in range(4000)]
    if name == "a.csv":
        return "length,text\n" + "".join(f"{one['length']},{one['text']}\n" for one in records)
    return json.dumps(records) if name == "a.json" else "\n".join(map(json.dumps, records))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "12 " * 100_000, "10,000 fields or more"),
        ("a.csv", "12," * 100_000, "10,000 fields or more"),
        ("a.csv.gz", "id,length\n" + ("a,1" + "," * 100_000 + "\n") * 20, "line 2: the row has 100002 fields"),
        ("a.csv.gz", "id,length\na,1\n" + "\n" * 5_000_000, "unpacks to over 200 times its size"),
    ],
    ids=["spaces", "commas", "wide rows", "blank rows"],
)
def test_a_file_past_a_limit_is_refused(save, monkeypatch, name, content, message):
    monkeypatch.setattr(reader, "_ALWAYS_UNPACKED", 4_000_000)
    with pytest.raises(ManifestError, match=message):
        read_lengths(save(name, content))


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.jsonl"])
def test_memory_does_not_grow_with_the_text(save, monkeypatch, name):
    monkeypatch.setattr(text, "BLOCK_SIZE", 1 << 18)
    peaks = []
    for width in (500, 5000):
        path = save(name, wide_file(name, width))
        tracemalloc.start()
        lengths = read_lengths(path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert lengths.tolist() == list(range(4000))
    assert peaks[1] < peaks[0] + 2_000_000  # the text grew by 18 MB
