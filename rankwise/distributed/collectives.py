"""The collectives that the package itself uses."""

from typing import Any

import torch
import torch.distributed as dist


def world_size() -> int:
    """The number of processes in the job, or 1 with no process group."""
    return dist.get_world_size() if dist.is_initialized() else 1


def gather_objects(value: Any, group: dist.ProcessGroup | None = None) -> list[Any]:
    """Every rank's `value`. Every rank must call."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * dist.get_world_size(group)
    with torch.inference_mode(False):  # gloo cannot write to inference tensors
        dist.all_gather_object(values, value, group)
    return values
