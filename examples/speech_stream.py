"""Trains a small speech recogniser on three languages of very unequal size, is stopped, and resumes on other ranks.

    pip install webdataset
    python examples/speech_stream.py

It makes its own tar shards, in which each word is a tone of uneven length in noise. A temperature lifts the small
languages' shares, and batches are bucketed on audio and transcript length as they are read.
"""

import argparse
import io
import subprocess
import sys
import tempfile
from pathlib import Path

import lightning as L
import numpy as np
import torch
import webdataset
from torch import nn
from torchmetrics.text import WordErrorRate

from lightning_ext import Bucketing, GlobalProgressBar, Mix, PadCollator, Shards, StreamBucketLoader, TokenMeanLoss

LANGUAGES = {"en": ["one", "two", "three"], "de": ["eins", "zwei"], "cy": ["un", "dau"]}
TRAINING_SHARDS = {"en": 8, "de": 3, "cy": 1}
WORDS = [word for words in LANGUAGES.values() for word in words]
RATE, WINDOW, HOP = 4000, 128, 80


def utterance(language: str, rng: np.random.Generator) -> tuple[np.ndarray, str]:
    words = rng.choice(LANGUAGES[language], size=min(24, 1 + int(rng.lognormal(1.2, 0.7))))
    sounds = []
    for word in words:
        time = np.arange(rng.integers(300, 900)) / RATE
        sounds += [np.sin(2 * np.pi * (300 + 200 * WORDS.index(word)) * time), np.zeros(rng.integers(200, 400))]
    audio = np.concatenate(sounds)
    return (audio + rng.normal(0, 0.3, len(audio))).astype(np.float32), " ".join(words)


def write_shards(folder: Path, per_shard: int) -> None:
    rng = np.random.default_rng(0)
    for language, count in TRAINING_SHARDS.items():
        for name in [*(f"train-{language}-{shard}" for shard in range(count)), f"valid-{language}"]:
            with webdataset.TarWriter(str(folder / f"{name}.tar")) as tar:
                for index in range(per_shard):
                    audio, text = utterance(language, rng)
                    frames = str(1 + len(audio) // HOP)
                    tar.write({"__key__": f"{name}-{index}", "npy": audio, "txt": text, "frames": frames})


def read(path: Path) -> webdataset.WebDataset:
    """One shard's examples, not yet decoded, so that the buffer holds little."""
    return webdataset.WebDataset([str(path)], shardshuffle=False, nodesplitter=None)


def both_lengths(sample: dict) -> tuple[int, int]:
    return int(sample["frames"]), len(sample["txt"].split())


def decode(sample: dict) -> dict:
    audio = torch.from_numpy(np.load(io.BytesIO(sample["npy"])))
    frames = torch.stft(audio, WINDOW, HOP, window=torch.hann_window(WINDOW), return_complex=True).abs().log1p().T
    text = sample["txt"].decode()
    labels = [WORDS.index(word) + 1 for word in text.split()]  # 0 is CTC's blank
    return {"frames": frames, "frame_count": len(frames), "labels": labels, "text": text}


def collate(samples: list[dict]) -> dict:
    return PadCollator()([decode(sample) for sample in samples])


def loader_for(dataset: Mix | Shards) -> StreamBucketLoader:
    return StreamBucketLoader(dataset, length=both_lengths, max_tokens=(1200, 120), collate_fn=collate)  # frames, words


def count_words(batch: dict) -> torch.Tensor:
    return (batch["labels"] != -100).sum()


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


def train(folder: Path, *, ranks: int, steps: int, stop_at: int | None) -> None:
    """Trains up to `steps` optimizer steps in all, from the folder's checkpoint if it has one."""
    L.seed_everything(0)
    languages = {name: Shards(sorted(folder.glob(f"train-{name}-*.tar")), read) for name in LANGUAGES}
    mix = Mix(languages, weights=TRAINING_SHARDS, temperature=3)
    validation = Shards(sorted(folder.glob("valid-*.tar")), read)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp_rings",
        max_steps=stop_at or steps,
        callbacks=[Bucketing(), GlobalProgressBar(unit="frames and words"), TokenMeanLoss(count=count_words)],
        logger=False,
        enable_checkpointing=False,
    )
    checkpoint, model = folder / "last.ckpt", Recogniser()
    trainer.fit(model, loader_for(mix), ckpt_path=checkpoint if checkpoint.exists() else None)
    trainer.save_checkpoint(checkpoint)
    if stop_at:
        trainer.print(f"Stopped after {stop_at} of {steps} steps, on {ranks} ranks.")
        return
    trainer.validate(model, loader_for(validation), verbose=False)
    trainer.print(f"Word error rate: {trainer.callback_metrics['wer']:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--per-shard", type=int, default=200)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--folder", type=Path, help="run one job on the shards in this folder")
    parser.add_argument("--ranks", type=int, default=2, help="of that job")
    parser.add_argument("--stop-at", type=int, help="the step at which that job stops")
    options = parser.parse_args()
    if options.folder:
        train(options.folder, ranks=options.ranks, steps=options.steps, stop_at=options.stop_at)
        return
    with tempfile.TemporaryDirectory() as folder:
        write_shards(Path(folder), options.per_shard)
        job = [sys.executable, __file__, "--folder", folder, "--steps", str(options.steps)]
        subprocess.run([*job, "--ranks", "2", "--stop-at", str(options.steps // 2)], check=True)
        subprocess.run([*job, "--ranks", "1"], check=True)


if __name__ == "__main__":
    main()
