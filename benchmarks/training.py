"""Real tokens a second when the demo's transformer trains on two CPU ranks."""

import statistics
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


def through_lightning(loader: DataLoader) -> float:
    ours = isinstance(loader, BucketLoader)
    callbacks: list[L.Callback] = [lightning_ext.Bucketing(), lightning_ext.TokenMeanLoss(count_labels)] if ours else []
    return fit(loader, callbacks, max_epochs=1, use_distributed_sampler=False).tokens_per_second


def through_accelerate(loader: DataLoader) -> float:
    accelerator, model = Accelerator(cpu=True), LanguageModel()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=3e-3))
    token_mean, tokens = None, []
    if isinstance(loader, BucketLoader):
        loader = accelerate_ext.prepare_loader(accelerator, loader)
        token_mean = accelerate_ext.TokenMeanLoss(accelerator, count=count_labels)
    for step, batch in enumerate(loader):
        if step == 1:
            started = time.perf_counter()
        loss = model(batch)
        token_mean.backward(loss, batch) if token_mean else accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        tokens.append(count_labels(batch))
    return float(accelerator.reduce(torch.stack(tokens)[1:].sum(), "sum")) / (time.perf_counter() - started)


def _measure(texts: list[str], peer_shares: dict[str, peers.Shares]) -> dict:
    quieten()
    data, rates = TokenDataset(texts), {}
    for round in range(ROUNDS):  # interleaved, so that a slow spell of the machine falls on all alike
        for framework in (through_lightning, through_accelerate):
            for name, shares in peer_shares.items():
                loader = DataLoader(data, batch_sampler=shares[dist.get_rank()], collate_fn=PadCollator())
                rates.setdefault(name, {}).setdefault(framework.__name__, []).append(framework(loader))
            for name, options in OURS.items():
                loader = BucketLoader(
                    data, data.lengths, max_tokens=BUDGET, collate_fn=PadCollator(), seed=round, **options
                )
                rates.setdefault(name, {}).setdefault(framework.__name__, []).append(framework(loader))
    return rates


def run() -> None:
    texts = standard_library_texts(10_000)
    lengths = np.array(TokenDataset(texts).lengths)
    # The peers' batches are made beforehand, which leaves their samplers' own time out.
    shares = {"stock loader": [share[:150] for share in peers.stock(lengths, BUDGET, 2, 0)]}
    shares |= {f"Lhotse, {count} buckets": peers.lhotse(lengths, BUDGET, 2, 0, count) for count in (30, 50, 100)}
    measured = on_ranks(2, _measure, texts, shares)[0]
    rates = {name: np.array([statistics.median(runs) for runs in both.values()]) for name, both in measured.items()}
    lhotse = np.max([rate for name, rate in rates.items() if name.startswith("Lhotse")], axis=0)
    title = f"Training on {len(texts):,} functions, 2 ranks (Lightning / Accelerate)"
    heading(title, "Loader", "Real tokens a second", "Over stock", "Over Lhotse's best")
    for name, rate in rates.items():
        cells = [(rate, "{:,.0f}"), (rate / rates["stock loader"], "{:.2f}x"), (rate / lhotse, "{:.2f}x")]
        row(name, *(" / ".join(map(form.format, values)) for values, form in cells))
