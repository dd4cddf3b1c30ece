"""The collectives that the package itself uses."""

import os
import weakref
from typing import Any

import torch
import torch.distributed as dist

from rankwise.distributed import internals
from rankwise.distributed.check_in import require_world, unique_name
from rankwise.distributed.groups import backends_by_device
from rankwise.distributed.variables import Variables

MOST_RANKS_IN_A_FULL_MESH = 64
_LAZY_INIT = "TORCH_GLOO_LAZY_INIT"
_CALLER = "the first exchange of a loader's settings or results"
_gloo_twins: "weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup]" = weakref.WeakKeyDictionary()


def world_size() -> int:
    """The number of processes in the job, or 1 with no process group."""
    return dist.get_world_size() if dist.is_initialized() else 1


def gather_objects(value: Any, group: dist.ProcessGroup | None = None) -> list[Any]:
    """Every rank's `value`, in the group's order. Every rank of the group must call.

    The values travel over gloo, so they use no GPU memory and wait for no kernel. Move tensors to the CPU
    first: a pickled tensor comes back on the device that it was on.
    """
    if world_size() == 1:
        return [value]
    cpu_group = _on_cpu(group or require_world(_CALLER))
    values: list[Any] = [None] * cpu_group.size()
    with torch.inference_mode(False):  # gloo cannot write to inference tensors
        dist.all_gather_object(values, value, cpu_group)
    return values


def _on_cpu(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """The group itself if it takes CPU tensors, or else a gloo group of the same ranks, opened once."""
    if "cpu" in backends_by_device(group):
        return group
    if not internals.is_alive(_gloo_twins.get(group)):
        _gloo_twins[group] = _open_gloo_twin(group)
    return _gloo_twins[group]


def _open_gloo_twin(group: dist.ProcessGroup) -> dist.ProcessGroup:
    # The check-in names a rank that never comes. Only the whole world can take part in one.
    name = unique_name(_CALLER) if group is dist.group.WORLD else f"rankwise-gloo-{group.group_name}"
    ranks, timeout = dist.get_process_group_ranks(group), internals.timeout_of(group)
    # By default gloo connects every pair of ranks through the store. Gathering needs only a rank's neighbours.
    connects_lazily = len(ranks) > MOST_RANKS_IN_A_FULL_MESH and _LAZY_INIT not in os.environ
    try:
        with Variables({_LAZY_INIT: "1"} if connects_lazily else {}):
            twin = internals.new_named_group(
                ranks, name, backend="gloo", timeout=timeout, label="rankwise's gloo group"
            )
    except RuntimeError as error:
        error.add_note(
            "rankwise sends Python objects over gloo, which listens where the host's name resolves to. If that is "
            "not the cluster's network, set GLOO_SOCKET_IFNAME to the interface that is, such as eth0."
        )
        raise
    assert twin is not None  # this rank is a member
    return twin
