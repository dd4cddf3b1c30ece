"""Catches generation from prompts that are padded on the right, which gives wrong text with no error."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook

from rankwise.training.counts import is_causal_language_model

_FIRST_BATCHES = 4


class CheckedFunction:
    """A user's function of a batch. It raises if a decoder-only model is asked for the token that follows padding.

    Watching slows every module a little, so only the first batches are watched, and the first that shows padding.
    """

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self._batches = 0
        self._has_seen_padding = False

    def __call__(self, batch: Any) -> Any:
        self._batches += 1
        mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
        is_first_padded = not self._has_seen_padding and _ends_in_padding(mask)
        self._has_seen_padding |= is_first_padded
        if "transformers" not in sys.modules or not (is_first_padded or self._batches <= _FIRST_BATCHES):
            return self._function(batch)
        with register_module_forward_hook(_check_call, with_kwargs=True):
            return self._function(batch)


def _ends_in_padding(mask: Any) -> bool:
    return isinstance(mask, torch.Tensor) and mask.ndim == 2 and not mask[:, -1:].all()


def _check_call(module: torch.nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    if torch.compiler.is_compiling():
        return
    keeps_last_only = isinstance(kwargs.get("logits_to_keep"), int) and kwargs["logits_to_keep"] == 1
    if keeps_last_only and is_causal_language_model(module) and _ends_in_padding(kwargs.get("attention_mask")):
        raise ValueError(
            "These prompts are padded on the right, so the model would go on from the padding and generate wrong "
            "text. Give the loader collate_fn=PadCollator(pad_token_id, padding_side='left')."
        )
