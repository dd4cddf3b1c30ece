"""Small training jobs in which one rank goes wrong at its third batch."""

import os
import signal
import time

import lightning as L
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

from lightning_ext import RingDDPStrategy
from rankwise.watchdog.watchdog import Watchdog
from tests.rings.backends import device, set_timeout, start_world

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Faulty(Dataset):
    def __init__(self, fault, culprit):
        self.fault = fault if int(os.environ["RANK"]) == culprit else None

    def __len__(self):
        return 3 if self.fault == "short" else 4

    def __getitem__(self, index):
        if index == 2 and self.fault == "sleep":
            time.sleep(600)
        elif index == 2 and self.fault == "raise":
            raise ValueError("a corrupt sample")
        elif index == 2 and self.fault in ("SIGSTOP", "SIGKILL", "SIGTERM"):
            os.kill(os.getpid(), getattr(signal, self.fault))
        return torch.ones(4)


def shorten_timeout(seconds, group=None):
    """Only once all ranks are up, which can take long on a busy machine."""
    dist.barrier()
    set_timeout(seconds, group)


class Scale(torch.nn.Module):
    """It needs no matrix product, which the stand-in lacks."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.rand(1, 4))

    def forward(self, batch):
        return (batch * self.weight).sum(-1)


def train_plainly(loader, timeout):
    model = DistributedDataParallel(Scale().to(device()))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Watchdog():
        for step, batch in enumerate(loader):
            loss = model(batch.to(device())).sum()
            loss.backward()
            optimizer.step()
            loss.item()
            if step == 1 and timeout:
                shorten_timeout(timeout)


def plain_job(backend, fault, culprit, timeout, workers=0):
    start_world(backend)
    train_plainly(DataLoader(Faulty(fault, culprit), num_workers=workers), timeout)


class Line(L.LightningModule):
    def __init__(self, timeout=None):
        super().__init__()
        self.layer, self.timeout = Scale(), timeout

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert dist.get_world_size() == int(os.environ["WORLD_SIZE"])
        if batch_idx == 1 and self.timeout:
            shorten_timeout(self.timeout)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def validation_step(self, batch):
        return self.layer(batch)

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def make_trainer(strategy=None, **options):
    per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    defaults = {
        **QUIET,
        "max_epochs": 1,
        "devices": per_node,
        "num_nodes": int(os.environ["WORLD_SIZE"]) // per_node,
    }
    return L.Trainer(strategy=strategy or RingDDPStrategy(), **{**defaults, **options})


def lightning_job(fault, culprit, timeout, **options):
    trainer = make_trainer(use_distributed_sampler=False, **options)
    trainer.fit(Line(timeout), DataLoader(Faulty(fault, culprit)))
