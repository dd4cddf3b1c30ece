"""What the loader, loss weights and bar add to a 50 ms step, against a plain DataLoader over the same batches."""

import contextlib
import io
import os
import pty
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import cycle, islice, permutations
from typing import TextIO

import lightning as L
import numpy as np
import torch
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

import accelerate_ext
import lightning_ext
from benchmarks.launching import on_ranks
from benchmarks.length_sets import long_tailed
from benchmarks.tables import heading, row
from lightning_ext.demo import quieten
from rankwise import BucketLoader, DistributedBucketSampler, PadCollator

STEP_SECONDS = 0.05
ROUNDS = 6  # one for each order of the three kinds of run
WARM_UP_STEPS = 25  # DDP rebuilds its buckets in these, and the first batches are checked
TIMED_STEPS = 40  # a multiple of ten, as `step_loss` is summed every tenth
STEPS = WARM_UP_STEPS + TIMED_STEPS + 1
BATCH_SIZE = 16
LENGTHS = long_tailed(4000)
KINDS = ("plain", "in a log", "on a terminal")


class Steady(L.LightningModule):
    """Spins for a fixed time, which varies far less than real work does."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(64, 64)
        self.clocks = []  # at each step's start: the time, and the process's CPU time outside the spinning
        self.spun = 0.0

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor, attention_mask: torch.Tensor) -> dict:
        start, thread_start = time.perf_counter(), time.thread_time()
        self.clocks.append((start, time.process_time() - self.spun))
        while time.perf_counter() < start + STEP_SECONDS:
            pass
        self.spun += time.thread_time() - thread_start
        return {"loss": self.layer(torch.ones(64)).square().mean()}

    def training_step(self, batch: dict, batch_idx: int) -> torch.Tensor:
        return self(**batch)["loss"]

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
    L.Trainer(callbacks=callbacks if ours else [], max_steps=STEPS, **job, **quiet).fit(module, loader)


def through_accelerate(module: Steady, loader: DataLoader, ours: bool) -> None:
    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(module, module.configure_optimizers())
    token_mean = accelerate_ext.TokenMeanLoss(accelerator, count="labels")
    if ours:
        loader = accelerate_ext.progress(accelerate_ext.prepare_loader(accelerator, loader), max_epochs=1)
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(**batch)["loss"]
            token_mean.backward(loss, batch) if ours else accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        if len(module.clocks) == STEPS:
            break


def through_trainer(module: Steady, loader: DataLoader, ours: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": "none", "logging_strategy": "no", "save_strategy": "no", "disable_tqdm": not ours}
        job = {"use_cpu": True, "ddp_find_unused_parameters": False, "per_device_train_batch_size": BATCH_SIZE}
        arguments = TrainingArguments(folder, max_steps=STEPS, remove_unused_columns=False, seed=0, **job, **quiet)
        if ours:  # it makes a loader of its own
            data = examples()
            trainer = accelerate_ext.BucketTrainer(module, arguments, PadCollator(), data, lengths=LENGTHS)
        else:
            trainer = Trainer(module, arguments, train_dataset=loader.dataset)
            as_stock = {"num_processes": 1, "process_index": 0, "put_on_device": True}  # but already dealt to the ranks
            trainer.get_train_dataloader = lambda: prepare_data_loader(loader, arguments.device, **as_stock)
        trainer.train()


FRAMEWORKS = {"Lightning": through_lightning, "Accelerate": through_accelerate, "Trainer": through_trainer}


@cache
def examples() -> list[dict]:
    tokens = (torch.ones(length, dtype=torch.long) for length in LENGTHS)
    return [{"input_ids": ids, "labels": ids, "attention_mask": ids} for ids in tokens]


@contextlib.contextmanager
def _terminal() -> Iterator[TextIO]:
    """A pseudo-terminal that another process reads."""
    reader, writer = pty.openpty()
    with subprocess.Popen(["cat"], stdin=reader, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        os.close(reader)
        with open(writer, "w", encoding="utf-8") as terminal:
            yield terminal


def _measure() -> dict:
    """By framework and kind of run, each round's mean time and CPU time of a step."""
    quieten()
    os.environ["TERM"] = "xterm"
    data = examples()
    same = list(DistributedBucketSampler(LENGTHS, batch_size=BATCH_SIZE, seed=0))
    times = defaultdict(list)
    with _terminal() as terminal:
        for kinds in islice(cycle(permutations(KINDS)), ROUNDS):
            for name, framework in FRAMEWORKS.items():
                for kind in kinds:
                    if kind == "plain":
                        loader = DataLoader(data, batch_sampler=same, collate_fn=PadCollator())
                    else:
                        loader = BucketLoader(data, LENGTHS, batch_size=BATCH_SIZE, collate_fn=PadCollator(), seed=0)
                    with contextlib.redirect_stdout(terminal if kind == "on a terminal" else io.StringIO()):
                        framework(module := Steady(), loader, kind != "plain")
                    first, last = np.array(module.clocks)[[WARM_UP_STEPS, WARM_UP_STEPS + TIMED_STEPS]]
                    times[name, kind].append((last - first) / TIMED_STEPS)
    return dict(times)


def run() -> None:
    columns = ("Plain, ms", "Added time", "Middle half of the rounds", "Added CPU time, ms", "Of 50 ms")
    heading("Cost of a 50 ms step, 2 ranks", "Framework", "Bar", *columns)
    times = on_ranks(2, _measure)[0]  # of the rank that draws
    for name in FRAMEWORKS:
        plain = np.array(times[name, "plain"])
        for kind in KINDS[1:]:
            # A round's runs were back to back, which takes the machine's drift out of their difference.
            added = np.array(times[name, kind]) - plain
            low, middle, high = np.quantile(added[:, 0] / plain[:, 0], [0.25, 0.5, 0.75])
            cpu = np.median(added[:, 1])
            spread = f"{low:.2%} to {high:.2%}"
            plain_ms = f"{np.median(plain[:, 0]) * 1e3:.2f}"
            row(name, kind, plain_ms, f"{middle:.2%}", spread, f"{cpu * 1e3:.3f}", f"{cpu / STEP_SECONDS:.2%}")
