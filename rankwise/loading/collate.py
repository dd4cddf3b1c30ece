"""A ready padding collator."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

_IGNORED_LABEL = -100


class PadCollator:
    """Pads sequences to the batch's longest, or to its shape under `FixedShapes`, and stacks single numbers.

    An example is a sequence, or a dict or tuple of sequences, numbers and strings. `pad` is one value, or one for
    each key or tuple index. "labels" is padded with -100 and "attention_mask" with 0 unless `pad` names them.
    The spare rows of a fixed shape hold only padding.
    """

    def __init__(self, pad: float | Mapping[Any, float] = 0) -> None:
        named = pad if isinstance(pad, Mapping) else {}
        self._pads = {"labels": _IGNORED_LABEL, "attention_mask": 0, **named}
        self._default = 0 if isinstance(pad, Mapping) else pad

    def __call__(self, examples: Sequence[Any]) -> Any:
        shape, first = getattr(examples, "shape", None), examples[0]
        if isinstance(first, Mapping):
            return {key: self._stack([example[key] for example in examples], key, shape) for key in first}
        if isinstance(first, tuple):
            return tuple(self._stack(field, key, shape) for key, field in enumerate(zip(*examples, strict=True)))
        return self._stack(examples, None, shape)

    def _stack(self, values: Sequence[Any], key: Any, shape: Sequence[int] | None) -> Any:
        if isinstance(values[0], (str, bytes)):
            return list(values)
        tensors = [torch.as_tensor(value) for value in values]
        pad, rows = self._pads.get(key, self._default), shape[0] if shape else len(tensors)
        model = max(tensors, key=torch.numel)  # an empty list says nothing about the type
        if model.ndim == 0:
            return torch.cat([torch.stack(tensors), model.new_full((rows - len(tensors),), pad)])
        longest = max(map(len, tensors))
        if shape and longest > shape[1]:
            raise ValueError(
                f"{'An example' if key is None else f'Field {key!r}'} has length {longest}, past the batch's fixed "
                f"length of {shape[1]}. Give the loader the lengths of the longest field, special tokens included."
            )
        batch = model.new_full((rows, shape[1] if shape else longest, *model.shape[1:]), pad)
        for row, tensor in zip(batch, tensors, strict=False):
            if len(tensor):
                row[: len(tensor)] = tensor
        return batch
