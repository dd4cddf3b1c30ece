"""`rankwise demo`: trains a small transformer on two ranks, beside the stock loader under the same budget."""

import argparse
import logging
import math
import time
import warnings
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader

from lightning_ext import Bucketing, GlobalProgressBar, TokenMeanLoss
from rankwise.api import BucketLoader, PadCollator
from rankwise.demo import LanguageModel, TokenDataset, count_labels, read_texts, standard_library_texts

_STOCK_STEPS = 80


class TextModule(L.LightningModule):
    """Also keeps the losses, and the real tokens a second of all ranks from the second step on."""

    def __init__(self) -> None:
        super().__init__()
        self.model = LanguageModel()
        self.losses: list[torch.Tensor] = []
        self._tokens: list[torch.Tensor] = []
        self._started = self.tokens_per_second = math.nan

    def training_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> torch.Tensor:
        if len(self.losses) == 1:
            self._started = time.perf_counter()
        loss = self.model(batch)
        self.log("loss", loss, prog_bar=True)
        self.losses.append(loss.detach())
        self._tokens.append(count_labels(batch))
        return loss

    def on_train_end(self) -> None:
        tokens = float(self.trainer.strategy.reduce(torch.stack(self._tokens)[1:].sum(), reduce_op="sum"))
        self.tokens_per_second = tokens / (time.perf_counter() - self._started)
        self.losses = list(self.trainer.strategy.reduce(torch.stack(self.losses), reduce_op="mean").cpu())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def fit(loader: Any, callbacks: list[L.Callback], **options: Any) -> TextModule:
    L.seed_everything(0, verbose=False)
    gpus = torch.cuda.device_count()
    trainer = L.Trainer(
        accelerator="cuda" if gpus else "cpu",
        devices=min(gpus, 2) or 2,
        strategy="ddp_rings",
        callbacks=callbacks,
        enable_progress_bar=any(isinstance(callback, GlobalProgressBar) for callback in callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(module := TextModule(), loader)
    return module


def quieten() -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="rankwise demo", description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="your own UTF-8 text, one example a line")
    parser.add_argument("--examples", type=int, default=5000, help="use at most this many (default: %(default)s)")
    parser.add_argument("--max-tokens", type=int, default=4096, help="a batch's budget (default: %(default)s)")
    parser.add_argument("--epochs", type=int, default=2, help="default: %(default)s")
    options = parser.parse_args(argv)
    if min(options.examples, options.max_tokens, options.epochs) < 1:
        parser.error("--examples, --max-tokens and --epochs must be at least 1.")
    try:
        texts = read_texts(options.text, options.examples) if options.text else standard_library_texts(options.examples)
    except (OSError, ValueError) as error:
        parser.error(f"cannot train on {str(options.text)!r}: {error}. Give a UTF-8 text file with one example a line.")
    data = TokenDataset(texts, longest=min(1024, options.max_tokens))
    if sum(data.lengths) < 8 * options.max_tokens:
        parser.error(
            f"{sum(data.lengths)} tokens fill too few batches of {options.max_tokens} to time. "
            "Give more text, or lower --max-tokens."
        )
    quieten()

    loader = BucketLoader(data, data.lengths, max_tokens=options.max_tokens, collate_fn=PadCollator())
    ours = fit(loader, [Bucketing(), GlobalProgressBar(), TokenMeanLoss(count_labels)], max_epochs=options.epochs)

    size = options.max_tokens // max(data.lengths)  # the largest that cannot pass the budget
    ours.print(f"Timing the stock loader: up to {_STOCK_STEPS} steps of {size} examples a rank")
    stock_loader = DataLoader(data, size, shuffle=True, collate_fn=PadCollator())
    stock = fit(stock_loader, [], max_steps=_STOCK_STEPS, max_epochs=options.epochs)

    last = torch.stack(ours.losses[-max(1, len(ours.losses) // 10) :]).mean()
    ours.print(
        f"\n{len(data):,} texts of {min(data.lengths)} to {max(data.lengths)} tokens, at most {options.max_tokens} "
        f"a batch with padding, on {ours.trainer.world_size} {ours.trainer.strategy.root_device.type} ranks\n"
        f"Loss fell from {ours.losses[0]:.2f} to {last:.2f}\n"
        f"Real tokens a second: rankwise {ours.tokens_per_second:,.0f}, stock loader {stock.tokens_per_second:,.0f} "
        f"({ours.tokens_per_second / stock.tokens_per_second:.1f}x)"
    )
