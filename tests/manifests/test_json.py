import json

import pytest

from rankwise.lengths.manifests import ManifestError, read_lengths

pytestmark = pytest.mark.usefixtures("any_block_size")

SECONDS = [4.35, 12, 1.125] * 20
RECORDS = [{"id": at, "duration": value, "text": 'a "b"\n\u2028}'} for at, value in enumerate(SECONDS)]


def lines(records, **options):
    return "".join(json.dumps(record, ensure_ascii=False, **options) + "\n" for record in records)


def mixed_cut(seconds):
    tracks = [{"cut": {"duration": 1}, "offset": 0}, {"cut": {"duration": 1}, "offset": seconds - 1}]
    return {"tracks": [*tracks, {"cut": {"duration": 99}, "mute": True}]}


FORMS = {
    "lines": lines(RECORDS),
    "mark, crlf and blank lines": "\ufeff\r\n" + lines(RECORDS).replace("}\n", "}\r\n\r\n"),
    "strings": lines({"duration": str(value)} for value in SECONDS),
    "some strings": lines({"duration": value if at % 7 else str(value)} for at, value in enumerate(SECONDS)),
    "changing case": lines({"duration" if at % 7 else "Duration": value} for at, value in enumerate(SECONDS)),
    "other fields change type": lines({"duration": n, "x": [n] if n == 12 else float("nan")} for n in SECONDS),
    "nested durations too": lines({"features": {"duration": 1}, "duration": value} for value in SECONDS),
    "nested only": lines({"audio": {"duration": value}} for value in SECONDS),
    "mixed cuts": lines(mixed_cut(value) if value > 4 else {"duration": value} for value in SECONDS),
    "raw tabs and cut emoji": "".join(f'{{"text": "a\tb \\ud83d", "duration": {n}}}\n' for n in SECONDS),
    "joined files with marks": "".join("\ufeff" + lines([record]) for record in RECORDS),
    "array with NaN": json.dumps([{"duration": value, "snr": float("nan")} for value in SECONDS]),
    "indented records": lines(RECORDS, indent=2),
    "array": json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=2),
    "numbers": json.dumps(SECONDS),
    "keyed records": json.dumps({f"u{record['id']}": record for record in RECORDS}),
    "keyed numbers": json.dumps({str(at): value for at, value in enumerate(SECONDS)}),
    "wrapped": json.dumps({"length": 60, "info": {"a": 1}, "data": RECORDS, "tags": ["a"]}),
    "columns": json.dumps({"text": ["a"] * 60, "id": list(range(60)), "duration": SECONDS}),
    "pandas columns": json.dumps({"text": {"0": "a"}, "duration": dict(enumerate(SECONDS))}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_shape_of_json_reads_alike(save, form):
    assert read_lengths(save("data.json.gz", FORMS[form])).tolist() == SECONDS


@pytest.mark.parametrize("name", ["one.json", "one.jsonl"])
def test_a_single_record_is_one_example(save, name):
    assert read_lengths(save(name, lines([{"id": 7, "duration": 2.5, "offset": 1}]))).tolist() == [2.5]


def test_a_list_counts_its_items(save):
    path = save("a.jsonl", lines({"input_ids": [7] * n, "labels": [1] * (n + 1)} for n in (3, 1, 4)))
    assert read_lengths(path).tolist() == [3, 1, 4]
    assert read_lengths(path, ["input_ids", "labels"]).tolist() == [[3, 4], [1, 2], [4, 5]]


def test_two_nested_columns(save):
    path = save("a.jsonl", lines({"n": {"src": n, "tgt": 2 * n}} for n in (1, 2, 3)))
    assert read_lengths(path, ["n.src", "n.tgt"]).tolist() == [[1, 2], [2, 4], [3, 6]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a"}', "has no value"),
        ('{"duration": null}', "has no value"),
        ("null", "has no value"),
        ('{"duration": true}', "holds True"),
        ('{"duration": NaN}', "has no value"),
        ('{"duration": -2}', "holds -2"),
        ('{"duration": "\\u001b[2J"}', r"holds '\\x1b\[2J'"),
        ('{"duration": 1,, }', "not valid JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_record_is_an_error_with_its_line(save, line, message):
    records = [*lines(RECORDS * 2).split("\n")[:-1], line, '{"duration": 1}']
    for name, text in [("a.jsonl", "\n".join(records)), ("a.json", "[" + ",\n".join(records) + "]")]:
        with pytest.raises(ManifestError, match=f"{name}, line 121: .*{message}"):
            read_lengths(save(name, text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(RECORDS)[:-1], "line 1: this is not valid JSON"),
        ("// exported\n" + json.dumps(RECORDS), "line 1: this is not valid JSON"),
        (json.dumps({"train": RECORDS, "valid": RECORDS}), "both 'train' and 'valid'"),
        ("[" * 5000, "not valid JSON"),
        ('{"id": [1, 2], "speaker": [3, 4]}', "no column is named like a length"),
        ('[["a", 1], ["b", 2]]', "no column is named like a length"),
        ("[]", "holds no examples"),
    ],
    ids=["cut short", "comment", "two splits", "too deep", "other columns", "pairs", "empty"],
)
def test_a_bad_document_names_the_cause(save, text, message):
    with pytest.raises(ManifestError, match=message):
        read_lengths(save("a.json", text))
