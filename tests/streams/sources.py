"""Streams whose examples say who they are."""

import io
import itertools

import torch
import torch.distributed as dist

from rankwise import Shards, StreamBucketLoader
from tests.toy import collate, example


def length_of(index):
    return index * 7919 % 20 + 1


def measure(item):
    return len(item["tokens"])


def ids_only(examples):
    return {"id": [item["id"] for item in examples]}


class Stream(torch.utils.data.IterableDataset):
    """With `counts`, rank r has that many examples of its own, split among its workers."""

    def __init__(self, count=0, counts=None, fail_at=None):
        self.count, self.counts, self.fail_at, self.made = count, counts, fail_at, 0

    def indices(self):
        if self.counts is None:
            return range(self.count)
        rank, info = dist.get_rank() if dist.is_initialized() else 0, torch.utils.data.get_worker_info()
        own = range(sum(self.counts[:rank]), sum(self.counts[: rank + 1]))
        return own[info.id :: info.num_workers] if info else own

    def make(self, index):
        if index == self.fail_at:
            raise OSError("bad shard")
        self.made += 1
        return example(index, length_of(index))

    def __iter__(self):
        return map(self.make, self.indices())


class Stateful(Stream):
    place = 0

    def __iter__(self):
        for index in self.indices()[self.place :]:
            self.place += 1
            yield self.make(index)
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def stream_loader(dataset, **options):
    sharded = getattr(dataset, "counts", None) is not None
    defaults = {"length": measure, "max_tokens": 60, "sharded": sharded, "buffer_size": 32, "collate_fn": collate}
    return StreamBucketLoader(dataset, **defaults | options)


def take(loader, steps=None):
    """The ids of each step, none for a filler."""
    taken = []
    for batch in loader:
        taken.append([] if loader.filler else torch.as_tensor(batch["id"]).tolist())
        if len(taken) == steps:
            break
    return taken


def saved(loader):
    file = io.BytesIO()
    torch.save(loader.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def resumed(loader, state):
    if state is not None:
        loader.load_state_dict(state)
    return loader


def shards_of(sizes, first=0):
    """Shards whose examples are consecutive numbers."""
    starts = list(itertools.accumulate(sizes, initial=first))
    return Shards([range(start, stop) for start, stop in itertools.pairwise(starts)], iter)


def as_batch(indices):
    return {"id": list(indices)}


def shard_loader(dataset, **options):
    """For examples that are numbers."""
    defaults = {"length": length_of, "max_tokens": 60, "buffer_size": 32, "collate_fn": as_batch}
    return StreamBucketLoader(dataset, **defaults | options)
