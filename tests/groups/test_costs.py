"""What `cost` and several budgets promise, through the public loaders."""

import operator

import numpy as np
import pytest
import torch

from rankwise import BucketLoader, DistributedBucketSampler, find_max_tokens
from tests.groups.epochs import NAMES, examples_of, job, long_tailed, real_batches, resumed_rows, rows_of, thirds

WEIGHTS = dict(zip(NAMES, (5, 1, 2), strict=True))


def speech_pairs(count):
    """Frames and labels of read speech: mostly 10 to 16 seconds, at paces that differ by about a fifth."""
    rng = np.random.default_rng(0)
    seconds = np.where(rng.random(count) < 0.8, rng.uniform(10, 16, count), rng.uniform(2, 10, count))
    return np.ceil(np.stack([25 * seconds, 4 * seconds * rng.lognormal(0, 0.2, count)], axis=1))


def joint_size(pairs):
    return len(pairs) * pairs.max(axis=0).prod()


def test_most_of_a_transducers_budget_is_real_work():
    pairs = speech_pairs(20_000)
    budget = 4 * pairs.prod(axis=1).max()
    plan = DistributedBucketSampler(pairs, cost=operator.mul, max_tokens=budget, num_replicas=8, rank=0, seed=0).plan()
    sizes = np.array([[joint_size(pairs[plan.batch(batch)]) for batch in row] for row in plan.table])
    assert sizes.max() <= budget
    assert pairs.prod(axis=1).sum() > 0.8 * budget * sizes.size
    assert sizes.mean() > 0.95 * sizes.max(axis=1).mean()


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["indexed", "mix"])
@pytest.mark.parametrize("options", [{}, {"step_tokens": 15_000}, {"batch_size": 12}, {"groups": np.arange(300) % 3}])
def test_no_batch_passes_the_cost_through_a_resume(options, weights):
    pairs = speech_pairs(300)
    dataset = list(range(300)) if weights is None else thirds(pairs, weights=weights)
    options = {"cost": operator.mul, "max_tokens": 100_000, **options}
    before, after = resumed_rows(3, 2, dataset, pairs, **options)
    assert max(joint_size(pairs[batch]) for batch in real_batches(before + after)) <= 100_000
    assert examples_of(before + after) == examples_of(rows_of(job(3, dataset, pairs, **options)))


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["indexed", "mix"])
def test_packing_takes_three_budgets(weights):
    factors = np.random.default_rng(0).integers(1, [2, 5, 20], (900, 3))
    sizes, budgets = long_tailed(900)[:, None] * factors, (1000, 2600, 10_000)
    dataset = list(range(900)) if weights is None else thirds(sizes, weights=weights)
    rows = rows_of(job(2, dataset, sizes, max_tokens=budgets, packed=True))
    filled = np.array([sizes[batch].sum(axis=0) for batch in real_batches(rows)]) / budgets
    assert filled.max() <= 1
    assert len(examples_of(rows)) == 900
    assert weights or filled.mean() > 0.9


def test_find_max_tokens_searches_in_the_unit_of_the_cost():
    pairs, memory = speech_pairs(300), 400_000

    def step(batch):
        if joint_size(pairs[batch]) > memory:
            raise torch.OutOfMemoryError

    options = {"cost": operator.mul, "groups": np.arange(300) % 3, "collate_fn": list}
    found = find_max_tokens(BucketLoader(range(300), pairs, max_tokens=60_000, **options), step, torch.nn.Linear(1, 1))
    assert 0.8 * memory < found <= memory
    for batch in BucketLoader(range(300), pairs, max_tokens=found, **options):
        step(batch)
