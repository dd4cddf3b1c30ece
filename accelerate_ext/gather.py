"""Gathering from batches of uneven size."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator

from accelerate_ext.loop import AcceleratorLoop, LastBatchSignal
from accelerate_ext.shared import shared
from rankwise.distributed.collectives import gather_objects
from rankwise.hooks.metrics import READS_AHEAD
from rankwise.loading.fields import like
from rankwise.training.predictions import map_tensors, portable


def gather_for_metrics(accelerator: Accelerator, input_data: Any, use_gather_object: bool = False) -> Any:
    """As Accelerate's own, for batches that differ in size and with fillers left out."""
    active = accelerator.gradient_state.active_dataloader
    if active is not None and not isinstance(active, LastBatchSignal):
        return Accelerator.gather_for_metrics(accelerator, input_data, use_gather_object)
    if use_gather_object:
        input_data = list(input_data)
    elif isinstance(input_data, list) and input_data and all(isinstance(field, torch.Tensor) for field in input_data):
        return list(gather_for_metrics(accelerator, tuple(input_data)))  # Accelerate takes these for fields
    in_loop = active is not None and (not active.loop.has_ended or bool(active.loop.handover.reads_ahead))
    loop: AcceleratorLoop | None = active.loop if active is not None and in_loop else shared(accelerator).latest_loop
    # Behind a prefetching thread the ranks may see different things, so they decide from what all of them saw.
    parts: list[_Part] = gather_objects(_own_part(accelerator, loop, input_data, in_loop=in_loop))
    # Only its own rank knows of a filler that stands in for an empty batch.
    fillers = max(part.fillers_read for part in parts)
    if fillers and all(part.covers_pass for part in parts):
        raise RuntimeError(
            f"These results include {fillers} filler batches, which would count twice. Call "
            "gather_for_metrics inside the loop, or use accelerate_ext.predict."
        )
    if any(part.may_be_filler for part in parts):
        raise RuntimeError(READS_AHEAD)
    if any(part.in_loop for part in parts):
        parts = list({part.share: part for part in parts}.values())  # parts of one model hold the same examples
    real = [part.data for part in parts if part.data is not None]
    return _join(real or [_without_rows(input_data)], accelerator.device)


class _Part(NamedTuple):
    """One rank's results, and what it knows of them."""

    data: Any  # None for a filler
    share: tuple[int, int]  # which examples, and under context parallelism which of their positions
    in_loop: bool
    covers_pass: bool  # it was gathered after the loop, with a row for each example that this rank read
    may_be_filler: bool
    fillers_read: int = 0


def _own_part(accelerator: Accelerator, loop: AcceleratorLoop | None, data: Any, *, in_loop: bool) -> _Part:
    if loop is None:
        return _Part(portable(data), (accelerator.process_index, 0), False, False, False)
    step = loop.handover.in_hand
    is_filler = in_loop and step is not None and step.filler
    loop.guard.rollback.keep()  # what a metric is given now comes from all ranks' real examples
    return _Part(
        data=None if is_filler else portable(data),
        share=(loop.loader.membership.ranks()[1], _sequence_shard(accelerator)),
        in_loop=in_loop,
        covers_pass=not in_loop and _rows_of(data) == loop.examples_read,
        may_be_filler=loop.guard.note_gathering(in_loop=in_loop),
        fillers_read=loop.fillers_read,
    )


def _sequence_shard(accelerator: Accelerator) -> int:
    config = accelerator.parallelism_config
    if config is None:
        return 0
    # Tensor parallelism is the mesh's innermost dimension, and context parallelism the next.
    return accelerator.process_index % config.non_data_parallel_size // config.tp_size


def _rows_of(data: Any) -> int | None:
    first: Any = next(iter(data.values()), None) if isinstance(data, Mapping) else data
    if isinstance(first, tuple) and first:
        first = first[0]
    has_rows = isinstance(first, list) or getattr(first, "ndim", 0) > 0
    return len(first) if has_rows else None


def _without_rows(data: Any) -> Any:
    """Results of the same form, for no examples."""
    if isinstance(data, torch.Tensor):
        return torch.atleast_1d(data)[:0]
    if isinstance(data, Mapping):
        return {key: _without_rows(field) for key, field in data.items()}
    return like(data, map(_without_rows, data)) if isinstance(data, tuple) else []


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
