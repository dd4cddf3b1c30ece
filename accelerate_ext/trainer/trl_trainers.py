"""What the losses and the logged figures of TRL's trainers are means over. TRL itself is never imported."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import torch

from accelerate_ext.trainer.overriding import overridden
from rankwise.extras import require_names
from rankwise.loading.fields import IGNORED_LABEL
from rankwise.training.counts import Count, Number

BatchCount = Callable[[Any], Number]

_KNOWN = ("SFTTrainer", "DPOTrainer", "RewardTrainer", "ORPOTrainer", "CPOTrainer")
_MAKERS_OF_LOSSES = {"compute_loss", "_compute_loss", "get_batch_loss_metrics"}
_NLL_LOSS = 4  # its place among what `concatenated_forward` returns, in ORPO and CPO
_SORTING_LOSSES = {"aot", "aot_unpaired"}  # of DPO. They rank the pairs of a batch against each other.


def is_from_trl(trainer_class: type) -> bool:
    """Whether TRL defines this class."""
    return trainer_class.__module__.startswith("trl.")


def trl_name(trainer: Any) -> str | None:
    """The name of the supported TRL trainer that this one is or comes from, if any."""
    names = (parent.__name__ for parent in type(trainer).__mro__ if is_from_trl(parent))
    return next((name for name in names if name in _KNOWN), None)


def loss_count(trainer: Any) -> Count:
    """The count of a preference loss that is a mean over tokens, wholly or in part. For any other it is None.

    Raises:
        ValueError: If the loss has such a part, but that cannot be told apart from the rest.
    """
    name = trl_name(trainer)
    tokens: BatchCount
    if name == "DPOTrainer" and "sft" in _dpo_losses(trainer):
        tokens = _chosen_answer_tokens
    elif name == "ORPOTrainer" or (name == "CPOTrainer" and trainer.cpo_alpha != 0):
        tokens = _FIGURE_COUNTS[name]["nll_loss"]
    else:
        return None
    subclasses = takewhile(lambda parent: not is_from_trl(parent), type(trainer).__mro__)
    own_classes = [parent for parent in subclasses if _MAKERS_OF_LOSSES & vars(parent).keys()]
    if own_classes or getattr(trainer, "use_weighting", False):
        cause = f"{own_classes[0].__name__} changes it" if own_classes else "use_weighting=True changes it"
        raise ValueError(
            f"{name}'s loss holds a mean over tokens, which must be weighted apart from the mean over pairs, but "
            f"{cause}. In batches of like length the tokens of short answers would weigh more than they do now. Use "
            "the trainer without bucketed, or give count='examples' to accept that."
        )
    return {"tokens": tokens, "pairs": "examples"}


@contextmanager
def token_means(trainer: Any) -> Iterator[list[torch.Tensor]]:
    """Collects the terms that a preference trainer adds to its loss and that are means over tokens."""
    terms: list[torch.Tensor] = []
    if trl_name(trainer) == "DPOTrainer":
        kinds = zip(trainer.loss_types, trainer.loss_weights, strict=True)
        weights = [_NotingWeight(weight, terms) if kind == "sft" else weight for kind, weight in kinds]
        with overridden(trainer, "loss_weights", weights):
            yield terms
        return
    stock_forward = trainer.concatenated_forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        outputs = stock_forward(*args, **kwargs)
        terms.append(outputs[_NLL_LOSS] * getattr(trainer, "cpo_alpha", 1))
        return outputs

    with overridden(trainer, "concatenated_forward", forward):
        yield terms


class _NotingWeight:
    """One of DPO's `loss_weights`. The term that it multiplies is in no other place where it could be read."""

    def __init__(self, weight: float, products: list[torch.Tensor]) -> None:
        self._weight = weight
        self._products = products

    def __rmul__(self, term: torch.Tensor) -> torch.Tensor:
        self._products.append(term * self._weight)
        return self._products[-1]


def compares_pairs(trainer: Any) -> bool:
    """Whether a pair's loss depends on the other pairs of its batch."""
    return trl_name(trainer) == "DPOTrainer" and bool(_SORTING_LOSSES & set(_dpo_losses(trainer)))


def _dpo_losses(trainer: Any) -> list[str]:
    require_names("trl", trainer, ["loss_types", "loss_weights"])
    return trainer.loss_types


def figure_counts(trainer: Any) -> dict[str, BatchCount]:
    """The counts of the figures that are means over tokens. TRL's other figures are means over examples."""
    name = trl_name(trainer)
    if name == "SFTTrainer":
        return dict.fromkeys(("entropy", "mean_token_accuracy"), trainer.bucket_count.predicted_labels)
    return _FIGURE_COUNTS.get(name, {})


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
    "DPOTrainer": {
        "entropy": _answer_tokens,
        "mean_token_accuracy": _chosen_answer_tokens,
        "logits/chosen": _chosen_answer_tokens,
        "logits/rejected": _rejected_answer_tokens,
    },
    "ORPOTrainer": {"nll_loss": _chosen_tokens},
    "CPOTrainer": {"nll_loss": _chosen_labels},
}
