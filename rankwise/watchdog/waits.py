"""Which collectives this rank is waiting in. Read from torch's records, so a step pays nothing."""

import contextlib
import time
from dataclasses import replace
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from rankwise.distributed.rings import internals
from rankwise.watchdog.beats import Wait

_UNUSED_TAG = 0x7FFF5257


class WaitFinder:
    def __init__(self) -> None:
        self._since: dict[Any, float] = {}
        self._confirmed: dict[Any, Wait | None] = {}

    def find(self, now: float, patience: float, frame: FrameType | None) -> list[Wait]:
        """The waits that have lasted `patience` seconds or more, one for each group."""
        # A counter that trails is only a hint, since gloo's threads can finish out of order. The
        # records settle it, and cost enough to be read only once for each such stall.
        counters = internals.collective_counters()
        keys: list[Any] = [(key, done) for key, (launched, done) in counters.items() if launched != done]
        transfer = internals.blocking_transfer(frame) if frame else None
        self._since = {key: self._since.get(key, now) for key in [*keys, transfer] if key}
        stalls = {key: counters[key[0]] for key in keys if now - self._since[key] >= patience}
        self._confirmed = {k: wait for k, wait in self._confirmed.items() if stalls.get(k[0]) == k[1]}
        if unread := [stall for stall in stalls.items() if stall not in self._confirmed]:
            oldest = {r["counter"]: r for r in reversed(internals.recent_collectives()) if r["pending"]}
            for key, counts in unread:
                self._confirmed[key, counts] = _recorded_wait(oldest.get(key[0]), now - self._since[key])
        waits = [
            replace(wait, seconds=wait.seconds + now - self._since[key])
            for (key, _), wait in self._confirmed.items()
            if wait
        ]
        if transfer and now - self._since[transfer] >= patience:
            waits.append(_transfer_wait(*transfer[:3], now - self._since[transfer]))
        return waits


def shortest_timeout() -> float:
    timeouts = map(internals.timeout_of, internals.open_groups())
    return min(timeouts, default=dist.default_pg_timeout).total_seconds()


def interrupt(wait: Wait) -> None:
    """Make a thread that is blocked on a gloo group raise. The group is unusable afterwards.

    Neither `abort` nor `shutdown` does that, but a receive that times out closes the group's connections.
    """
    group: Any = _group_named(wait.group.partition("/")[0])
    if group is not None and "gloo" in dist.get_backend_config(group):
        for peer in set(range(group.size())) - {group.rank()}:
            with contextlib.suppress(RuntimeError):
                group.recv([torch.zeros(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=10))


def _group_named(name: str) -> dist.ProcessGroup | None:
    return next((group for group in internals.open_groups() if group.group_name == name), None)


def _label(group: dist.ProcessGroup) -> str:
    if group is dist.group.WORLD:
        return "ring 0 (the world)"
    return f"process group {group.group_name}" if group.group_desc == "undefined" else group.group_desc


def _recorded_wait(record: dict[str, Any] | None, seen_for: float) -> Wait | None:
    """The wait, with as its seconds those that passed before it was first seen."""
    if record is None or (group := _group_named(record["group"])) is None:
        return None
    sizes = record["sizes"]
    shape = f" of {sizes[0]}" if len(sizes) == 1 and sizes[0] else ""
    members = dist.get_process_group_ranks(group)
    # At most one beat, whatever the wall clock has done since.
    unseen = min(1.0, max(0.0, time.time() - record["launched_at"] - seen_for))
    operation, raises = record["operation"] + shape, record["counter"][0] == "gloo"
    return Wait(record["group"], _label(group), members, operation, unseen, record["timeout"], raises)


def _transfer_wait(operation: str, group: dist.ProcessGroup, peer: int | None, seconds: float) -> Wait:
    rank = dist.get_rank()
    members = dist.get_process_group_ranks(group) if peer is None else [rank, peer]
    # A key of its own: a peer that waits on the same group has not thereby joined this transfer.
    key = f"{group.group_name}/{rank}"
    return Wait(key, _label(group), members, operation, seconds, internals.timeout_of(group).total_seconds())
