import threading
import tracemalloc
import uuid
from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch

from rankwise import PackCollator, PadCollator, PositionError, Shards, StreamBucketLoader
from rankwise.sources.contents import describe, describe_example
from rankwise.sources.holding import compact
from tests.streams.sources import resumed, saved, shard_loader, take
from tests.toy import ids_in


class Holder:
    def __init__(self, value):
        self.value, self.lock, self.function, self.itself = value, threading.Lock(), lambda: None, self


@dataclass
class Utterance:
    name: str
    parts: list = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Slotted:
    name: str
    value: int


def with_attribute(value):
    utterance = Utterance("a")
    utterance.undeclared = value
    return utterance


def inside_itself(value):
    utterance = Utterance(str(value))
    utterance.parts.append(utterance)
    return utterance


def in_the_middle(value, make):
    return make([*range(5000), value, *range(5000)])


Pair = namedtuple("Pair", "source target")
KINDS = [
    lambda value: torch.full((3,), value, dtype=torch.bfloat16),
    lambda value: torch.nn.Parameter(torch.tensor(float(value))),
    lambda value: {"view": np.arange(value, 99)[:9:2], "empty": torch.zeros(0, 2), "tags": {"a", str(value)}},
    Holder,
    lambda value: {"holder": Holder(value)},
    lambda value: Utterance("a", [Utterance("b", [value])]),
    lambda value: Slotted("a", value),
    with_attribute,
    inside_itself,
    lambda value: Pair("a", np.float32(value)),
    lambda value: UserDict(ids=[value]),
    lambda value: OrderedDict(path=Path(str(value))),
    lambda value: [2**70 + value],
    lambda value: "\ud800" * value,
    lambda value: {"shape": np.zeros((value, 2 // value))},
    lambda value: {"masked": np.ma.array([0, 0], mask=[False, value == 1])},
    lambda value: {"input_ids": in_the_middle(value, list)},
    lambda value: ("a", in_the_middle(value, torch.tensor)),
    lambda value: in_the_middle(value, np.array),
]


@pytest.mark.parametrize("fingerprint", [describe, lambda example: describe_example(compact(example))])
@pytest.mark.parametrize("make", KINDS)
def test_a_fingerprint_follows_the_contents_alone(make, fingerprint):
    first, again, other = (fingerprint(make(value))[0] for value in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("fingerprint", [describe, describe_example])
def test_accidents_of_a_process_do_not_count(fingerprint):
    word, looked_at = "a word", Utterance("a")
    vars(looked_at)  # which changes how Python holds its attributes
    assert fingerprint([word, word]) == fingerprint([word, " ".join(word.split())])
    assert fingerprint(looked_at) == fingerprint(Utterance("a"))
    assert fingerprint({"txt": word, "__url__": "/a/0.tar"}) == fingerprint({"txt": word, "__url__": "/b/0.tar"})


def test_the_fingerprints_in_checkpoints_stay_as_they_are():
    example = {"id": 7, "audio": bytes(100_000), "ids": list(range(20)), "x": torch.ones(3), "u": Utterance("a", [0.5])}
    assert describe(example)[0] == 791522596799667499  # from commit 10aec52
    assert describe_example(compact(example))[0] == 4015304937520334269


TOKENS = list(range(-100, 40))
WITH_LISTS = [
    {"input_ids": TOKENS, "short": [1, 2], "name": "a", "nested": {"ids": TOKENS}, "raw": b"1234"},
    {"large": [*TOKENS, 2**40], "mask": [True] * 20, "mixed": [*TOKENS, 0.5, None], "floats": [0.5] * 20},
    {"with_image": [*TOKENS, np.zeros((2, 2)), 7], "with_audio": [*TOKENS, torch.zeros(3)]},
    {"with_tensor": [*TOKENS, torch.tensor([5])], "with_array": [*TOKENS, np.array(5)]},
    {"with_byte": [1000, *range(20), np.uint8(5)]},
    (TOKENS, "a", []),
    TOKENS,
    Pair(TOKENS, TOKENS),
]


@pytest.mark.parametrize("workers", [0, 1])
def test_examples_with_lists_of_tokens_reach_the_collator_as_they_were_read(workers):
    loader = StreamBucketLoader(
        iter(WITH_LISTS), length=len, max_tokens=1000, sharded=False, collate_fn=list, num_workers=workers
    )
    found = {index: repr(each) for batch in loader for index, each in zip(loader.step.indices, batch, strict=True)}
    assert found == dict(enumerate(map(repr, WITH_LISTS)))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("collator", [PadCollator(), PadCollator(padding_side="left"), PackCollator()])
def test_our_collators_make_the_same_batches_of_a_buffers_tokens(collator, workers):
    rows = [{"input_ids": TOKENS[100:][:length], "labels": TOKENS[:length], "id": length} for length in range(1, 40)]
    options = {"max_tokens": 200, "packed": isinstance(collator, PackCollator), "num_workers": workers}
    loader = StreamBucketLoader(iter(rows), length=lambda row: row["id"], sharded=False, collate_fn=collator, **options)
    for batch in loader:
        torch.testing.assert_close(batch, collator([rows[index] for index in loader.step.indices]))


def test_a_buffer_of_token_lists_takes_about_the_bytes_that_it_is_allowed():
    def read(shard):
        return ({"input_ids": list(range(1000, 3000))} for _ in range(500))

    loader = StreamBucketLoader(
        Shards(range(4), read), length=len, batch_size=4, buffer_bytes=4_000_000, collate_fn=len
    )
    tracemalloc.start()
    try:
        assert sum(loader) == 2000
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * 4_000_000  # as Python's integers they would take ten times as much


def test_identify_lets_a_stream_with_a_random_field_resume():
    class Tagged:
        def __iter__(self):
            return ((index, uuid.uuid4()) for index in range(100))

    def run(**options):
        options |= {
            "sharded": False,
            "length": lambda _: 9,
            "collate_fn": lambda rows: {"id": [row[0] for row in rows]},
        }
        first = shard_loader(Tagged(), **options)
        return take(first, 8) + take(resumed(shard_loader(Tagged(), **options), saved(first)))

    assert ids_in(run(identify=lambda row: row[0])) == list(range(100))
    with pytest.raises(PositionError, match="identify="):
        run()
