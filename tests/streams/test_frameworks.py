import itertools

import pytest
import torch

from accelerate_ext import predict, prepare_loader
from lightning_ext import TokenMeanLoss
from rankwise import Mix, Shards
from tests.accelerate.harness import accelerator_for, train
from tests.lightning.harness import Recorder, SaveEachBatch, trainer_for
from tests.lightning.test_evaluation import Scoring
from tests.metrics import single_process_scores
from tests.ranks import run_ranks
from tests.streams.sources import Stateful, Stream, length_of, shards_of, stream_loader
from tests.toy import Sequences, count_labels, epoch_ids, example, flat, ids_in, relative_error, true_gradient

LENGTHS = [length_of(index) for index in range(100)]


def uneven():
    return stream_loader(Stateful(counts=[70, 0, 30]))


def check_gradients(ranks):
    """Each step has the gradient of its summed loss. The divisor follows the steps, which shrink as ranks run out."""
    data = Sequences(LENGTHS)
    for step, gradients in enumerate(zip(*(gradients for _, gradients in ranks), strict=True)):
        expected = true_gradient(
            data, {index for trained, _ in ranks for _, at, ids in trained if at == step for index in ids}
        )
        divisor = expected.norm() / gradients[0].norm()
        assert 60 < divisor < 360  # a full step has 3 ranks x 2 batches x 60 tokens
        assert all(relative_error(found * divisor, expected) < 1e-9 for found in gradients)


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
    check_gradients(runs)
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
    check_gradients(runs)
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


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_limit_train_batches_goes_on_through_a_stream_and_resumes(tmp_path, workers):
    def fit(callbacks=(), checkpoint=None):
        module, dataset = Recorder(), Stream(24)
        loader = stream_loader(dataset, length=lambda _: 20, buffer_size=9, num_workers=workers)
        trainer_for(1, callbacks, max_epochs=4, limit_train_batches=2).fit(module, loader, ckpt_path=checkpoint)
        return module.trained, dataset.made

    trained, made = fit([SaveEachBatch(tmp_path)])
    assert ids_in(ids for _, _, ids in trained) == list(range(24))
    assert made == (0 if workers else 24)
    for name, done in (("end1", 4), (3, 3), (4, 4)):
        assert fit(checkpoint=tmp_path / f"{name}.ckpt")[0] == trained[done:]


def _examples(shard):
    return (example(index, length_of(index)) for index in shard)


def _mixed(folder, world, checkpoint, steps):
    sources = {name: Shards(shards_of([15] * 4, first).shards, _examples) for name, first in (("a", 0), ("b", 60))}
    module = Recorder()
    trainer = trainer_for(world, max_steps=steps)
    loader = stream_loader(Mix(sources, weights={"a": 1, "b": 1}, epoch_size=120), sharded=None)
    trainer.fit(module, loader, ckpt_path=checkpoint)
    trainer.save_checkpoint(folder / f"{world}.ckpt")
    return module.trained


@pytest.mark.slow
def test_lightning_resumes_a_mix_of_shards_on_other_ranks(tmp_path):
    before = run_ranks(_mixed, 3, tmp_path, 3, None, 4, init=False)
    after = run_ranks(_mixed, 2, tmp_path, 2, tmp_path / "3.ckpt", -1, init=False)
    assert epoch_ids(before + after, 0) == list(range(120))


def _same_weights(world, max_tokens):
    module = Recorder()
    loader = stream_loader(Stream(200), max_tokens=max_tokens, step_tokens=320, buffer_size=100)
    trainer_for(world).fit(module, loader)
    accelerated = train(
        accelerator_for(world), stream_loader(Stream(200), max_tokens=max_tokens, step_tokens=320, buffer_size=100)
    )
    return torch.cat([flat(module.parameters()), accelerated[2]])


@pytest.mark.slow
def test_step_tokens_gives_a_common_stream_the_same_weights_on_any_ranks():
    (alone,), (together, *_) = (
        run_ranks(_same_weights, 1, 1, 200, init=False),
        run_ranks(_same_weights, 3, 3, 30, init=False),
    )
    assert torch.allclose(alone, together, rtol=0, atol=1e-9)
