"""What the loader, loss weights and bar add to a 50 ms step, against a plain DataLoader over the same batches."""

import contextlib
import io
import statistics
import time

import lightning as L
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

import accelerate_ext
import lightning_ext
from benchmarks.launching import on_ranks
from benchmarks.length_sets import long_tailed
from benchmarks.tables import heading, row
from lightning_ext.demo import quieten
from rankwise import BucketLoader, DistributedBucketSampler, PadCollator

STEP_SECONDS, ROUNDS = 0.05, 24


class Steady(L.LightningModule):
    """Spins for a fixed time, which varies far less than real work does."""

    def __init__(self) -> None:
        super().__init__()
        self.layer, self.starts = torch.nn.Linear(64, 64), []

    def forward(self, batch: dict) -> torch.Tensor:
        self.starts.append(time.perf_counter())
        while time.perf_counter() < self.starts[-1] + STEP_SECONDS:
            pass
        return self.layer(torch.ones(64)).square().mean()

    def training_step(self, batch: dict, batch_idx: int) -> torch.Tensor:
        return self(batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


def through_lightning(module: Steady, loader: DataLoader, ours: bool) -> None:
    callbacks = [
        lightning_ext.Bucketing(),
        lightning_ext.GlobalProgressBar(),
        lightning_ext.TokenMeanLoss(count="labels"),
    ]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False, "enable_progress_bar": ours}
    job = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "use_distributed_sampler": False, "max_epochs": 1}
    L.Trainer(callbacks=callbacks if ours else [], **job, **quiet).fit(module, loader)


def through_accelerate(module: Steady, loader: DataLoader, ours: bool) -> None:
    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(module, module.configure_optimizers())
    token_mean = accelerate_ext.TokenMeanLoss(accelerator, count="labels")
    for batch in accelerate_ext.progress(accelerate_ext.prepare_loader(accelerator, loader)) if ours else loader:
        with accelerator.accumulate(model):
            token_mean.backward(model(batch), batch) if ours else accelerator.backward(model(batch))
            optimizer.step()
            optimizer.zero_grad()


def _measure() -> dict:
    quieten()
    lengths = long_tailed(1000)
    data, times = [{"labels": torch.zeros(length, dtype=torch.long)} for length in lengths], {}
    for round in range(ROUNDS):
        for name, framework in (("Lightning", through_lightning), ("Accelerate", through_accelerate)):
            loader = BucketLoader(data, lengths, max_tokens=8192, collate_fn=PadCollator(), seed=0)
            same = list(DistributedBucketSampler(lengths, max_tokens=8192, seed=0))
            for ours in (round % 2 == 0, round % 2 == 1):
                with contextlib.redirect_stdout(io.StringIO()):
                    framework(
                        module := Steady(),
                        loader if ours else DataLoader(data, batch_sampler=same, collate_fn=PadCollator()),
                        ours,
                    )
                starts = module.starts[3:]  # DDP rebuilds its buckets in the first steps
                times.setdefault(name, ([], []))[ours].append((starts[-1] - starts[0]) / (len(starts) - 1))
    return times


def run() -> None:
    heading(
        "Cost of a 50 ms step, 2 ranks", "Framework", "Plain, ms", "rankwise, ms", "Added", "Middle half of the pairs"
    )
    for name, runs in on_ranks(2, _measure)[0].items():
        plain, ours = map(statistics.median, runs)
        # Each pair ran back to back, which takes the machine's drift out of its ratio.
        low, middle, high = statistics.quantiles((second / first - 1 for first, second in zip(*runs, strict=True)))
        row(name, f"{plain * 1e3:.2f}", f"{ours * 1e3:.2f}", f"{middle:.2%}", f"{low:.2%} to {high:.2%}")
