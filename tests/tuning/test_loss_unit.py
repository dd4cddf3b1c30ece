"""The loader learns from `count` what the loss is a mean over."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

import accelerate_ext
from rankwise import BucketLoader, StreamBucketLoader, TokenMeanLoss
from tests.accelerate.harness import accelerator_for
from tests.lightning.harness import Recorder, trainer_for
from tests.ranks import run_ranks
from tests.toy import loader_for
from tests.tuning.clock import TEXT


def with_labels(labels_of):
    def collate(indices):
        labels = torch.full((len(indices), TEXT[indices].max()), -100)
        for row, index in enumerate(indices):
            labels[row, : labels_of(TEXT[index])] = 1
        return {"id": indices, "labels": labels}

    return collate


def loader_of(labels_of=lambda length: length, **options):
    return BucketLoader(range(len(TEXT)), TEXT, collate_fn=with_labels(labels_of), seed=0, **options)


def sizes(loader):
    return [len(batch["id"]) for batch in loader]


@pytest.mark.parametrize(
    ("count", "labels_of", "unit"),
    [
        ("examples", lambda length: length, "examples"),
        ("labels", lambda length: length, "tokens"),
        ("labels", lambda length: (length + 1) // 2, "tokens"),
        ("labels", lambda length: 1, "examples"),
        (lambda batch: len(batch["id"]), lambda length: length, "examples"),
        (lambda batch: (batch["labels"] > 0).sum(), lambda length: length, "tokens"),
        (lambda batch: batch["made by the loop"], lambda length: length, None),
        ({"ctc": "examples", "attention": "labels"}, lambda length: length, "examples"),
        (None, lambda length: length, None),
    ],
)
def test_the_unit_follows_what_is_counted(count, labels_of, unit):
    loader = loader_of(labels_of, batch_size=8, num_replicas=8, rank=0)
    batches, random_state = len(loader), torch.get_rng_state()
    TokenMeanLoss(loader, count=count)
    assert loader.state_dict()["loss_unit"] == unit
    assert len(sizes(loader)) == batches
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_loss_by_example_spreads_the_short_examples_and_a_resume_keeps_that():
    plain, loader, resumed = (loader_of(max_tokens=1000, num_replicas=4, rank=0) for _ in range(3))
    TokenMeanLoss(loader, count="examples")
    resumed.load_state_dict(loader.state_dict())
    unlimited, limited = sizes(plain), sizes(loader)
    assert max(limited) < 2.5 * np.mean(unlimited) < max(unlimited)
    assert sizes(resumed) == limited


def test_a_stream_gets_the_batches_that_indexed_data_does_under_a_loss_by_example():
    options = {"max_tokens": 1000, "num_replicas": 4, "rank": 0}
    plain, stream = (
        StreamBucketLoader(
            iter(range(len(TEXT))), length=TEXT.__getitem__, sharded=False, collate_fn=with_labels(int), **options
        )
        for _ in range(2)
    )
    indexed = loader_of(**options)
    for loader in (stream, indexed):
        TokenMeanLoss(loader, count="examples")
    unlimited, limited, expected = sizes(plain), sizes(stream), sizes(indexed)
    assert max(limited) < 2.5 * np.mean(unlimited) < max(unlimited)
    assert len(limited) == pytest.approx(len(expected), rel=0.05)


def _length_read_by_one_rank():
    loader = loader_of(max_tokens=1000)
    printed = len(loader) if dist.get_rank() == 0 else None
    TokenMeanLoss(loader, count="examples")
    return printed, len(loader), len(sizes(loader))


def test_a_length_that_any_rank_has_read_stays_true():
    (printed, *first), (_, *second) = run_ranks(_length_read_by_one_rank, 2)
    assert first == second == [printed, printed]


def _under_frameworks():
    loaders = [loader_for(TEXT[:40], None, batch_size=4) for _ in range(4)]
    trainer_for(1, limit_train_batches=1).fit(Recorder(), loaders[0])
    accelerator = accelerator_for(1)
    accelerate_ext.prepare_loader(accelerator, loaders[1])
    accelerate_ext.TokenMeanLoss(accelerator, count="labels")
    accelerate_ext.prepare_loader(accelerator, loaders[2])
    accelerate_ext.prepare_loader(accelerator, loaders[3], count="examples")
    return [loader.state_dict()["loss_unit"] for loader in loaders]


def test_lightning_and_accelerate_tell_their_loaders_whichever_is_made_first():
    assert run_ranks(_under_frameworks, 1, init=False) == [["tokens", "tokens", "tokens", "examples"]]
