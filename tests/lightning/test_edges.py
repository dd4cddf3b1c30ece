"""Small data, reordering collators, and counts in optimizer steps."""

from functools import partial
from itertools import pairwise

import lightning as L
import numpy as np
import pytest
import torch

from lightning_ext import BucketLoader, StreamBucketLoader
from tests.lightning.harness import Recorder, trainer_for
from tests.ranks import run_ranks
from tests.toy import Sequences, collate, lengths_of, loader_for


class LogsDoubles(Recorder):
    def validation_step(self, batch, batch_idx):
        for reduction in ("mean", "max", "sum"):
            self.log(reduction, batch["id"].double().mean() + 1, reduce_fx=reduction, sync_dist=True)


def _validate_two_examples():
    return trainer_for(3).validate(LogsDoubles(), loader_for([5, 6], max_tokens=6), verbose=False)


def test_float64_values_are_reduced_where_a_rank_has_only_a_filler():
    assert run_ranks(_validate_two_examples, 3, init=False) == [[pytest.approx({"mean": 1.5, "max": 2, "sum": 3})]] * 3


def longest_first(rows):
    return collate(sorted(rows, key=lambda row: -len(row["tokens"])))


class Writer(L.pytorch.callbacks.BasePredictionWriter):
    def __init__(self):
        super().__init__("batch")
        self.pairs = []

    def write_on_batch_end(self, trainer, module, prediction, batch_indices, *_):
        self.pairs += zip(batch_indices, prediction.tolist(), strict=False)


def _predict_sorted():
    lengths, writer = lengths_of(40), Writer()
    loader = BucketLoader(Sequences(lengths), lengths, max_tokens=80, collate_fn=longest_first)
    return [int(found) for found in trainer_for(2, [writer]).predict(Recorder(), loader)], writer.pairs


def test_predictions_and_writers_follow_a_collator_that_sorts():
    ranks = run_ranks(_predict_sorted, 2, init=False)
    assert [results for results, _ in ranks] == [list(range(40))] * 2
    assert sorted(pair for _, pairs in ranks for pair in pairs) == [(index, index) for index in range(40)]


class NotesValidations(Recorder):
    def on_validation_start(self):
        self.validated.append(self.global_step)

    def validation_step(self, batch, batch_idx):
        pass


@pytest.mark.parametrize("over_epochs", [False, True])
@pytest.mark.parametrize("max_tokens", [30, 120])
@pytest.mark.parametrize("stream", [False, True])
def test_val_check_interval_counts_optimizer_steps_under_step_tokens(stream, max_tokens, over_epochs):
    lengths = lengths_of(80)
    make = partial(BucketLoader, lengths=lengths)
    if stream:
        make = partial(StreamBucketLoader, length=lambda row: len(row["tokens"]), sharded=False)
    loader = make(Sequences(lengths), step_tokens=120, max_tokens=max_tokens, collate_fn=collate)
    module = NotesValidations()
    epochs = {"check_val_every_n_epoch": None} if over_epochs else {}
    trainer = trainer_for(max_epochs=2, val_check_interval=3, **epochs)
    trainer.fit(module, loader, torch.utils.data.DataLoader([0]))

    first_epoch = 1 + max(step for epoch, step, _ in module.trained if epoch == 0)
    starts = [0, trainer.global_step] if over_epochs else [0, first_epoch, trainer.global_step]
    expected = [np.arange(start + 3, end + 1, 3) for start, end in pairwise(starts)]
    assert module.validated == np.concatenate(expected).tolist()
    assert len(module.validated) >= 4
