"""What the losses and the logged figures of TRL's trainers are means over. TRL itself is never imported."""

from collections.abc import Callable
from typing import Any

import torch

from rankwise.loading.fields import IGNORED_LABEL

BatchCount = Callable[[Any], torch.Tensor]

_KNOWN = ("SFTTrainer", "DPOTrainer", "RewardTrainer", "ORPOTrainer", "CPOTrainer")
_SORTING_LOSSES = {"aot", "aot_unpaired"}  # of DPO. They rank the pairs of a batch against each other.


def is_from_trl(trainer_class: type) -> bool:
    """Whether TRL defines this class."""
    return trainer_class.__module__.startswith("trl.")


def trl_name(trainer: Any) -> str | None:
    """The name of the supported TRL trainer that this one is or comes from, if any."""
    names = (parent.__name__ for parent in type(trainer).__mro__ if is_from_trl(parent))
    return next((name for name in names if name in _KNOWN), None)


def loss_count(trainer: Any) -> BatchCount | None:
    """The count of a preference trainer's loss, where that is a mean over tokens and not over pairs.

    Raises:
        ValueError: If the loss adds a mean over tokens to a mean over pairs.
    """
    name = trl_name(trainer)
    if name == "DPOTrainer" and set(trainer.loss_types) == {"sft"} and not trainer.use_weighting:
        return _chosen_answer_tokens
    has_both_kinds = (
        name == "ORPOTrainer"
        or (name == "CPOTrainer" and trainer.cpo_alpha != 0)
        or (name == "DPOTrainer" and "sft" in trainer.loss_types)
    )
    if has_both_kinds:
        raise ValueError(
            f"This {name}'s loss adds a mean over tokens to a mean over pairs. In batches of like length the first "
            "would become a mean over pairs too, so the tokens of short answers would weigh more than they do now. "
            "Use the trainer without bucketed, or give count='examples' to accept that."
        )
    return None


def compares_pairs(trainer: Any) -> bool:
    """Whether a pair's loss depends on the other pairs of its batch."""
    return trl_name(trainer) == "DPOTrainer" and bool(_SORTING_LOSSES & set(trainer.loss_types))


def figure_counts(trainer: Any) -> dict[str, BatchCount]:
    """The counts of the figures that are means over tokens. TRL's other figures are means over examples."""
    return _FIGURE_COUNTS.get(trl_name(trainer), {})


def _predicted_labels(batch: Any) -> torch.Tensor:
    return (batch["labels"][:, 1:] != IGNORED_LABEL).sum()


def _answer_tokens(batch: Any) -> torch.Tensor:
    return batch["completion_mask"][:, 1:].sum()


def _chosen_answer_tokens(batch: Any) -> torch.Tensor:
    chosen, _ = batch["completion_mask"][:, 1:].chunk(2)
    return chosen.sum()


def _rejected_answer_tokens(batch: Any) -> torch.Tensor:
    _, rejected = batch["completion_mask"][:, 1:].chunk(2)
    return rejected.sum()


def _chosen_labels(batch: Any) -> torch.Tensor:
    # The decoder of an encoder-decoder model, whose batches have no chosen_input_ids, predicts its first label too.
    first = 1 if "chosen_input_ids" in batch else 0
    return (batch["chosen_labels"][:, first:] != IGNORED_LABEL).sum()


def _chosen_tokens(batch: Any) -> torch.Tensor:
    """ORPO also learns the prompt, unless an encoder reads that."""
    return batch["chosen_attention_mask"][:, 1:].sum() if "chosen_input_ids" in batch else _chosen_labels(batch)


_FIGURE_COUNTS: dict[str | None, dict[str, BatchCount]] = {
    "SFTTrainer": {"entropy": _predicted_labels, "mean_token_accuracy": _predicted_labels},
    "DPOTrainer": {
        "entropy": _answer_tokens,
        "mean_token_accuracy": _chosen_answer_tokens,
        "logits/chosen": _chosen_answer_tokens,
        "logits/rejected": _rejected_answer_tokens,
    },
    "ORPOTrainer": {"nll_loss": _chosen_tokens},
    "CPOTrainer": {"nll_loss": _chosen_labels},
}
