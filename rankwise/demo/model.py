"""A small causal transformer."""

import torch
from torch import nn
from torch.nn import functional

from rankwise.demo.text import VOCABULARY


def count_labels(batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """How many labels the batch's mean loss averages."""
    return (batch["labels"] != -100).sum()


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        query, key, value = self.project(hidden).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        # Padding comes last, so a causal mask already hides it from every real token.
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.merge(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed_forward(hidden)


class LanguageModel(nn.Module):
    """Takes a padded batch and gives the mean loss of its labels."""

    def __init__(self, width: int = 96, layers: int = 2, longest: int = 1024, heads: int = 2) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, width), nn.Parameter(torch.zeros(longest, width))
        self.layers = nn.Sequential(
            *(_Block(width, heads) for _ in range(layers)), nn.LayerNorm(width), nn.Linear(width, VOCABULARY)
        )

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.label_losses(batch).sum() / count_labels(batch)

    def label_losses(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        """The loss of each label, shaped like the labels, with 0 for padding."""
        tokens, labels = batch["tokens"], batch["labels"]
        logits = self.layers(self.words(tokens) + self.places[: tokens.shape[1]])
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)
