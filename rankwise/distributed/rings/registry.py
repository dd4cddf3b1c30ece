"""Process groups by ring id."""

import atexit
import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import timedelta

import torch.distributed as dist

from rankwise.distributed import internals
from rankwise.distributed.check_in import require_world
from rankwise.distributed.groups import backend_of, connect
from rankwise.distributed.rings import backends
from rankwise.distributed.rings.agreement import agree
from rankwise.distributed.rings.layout import (
    Groups,
    Ring,
    RingLayout,
    RingLayoutError,
    check_data_ring,
    describe,
    group_holding,
    groups_of,
    parse_layout,
    show_groups,
)


class RingLookupError(KeyError):
    """An unknown or closed ring, or one that the caller is not in."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put the message in quotes


class Rings(Mapping[int, dist.ProcessGroup]):
    """The rings that this rank is in, by id; ring 0 is the world. Made by `open_rings`.

    Any thread may look a ring up. Two threads must not use one ring at once: give each its own.

    Example:
        dist.all_reduce(tensor, group=rings[2])
    """

    def __init__(self, layout: RingLayout | None = None, data_ring: int | None = None) -> None:
        world = require_world("open_rings")
        self._rank, self._size = world.rank(), world.size()
        self._lock = threading.Lock()
        self._layout: dict[int, Groups] = {0: (tuple(range(self._size)),)}
        self._groups = {0: world}
        self.data_ring = 0 if data_ring is None else data_ring
        self.add(layout)
        atexit.register(self.close)  # a process that exits with groups open can end in SIGABRT

    def add(self, layout: RingLayout | None) -> None:
        """Open more rings under new ids. Every rank must call, with the same layout."""
        self._require_open()
        rings, problem = {}, None
        try:
            rings = self._parse(layout)
        except RingLayoutError as error:
            problem = str(error)
        # Hosts may call one network by different names.
        settings = {f"ring {ring_id}": describe(replace(ring, interface=None)) for ring_id, ring in rings.items()}
        cluster = agree("open_rings", {**settings, "data_ring": repr(self.data_ring)}, problem)
        lists_of = {ring_id: groups_of(ring, cluster.node_of_rank) for ring_id, ring in rings.items()}
        check_data_ring(self.data_ring, self._layout | lists_of, self._size)

        opened: dict[int, dist.ProcessGroup] = {}
        try:
            for ring_id, ring in rings.items():
                for ranks in lists_of[ring_id]:
                    if (group := self._open(ring_id, ring, ranks)) is not None:
                        opened[ring_id] = group
            if cluster.gpus_are_settled:
                connect(opened.values())
        except BaseException:
            _destroy(opened)
            raise
        with self._lock:
            # Replaced, never changed in place, so that a reader in another thread needs no lock.
            self._layout = self._layout | lists_of
            self._groups = self._groups | opened

    def _parse(self, layout: RingLayout | None) -> dict[int, Ring]:
        """The layout's rings, if this rank could open its share of them."""
        rings = parse_layout(layout, self._size, taken=self._layout)
        for ring_id, ring in rings.items():
            by_node = isinstance(ring.ranks, str)  # such a ring holds every rank
            member = by_node or group_holding(self._rank, groups_of(ring, ())) is not None
            backends.check_backend(ring_id, ring, ring.backend or backend_of(), member=member)
        return rings

    def _open(self, ring_id: int, ring: Ring, ranks: tuple[int, ...]) -> dist.ProcessGroup | None:
        backend = ring.backend or backend_of()
        timeout = ring.timeout if isinstance(ring.timeout, timedelta) else internals.timeout_of(self[0])
        options = backends.nccl_options(ring, backend)
        with backends.bound_to_interface(ring):
            return internals.new_ordered_group(
                ranks, backend=backend, timeout=timeout, options=options, label=f"ring {ring_id}"
            )

    def __getitem__(self, ring_id: int) -> dist.ProcessGroup:
        groups = self._groups
        self._require_open()
        if ring_id in groups:
            return groups[ring_id]
        lists = show_groups(self.lists(ring_id))
        raise RingLookupError(f"Rank {self._rank} is not in ring {ring_id}, {lists}. {self._overview()}")

    def __iter__(self) -> Iterator[int]:
        return iter(self._groups)

    def __len__(self) -> int:
        return len(self._groups)

    def lists(self, ring_id: int) -> Groups:
        """All rank lists under an id, whether or not this rank is in one."""
        if ring_id not in self._layout:
            raise RingLookupError(f"There is no ring {ring_id!r}. {self._overview()}")
        return self._layout[ring_id]

    def ranks(self, ring_id: int) -> list[int]:
        """The global ranks of this rank's ring, in ring order."""
        return dist.get_process_group_ranks(self[ring_id])

    @property
    def sampler_kwargs(self) -> dict[str, int]:
        """`num_replicas` and `rank` for a loader: this rank's place in the data ring."""
        group = self[self.data_ring]
        return {"num_replicas": group.size(), "rank": group.rank()}

    @property
    def parts(self) -> int:
        """How many ranks share one copy of the model: the number of lists in the data ring."""
        return len(self._layout[self.data_ring])

    @property
    def closed(self) -> bool:
        world = self._groups.get(0)
        return world is None or not internals.is_alive(world)

    def close(self) -> None:
        """Destroy the rings and leave the world open. Every rank should call; a second call does nothing."""
        with self._lock:
            groups, self._groups = self._groups, {}
        atexit.unregister(self.close)
        _destroy({ring_id: group for ring_id, group in groups.items() if ring_id != 0})

    def __enter__(self) -> "Rings":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        entries = [f"{ring_id}: {show_groups(lists)}" for ring_id, lists in self._layout.items()]
        return f"Rings({', '.join(entries)})"

    def _overview(self) -> str:
        return f"The job has {self!r}; rank {self._rank} is in {list(self._groups)}."

    def _require_open(self) -> None:
        if self.closed:
            raise RingLookupError("These rings are closed. Call open_rings again.")


def open_rings(layout: RingLayout | None = None, *, data_ring: int | None = None) -> Rings:
    """Open a process group for each ring, in which ring rank i is the i-th listed rank.

    Every rank must call, with the same layout, after the job's process group has started. A bad or
    differing layout raises `RingLayoutError` on every rank before anything opens. The rings are connected
    when this returns. Calls are independent of one another, and start no thread.

    Args:
        layout: Ring ids from 1 up, each with a `Ring`, a list of ranks, or several disjoint lists.
        data_ring: The ring whose ranks are replicas of one another; the world by default.

    Example:
        with open_rings({1: Ring(), 2: [2, 0, 1]}) as rings:
            dist.all_reduce(tensor, group=rings[2])
    """
    return Rings(layout, data_ring)


def _destroy(groups: Mapping[int, dist.ProcessGroup]) -> None:
    # One order on all ranks, since closing an NCCL communicator can wait for its peers.
    for ring_id in sorted(groups, reverse=True):
        if internals.is_alive(groups[ring_id]):
            dist.destroy_process_group(groups[ring_id])
