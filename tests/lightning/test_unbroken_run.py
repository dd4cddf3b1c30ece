"""What else a resume must get right for the run to be the unbroken one."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, RichProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger

from tests.lightning.harness import Recorder, SaveEachBatch, trainer_for
from tests.ranks import run_ranks
from tests.toy import flat, lengths_of, loader_for, relative_error

FIVE_BATCHES = [20] * 10


class Plateau(Recorder):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("flat", 1.0)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.4)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "flat"}}


class SaveAfterValidation(SaveEachBatch):
    def on_validation_end(self, trainer, module):
        trainer.save_checkpoint(f"{self.folder}/validated{len(module.trained)}.ckpt")


@pytest.mark.parametrize(("bar", "interval"), [(TQDMProgressBar, 1.0), (RichProgressBar, 2)])
def test_a_validation_and_a_plateau_step_that_were_due_are_made_up(tmp_path, bar, interval):
    def fit(callbacks=(), checkpoint=None):
        trainer = trainer_for(callbacks=[*callbacks, bar()], max_epochs=3, val_check_interval=interval)
        trainer.fit(module := Plateau(), loader_for(FIVE_BATCHES), loader_for(4), ckpt_path=checkpoint)
        return trainer.optimizers[0].param_groups[0]["lr"], len(module.validated), flat(module.parameters()).tolist()

    rate, validations, weights = fit([SaveAfterValidation(tmp_path)])
    assert rate == 0.1
    done = {10: 1, "validated10": 2, "end1": 2, 15: 2} if interval == 1.0 else {7: 2, "validated7": 3, 8: 3, 10: 4}
    for name, validated in done.items():
        assert fit(checkpoint=tmp_path / f"{name}.ckpt") == (rate, validations - validated, weights), name


def _dropout(folder):
    def fit(callbacks=(), checkpoint=None):
        module = Recorder()
        module.net.insert(1, torch.nn.Dropout(0.5))
        torch.manual_seed(int(torch.distributed.get_rank()) + 10 * bool(checkpoint))
        trainer = trainer_for(2, callbacks, max_epochs=2, accumulate_grad_batches=2)
        trainer.fit(module, loader_for([20] * 20, seed=0), ckpt_path=checkpoint)
        return flat(module.parameters())

    whole = fit([SaveEachBatch(folder)])
    return [torch.equal(whole, fit(checkpoint=folder / f"{name}.ckpt")) for name in (2, 3, 5, "end0")]


def test_dropout_goes_on_with_each_ranks_own_random_state(tmp_path):
    assert run_ranks(_dropout, 2, tmp_path) == [[True] * 4] * 2


class Growing(L.LightningDataModule):
    def __init__(self, budget):
        super().__init__()
        self.budget = budget

    def train_dataloader(self):
        return loader_for([20] * (8 + 4 * self.trainer.current_epoch), self.budget)


@pytest.mark.parametrize("budget", [40, 20])
def test_reloaded_loaders_over_growing_data(tmp_path, budget):
    def fit(budget, callbacks=(), checkpoint=None):
        trainer = trainer_for(callbacks=callbacks, max_epochs=5, reload_dataloaders_every_n_epochs=2)
        trainer.fit(module := Recorder(estimate=True), Growing(budget), ckpt_path=checkpoint)
        return flat(module.parameters())

    whole = fit(40, [SaveEachBatch(tmp_path)])
    for name in (2, 4, 6, "end1", 10, "end2", 19):
        assert relative_error(fit(budget, checkpoint=tmp_path / f"{name}.ckpt"), whole) < 1e-9, name


@pytest.mark.parametrize("scheduled", [False, True])
def test_limits_and_a_schedule_of_accumulation_hold_under_a_smaller_budget(tmp_path, scheduled):
    def fit(budget, callbacks=(), checkpoint=None):
        schedule = [GradientAccumulationScheduler({1: 2, 2: 3})] * scheduled
        limits = {} if scheduled else {"limit_train_batches": 4, "val_check_interval": 2}
        trainer = trainer_for(callbacks=[*callbacks, *schedule], max_epochs=3, **limits)
        trainer.fit(module := Recorder(), loader_for([20] * 12, budget), loader_for(2), ckpt_path=checkpoint)
        return module

    whole = fit(40, [SaveEachBatch(tmp_path)])
    for name in (1, "end0", 9):
        resumed = fit(20, checkpoint=tmp_path / f"{name}.ckpt")
        assert relative_error(flat(resumed.parameters()), flat(whole.parameters())) < 1e-9, name
        assert resumed.validated == whole.validated[-len(resumed.validated) :]


class Reading(L.Callback):
    def __init__(self, loader, validation):
        self.loader, self.validation, self.states, self.validated = loader, validation, [], []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        loader = self.loader
        assert (loader.epoch, loader.step.number) == (trainer.current_epoch, batch_idx + 1)
        assert loader.step.indices == batch["id"].tolist()

    def on_train_batch_end(self, trainer, *_):
        state = self.loader.state_dict()
        assert state == trainer.train_dataloader.state_dict()
        self.states.append((state["epoch"], state["steps"], self.loader.filler))

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.validated.append(self.validation.step.indices)


def _truth():
    reading = Reading(loader_for([40] * 5), loader_for(60))
    trainer = trainer_for(2, [reading], max_epochs=2, accumulate_grad_batches=2, limit_val_batches=2)
    trainer.fit(Recorder(), reading.loader, reading.validation)
    return reading.states, reading.validated


def test_the_loader_tells_the_truth_and_validation_gets_the_same_subset():
    ranks = run_ranks(_truth, 2, init=False)
    for states, validated in ranks:
        assert [state[:2] for state in states] == [(0, 0), (0, 2), (1, 0), (1, 0), (1, 2), (2, 0)]
        assert validated[:2] == validated[2:]
    assert sum(filler for states, _ in ranks for *_, filler in states) == 2


def test_throughput_reaches_the_logger(tmp_path):
    logger = CSVLogger(tmp_path)
    trainer_for(logger=logger, max_epochs=2, log_every_n_steps=5).fit(Recorder(), loader_for(60))
    header, *rows = (
        line.split(",") for line in (tmp_path / "lightning_logs/version_0/metrics.csv").read_text().split()
    )
    last = dict(zip(header, map(float, rows[-1]), strict=True))
    assert last["rankwise/tokens_trained"] == 2 * lengths_of(60).sum()
    assert last["rankwise/tokens_per_second"] > 0 <= last["rankwise/padding"] < 0.5
