"""`rankwise demo`: runs one ordinary Lightning script without and with the one line, and compares the two."""

import argparse
import logging
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import lightning as L
import torch
from lightning.pytorch.callbacks import Timer
from torch.utils.data import DataLoader

from lightning_ext import Bucketing, GlobalProgressBar
from rankwise.api import PadCollator, print_once
from rankwise.demo import LanguageModel, TokenDataset, count_labels, read_texts, standard_library_texts

Example = dict[str, torch.Tensor]
Batch = dict[str, torch.Tensor]

_MOST_HELD_OUT = 200
_LONGEST = 512
_FEWEST_STEPS = 8


class TextModule(L.LightningModule):
    """Trains the demo's language model, or another model that maps a batch to its mean loss."""

    def __init__(self, model: torch.nn.Module | None = None) -> None:
        super().__init__()
        self.model = LanguageModel() if model is None else model

    def training_step(self, batch: Batch, batch_idx: int) -> torch.Tensor:
        loss = self.model(batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.log("held_out_loss", self.model(batch), batch_size=int(count_labels(batch)), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


class Result(NamedTuple):
    """How a run ended."""

    steps: int
    held_out_loss: float
    seconds: float


def length_of(example: Example) -> int:
    """An example's tokens."""
    return len(example["tokens"])


def train(examples: Any, held_out: Any, options: argparse.Namespace, *, with_line: bool) -> Result:
    """The script. Its two runs differ in one callback."""
    timer = Timer()
    callbacks: list[L.Callback] = [GlobalProgressBar(), timer]
    if with_line:
        callbacks.append(Bucketing(lengths=length_of, count="labels", max_tokens=options.max_tokens))
    loader = DataLoader(examples, batch_size=options.batch_size, shuffle=True, collate_fn=PadCollator())
    trainer = fit(loader, callbacks, max_epochs=options.epochs)
    held_out_loader = DataLoader(held_out, batch_size=options.batch_size, collate_fn=PadCollator())
    (metrics,) = trainer.test(trainer.lightning_module, held_out_loader, verbose=False)
    return Result(trainer.global_step, metrics["held_out_loss"], timer.time_elapsed("train"))


def fit(loader: Any, callbacks: list[L.Callback], *, model: torch.nn.Module | None = None, **options: Any) -> L.Trainer:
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
    return trainer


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
    parser.add_argument("--batch-size", type=int, default=8, help="of each rank (default: %(default)s)")
    parser.add_argument("--max-tokens", type=int, help="a limit on the memory of the bucketed batches")
    parser.add_argument("--epochs", type=int, default=1, help="of each run (default: %(default)s)")
    options = parser.parse_args(argv)
    longest = _LONGEST if options.max_tokens is None else min(_LONGEST, options.max_tokens)
    if min(options.examples, options.batch_size, longest, options.epochs) < 1:
        parser.error("--examples, --batch-size, --max-tokens and --epochs must be at least 1.")
    try:
        texts = read_texts(options.text, options.examples) if options.text else standard_library_texts(options.examples)
    except (OSError, ValueError) as error:
        parser.error(f"cannot train on {str(options.text)!r}: {error}. Give a UTF-8 text file with one example a line.")
    data = TokenDataset(texts, longest=longest)
    if len(data) < _FEWEST_STEPS * options.batch_size * _hardware()[1]:
        parser.error(
            f"{len(data)} texts fill too few batches of {options.batch_size} to time. "
            "Give more text, or lower --batch-size."
        )
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0)).tolist()
    examples = [data[index] for index in order]
    held_out = min(max(len(data) // 10, 1), _MOST_HELD_OUT)
    return options, examples[held_out:], examples[:held_out]


def _table(stock: Result, ours: Result) -> str:
    lines = [f"{'':<18}{'Optimizer steps':>16}{'Held-out loss':>15}{'Seconds':>9}"]
    for name, result in (("Without the line", stock), ("With the line", ours)):
        lines.append(f"{name:<18}{result.steps:>16}{result.held_out_loss:>15.2f}{result.seconds:>9.1f}")
    return "\n".join(lines)


def main(argv: list[str]) -> None:
    """Runs the demo with the command's arguments."""
    options, examples, held_out = _read_arguments(argv)
    accelerator, ranks = _hardware()
    quieten()

    print_once("First an ordinary Lightning script, with its ordinary DataLoader ...")
    stock = train(examples, held_out, options, with_line=False)
    print_once('Now the same script with one more callback, Bucketing(lengths=length_of, count="labels") ...')
    ours = train(examples, held_out, options, with_line=True)

    lengths = list(map(length_of, examples))
    print_once(
        f"\n{_table(stock, ours)}\n\n"
        f"{stock.seconds / ours.seconds:.1f} times as fast with the line, for {len(examples):,} texts of "
        f"{min(lengths)} to {max(lengths)} tokens in batches of {options.batch_size}, on {ranks} {accelerator} ranks"
    )
