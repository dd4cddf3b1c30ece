"""One epoch of an ordinary script on two real CPU ranks: unchanged, with the one line, and with the peers' batches."""

import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist
from accelerate import Accelerator
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader

from accelerate_ext import prepare_loader
from benchmarks.launching import on_ranks
from benchmarks.learning_samplers import Sampler, Samplers
from benchmarks.learning_tasks import Task, collate
from benchmarks.learning_times import attention_share, quadratic_length_of
from benchmarks.tables import heading, row
from lightning_ext import Bucketing
from lightning_ext.demo import fit, quieten

RANKS, BATCH_SIZE, ROUNDS = 2, 16, 3
UNCHANGED, LINE = "unchanged", "with the line"


class Variant(NamedTuple):
    """What is changed in the script: the options of the one line, or this rank's batches from a peer."""

    line: dict[str, Any] | None = None
    batches: list[list[int]] | None = None

    def loader(self, task: Task) -> DataLoader:
        if self.batches is not None:
            return DataLoader(task.dataset, batch_sampler=self.batches, collate_fn=collate)
        return DataLoader(task.dataset, batch_size=BATCH_SIZE, shuffle=True, collate_fn=collate)


Script = Callable[[Task, Variant, Callable[[], None]], None]  # it calls the last after each optimizer step
Setting = tuple[str, Script, Task]


def lightning_script(task: Task, variant: Variant, after_step: Callable[[], None]) -> None:
    model, loader = task.model(seed=0), variant.loader(task)
    callbacks = [LambdaCallback(on_train_batch_end=lambda *_: after_step())]
    if variant.line is not None:
        callbacks.append(Bucketing(**variant.line))
    fit(loader, callbacks, model=model, max_epochs=1, use_distributed_sampler=variant.batches is None)


def accelerate_script(task: Task, variant: Variant, after_step: Callable[[], None]) -> None:
    accelerator, model, loader = Accelerator(cpu=True), task.model(seed=0), variant.loader(task)
    model, optimizer = accelerator.prepare(model, task.optimizer(model))
    if variant.line is not None:
        loader = prepare_loader(accelerator, loader, **variant.line)
    elif variant.batches is None:
        loader = accelerator.prepare(loader)
    for batch in loader:
        accelerator.backward(model(batch))
        optimizer.step()
        optimizer.zero_grad()
        after_step()


SCRIPTS: tuple[Setting, ...] = (
    ("Lightning", lightning_script, Task("tokens", examples=3072, width=64)),
    ("Accelerate", accelerate_script, Task("examples", examples=3072, network="Conformer")),
)


def _variants(task: Task, quadratic_length: float | None) -> dict[str, Variant]:
    make = Samplers(task.lengths, RANKS, BATCH_SIZE)
    line = {"lengths": task.lengths, "count": task.count}

    def peer(sampler: Sampler) -> Variant:
        return Variant(batches=[step[dist.get_rank()] for step in sampler.steps(0)])

    return {
        UNCHANGED: Variant(),
        "random steps, cut by length": peer(make.cut_by_length(quadratic_length)),
        "Lhotse, defaults": peer(make.lhotse(make.lhotse_settings())),
        "Lhotse, tuned": peer(make.lhotse(make.best_lhotse_settings(quadratic_length))),
        LINE: Variant(line),
        f'{LINE} and `"auto"`': Variant({**line, "quadratic_length": "auto"}),
    }


class Timing(NamedTuple):
    steps: int
    start: float  # the seconds up to the end of the first step
    rest: float


def _time(script: Script, task: Task, variant: Variant) -> Timing:
    dist.barrier()
    started, ends = time.perf_counter(), []
    script(task, variant, lambda: ends.append(time.perf_counter()))
    return Timing(len(ends), ends[0] - started, ends[-1] - ends[0])


def _measure(scripts: Sequence[Setting], rounds: int) -> list[tuple[dict[str, Timing], float | None]]:
    """For each script, each variant's best times and the measured `quadratic_length`."""
    quieten()
    sys.stdout = sys.stderr  # our lines at the start of a run must stay out of the tables
    results = []
    for _, script, task in scripts:
        quadratic_length = quadratic_length_of(task, BATCH_SIZE)
        variants = _variants(task, quadratic_length)
        # The variants take turns, as the machine's speed drifts.
        timings = [[_time(script, task, variant) for variant in variants.values()] for _ in range(rounds)]
        best = {name: Timing(*least) for name, least in zip(variants, np.min(timings, axis=0), strict=True)}
        results.append((best, quadratic_length))
    return results


def run(scripts: Sequence[Setting] = SCRIPTS, rounds: int = ROUNDS) -> None:
    results = on_ranks(RANKS, _measure, scripts, rounds)[0]
    for (framework, _, task), (timings, quadratic_length) in zip(scripts, results, strict=True):
        title = f"{framework}, {task.name}: attention is {attention_share(task, quadratic_length):.0%} of the work"
        columns = "Optimizer steps", "Seconds to the first", "Seconds for the rest"
        heading(title, "Script", *columns, "Over unchanged", "Over the fastest peer")
        fastest_peer = min(timing.rest for name, timing in timings.items() if not name.startswith(LINE))
        for name, (steps, start, rest) in timings.items():
            speeds = (f"{other / rest:.2f}x" for other in (timings[UNCHANGED].rest, fastest_peer))
            row(name, int(steps), f"{start:.2f}", f"{rest:.2f}", *speeds)
