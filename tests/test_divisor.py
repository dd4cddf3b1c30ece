"""Gradients keep their usual size: for any seed, order and masking, and when the data changes."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import accelerate_ext
import lightning_ext
from rankwise import BucketLoader, Mix, StreamBucketLoader, TokenMeanLoss, sum_of_parts
from rankwise.training.weights import LossWeights
from tests.accelerate.harness import accelerator_for
from tests.lightning.harness import Recorder, trainer_for
from tests.ranks import run_ranks
from tests.toy import Sequences, collate, count_labels, flat, lengths_of, loader_for, mean_loss, network, relative_error


def answers(batch):
    return sum(answer for _, answer in batch)


def rows_of(lengths, counts):
    """Each example is its length and the number of its labels."""
    return list(zip(np.asarray(lengths).tolist(), np.asarray(counts).tolist(), strict=True))


def indexed(rows, **options):
    return BucketLoader(rows, [length for length, _ in rows], collate_fn=list, **options)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def streamed(rows, **options):
    return StreamBucketLoader(Stream(rows), length=lambda row: row[0], collate_fn=list, sharded=False, **options)


def weight_of(token_mean, batch):
    mean = torch.ones((), dtype=torch.float64, requires_grad=True)
    token_mean(mean, batch).backward()
    return mean.grad.item()


def sizes(loader, token_mean=None):
    """Each batch's gradient, where a plain mean's would be 1."""
    token_mean = token_mean or TokenMeanLoss(loader, count=answers)
    return np.array([weight_of(token_mean, batch) for batch in loader])


def long_prompts(seed, examples=1500):
    rng = np.random.default_rng(seed)
    return rows_of(rng.lognormal(6, 1.1, examples).clip(20, 4096).astype(int), rng.integers(1, 20, examples))


def truncated(seed):
    """The longest examples have lost their answers, but for a last label in a few."""
    rng = np.random.default_rng(seed)
    prompts, full = rng.lognormal(5.5, 1, 2000).astype(int) + 1, rng.integers(50, 200, 2000)
    return rows_of(np.minimum(prompts + full, 512), np.clip(512 - prompts, rng.random(2000) < 0.02, full))


@pytest.mark.parametrize("order", ["stratified", "synced", "fixed"])
@pytest.mark.parametrize("seed", range(3))
def test_long_prompts_with_short_answers(seed, order):
    assert sizes(indexed(long_prompts(seed), max_tokens=4096, seed=seed, order=order)).mean() == pytest.approx(
        1, abs=0.1
    )


@pytest.mark.parametrize("order", ["stratified", "fixed"])
@pytest.mark.parametrize("seed", range(3))
def test_truncated_answers_with_the_costliest_steps_first(seed, order):
    loader = indexed(truncated(seed), max_tokens=1024, seed=seed, order=order, costliest_first=True)
    assert sizes(loader).mean() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("rows", [long_prompts, truncated])
@pytest.mark.parametrize("seed", range(2))
def test_a_stream(rows, seed):
    assert sizes(streamed(rows(seed), max_tokens=4096, seed=seed, buffer_size=500)).mean() == pytest.approx(1, abs=0.15)


def rare_answers(seed, examples):
    rng = np.random.default_rng(seed)
    lengths = rng.lognormal(5, 1, examples).clip(4, 1024).astype(int)
    return rows_of(lengths, np.where(rng.random(examples) < 0.03, lengths, 0))


@pytest.mark.parametrize("seed", range(10, 13))
def test_labels_in_only_a_few_examples(seed):
    assert sizes(indexed(rare_answers(seed, 1500), batch_size=4, seed=seed)).mean() == pytest.approx(1, abs=0.05)
    assert sizes_under_a_stock_loader(rare_answers(seed, 16_000))[500:].mean() == pytest.approx(1, abs=0.15)


def test_the_divisor_stands_still_while_the_data_does():
    loader = indexed(long_prompts(0), max_tokens=8192)
    token_mean = TokenMeanLoss(loader, count=answers)
    divisors = [answers(batch) / weight_of(token_mean, batch) for _ in range(3) for batch in loader]
    assert divisors == pytest.approx([divisors[0]] * len(divisors), rel=1e-12)


@pytest.mark.parametrize("count", [answers, "examples"])
def test_a_mix_whose_weights_move(count):
    parts = {"short": rows_of([10] * 3000, [5] * 3000), "long": rows_of([250] * 3000, [5] * 3000)}
    lengths = {name: [length for length, _ in rows] for name, rows in parts.items()}
    mix = Mix(parts, lengths=lengths, weights={"short": 99, "long": 1}, epoch_size=2000)
    loader = BucketLoader(mix, mix.lengths, max_tokens=2000, collate_fn=list)
    token_mean = TokenMeanLoss(loader, count=count)
    for share in (1, 50, 99):
        mix.weights = {"short": 100 - share, "long": share}
        assert sizes(loader, token_mean).mean() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("make", [indexed, streamed])
def test_ten_examples_and_then_the_full_data(make):
    rows = rows_of(lengths_of(6400), [3] * 6400)
    trial, full = make(rows[:10], max_tokens=7000), make(rows, max_tokens=7000)
    sizes(trial)
    full.load_state_dict(json.loads(json.dumps(trial.state_dict())))
    assert sizes(full).mean() == pytest.approx(1, abs=0.1)


def changing(factor, seed, examples=2400):
    """Half way, the answers become `factor` times as long. The lengths do not show it."""
    rng = np.random.default_rng(seed)
    counts = rng.integers(10, 30, examples) * np.where(np.arange(examples) < examples // 2, 1, factor)
    return rows_of(rng.integers(50, 150, examples), counts)


def sizes_under_a_stock_loader(rows):
    weights, found = LossWeights(answers), []
    for batch in DataLoader(rows, 8, collate_fn=list):
        weights.begin_batch(batch, [], accumulation=1, ends_step=True)
        mean = torch.ones((), requires_grad=True)
        weights.weigh(weighted := mean.view_as(mean))
        weighted.backward()
        found.append(mean.grad.item())
    return np.array(found)


@pytest.mark.parametrize("factor", [0.04, 0.7, 1.4, 30])
@pytest.mark.parametrize("ours", [True, False], ids=["a stream", "a stock loader"])
def test_a_lasting_change_is_followed_within_fifty_steps(factor, ours):
    rows = changing(factor, seed=0)
    found = sizes(streamed(rows, max_tokens=900, buffer_size=100)) if ours else sizes_under_a_stock_loader(rows)
    change = len(found) // 2
    assert found[: change - 10].mean() == pytest.approx(1, abs=0.15)
    assert found[change + 50 : change + 80].mean() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("factor", [0.05, 0.8, 1.2, 30])
def test_a_change_is_followed_as_soon_where_steady_counts_are_seldom_sent(factor):
    for change in range(64, 72):
        found = sizes_under_a_stock_loader(
            rows_of([10] * 8 * 130, [100] * 8 * change + [100 * factor] * 8 * (130 - change))
        )
        assert found[change + 50 :] == pytest.approx(1, abs=0.15)


def _steady_divisors(state, stop):
    """Every token is a label, until the masks change at step 45."""
    lengths = np.random.default_rng(0).integers(10, 60, 4000)
    loader = indexed(rows_of(lengths, lengths), max_tokens=300, step_tokens=1200, seed=0)
    token_mean = TokenMeanLoss(loader, count=lambda batch: answers(batch) * (1 + (steps_done() >= 45)))
    if state:
        loader.load_state_dict(state)

    def steps_done():
        return loader.step.after.optimizer_steps - loader.step.ends_step

    divisors, states = {}, {}
    with mock.patch("torch.distributed.all_reduce", wraps=torch.distributed.all_reduce) as all_reduce:
        for batch in loader:
            if weight := weight_of(token_mean, batch):
                divisors[steps_done()] = answers(batch) * torch.distributed.get_world_size() / weight
            if loader.ends_step and steps_done() in stop:
                states[steps_done()] = json.loads(json.dumps(loader.state_dict()))
    return divisors, states, all_reduce.call_count


def _after_each(states):
    return [_steady_divisors(state, ())[0] for state in states.values()]


def test_steady_counts_are_seldom_sent_and_a_resume_changes_no_divisor():
    expected, states, all_reduces = run_ranks(_steady_divisors, 2, None, range(40, 60, 3))[0]
    assert all_reduces < 0.7 * len(expected)
    assert expected[100] == pytest.approx(expected[0], rel=0.1) != pytest.approx(expected[50], rel=0.3)
    for found in run_ranks(_after_each, 1, states)[0]:
        assert found == pytest.approx({step: expected[step] for step in found}, rel=1e-9)


def test_a_stock_loaders_first_batch_does_not_set_the_run():
    rows = rows_of([10] * 8, [2] * 8) + changing(1, seed=1)
    assert sizes_under_a_stock_loader(rows)[10:60].mean() == pytest.approx(1, abs=0.15)


def test_a_steps_own_count_does_not_move_its_divisor():
    rows = changing(1, seed=0, examples=400)
    usual = sizes_under_a_stock_loader(rows)
    for step in (1, 7, 8, 32):
        heavier = [(length, count * (100 if place // 8 == step else 1)) for place, (length, count) in enumerate(rows)]
        assert sizes_under_a_stock_loader(heavier)[step] == pytest.approx(100 * usual[step])


def _divisors_by_step(make, state=None, stop=None):
    """The first divisor comes from a sample, and the masks then change."""
    rows = changing(1, seed=0, examples=1500)
    loader = make(rows, max_tokens=300, step_tokens=1200, seed=0)
    token_mean = TokenMeanLoss(loader, count=lambda batch: answers(batch) * (1 + 2 * (steps_done() >= 20)))
    if state:
        loader.load_state_dict(state)

    def steps_done():
        return loader.step.after.optimizer_steps - loader.step.ends_step

    divisors = {}
    for batch in loader:
        weight = weight_of(token_mean, batch)
        if weight:
            divisors[steps_done()] = answers(batch) * torch.distributed.get_world_size() / weight
        if not loader.ends_step and steps_done() == stop:
            state = json.loads(json.dumps(loader.state_dict()))
    return divisors, state


def _each_source(states, stop):
    return [_divisors_by_step(make, state, stop) for make, state in zip((indexed, streamed), states, strict=True)]


def test_the_divisors_are_the_same_on_any_ranks_and_after_a_resume():
    alone = run_ranks(_each_source, 1, [None, None], 34)[0]
    together = run_ranks(_each_source, 2, [None, None], 34)
    resumed = run_ranks(_each_source, 3, [state for _, state in together[0]], None)[0]
    for source, (expected, _) in enumerate(alone):
        assert expected[80] == pytest.approx(expected[0], rel=0.1) != pytest.approx(expected[30], rel=0.5)
        assert together[0][source][1]["divisors"] == together[1][source][1]["divisors"]
        assert min(resumed[source][0]) == 34
        for found, _ in (together[0][source], resumed[source]):
            assert found == pytest.approx({step: expected[step] for step in found}, rel=1e-9)


def test_the_sample_draws_nothing_from_the_users_random_streams():
    loader = BucketLoader(range(200), [10] * 200, max_tokens=50, collate_fn=lambda rows: torch.rand(len(rows)))
    torch.manual_seed(0)
    expected = torch.cat(list(loader))
    torch.manual_seed(0)
    token_mean = TokenMeanLoss(loader, count=len)
    assert torch.equal(torch.cat([batch for batch in loader if weight_of(token_mean, batch)]), expected)


def test_labels_that_the_loop_masks_itself_are_counted_as_it_has_them():
    loader = indexed(changing(1, seed=0, examples=800), max_tokens=900)
    token_mean = TokenMeanLoss(loader, count=answers)
    found = [weight_of(token_mean, [(length, count / 10) for length, count in batch]) for batch in loader]
    assert np.mean(found) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("examples", [30, 20_000])
@pytest.mark.parametrize("make", [indexed, streamed])
def test_it_is_an_error_if_every_label_is_masked(make, examples):
    with pytest.raises(ValueError, match="every label is masked"):
        sizes(make(rows_of([10] * examples, [0] * examples), max_tokens=100))


def test_it_is_an_error_under_lightning_with_a_stock_loader_too():
    stock = DataLoader(Sequences(lengths_of(12), unlabelled=range(12)), 4, collate_fn=collate)
    with pytest.raises(ValueError, match=r"Every label is masked \(-100\) in the first 3 optimizer steps"):
        trainer_for(callbacks=[lightning_ext.TokenMeanLoss("labels")]).fit(Recorder(), stock)


PART_COUNTS = {"mel": count_labels, "duration": "examples"}


def two_parts(model, batch):
    """A mean over frames, and a mean over examples."""
    return sum_of_parts(mel=mean_loss(model, batch), duration=0.3 * model(batch["tokens"][:, 0]).square().mean())


class TwoParts(Recorder):
    def training_step(self, batch, batch_idx):
        return two_parts(self.net, batch)


def _two_parts_under_each_framework():
    module, loader = TwoParts(lr=0), loader_for(48, step_tokens=160)
    trainer_for(2, [lightning_ext.TokenMeanLoss(PART_COUNTS)]).fit(module, loader)
    found = [sum(module.gradients)]

    accelerator = accelerator_for(2)
    model, token_mean = accelerator.prepare(network()), accelerate_ext.TokenMeanLoss(accelerator, count=PART_COUNTS)
    for batch in accelerate_ext.prepare_loader(accelerator, loader_for(48, step_tokens=160)):
        with accelerator.accumulate(model):
            token_mean.backward(two_parts(model, batch), batch)
    return [*found, flat(parameter.grad for parameter in model.parameters())]


def test_each_part_of_a_loss_is_weighted_by_its_own_count():
    model = network()
    whole = two_parts(model, collate([Sequences(lengths_of(48))[index] for index in range(48)]))
    expected = flat(torch.autograd.grad(whole, list(model.parameters())))
    for found in run_ranks(_two_parts_under_each_framework, 2, init=False)[0]:
        assert relative_error(found / found.norm(), expected / expected.norm()) < 1e-9


@pytest.mark.parametrize("loss", [mean_loss, lambda model, batch: two_parts(model, batch) + mean_loss(model, batch)])
def test_a_loss_that_is_not_the_sum_of_the_counted_parts_is_refused(loss):
    loader = loader_for(20)
    token_mean, batch = TokenMeanLoss(loader, count=PART_COUNTS), next(iter(loader))
    with pytest.raises(ValueError, match=r"sum_of_parts\(mel=\.\.\., duration=\.\.\.\)"):
        token_mean(loss(network(), batch), batch)
