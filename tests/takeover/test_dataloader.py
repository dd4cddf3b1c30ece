"""What is kept of an ordinary DataLoader, what is refused, and what the line at the start says."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.data import DataLoader, Sampler, SubsetRandomSampler, WeightedRandomSampler

from rankwise import Mix
from rankwise.takeover import StockEpoch, start_line, take_over
from rankwise.takeover.dataloader import sampling_of
from rankwise.takeover.options import checked_lengths
from tests.takeover.scripts import collate, length
from tests.toy import Sequences

LENGTHS = np.random.default_rng(0).lognormal(3, 0.8, 402).astype(int).clip(2, 120)
BATCH_SIZE = 8


def dataloader(collate_fn=collate, **options):
    options.setdefault("shuffle", "sampler" not in options)
    return DataLoader(Sequences(LENGTHS), BATCH_SIZE, collate_fn=collate_fn, **options)


def taken_over(stock_loader, lengths=LENGTHS, **options):
    stock = StockEpoch(BATCH_SIZE, len(stock_loader))
    takeover = take_over(stock_loader, lengths, sampling_of(stock_loader), stock, replicas=1, **options)
    takeover.loader.accumulation = 2
    return takeover


def padded_to(multiple, added=0, image=0):
    def collate_fn(rows):
        batch = collate(rows)
        width = batch["tokens"].shape[1]
        tokens = functional.pad(batch["tokens"], (0, added + -(width + added) % multiple))
        return {"id": batch["id"], "tokens": tokens, "images": torch.zeros(len(rows), image)}

    return collate_fn


def values_in(batch):
    return batch["tokens"].numel() + batch["images"].numel()


COLLATORS = {
    "plain": padded_to(1),
    "special tokens and a multiple": padded_to(32, added=2),
    "a fixed length": padded_to(128),
    "an image": padded_to(1, image=2000),
}


@pytest.mark.parametrize("max_tokens", [None, 300])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("name", COLLATORS)
def test_no_batch_holds_more_than_the_stock_loaders_largest_could(name, drop_last, max_tokens):
    stock = dataloader(COLLATORS[name], drop_last=drop_last)
    loader = taken_over(stock, max_tokens=max_tokens).loader
    batches = list(loader)
    largest = COLLATORS[name]([stock.dataset[LENGTHS.argmax()]] * BATCH_SIZE)
    assert max(map(values_in, batches)) <= values_in(largest)
    assert max(batch["tokens"].numel() for batch in batches) <= (max_tokens or largest["tokens"].numel())
    assert loader.steps_per_epoch == -(-len(stock) // 2)
    assert sorted(index for batch in batches for index in batch["id"].tolist()) == list(range(len(LENGTHS)))


def padding_of(loader):
    return 1 - LENGTHS.sum() / sum(batch["tokens"].numel() for batch in loader)


@pytest.mark.parametrize("groups", [None, np.arange(len(LENGTHS)) % 4])
def test_the_line_gives_the_padding_that_the_batches_have(groups):
    takeover = taken_over(dataloader(), groups=groups)
    line = start_line(takeover)
    assert line.startswith("rankwise: kept 26 optimizer steps an epoch, in 51 batches, with a mean of 7.9 examples.")
    before, after = map(int, re.search(r"Padding goes from (\d+)% to (\d+)%", line).groups())
    stock = dataloader(generator=torch.Generator().manual_seed(0))
    assert before / 100 == pytest.approx(np.mean([padding_of(stock) for _ in range(5)]), abs=0.04)
    assert after / 100 == pytest.approx(padding_of(takeover.loader), abs=0.02)


def test_the_line_says_what_could_not_be_kept():
    full_batches = taken_over(dataloader(drop_last=True), max_batch_size=BATCH_SIZE)
    assert "26 optimizer steps in place of 25" in start_line(full_batches)
    assert "Padding" not in start_line(taken_over(dataloader(), packed=True))
    assert "In 50 batches they would pass" in start_line(taken_over(dataloader(padded_to(128), drop_last=True)))


def test_groups_need_no_lengths_and_keep_their_labels_in_a_subset():
    labels = [[1, "1", (2, 3)][index % 3] for index in range(len(LENGTHS))]
    lengths = checked_lengths("Bucketing", None, {"groups": labels})
    takeover = taken_over(dataloader(sampler=SubsetRandomSampler(range(7, 90))), lengths, groups=labels)
    batches = [batch["id"].tolist() for batch in takeover.loader]
    assert sorted(index for ids in batches for index in ids) == list(range(7, 90))
    assert all(len({index % 3 for index in ids}) == 1 for ids in batches)
    assert "Padding" not in start_line(takeover)


def test_weights_that_make_no_whole_numbers_hold_over_the_epochs_and_beside_groups():
    weights, groups = np.linspace(0, 1, len(LENGTHS)), np.arange(len(LENGTHS)) % 2
    stock = dataloader(sampler=WeightedRandomSampler(weights.tolist(), num_samples=100))
    takeover = taken_over(stock, groups=groups)
    batches = [batch["id"].numpy() for _ in range(20) for batch in takeover.loader]
    assert all(len(set(groups[ids])) == 1 for ids in batches)
    assert "by their weights" in start_line(takeover)
    thirds = np.bincount(np.concatenate(batches) * 3 // len(LENGTHS))
    assert thirds == pytest.approx(2000 * np.array([1, 3, 5]) / 9, rel=0.15)


def test_a_mix_keeps_its_own_epoch_and_takes_no_second_sampler():
    mix = Mix({"all": Sequences(LENGTHS)}, lengths={"all": LENGTHS}, epoch_size=80)
    assert len(taken_over(DataLoader(mix, BATCH_SIZE, shuffle=True, collate_fn=collate)).loader) == 10
    with pytest.raises(ValueError, match="sampler and its Mix"):
        taken_over(DataLoader(mix, BATCH_SIZE, sampler=SubsetRandomSampler(range(9))))


def test_measuring_leaves_the_runs_random_numbers_alone():
    def augmenting(rows):
        random.random(), np.random.random(), torch.rand(1)
        return collate(rows)

    def draws_after(action):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        action()
        return random.random(), np.random.random(), torch.rand(1).item()

    assert draws_after(lambda: taken_over(dataloader(augmenting), length)) == draws_after(lambda: None)


class EverySecond(Sampler):
    def __iter__(self):
        return iter(range(0, len(LENGTHS), 2))


class Prefetching(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dataloader(sampler=EverySecond()), "a EverySecond, chooses examples in a way of its own"),
        (lambda: dataloader(sampler=[3, 1, 2]), "a list, chooses examples"),
        (lambda: dataloader(sampler=WeightedRandomSampler(LENGTHS, 9, replacement=False)), "replacement=False"),
        (lambda: DataLoader(Sequences(LENGTHS), batch_sampler=[[0, 1], [2]]), "chooses its own batches"),
        (lambda: DataLoader(Sequences(LENGTHS), batch_size=None), "batch_size=None"),
        (lambda: Prefetching(Sequences(LENGTHS)), "iterates in a way of its own"),
    ],
)
def test_what_cannot_be_kept_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sampling_of(make())


def test_wrong_arguments_name_the_fix():
    stock = dataloader()
    with pytest.raises(ValueError, match="402"):
        taken_over(stock, LENGTHS[:-1])
    with pytest.raises(ValueError, match="num_replicas=2"):
        take_over(stock, LENGTHS, replace(sampling_of(stock), replicas=2), StockEpoch(8, 26), replicas=1)
    with pytest.raises(TypeError, match="no option 'batch_size'"):
        checked_lengths("Bucketing", LENGTHS, {"batch_size": 4})
    with pytest.raises(ValueError, match="max_tokens= but no lengths="):
        checked_lengths("Bucketing", None, {"max_tokens": 4})
