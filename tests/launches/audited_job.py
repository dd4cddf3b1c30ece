"""A job that tallies what it trains in its own checkpoint: `audited_job.py STRATEGY KILLS`."""

import os
import random
import signal
import sys
from pathlib import Path

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_ext import TokenMeanLoss
from tests.lightning.harness import Recorder, trainer_for
from tests.toy import count_labels, flat, loader_for

EXAMPLES, EPOCHS = 120, 2


class Audited(Recorder):
    def __init__(self, doomed_rank=None, doomed_batch=None):
        super().__init__()
        self.doom = doomed_rank, doomed_batch
        self.register_buffer("times", torch.zeros(EXAMPLES))

    def training_step(self, batch, batch_idx):
        if (self.global_rank, len(self.trained)) == self.doom:
            os.kill(os.getpid(), signal.SIGKILL)
        self.times += self.trainer.strategy.reduce(
            torch.bincount(batch["id"], minlength=EXAMPLES).float(), reduce_op="sum"
        )
        return super().training_step(batch, batch_idx)

    def on_train_end(self):
        if self.global_rank == 0:
            torch.save(
                {"times": self.times, "weights": flat(self.parameters()), "world": self.trainer.world_size}, "audit.pt"
            )


def main(strategy, kills):
    attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
    module = Audited(attempt % 2, random.Random(attempt).randrange(5, 14)) if attempt < kills else Audited()
    callbacks = [ModelCheckpoint("saved", every_n_train_steps=2, save_top_k=-1), TokenMeanLoss(count_labels)]
    latest = max(Path("saved").glob("*.ckpt"), key=lambda path: int(path.stem.rpartition("=")[2]), default=None)
    trainer = trainer_for(2, callbacks, strategy=strategy, max_epochs=EPOCHS, accumulate_grad_batches=2)
    trainer.fit(module, loader_for(EXAMPLES), ckpt_path=latest)
    print(f"attempt {attempt} ended")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
