import collections
import contextlib
import dataclasses
import functools
import importlib
import io
import operator
import os
import random
import re
import sqlite3
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

from rankwise.lengths.cache import compute_lengths
from rankwise.lengths.fingerprint import fingerprint
from tests.ranks import run_ranks

TEXTS = ["a b c", "a", "b b", "c a b a"] * 25
WORDS = [3, 1, 2, 4] * 25
EXTRA = 0


def count_words(text):
    return len(text.split()) + EXTRA


class Texts(torch.utils.data.Dataset):
    repeat = 1

    def __init__(self, texts):
        self.texts = texts

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        return self.clean(self.texts[index])

    def clean(self, text):
        return text * self.repeat


class Files:
    """Reads a file for each example, and notes each read in `log`."""

    def __init__(self, folder, log=os.devnull):
        self.folder, self.log = folder, log

    def __len__(self):
        return 100

    def __getitem__(self, index):
        with open(self.log, "a") as log:
            print(index, file=log)
        return (self.folder / f"{index}.txt").read_text()


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "corpus").mkdir()
    for index, text in enumerate(TEXTS):
        (tmp_path / "corpus" / f"{index}.txt").write_text(text)
    return tmp_path / "corpus"


@pytest.fixture
def cached(tmp_path):
    def call(dataset, length, **options):
        return compute_lengths(dataset, length, cache=tmp_path / "cache", num_workers=0, **options).tolist()

    return call


def tokenizer(*merged):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    vocabulary = {token: at for at, token in enumerate(["a", "b", "c", " ", *map("".join, merged)])}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(vocabulary, list(merged))))


def test_workers_share_the_work_and_keep_the_order():
    sides = compute_lengths(TEXTS, lambda text: (count_words(text), os.getpid()), num_workers=2)
    assert sides[:, 0].tolist() == WORDS
    assert len(set(sides[:, 1]) - {os.getpid()}) == 2


def test_tensors_and_fractions_are_lengths_and_the_global_seed_is_left_alone():
    state = torch.get_rng_state()
    assert compute_lengths([1, 2], lambda n: torch.tensor(n) / 2, num_workers=0).tolist() == [0.5, 1]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("dataset", "length", "message"),
    [
        (TEXTS, lambda text: 1 / (len(text) - 1), "example 1 failed with ZeroDivisionError"),
        (TEXTS, str.split, r"returned \['a', 'b', 'c'\] for example 0"),
        (TEXTS, lambda text: float("nan"), "returned nan for example 0"),
        (TEXTS, lambda text: 1 if text == "a" else (1, 2), "one number for some examples and two"),
        (TEXTS, "length", "not a function"),
        (iter(TEXTS), len, "StreamBucketLoader"),
        ([], len, "empty"),
    ],
)
def test_bad_input_names_the_example_or_the_fix(dataset, length, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        compute_lengths(dataset, length, num_workers=0)


def test_an_equal_dataset_is_read_from_the_cache(cached, capsys):
    assert cached(Texts(TEXTS), count_words) == WORDS
    assert "100/100" in capsys.readouterr().out
    again = Texts([" ".join(text.split()) for text in TEXTS])
    again.rank = 3  # nothing reads it
    assert cached(again, count_words) == WORDS
    assert capsys.readouterr().out == ""


def test_any_change_to_the_data_or_the_code_is_noticed(cached, monkeypatch):
    assert cached(Texts(TEXTS), count_words) == WORDS
    assert cached(Texts([*TEXTS[:41], "a a", *TEXTS[42:]]), count_words)[41] == 2
    assert cached(Texts(TEXTS), lambda text: len(text))[0] == 5
    assert cached(Texts(TEXTS), lambda text: len(text) + 1)[0] == 6
    monkeypatch.setitem(globals(), "EXTRA", 10)
    assert cached(Texts(TEXTS), count_words)[0] == 13
    monkeypatch.setattr(Texts, "repeat", 2)
    assert cached(Texts(TEXTS), count_words)[0] == 15
    monkeypatch.setattr(Texts, "clean", lambda self, text: "a")
    assert cached(Texts(TEXTS), count_words)[0] == 11


@dataclasses.dataclass
class Clip:
    frames: int


class Slotted:
    __slots__ = ("frames",)

    def __init__(self, frames):
        self.frames = frames


def arrow_dataset(n):
    import datasets

    return datasets.Dataset.from_dict({"text": ["a" * n]})


def with_data_frame(n):
    frame = arrow_dataset(n).to_pandas()
    return range(1), lambda index: len(frame.iloc[index].text)


def with_tokenizer(n):
    encode = tokenizer(*[("a", "a")] * (2 - n))
    return ["aa"], lambda text: len(encode(text)["input_ids"])


def with_pattern(n):
    pattern = re.compile("a+" if n == 1 else "a")
    return ["aa"], lambda text: len(pattern.findall(text))


def with_cached_function(n):
    inner = functools.lru_cache(lambda _: n)
    return [0], lambda row: inner(row)


SOURCES = {
    "closure": lambda n: ([0], lambda _: n),
    "default": lambda n: ([0], lambda _, n=n: n),
    "partial": lambda n: ([9], functools.partial(min, n)),
    "bound builtin": lambda n: (["a"], {"a": n}.get),
    "cached function": with_cached_function,
    "pattern": with_pattern,
    "set": lambda n: ([set("ab"[:n])], len),
    "shape": lambda n: ([np.zeros((n, 2 // n))], len),
    "tensors": lambda n: (torch.utils.data.TensorDataset(torch.tensor([n])), lambda row: row[0]),
    "subset": lambda n: (torch.utils.data.Subset([0, 1, 2], [n]), int),
    "dataclass": lambda n: ([Clip(n)], lambda clip: clip.frames),
    "slots": lambda n: ([Slotted(n)], operator.attrgetter("frames")),
    "arrow": lambda n: (arrow_dataset(n), lambda row: len(row["text"])),
    "arrow column": lambda n: (arrow_dataset(n)["text"], len),
    "data frame": with_data_frame,
    "tokenizer": with_tokenizer,
}


@pytest.mark.parametrize("source", SOURCES)
def test_what_is_in_memory_needs_no_key_and_is_never_stale(cached, tmp_path, source):
    assert [cached(*SOURCES[source](n)) for n in (1, 2, 1)] == [[1], [2], [1]]
    assert len(list(tmp_path.glob("cache/*.npy"))) == 2


class LoadsLate(Files):
    def __getitem__(self, index):
        if not hasattr(self, "text"):
            self.text = (self.folder / "0.txt").read_text()
        return self.text


def read_outside_python(name):
    import pyarrow

    return len(pyarrow.OSFile(f"{name}.txt").read())


FROM_FILES = {
    "a file each": lambda folder: (Files(folder), len),
    "one file, on first use": lambda folder: (LoadsLate(folder), len),
    "sizes": lambda folder: (sorted(folder.iterdir()), os.path.getsize),
    "a library": lambda folder: ([str(folder / str(index)) for index in range(100)], read_outside_python),
    "a connection": lambda folder: (Texts([sqlite3.connect(":memory:")]), id),
}


@pytest.mark.parametrize("source", FROM_FILES)
def test_what_the_hash_cannot_see_needs_a_key(cached, corpus, source):
    if source == "a library" and not os.path.exists("/proc/thread-self/io"):
        pytest.skip("this system does not count reads")
    with pytest.raises(ValueError, match="Pass a key"):
        cached(*FROM_FILES[source](corpus))


def test_a_memory_map_counts_by_its_file_and_its_part(cached, tmp_path):
    np.save(tmp_path / "sizes.npy", np.ones(200, int))
    sizes = np.load(tmp_path / "sizes.npy", mmap_mode="r")
    assert fingerprint(sizes[:100]) != fingerprint(sizes[100:])
    assert cached(sizes, int) == [1] * 200
    np.save(tmp_path / "sizes.npy", 1 + (np.arange(200) == 41))
    os.utime(tmp_path / "sizes.npy", (0, 0))
    assert cached(np.load(tmp_path / "sizes.npy", mmap_mode="r"), int)[41] == 2


MODULE = """
class Example:
    def __init__(self, text):
        self.input = {}

class Examples(list):
    def __getitem__(self, index):
        return Example(super().__getitem__(index))
"""


def test_an_edit_to_a_constructor_is_noticed_even_if_it_changes_one_example(cached, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    texts = ["aa"] * 41 + ["bb"] + ["aa"] * 958
    for source, expected in [("text", 2), ("text.replace('bb', 'b')", 1)]:
        (tmp_path / "my_examples.py").write_text(MODULE.format(source))
        examples = importlib.import_module("my_examples").Examples(texts)
        assert cached(examples, lambda row: len(row.input))[41] == expected
        del sys.modules["my_examples"]


def test_the_sample_includes_the_longest_example(cached, monkeypatch):
    sizes = [5] * 41 + [90] + [5] * 958
    for cap in (100, 50):
        monkeypatch.setenv("LENGTH_CAP", str(cap))
        assert max(cached(sizes, lambda size: min(size, int(os.environ["LENGTH_CAP"])))) == min(cap, 90)


SCRIPT = """
import argparse, dataclasses, enum, os, random, torch
from rankwise.lengths.fingerprint import fingerprint

Kind = enum.Enum("Kind", "SHORT LONG")
arguments = argparse.Namespace(cap=9, local_rank=int(os.environ["PYTHONHASHSEED"]))

@dataclasses.dataclass
class Row:
    text: str
    kind: Kind

class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.rows, self.weights = [Row("a b", Kind.LONG)], torch.ones(3)
        self.stop_words, self.random = set("abcdefgh"), random.Random()

print(fingerprint(Rows(), lambda row: min(arguments.cap, len(row.text)) + (row.text in {"x", "y", "z"})))
"""


@pytest.mark.slow
def test_the_hash_is_the_same_in_every_run_and_rank_of_a_script():
    def run(seed):
        script = "\n" * seed + SCRIPT
        return subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": str(seed)})

    assert run(1) == run(2)


def test_using_a_tokenizer_does_not_change_its_hash():
    encode = tokenizer()
    unused = fingerprint(encode)
    encode("a b c", truncation=True, max_length=2)
    assert fingerprint(encode) == unused
    encode.add_tokens(["a b"])
    assert fingerprint(encode) != unused


def test_a_path_as_key_follows_its_files(cached, corpus):
    assert cached(Files(corpus), count_words, key=corpus) == WORDS
    (corpus / "41.txt").write_text("a a a a a")
    assert cached(Files(corpus), count_words, key=corpus)[41] == 5


def test_a_cache_inside_the_keys_folder_does_not_spoil_the_key(corpus):
    for _ in range(2):
        compute_lengths(Files(corpus), count_words, cache=corpus, key=corpus, num_workers=0)
    assert len(list(corpus.glob("*.npy"))) == 1


def test_a_forgotten_key_is_caught_when_most_examples_changed(cached, corpus):
    assert cached(Files(corpus), count_words, key="v1") == WORDS
    for path in corpus.iterdir():
        path.write_text("a")
    assert cached(Files(corpus), count_words, key="v1") == [1] * 100


def test_random_lengths_are_not_cached(cached):
    with pytest.raises(ValueError, match="different results"):
        cached(TEXTS, lambda _: random.random(), key="v1")


def test_a_damaged_entry_is_computed_again(cached, tmp_path):
    cached(TEXTS, count_words)
    (entry,) = tmp_path.glob("cache/*.npy")
    for damaged in (entry.read_bytes()[:-8], b""):
        entry.write_bytes(damaged)
        assert cached(TEXTS, count_words) == WORDS


def test_a_failed_run_leaves_nothing_that_blocks_or_misleads_the_next(cached, corpus):
    (corpus / "41.txt").unlink()
    with pytest.raises(RuntimeError, match="example 41"):
        cached(Files(corpus), count_words, key="v1")
    (corpus / "41.txt").write_text(TEXTS[41])
    assert cached(Files(corpus), count_words, key="v1") == WORDS


def slowly(text):
    time.sleep(0.01)
    return count_words(text)


def call_on_rank(corpus, folder):
    # Rank 0 comes late, so that it shows the progress of another rank's work.
    while os.environ["RANK"] == "0" and not (folder / "log").exists():
        time.sleep(0.01)
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        dataset = Files(corpus, str(folder / "log"))
        lengths = compute_lengths(dataset, slowly, cache=folder / "cache", key=corpus, num_workers=1)
    return lengths.tolist(), shown.getvalue().count("100/100"), fingerprint(with_tokenizer(1)).digest


@pytest.mark.parametrize("init", [True, False], ids=["in a group", "before the group"])
def test_ranks_compute_once_and_show_it_once(corpus, tmp_path, init):
    lengths, bars, digests = zip(*run_ranks(call_on_rank, 3, corpus, tmp_path, init=init), strict=True)
    assert lengths == (WORDS,) * 3
    assert bars == (1, 0, 0)
    reads = collections.Counter((tmp_path / "log").read_text().split())
    assert list(reads.values()).count(1) > 60  # all but the sample, which every rank measures
    assert set(digests) == {fingerprint(with_tokenizer(1)).digest}
