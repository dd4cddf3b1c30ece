"""Real tokens a second when a small transformer trains on one GPU. It needs no download, and takes about a minute."""

import argparse
import itertools
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset

from benchmarks.tables import heading, row
from rankwise import BucketLoader, PadCollator, TokenMeanLoss
from rankwise.demo import LanguageModel, TokenDataset, count_labels, standard_library_texts

WARM_UP_STEPS = 10


def sorted_batches(lengths: np.ndarray, budget: int) -> list[list[int]]:
    """The least padding that there is: sorted, cut under the budget, and then shuffled."""
    order, batches = np.argsort(-lengths, kind="stable").tolist(), []
    while order:
        rows = budget // lengths[order[0]]
        batches.append(order[:rows])
        order = order[rows:]
    return [batches[index] for index in np.random.default_rng(0).permutation(len(batches))]


def train(loader: Iterable[Any], options: argparse.Namespace) -> tuple[float, float]:
    """Real tokens a second, and the share of the computed tokens that were padding."""
    device = torch.device(options.device)
    model = LanguageModel(width=options.width, layers=options.layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    token_mean = TokenMeanLoss(loader, count="labels") if isinstance(loader, BucketLoader) else None
    real_tokens = computed_tokens = 0
    began = time.perf_counter()
    for step, batch in enumerate(itertools.chain.from_iterable(itertools.repeat(loader))):
        on_device = {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = model(on_device)
        (token_mean(loss, batch) if token_mean else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        real_tokens += int(count_labels(batch))
        computed_tokens += batch["labels"].numel()
        if step == WARM_UP_STEPS:
            loss.item()  # waits for the GPU
            real_tokens, computed_tokens, began = 0, 0, time.perf_counter()
        elif step > WARM_UP_STEPS and time.perf_counter() - began > options.seconds:
            break
    loss.item()
    return real_tokens / (time.perf_counter() - began), 1 - real_tokens / computed_tokens


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_throughput", description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--max-tokens", type=int, default=32_768)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--seconds", type=float, default=12, help="for each loader")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        print("There is no GPU, so there is no throughput to measure.")
        return

    texts = TokenDataset(standard_library_texts(7000))
    data = Subset(texts, list(range(len(texts))) * 20)  # so that an epoch has hundreds of steps
    lengths, budget = np.array(texts.lengths * 20), options.max_tokens
    shared = {"collate_fn": PadCollator(), "num_workers": 4, "pin_memory": options.device != "cpu"}
    loaders = {
        "random batches of the size that always fits": DataLoader(data, int(budget // lengths.max()), True, **shared),
        "sorted by length": DataLoader(data, batch_sampler=sorted_batches(lengths, budget), **shared),
        "rankwise": BucketLoader(data, lengths, max_tokens=budget, seed=0, **shared),
    }
    name = torch.cuda.get_device_name(options.device) if options.device != "cpu" else "the CPU"
    title = f"Training on {name}, torch {torch.__version__}, {budget:,} tokens a batch"
    heading(title, "Loader", "Real tokens a second", "Over random batches", "Padding")
    rates = []
    for label, loader in loaders.items():
        rate, padding = train(loader, options)
        rates.append(rate)
        row(label, f"{rate:,.0f}", f"{rate / rates[0]:.2f}x", f"{padding:.1%}")


if __name__ == "__main__":
    main()
