"""Optimizer steps over streams, and epochs that are counted in them."""

import itertools
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist

from rankwise import BucketChainLoader, StreamBucketLoader
from rankwise.planning.measures import skew_of_steps
from tests.ranks import run_ranks
from tests.streams.sources import (
    Stream,
    as_batch,
    length_of,
    resumed,
    saved,
    shard_loader,
    shards_of,
    stream_loader,
    take,
)
from tests.toy import ids_in

LENGTHS = np.random.default_rng(0).lognormal(4, 0.7, 24_000).clip(1, 500).astype(int)


class Numbers:
    def __init__(self, indices):
        self.indices, self.made, self.epochs = indices, 0, []

    def set_epoch(self, epoch):
        self.epochs.append(epoch)

    def __iter__(self):
        for index in self.indices:
            self.made += 1
            yield index


def optimizer_steps(loader, count=None):
    steps, step = [], []
    for batch in loader:
        step += [] if loader.filler else batch["id"]
        if loader.ends_step:
            steps, step = [*steps, step], []
            if len(steps) == count:
                break
    return steps


def joined(shares):
    return [sorted(itertools.chain(*step)) for step in zip(*shares, strict=True)]


def common(ranks, state=None, examples=3000, **options):
    options = {"length": LENGTHS.__getitem__, "sharded": False, "buffer_size": 1000, "seed": 0} | options
    return [
        resumed(shard_loader(Numbers(range(examples)), num_replicas=ranks, rank=rank, **options), state)
        for rank in range(ranks)
    ]


def _own_steps(kind, options):
    ranks = dist.get_world_size()
    dataset = shards_of([500] * 48) if kind == "shards" else Numbers(range(dist.get_rank(), len(LENGTHS), ranks))
    sharded = {"shards": None, "sharded": True}[kind]
    loader = shard_loader(dataset, length=LENGTHS.__getitem__, sharded=sharded, **{"buffer_size": 2000} | options)
    if "step_tokens" not in options:
        loader.accumulation = 4
    return optimizer_steps(loader)


def two_sides(index):
    return LENGTHS[index] // 2, 1 + index % 9


def skew(steps):
    return skew_of_steps(LENGTHS[np.concatenate(steps)], np.repeat(np.arange(len(steps)), list(map(len, steps))))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sharded", "shards"])
def test_steps_of_separate_buffers_span_all_lengths(kind):
    fair, synced = (
        joined(run_ranks(_own_steps, 2, kind, {"max_tokens": 2000, "order": order}))
        for order in ("stratified", "synced")
    )
    assert skew(fair) < 0.18 < skew(synced)


def test_steps_of_a_common_stream_span_all_lengths():
    assert skew(joined(map(optimizer_steps, common(8, max_tokens=1000, buffer_size=3000)))) < 0.14


@pytest.mark.parametrize(
    "options",
    [{}, *(pytest.param(other, marks=pytest.mark.slow) for other in ({"packed": True}, {"length": two_sides}))],
)
def test_a_common_streams_steps_depend_on_neither_ranks_nor_max_tokens(options):
    def run(ranks, max_tokens, count=None, state=None):
        loaders = common(ranks, state, max_tokens=max_tokens, step_tokens=8000, **options)
        steps = joined([optimizer_steps(loader, count) for loader in loaders])
        return steps, saved(loaders[0])

    expected, _ = run(1, 8000)
    assert ids_in(expected) == list(range(3000))
    assert run(3, 600)[0] == expected
    before, state = run(2, 1000, count=11)
    assert before + run(3, 520, state=state)[0] == expected
    first_steps = set()
    for loader in (*common(1, max_tokens=3000, step_tokens=8000), *common(2, max_tokens=500, step_tokens=8000)):
        for batch in itertools.islice(loader, 20):
            assert len(batch["id"]) * LENGTHS[batch["id"]].max() <= loader.source.options.max_tokens
            first_steps.add((loader.step.step_examples, loader.step.step_length) if loader.step.number == 1 else None)
    assert len(first_steps) == 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sharded", "shards"])
def test_the_steps_size_does_not_depend_on_the_ranks(kind):
    sizes = []
    for ranks, max_tokens in [(1, 3000), (2, 1000), (3, 2000)]:
        steps = joined(run_ranks(_own_steps, ranks, kind, {"max_tokens": max_tokens, "step_tokens": 12_000}))
        assert ids_in(steps) == list(range(len(LENGTHS)))
        assert max(LENGTHS[step].sum() for step in steps) <= 12_000
        sizes.append(len(steps))
    assert max(sizes) < 1.06 * min(sizes)


def test_a_resume_on_other_ranks_keeps_a_common_streams_steps():
    expected = joined(map(optimizer_steps, common(4, max_tokens=1000)))
    first = common(4, max_tokens=1000)
    before = joined([optimizer_steps(loader, 7) for loader in first])
    after = joined(map(optimizer_steps, common(3, saved(first[0]), max_tokens=700)))
    assert ids_in(before + after) == list(range(3000))
    assert abs(len(before + after) - len(expected)) <= 2


def test_a_resumed_chain_keeps_its_batches_in_a_step():
    def ranks(world, state):
        options = {"length": length_of, "batch_size": 2, "sharded": False, "collate_fn": as_batch, "buffer_size": 3}
        loaders = [
            BucketChainLoader([range(200), range(200, 300)], num_replicas=world, rank=rank, seed=0, **options)
            for rank in range(world)
        ]
        return [resumed(loader, state) for loader in loaders]

    first = ranks(4, None)
    before = joined([optimizer_steps(loader, 6) for loader in first])
    assert before + joined(map(optimizer_steps, ranks(3, saved(first[0])))) == joined(
        map(optimizer_steps, ranks(4, None))
    )


def test_steps_that_cannot_have_their_size_are_refused():
    with pytest.raises(ValueError, match="Raise buffer_size"):
        take(common(1, max_tokens=1000, step_tokens=8000, buffer_size=20)[0])
    with pytest.raises(TypeError, match=r"BucketChainLoader.*max_batch_size"):
        BucketChainLoader([[1]], length=int, batch_size=2, sharded=False, max_batch_size=1)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["stream", "shards"])
def test_epochs_counted_in_steps_go_on_through_the_data(kind, workers):
    def make():
        dataset, sharded = (shards_of([6] * 4), None) if kind == "shards" else (Numbers(range(24)), False)
        return shard_loader(dataset, sharded=sharded, length=lambda _: 20, buffer_size=9, num_workers=workers)

    def epochs(loader, numbers):
        return [batch for epoch in numbers for batch in (loader.set_epoch(epoch), take(loader, 2))[1]]

    whole, first = make(), make()
    trained = epochs(whole, range(4))
    assert ids_in(trained) == list(range(24))
    if kind == "stream" and not workers:
        assert (whole.dataset.made, whole.dataset.epochs) == (24, [0])
    before = epochs(first, range(2))
    first.set_epoch(2)
    assert before + epochs(resumed(make(), saved(first)), range(2, 4)) == trained


def test_loading_a_state_ends_the_pass_in_progress():
    loader = stream_loader(Stream(200))
    before = take(loader, 3)
    state, batches = saved(loader), iter(loader)
    next(batches)
    loader.load_state_dict(state)
    assert list(batches) == []
    assert ids_in(before + take(loader)) == list(range(200))


class Epochs(torch.utils.data.IterableDataset):
    epoch = -1

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([self.epoch] * 4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            pytest.param({"num_workers": 1, "persistent_workers": kept}, marks=pytest.mark.slow)
            for kept in (True, False)
        ),
    ],
)
def test_set_epoch_reaches_the_dataset_but_not_in_evaluation(options):
    trained, evaluated = (shard_loader(Epochs(), sharded=False, **options) for _ in range(2))
    assert [set(ids_in(take(trained))) for _ in range(3)] == [{0}, {1}, {2}]
    with torch.no_grad():
        assert [set(ids_in(take(evaluated))) for _ in range(2)] == [{-1}, {-1}]


def test_the_buffer_is_bounded_in_bytes():
    alive, peak = weakref.WeakSet(), 0

    class Example:
        def __init__(self):
            self.data = bytes(100_000)
            alive.add(self)

    examples = (Example() for _ in range(2000))
    loader = StreamBucketLoader(
        examples, length=lambda _: 1, max_tokens=4, sharded=False, buffer_bytes=20_000_000, collate_fn=len
    )
    for _ in loader:
        peak = max(peak, len(alive))
    assert 200 <= peak < 260
