import itertools
import random
import tarfile
from collections import Counter

import numpy as np
import pytest
import torch.distributed as dist

from rankwise import BadExampleError, PositionError, Shards, StreamBucketLoader, StreamError
from tests.ranks import run_ranks
from tests.streams.sources import length_of, resumed, saved, shard_loader, shards_of, take
from tests.toy import ids_in

UNEVEN = [90, 3, 40, 0, 7, 120, 25, 15, 60, 40]


def test_each_epoch_has_every_example_once_in_a_new_order_of_shards():
    opened = []

    def read(shard):
        opened.append(shard)
        return shard

    loader = shard_loader(Shards(shards_of([10] * 12).shards, read))
    epochs = [take(loader), take(loader)]
    assert [ids_in(epoch) for epoch in epochs] == [list(range(120))] * 2
    assert opened[:12] != opened[12:]
    opened.clear()
    take(shard_loader(Shards(shards_of([10] * 12).shards, read), shuffle=False))
    assert opened == shards_of([10] * 12).shards


def test_a_resume_is_exact_and_reads_only_the_shards_that_were_open():
    opened = []

    def read(shard):
        opened.append(shard)
        return random.sample(shard, len(shard))  # the loader seeds this

    def make():
        return shard_loader(Shards(shards_of([20] * 100).shards, read))

    whole, first = take(make()), make()
    before = take(first, 300)
    opened.clear()
    second = resumed(make(), saved(first))
    after = take(second, 1)
    assert len(opened) <= 8
    assert before + after == whole[:301]
    assert before + take(resumed(make(), saved(first))) == whole


def _part(sizes, state, steps, options):
    loader = resumed(shard_loader(shards_of(sizes), **options), state)
    return take(loader, steps), saved(loader)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"keep_step_size": False}, {"step_tokens": 200}])
def test_it_resumes_on_any_ranks_and_workers_with_each_example_once(options):
    trained, state = [], None
    for ranks, workers, steps in [(3, 0, 4), (1, 2, 4), (4, 1, 2), (2, 0, 4), (2, 2, None)]:
        shares, states = zip(
            *run_ranks(_part, ranks, UNEVEN, state, steps, options | {"num_workers": workers}), strict=True
        )
        assert len({len(share) for share in shares}) == 1
        assert all(other == states[0] for other in states)
        trained += itertools.chain(*shares)
        state = states[0]
    assert ids_in(trained) == list(range(sum(UNEVEN)))
    assert state["epoch"] == 1


def _ranks_of(world, state, shards, **options):
    """With no process group each rank reads all shards, which lets one process stand for a job."""
    return [
        resumed(shard_loader(shards, num_replicas=world, rank=rank, seed=0, **options), state) for rank in range(world)
    ]


def test_ranks_that_cannot_talk_still_split_the_shards():
    before = _ranks_of(2, None, shards_of(UNEVEN))
    trained = [batch for loader in before for batch in take(loader, 9)]
    trained += [batch for loader in _ranks_of(3, saved(before[0]), shards_of(UNEVEN)) for batch in take(loader)]
    assert ids_in(trained) == list(range(sum(UNEVEN)))


def _endless_read(shard):
    return itertools.count(shard * 1_000_000)


def _endless(state):
    loader = resumed(shard_loader(Shards(range(6), _endless_read)), state)
    return take(loader, 42), saved(loader)


@pytest.mark.slow
def test_endless_shards_go_on_on_other_ranks_with_what_was_buffered():
    trained, state = [], None
    for ranks in (3, 1, 2):
        shares, (state, *_) = zip(*run_ranks(_endless, ranks, state), strict=True)
        trained += ids_in(itertools.chain(*shares))
    assert len(set(trained)) == len(trained)
    for shard in range(6):
        positions = {index % 1_000_000 for index in trained if index // 1_000_000 == shard}
        assert positions >= set(range(max(positions) - 32))


def _uneven(size):
    lengths = np.random.default_rng(0).lognormal(4, 0.6, 9000).astype(int).tolist()
    starts = [0, 3000, 3050, 3100, 5500, 5600, 6000, 6010, 8000, 9000]
    parts = [lengths[start:stop] for start, stop in itertools.pairwise(starts)]
    loader = StreamBucketLoader(
        Shards(parts, lambda part: zip(part, itertools.repeat(bytes(size)))),
        length=lambda example: example[0],
        max_tokens=2000,
        buffer_size=1500,
        collate_fn=lambda examples: [length for length, _ in examples],
    )
    return [(0 if loader.filler else sum(batch), len(batch) * max(batch)) for batch in loader], sum(lengths)


@pytest.mark.parametrize("size", [0, pytest.param(20_000, marks=pytest.mark.slow)])
def test_uneven_shards_cost_little(size):
    shares, (total, *_) = zip(*run_ranks(_uneven, 3, size), strict=True)
    real, padded = np.array(shares).transpose(2, 0, 1)
    assert real.sum() == total
    assert 1 - total / (3 * padded.max(axis=0).sum()) < 0.08


def _in_pairs():
    loader = shard_loader(shards_of(UNEVEN), num_replicas=2, rank=dist.get_rank() // 2, seed=0)
    return take(loader)


@pytest.mark.slow
def test_processes_that_hold_one_model_get_the_same_batches():
    first, same, second, also_same = run_ranks(_in_pairs, 4)
    assert (first, second) == (same, also_same)
    assert ids_in(first + second) == list(range(sum(UNEVEN)))


def test_changed_or_unrepeatable_shards_are_refused():
    def unrepeatable(shard):
        return random.SystemRandom().sample(shard, len(shard))

    shards = Shards(shards_of([50] * 4).shards, unrepeatable)
    first = shard_loader(shards, length=lambda _: 5)
    take(first, 4)
    with pytest.raises(PositionError, match=r"Shard \d did not repeat itself"):
        take(resumed(shard_loader(shards, length=lambda _: 5), saved(first)))
    with pytest.raises(PositionError, match=r"shards: saved .*4 named.*current .*5 named"):
        shard_loader(shards_of([50] * 5)).load_state_dict(saved(first))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Shards("data-{0..9}.tar", iter), "not a list"),
        (lambda: Shards({"a.tar", "b.tar"}, iter), "fixed order"),
        (lambda: Shards([], iter), "empty"),
        (lambda: Shards(["a.tar", "a.tar"], iter), "listed 2 times"),
        (lambda: Shards(["a.tar"], "read"), "not a function"),
        (lambda: shard_loader(shards_of([1]), sharded=False), "Leave it out"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def _decode(index):
    if index in (17, 130):
        raise tarfile.ReadError("truncated")
    return index


def _bad_examples():
    shards = shards_of([50] * 4).shards
    with pytest.raises(StreamError, match=r"(?s)position (17 of shard 0|30 of shard 2).*truncated"):
        take(shard_loader(Shards(shards, lambda shard: map(_decode, shard))))
    with pytest.raises(StreamError, match="all later examples would be lost"):
        take(shard_loader(Shards(shards, lambda shard: (_decode(index) for index in shard)), skip_bad_examples=0.1))

    def length(index):
        return None if index == 60 else length_of(index)

    def collate(indices):
        return {"id": [index + 0 // (index - 90) for index in indices]}

    def make():
        dataset = Shards(shards, lambda shard: map(_decode, shard))
        return shard_loader(dataset, length=length, collate_fn=collate, skip_bad_examples=0.05)

    first = make()
    before = take(first, 9)
    second = resumed(make(), saved(first))
    trained = before + take(second)
    dist.barrier()
    return trained, second.skipped_examples


def test_bad_examples_stop_every_rank_or_are_skipped_and_counted():
    (first, count), (second, _) = run_ranks(_bad_examples, 2)
    assert ids_in(first + second) == sorted(set(range(200)) - {17, 60, 90, 130})
    assert count == 4


def test_more_bad_examples_than_the_share_stop_the_run():
    shards = Shards(shards_of([50] * 4).shards, lambda shard: map(_decode, shard))
    with pytest.raises(BadExampleError, match="2 examples could not be read"):
        take(shard_loader(shards, skip_bad_examples=0.001))


def _dropping():
    def collate(indices):
        return None if indices[0] % 2 else {"id": indices}

    return take(shard_loader(shards_of([12] * 2), length=lambda _: 60, collate_fn=collate, buffer_size=2))


def test_a_batch_that_collate_fn_empties_becomes_a_filler():
    first, second = run_ranks(_dropping, 2)
    assert len(first) == len(second)
    assert Counter(ids_in(first + second)) == Counter(range(0, 24, 2))
