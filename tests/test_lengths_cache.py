import contextlib
import dataclasses
import functools
import io
import operator
import os
import random
import re
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from rankwise.lengths.cache import compute_lengths
from rankwise.lengths.fingerprint import Fingerprint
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


def imports_inside(path):
    import os

    return os.stat(path).st_size


@pytest.mark.parametrize(
    "length",
    [
        lambda path: os.path.getsize(path),
        lambda path: len(np.load(path)),
        lambda path: len(Path(path).read_text()),
        lambda path: random.randint(1, 9),
        imports_inside,
        os.path.getsize,
        torch.load,
    ],
)
def test_what_reads_outside_memory_needs_a_key(cached, length):
    with pytest.raises(ValueError, match="Pass a key"):
        cached(["a.npy"], length)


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
    return lengths.tolist(), shown.getvalue().count("100/100"), Fingerprint(*with_tokenizer(1)).digest


@pytest.mark.parametrize("init", [True, False], ids=["in a group", "before the group"])
def test_ranks_compute_once_and_show_it_once(corpus, tmp_path, init):
    lengths, bars, digests = zip(*run_ranks(call_on_rank, 3, corpus, tmp_path, init=init), strict=True)
    assert lengths == (WORDS,) * 3
    assert bars == (1, 0, 0)
    assert (tmp_path / "log").read_text().split().count("1") == 1  # example 1 is not spot-checked
    assert set(digests) == {Fingerprint(*with_tokenizer(1)).digest}
