"""Ranks compare settings through the job's store, which works where a collective would hang or mislead."""

import contextlib
import itertools
import json
import weakref
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from rankwise.distributed.rings import internals
from rankwise.distributed.rings.layout import RingLayoutError, name_ranks

_calls: "weakref.WeakKeyDictionary[Any, dict[str, Iterator[int]]]" = weakref.WeakKeyDictionary()


def require_world(caller: str) -> dist.ProcessGroup:
    if not dist.is_initialized() or dist.group.WORLD is None:
        raise RuntimeError(
            f"{caller} needs the job's process group, and none has started. Call it after "
            "init_process_group(), Accelerator() or fabric.launch(), in a job of several processes."
        )
    return dist.group.WORLD


def exchange(caller: str, value: Any) -> list[Any]:
    """Every rank's JSON value, by rank. Every rank must call; the ones that do not are named."""
    world = require_world(caller)
    call = next(_calls.setdefault(world, {}).setdefault(caller, itertools.count()))
    store = internals.default_store(f"rankwise/{caller}/{call}")
    keys = [str(rank) for rank in range(world.size())]
    timeout = internals.timeout_of(world)
    store.set(keys[world.rank()], json.dumps(value))
    try:
        store.wait(keys, timeout)
    except RuntimeError:
        if missing := [int(key) for key in keys if not store.check([key])]:
            raise dist.DistStoreError(
                f"{name_ranks(missing)} did not call {caller} within {timeout.total_seconds():g} s. "
                "Every rank must call it, at the same point in the program."
            ) from None
    values = [json.loads(raw) for raw in store.multi_get(keys)]
    if store.add("readers", 1) == world.size():
        store.set("read", "")
    if world.rank() == 0:
        # Rank 0 may host the store, so it must not raise and exit before the others have read. It then
        # clears up, since torchrun hands the same store to a restarted job.
        with contextlib.suppress(RuntimeError):
            store.wait(["read"], min(timeout, timedelta(seconds=30)))
        for key in [*keys, "readers", "read"]:
            store.delete_key(key)
    return values


def agree(caller: str, settings: Mapping[str, str], problem: str | None, extra: Any = None) -> list[Any]:
    """Raise on every rank if one has a problem or settings differ; else return every rank's `extra`."""
    all_settings, problems, extras = zip(*exchange(caller, [settings, problem, extra]), strict=True)
    lines = [f"{text} (on {name_ranks(ranks)})" for text, ranks in _holders(problems).items() if text]
    if lines:
        raise RingLayoutError("\n".join(lines))
    for name in dict.fromkeys(name for theirs in all_settings for name in theirs):
        holders = _holders([theirs.get(name, "not declared") for theirs in all_settings])
        if len(holders) > 1:
            views = "; ".join(f"{name_ranks(ranks)}: {text}" for text, ranks in holders.items())
            lines.append(f"The ranks differ on {name}. {views}.")
    if lines:
        remedy = "That would hang or give wrong sums. Give every rank the same, whole layout and options."
        raise RingLayoutError("\n".join([*lines, remedy]))
    return list(extras)


def _holders(values: Sequence[str | None]) -> dict[str | None, list[int]]:
    holders: dict[str | None, list[int]] = {}
    for rank, value in enumerate(values):
        holders.setdefault(value, []).append(rank)
    return holders
