"""A small transformer on one GPU: tokens a second by loader, and one script without and with the one line.

It needs no download.
"""

import argparse
import itertools
import time
from collections.abc import Iterable
from typing import Any

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import Timer
from torch.utils.data import DataLoader, Subset

from benchmarks.tables import heading, row
from lightning_ext import Bucketing
from lightning_ext.demo import Result, TextModule, length_of, quieten
from rankwise import BucketLoader, PadCollator, TokenMeanLoss
from rankwise.demo import LanguageModel, TokenDataset, count_labels, standard_library_texts

WARM_UP_STEPS = 10
HELD_OUT = 200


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


class DeepTextModule(TextModule):
    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-4)  # the demo's rate is for a far smaller model


def run_script(examples: list[Any], options: argparse.Namespace, *, with_line: bool) -> Result:
    """The demo's script, with a model that keeps a GPU busy."""
    L.seed_everything(0, verbose=False)
    timer = Timer()
    trainer = L.Trainer(
        accelerator=options.device,
        devices=1,
        precision="bf16-mixed" if options.device == "cuda" else "32-true",
        max_epochs=options.epochs,
        callbacks=[timer, *([Bucketing(lengths=length_of, count="labels")] if with_line else [])],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = DeepTextModule(LanguageModel(width=options.width, layers=options.layers))
    trainer.fit(module, DataLoader(examples[HELD_OUT:], options.batch_size, shuffle=True, collate_fn=PadCollator()))
    held_out = DataLoader(examples[:HELD_OUT], options.batch_size, collate_fn=PadCollator())
    (metrics,) = trainer.test(module, held_out, verbose=False)
    return Result(trainer.global_step, metrics["held_out_loss"], timer.time_elapsed("train"))


def compare_scripts(texts: TokenDataset, options: argparse.Namespace, machine: str) -> None:
    quieten()
    examples = [texts[index] for index in np.random.default_rng(0).permutation(len(texts)).tolist()]
    stock, ours = (run_script(examples, options, with_line=with_line) for with_line in (False, True))
    title = f"One Lightning script on {machine}, {options.batch_size} texts a batch"
    heading(title, "Script", "Optimizer steps", "Held-out loss", "Seconds", "Speed")
    for label, run in (("without the line", stock), ("with the line", ours)):
        speed = stock.seconds / run.seconds
        row(label, str(run.steps), f"{run.held_out_loss:.2f}", f"{run.seconds:.1f}", f"{speed:.2f}x")


def compare_loaders(texts: TokenDataset, options: argparse.Namespace, machine: str) -> None:
    data = Subset(texts, list(range(len(texts))) * 20)  # so that an epoch has hundreds of steps
    lengths, budget = np.array(texts.lengths * 20), options.max_tokens
    shared = {"collate_fn": PadCollator(), "num_workers": 4, "pin_memory": options.device != "cpu"}
    loaders = {
        "random batches of the size that always fits": DataLoader(data, int(budget // lengths.max()), True, **shared),
        "sorted by length": DataLoader(data, batch_sampler=sorted_batches(lengths, budget), **shared),
        "rankwise": BucketLoader(data, lengths, max_tokens=budget, seed=0, **shared),
    }
    title = f"Training on {machine}, {budget:,} tokens a batch"
    heading(title, "Loader", "Real tokens a second", "Over random batches", "Padding")
    rates = []
    for label, loader in loaders.items():
        rate, padding = train(loader, options)
        rates.append(rate)
        row(label, f"{rate:,.0f}", f"{rate / rates[0]:.2f}x", f"{padding:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_throughput", description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--examples", type=int, default=7000)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--max-tokens", type=int, default=32_768, help="of each loader")
    parser.add_argument("--seconds", type=float, default=8, help="for each loader")
    parser.add_argument("--batch-size", type=int, default=32, help="of the script")
    parser.add_argument("--epochs", type=int, default=1, help="of the script")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        print("There is no GPU, so there is no throughput to measure.")
        return

    texts = TokenDataset(standard_library_texts(options.examples))
    machine = f"{torch.cuda.get_device_name() if options.device == 'cuda' else 'the CPU'}, torch {torch.__version__}"
    compare_loaders(texts, options, machine)  # first, so that neither script pays for the device's start
    compare_scripts(texts, options, machine)


if __name__ == "__main__":
    main()
