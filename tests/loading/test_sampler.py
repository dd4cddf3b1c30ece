import os

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.distributed as dist

from rankwise import BucketLoader, Buckets, DistributedBucketSampler, FixedShapes
from tests.ranks import run_ranks
from tests.toy import ids_in, lengths_of

LENGTHS = lengths_of(200)


def batches(lengths, **options):
    return list(DistributedBucketSampler(lengths, **{"max_tokens": 60, "seed": 0, **options}))


@pytest.mark.parametrize("values", [LENGTHS, np.stack([LENGTHS, LENGTHS[::-1]], axis=1)], ids=["one", "two-sided"])
def test_every_kind_of_lengths_gives_the_same_batches(values):
    table = datasets.Dataset.from_dict({"n": values[::-1].tolist()}).select(range(199, -1, -1))
    arrow = pa.array(values.tolist())
    kinds = [values.tolist(), values.astype(np.uint8), torch.tensor(values).bfloat16(), table["n"], arrow]
    for lengths in [*kinds, pa.chunked_array([arrow[:50], arrow[50:]])]:
        assert batches(lengths) == batches(values)


def test_128_ranks_share_each_epoch():
    lengths = lengths_of(5000)
    samplers = [DistributedBucketSampler(lengths, max_tokens=60, num_replicas=128, rank=r) for r in range(128)]
    assert ids_in(batch for sampler in samplers for batch in sampler) == list(range(5000))
    assert {len(list(sampler)) for sampler in samplers} == {len(samplers[0])}


def test_three_epochs_have_three_orders_and_one_length():
    sampler, orders = DistributedBucketSampler(LENGTHS, max_tokens=60), []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        orders.append(list(sampler))
        assert (orders[-1], len(orders[-1])) == (list(sampler), len(sampler))
    assert orders[0] != orders[1] != orders[2] != orders[0]


def test_the_default_seed_is_the_users():
    with torch.random.fork_rng():
        torch.manual_seed(5)
        assert batches(LENGTHS, seed=None) == batches(LENGTHS, seed=5) != batches(LENGTHS, seed=6)
        os.environ["PL_GLOBAL_SEED"] = "6"
        assert batches(LENGTHS, seed=None) == batches(LENGTHS, seed=6)


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([1, float("nan")], {}, r"lengths\[1\] is nan"),
        ([1, 2, float("inf")], {}, r"lengths\[2\] is inf"),
        ([-3], {}, r"lengths\[0\] is -3"),
        ([1, None], {}, r"lengths\[1\]"),
        (pa.array([1, None]), {}, r"lengths\[1\]"),
        ([1, "long"], {}, r"lengths\[1\] is 'long'"),
        ([[1, 2], [3]], {}, r"lengths\[1\] is \[3\]"),
        ([], {}, "empty"),
        (np.ones((4, 3, 2)), {}, r"shape \(4, 3, 2\)"),
        ((n for n in [1]), {}, "generator"),
        ([61, 2, 99], {}, r"2 of 3 .* lengths\[2\] = 99.*oversize='drop'.*oversize='alone'"),
        ([1], {"num_replicas": 2, "rank": 2}, "rank=2 is out of range"),
        ([1], {"num_replicas": 2, "rank": -1}, "rank=-1"),
        ([1], {"num_replicas": 2}, "Give both"),
        ([1], {"max_tokens": 0}, "max_tokens=0"),
        ([1], {"max_tokens": (5, 5)}, "two sides"),
        ([1], {"order": "random"}, "'synced', 'per_rank', 'fixed'"),
        ([1], {"max_batch_size": 1.5}, "max_batch_size=1.5"),
        ([1, 30], {"buckets": Buckets([10, 20])}, r"lengths\[1\] = 30 is past"),
        ([1, 20], {"buckets": Buckets([10, 20], batch_size=4)}, "only 3 examples"),
        ([1, 40], {"buckets": FixedShapes(2, batch_multiple=2)}, "batch_multiple=2"),
    ],
)
def test_bad_input_is_named(lengths, options, message):
    with pytest.raises(ValueError, match=message):
        batches(lengths, **options)


def test_lengths_must_match_the_dataset():
    with pytest.raises(ValueError, match="3 examples but lengths has 2, so index 2"):
        BucketLoader([0, 1, 2], [1, 1], max_tokens=5)


def test_a_sampler_with_no_rank_in_a_job_is_refused():
    os.environ["WORLD_SIZE"] = "2"
    with pytest.raises(RuntimeError, match=r"WORLD_SIZE=2.*num_replicas= and rank="):
        batches(LENGTHS)
    with pytest.raises(RuntimeError, match="seed="):
        batches(LENGTHS, num_replicas=2, rank=0, seed=None)


def _disagree():
    rank, errors = dist.get_rank(), []
    cases = [(LENGTHS + (rank == 2), {}), (LENGTHS, {"max_tokens": 60 + rank}), (LENGTHS, {"seed": rank})]
    for lengths, options in [*cases, (LENGTHS, {"num_replicas": 3, "rank": rank % 2, "seed": None})]:
        with pytest.raises(ValueError, match="lost") as error:
            batches(lengths, **options)
        errors.append(str(error.value))
    unseeded = batches(LENGTHS, seed=None)
    torch.manual_seed(rank)
    return errors, unseeded, batches(LENGTHS, seed=None)


def test_ranks_agree_on_a_seed_and_are_stopped_when_they_differ():
    errors, unseeded, seeded_apart = zip(*run_ranks(_disagree, 3), strict=True)
    for found in errors:
        for message, part in zip(found, ["rank 2 has", "max_tokens", "seed", "[0, 1, 0]"], strict=True):
            assert part in message
    for shares in (unseeded, seeded_apart):
        assert ids_in(batch for share in shares for batch in share) == list(range(200))
