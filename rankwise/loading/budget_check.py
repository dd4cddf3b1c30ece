"""Catches a batch that is far over its budget, because the lengths or the collator do not match the data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rankwise.loading.fields import Field
from rankwise.planning import PlanOptions
from rankwise.planning.lengths import show

_TOLERANCE = 1.25  # lengths often leave out a few special tokens

PACKED_BUT_PADDED = (
    "packed=True budgets for the examples' summed length, but this collator pads them, so batches would be far over "
    "max_tokens. Use PackCollator(), or leave packed=True out."
)


def check_size(size: float, examples: int, limits: PlanOptions) -> None:
    """Raises if a batch of this size, in the unit of the lengths, is far over the budget."""
    if limits.max_tokens is None or limits.cost is not None:
        return  # no budget is in the unit of the lengths
    may_be_over = examples == 1 and limits.oversize == "alone"
    if size > _TOLERANCE * np.sum(limits.max_tokens) and not may_be_over:
        raise ValueError(
            f"A batch of {examples} examples has a size of {size:.0f}, padding counted, which is far over "
            f"max_tokens={show(limits.max_tokens)} and could run out of memory. The lengths do not match what is "
            "collated. Measure them on the dataset as it is after any tokenizing, filtering and shuffling, in its "
            "order, and with whatever the collator adds."
        )


def check_padded_batch(examples: Sequence[Any], fields: list[Field]) -> None:
    """Checks one of a pass's first batches as it will be once padded. Other batches carry no limits."""
    limits = getattr(examples, "limits", None)
    if limits is None:
        return
    if limits.packed:
        raise ValueError(PACKED_BUT_PADDED)
    planned = getattr(examples, "lengths", None)
    sizes = [axis for field in fields for axis in field.sizes_by_axis()]
    if _lengths_count_tokens(fields, planned):
        # The lengths may be those of one side only, so any field that fits will do, but for a short fixed one.
        varying = [axis for axis in sizes if min(axis) < max(axis)]
        longest = min(map(max, varying)) if varying else _longest_input(fields)
        check_size(len(examples) * longest, len(examples), limits)
    elif planned is not None and planned.ndim == 1:
        # The unit is unknown, as with audio in samples and lengths in seconds, so the batch's own sums convert it.
        padded = [len(axis) * max(axis) * planned.sum() / sum(axis) for axis in sizes if sum(axis)]
        uneven = [size for size in padded if not np.isclose(size, planned.sum())]
        has_transcripts_only = not any(field.is_floating() and field.varying_axes() for field in fields)
        if uneven and not has_transcripts_only:
            check_size(min(uneven), len(examples), limits)


def _lengths_count_tokens(fields: list[Field], planned: Any) -> bool:
    """Whether the examples are token ids and nothing else that the lengths could be measuring."""
    if planned is not None and (planned != np.floor(planned)).any():
        return False
    sequences = [field for field in fields if field.largest_shape()]
    if not sequences or any(field.is_floating() for field in sequences):
        return False
    if any(field.path == ("input_ids",) for field in sequences):
        return True
    has_other_objects = any(field.tensors is None for field in fields)  # such as the path of a recording
    return not has_other_objects and all(
        field.tensors is not None and field.tensors[0].dtype == torch.int64 for field in sequences
    )


def _longest_input(fields: list[Field]) -> int:
    """In a batch of equal lengths, the length of the one field that is sure to be measured, else 0."""
    inputs = [field for field in fields if field.path in ((), ("input_ids",))]
    return inputs[0].largest_shape()[0] if inputs and inputs[0].largest_shape() else 0
