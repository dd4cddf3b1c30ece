"""The padding collator."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch

from rankwise.loading.budget_check import check_padded_batch
from rankwise.loading.fields import IGNORED_LABEL, Field, Path, describe, fields_of, is_label, rebuild
from rankwise.planning.options import one_of

Axes = tuple[int, ...]

_SPECIAL_TOKENS = 2  # a field within this many entries of its example's length is taken to follow that length


class PadCollator:
    """Pads the fields and axes that vary, and stacks a batch. It uses no communication.

    An example is a sequence, or a dict or tuple of fields, nested to any depth. Numbers, and lists, arrays and
    tensors of numbers, become tensors. Anything else, such as a string or a path, is passed on in a list. Under
    `FixedShapes` it pads to the batch's shape, and the spare rows hold only padding.

    Args:
        pad: The value to pad with, or a dict of values by key or tuple index. Unless the dict names them, labels are
            padded with -100, and masks, `token_type_ids` and `position_ids` with 0.
        padding_side: "left" is for generation with a decoder-only model. It adds an `attention_mask` to `input_ids`
            that have none.

    Example:
        >>> PadCollator()([{"input_ids": [5, 6], "labels": [5, 6]}, {"input_ids": [7], "labels": [7]}])["labels"]
        tensor([[   5,    6],
                [   7, -100]])
    """

    def __init__(
        self, pad: float | Mapping[Any, float] = 0, *, padding_side: Literal["right", "left"] = "right"
    ) -> None:
        one_of("padding_side", padding_side, ("right", "left"))
        self.padding_side = padding_side
        self.adds_attention_mask = padding_side == "left"
        self._named_pads = dict(pad) if isinstance(pad, Mapping) else {}
        self._default_pad = 0 if isinstance(pad, Mapping) else pad
        self._known_axes: dict[Path, Axes] = {}  # what earlier batches showed to vary, for FixedShapes

    def __call__(self, examples: Sequence[Any]) -> Any:
        fields = fields_of(examples)
        numeric = [field for field in fields if field.tensors is not None]
        check_padded_batch(examples, fields)
        shape = getattr(examples, "shape", None)
        if shape is None:
            axes = {field.path: field.varying_axes() for field in numeric}
        else:
            axes = self._length_axes(numeric, getattr(examples, "lengths", None))
        columns = {field.path: field.values for field in fields}
        columns |= {field.path: self._stack(field, axes[field.path], shape) for field in numeric}
        batch = rebuild(examples[0], columns)

        tokens = next((field for field in numeric if field.path == ("input_ids",)), None)
        if self.adds_attention_mask and tokens is not None and "attention_mask" not in batch:
            mask = Field(("attention_mask",), [torch.ones_like(ids) for ids in tokens.tensors or []])
            batch["attention_mask"] = self._stack(mask, axes[tokens.path], shape)
        return batch

    def _length_axes(self, fields: list[Field], lengths: Any) -> dict[Path, Axes]:
        """The axes to pad to a fixed length. In a batch of equal lengths none varies, so other signs are needed."""
        lengths_differ = lengths is not None and np.ptp(lengths) > 0
        axes = {}
        for field in fields:
            varying = field.varying_axes()
            if varying or (lengths_differ and not _is_token_field(field)):
                self._known_axes[field.path] = tuple(sorted({*varying, *self._known_axes.get(field.path, ())}))
            if field.path in self._known_axes:
                axes[field.path] = self._known_axes[field.path]
            else:
                axes[field.path] = _axes_near(field, lengths) or ((0,) if _is_token_field(field) else ())
        if not any(axes.values()):
            # The lengths are in another unit than any field, or a fixed shape would be no shape at all.
            longest = max((max(field.largest_shape(), default=0) for field in fields), default=0)
            axes = {field.path: _axes_of_size(field, longest) for field in fields}
        return axes

    def _stack(self, field: Field, axes: Axes, shape: Sequence[int] | None) -> torch.Tensor:
        assert field.tensors is not None
        sizes = list(field.largest_shape())
        rows = len(field.tensors)
        if shape is not None:
            rows, length = shape
            for axis in axes:
                if sizes[axis] > length:
                    raise ValueError(
                        f"{describe(field.path)} has length {sizes[axis]}, past the batch's fixed length of {length}. "
                        "Give the loader the lengths of the longest field, special tokens included."
                    )
                sizes[axis] = length
        if rows == len(field.tensors) and all(list(tensor.shape) == sizes for tensor in field.tensors):
            return torch.stack(field.tensors)

        batch = field.tensors[0].new_full((rows, *sizes), self._pad_for(field))
        for row, tensor in zip(batch, field.tensors, strict=False):
            if self.padding_side == "left":
                place = [slice(size - own, size) for size, own in zip(sizes, tensor.shape, strict=True)]
            else:
                place = [slice(own) for own in tensor.shape]
            row[tuple(place)] = tensor
        return batch

    def _pad_for(self, field: Field) -> float:
        key = field.path[-1] if field.path else None
        if key in self._named_pads:
            pad = self._named_pads[key]
        elif any(is_label(part) for part in field.path):
            pad = IGNORED_LABEL
        elif key == "special_tokens_mask":
            pad = 1  # or a masked language model would be asked to predict padding
        elif key in ("token_type_ids", "position_ids") or str(key).endswith("mask"):
            pad = 0
        else:
            pad = self._default_pad
        assert field.tensors is not None
        dtype = field.tensors[0].dtype
        if not _can_hold(dtype, pad):
            raise ValueError(
                f"{describe(field.path)} has the type {dtype}, which cannot hold its padding value {pad}, so padding "
                f"would pass for data. Store it as int64 or float, or choose a value: PadCollator(pad={{{key!r}: 0}})."
            )
        return pad


def _is_token_field(field: Field) -> bool:
    """Whether a field is known by its name to be a sequence of tokens."""
    key = field.path[-1] if field.path else None
    is_named = is_label(key) or str(key).endswith(("input_ids", "attention_mask"))
    return is_named and len(field.largest_shape()) == 1 and not field.is_floating()


def _axes_near(field: Field, lengths: Any) -> Axes:
    """The axes whose size is closest to the examples' length, if that is about the same."""
    sizes = field.largest_shape()
    if lengths is None or not sizes:
        return ()
    longest = float(np.max(lengths))
    closest = min(sizes, key=lambda size: abs(size - longest))
    return _axes_of_size(field, closest) if 0 <= longest - closest <= _SPECIAL_TOKENS else ()


def _axes_of_size(field: Field, size: int) -> Axes:
    return tuple(axis for axis, own in enumerate(field.largest_shape()) if own == size)


def _can_hold(dtype: torch.dtype, value: float) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return True
    if dtype == torch.bool:
        return value in (0, 1)
    return float(value).is_integer() and torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max
