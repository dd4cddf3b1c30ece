"""A ring's backend options: checked before any group opens, and applied while its own opens."""

import socket
from typing import Any

import torch
import torch.distributed as dist

from rankwise.distributed.rings.layout import Ring, RingLayoutError
from rankwise.distributed.variables import Variables


def check_backend(ring_id: int, ring: Ring, backend: str, *, member: bool = True) -> None:
    """Raise if this process could not open the ring, which would leave its peers waiting."""
    try:
        _check_available(backend)
        if ring.interface:
            _check_interface(ring.interface, backend, member=member)
        nccl_options(ring, backend)
    except RingLayoutError as error:
        raise RingLayoutError(f"Cannot open ring {ring_id}: {error}") from None


def _check_available(backend: str) -> None:
    for entry in backend.split(","):  # as in "cpu:gloo,cuda:nccl"
        name = entry.rpartition(":")[2]
        if not _is_usable(name):
            usable = list(filter(_is_usable, ("gloo", "nccl", "xccl", "ucc", "mpi")))
            raise RingLayoutError(f"the backend {name!r} is not available here. Use one of {usable}.")


def _check_interface(interface: str, backend: str, *, member: bool) -> None:
    if "gloo" not in backend:
        raise RingLayoutError(
            f"interface={interface!r} needs backend='gloo'; {backend} chooses interfaces once for "
            "the whole process. For NCCL set NCCL_SOCKET_IFNAME or NCCL_IB_HCA instead."
        )
    present = [name for _, name in socket.if_nameindex()]
    absent = [name for name in interface.split(",") if name not in present]
    if member and absent:
        raise RingLayoutError(f"{socket.gethostname()} has no network interface {absent[0]!r}. It has {present}.")


def nccl_options(ring: Ring, backend: str) -> Any:
    """A new options object for each group, since torch writes the group's ranks into it."""
    if not ring.nccl or "nccl" not in backend:
        return None
    options: Any = dist.ProcessGroupNCCL.Options()
    owners = {name: owner for owner in (options.config, options) for name in dir(owner) if name[0] != "_"}
    for name, value in ring.nccl.items():
        if name not in owners:
            raise RingLayoutError(f"NCCL has no option {name!r}. It has {sorted(owners)}.")
        try:
            setattr(owners[name], name, value)
        except (TypeError, AttributeError):
            raise RingLayoutError(f"the NCCL option {name!r} cannot be {value!r}.") from None
    return options


def bound_to_interface(ring: Ring) -> Variables:
    """Gloo reads the variable each time that it builds a group."""
    return Variables({"GLOO_SOCKET_IFNAME": ring.interface} if ring.interface else {})


def _is_usable(backend: str) -> bool:
    if backend == "nccl":
        return dist.is_nccl_available() and torch.cuda.is_available()
    return backend in dist.Backend.backend_list and dist.is_backend_available(backend)
