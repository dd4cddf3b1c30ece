"""Finds out whether a model keeps the examples of a packed row apart."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook

from rankwise.loading.pack_collator import PackCollator
from rankwise.state.handover import tensors_in

_SIZES = (7, 5)  # of the two examples

# Relative errors that rounding explains. A row of another length runs through other kernels.
_ROUNDING = 5e-3  # covers TF32
_HALF_PRECISION_ROUNDING = 0.1
_SAME_SHAPE_ROUNDING = 1e-7

_REMEDY = "Train this model on padded batches: use PadCollator(), and leave out packed=True and padding_free=True."


def check_packing(model: torch.nn.Module, collate_fn: Callable[[list[Any]], Any] | None = None) -> None:
    """Raises if a model reads an example differently in a packed row than alone.

    Models with ALiBi, convolutions or recurrence do, whatever the collator gives them. The check runs four forward
    passes of a dozen tokens, and changes nothing. Every rank must call if the model is wrapped or sharded.

    Args:
        model: A language model of transformers, on its device and with the attention that it will train with.
        collate_fn: The packing collator that training will use. By default it is `PackCollator()`.

    Raises:
        ValueError: If packed examples see each other, or get other outputs than they do alone.

    Example:
        >>> check_packing(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))
    """
    collate = collate_fn or PackCollator()
    inner: Any = getattr(model, "module", model)
    name = type(inner).__name__
    first, other_first, second = _examples(inner)
    device = next(model.parameters()).device

    def outputs_of_second(batch: Mapping[str, Any], start: int) -> torch.Tensor:
        inputs = {key: value.to(device) if torch.is_tensor(value) else value for key, value in batch.items()}
        inputs.pop("labels", None)
        outputs = next(tensors_in(model(**inputs)))
        if outputs.shape[:2] != inputs["input_ids"].shape:
            raise ValueError(f"{name} does not give an output for each token, so it cannot be packed. {_REMEDY}")
        return outputs.flatten(0, 1)[start : start + _SIZES[1]].float()

    def packed_after(neighbor: list[int]) -> torch.Tensor:
        batch = collate([{"input_ids": ids, "labels": ids} for ids in (neighbor, second)])
        try:
            return outputs_of_second({"use_cache": False, **batch}, start=len(neighbor))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} cannot take a packed row. {_REMEDY} Its own error: {error}") from error

    with _evaluating(model), _noting_dtypes() as dtypes:
        alone = outputs_of_second({"input_ids": torch.tensor([second]), "use_cache": False}, start=0)
        packed, repeated, beside_other = packed_after(first), packed_after(first), packed_after(other_first)

    is_half = bool(dtypes & {torch.float16, torch.bfloat16})
    rounding = _HALF_PRECISION_ROUNDING if is_half else _ROUNDING
    # Rows of one shape round alike, so the least trace of the neighbor is a leak. Experts batch by content, though.
    noise = max(_SAME_SHAPE_ROUNDING, 4 * _difference(repeated, packed))
    leak = _difference(beside_other, packed)
    if not leak <= (rounding if _has_experts(model) else noise):
        raise ValueError(
            f"{name} lets the examples of a packed row see each other: one's outputs changed by {leak:.2g} of their "
            f"size with the example before it, so gradients would be wrong. {_REMEDY}"
        )
    shift = _difference(packed, alone)
    if not shift <= rounding:
        raise ValueError(
            f"{name} gives an example other outputs in a packed row than alone, by {shift:.2g} of their size, so "
            f"gradients would be wrong. {_REMEDY}"
        )


def _examples(model: Any) -> list[list[int]]:
    """Two first examples and a second, from the low token ids, as the high ones may stand for images or sounds."""
    vocabulary = min(model.get_input_embeddings().num_embeddings, 1000)
    ids = torch.randperm(vocabulary, generator=torch.Generator().manual_seed(0)).repeat(sum(_SIZES) * 2)
    sizes = [_SIZES[0], *_SIZES]
    return [part.tolist() for part in ids[: sum(sizes)].split(sizes)]


def _difference(outputs: torch.Tensor, reference: torch.Tensor) -> float:
    finite = reference.isfinite()  # some models forbid a token with a logit of minus infinity
    return float((outputs - reference)[finite].norm() / reference[finite].norm().clamp(min=1e-30))


def _has_experts(model: torch.nn.Module) -> bool:
    return any("expert" in name for name, _ in model.named_modules())


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def _noting_dtypes() -> Iterator[set[torch.dtype]]:
    """Collects the types that modules compute in. Under autocast, neither weights nor final outputs show those."""
    dtypes: set[torch.dtype] = set()

    def note(module: torch.nn.Module, inputs: Any, outputs: Any) -> None:
        dtypes.update(tensor.dtype for tensor in tensors_in(outputs))

    with register_module_forward_hook(note):
        yield dtypes
