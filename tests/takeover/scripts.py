"""Ordinary training scripts, which know nothing of rankwise but the one line."""

import math
from dataclasses import dataclass, field

import lightning as L
import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from accelerate_ext import prepare_loader
from lightning_ext import Bucketing
from tests.accelerate.harness import accelerator_for
from tests.lightning.harness import trainer_for
from tests.toy import Sequences, flat, lengths_of, network


@dataclass
class Run:
    """What one rank saw."""

    points: list = field(default_factory=list)  # of the schedule, validation and saving; the line must keep them
    trained: list = field(default_factory=list)  # (epoch, optimizer step, ids)
    gradients: list = field(default_factory=list)
    sizes: list = field(default_factory=list)  # padded tokens
    weights: torch.Tensor | None = None

    def note(self, epoch, step, batch, loader):
        self.trained.append((epoch, step, [] if getattr(loader, "filler", False) else batch["id"].tolist()))
        self.sizes.append(batch["tokens"].numel())


def collate(rows):
    return {
        "id": torch.tensor([row["id"] for row in rows]),
        "tokens": pad_sequence([row["tokens"] for row in rows], batch_first=True),
        "labels": pad_sequence([row["labels"] for row in rows], batch_first=True, padding_value=-100),
    }


def length(row):
    return len(row["tokens"])


def dataloader(examples=53, batch_size=4, **options):
    options = {"shuffle": "sampler" not in options, "collate_fn": collate, **options}
    return DataLoader(Sequences(lengths_of(examples)), batch_size, **options)


def cross_entropy(model, batch):
    return functional.cross_entropy(model(batch["tokens"]).flatten(0, 1), batch["labels"].flatten())


def warm_up_and_decay(optimizer, steps):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 4, 1 - step / (steps + 1)))


class Module(L.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.net, self.lr, self.run = network(), lr, Run()

    def training_step(self, batch, batch_idx):
        self.run.note(self.current_epoch, self.global_step, batch, self.trainer.train_dataloader)
        return cross_entropy(self.net, batch)

    def validation_step(self, batch, batch_idx):
        self.run.points.append(("validation", self.global_step, batch["id"].tolist()))

    def on_before_optimizer_step(self, optimizer):
        self.run.points.append(("step", self.current_epoch, optimizer.param_groups[0]["lr"]))
        self.run.gradients.append(flat(p.grad for p in self.parameters()).clone())

    def on_save_checkpoint(self, checkpoint):
        self.run.points.append(("saved", self.global_step))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=self.lr)
        scheduler = warm_up_and_decay(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def lightning_script(world, line, make_loader=dataloader, *, lr=0.1, folder=".", resume=None, callbacks=(), **options):
    """`line` holds the arguments of the one line, or is None for the unchanged script."""
    L.seed_everything(0, verbose=False)
    callbacks = [
        *callbacks,
        L.pytorch.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=3, save_top_k=-1),
    ]
    if line is not None:
        callbacks.append(Bucketing(**{"lengths": length, "count": "labels", **line}))
    trainer = trainer_for(world, callbacks, bucketing=False, weighted=False, **{"max_epochs": 2, **options})
    module = Module(lr)
    trainer.fit(module, make_loader(), dataloader(4, shuffle=False), ckpt_path=resume)
    module.run.weights = flat(module.parameters())
    return module.run


def accelerate_script(
    world, line, make_loader=dataloader, *, lr=0.1, accumulation=1, folder=None, resume=None, split_batches=False
):
    """Laid out as the `no_trainer` examples of transformers are, which size their schedule before `prepare`."""
    torch.manual_seed(0)
    accelerator = accelerator_for(world, gradient_accumulation_steps=accumulation)
    accelerator.dataloader_config.split_batches = split_batches
    run, model, loader = Run(), network(), make_loader()
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    scheduler = warm_up_and_decay(optimizer, 2 * math.ceil(len(loader) / accumulation) + 6)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    if line is not None:
        loader = prepare_loader(accelerator, loader, **{"lengths": length, **line})
    steps_per_epoch = math.ceil(len(loader) / accumulation)
    run.points.append(("sizes", len(loader), len(loader.dataset), loader.total_batch_size))

    steps = 0
    if resume is not None:
        accelerator.load_state(f"{folder}/{resume}")
        steps = resume
    for epoch in range(steps // steps_per_epoch, 2):
        is_resumed = resume is not None and epoch == resume // steps_per_epoch
        skipped = steps % steps_per_epoch * accumulation
        for batch in accelerator.skip_first_batches(loader, skipped) if is_resumed else loader:
            run.note(epoch, steps, batch, loader)
            with accelerator.accumulate(model):
                accelerator.backward(cross_entropy(model, batch))
                if accelerator.sync_gradients:
                    steps += 1
                    run.points.append(("step", epoch, optimizer.param_groups[0]["lr"]))
                    run.gradients.append(flat(p.grad for p in model.parameters()).clone())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if folder is not None and resume is None and accelerator.sync_gradients:
                accelerator.save_state(f"{folder}/{steps}")
    accelerator.wait_for_everyone()
    run.weights = flat(model.parameters())
    return run
