"""Real tokens a second when a transformer trains on two CPU ranks, and what fair steps cost against "synced"."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import lightning as L
import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.utils.data import DataLoader

import accelerate_ext
import lightning_ext
from benchmarks import peers
from benchmarks.launching import on_ranks
from benchmarks.tables import heading, row
from lightning_ext.demo import fit, quieten
from rankwise import BucketLoader, PadCollator, find_quadratic_length
from rankwise.demo import LanguageModel, TokenDataset, count_labels, standard_library_texts

BUDGET, ROUNDS, STOCK_STEPS = 4096, 3, 30
STOCK, SYNCED = "stock loader", 'rankwise, order="synced"'


class StepClock(L.Callback):
    """When each step ended, its loading included, and this rank's real tokens in it."""

    def __init__(self) -> None:
        self.ends, self.tokens = [], []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx) -> None:
        self.tick(batch)

    def tick(self, batch: dict) -> None:
        self.ends.append(time.perf_counter())
        self.tokens.append(int(count_labels(batch)))


def through_lightning(model: torch.nn.Module, loader: DataLoader, clock: StepClock) -> None:
    ours = [lightning_ext.Bucketing(), lightning_ext.TokenMeanLoss("labels")] * isinstance(loader, BucketLoader)
    fit(loader, [*ours, clock], model=model, max_epochs=1, use_distributed_sampler=False)


def through_accelerate(model: torch.nn.Module, loader: DataLoader, clock: StepClock) -> None:
    accelerator, token_mean = Accelerator(cpu=True), None
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=3e-3))
    if isinstance(loader, BucketLoader):
        loader = accelerate_ext.prepare_loader(accelerator, loader)
        token_mean = accelerate_ext.TokenMeanLoss(accelerator, count="labels")
    for batch in loader:
        loss = model(batch)
        token_mean.backward(loss, batch) if token_mean else accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        clock.tick(batch)


@dataclass
class Setting:
    """A model, its texts, and the framework that trains it."""

    name: str
    make_model: Callable[[], torch.nn.Module]
    texts: list[str]
    framework: Callable[[torch.nn.Module, DataLoader, StepClock], None]


def _measured_cost(setting: Setting, loader: BucketLoader) -> float | None:
    model = setting.make_model()
    return find_quadratic_length(loader, lambda batch: model(batch).backward(), model)


def _loaders(setting: Setting, data: TokenDataset) -> tuple[dict[str, Callable[[], DataLoader]], float | None]:
    """A maker of each loader, and the measured `quadratic_length`."""
    lengths = np.array(data.lengths)
    ours = partial(BucketLoader, data, lengths, max_tokens=BUDGET, collate_fn=PadCollator(), seed=0)
    quadratic_length = _measured_cost(setting, ours())
    # The budget rises so that a step holds about as many tokens as before. Like BUDGET, it is a whole number of the
    # longest texts, as many are cut at that length.
    costs = lengths + lengths**2 / (quadratic_length or np.inf)
    cost_budget = np.ceil(costs.max()) * round(BUDGET * costs.sum() / lengths.sum() / costs.max())

    by_cost = partial(ours, max_tokens=cost_budget, quadratic_length=quadratic_length)

    def peer(shares: peers.Shares) -> Callable[[], DataLoader]:
        # Its batches are made beforehand, which leaves its sampler's own time out.
        return partial(DataLoader, data, batch_sampler=shares[dist.get_rank()], collate_fn=PadCollator())

    loaders = {
        STOCK: peer([share[:STOCK_STEPS] for share in peers.stock(lengths, BUDGET, 2, 0)]),
        **{f"Lhotse, {count} buckets": peer(peers.lhotse(lengths, BUDGET, 2, 0, count)) for count in (30, 100)},
        SYNCED: partial(ours, order="synced"),
        "rankwise": ours,
        "rankwise, measured cost": by_cost,
        # A batch's size alone changes a CPU's speed, so this row has the same budget with the other order.
        f"{SYNCED}, measured cost": partial(by_cost, order="synced"),
    }
    return loaders, quadratic_length


def _measure(settings: list[Setting], rounds: int) -> list[tuple[dict[str, float], float | None, float]]:
    """For each setting, the loaders' rates, the measured `quadratic_length`, and attention's share of the work."""
    quieten()
    sys.stdout = sys.stderr  # our line about waiting ranks must stay out of the tables
    results = []
    for setting in settings:
        data = TokenDataset(setting.texts)
        loaders, quadratic_length = _loaders(setting, data)
        clocks = {name: [StepClock() for _ in range(rounds)] for name in loaders}
        for round_number in range(rounds):
            for name, make_loader in loaders.items():
                setting.framework(setting.make_model(), make_loader(), clocks[name][round_number])
        attention = np.average(data.lengths, weights=data.lengths) / (quadratic_length or np.inf)
        rates = {name: _rate(runs) for name, runs in clocks.items()}
        results.append((rates, quadratic_length, attention / (1 + attention)))
    return results


def _rate(runs: list[StepClock]) -> float:
    """Every round has the same batches, and each step counts with its best time: the machine's speed drifts."""
    dist.all_reduce(tokens := torch.tensor(sum(runs[0].tokens[1:])))
    return int(tokens) / np.diff([run.ends for run in runs]).min(axis=0).sum()


def run(examples: int = 2600, rounds: int = ROUNDS) -> None:
    texts = standard_library_texts(examples)
    # Runs of one to eight functions, on a narrow model with many heads.
    ends = np.cumsum(np.random.default_rng(0).integers(1, 9, examples))
    long_texts = ["\n".join(run) for run in np.split(np.array(texts, dtype=object), ends[ends < len(texts)])]
    settings = [
        Setting("Functions, Lightning", LanguageModel, texts, through_lightning),
        Setting("Long texts, Accelerate", partial(LanguageModel, width=32, heads=4), long_texts, through_accelerate),
    ]
    results = on_ranks(2, _measure, settings, rounds)[0]
    for setting, (rates, quadratic_length, attention) in zip(settings, results, strict=True):
        title = f"{setting.name}: quadratic_length={quadratic_length}, so attention is {attention:.0%} of the work"
        heading(title, "Loader", "Real tokens a second", "Over stock", "Over Lhotse's best", 'Over "synced"')
        lhotse = max(rate for name, rate in rates.items() if name.startswith("Lhotse"))
        for name, rate in rates.items():
            row(name, f"{rate:,.0f}", *(f"{rate / other:.2f}x" for other in (rates[STOCK], lhotse, rates[SYNCED])))
