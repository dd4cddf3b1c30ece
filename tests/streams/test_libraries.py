"""The stream types that users bring, from the real libraries."""

import itertools
import random

import datasets
import lhotse
import pytest
import torch
import webdataset
from PIL import Image
from torchdata.stateful_dataloader import StatefulDataLoader

from rankwise import PositionError, Shards, StreamError
from tests.ranks import run_ranks
from tests.streams.sources import length_of, resumed, saved, shard_loader, take
from tests.toy import ids_in


def cut_ids(cuts):
    return {"id": [int(cut.id.partition("_")[0]) for cut in cuts]}


def lazy_cuts(folder, ids):
    path = folder / f"{ids.start}.jsonl.gz"
    lhotse.CutSet.from_cuts(lhotse.MonoCut(str(index), 0, length_of(index), 0) for index in ids).to_file(path)
    return lhotse.CutSet.from_jsonl_lazy(path)


CUT_SETS = {
    "shuffled": (lambda cuts, _: cuts.shuffle(), list(range(100))),
    "filtered": (lambda cuts, _: cuts.shuffle().filter(lambda cut: int(cut.id) % 2), list(range(1, 100, 2))),
    "repeated": (lambda cuts, _: cuts.shuffle().repeat(2), sorted([*range(100)] * 2)),
    "muxed": (lambda cuts, more: lhotse.CutSet.mux(cuts.shuffle(), more), list(range(140))),
}


@pytest.mark.parametrize("kind", CUT_SETS)
@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_lazy_cut_set_is_read_whole_reshuffled_and_resumed(tmp_path, kind, workers):
    change, expected = CUT_SETS[kind]

    def make():
        cuts = change(lazy_cuts(tmp_path, range(100)), lazy_cuts(tmp_path, range(100, 140)))
        return shard_loader(
            cuts, length=lambda cut: cut.duration, sharded=False, collate_fn=cut_ids, num_workers=workers
        )

    whole, first = make(), make()
    epochs = [take(whole), take(whole)]
    assert [ids_in(epoch) for epoch in epochs] == [expected] * 2
    assert ids_in(epochs[0][:5]) != ids_in(epochs[1][:5])
    take(first)
    assert take(first, 9) + take(resumed(make(), saved(first))) == epochs[1]


@pytest.fixture(scope="module")
def tars(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tars")
    for shard in range(8):
        with webdataset.TarWriter(str(folder / f"{shard}.tar")) as tar:
            for index in range(shard * 20, shard * 20 + 20):
                tar.write({"__key__": str(index), "txt": "same"})
    return sorted(map(str, folder.glob("*.tar")))


def tar_loader(dataset, **options):
    def keys(samples):
        return {"id": [int(sample["__key__"]) for sample in samples]}

    return shard_loader(dataset, **{"length": lambda _: 6, "collate_fn": keys, "sharded": True} | options)


@pytest.mark.parametrize(
    "workers",
    [
        {},
        *(
            pytest.param({"num_workers": 1, "persistent_workers": kept}, marks=pytest.mark.slow)
            for kept in (True, False)
        ),
    ],
)
def test_detshuffle_has_an_order_for_each_epoch_and_resumes_with_equal_lengths(tars, workers):
    def make():
        return tar_loader(webdataset.WebDataset(tars, shardshuffle=8, detshuffle=True, seed=1), **workers)

    whole, first = make(), make()
    epochs = [take(whole) for _ in range(3)]
    assert len({tuple(ids_in(epoch[:4])) for epoch in epochs}) == 3
    take(first)
    assert take(first, 7) + take(resumed(make(), saved(first))) == epochs[1]
    with torch.no_grad():
        evaluated = make()
        assert take(evaluated) == take(evaluated)


@pytest.mark.parametrize("kind", ["shuffle", "resampled"])
def test_webdataset_that_shuffles_by_the_clock_is_refused_for_that_reason(tars, kind):
    def make():
        return tar_loader(webdataset.WebDataset(tars, shardshuffle=False, resampled=kind == "resampled").shuffle(50))

    first = make()
    take(first, 7)
    with pytest.raises(PositionError, match="on the clock"):
        take(resumed(make(), saved(first)), 1)


@pytest.mark.slow
def test_workers_may_overlap_where_shards_are_drawn_with_replacement(tars):
    assert (
        len(take(tar_loader(webdataset.WebDataset(tars[:1], shardshuffle=False, resampled=True), num_workers=2), 9))
        == 9
    )


def rows(shuffled=True):
    stream = datasets.Dataset.from_dict({"id": range(200)}).to_iterable_dataset(num_shards=4)
    return stream.shuffle(seed=1, buffer_size=20) if shuffled else stream


def row_loader(dataset, **options):
    defaults = {"length": lambda _: 6, "sharded": False, "collate_fn": torch.utils.data.default_collate}
    return shard_loader(dataset, **defaults | options)


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [(0, 0), (1, 2), (0, 1), (2, 0)])
def test_a_shuffled_datasets_stream_resumes_or_names_the_workers(before, after):
    first = row_loader(rows(), num_workers=before)
    epoch = take(first)
    trained = take(first, 9)
    assert ids_in(trained) != ids_in(epoch[:9])
    second = resumed(row_loader(rows(), num_workers=after), saved(first))
    if bool(before) == bool(after):
        assert ids_in(trained + take(second)) == list(range(200))
    else:
        with pytest.raises(PositionError, match="Restore num_workers"):
            take(second)


@pytest.mark.slow
def test_libraries_do_not_split_a_shard_among_workers(tars):
    shards = Shards(tars, lambda path: webdataset.WebDataset([path], shardshuffle=False, nodesplitter=None))
    assert ids_in(take(tar_loader(shards, sharded=None, num_workers=2))) == list(range(160))
    stream = rows(shuffled=False)
    shards = Shards(range(4), lambda index: stream.shard(4, index))
    assert ids_in(take(row_loader(shards, sharded=None, num_workers=2))) == list(range(200))


class CountsEpochs(torch.utils.data.IterableDataset):
    """Its order follows from a count of passes that only its own state holds."""

    def __init__(self):
        self.passes, self.place = 0, 0

    def __iter__(self):
        for index in random.Random(self.passes).sample(range(100), 100)[self.place :]:
            self.place += 1
            yield index
        self.passes, self.place = self.passes + 1, 0

    def state_dict(self):
        return {"passes": self.passes, "place": self.place}

    def load_state_dict(self, state):
        self.passes, self.place = state["passes"], state["place"]


class StaysAtItsEnd(CountsEpochs):
    """It starts over at each `__iter__`, unless a state has just been loaded."""

    is_resumed = False

    def __iter__(self):
        if not self.is_resumed:
            self.passes, self.place = self.passes + 1, 0
        self.is_resumed = False
        for index in random.Random(self.passes).sample(range(100), 100)[self.place :]:
            self.place += 1
            yield index

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.is_resumed = self.place > 0


class WithStatefulIterator(torch.utils.data.IterableDataset):
    def __init__(self):
        self.made = 0

    def __iter__(self):
        return Counting(self)


class Counting:
    def __init__(self, dataset):
        self.dataset, self.place = dataset, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.place == 100:
            raise StopIteration
        self.place += 1
        self.dataset.made += 1
        return self.place - 1

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


@pytest.mark.parametrize("kind", [CountsEpochs, StaysAtItsEnd, WithStatefulIterator])
@pytest.mark.parametrize(
    "workers", [{}, pytest.param({"num_workers": 1, "persistent_workers": True}, marks=pytest.mark.slow)]
)
def test_stateful_datasets_go_through_their_epochs_as_under_torchdata(kind, workers):
    def make():
        return shard_loader(kind(), sharded=True, length=lambda _: 60, buffer_size=1, **workers)

    reference = StatefulDataLoader(kind(), batch_size=None, **workers)
    epochs = [[[index] for index in reference] for _ in range(3)]
    for steps in (70, 100):
        first = make()
        assert take(first) == epochs[0]
        before = take(first, steps)
        second = resumed(make(), saved(first))
        assert before + (take(second) if steps < 100 else []) == epochs[1]
        assert getattr(second.dataset, "made", 0) <= 31
        assert take(second) == epochs[2]
    with torch.no_grad():
        evaluated = make()
        assert [take(evaluated), take(evaluated, 3), take(evaluated)] == [epochs[0], epochs[0][:3], epochs[0]]


class Pictures(torch.utils.data.IterableDataset):
    def __init__(self, split, shuffled=False):
        self.split, self.shuffled = split, shuffled

    def __iter__(self):
        indices = list(range(120))[torch.distributed.get_rank() :: 2] if self.split else list(range(120))
        if self.shuffled:
            random.SystemRandom().shuffle(indices)
        return ({"id": index, "image": Image.new("L", (4, 4), index), "tags": {"a", "b"}} for index in indices)


def _overlaps():
    def run(dataset, **options):
        return take(row_loader(dataset, collate_fn=lambda rows: {"id": [row["id"] for row in rows]}, **options))

    for dataset, options, message in [
        (Pictures(split=False), {"sharded": True}, "ranks 0 and 1 read the same"),
        (Pictures(split=False, shuffled=True), {"sharded": True}, "ranks 0 and 1 read the same"),
        (Pictures(split=True), {"sharded": True, "num_workers": 2}, "workers 0 and 1 of rank 0"),
        (Pictures(split=False, shuffled=True), {"sharded": False}, "one seed on all ranks"),
    ]:
        with pytest.raises(StreamError, match=message):
            run(dataset, **options)
    for workers in (0, 2):  # examples that are much alike
        with pytest.raises(StreamError, match="read the same"):
            take(shard_loader(iter([1, 2, 3, 5, 8] * 2000), sharded=True, buffer_size=5000, num_workers=workers))
    return run(Pictures(split=True), sharded=True) + run(Pictures(split=False), sharded=False)


@pytest.mark.slow
def test_contents_show_who_reads_the_same_examples():
    assert ids_in(itertools.chain(*run_ranks(_overlaps, 2))) == sorted([*range(120)] * 2)
