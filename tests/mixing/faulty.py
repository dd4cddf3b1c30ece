"""The toy task, with some examples that cannot be read."""

from functools import partial

from rankwise import BucketLoader
from tests.toy import Sequences, collate, lengths_of

LENGTHS = [40, 40, 40, *lengths_of(37).tolist()]


class Faulty(Sequences):
    def __init__(self, bad, gives_none=False):
        super().__init__(LENGTHS)
        self.bad, self.gives_none = set(bad), gives_none

    def __getitem__(self, index):
        if index not in self.bad:
            return super().__getitem__(index)
        if self.gives_none:
            return None
        raise OSError("corrupt file")


def _collate_without(bad, empty, examples):
    good = [example for example in examples if example is not None and example["id"] not in bad]
    return collate(good) if good else empty


def dropping(bad, empty=None):
    return partial(_collate_without, set(bad), empty)


def faulty_loader(bad, **options):
    return BucketLoader(Faulty(bad), LENGTHS, **{"max_tokens": 40, "collate_fn": collate, "seed": 0} | options)
