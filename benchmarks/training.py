"""Real tokens a second when the demo's transformer trains on two CPU ranks."""

import time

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
from rankwise import BucketLoader, PadCollator
from rankwise.demo import LanguageModel, TokenDataset, count_labels, standard_library_texts

BUDGET, ROUNDS, QUADRATIC = 4096, 3, 2048
OURS = {
    "rankwise": {},
    "rankwise, per_rank": {"order": "per_rank"},
    "rankwise, quadratic_length": {"quadratic_length": QUADRATIC},
    "rankwise, quadratic_length, per_rank": {"quadratic_length": QUADRATIC, "order": "per_rank"},
}


class StepClock(L.Callback):
    """When each step ended, its loading included, and this rank's real tokens in it."""

    def __init__(self) -> None:
        self.ends, self.tokens = [], []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx) -> None:
        self.tick(batch)

    def tick(self, batch: dict) -> None:
        self.ends.append(time.perf_counter())
        self.tokens.append(int(count_labels(batch)))


def through_lightning(loader: DataLoader, clock: StepClock) -> None:
    ours = [lightning_ext.Bucketing(), lightning_ext.TokenMeanLoss(count_labels)] * isinstance(loader, BucketLoader)
    fit(loader, [*ours, clock], max_epochs=1, use_distributed_sampler=False)


def through_accelerate(loader: DataLoader, clock: StepClock) -> None:
    accelerator, model, token_mean = Accelerator(cpu=True), LanguageModel(), None
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=3e-3))
    if isinstance(loader, BucketLoader):
        loader = accelerate_ext.prepare_loader(accelerator, loader)
        token_mean = accelerate_ext.TokenMeanLoss(accelerator, count=count_labels)
    for batch in loader:
        loss = model(batch)
        token_mean.backward(loss, batch) if token_mean else accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        clock.tick(batch)


def _measure(texts: list[str], peer_shares: dict[str, peers.Shares]) -> dict:
    quieten()
    data, clocks = TokenDataset(texts), {}
    for _ in range(ROUNDS):
        for framework in (through_lightning, through_accelerate):
            for name in (*peer_shares, *OURS):
                if name in OURS:
                    loader = BucketLoader(
                        data, data.lengths, max_tokens=BUDGET, collate_fn=PadCollator(), seed=0, **OURS[name]
                    )
                else:
                    loader = DataLoader(
                        data, batch_sampler=peer_shares[name][dist.get_rank()], collate_fn=PadCollator()
                    )
                framework(loader, clock := StepClock())
                clocks.setdefault(name, {}).setdefault(framework, []).append(clock)
    return {name: [_rate(runs) for runs in both.values()] for name, both in clocks.items()}


def _rate(runs: list[StepClock]) -> float:
    """Every round has the same batches, and each step counts with its best time: the machine's speed drifts."""
    dist.all_reduce(tokens := torch.tensor(sum(runs[0].tokens[1:])))
    return int(tokens) / np.diff([run.ends for run in runs]).min(axis=0).sum()


def run() -> None:
    texts = standard_library_texts(7000)
    lengths = np.array(TokenDataset(texts).lengths)
    # The peers' batches are made beforehand, which leaves their samplers' own time out.
    shares = {"stock loader": [share[:150] for share in peers.stock(lengths, BUDGET, 2, 0)]}
    shares |= {f"Lhotse, {count} buckets": peers.lhotse(lengths, BUDGET, 2, 0, count) for count in (30, 50, 100)}
    rates = {name: np.array(both) for name, both in on_ranks(2, _measure, texts, shares)[0].items()}
    lhotse = np.max([rate for name, rate in rates.items() if name.startswith("Lhotse")], axis=0)
    title = f"Training on {len(texts):,} functions, 2 ranks (Lightning / Accelerate)"
    heading(title, "Loader", "Real tokens a second", "Over stock", "Over Lhotse's best")
    for name, rate in rates.items():
        cells = [(rate, "{:,.0f}"), (rate / rates["stock loader"], "{:.2f}x"), (rate / lhotse, "{:.2f}x")]
        row(name, *(" / ".join(map(form.format, values)) for values, form in cells))
