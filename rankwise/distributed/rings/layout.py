"""What a ring is, and the checks that turn a user's layout into lists of ranks."""

import operator
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Any, Literal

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
    """

    ranks: list[int] | list[list[int]] | Literal["within_nodes", "across_nodes"] | None = None
    backend: str | None = None
    timeout: timedelta | float | None = None
    interface: str | None = None
    nccl: dict[str, Any] | None = None

    @classmethod
    def within_nodes(cls, **options: Any) -> "Ring":
        """The ranks of each node."""
        return cls("within_nodes", **options)

    @classmethod
    def across_nodes(cls, **options: Any) -> "Ring":
        """The first rank of every node, the second rank of every node, and so on."""
        return cls("across_nodes", **options)


Layout = Mapping[int, Any] | Iterable[tuple[int, Any]]


def parse_layout(layout: Layout | None, world_size: int, taken: Iterable[int] = ()) -> dict[int, Ring]:
    """Check a layout and bring it to one form, so that layouts that mean the same compare equal."""
    try:
        entries = list(layout.items()) if isinstance(layout, Mapping) else [(k, v) for k, v in layout or ()]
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
    left_out = [rank for rank in range(world_size) if group_holding(rank, groups[ring_id]) is None]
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


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 0, 2, 4-63"."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 3 else ", ".join(map(str, run)) for run in runs]
    return f"rank{'s' if len(ordered) > 1 else ''} {', '.join(parts)}"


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
        _parse_ranks(ring.ranks, world_size),
        ring.backend.lower() if ring.backend else None,
        _parse_timeout(ring.timeout),
        ring.interface,
        dict(sorted(ring.nccl.items())) if ring.nccl else None,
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
    groups = [[_parse_rank(rank, world_size) for rank in group] for group in (listed if nested else [listed])]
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
