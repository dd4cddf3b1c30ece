import itertools

import pytest
import torch

from accelerate_ext import predict, prepare_loader
from lightning_ext import TokenMeanLoss
from tests.accelerate.harness import accelerator_for, train
from tests.lightning.harness import Recorder, SaveEachBatch, trainer_for
from tests.lightning.test_evaluation import Scoring
from tests.metrics import single_process_scores
from tests.ranks import run_ranks
from tests.streams.sources import Stateful, Stream, length_of, stream_loader
from tests.toy import count_labels, epoch_ids, flat, worst_error

LENGTHS = [length_of(index) for index in range(100)]


def uneven():
    return stream_loader(Stateful(counts=[70, 0, 30]))


def _lightning(folder):
    def fit(lr, callbacks=(), checkpoint=None):
        module = Recorder(lr=lr, estimate=True)
        trainer = trainer_for(
            3,
            [*callbacks, TokenMeanLoss(count_labels)],
            max_epochs=2,
            accumulate_grad_batches=2,
            num_sanity_val_steps=2,
        )
        trainer.fit(module, uneven(), stream_loader(Stream(9)), ckpt_path=checkpoint)
        return module

    whole = fit(0.1, [SaveEachBatch(folder)])
    for name in (5, len(whole.trained) // 2, "end0", len(whole.trained) - 3):
        resumed = fit(0.1, checkpoint=folder / f"{name}.ckpt")
        assert resumed.trained == whole.trained[-len(resumed.trained) :]
        assert torch.equal(flat(resumed.parameters()), flat(whole.parameters()))
        assert resumed.validated[-1] == 1
    still, trainer = fit(0), trainer_for(3)
    return (
        (still.trained, still.gradients),
        trainer.validate(Scoring(), uneven(), verbose=False)[0],
        trainer.predict(Recorder(), uneven()),
    )


def test_lightning_trains_resumes_and_evaluates_on_uneven_streams(tmp_path):
    runs, logged, predicted = zip(*run_ranks(_lightning, 3, tmp_path, init=False), strict=True)
    assert [epoch_ids([trained for trained, _ in runs], epoch) for epoch in (0, 1)] == [list(range(100))] * 2
    assert worst_error(runs, LENGTHS) < 1e-9
    assert logged[0] == pytest.approx({"one_epoch": 1, "mean": 49.5, "sum": 5050} | single_process_scores(100))
    assert list(map(int, predicted[1])) == list(range(100))


def _accelerate(folder):
    def run(**options):
        return train(accelerator_for(3, gradient_accumulation_steps=2), uneven(), epochs=2, **options)

    whole = run(save=folder)
    assert torch.equal(run(load=folder / "5")[2], whole[2])
    return run(lr=0)[:2], predict(
        prepare_loader(accelerator_for(3), stream_loader(Stream(100))), lambda batch: batch["id"]
    )


def test_accelerate_trains_resumes_and_predicts_on_uneven_streams(tmp_path):
    runs, predicted = zip(*run_ranks(_accelerate, 3, tmp_path, init=False), strict=True)
    assert [epoch_ids([trained for trained, _ in runs], epoch) for epoch in (0, 1)] == [list(range(100))] * 2
    assert worst_error(runs, LENGTHS) < 1e-9
    assert list(map(int, predicted[2])) == list(range(100))


class Endless(Stream):
    def indices(self):
        return itertools.count()


def _endless():
    module, trainer = Recorder(), trainer_for(2, max_steps=25, max_epochs=-1)
    trainer.fit(module, stream_loader(Endless()))
    return module.trained


def test_an_endless_stream_stops_at_max_steps():
    records = run_ranks(_endless, 2, init=False)
    assert [len(rank) for rank in records] == [25, 25]
    assert len(set(epoch_ids(records, 0))) == len(epoch_ids(records, 0))
