"""What a ring is, and the checks that turn a user's layout into lists of ranks."""

import operator
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Any, Literal

from rankwise.distributed.messages import name_ranks

Groups = tuple[tuple[int, ...], ...]


class RingLayoutError(ValueError):
    """A layout that cannot be opened. Every rank raises it, and no ring has been opened."""


@dataclass(frozen=True)
class Ring:
    """One communicator, or several disjoint ones under one id.

    Args:
        ranks: Global ranks in ring order, or disjoint lists of them. `None` is the whole world.
            "within_nodes" is one list for each node; "across_nodes" joins the i-th rank of every node.
        backend: The job's backend by default.
        timeout: A timedelta or seconds; the job's timeout by default.
        interface: The network interface of a gloo ring, or several with commas between them.
        nccl: Fields of `ProcessGroupNCCL.Options` or of its `config`, such as
            `{"is_high_priority_stream": True}`. A ring on another backend ignores them.

    Example:
        layout = {1: Ring(), 2: Ring([2, 0, 1], timeout=60), 3: Ring.within_nodes(backend="gloo")}
    """

    ranks: list[int] | list[list[int]] | Literal["within_nodes", "across_nodes"] | None = None
    backend: str | None = None
    timeout: timedelta | float | None = None
    interface: str | None = None
    nccl: dict[str, Any] | None = None

    @classmethod
    def within_nodes(
        cls,
        *,
        backend: str | None = None,
        timeout: timedelta | float | None = None,
        interface: str | None = None,
        nccl: dict[str, Any] | None = None,
    ) -> "Ring":
        """The ranks of each node. The arguments are those of `Ring`."""
        return cls("within_nodes", backend=backend, timeout=timeout, interface=interface, nccl=nccl)

    @classmethod
    def across_nodes(
        cls,
        *,
        backend: str | None = None,
        timeout: timedelta | float | None = None,
        interface: str | None = None,
        nccl: dict[str, Any] | None = None,
    ) -> "Ring":
        """The first rank of every node, the second rank of every node, and so on. The arguments are those of `Ring`."""
        return cls("across_nodes", backend=backend, timeout=timeout, interface=interface, nccl=nccl)


# A `Ring`, its `ranks` alone, or its fields in a dict, as a configuration file gives them.
RingEntry = Ring | Sequence[int] | Sequence[Sequence[int]] | Mapping[str, Any] | str | None
RingLayout = Mapping[int, RingEntry] | Iterable[tuple[int, RingEntry]]


def parse_layout(layout: RingLayout | None, world_size: int, taken: Iterable[int] = ()) -> dict[int, Ring]:
    """Check a layout and bring it to one form, so that layouts that mean the same compare equal."""
    try:
        pairs = layout.items() if isinstance(layout, Mapping) else layout or ()
        entries = [(key, value) for key, value in pairs]
    except (TypeError, ValueError):
        raise RingLayoutError(
            f"A layout maps ring ids to rings, such as {{1: Ring(), 2: [1, 0]}}; got {layout!r}."
        ) from None
    rings: dict[int, Ring] = {}
    for key, value in entries:
        ring_id = _parse_id(key)
        if ring_id in rings or ring_id in taken:
            owner = "it is always the whole world" if ring_id == 0 else "one id names one communicator"
            raise RingLayoutError(f"The id of ring {ring_id} is already in use: {owner}. Choose another id.")
        try:
            rings[ring_id] = _parse_ring(value, world_size)
        except RingLayoutError as error:
            raise RingLayoutError(f"Cannot open ring {ring_id}: {error}") from None
    return dict(sorted(rings.items()))


def groups_of(ring: Ring, nodes: Sequence[Hashable]) -> Groups:
    """The rank lists of a parsed ring, where `nodes[rank]` tells which node a rank is on."""
    if not isinstance(ring.ranks, str):
        lists: Any = ring.ranks
        return tuple(tuple(group) for group in lists)
    by_node: dict[Hashable, list[int]] = {}
    for rank, node in enumerate(nodes):
        by_node.setdefault(node, []).append(rank)
    within = tuple(tuple(ranks) for ranks in by_node.values())
    if ring.ranks == "within_nodes":
        return within
    widest = max(map(len, within))
    return tuple(tuple(ranks[i] for ranks in within if i < len(ranks)) for i in range(widest))


def group_holding(rank: int, groups: Groups) -> tuple[int, ...] | None:
    return next((group for group in groups if rank in group), None)


def check_data_ring(ring_id: int, groups: Mapping[int, Groups], world_size: int) -> None:
    """A data ring must give every rank a place, and every part of the model as many replicas."""
    if ring_id not in groups:
        raise RingLayoutError(f"data_ring={ring_id!r} is not in the layout, whose rings are {list(groups)}.")
    left_out = set(range(world_size)).difference(*groups[ring_id])
    if left_out:
        raise RingLayoutError(
            f"data_ring={ring_id} leaves out {name_ranks(left_out)}, which would get no batches. "
            "List every rank, in one list for each part of the model."
        )
    if len(set(map(len, groups[ring_id]))) > 1:
        raise RingLayoutError(
            f"data_ring={ring_id} has lists of different sizes, {show_groups(groups[ring_id])}, so the parts "
            "of one model would read different batches. Give every list the same number of ranks."
        )


def describe(ring: Ring) -> str:
    """A parsed ring as messages show it."""
    ranks: Any = ring.ranks
    options = {field.name: getattr(ring, field.name) for field in fields(ring)[1:]}
    shown = [f"{name}={value}" for name, value in options.items() if value is not None]
    return ", ".join([ranks if isinstance(ranks, str) else show_groups(ranks), *shown])


def show_groups(groups: Sequence[Sequence[int]]) -> str:
    return str(list(groups[0]) if len(groups) == 1 else [list(group) for group in groups])


def _whole_number(value: Any) -> int | None:
    try:
        return None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        return None


def _parse_id(key: Any) -> int:
    # JSON, and so a command line, can only have strings as keys.
    ring_id = int(key) if isinstance(key, str) and key.isdecimal() else _whole_number(key)
    if ring_id is None or ring_id < 0:
        raise RingLayoutError(f"The ring id {key!r} is not valid. Use whole numbers from 1 up.")
    return ring_id


def _parse_ring(value: Any, world_size: int) -> Ring:
    if isinstance(value, Mapping):
        known = [field.name for field in fields(Ring)]
        if unknown := [name for name in value if name not in known]:
            raise RingLayoutError(f"it has no option {unknown[0]!r}. The options are {', '.join(known)}.")
        value = Ring(**value)
    ring = value if isinstance(value, Ring) else Ring(value)
    for name, kind in (("backend", str), ("interface", str), ("nccl", Mapping)):
        if not isinstance(getattr(ring, name), kind | None):
            raise RingLayoutError(f"{name}={getattr(ring, name)!r} must be a {kind.__name__}.")
    return Ring(
        ranks=_parse_ranks(ring.ranks, world_size),
        backend=ring.backend.lower() if ring.backend else None,
        timeout=_parse_timeout(ring.timeout),
        interface=ring.interface,
        nccl=dict(sorted(ring.nccl.items())) if ring.nccl else None,
    )


def _parse_timeout(timeout: Any) -> timedelta | None:
    if timeout is None:
        return None
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, int | float) or not 0 < seconds < timedelta.max.total_seconds():
        raise RingLayoutError(f"timeout={timeout!r} must be a positive timedelta or number of seconds.")
    return timedelta(seconds=seconds)


def _parse_ranks(ranks: Any, world_size: int) -> Any:
    if ranks is None:
        return [list(range(world_size))]
    if isinstance(ranks, str) and ranks in ("within_nodes", "across_nodes"):
        return ranks
    listed = ranks.tolist() if hasattr(ranks, "tolist") else ranks
    if isinstance(listed, str) or not isinstance(listed, Sequence) or not listed:
        raise RingLayoutError(
            f"{ranks!r} does not give ranks in an order. Use a list of ranks, several disjoint lists, "
            "'within_nodes', 'across_nodes', or Ring() for the whole world."
        )
    nested = all(isinstance(item, Sequence) and not isinstance(item, str) and item for item in listed)
    lists = listed if nested else [listed]
    groups = [[_parse_rank(rank, world_size) for rank in group] for group in lists]
    counts = Counter(rank for group in groups for rank in group)
    if repeated := [rank for rank, count in counts.items() if count > 1]:
        raise RingLayoutError(
            f"{show_groups(groups)} repeats {name_ranks(repeated)}. A rank has one place in a ring: "
            "list it once, and give overlapping lists ids of their own."
        )
    return groups


def _parse_rank(value: Any, world_size: int) -> int:
    rank = _whole_number(value)
    if rank is None:
        raise RingLayoutError(f"{value!r} is not a rank. List whole numbers, or non-empty lists of them.")
    if not 0 <= rank < world_size:
        raise RingLayoutError(f"rank {rank} is out of range. The ranks are 0 to {world_size - 1}.")
    return rank
