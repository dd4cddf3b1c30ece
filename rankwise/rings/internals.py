"""Every use of torch's private names. tests/rings/test_internals.py fails when one moves."""

import inspect
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

SORTS_ON_REQUEST = "sort_ranks" in inspect.signature(dist.new_group).parameters


def default_store() -> dist.Store:
    return c10d._get_default_store()


def is_alive(group: dist.ProcessGroup) -> bool:
    """False once the group, or the world that it belongs to, has been destroyed."""
    return group in c10d._world.pg_map


def timeout_of(group: Any) -> timedelta:
    for device in group._device_types:
        options = getattr(group._get_backend(device), "options", None)
        if options is not None:
            return options._timeout
    return dist.default_pg_timeout


def new_ordered_group(
    ranks: Sequence[int], backend: str, timeout: timedelta, options: Any, label: str
) -> dist.ProcessGroup | None:
    """`new_group` that keeps the order of `ranks`. Every rank must call; non-members get None."""
    world: Any = dist.group.WORLD
    if options is not None:
        options._timeout = timeout
    # With a bound device, ranks outside a group split the world's NCCL communicator, even when the
    # members build a gloo group and never join them. Unbound, each ring connects on its own.
    device, world.bound_device_id = world.bound_device_id, None
    try:
        if SORTS_ON_REQUEST:
            group = dist.new_group(list(ranks), timeout, backend, options, group_desc=label, sort_ranks=False)
        else:
            group = _new_group_unsorted(list(ranks), backend, timeout, options, label)
    finally:
        world.bound_device_id = device
    return group if isinstance(group, dist.ProcessGroup) else None


def _new_group_unsorted(ranks: list[int], backend: str, timeout: timedelta, options: Any, label: str) -> Any:
    me = dist.get_rank()
    group, _ = c10d._new_process_group_helper(
        len(ranks),
        ranks.index(me) if me in ranks else None,
        ranks,
        dist.Backend(backend),
        default_store(),
        c10d._process_group_name(ranks, use_hashed_name=False),
        backend_options=options,
        timeout=timeout,
        group_desc=label,
    )
    if me in ranks:
        c10d._world.pg_group_ranks[group] = {rank: place for place, rank in enumerate(ranks)}
    return group
