"""Trains a small speech recogniser on tar shards, bucketed on audio and transcript length as they are read.

    pip install webdataset
    python examples/speech_stream.py

It makes its own data, in which each word is a tone of uneven length in noise.
"""

import argparse
import tempfile
from pathlib import Path

import lightning as L
import numpy as np
import torch
import webdataset
from torch import nn
from torchmetrics.text import WordErrorRate

from lightning_ext import Bucketing, GlobalProgressBar, PadCollator, StreamBucketLoader, TokenMeanLoss

WORDS = ["do", "re", "mi", "fa", "so", "la", "ti"]
RATE, WINDOW, HOP = 4000, 128, 80


def utterance(rng: np.random.Generator) -> tuple[np.ndarray, str]:
    words = rng.integers(len(WORDS), size=min(24, 1 + int(rng.lognormal(1.2, 0.7))))
    sounds = []
    for word in words:
        time = np.arange(rng.integers(300, 900)) / RATE
        sounds += [np.sin(2 * np.pi * (300 + 200 * word) * time), np.zeros(rng.integers(200, 400))]
    audio = np.concatenate(sounds)
    return (audio + rng.normal(0, 0.3, len(audio))).astype(np.float32), " ".join(WORDS[word] for word in words)


def to_example(sample: dict) -> dict:
    audio = torch.from_numpy(sample["npy"])
    frames = torch.stft(audio, WINDOW, HOP, window=torch.hann_window(WINDOW), return_complex=True).abs().log1p().T
    labels = [WORDS.index(word) + 1 for word in sample["txt"].split()]  # 0 is CTC's blank
    return {"frames": frames, "frame_count": len(frames), "labels": labels, "text": sample["txt"]}


def both_lengths(example: dict) -> tuple[int, int]:
    return example["frame_count"], len(example["labels"])


def count_words(batch: dict) -> torch.Tensor:
    return (batch["labels"] != -100).sum()


class Shards(L.LightningDataModule):
    def __init__(self, folder: Path, per_shard: int) -> None:
        super().__init__()
        self.folder, self.per_shard = folder, per_shard

    def prepare_data(self) -> None:
        rng = np.random.default_rng(0)
        for shard in range(6):
            with webdataset.TarWriter(str(self.folder / f"{shard}.tar")) as tar:
                for index in range(self.per_shard):
                    audio, text = utterance(rng)
                    tar.write({"__key__": f"{shard}-{index}", "npy": audio, "txt": text})

    def loader(self, shards: range) -> StreamBucketLoader:
        folder = self.trainer.strategy.broadcast(self.folder)  # rank 0 wrote the shards
        files = [str(folder / f"{shard}.tar") for shard in shards]
        stream = webdataset.WebDataset(
            files, shardshuffle=False, nodesplitter=webdataset.split_by_node, empty_check=False
        )
        return StreamBucketLoader(
            stream.decode().map(to_example),
            length=both_lengths,
            max_tokens=(1200, 120),  # frames, words
            sharded=True,
            collate_fn=PadCollator(),
        )

    def train_dataloader(self) -> StreamBucketLoader:
        return self.loader(range(4))

    def val_dataloader(self) -> StreamBucketLoader:
        return self.loader(range(4, 6))


class Recogniser(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv1d(WINDOW // 2 + 1, 48, 5, padding=2), nn.GELU(), nn.Conv1d(48, len(WORDS) + 1, 5, padding=2)
        )
        self.wer = WordErrorRate()

    def forward(self, batch: dict) -> torch.Tensor:
        return self.layers(batch["frames"].transpose(1, 2)).permute(2, 0, 1).log_softmax(-1)

    def training_step(self, batch: dict, batch_idx: int) -> torch.Tensor:
        words = batch["labels"] != -100
        total = nn.functional.ctc_loss(
            self(batch), batch["labels"][words], batch["frame_count"], words.sum(1), reduction="sum"
        )
        self.log("loss", loss := total / count_words(batch), prog_bar=True)
        return loss

    def validation_step(self, batch: dict, batch_idx: int) -> None:
        best = [
            row[:count].unique_consecutive()
            for row, count in zip(self(batch).argmax(-1).T, batch["frame_count"], strict=True)
        ]
        self.wer.update([" ".join(WORDS[word - 1] for word in row.tolist() if word) for row in best], batch["text"])
        self.log("wer", self.wer, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=5e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--per-shard", type=int, default=500)
    parser.add_argument("--epochs", type=int, default=12)
    options = parser.parse_args()
    L.seed_everything(0)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp_rings",
        max_epochs=options.epochs,
        callbacks=[Bucketing(), GlobalProgressBar(unit="frames and words"), TokenMeanLoss(count=count_words)],
        logger=False,
        enable_checkpointing=False,
    )
    with tempfile.TemporaryDirectory() as folder:
        trainer.fit(Recogniser(), datamodule=Shards(Path(folder), options.per_shard))
    trainer.print(f"Word error rate: {trainer.callback_metrics['wer']:.1%}")


if __name__ == "__main__":
    main()
