import numpy as np
import pytest
import torch

from rankwise import BucketLoader, FixedShapes, find_quadratic_length
from rankwise.training import timer
from tests.ranks import run_ranks
from tests.toy import loader_for, mean_loss, network
from tests.tuning.clock import TEXT, Clock


def measure(monkeypatch, clock, lengths=TEXT, *, max_tokens=800, **options):
    """Each example is its own length, and the step takes the time of the batch as the model would get it."""
    monkeypatch.setattr(timer, "time", clock)

    def step(examples):
        computed = np.array(examples)
        if examples.shape:
            computed = np.full(examples.shape[0], examples.shape[1])
        elif not options.get("packed"):
            computed = np.broadcast_to(computed.max(axis=0), computed.shape)
        assert np.all(computed.sum(axis=0 if isinstance(max_tokens, tuple) else None) <= max_tokens)
        clock.compute(computed)

    loader = BucketLoader(list(lengths), lengths, max_tokens=max_tokens, collate_fn=lambda rows: rows, **options)
    return find_quadratic_length(loader, step, network())


CASES = {
    "padded": {},
    "packed": {"packed": True},
    "step_tokens": {"step_tokens": 5000},
    "a wrong value is set": {"quadratic_length": 2000},
    "fixed shapes": {"buckets": FixedShapes(4, length_multiple=8, batch_multiple=2)},
    "oversize examples": {"max_tokens": 120, "oversize": "alone"},
    "few rows": {"max_batch_size": 4},
    "two sides": {"lengths": np.stack([TEXT, TEXT[::-1]], axis=1), "max_tokens": (800, 500)},
}


@pytest.mark.parametrize("case", CASES)
def test_the_steps_own_cost_is_found(monkeypatch, case):
    assert measure(monkeypatch, Clock(150, fixed=300), **CASES[case]) == 150


def test_trial_batches_hold_one_group(monkeypatch):
    clock = Clock(150)
    monkeypatch.setattr(timer, "time", clock)

    def step(ids):
        assert len({index % 3 for index in ids}) == 1
        clock.compute([TEXT[ids].max()] * len(ids))

    loader = BucketLoader(range(len(TEXT)), TEXT, batch_size=4, groups=np.arange(len(TEXT)) % 3, collate_fn=list)
    assert find_quadratic_length(loader, step, network()) == 150


def test_noise_and_stalls_move_the_value_little(monkeypatch):
    found = [measure(monkeypatch, Clock(150, fixed=100, noise=0.03, stalls=0.3, seed=seed)) for seed in range(3)]
    assert found == pytest.approx([150] * 3, rel=0.2)


def test_a_step_with_no_attention_needs_no_value(monkeypatch):
    assert {measure(monkeypatch, Clock(fixed=100, noise=0.02, seed=seed)) for seed in range(3)} == {None}


@pytest.mark.parametrize("lengths", [[50] * 100, [0] * 10, [7]], ids=["equal", "empty", "one"])
def test_examples_of_one_length_need_no_value(monkeypatch, lengths):
    assert measure(monkeypatch, Clock(150), lengths) is None


def _measure_on_unequal_ranks():
    rank = torch.distributed.get_rank()
    clock = timer.time = Clock(100 + 100 * rank, fixed=3000 * rank)  # the slow rank can afford fewer rounds
    model = torch.nn.parallel.DistributedDataParallel(network())
    optimizer = torch.optim.Adam(model.parameters())

    def step(batch):
        clock.forward(batch)
        mean_loss(model, batch).backward()
        optimizer.step()

    random_state = torch.get_rng_state()
    found = find_quadratic_length(loader_for(TEXT, 200), step, model, optimizer)
    assert all(map(torch.equal, model.parameters(), network().parameters()))
    assert (optimizer.state, model.module[0].weight.grad) == ({}, None)
    assert torch.equal(random_state, torch.get_rng_state())
    return found


def test_the_ranks_agree_and_the_model_is_left_alone():
    first, second = run_ranks(_measure_on_unequal_ranks, 2)
    assert 100 < first == second < 200
