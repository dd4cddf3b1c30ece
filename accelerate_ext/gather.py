"""Gathering from batches of uneven size."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from accelerate import Accelerator

from accelerate_ext.loader import PreparedLoader
from rankwise.distributed.collectives import gather_objects
from rankwise.loading.results import Results, like, map_tensors, portable


def predict(loader: PreparedLoader, function: Callable[[Any], Any]) -> list[Any]:
    """On every rank, `function(batch)` split into one result for each example, in dataset order.

    `function` runs without gradients and returns a tensor or list with an entry for each example, or a dict or tuple
    of those. Every rank must call.
    """
    results = Results(loader.loader if isinstance(loader, PreparedLoader) else loader)
    with torch.no_grad():
        for batch in loader:
            results.add(loader.step, function(batch))
    return results.in_order()


def gather_for_metrics(accelerator: Accelerator, input_data: Any, use_gather_object: bool = False) -> Any:
    """As Accelerate's own, for batches that differ in size and with fillers left out."""
    loader = accelerator.gradient_state.active_dataloader
    if loader is not None and not isinstance(loader, PreparedLoader):
        return Accelerator.gather_for_metrics(accelerator, input_data, use_gather_object)
    if use_gather_object:
        input_data = list(input_data)
    elif isinstance(input_data, list) and input_data and all(isinstance(field, torch.Tensor) for field in input_data):
        return list(gather_for_metrics(accelerator, tuple(input_data)))  # Accelerate takes these for fields
    if loader is None:
        return _gather_after_loop(accelerator, input_data)
    loader.rollback.cancel()
    part = None if loader.filler else portable(input_data)
    parts = dict(gather_objects((loader.membership.ranks()[1], part)))  # parts of one model hold the same examples
    return _join([part for part in parts.values() if part is not None], accelerator.device)


def _gather_after_loop(accelerator: Accelerator, data: Any) -> Any:
    loader: Any = getattr(accelerator, "latest_bucket_loader", None)
    first: Any = next(iter(data.values()), None) if isinstance(data, Mapping) else data
    first = first[0] if isinstance(first, tuple) and first else first
    rows = len(first) if isinstance(first, list) or getattr(first, "ndim", 0) > 0 else None
    parts, by_example = zip(*gather_objects((portable(data), loader is not None and rows == loader.read)), strict=True)
    if all(by_example) and loader.fillers:
        raise RuntimeError(
            f"These results include {loader.fillers} filler batches, which would count twice. Call gather_for_metrics "
            "inside the loop, or use accelerate_ext.predict."
        )
    return _join(list(parts), accelerator.device)


def _join(parts: list[Any], device: torch.device) -> Any:
    first = parts[0]
    if isinstance(first, torch.Tensor):
        if len({part.shape[1:] for part in parts}) > 1:
            raise ValueError(
                f"The ranks' tensors have the shapes {[tuple(part.shape) for part in parts]}, which cannot be joined. "
                "Pad them with accelerator.pad_across_processes(x, dim=1), or use accelerate_ext.predict."
            )
        return torch.cat([torch.atleast_1d(part) for part in parts]).to(device)
    if isinstance(first, Mapping):
        return {key: _join([part[key] for part in parts], device) for key in first}
    if isinstance(first, tuple):
        return like(first, [_join(list(field), device) for field in zip(*parts, strict=True)])
    return map_tensors(lambda tensor: tensor.to(device), [entry for part in parts for entry in part])
