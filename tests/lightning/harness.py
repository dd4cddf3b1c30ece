"""A module that records what it is given, and a quiet Trainer."""

import warnings

import lightning as L
import torch

from lightning_ext import Bucketing, TokenMeanLoss
from tests.toy import count_labels, flat, mean_loss, network


class Recorder(L.LightningModule):
    def __init__(self, lr=0.1, estimate=False, dtype=torch.float64):
        super().__init__()
        self.net, self.lr, self.estimate = network(dtype), lr, estimate
        self.trained, self.validated, self.epoch_starts, self.gradients = [], [], [], []

    def training_step(self, batch, batch_idx):
        parts = batch if isinstance(batch, list) else [batch]
        loader = self.trainer.train_dataloader
        step = loader.step_at(batch_idx) if hasattr(loader, "step_at") else None
        ids = [[] if part is None or (step and step.filler) else part["id"].tolist() for part in parts]
        if step and ids[0]:
            ids[0] = ids[0][: len(step.indices)]  # a fixed shape may have spare rows
        self.trained.append((self.current_epoch, self.global_step, ids if isinstance(batch, list) else ids[0]))
        return sum(mean_loss(self.net, part) for part in parts if part is not None)

    def forward(self, batch):
        return batch["id"]

    def validation_step(self, batch, batch_idx):
        if batch_idx == 0:
            self.validated.append(self.current_epoch)

    def on_train_epoch_start(self):
        self.epoch_starts.append(self.current_epoch)

    def on_before_optimizer_step(self, optimizer):
        self.gradients.append(flat(p.grad for p in self.parameters()).clone())

    def configure_optimizers(self):
        if self.estimate:
            self.estimate = self.trainer.estimated_stepping_batches
        optimizer = torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.5)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def count_parts(batch):
    return sum(count_labels(part) for part in batch if part) if isinstance(batch, list) else count_labels(batch)


def trainer_for(world=1, callbacks=(), bucketing=True, weighted=True, **options):
    warnings.simplefilter("ignore")
    defaults = {
        "accelerator": "cpu",
        "devices": world,
        "strategy": "ddp" if world > 1 else "auto",
        "logger": False,
        "enable_checkpointing": any(isinstance(c, L.pytorch.callbacks.ModelCheckpoint) for c in callbacks),
        "enable_progress_bar": any(isinstance(c, L.pytorch.callbacks.ProgressBar) for c in callbacks),
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "max_epochs": 1,
    }
    if weighted and not any(isinstance(callback, TokenMeanLoss) for callback in callbacks):
        callbacks = [*callbacks, TokenMeanLoss(count_parts)]
    return L.Trainer(callbacks=[*callbacks, *([Bucketing()] if bucketing else [])], **defaults | options)


class SaveEachBatch(L.Callback):
    """Comes before Bucketing in the list, as a user's callback may."""

    def __init__(self, folder, only=None):
        self.folder, self.only = folder, only

    def on_train_batch_end(self, trainer, module, *_):
        if self.only in (None, len(module.trained)):
            trainer.save_checkpoint(f"{self.folder}/{len(module.trained)}.ckpt")

    def on_train_epoch_end(self, trainer, module):
        if self.only is None:
            trainer.save_checkpoint(f"{self.folder}/end{trainer.current_epoch}.ckpt")
