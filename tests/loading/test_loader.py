import pickle
import random

import numpy as np
import pytest
import torch

from rankwise import BucketLoader, FixedShapes, PadCollator
from tests.streams.sources import Stream, stream_loader, take
from tests.toy import ids_in, loader_for


class Noise:
    opened = False

    def __len__(self):
        return 8

    def __getitem__(self, index):
        assert self.opened
        return random.random(), np.random.rand(), torch.rand(()).item()


def open_dataset(_):
    torch.utils.data.get_worker_info().dataset.opened = True


def noise(rank=0, **options):
    options = {"num_workers": 2, "worker_init_fn": open_dataset, "collate_fn": list, **options}
    return BucketLoader(Noise(), [1] * 8, max_tokens=1, num_replicas=2, rank=rank, seed=0, **options)


def test_workers_are_seeded_by_rank_and_epoch_and_the_same_on_a_rerun():
    first, second = noise(persistent_workers=True), noise(rank=1)
    passes = [list(first), list(first), list(second)]
    assert len({value for batches in passes for batch in batches for value in batch[0]}) == 3 * 4 * 3
    again = noise(num_workers=1)
    assert [list(again), list(again)] == passes[:2]


@pytest.mark.slow
def test_workers_that_are_spawned():
    options = {"num_workers": 1, "multiprocessing_context": "spawn"}
    assert ids_in(take(loader_for(20, **options))) == ids_in(take(stream_loader(Stream(20), **options))) == [*range(20)]


def test_iterating_leaves_the_users_random_stream_alone():
    before = torch.get_rng_state()
    list(loader_for(20))
    assert torch.equal(before, torch.get_rng_state())


def test_a_whole_pass_moves_the_epoch_on_and_a_peek_does_not():
    loader = loader_for(50, num_workers=1, persistent_workers=True)
    peeked = next(iter(loader))["id"].tolist()
    first = [batch["id"].tolist() for batch in loader]
    assert (first[0], ids_in(first), len(first), loader.epoch) == (peeked, list(range(50)), len(loader), 1)
    copy = pickle.loads(pickle.dumps(loader))
    assert [batch["id"].tolist() for batch in copy] == [batch["id"].tolist() for batch in loader] != first


@pytest.mark.parametrize("option", ["drop_last", "sampler", "max_token"])
def test_options_that_cannot_apply_are_refused(option):
    with pytest.raises(TypeError, match=option):
        loader_for(5, **{option: 1})


def test_fixed_shapes_compile_into_that_many_graphs():
    graphs = []

    def count_graphs(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda tokens: tokens.sum(), backend=count_graphs, dynamic=False)
    loader = loader_for(np.tile(np.arange(16, 36, 2), 7), max_tokens=200, buckets=FixedShapes(3, 4, 2))
    for _ in range(2):
        seen = []
        for batch in loader:
            compiled(batch["tokens"])
            seen.append(batch["id"][: len(loader.step.indices)].tolist())
            assert (batch["labels"][len(seen[-1]) :] == -100).all()
        assert ids_in(seen) == list(range(70))
    assert len(graphs) == 3


def test_pad_collator():
    examples = [([1, 2], torch.ones(1, 2), 0.5, "a"), ([], torch.ones(3, 2), 1.5, "b")]
    tokens, frames, weights, names = PadCollator({0: 9})(examples)
    assert (tokens.tolist(), tokens.dtype) == ([[1, 2], [9, 9]], torch.int64)
    assert (frames.sum(dim=(1, 2)).tolist(), weights.tolist(), names) == ([2, 6], [0.5, 1.5], ["a", "b"])
    batch = PadCollator(5)(
        [{"x": [1], "labels": [1], "attention_mask": [1]}, {"x": [], "labels": [], "attention_mask": []}]
    )
    assert [batch[key][1].item() for key in batch] == [5, -100, 0]


class KnowsItsEpoch:
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.epoch


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_the_dataset_is_told_each_epoch(workers):
    dataset = torch.utils.data.Subset(KnowsItsEpoch(), range(4))
    loader = BucketLoader(dataset, [1] * 4, max_tokens=1, collate_fn=list, **workers)
    assert [list(loader) for _ in range(3)] == [[[epoch]] * 4 for epoch in range(3)]


def test_evaluation_gets_the_same_batches_every_time():
    loader = loader_for(50)
    with torch.no_grad():
        first, second = ([batch["id"].tolist() for batch in loader] for _ in range(2))
    assert first == second


def test_a_misspelt_option_is_named_with_this_loader():
    with pytest.raises(TypeError, match=r"BucketLoader.*shufle"):
        loader_for(5, shufle=False)
