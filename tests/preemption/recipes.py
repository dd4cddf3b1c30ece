"""Runs the recipes of docs/preemption.md as they are printed, on a tiny task."""

import contextlib
import os
import re
import signal
import warnings
from pathlib import Path

import fsspec
import lightning as L
import torch
from accelerate import Accelerator
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import accelerate_ext
import lightning_ext
import rankwise
from tests.launches.commands import ROOT
from tests.ranks import run_ranks
from tests.toy import Sequences, collate, flat, loader_for, mean_loss, network

BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/preemption.md").read_text(encoding="utf-8"), re.DOTALL)
RECIPES = dict(zip(["lightning", "accelerate", "fabric"], BLOCKS, strict=True))
LENGTHS, EPOCHS, STEPS_AN_EPOCH = [10] * 12, 2, 3


class Bucket(DirFileSystem):
    """A remote file system, whose paths mean nothing on this machine. Its files outlive a process."""

    protocol = "bucket"
    cachable = False

    def __init__(self, **_):
        super().__init__(os.path.abspath("bucket"), LocalFileSystem(auto_mkdir=True))

    def _join(self, path):
        return super()._join(self._strip_protocol(path) if isinstance(path, str) else path)

    def mv(self, source, target, **_):
        os.replace(self._join(source), self._join(target))  # an object appears whole


fsspec.register_implementation("bucket", Bucket, clobber=True)


class Model(L.LightningModule):
    """It counts its steps and epochs in its checkpoint, and signals its own process in one step."""

    def __init__(self, signal_at=None):
        super().__init__()
        self.net, self.signal_at, self.first_step = network(), signal_at, None
        self.register_buffer("counts", torch.zeros(5))
        self.register_buffer("average", flat(self.net.parameters()))

    def forward(self, batch):
        step = int(self.counts[0])
        self.first_step = step if self.first_step is None else self.first_step
        self.counts[0] += 1
        if step + 1 == self.signal_at:
            signal.raise_signal(signal.SIGTERM)
        return mean_loss(self.net, batch)

    def training_step(self, batch):
        return self(batch)

    def validation_step(self, batch):
        pass

    def on_train_batch_end(self, *_):
        self.average.lerp_(flat(self.net.parameters()), 0.5)
        self.counts[1] += 1

    def on_validation_end(self):
        self.counts[2] += not self.trainer.sanity_checking

    def on_train_epoch_end(self):
        self.counts[3] += 1

    def on_train_end(self):
        self.counts[4] += 1

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def result(self):
        return flat(tensor.double() for tensor in self.state_dict().values())


def run_alone(function, *arguments):
    """The function's result from a process that no launcher started, in an empty folder."""
    return run_ranks(_alone, 1, function, *arguments, init=False, timeout=170)[0]


def _alone(function, *arguments):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "TORCHELASTIC_RUN_ID"):
        os.environ.pop(name, None)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    warnings.simplefilter("ignore")
    with contextlib.chdir("."):
        return function(*arguments)


def run_recipe(kind, folder, signal_at=None, text=None, **accelerator_options):
    """The model after one run of the script, and its exit status."""
    model, loader = Model(signal_at), loader_for(LENGTHS, seed=0)
    assert len(loader) == STEPS_AN_EPOCH
    names = {"folder": str(folder), "epochs": EPOCHS, "model": model, "loader": loader, "os": os, "fsspec": fsspec}
    takeover = {}
    if kind.endswith(", one line"):
        kind, takeover = kind.removesuffix(", one line"), {"lengths": LENGTHS}
        torch.manual_seed(0)
        names["loader"] = loader = DataLoader(Sequences(LENGTHS), batch_size=4, shuffle=True, collate_fn=collate)
        names["lengths"] = LENGTHS
    (optimizer,), (scheduler,) = model.configure_optimizers()
    if kind == "lightning":
        names |= vars(lightning_ext) | {"L": L, "ModelCheckpoint": ModelCheckpoint}
    elif kind == "accelerate":
        accelerator = Accelerator(cpu=True, **accelerator_options)
        accelerator.register_for_checkpointing(scheduler)
        names["model"], optimizer = accelerator.prepare(model, optimizer)
        names["loader"] = accelerate_ext.prepare_loader(accelerator, loader, **takeover)
        names["token_mean"] = accelerate_ext.TokenMeanLoss(accelerator, count="labels")
        names |= {"accelerator": accelerator, "SaveOnPreemption": accelerate_ext.SaveOnPreemption}
    else:
        fabric = L.Fabric(accelerator="cpu")
        names["model"], optimizer = fabric.setup(model, optimizer)
        names["loader"] = lightning_ext.setup_loader(fabric, loader)
        names["token_mean"] = rankwise.TokenMeanLoss(names["loader"], count="labels")
        names |= {"fabric": fabric, "Preemption": rankwise.Preemption}
    try:
        exec(text or RECIPES[kind], names | {"optimizer": optimizer, "scheduler": scheduler})
    except SystemExit as request:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # as in a new process
        return model, request.code
    return model, 0


def in_folder(name):
    """Moves to a new working folder, which is also the default `default_root_dir` and holds the bucket."""
    Path(name).mkdir(exist_ok=True)
    os.chdir(name)
