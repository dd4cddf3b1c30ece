"""A release of Lightning that moves a private name gives an error as the run starts."""

from importlib import import_module

import pytest
import pytorch_lightning
import torch

from lightning_ext import Bucketing, TokenMeanLoss
from rankwise.loading.guards import LOADER_MISUSE, SAMPLER_MISUSE
from tests.lightning.harness import Recorder, SaveEachBatch, trainer_for
from tests.ranks import run_ranks
from tests.toy import flat, loader_for, mean_loss, network


def test_a_moved_name_is_an_error_before_any_training():
    trainer, module = trainer_for(), Recorder()
    del trainer.fit_loop.epoch_loop._batches_that_stepped
    with pytest.raises(RuntimeError, match=r"lightning \S+ no longer has .*_batches_that_stepped.*Upgrade rankwise"):
        trainer.fit(module, loader_for(3))
    assert module.trained == []


@pytest.mark.parametrize("name", sorted({*LOADER_MISUSE, *SAMPLER_MISUSE}))
def test_the_modules_that_the_guards_watch_exist(name):
    assert import_module(name).__name__ == name


class OtherPackageModule(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.trained = network(), []

    def training_step(self, batch):
        self.trained.append(batch["id"].tolist())
        return mean_loss(self.net, batch)

    def validation_step(self, batch):
        self.log("mean", batch["id"].float().mean(), sync_dist=True)

    def predict_step(self, batch):
        return batch["id"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def _other_package(folder):
    def fit(callbacks=(), checkpoint=None):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        callbacks = [*callbacks, Bucketing(), TokenMeanLoss("labels")]
        trainer = pytorch_lightning.Trainer(accelerator="cpu", devices=2, max_epochs=2, callbacks=callbacks, **quiet)
        trainer.fit(module := OtherPackageModule(), loader_for(40), loader_for([40] * 3), ckpt_path=checkpoint)
        return trainer, module

    _, whole = fit([SaveEachBatch(folder, only=3)])
    trainer, resumed = fit(checkpoint=folder / "3.ckpt")
    assert torch.equal(flat(whole.parameters()), flat(resumed.parameters()))
    mean = float(trainer.callback_metrics["mean"])
    return whole.trained, mean, [int(index) for index in trainer.predict(resumed, loader_for(9))]


def test_the_callbacks_work_under_the_pytorch_lightning_package(tmp_path):
    trained, means, predicted = zip(*run_ranks(_other_package, 2, tmp_path, init=False), strict=True)
    assert sorted(index for rank in trained for batch in rank for index in batch) == sorted([*range(40)] * 2)
    assert (means, predicted[0]) == ((1, 1), list(range(9)))
