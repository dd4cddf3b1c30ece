import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise.lengths.manifests import ManifestError, read_lengths, read_manifest

pytestmark = pytest.mark.usefixtures("any_block_size")

CLEAN = "id,duration,text\nu1,4.35,yes\nu2,12,no\nu3,1.125,stop\n"
SECONDS = [4.35, 12, 1.125]
SAME_AS_CLEAN = {
    "clean": CLEAN,
    "byte-order mark": "\ufeffduration,id\n4.35,u1\n12,u2\n1.125,u3\n",
    "crlf": CLEAN.replace("\n", "\r\n"),
    "no final newline": CLEAN.strip(),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'id,duration\nu1,"4,35"\nu2,12\nu3,"1,125"\n',
    "quoted numbers": '"id","duration"\n"u1","4.35"\n"u2","12"\n"u3","1.125"\n',
    "header case": CLEAN.replace("duration", " Duration (s) "),
    "blank rows": "\n" + CLEAN.replace("u2", "\n,,\n  \nu2") + "\n\n",
    "title": "Clip lengths, 2024\n\n" + CLEAN,
    "padded title": "Durations,,\nRows,3,\n,,\n" + CLEAN,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "repeated header": CLEAN.replace("u3", "id,duration,text\nu3"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "unnamed last column": "id,duration,\na,4.35,0\nb,12,1\nc,1.125,2\n",
    "short and long rows": "id,duration,text\nu1,4.35\nu2,12,no,,\nu3,1.125,stop\n",
    "quoted blank rows": CLEAN.replace("u2", '"","",""\nu2'),
    "spaces before quotes": 'text, duration\n"a, b", 4.35\n"c", "12"\nd, 1.125\n',
    "tabs and text over two lines": 'text\tduration\n"a\nb"\t4.35\nc\t12\n"d\te"\t1.125\n',
    "text over two lines": CLEAN.replace("no", '"no,\nu9,7,never"'),
    "stray quotes": 'text\tduration\n"yes\t4.35\n"No," he said\t12\nstop"\t1.125\n',
    "another encoding": CLEAN.replace("yes", "caf\xe9").encode("cp1252"),
    "one a line": "4.35\n12\n\n1.125\n",
    "one a line with a title": "Exported on Monday\n4.35\n12\n1.125\n",
    "one a line with decimal commas": "4,35\n12\n1,1250\n",
    "one named column": "duration\n4,35\n12,0\n1,125\n",
    "savetxt": "# length\n4.350e+00\n1.200e+01\n1.125e+00\n",
    "pandas series": ",0\n0,4.35\n1,12\n2,1.125\n",
    "id and length": "u1 4.35 \nu2  12 \nu3\t1.125 \n",
    "id and decimal comma": "u1 4,35\nu2 12,0\nu3 1,125\n",
    "segments": "u1 r1 0 4.35\nu2 r1 4.35 16.35\nu3 r2 0.1 1.225\n",
    "start and end": "id,start,end\nu1,0,4.35\nu2,4.35,16.35\nu3,0.1,1.225\n",
}


@pytest.mark.parametrize("form", SAME_AS_CLEAN)
def test_reads_like_the_clean_file(save, form):
    assert read_lengths(save("data.csv", SAME_AS_CLEAN[form])).tolist() == SECONDS


@pytest.mark.parametrize(
    ("name", "content", "lengths", "column", "unit"),
    [
        (
            "a.tsv",
            "clip\tduration[ms]\na.mp3\t6660\nb.mp3\t950\n",
            [6660, 950],
            "duration[ms]",
            "milliseconds",
        ),
        ("a.tsv", "/data/dev\n1/a.flac\t1920\n1/b.flac\t608\n", [1920, 608], "2", "samples"),
        ("a.csv.gz", ",file_path,length,label\n0,a.flac,52,\n1,b.flac,51,\n", [52, 51], "length", None),
        ("utt2dur", "101 3\n102 4\n", [3, 4], "2", "seconds"),
        ("speech_shape", "utt1 64,76\nutt2 1200,80,2\nutt3 7\n", [64, 1200, 7], "2", None),
        ("text_shape.bpe", "101 12,5000\n102 9,5000\n", [12, 9], "2", None),
        ("train.scp", "utt1 64,256\nutt2\xa0120,256\n", [64, 120], "2", None),
        ("utt2num_samples", "a 16000\nb 8000\n", [16000, 8000], "2", "samples"),
        ("lengths.csv", "a.wav,3\nb.wav,4\n", [3, 4], "2", None),
        ("segments", "a r 1 3\nb r 3 8\n", [2, 5], "4 - 3", "seconds"),
        ("a.csv", 'id,numTokens\na,"1,234"\nb,56\n', [1234, 56], "numTokens", "tokens"),
        ("a.csv", "id;frames\na;1.234\nb;56\nc;7.001\n", [1234, 56, 7001], "frames", "frames"),
        ("a.csv", "id;length\na;1.234\nb;1.000.000\n", [1234, 1_000_000], "length", None),
        ("a.csv", "id;length\na;1,234\nb;5,678\n", [1.234, 5.678], "length", None),
        ("a.csv", "text,length\na,1\nb,2\nc,4\nsum,9\n", [1, 2, 4, 9], "length", None),
    ],
)
def test_says_what_it_read(save, name, content, lengths, column, unit):
    manifest = read_manifest(save(name, content))
    assert (manifest.lengths.tolist(), manifest.columns, manifest.units) == (lengths, (column,), (unit,))


@pytest.mark.parametrize("column", [["tgt_len", "SRC LEN"], "tgt_len,src_len"])
def test_two_columns_come_in_the_order_asked_for(save, column):
    path = save("a.csv", "src_len,tgt_len\n1,2\n3,4\n5,6\n")
    assert read_lengths(path, column).tolist() == [[2, 1], [4, 3], [6, 5]]


def test_columns_without_a_header_are_numbered_from_one(save):
    assert read_lengths(save("a.txt", "1,20\n3,40\n"), [1, 2]).tolist() == [[1, 20], [3, 40]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("12", ""), "line 3: column 'duration' has no value"),
        (CLEAN.replace("4.35", "too few frames"), "line 2: .* holds 'too few frames'"),
        (CLEAN.replace("1.125", "nan"), "line 4: .* holds '?nan"),
        (CLEAN.replace("1.125", "-1"), "line 4: .* holds '?-1"),
        (CLEAN.replace("1.125", "1e999"), "line 4: .* holds ('1e999'|inf)"),
        (CLEAN.replace("1.125", "1,125"), "line 4: the row has 4 fields where 3"),
        (CLEAN.replace("yes", '"y\ne\ns"').replace("1.125", "x"), "line 6: .* holds 'x'"),
        (CLEAN.replace("no", '"no'), "line 3: a quote opens here"),
        ("id\tduration\na\t\nb\t\n", "line 2: column 'duration' has no value"),
        ('length\n1\n""\n3\n', "line 3: .* has no value"),
        ("N/A\n2\n3\n", "line 1: .* holds 'N/A'"),
        ("#DIV/0!\n2\n3\n", "line 1: .* holds '#DIV/0!'"),
        ("4 seconds\n2\n3\n", "line 1: .* holds '4 seconds'"),
        ("u1\nu2 3.5\nu3 4\n", "line 1: .* has no value"),
        ("3fa9c\nb77e1 3.5\n0d1e2 4\n", "line 1: .* has no value"),
        ("u1 broken\nu2 3.5\nu3 4\n", "line 1: .* holds 'broken'"),
        ("/data\nx/first.flac\t\n1/b.flac\t6\n1/c.flac\t6\n", "line 2: .* has no value"),
        ("id,start,end\na,0,1\nb,2,1\n", "line 3: the end, 1, is before the start"),
        ('id,length\na,"1,234"\nb,56\n', "line 2: '1,234' .* could be 1234 or 1.234"),
        (CLEAN + "Total,17.475,\n", "'Total,17.475,', equals the sum of the others"),
        ("text,length\na,3\nb,4\nthe sum of it,7\n", "could be a total or an example"),
        ("u1 64,76\nu2 30,80\n", "could be a number or the shape of an array"),
        ("4,35\n5,5\n", "could be one number or two columns"),
        ("duration,num_frames\n1.5,150\n", "several columns .* 'duration', 'num_frames'.*--column"),
        ("text,label\nyes,1\nno,0\n", "no column is named like a length.*'label'"),
        ("id,text\na,yes\nb,no\n", "no column holds numbers.*compute_lengths"),
        ("id,duration\n", "holds no examples"),
        ("\n\n", "holds no examples"),
        (CLEAN.encode("utf-16"), "UTF-16"),
    ],
)
def test_doubt_is_an_error_with_file_and_line(save, content, message):
    with pytest.raises(ManifestError, match=rf"data\.csv.*{message}"):
        read_lengths(save("data.csv", content))


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("train.txt", "a.wav|3|Good morning.\nb.wav|17|Good night.\n", 2),
        ("train.txt", "a.wav|3\nb.wav|17\n", 2),
        ("train.txt", "cats/a.jpg 3\ndogs/b.jpg 17\n", 2),
        ("train.tsv", "a fine film\t3\nnot so good\t17\n", 2),
        ("train.csv", "3,good\n17,bad\n", 1),
        ("utt2spk", "u1 3\nu2 17\n", 2),
    ],
)
def test_an_unnamed_number_in_an_unknown_format_is_read_only_when_asked_for(save, name, content, column):
    with pytest.raises(ManifestError, match=f"may be a label.*--column '{column}'"):
        read_lengths(save(name, content))
    assert read_lengths(save(name, content), column).tolist() == [3, 17]


@settings(max_examples=40)
@given(
    rows=st.lists(st.tuples(st.text('ab ,;\t"\n', max_size=8), st.integers(0, 5000)), min_size=1),
    delimiter=st.sampled_from(",;"),
)
def test_any_text_that_the_csv_module_writes_leaves_the_lengths_alone(save, rows, delimiter):
    text = io.StringIO()
    lines = [("text", "length", "again"), *((words, length, words) for words, length in rows)]
    csv.writer(text, delimiter=delimiter).writerows(lines)
    assert read_lengths(save("a.csv", text.getvalue())).tolist() == [length for _, length in rows]
