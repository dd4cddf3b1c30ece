"""The models that the benchmarks of learning train, and the texts that they train them on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.corpora import CORPORA
from rankwise import PadCollator
from rankwise.demo import LanguageModel, TokenDataset, count_labels
from rankwise.demo.text import VOCABULARY
from rankwise.planning.options import LossUnit

Batch = dict[str, torch.Tensor]

_HIDE_ONE_IN = 3
_KERNEL = 9

collate = PadCollator()


def _feed_forward(width: int) -> nn.Module:
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width))


class Conformer(nn.Module):
    """One Conformer block that fills in hidden tokens, as speech encoders are pretrained to fill in frames.

    Its convolution has layer norm in place of batch norm, so that no example's gradient depends on its batch.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.words = nn.Embedding(VOCABULARY, width)
        self.first_half, self.second_half = _feed_forward(width), _feed_forward(width)
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.gate = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GLU())
        self.convolve = nn.Conv1d(width, width, _KERNEL, padding=_KERNEL // 2, groups=width)
        self.mix = nn.Sequential(nn.LayerNorm(width), nn.SiLU(), nn.Linear(width, width))
        self.predict = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def label_losses(self, batch: Batch) -> torch.Tensor:
        """The losses of the hidden tokens, scaled so that a row adds up to its mean loss times its length."""
        is_real = batch["labels"] != -100
        tokens = batch["labels"].clamp(min=0)
        tokens[:, ::_HIDE_ONE_IN] = 0
        states = self._encode(self.words(tokens), is_real)

        logits, labels = self.predict(states[:, ::_HIDE_ONE_IN]), batch["labels"][:, ::_HIDE_ONE_IN]
        losses = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)
        return losses * is_real.sum(dim=1, keepdim=True) / is_real[:, ::_HIDE_ONE_IN].sum(dim=1, keepdim=True)

    def _encode(self, states: torch.Tensor, is_real: torch.Tensor) -> torch.Tensor:
        states = states + self.first_half(states) / 2
        query, key, value = self.project(states).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, attn_mask=is_real[:, None, None])
        states = states + self.merge(attended.transpose(1, 2).flatten(2))
        gated = self.gate(states) * is_real[..., None]
        states = states + self.mix(self.convolve(gated.transpose(1, 2)).transpose(1, 2))
        return states + self.second_half(states) / 2


class MeanLoss(nn.Module):
    """Maps a batch to its mean loss: over its tokens, or over its examples' own means as in speech recognition."""

    def __init__(self, network: LanguageModel | Conformer, unit: LossUnit) -> None:
        super().__init__()
        self.network, self.unit = network, unit

    def forward(self, batch: Batch) -> torch.Tensor:
        return self.summed(batch) / (count_labels(batch) if self.unit == "tokens" else len(batch["labels"]))

    def summed(self, batch: Batch) -> torch.Tensor:
        """The loss before it is divided by the batch's tokens or examples."""
        losses = self.network.label_losses(batch).sum(dim=1)
        return losses.sum() if self.unit == "tokens" else (losses / (batch["labels"] != -100).sum(dim=1)).sum()


@dataclass(frozen=True)
class Task:
    """A model of one layer, its loss and its texts. Indices from `examples` on are those of the held-out texts."""

    unit: LossUnit
    examples: int
    held_out: int = 0
    corpus: str = "functions"
    longest: int = 512
    network: Literal["Transformer", "Conformer"] = "Transformer"
    width: int = 48
    heads: int = 2
    learning_rate: float = 1e-2

    @property
    def name(self) -> str:
        return f"{self.network}, loss by {self.unit[:-1]}"

    @property
    def count(self) -> Literal["labels", "examples"]:
        """The loss's unit, as `TokenMeanLoss` takes it."""
        return "labels" if self.unit == "tokens" else "examples"

    @property
    def all_lengths(self) -> np.ndarray:
        return _texts(self.corpus, self.examples + self.held_out, self.longest)[1]

    @property
    def lengths(self) -> np.ndarray:
        """Those of the training texts."""
        return self.all_lengths[: self.examples]

    @property
    def dataset(self) -> list[Batch]:
        """The training texts."""
        return self._rows[: self.examples]

    def batch(self, indices: Sequence[int]) -> Batch:
        return collate([self._rows[index] for index in indices])

    def terms(self, indices: Sequence[int]) -> int:
        """How many terms the loss of these examples is a mean of."""
        return int(self.all_lengths[indices].sum()) if self.unit == "tokens" else len(indices)

    def model(self, seed: int) -> MeanLoss:
        torch.manual_seed(seed)
        if self.network == "Conformer":
            return MeanLoss(Conformer(self.width, self.heads), self.unit)
        return MeanLoss(LanguageModel(self.width, layers=1, longest=self.longest, heads=self.heads), self.unit)

    def optimizer(self, model: nn.Module) -> torch.optim.AdamW:
        return torch.optim.AdamW(model.parameters(), lr=self.learning_rate)

    @property
    def _rows(self) -> list[Batch]:
        return _texts(self.corpus, self.examples + self.held_out, self.longest)[0]


@cache
def _texts(corpus: str, count: int, longest: int) -> tuple[list[Batch], np.ndarray]:
    texts = CORPORA[corpus]()
    if len(texts) < count:
        raise ValueError(f"This Python's library has only {len(texts)} {corpus}, and the task needs {count}.")
    data = TokenDataset(texts[:count], longest)
    return [data[index] for index in range(count)], np.array(data.lengths)
