"""Checkpoints of a job whose ranks hold different parts of one model."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from rankwise.distributed.rings.layout import Ring, group_holding, show_groups
from rankwise.distributed.rings.registry import Rings, open_rings


def gather_parts(state: Any, rings: Rings) -> list[Any]:
    """On rank 0, one replica's `state` for each list of the data ring; elsewhere nothing.

    Every rank must call. The states travel over gloo and arrive on the CPU, so they need no GPU memory.

    Args:
        state: This rank's part, such as its `state_dict()`.
        rings: From `open_rings`, with a `data_ring`.

    Example:
        if parts := gather_parts(model.state_dict(), rings):
            torch.save(parts, path)
    """
    senders, rank = [min(ranks) for ranks in rings.lists(rings.data_ring)], dist.get_rank()
    with open_rings({1: Ring(senders, backend="gloo")}) as transport:
        if rank not in senders:
            return []
        payload = io.BytesIO()
        if rank != 0:
            torch.save(state, payload)
        payloads: list[Any] = [None] * len(senders)
        dist.gather_object(payload.getvalue(), payloads if rank == 0 else None, dst=0, group=transport[1])
    if rank != 0:
        return []
    received = [torch.load(io.BytesIO(sent), map_location="cpu", weights_only=False) for sent in payloads if sent]
    received.insert(senders.index(0), state)
    return received


def own_part(parts: Sequence[Any], rings: Rings) -> Any:
    """This rank's entry of what `gather_parts` returned, on any number of replicas. It does not communicate.

    Args:
        parts: The saved list.
        rings: This job's rings, whose data ring must have as many lists as there are parts.

    Example:
        model.load_state_dict(own_part(torch.load(path), rings))
    """
    lists = rings.lists(rings.data_ring)
    if len(parts) != len(lists):
        raise ValueError(
            f"The checkpoint holds a model in {len(parts)} parts, but this job's data ring, "
            f"{show_groups(lists)}, makes {len(lists)}. Give data_ring one list for each saved part."
        )
    return parts[lists.index(group_holding(dist.get_rank(), lists))]


def merge_weights(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any] | None:
    """The whole model's state dict, or None if two parts keep different values under one name."""
    whole: dict[str, Any] = {}
    for part in parts:
        for name, value in part.items():
            if not _same(whole.setdefault(name, value), value):
                return None
    return whole


def partial_save_error(call: str, rings: Rings) -> RuntimeError:
    lists = show_groups(rings.lists(rings.data_ring))
    return RuntimeError(
        f"{call} writes one rank's weights, but with the data ring {lists} "
        f"the model is in {rings.parts} parts, so the checkpoint would not be whole. Call "
        "gather_parts(state, rings) on every rank and save its result on rank 0; own_part reads it back."
    )


def _same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return torch.equal(first.cpu(), second.cpu())
    return type(first) is type(second) and isinstance(first, int | float | str | bytes) and first == second
