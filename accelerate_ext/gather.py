"""Gathering from batches of uneven size."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from accelerate import Accelerator

from accelerate_ext.loader import PreparedLoader
from accelerate_ext.loop import AcceleratorLoop, LastBatchSignal
from rankwise.distributed.collectives import gather_objects
from rankwise.training.predictions import Results, like, map_tensors, portable


def predict(loader: PreparedLoader, function: Callable[[Any], Any]) -> list[Any]:
    """On every rank, `function(batch)` split into one result for each example, in dataset order.

    Every rank must call.

    Args:
        loader: A loader from `prepare_loader`.
        function: Runs without gradients. It returns a tensor or list with an entry for each example of the batch, or
            a dict or tuple of those.

    Example:
        >>> classes = predict(loader, lambda batch: model(**batch).logits.argmax(dim=-1))
    """
    results = Results(loader.source.examples)
    with torch.no_grad():
        for batch in loader:
            results.add(loader.step, function(batch))
    return results.in_order()


def gather_for_metrics(accelerator: Accelerator, input_data: Any, use_gather_object: bool = False) -> Any:
    """As Accelerate's own, for batches that differ in size and with fillers left out."""
    active = accelerator.gradient_state.active_dataloader
    if active is not None and not isinstance(active, LastBatchSignal):
        return Accelerator.gather_for_metrics(accelerator, input_data, use_gather_object)
    if use_gather_object:
        input_data = list(input_data)
    elif isinstance(input_data, list) and input_data and all(isinstance(field, torch.Tensor) for field in input_data):
        return list(gather_for_metrics(accelerator, tuple(input_data)))  # Accelerate takes these for fields
    if active is None or (active.loop.has_ended and not active.loop.handover.reads_ahead):
        return _gather_after_loop(accelerator, input_data)
    loop: AcceleratorLoop = active.loop
    loop.guard.note_results()
    loop.guard.rollback.keep()  # what a metric is given now comes from all ranks' real examples
    own = None if loop.loader.filler else portable(input_data)
    return _join(_distinct_parts(accelerator, loop, own), accelerator.device)


def _distinct_parts(accelerator: Accelerator, loop: AcceleratorLoop, own: Any) -> list[Any]:
    """Every rank's part, but only one of those from ranks that hold the same examples and the same positions."""
    config = accelerator.parallelism_config
    sequence_shard = 0
    if config is not None:  # tensor parallelism is the mesh's innermost dimension
        sequence_shard = accelerator.process_index % config.non_data_parallel_size // config.tp_size
    parts = dict(gather_objects(((loop.loader.membership.ranks()[1], sequence_shard), own)))
    return [part for part in parts.values() if part is not None]


def _gather_after_loop(accelerator: Accelerator, data: Any) -> Any:
    loop: AcceleratorLoop | None = getattr(accelerator, "latest_bucket_loop", None)
    first: Any = next(iter(data.values()), None) if isinstance(data, Mapping) else data
    first = first[0] if isinstance(first, tuple) and first else first
    rows = len(first) if isinstance(first, list) or getattr(first, "ndim", 0) > 0 else None
    has_row_for_each_example = loop is not None and rows == loop.examples_read
    parts, by_example = zip(*gather_objects((portable(data), has_row_for_each_example)), strict=True)
    if loop is not None and loop.fillers_read and not all(by_example) and not loop.guard.was_noticed:
        loop.guard.note_results()  # this may be one batch's, behind a wrapper that has read the whole pass
    if loop is not None and loop.fillers_read and all(by_example):
        raise RuntimeError(
            f"These results include {loop.fillers_read} filler batches, which would count twice. Call gather_for_metrics "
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
