"""Finds out whether a model keeps the examples of a packed row apart."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook

from rankwise.loading.pack_collator import PackCollator
from rankwise.state.handover import tensors_in
from rankwise.training.restoring import after_forward

_LENGTH = 6  # of each example

# Relative errors that rounding explains. A row of another length runs through other kernels.
_ROUNDING = 5e-3  # covers TF32
_HALF_PRECISION_ROUNDING = 0.1
_SAME_SHAPE_ROUNDING = 1e-7

_REMEDY = "Train this model on padded batches: use PadCollator(), and leave out packed=True and padding_free=True."


def check_packing(model: torch.nn.Module, collate_fn: Callable[[list[Any]], Any] | None = None) -> None:
    """Raises if a model reads an example differently in a packed row than in a row of its own.

    Models with ALiBi, convolutions or recurrence do, whatever the collator gives them. The check runs five forward
    passes of a dozen tokens, and changes nothing. Every rank must call if the model is wrapped or sharded.

    Args:
        model: A language model of transformers, on its device and with the attention that it will train with.
        collate_fn: The packing collator that training will use. By default it is `PackCollator()`.

    Raises:
        ValueError: If packed examples see each other, or get other outputs than in rows of their own.

    Example:
        >>> check_packing(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))
    """
    collate = collate_fn or PackCollator()
    inner: Any = getattr(model, "module", model)
    name = type(inner).__name__
    first, other_first, second = _examples(inner)
    device = next(model.parameters()).device

    def outputs_of_second(batch: Mapping[str, Any]) -> torch.Tensor:
        inputs = {key: value.to(device) if torch.is_tensor(value) else value for key, value in batch.items()}
        inputs.pop("labels", None)
        outputs = next(tensors_in(model(**inputs)))
        if outputs.shape[:2] != inputs["input_ids"].shape:
            raise ValueError(f"{name} does not give an output for each token, so it cannot be packed. {_REMEDY}")
        return outputs.flatten(0, 1)[_LENGTH : 2 * _LENGTH].float()

    def packed_after(neighbor: list[int]) -> torch.Tensor:
        batch = collate([{"input_ids": ids, "labels": ids} for ids in (neighbor, second)])
        try:
            return outputs_of_second({"use_cache": False, **batch})
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} cannot take a packed row. {_REMEDY} Its own error: {error}") from error

    def in_row_below(neighbor: list[int]) -> torch.Tensor:
        return outputs_of_second({"input_ids": torch.tensor([neighbor, second]), "use_cache": False})

    with after_forward(model), torch.no_grad(), _noting_dtypes() as dtypes:
        model.eval()
        apart, apart_from_other = in_row_below(first), in_row_below(other_first)
        packed, repeated, beside_other = packed_after(first), packed_after(first), packed_after(other_first)

    is_half = bool(dtypes & {torch.float16, torch.bfloat16})
    is_quantized = any(parameter.itemsize == 1 for parameter in model.parameters())
    # An 8-bit model picks its outliers or scales from the whole batch, so even separate rows affect each other.
    of_any_batch = max(_difference(repeated, packed), _difference(apart_from_other, apart))
    # Rows of one shape round alike, so any more than that is a leak. Experts batch by content, though.
    noise = max(_SAME_SHAPE_ROUNDING, 4 * of_any_batch)
    rounding = max(_HALF_PRECISION_ROUNDING if is_half or is_quantized else _ROUNDING, noise)
    leak = _difference(beside_other, packed)
    if not leak <= (rounding if _has_experts(model) else noise):
        raise ValueError(
            f"{name} lets the examples of a packed row see each other: one's outputs changed by {leak:.2g} of their "
            f"size with the example before it, so gradients would be wrong. {_REMEDY}"
        )
    shift = _difference(packed, apart)
    if not shift <= rounding:
        raise ValueError(
            f"{name} gives an example other outputs in a packed row than alone, by {shift:.2g} of their size, so "
            f"gradients would be wrong. {_REMEDY}"
        )


def _examples(model: Any) -> list[list[int]]:
    """Two first examples and a second, from the low token ids, as the high ones may stand for images or sounds."""
    vocabulary = min(model.get_input_embeddings().num_embeddings, 1000)
    ids = torch.randperm(vocabulary, generator=torch.Generator().manual_seed(0)).repeat(3 * _LENGTH)
    return ids[: 3 * _LENGTH].view(3, _LENGTH).tolist()


def _difference(outputs: torch.Tensor, reference: torch.Tensor) -> float:
    finite = reference.isfinite()  # some models forbid a token with a logit of minus infinity
    return float((outputs - reference)[finite].norm() / reference[finite].norm().clamp(min=1e-30))


def _has_experts(model: torch.nn.Module) -> bool:
    return any("expert" in name for name, _ in model.named_modules())


@contextmanager
def _noting_dtypes() -> Iterator[set[torch.dtype]]:
    """Collects the types that modules compute in. Under autocast, neither weights nor final outputs show those."""
    dtypes: set[torch.dtype] = set()

    def note(module: torch.nn.Module, inputs: Any, outputs: Any) -> None:
        dtypes.update(tensor.dtype for tensor in tensors_in(outputs))

    with register_module_forward_hook(note):
        yield dtypes
