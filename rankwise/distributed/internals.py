"""Every use of the private names of `torch.distributed`. `check_private_names` fails when one has moved."""

import contextlib
import functools
import inspect
import os
import pickle
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.utils
from torch.distributed import distributed_c10d as c10d

from rankwise.extras import require_names

SORTS_ON_REQUEST = "sort_ranks" in inspect.signature(dist.new_group).parameters

_PRIVATE_NAMES = (
    "distributed.distributed_c10d._get_default_store",
    "distributed.distributed_c10d._new_process_group_helper",
    "distributed.distributed_c10d._process_group_name",
    "distributed.distributed_c10d._world.pg_group_ranks",
    "distributed.distributed_c10d._world.pg_map",
    "distributed.ProcessGroup._device_types",
    "distributed.ProcessGroup._get_backend",
    "distributed.ProcessGroup._register_backend",
    "distributed.ProcessGroup._set_default_backend",
    "distributed.utils._sync_module_states",
    "_C._distributed_c10d.Backend.Options._timeout",
    "_C._distributed_c10d._dump_fr_trace",
)
_PRIVATE_NCCL_NAMES = (
    "_C._distributed_c10d._dump_nccl_trace",
    "distributed.ProcessGroupNCCL._group_end",
    "distributed.ProcessGroupNCCL._group_start",
    "distributed.ProcessGroupNCCL.get_error",
)
_RECORDERS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}

# The watchdog reads the flight recorder, which torch 2.13 keeps by default and 2.8 does not. Torch reads its size when
# the first process group starts, and that is before a watchdog can.
if torch.__version__ < "2.13" and "TORCH_NCCL_TRACE_BUFFER_SIZE" not in os.environ:
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")


@functools.cache
def check_private_names() -> None:
    """Raise if this release of torch lacks a name that this file uses."""
    names = _PRIVATE_NAMES + (_PRIVATE_NCCL_NAMES if dist.is_nccl_available() else ())
    require_names("torch", torch, names)


def default_store() -> Any:
    """Untyped, since torch's stubs lack half of a store's methods."""
    return c10d._get_default_store()


def is_alive(group: dist.ProcessGroup | None) -> bool:
    """False once the group, or the world that it belongs to, has been destroyed."""
    return group in c10d._world.pg_map


def open_groups() -> list[dist.ProcessGroup]:
    """Every group that this rank is in, whoever opened it."""
    return list(c10d._world.pg_map)


def _backends_of(group: Any) -> list[Any]:
    backends = [group._get_backend(device) for device in group._device_types]
    return [getattr(backend, "wrapped_pg", backend) for backend in backends]  # TORCH_DISTRIBUTED_DEBUG wraps them


def timeout_of(group: dist.ProcessGroup | None) -> timedelta:
    for backend in _backends_of(group):
        with contextlib.suppress(AttributeError, RuntimeError):  # not every backend has options
            return backend.options._timeout
    return dist.default_pg_timeout


def nccl_backend(group: dist.ProcessGroup) -> Any:
    """The group's `ProcessGroupNCCL`, or None if it has none."""
    if not dist.is_nccl_available():
        return None
    return next((backend for backend in _backends_of(group) if isinstance(backend, dist.ProcessGroupNCCL)), None)


def nccl_has_failed() -> bool:
    """Whether torch's own watchdog has met an error, or a timeout with its extensions, on any group."""
    backends = filter(None, map(nccl_backend, open_groups()))
    return any(backend.get_error().name != "SUCCESS" for backend in backends)


@contextlib.contextmanager
def one_nccl_call(backends: list[Any]) -> Iterator[None]:
    """NCCL runs all that the block asks of these backends together, when the block ends."""
    for backend in backends[:1]:
        backend._group_start()
    try:
        yield
    finally:
        for backend in backends[:1]:
            backend._group_end()


def new_ordered_group(
    ranks: Sequence[int], *, backend: str, timeout: timedelta, options: Any, label: str
) -> dist.ProcessGroup | None:
    """`new_group` that keeps the order of `ranks`. Every rank must call; non-members get None."""
    if options is not None:
        options._timeout = timeout
    if not SORTS_ON_REQUEST:
        name = c10d._process_group_name(list(ranks), use_hashed_name=False)
        return new_named_group(ranks, name, backend=backend, timeout=timeout, options=options, label=label)
    with _world_unbound():
        group = dist.new_group(list(ranks), timeout, backend, options, group_desc=label, sort_ranks=False)
    return group if isinstance(group, dist.ProcessGroup) else None


def new_named_group(
    ranks: Sequence[int], name: Any, *, backend: str, timeout: timedelta, options: Any = None, label: str
) -> dist.ProcessGroup | None:
    """A group under a name that no other has. Only its members need call; others get None."""
    if dist.get_rank() not in ranks:
        return None
    with _world_unbound():
        group, _ = c10d._new_process_group_helper(
            len(ranks),
            ranks.index(dist.get_rank()),
            list(ranks),
            dist.Backend(backend),
            default_store(),
            name,
            backend_options=options,
            timeout=timeout,
            group_desc=label,
        )
    c10d._world.pg_group_ranks[group] = {rank: place for place, rank in enumerate(ranks)}
    return group


@contextlib.contextmanager
def _world_unbound() -> Iterator[None]:
    # With a bound device, ranks outside a group split the world's NCCL communicator, even when the
    # members build a gloo group and never join them. Unbound, each group connects on its own.
    world: Any = dist.group.WORLD
    device, world.bound_device_id = world.bound_device_id, None
    try:
        yield
    finally:
        world.bound_device_id = device


def new_standalone_group(
    store: dist.Store, rank: int, size: int, *, device: torch.device, backend: str, timeout: timedelta, options: Any
) -> dist.ProcessGroup:
    """One member's end of a group that needs no world. Gloo blocks until all members have called."""
    group: Any = dist.ProcessGroup(store, rank, size)
    backend_type = dist.Backend.backend_type_map[backend]
    if backend == "nccl":
        options = options or dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        member: Any = dist.ProcessGroupNCCL(store, rank, size, options)
    else:
        member = dist.ProcessGroupGloo(store, rank, size, timeout)
    group._set_default_backend(backend_type)
    group._register_backend(torch.device(device.type), backend_type, member)
    # So that `src=` and `dst=` mean ring ranks: there are no global ones.
    c10d._world.pg_group_ranks[group] = {place: place for place in range(size)}
    return group


def destroy_standalone_group(group: dist.ProcessGroup) -> None:
    c10d._world.pg_group_ranks.pop(group, None)
    group.shutdown()


def copy_module_from_first_rank(module: torch.nn.Module, group: dist.ProcessGroup) -> None:
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    bucket_bytes = 250 * 2**20  # as in DDP
    dist.utils._sync_module_states(module, group, bucket_bytes, src=0, params_and_buffers_to_ignore=ignored)


class Record(NamedTuple):
    """An entry of torch's flight recorder, which notes each collective as it is launched and as it ends."""

    backend: str
    group_name: str
    operation: str  # such as "all_reduce", or "send 0->1" in group ranks
    number: int  # collectives launched on the group so far; transfers do not count
    transfer_number: int
    sizes: list[list[int]]
    launched_at: float  # by this host's wall clock
    timeout: float  # without extensions
    pending: bool
    started: bool  # on the GPU; known only under TORCH_NCCL_ENABLE_TIMING=1
    is_transfer: bool


def _flight_recorders(**options: bool) -> dict[str, dict[str, Any]]:
    bindings = torch._C._distributed_c10d
    dumps = {backend: getattr(bindings, name) for backend, name in _RECORDERS.items() if hasattr(bindings, name)}
    return {backend: pickle.loads(dump(includeStackTraces=False, **options)) for backend, dump in dumps.items()}


def collective_counters() -> dict[tuple[str, str], tuple[int, int]]:
    """For each group, the numbers of its last launched and last finished operation. Takes microseconds."""
    return {
        (backend, group_id): (status["last_enqueued_collective"], status["last_completed_collective"])
        for backend, dump in _flight_recorders(includeCollectives=False).items()
        for group_id, status in dump.get("pg_status", {}).items()
    }


def recent_records() -> list[Record]:
    """The last 2,000 operations or so of each backend, oldest first. Takes tens of milliseconds."""
    return [
        Record(
            backend=backend,
            group_name=entry["process_group"][0],
            operation=entry["profiling_name"].partition(":")[2],
            number=entry["collective_seq_id"],
            transfer_number=entry["p2p_seq_id"],
            sizes=entry["input_sizes"],
            launched_at=entry["time_created_ns"] / 1e9,
            timeout=entry["timeout_ms"] / 1e3,
            pending=not entry["retired"] and entry["state"] != "completed",
            started=entry["state"] == "started",
            is_transfer=entry["is_p2p"],
        )
        for backend, dump in _flight_recorders().items()
        for entry in dump.get("entries", ())
    ]
