"""What `groups` promises, through the public loaders."""

import enum
import json
from collections import Counter

import numpy as np
import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from rankwise import BucketLoader, Buckets, DistributedBucketSampler, TokenMeanLoss
from tests.groups.epochs import (
    NAMES,
    examples_of,
    job,
    long_tailed,
    real_batches,
    resumed_rows,
    rows_of,
    thirds,
    uneven_groups,
)
from tests.ranks import run_ranks

LENGTHS = long_tailed(300)
GROUPS = np.append(uneven_groups(299, 4), 4)  # the last group has one example
WEIGHTS = dict(zip(NAMES, (5, 1, 2), strict=True))
FULL = {"batch_size": 6, "max_batch_size": 6}
Task = enum.Enum("Task", ["ASK", "TELL"])


def plan_of(lengths, ranks, **options):
    return DistributedBucketSampler(lengths, num_replicas=ranks, rank=0, seed=0, **options).plan()


def groups_by_row(plan, groups):
    return groups[plan.members[plan.bounds[plan.table]]]


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["indexed", "mix"])
@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": 400},
        {"max_tokens": 400, "order": "synced", "sync_groups": True},
        {"max_tokens": 400, "order": "per_rank", "packed": True},
        {"max_tokens": 400, "step_tokens": 2000, "sync_groups": True},
        {"batch_size": 6, "order": "fixed"},
        {"batch_size": 6, "packed": True, "sync_groups": True},
        FULL,
        {**FULL, "step_tokens": 2000, "sync_groups": True},
    ],
    ids=str,
)
def test_a_batch_holds_one_group_through_a_resume_on_other_ranks(options, weights):
    dataset = list(range(300)) if weights is None else thirds(LENGTHS, weights=weights)
    whole = rows_of(job(2, dataset, LENGTHS, groups=GROUPS, **options))
    before, after = resumed_rows(2, 5, dataset, LENGTHS, groups=GROUPS, **options)
    assert examples_of(before + after) == examples_of(whole)
    assert weights or examples_of(whole) == list(range(300))
    for row in whole + after:
        assert all(set(GROUPS[batch]) == {step.group} for batch, step in row)
        assert not options.get("sync_groups") or len({step.group for _, step in row}) == 1
    if "max_batch_size" in options:
        short = Counter(GROUPS[batch[0]] for batch in real_batches(before + after) if len(batch) != 6)
        assert max(short.values()) == 1


def test_a_mix_groups_by_its_sources():
    rows = rows_of(job(2, thirds(LENGTHS, weights=WEIGHTS, epoch_size=400), groups="sources", batch_size=8))
    assert all({NAMES[example // 100] for example in batch} == {step.group} for row in rows for batch, step in row)
    assert np.bincount(np.array(examples_of(rows)) // 100).tolist() == [250, 50, 100]


def test_no_batch_of_a_weighted_mix_crosses_a_bucket_edge():
    edges = [20, 50, 200]
    rows = rows_of(job(2, thirds(LENGTHS, weights=WEIGHTS), max_tokens=500, buckets=Buckets(edges)))
    assert {len(set(np.searchsorted(edges, LENGTHS[batch]))) for batch in real_batches(rows)} == {1}


@pytest.mark.parametrize(
    ("groups", "labels"),
    [
        ([(768, 512), (512, 768)] * 10, [(768, 512), (512, 768)]),
        (torch.tensor([[768, 512], [512, 768]] * 10), [(768, 512), (512, 768)]),
        ([torch.Size([3, 4]), torch.Size([4, 3])] * 10, [(3, 4), (4, 3)]),
        (torch.arange(20) % 2, [0, 1]),
        (list(torch.arange(20) % 2), [0, 1]),
        ([tuple(shape) for shape in torch.tensor([[3, 4], [4, 3]] * 10)], [(3, 4), (4, 3)]),
        ([np.array([3, 4]), np.array([4, 3])] * 10, [(3, 4), (4, 3)]),
        ([1, "1"] * 10, [1, "1"]),
        ([None, frozenset("ab")] * 10, [None, frozenset("ab")]),
        (list(Task) * 10, list(Task)),
    ],
)
def test_labels_are_any_hashable_values_and_lengths_may_be_left_out(groups, labels):
    loaders = job(2, list(range(20)), groups=groups, batch_size=5)
    rows = rows_of(loaders)
    assert sorted(map(len, real_batches(rows))) == [5, 5, 5, 5]
    assert all(step.group == labels[example % 2] for row in rows for batch, step in row for example in batch)
    assert json.loads(json.dumps(loaders[0].state_dict())) == loaders[0].state_dict()


@pytest.mark.parametrize("options", [{"batch_size": 8}, {"max_tokens": 800}, {"batch_size": 8, "sync_groups": True}])
def test_a_thousand_groups_lose_no_example(options):
    lengths, groups = long_tailed(6000), np.append(uneven_groups(5000, 1000), np.arange(1000))
    plan = plan_of(lengths, 4, groups=groups, **options)
    assert sorted(plan.members[plan.bounds[plan.fillers] :]) == list(range(6000))
    assert all(len(set(groups[plan.batch(batch)])) == 1 for batch in plan.table.ravel())


@pytest.mark.parametrize("options", [{"batch_size": 8}, {"max_tokens": 400}, {"max_tokens": 400, "packed": True}])
def test_steps_hold_the_groups_in_proportion_and_batches_are_tight(options):
    lengths, groups = long_tailed(8000), uneven_groups(8000, 4)
    plan = plan_of(lengths, 8, groups=groups, **options)
    counts = np.stack([(groups_by_row(plan, groups) == group).sum(axis=1) for group in range(4)], axis=1)
    assert np.abs(counts - 8 * np.bincount(groups) / 8000).max() < 2
    batches = [lengths[plan.batch(batch)] for batch in plan.table.ravel()]
    assert "packed" in options or lengths.sum() > 0.9 * sum(len(batch) * batch.max() for batch in batches)


@pytest.mark.parametrize("ranks", [3, 8])
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 8},
        {"max_tokens": 330},
        {"max_tokens": 330, "packed": True},
        {"max_tokens": 400, "step_tokens": 5000},
    ],
)
def test_synced_groups_of_ten_rows_need_few_fillers(options, ranks):
    groups = np.repeat(np.arange(5), 80 * ranks + np.arange(5) * 13)
    plan = plan_of(long_tailed(len(groups)), ranks, groups=groups, sync_groups=True, **options)
    assert plan.filler.mean() < 0.03
    assert not np.ptp(groups_by_row(plan, groups), axis=1).any()


class SomeUnreadable:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        if index % 11 == 0:
            raise OSError("unreadable")
        return index


def test_the_filler_for_a_batch_of_bad_examples_is_of_its_group():
    options = {"groups": np.arange(100) % 4, "sync_groups": True, "batch_size": 1, "skip_bad_examples": 0.3}
    rows = rows_of(job(2, SomeUnreadable(), LENGTHS[:100], **options))
    assert examples_of(rows) == [index for index in range(100) if index % 11]
    assert all(len({example % 4 for batch, _ in row for example in batch}) == 1 for row in rows)


class Heads(torch.nn.Module):
    """A shared layer, and a head for each group."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.shared = torch.nn.Linear(1, 3)
        self.heads = torch.nn.ModuleList(torch.nn.Linear(3, 1) for _ in range(5))

    def forward(self, examples, group):
        return self.heads[group](self.shared(examples[:, None] / 300).tanh()).square().mean()


def _train_heads(wrapper):
    model = Heads()
    if wrapper == "ddp":
        model = DistributedDataParallel(model, find_unused_parameters=True)
    else:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh("cpu", (2,))
        for module in (*model.heads, model):
            fully_shard(module, mesh=mesh)
    loader = BucketLoader(range(300), LENGTHS, groups=GROUPS, sync_groups=True, batch_size=12)
    token_mean, optimizer = TokenMeanLoss(loader, count="examples"), torch.optim.SGD(model.parameters(), lr=0.1)
    trained = []
    for batch in loader:
        token_mean(model(batch, loader.step.group), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        trained.append([] if loader.filler else batch.tolist())
    return trained, [(weight.full_tensor() if wrapper == "fsdp" else weight).detach() for weight in model.parameters()]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_module_for_each_group_trains_as_in_one_process(wrapper):
    if wrapper == "fsdp" and torch.__version__ < "2.9":
        pytest.skip("on gloo, this torch's FSDP2 gives wrong gradients for this model with any loader")
    (first, weights), (second, _) = run_ranks(_train_heads, 2, wrapper)
    assert [] in first + second  # the group of one example needs a filler
    model = Heads()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for own, other in zip(first, second, strict=True):
        for example in own + other:
            (model(torch.tensor([example]), GROUPS[example]) / (300 / len(first))).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(weights, list(model.parameters()))
