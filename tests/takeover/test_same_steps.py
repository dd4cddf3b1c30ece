"""One script, run without and with the line, has the same steps, learning rates, validations and checkpoints."""

from collections import Counter
from functools import partial

import pytest
import torch
from torch.utils.data import DistributedSampler, SubsetRandomSampler, WeightedRandomSampler

from tests.ranks import run_ranks
from tests.takeover.scripts import accelerate_script, dataloader, lightning_script
from tests.toy import epoch_ids, lengths_of, worst_error

EXAMPLES = 53
WEIGHTS = [3.0] * 10 + [1.0] * 30 + [0.0] * 13


def weighted():
    return dataloader(sampler=WeightedRandomSampler(WEIGHTS, num_samples=60))


def subset():
    return dataloader(sampler=SubsetRandomSampler(range(5, 42)))


def dealt_by_hand():
    return dataloader(sampler=DistributedSampler(range(EXAMPLES)), drop_last=True)


def padded_to_32():
    def collate(rows):
        batch = dataloader().collate_fn(rows)
        room = 32 - batch["tokens"].shape[1]
        padded = {name: torch.nn.functional.pad(batch[name], (0, room), value=-100) for name in ("tokens", "labels")}
        return batch | padded | {"tokens": padded["tokens"].clamp(min=0)}

    return dataloader(collate_fn=collate, drop_last=True)


def parity(row):
    return row["id"] % 2


def square(length):
    return length * length


def with_images():
    def collate(rows):
        return dataloader().collate_fn(rows) | {"images": torch.zeros(len(rows), 3, 64, 64)}

    return dataloader(collate_fn=collate)


ONCE = dict.fromkeys(range(EXAMPLES), 1)
drop_last = partial(dataloader, drop_last=True)

# The DataLoader, the batches of a step, the line's own options, and how often an epoch holds each example.
CASES = {
    "plain": (dataloader, 1, {}, ONCE),
    "drop_last, accumulated": (drop_last, 3, {"lengths": lengths_of(EXAMPLES)}, ONCE),
    "a batch of one": (partial(dataloader, batch_size=1), 4, {}, ONCE),
    "less memory": (dataloader, 2, {"max_tokens": 24}, ONCE),
    "a fixed length": (padded_to_32, 2, {}, ONCE),
    "an image in each row": (with_images, 2, {"max_tokens": 40}, ONCE),
    "groups and a cost": (dataloader, 2, {"groups": parity, "cost": square, "max_tokens": 800}, ONCE),
    "weights": (weighted, 2, {}, dict.fromkeys(range(10), 3) | dict.fromkeys(range(10, 40), 1)),
    "a subset": (subset, 1, {}, dict.fromkeys(range(5, 42), 1)),
}


def _without_and_with(script, world, cases):
    """One launch serves all cases. With no learning rate, each gradient can be checked by itself."""
    runs = {}
    for name, (make_loader, line, options) in cases.items():
        runs[name] = [script(world, own, make_loader, lr=1e-30, **options) for own in (None, line)]
    return runs


def compare(script, world, cases, expected):
    ranks = run_ranks(_without_and_with, world, script, world, cases, init=False)
    for name in cases:
        stock, ours = zip(*(runs[name] for runs in ranks), strict=True)
        assert [run.points for run in ours] == [run.points for run in stock], name
        for epoch in (0, 1):
            assert Counter(epoch_ids([run.trained for run in ours], epoch)) == expected[name], name
        batches = [ids for run in ours for _, _, ids in run.trained]
        largest = cases[name][1].get("max_tokens") or max(size for run in stock for size in run.sizes)
        if "groups" in cases[name][1]:
            assert all(len({index % 2 for index in ids}) <= 1 for ids in batches), name
            assert max(len(ids) * lengths_of(EXAMPLES)[ids].max() ** 2 for ids in batches if ids) <= largest, name
        elif "max_tokens" not in cases[name][1] and name != "a fixed length":  # which has no room for the leftovers
            assert [len(run.trained) for run in ours] == [len(run.trained) for run in stock], name
        assert max(size for run in ours for size in run.sizes) <= largest, name
        if set(expected[name].values()) == {1}:
            assert worst_error([(run.trained, run.gradients) for run in ours], lengths_of(EXAMPLES)) < 1e-9, name


@pytest.mark.parametrize("world", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_lightning(world):
    cases = {
        name: (make_loader, line, {"accumulate_grad_batches": accumulation, "val_check_interval": 3})
        for name, (make_loader, accumulation, line, _) in CASES.items()
    }
    expected = {name: case[-1] for name, case in CASES.items()}
    over_epochs = {"accumulate_grad_batches": 2, "val_check_interval": 4, "check_val_every_n_epoch": None}
    cases["validation counted over epochs"] = (dataloader, {"max_tokens": 24}, over_epochs)
    cases["validation by halves"] = (dataloader, {"max_tokens": 24}, {"val_check_interval": 0.5})
    cases["each rank draws all"] = (dataloader, {}, {"use_distributed_sampler": False})
    expected["each rank draws all"] = dict.fromkeys(range(EXAMPLES), world)
    if world > 1:
        cases["dealt by hand"] = (dealt_by_hand, {}, {})
    compare(lightning_script, world, cases, dict.fromkeys(cases, ONCE) | expected)


@pytest.mark.parametrize("world", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_accelerate(world):
    cases = {
        name: (make_loader, line, {"accumulation": accumulation})
        for name, (make_loader, accumulation, line, _) in CASES.items()
    }
    cases["a count"] = (dataloader, {"count": "labels"}, {"accumulation": 2})
    cases["split batches"] = (partial(drop_last, batch_size=6), {}, {"split_batches": True})
    compare(accelerate_script, world, cases, dict.fromkeys(cases, ONCE) | {name: CASES[name][-1] for name in CASES})


@pytest.mark.parametrize("make_loader", [dataloader, drop_last])
@pytest.mark.parametrize(("before", "after"), [(2, 1), pytest.param(2, 3, marks=pytest.mark.slow)])
def test_lightning_resumes_on_other_ranks(tmp_path, make_loader, before, after):
    script = partial(lightning_script, make_loader=make_loader, accumulate_grad_batches=2, val_check_interval=2)
    unbroken = run_ranks(partial(script, folder=tmp_path), before, before, {}, init=False)[0]
    resumed = run_ranks(partial(script, resume=tmp_path / "step=3.ckpt"), after, after, {}, init=False)[0]
    assert torch.allclose(resumed.weights, unbroken.weights, rtol=0, atol=1e-9)
    later = [[point[:2] for point in run.points if point[0] != "step" and point[1] > 3] for run in (resumed, unbroken)]
    assert later[0] == later[1]


@pytest.mark.parametrize(("before", "after", "step"), [(1, 1, 3), (1, 1, 7), (2, 2, 5), (2, 1, 2)])
def test_accelerate_resumes_as_stock_scripts_do(tmp_path, before, after, step):
    script = partial(accelerate_script, accumulation=2, folder=tmp_path)
    unbroken = run_ranks(script, before, before, {}, init=False)[0]
    resumed = run_ranks(partial(script, resume=step), after, after, {}, init=False)[0]
    assert resumed.points[1:] == unbroken.points[1 + step :]
    assert len(resumed.gradients) == len(unbroken.gradients) - step
    assert torch.allclose(resumed.weights, unbroken.weights, rtol=0, atol=1e-9)
