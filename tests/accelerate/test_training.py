import pytest
import torch
from torch.utils.data import DataLoader

from accelerate_ext import DistributedBucketSampler, TokenMeanLoss, prepare_loader, prepare_rings
from tests.accelerate.harness import accelerator_for, train
from tests.ranks import run_ranks
from tests.toy import (
    GRADIENT_CASES,
    Sequences,
    epoch_ids,
    flat,
    lengths_of,
    loader_for,
    mean_loss,
    network,
    worst_error,
)


def _all_cases(world):
    found = {}
    for name, (lengths, unlabelled, window) in GRADIENT_CASES.items():
        accelerator = accelerator_for(world, gradient_accumulation_steps=window)
        found[name] = train(accelerator, loader_for(lengths, unlabelled=unlabelled), epochs=2, lr=0)[:2]
    return found


@pytest.mark.parametrize("world", [1, 3])
def test_every_example_once_with_exact_gradients_and_no_lost_window(world):
    ranks = run_ranks(_all_cases, world, world, init=False)
    for name, (lengths, unlabelled, _) in GRADIENT_CASES.items():
        runs = [rank[name] for rank in ranks]
        records = [trained for trained, _ in runs]
        assert epoch_ids(records, 0) == epoch_ids(records, 1) == list(range(len(lengths)))
        assert records[0][-1][1] == len(runs[0][1]) - 1
        assert worst_error(runs, lengths, unlabelled) < 1e-9, name


def _data_ring():
    accelerator = accelerator_for(4, gradient_accumulation_steps=2)
    prepare_rings(accelerator, {1: [[2, 0], [3, 1]]}, data_ring=1)
    return train(accelerator, loader_for(50), lr=0)[:2]


def test_a_data_ring_gives_the_dataloader_rank():
    ranks = run_ranks(_data_ring, 4, init=False)
    assert ranks[0][0] == ranks[1][0] != ranks[2][0] == ranks[3][0]
    assert worst_error(ranks, lengths_of(50)) < 1e-9


def _same_ranks(folder):
    def run(**options):
        return train(accelerator_for(2, gradient_accumulation_steps=2), loader_for([20] * 20), epochs=2, **options)

    whole, _, weights = run(save=folder)
    for name, skipped in [(1, 0), (2, 2), (3, 2), (5, 5), ("end0", 5), (7, 7), (10, 10)]:
        trained, _, resumed_weights = run(load=f"{folder}/{name}")
        assert [record[::2] for record in trained] == [record[::2] for record in whole[skipped:]]
        assert torch.equal(weights, resumed_weights)
    return len(whole)


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    assert run_ranks(_same_ranks, 2, tmp_path, init=False) == [10, 10]


def _stage(world, budget, window, epochs, load, save):
    accelerator = accelerator_for(world, gradient_accumulation_steps=window)
    return train(accelerator, loader_for(100, budget), epochs, load=load, save=save)[0]


def test_ranks_budget_and_accumulation_change_twice_in_an_epoch(tmp_path):
    first = run_ranks(_stage, 2, 2, 40, 2, 1, None, tmp_path / "a", init=False)
    second = run_ranks(_stage, 3, 3, 30, 3, 1, tmp_path / "a/5", tmp_path / "b", init=False)
    third = run_ranks(_stage, 1, 1, 24, 2, 2, tmp_path / "b/4", None, init=False)
    records = [rank[:4] for rank in first] + [rank[:3] for rank in second] + third
    assert epoch_ids(records, 0) == epoch_ids(records, 1) == list(range(100))


def _misuse():
    accelerator, lengths = accelerator_for(2), lengths_of(16)
    sampler = DistributedBucketSampler(lengths, max_tokens=40)
    bare = DataLoader(Sequences(lengths), batch_sampler=sampler)
    for loader in (loader_for(16), bare):
        with pytest.raises(RuntimeError, match="prepare_loader"):
            list(accelerator.prepare(loader))
    with pytest.raises(TypeError, match="BucketLoader"):
        prepare_loader(accelerator, bare)
    loader = prepare_loader(accelerator, loader_for(16))
    model = network()
    model, _, same = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1), loader)
    return same is loader


def test_wrong_ways_in_name_the_fix():
    assert run_ranks(_misuse, 2, init=False) == [True, True]


def _with_validation(folder, load):
    accelerator, model = accelerator_for(1), network()
    loader = prepare_loader(accelerator, loader_for(60, step_tokens=150))
    validation = prepare_loader(accelerator, loader_for(40, step_tokens=80))
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    token_mean, subsets, orders = TokenMeanLoss(accelerator, count="labels"), [], []
    if load:
        accelerator.load_state(folder)
    model.eval()  # as a pretrained model comes, and some train it so
    for _ in range(loader.epoch, 2):
        orders.append([])
        for batch in loader:
            with accelerator.accumulate(model):
                token_mean.backward(mean_loss(model, batch), batch)
                assert accelerator.sync_gradients == loader.ends_step
                optimizer.step()
                optimizer.zero_grad()
            orders[-1] += loader.step.indices
            subsets.append([batch["id"].tolist() for _, batch in zip(range(2), validation, strict=False)])
            if loader.step.number == 2 * loader.accumulation and not load and not loader.epoch:
                accelerator.save_state(folder)
        assert sum(len(batch["id"]) for batch in validation) == 40
    assert orders[0] != orders[1]
    assert all(subset == subsets[0] for subset in subsets)
    return subsets[0], flat(model.parameters()).tolist()


def test_validation_inside_a_pass_gets_one_subset_and_disturbs_neither_steps_nor_resume(tmp_path):
    whole, resumed = (run_ranks(_with_validation, 1, tmp_path, load, init=False) for load in (False, True))
    assert whole == resumed
