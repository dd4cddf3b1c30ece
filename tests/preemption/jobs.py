"""Training jobs whose ranks are out of step, and which leave a record of all that they train."""

import json
import os
import random
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint

import accelerate_ext
import lightning_ext
from tests.accelerate.harness import accelerator_for
from tests.lightning.harness import Recorder, trainer_for
from tests.rings.jobs import Job
from tests.toy import flat, loader_for, mean_loss, network

EXAMPLES, EPOCHS, ACCUMULATION = 240, 2, 2


def dawdle(longest):
    time.sleep(random.SystemRandom().uniform(0, longest))


def record(folder, epoch, step, ids):
    with Path(folder, f"trained-{dist.get_rank()}").open("a") as file:
        print(json.dumps([epoch, step, ids]), file=file)


def trained_by(folder, rank):
    path = Path(folder, f"trained-{rank}")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def say_ready():
    Path(f"ready-{dist.get_rank()}").touch()


class OutOfStep(Recorder):
    def __init__(self, folder, pause):
        super().__init__()
        self.folder, self.pause = folder, pause

    def setup(self, stage):
        say_ready()

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        record(self.folder, *self.trained[-1])
        dawdle(self.pause)
        return loss

    def validation_step(self, batch, batch_idx):
        dawdle(self.pause)

    def on_before_optimizer_step(self, optimizer):
        dawdle(self.pause)  # after the step's last collective, so that the ranks end it at different times


def lightning_job(folder, pause, workers=0, strategy="ddp_rings", variables=None, world=None):
    os.environ.update(variables or {})
    callbacks = [ModelCheckpoint(folder, save_last=True)]
    callbacks += [] if strategy == "ddp_rings" else [lightning_ext.SaveOnPreemption()]
    options = {"strategy": strategy, "max_epochs": EPOCHS, "accumulate_grad_batches": ACCUMULATION}
    trainer = trainer_for(world or int(os.environ["WORLD_SIZE"]), callbacks, default_root_dir=folder, **options)
    module = OutOfStep(folder, pause)
    resume_from = None if "SLURM_JOB_ID" in os.environ else "last"  # under SLURM, Lightning looks by itself
    trainer.fit(module, loader_for(EXAMPLES, seed=0, num_workers=workers), loader_for(12), ckpt_path=resume_from)
    torch.save(flat(module.parameters()), Path(folder, f"weights-{trainer.global_rank}"))


def accelerate_job(folder, pause, workers=0):
    accelerator = accelerator_for(int(os.environ["WORLD_SIZE"]), gradient_accumulation_steps=ACCUMULATION)
    model, checkpoint = network(), Path(folder, "checkpoint")
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5))
    loader = accelerate_ext.prepare_loader(accelerator, loader_for(EXAMPLES, seed=0, num_workers=workers))
    token_mean = accelerate_ext.TokenMeanLoss(accelerator, count="labels")
    if checkpoint.exists():
        accelerator.load_state(checkpoint)
    preemption = accelerate_ext.SaveOnPreemption(accelerator, checkpoint)
    say_ready()
    for epoch in range(loader.epoch, EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            record(folder, epoch, None, [] if loader.filler else batch["id"].tolist())
            with accelerator.accumulate(model):
                dawdle(pause)
                token_mean.backward(mean_loss(model, batch), batch)
                dawdle(pause)
                optimizer.step()
                optimizer.zero_grad()
            preemption.check()
    accelerator.wait_for_everyone()
    torch.save(flat(model.parameters()), Path(folder, f"weights-{accelerator.process_index}"))


def interrupt(job: Job, *, after, ranks, number=signal.SIGTERM):
    """Signal some ranks' whole process groups, as torchrun and SLURM do, some seconds after all are ready."""
    deadline = time.monotonic() + 100
    while len(list(job.folder.glob("ready-*"))) < len(job.processes) and time.monotonic() < deadline:
        time.sleep(0.01)
    time.sleep(after)
    for rank in ranks:
        os.killpg(job.processes[rank].pid, number)
