"""Rings over the devices of one process, for programs that drive each device from its own thread."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from rankwise.distributed import internals
from rankwise.distributed.rings import backends
from rankwise.distributed.rings.layout import Ring, RingLayout, RingLayoutError, groups_of, parse_layout
from rankwise.distributed.rings.registry import RingLookupError

Device = torch.device | str


class DeviceRings:
    """`rings[ring_id, device]` is that device's end of the ring. Made by `open_device_rings`.

    Any thread may look one up; one thread at a time may use it. `src` and `dst` are ring ranks.
    """

    def __init__(self, layout: RingLayout, devices: Sequence[Device]) -> None:
        internals.check_private_names()
        self.devices = [_numbered(device) for device in devices]
        if not self.devices or len(set(self.devices)) < len(self.devices):
            raise RingLayoutError(
                f"devices={list(map(str, devices))} must name each device once, since rings are looked up by "
                "device. Threads on the CPU can go by 'cpu:0', 'cpu:1' and so on."
            )
        default = "nccl" if all(device.type == "cuda" for device in self.devices) else "gloo"
        rings = {0: Ring([list(range(len(devices)))]), **parse_layout(layout, len(devices), taken=[0])}
        for ring_id, ring in rings.items():
            if (ring.backend or default) not in ("gloo", default):
                raise RingLayoutError(
                    f"Cannot open ring {ring_id} with {ring.backend!r}: device rings use gloo, or NCCL when "
                    "every device is a GPU."
                )
            backends.check_backend(ring_id, ring, ring.backend or default)
        self._groups: dict[tuple[int, torch.device], dist.ProcessGroup] = {}
        try:
            for ring_id, ring in rings.items():
                for places in groups_of(ring, [0] * len(devices)):
                    self._open(ring_id, ring, [self.devices[i] for i in places], ring.backend or default)
        except BaseException:
            self.close()
            raise

    def _open(self, ring_id: int, ring: Ring, members: list[torch.device], backend: str) -> None:
        store = dist.HashStore()
        timeout = ring.timeout if isinstance(ring.timeout, timedelta) else dist.default_pg_timeout

        def connect(rank: int) -> None:
            options = backends.nccl_options(ring, backend)
            self._groups[ring_id, members[rank]] = internals.new_standalone_group(
                store, rank, len(members), device=members[rank], backend=backend, timeout=timeout, options=options
            )

        with backends.bound_to_interface(ring), ThreadPoolExecutor(len(members), "rankwise-open") as pool:
            list(pool.map(connect, range(len(members))))

    def __getitem__(self, key: tuple[int, Device]) -> dist.ProcessGroup:
        groups = self._groups
        if not groups:
            raise RingLookupError("These rings are closed. Call open_device_rings again.")
        if not isinstance(key, tuple) or len(key) != 2:
            raise RingLookupError(f"Look a device ring up by id and device, as in rings[{key!r}, device].")
        ring_id, device = key[0], _numbered(key[1])
        if (ring_id, device) not in groups:
            members: dict[int, list[str]] = {}
            for known_id, known_device in groups:
                members.setdefault(known_id, []).append(str(known_device))
            listing = {known_id: sorted(names) for known_id, names in members.items()}
            raise RingLookupError(f"There is no ring {ring_id!r} on {device}. The rings are {listing}.")
        return groups[ring_id, device]

    def close(self) -> None:
        """Destroy the rings, once the threads are done with them. A second call does nothing."""
        groups, self._groups = list(self._groups.values()), {}
        if groups:
            # Together, since closing one end of an NCCL communicator can wait for the others.
            with ThreadPoolExecutor(len(groups), "rankwise-close") as pool:
                list(pool.map(internals.destroy_standalone_group, groups))

    def __enter__(self) -> "DeviceRings":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_device_rings(layout: RingLayout, devices: Sequence[Device]) -> DeviceRings:
    """Open rings among this process's devices. One thread calls, and no process group is needed.

    Args:
        layout: As for `open_rings`. Its ranks are positions in `devices`, and ring 0 is all of them.
        devices: Each device once. Threads on the CPU go by "cpu:0", "cpu:1" and so on.

    Example:
        with open_device_rings({1: [1, 0]}, ["cuda:0", "cuda:1"]) as rings:
            dist.all_reduce(tensor, group=rings[1, tensor.device])  # in each device's own thread
    """
    return DeviceRings(layout, devices)


def _numbered(device: Device) -> torch.device:
    parsed = torch.device(device)
    return torch.device(parsed.type, parsed.index or 0)
