"""`rankwise demo`: times a small transformer to the same held-out loss, with the stock loader and with ours."""

import argparse
import logging
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import lightning as L
import torch
from torch.utils.data import DataLoader

from lightning_ext import Bucketing, GlobalProgressBar, TokenMeanLoss
from rankwise.api import BucketLoader, DistributedBucketSampler, PadCollator, print_once
from rankwise.demo import LanguageModel, TokenDataset, count_labels, read_texts, standard_library_texts

Example = dict[str, torch.Tensor]
Batch = dict[str, torch.Tensor]

_MOST_HELD_OUT = 200
_HELD_OUT_ROWS = 8
_EVALUATIONS = 16  # in the stock loader's run


class TextModule(L.LightningModule):
    """Trains the demo's language model, or another model that maps a batch to its mean loss."""

    def __init__(self, model: torch.nn.Module | None = None) -> None:
        super().__init__()
        self.model = LanguageModel() if model is None else model

    def training_step(self, batch: Batch, batch_idx: int) -> torch.Tensor:
        loss = self.model(batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


class Point(NamedTuple):
    """The held-out loss after so much training."""

    loss: float
    seconds: float
    steps: int
    tokens: int


class LearningCurve(L.Callback):
    """Takes the held-out loss every few optimizer steps, off the clock, and ends the run once it reaches `target`."""

    def __init__(self, held_out: Sequence[Example], *, every: int, target: float = 0) -> None:
        self.points: list[Point] = []
        self._held_out = sorted(held_out, key=lambda example: len(example["tokens"]))
        self._every = every
        self._target = target
        self._tokens: Any = 0  # that this rank has trained on
        self._seconds = self._resumed_at = 0.0
        self._evaluated_step = 0

    def first_at(self, loss: float) -> Point | None:
        return next((point for point in self.points if point.loss <= loss), None)

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._resumed_at = time.perf_counter()

    def on_train_batch_end(
        self, trainer: L.Trainer, pl_module: L.LightningModule, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        self._tokens += count_labels(batch)
        if trainer.global_step < self._evaluated_step + self._every:
            return
        self._evaluated_step = trainer.global_step
        tokens = int(trainer.strategy.reduce(self._tokens.clone(), reduce_op="sum"))  # this also waits for a GPU
        self._seconds += time.perf_counter() - self._resumed_at
        loss = self._held_out_loss(trainer, pl_module)
        self.points.append(Point(loss, self._seconds, trainer.global_step, tokens))
        trainer.should_stop = loss <= self._target
        self._resumed_at = time.perf_counter()

    @torch.no_grad()
    def _held_out_loss(self, trainer: L.Trainer, module: Any) -> float:
        own = self._held_out[trainer.global_rank :: trainer.world_size]
        sums = torch.zeros(2, device=module.device)
        for start in range(0, len(own), _HELD_OUT_ROWS):
            batch = trainer.strategy.batch_to_device(PadCollator()(own[start : start + _HELD_OUT_ROWS]))
            sums += torch.stack([module.model.label_losses(batch).sum(), count_labels(batch)])
        summed_loss, labels = trainer.strategy.reduce(sums, reduce_op="sum").tolist()
        return float(summed_loss / labels)


def fit(loader: Any, callbacks: list[L.Callback], *, model: torch.nn.Module | None = None, **options: Any) -> None:
    """Trains on two ranks, or on the only GPU. `options` go to the Trainer."""
    L.seed_everything(0, verbose=False)
    accelerator, ranks = _hardware()
    trainer = L.Trainer(
        accelerator=accelerator,
        devices=ranks,
        strategy="ddp_rings",
        callbacks=callbacks,
        enable_progress_bar=any(isinstance(callback, GlobalProgressBar) for callback in callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(TextModule(model), loader)


def quieten() -> None:
    """Hides Lightning's notes and hints, which would bury the result."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")


def _hardware() -> tuple[str, int]:
    gpus = torch.cuda.device_count()
    return ("cuda", min(gpus, 2)) if gpus else ("cpu", 2)


def _read_arguments(argv: list[str]) -> tuple[argparse.Namespace, list[Example], list[Example]]:
    """The options, the examples to train on, and the held-out ones."""
    parser = argparse.ArgumentParser(prog="rankwise demo", description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="your own UTF-8 text, one example a line")
    parser.add_argument("--examples", type=int, default=4000, help="use at most this many (default: %(default)s)")
    parser.add_argument("--max-tokens", type=int, default=4096, help="a batch's budget (default: %(default)s)")
    parser.add_argument("--epochs", type=int, default=1, help="for the stock loader (default: %(default)s)")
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
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0)).tolist()
    examples = [data[index] for index in order]
    held_out = min(max(len(data) // 10, 1), _MOST_HELD_OUT)
    return options, examples[held_out:], examples[:held_out]


def _result(ours: LearningCurve, stock: Point) -> str:
    reached = ours.first_at(stock.loss)
    if reached is None:
        return (
            f"The stock loader reached a held-out loss of {stock.loss:.2f} in {stock.seconds:.1f} s. With twice the "
            f"epochs, rankwise came to {min(ours.points).loss:.2f} in {min(ours.points).seconds:.1f} s."
        )
    return (
        f"Time to a held-out loss of {stock.loss:.2f}: rankwise {reached.seconds:.1f} s, "
        f"stock loader {stock.seconds:.1f} s ({stock.seconds / reached.seconds:.1f}x)\n"
        f"Optimizer steps to that loss: rankwise {reached.steps}, stock loader {stock.steps}\n"
        f"Real tokens a second: rankwise {reached.tokens / reached.seconds:,.0f}, "
        f"stock loader {stock.tokens / stock.seconds:,.0f}"
    )


def main(argv: list[str]) -> None:
    options, train, held_out = _read_arguments(argv)
    lengths = [len(example["tokens"]) for example in train]
    accelerator, ranks = _hardware()
    quieten()

    # The stock loader gets the largest batches that cannot pass the budget, and accumulates them to steps like ours.
    steps = len(DistributedBucketSampler(lengths, max_tokens=options.max_tokens, num_replicas=ranks, rank=0, seed=0))
    batch_size = options.max_tokens // max(lengths)
    accumulation = max(1, round(len(train) / steps / ranks / batch_size))
    every = max(1, steps * options.epochs // _EVALUATIONS)
    print_once(f"First the stock loader, with {accumulation} batches of {batch_size} texts a rank in each step ...")
    stock_loader: Any = DataLoader(train, batch_size, shuffle=True, collate_fn=PadCollator())  # type: ignore[arg-type]
    stock = LearningCurve(held_out, every=every)
    fit(stock_loader, [TokenMeanLoss("labels"), stock], max_epochs=options.epochs, accumulate_grad_batches=accumulation)
    best = min(stock.points)

    print_once(f"It reached a held-out loss of {best.loss:.2f}. Now rankwise, until it is as good ...")
    loader = BucketLoader(train, lengths, max_tokens=options.max_tokens, collate_fn=PadCollator())
    ours = LearningCurve(held_out, every=every, target=best.loss)
    fit(loader, [Bucketing(), GlobalProgressBar(), TokenMeanLoss("labels"), ours], max_epochs=2 * options.epochs)

    print_once(
        f"\n{_result(ours, best)}\n"
        f"{len(train):,} texts of {min(lengths)} to {max(lengths)} tokens, at most {options.max_tokens} a batch with "
        f"padding, on {ranks} {accelerator} ranks"
    )
