"""Every use of torch's private names. tests/rings/test_internals.py fails when one moves."""

import contextlib
import inspect
import json
import pickle
from collections.abc import Sequence
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.utils import _sync_module_states

SORTS_ON_REQUEST = "sort_ranks" in inspect.signature(dist.new_group).parameters


def default_store(prefix: str | None = None) -> Any:
    """Untyped, since torch's stubs lack half of a store's methods."""
    store = c10d._get_default_store()
    return store if prefix is None else dist.PrefixStore(prefix, store)


def is_alive(group: dist.ProcessGroup | None) -> bool:
    """False once the group, or the world that it belongs to, has been destroyed."""
    return group in c10d._world.pg_map


def open_groups() -> list[dist.ProcessGroup]:
    """Every group that this rank is in, whoever opened it."""
    return list(c10d._world.pg_map)


def timeout_of(group: Any) -> timedelta:
    for device in group._device_types:
        with contextlib.suppress(AttributeError, RuntimeError):  # not every backend has options
            return group._get_backend(device).options._timeout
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


def new_standalone_group(
    store: dist.Store,
    rank: int,
    size: int,
    device: torch.device,
    backend: str,
    timeout: timedelta,
    options: Any,
) -> dist.ProcessGroup:
    """One member's end of a group that needs no world. Gloo blocks until all members have called."""
    group: Any = dist.ProcessGroup(store, rank, size)
    kind = dist.Backend.backend_type_map[backend]
    if backend == "nccl":
        options = options or dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        member: Any = dist.ProcessGroupNCCL(store, rank, size, options)
    else:
        member = dist.ProcessGroupGloo(store, rank, size, timeout)
    group._set_default_backend(kind)
    group._register_backend(torch.device(device.type), kind, member)
    # So that `src=` and `dst=` mean ring ranks: there are no global ones.
    c10d._world.pg_group_ranks[group] = {place: place for place in range(size)}
    return group


def destroy_standalone_group(group: dist.ProcessGroup) -> None:
    c10d._world.pg_group_ranks.pop(group, None)
    group.shutdown()


def copy_module_from_first_rank(module: torch.nn.Module, group: dist.ProcessGroup) -> None:
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    _sync_module_states(module, group, 250 * 2**20, src=0, params_and_buffers_to_ignore=ignored)


def _recorders() -> dict[str, Any]:
    """Torch's flight recorders, which note each collective as it is launched and as it ends."""
    names = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
    bindings = torch._C._distributed_c10d
    return {backend: getattr(bindings, name) for backend, name in names.items() if hasattr(bindings, name)}


def collective_counters() -> dict[tuple[str, int], tuple[int, int]]:
    """For each group, the numbers of its last launched and last finished collective. Cheap."""
    counters = {}
    for backend, dump in _recorders().items():
        as_json = getattr(torch._C._distributed_c10d, f"{dump.__name__}_json")
        for key, status in json.loads(as_json(includeCollectives=False)).get("pg_status", {}).items():
            launched, finished = status["last_enqueued_collective"], status["last_completed_collective"]
            counters[backend, int(key)] = int(launched), int(finished)
    return counters


def recent_collectives() -> list[dict[str, Any]]:
    """The last 2,000 collectives or so, oldest first. Takes tens of milliseconds."""
    return [
        {
            "counter": (backend, entry["pg_id"]),
            "group": entry["process_group"][0],
            "operation": entry["profiling_name"].partition(":")[2],
            "sizes": entry["input_sizes"],
            "launched_at": entry["time_created_ns"] / 1e9,
            "timeout": entry["timeout_ms"] / 1e3,
            "pending": not entry["retired"] and entry["state"] != "completed",
            "pairwise": entry["is_p2p"],
        }
        for backend, dump in _recorders().items()
        for entry in pickle.loads(dump(includeStackTraces=False)).get("entries", ())
    ]


def blocking_transfer(frame: FrameType) -> tuple[str, dist.ProcessGroup, int | None, int] | None:
    """(operation, group, global peer, serial number) if the frame is a blocking `send` or `recv`.

    Gloo leaves these out of the flight recorder.
    """
    operation = frame.f_code.co_name
    if operation not in ("send", "recv") or frame.f_code.co_filename != c10d.__file__:
        return None
    arguments = frame.f_locals
    group: Any = arguments["group"] or dist.group.WORLD
    side = "dst" if operation == "send" else "src"
    peer, place = arguments[side], arguments[f"group_{side}"]
    if not is_alive(group):
        return None
    if place is not None:
        peer = dist.get_global_rank(group, place)
    return operation, group, peer, group._get_sequence_number_for_group()
