"""What a process group runs on, and how to connect one on NCCL."""

import os
import socket
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from rankwise.distributed.check_in import EVERYONE, check_in, require_world

_connected_worlds: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()


def backends_by_device(group: dist.ProcessGroup | None = None) -> dict[str, str]:
    """Such as {"cuda": "nccl"}. `dist.get_backend` only repeats what was asked for, which may be "undefined"."""
    return dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))


def backend_of(group: dist.ProcessGroup | None = None) -> str:
    """The `backend` argument that gives a new group the backends of this one."""
    names = set(backends_by_device(group).values())
    return names.pop() if len(names) == 1 else dist.get_backend_config(group)


def uses_nccl(group: dist.ProcessGroup | None = None) -> bool:
    return "nccl" in backends_by_device(group).values()


def own_gpu() -> torch.device | None:
    """The GPU that this rank has chosen, if it has."""
    world: Any = dist.group.WORLD
    if world.bound_device_id is not None:
        return world.bound_device_id
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else None


def own_gpu_id() -> str | None:
    """A name of this rank's GPU that no other GPU of the job has."""
    gpu = own_gpu()
    if gpu is None or not torch.cuda.is_available():
        return None
    host = os.environ.get("NCCL_HOSTID", socket.gethostname())
    return f"{host}/{gpu.index}/{torch.cuda.get_device_properties(gpu).uuid}"


def gpus_are_settled(gpu_ids: list[str | None]) -> bool:
    """Whether every rank has a GPU of its own. If not, the program has yet to choose, and NCCL would refuse."""
    return None not in gpu_ids and len(set(gpu_ids)) == len(gpu_ids)


def connect(groups: Iterable[dist.ProcessGroup]) -> None:
    """Make the NCCL groups among these connect now. Their members must have checked in, and use one order.

    Left alone, a group connects on first use, where it waits for ever, unseen, for a rank that never comes.
    Torch's own eager connection is not used, because it makes a group's transfers queue behind each other.
    """
    for group in filter(uses_nccl, groups):
        value = torch.zeros(1, device=own_gpu())
        dist.all_reduce(value, group=group)
        value.item()  # one communicator at a time


def connect_world(caller: str) -> None:
    """Connect the job's own group, unless it is bound to a GPU and so connected. Every rank must call."""
    world: Any = require_world(caller)
    if not uses_nccl(world) or world.bound_device_id is not None or world in _connected_worlds:
        return
    if check_in(caller, own_gpu_id(), lambda gpu_ids: {EVERYONE: gpus_are_settled(gpu_ids)}):
        connect([world])
        _connected_worlds.add(world)
