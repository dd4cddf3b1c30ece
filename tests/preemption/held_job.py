"""A script that resumes by itself, and waits in step `$HOLD_AT` for a SIGTERM: `held_job.py FRAMEWORK`."""

import os
import signal
import sys
import time
from pathlib import Path

import torch

from tests.toy import flat, loader_for, mean_loss, network

EXAMPLES, EPOCHS = 60, 2
signals = []


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, batch, step):
        if str(step) == os.environ.get("HOLD_AT") and os.environ.get("LOCAL_RANK", "0") == "0":
            Path(f"holding-{step}-{os.getpid()}").touch()
            while not signals:
                time.sleep(0.05)
        with open("worlds", "a") as file:
            print(torch.distributed.get_world_size(), file=file)
        return mean_loss(self.net, batch)


def under_lightning(model, optimizer, loader):
    import lightning as L
    from lightning.pytorch.callbacks import ModelCheckpoint

    from lightning_ext import Bucketing, TokenMeanLoss

    class Module(L.LightningModule):
        def training_step(self, batch):
            return self.model(batch, self.global_step)

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.model = model
    trainer = L.Trainer(
        accelerator="cpu",
        strategy="ddp_rings",
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", "2")),
        num_nodes=int(os.environ.get("GROUP_WORLD_SIZE", "1")),
        callbacks=[Bucketing(), TokenMeanLoss("labels"), ModelCheckpoint(save_last=True)],
        max_epochs=EPOCHS,
        enable_progress_bar=False,
    )
    trainer.fit(module, loader, ckpt_path="last")


def under_accelerate(model, optimizer, loader):
    from accelerate import Accelerator

    from accelerate_ext import SaveOnPreemption, TokenMeanLoss, prepare_loader

    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(model, optimizer)
    loader, token_mean = prepare_loader(accelerator, loader), TokenMeanLoss(accelerator, count="labels")
    if is_resumed := os.path.exists("state"):
        accelerator.load_state("state")
    with SaveOnPreemption(accelerator, "state") as preemption:
        for epoch in range(loader.epoch, EPOCHS):
            loader.set_epoch(epoch)
            for step, batch in enumerate(loader):
                with accelerator.accumulate(model):
                    token_mean.backward(model(batch, "later" if is_resumed else step), batch)
                    optimizer.step()
                    optimizer.zero_grad()
                preemption.check()


def main(framework, workers=0):
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    train = under_lightning if framework == "lightning" else under_accelerate
    train(model, optimizer, loader_for(EXAMPLES, seed=0, num_workers=workers))
    if framework != "lightning" and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()  # on gloo, torch can hang if the DDP model outlives this
    return flat(model.parameters())


if __name__ == "__main__":
    rank = os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0"))
    if rank == "0" and Path("cleaned-up").exists():
        time.sleep(3)  # so that after a restart the other rank looks for this one's address before it is posted
    try:
        torch.save(main(sys.argv[1], workers=1), f"weights-{rank}")
    finally:
        if rank == "0":
            time.sleep(float(os.environ.get("CLEANUP_SECONDS", "0")))
            Path("cleaned-up").touch()
