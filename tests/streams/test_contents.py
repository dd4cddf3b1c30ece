import threading
import uuid

import numpy as np
import pytest
import torch

from rankwise import PositionError
from rankwise.sources.contents import describe
from tests.streams.sources import resumed, saved, shard_loader, take
from tests.toy import ids_in


class Holder:
    def __init__(self, value):
        self.value, self.lock, self.function, self.itself = value, threading.Lock(), lambda: None, self


KINDS = [
    lambda value: torch.full((3,), value, dtype=torch.bfloat16),
    lambda value: torch.nn.Parameter(torch.tensor(float(value))),
    lambda value: {"view": np.arange(value, 99)[:9:2], "empty": torch.zeros(0, 2), "tags": {"a", str(value)}},
    Holder,
]


@pytest.mark.parametrize("make", KINDS)
def test_a_fingerprint_follows_the_contents_alone(make):
    first, again, other = (describe(make(value))[0] for value in (1, 1, 2))
    assert first == again != other


def test_equal_strings_count_alike_whether_or_not_they_are_one_object():
    word = "a word"
    assert describe([word, word]) == describe([word, " ".join(word.split())])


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
