"""Catches generation from prompts that are padded on the right, which gives wrong text with no error."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook

from rankwise.training.counts import is_causal_language_model

_CHECKED_CALLS = 20_000  # of any module; the hook slows each a little, and a collator pads all batches alike


@contextmanager
def refusing_right_padding() -> Iterator[None]:
    """Raises when a decoder-only model of transformers is asked for the token that follows padding."""
    if "transformers" not in sys.modules:
        yield
        return
    calls = 0

    def check(module: torch.nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        nonlocal calls
        calls += 1
        if calls > _CHECKED_CALLS:
            handle.remove()
        keeps_last_only = isinstance(kwargs.get("logits_to_keep"), int) and kwargs["logits_to_keep"] == 1
        mask = kwargs.get("attention_mask")
        if not (keeps_last_only and isinstance(mask, torch.Tensor) and mask.ndim == 2):
            return
        if is_causal_language_model(module) and not mask[:, -1].all():
            raise ValueError(
                "These prompts are padded on the right, so the model would go on from the padding and generate wrong "
                "text. Give the loader collate_fn=PadCollator(pad_token_id, padding_side='left')."
            )

    with register_module_forward_hook(check, with_kwargs=True) as handle:
        yield
