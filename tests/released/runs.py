"""Runs that every release can make, with a schedule that is built from the loader's length.

`python runs.py FOLDER`, with commit 83d3bd4 or 10aec52 on the path, wrote runs/ in v1/ and v2/. Do not run it again.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import lightning as L
import numpy as np
import torch
from accelerate import Accelerator

import accelerate_ext
import lightning_ext
import rankwise
from tests.ranks import run_ranks

LENGTHS = np.random.default_rng(0).lognormal(2, 0.9, 600).clip(1, 50).astype(int)
EPOCHS = 2
SAVED_AT = 3  # optimizer steps
IS_FIRST_RELEASE = not hasattr(rankwise, "Mix")
COUNT = len if IS_FIRST_RELEASE else "examples"
FIRST_CASES = {"plain": {}, "packed": {"packed": True}, "per_rank": {"order": "per_rank"}}
LATER_CASES = {"step_tokens": {"step_tokens": 500}, "mix": {}, "mix with step_tokens": {"step_tokens": 500}}
UNDER_FRAMEWORKS = ("plain", "step_tokens", "mix")


def loader_for(case, **ranks):
    data, lengths = range(len(LENGTHS)), LENGTHS
    if case.startswith("mix"):
        parts = {"a": range(450), "b": range(450, 600)}
        data = rankwise.Mix(parts, lengths={"a": LENGTHS[:450], "b": LENGTHS[450:]}, weights={"a": 1, "b": 1})
        lengths = data.lengths
    options = (FIRST_CASES | LATER_CASES)[case]
    return rankwise.BucketLoader(data, lengths, max_tokens=100, seed=1, collate_fn=torch.tensor, **options, **ranks)


def falling(optimizer, steps):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / (2 * steps))


def plain(case, world, state=None):
    """All ranks in one process. A record is the epoch, the optimizer step, the examples and the learning rate."""
    records, saved = [], None
    for rank in range(world):
        loader, step = loader_for(case, num_replicas=world, rank=rank), 0
        if state is not None:
            loader.load_state_dict(state)
            step = SAVED_AT
        for epoch in range(EPOCHS):
            loader.set_epoch(epoch)
            for batch in loader:
                records.append((epoch, step, [] if loader.filler else batch.tolist(), 0))
                ends_step = getattr(loader, "ends_step", True)
                step += ends_step
                if ends_step and step == SAVED_AT:
                    saved = loader.state_dict()
    return records, saved


class Module(L.LightningModule):
    def __init__(self, loader, save):
        super().__init__()
        self.linear, self.loader, self.save, self.records = torch.nn.Linear(1, 1), loader, save, []

    def training_step(self, batch):
        ids = [] if self.loader.filler else batch.tolist()
        self.records.append((self.current_epoch, self.global_step, ids, self.optimizers().param_groups[0]["lr"]))
        return self.linear(batch[:, None] / 600).mean()

    def on_train_batch_end(self, *_):
        if self.save and self.global_step == SAVED_AT:
            self.trainer.save_checkpoint(self.save)
            self.save = None

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        scheduler = falling(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def accumulation_of(case):
    return 1 if "step_tokens" in case else 2


def lightning(case, world, save=None, load=None):
    module = Module(loader_for(case), save)
    L.Trainer(
        accelerator="cpu",
        devices=world,
        strategy="ddp",
        max_epochs=EPOCHS,
        accumulate_grad_batches=accumulation_of(case),
        callbacks=[lightning_ext.Bucketing(), lightning_ext.TokenMeanLoss(count=COUNT)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, module.loader, ckpt_path=load)
    return module.records


def accelerate(case, world, save=None, load=None):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation_of(case))
    loader = accelerate_ext.prepare_loader(accelerator, loader_for(case))
    token_mean, model = accelerate_ext.TokenMeanLoss(accelerator, count=COUNT), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    steps = EPOCHS * -(-len(loader) // accelerator.gradient_accumulation_steps)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, falling(optimizer, steps * world))
    records, step = [], 0
    if load:
        accelerator.load_state(load)
        step = SAVED_AT
    for epoch in range(EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            records.append((epoch, step, [] if loader.filler else batch.tolist(), optimizer.param_groups[0]["lr"]))
            with accelerator.accumulate(model):
                token_mean.backward(model(batch[:, None] / 600).mean(), batch)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            step += accelerator.sync_gradients
            if save and accelerator.sync_gradients and step == SAVED_AT:
                accelerator.save_state(save)
    accelerator.wait_for_everyone()
    return records


def summary(records):
    """What follows the checkpoint: each epoch's examples, and each optimizer step's epoch and learning rate."""
    records = [record for record in records if record[1] >= SAVED_AT]
    examples = [sorted(i for at, _, ids, _ in records if at == epoch for i in ids) for epoch in range(EPOCHS)]
    steps = sorted({(step, epoch, rate) for epoch, step, _, rate in records})
    return {"examples": examples, "epochs": [epoch for _, epoch, _ in steps], "rates": [rate for *_, rate in steps]}


def _under_frameworks(cases, folder):
    return {
        f"{run.__name__}_{case}": run(case, 2, save=folder / f"{run.__name__}_{case}")
        for run in (lightning, accelerate)
        for case in UNDER_FRAMEWORKS
        if case in cases
    }


if __name__ == "__main__":
    folder, scratch = Path(sys.argv[1]), Path(tempfile.mkdtemp())
    cases = FIRST_CASES | ({} if IS_FIRST_RELEASE else LATER_CASES)
    unbroken = {}
    for case in cases:
        records, state = plain(case, 2)
        unbroken[case] = {**summary(records), "state": state}
    first, second = run_ranks(_under_frameworks, 2, cases, scratch, init=False)
    unbroken |= {name: summary(first[name] + second[name]) for name in first}
    shutil.copytree(scratch, folder, ignore=shutil.ignore_patterns("random_states*"))
    (folder / "unbroken.json").write_text(json.dumps(unbroken, separators=(",", ":")))
