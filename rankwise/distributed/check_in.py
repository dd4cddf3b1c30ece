"""Ranks meet through the job's store, which works where a collective would hang or mislead.

Every rank posts a value. Rank 0 reads them all and posts an answer, which the others read. So the store's
work grows with the number of ranks, and not with its square.
"""

import json
import os
import time
import uuid
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch.distributed as dist

from rankwise.distributed import internals
from rankwise.distributed.messages import name_ranks

# From all ranks' values to an answer for each audience. An audience is a name that some ranks share.
Decide = Callable[[list[Any]], Mapping[str, Any]]
EVERYONE = "everyone"

POLLS_A_SECOND = 4096  # what all ranks together may ask of the store, which serves some 30,000
_ANSWER_SECONDS = 30.0  # for rank 0 to answer, and for the others to read that
_ANSWERED = "answered"


class PendingCheckIn(NamedTuple):
    caller: str
    timeout: float


@dataclass
class CheckIns:
    """This rank's check-ins in one world. The watchdog reads it, to see who keeps the others waiting."""

    calls: Counter[str] = field(default_factory=Counter)
    finished: int = 0
    pending: PendingCheckIn | None = None


_by_world: "weakref.WeakKeyDictionary[dist.ProcessGroup, CheckIns]" = weakref.WeakKeyDictionary()


def check_ins_of(world: dist.ProcessGroup) -> CheckIns:
    return _by_world.setdefault(world, CheckIns())


def require_world(caller: str) -> dist.ProcessGroup:
    """The job's process group, or an error that tells `caller`'s user to start one."""
    if not dist.is_initialized() or dist.group.WORLD is None:
        raise RuntimeError(
            f"{caller} needs the job's process group, and none has started. Call it after "
            "init_process_group(), Accelerator() or fabric.launch(), in a job of several processes."
        )
    internals.check_private_names()
    return dist.group.WORLD


def is_hosted_by_rank_zero(store: Any) -> bool:
    """Whether the store goes when rank 0's process does."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return isinstance(store, dist.TCPStore) and not _is_hosted_by_torchrun()


def _is_hosted_by_torchrun() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def clear_store_for_restart() -> None:
    """Deletes the addresses that this job's groups have posted. Call it on one rank, while no group is connecting.

    torchrun hands the same store to the restarted job. A rank that starts sooner than its peer would read the dead
    peer's address there, and hang or fail.
    """
    if not (dist.is_initialized() and _is_hosted_by_torchrun()):
        return
    store = internals.default_store()
    for key in store.list_keys() if hasattr(store, "list_keys") else []:  # torch 2.8 cannot list them
        if not key.startswith("rankwise"):  # ours are still in use, and have new names in each run
            store.delete_key(key)


def check_in(caller: str, value: Any, decide: Decide, *, audience: str = EVERYONE) -> Any:
    """Post a JSON value and return rank 0's answer. Every rank must call.

    Ranks that have not called by the job's timeout are named in a `DistStoreError` on those that have.
    """
    world = require_world(caller)
    check_ins = check_ins_of(world)
    check_ins.calls[caller] += 1
    store = dist.PrefixStore(f"rankwise/{caller}/{check_ins.calls[caller]}", internals.default_store())
    timeout = internals.timeout_of(world).total_seconds()
    check_ins.pending = PendingCheckIn(caller, timeout)
    try:
        answer = Meeting(store, world.rank(), world.size(), caller, timeout).attend(value, decide, audience)
    finally:
        check_ins.pending = None
    check_ins.finished += 1
    return answer


def unique_name(caller: str) -> str:
    """A name that is the same on all ranks, and that no earlier run on this store had. Every rank must call."""
    return check_in(caller, None, lambda _: {EVERYONE: f"rankwise-{uuid.uuid4().hex}"})


@dataclass
class Meeting:
    """One rank's side of one check-in.

    torchrun hands the same store to a restarted job, so keys of a meeting that broke off may still be there.
    Rank 0 therefore opens each meeting with a fresh token, under which everything else is posted.
    """

    store: Any
    rank: int
    size: int
    caller: str
    timeout: float

    def attend(self, value: Any, decide: Decide, audience: str = EVERYONE) -> Any:
        # Polling, unlike the store's own `wait`, lets signal handlers run and other threads use the client.
        steps = self.steps(value, decide, audience)
        shortest_pause = 0.002 if self.rank == 0 else max(0.002, self.size / POLLS_A_SECOND)
        began = time.monotonic()
        try:
            while True:
                next(steps)
                waited = time.monotonic() - began
                time.sleep(max(shortest_pause, min(0.1, waited / 10)))
        except StopIteration as end:
            return end.value

    def steps(self, value: Any, decide: Decide, audience: str = EVERYONE) -> Generator[None, None, Any]:
        """Yields whenever this rank has to wait for another, and returns the answer."""
        return self._lead(value, decide, audience) if self.rank == 0 else self._follow(value, audience)

    def _lead(self, value: Any, decide: Decide, audience: str) -> Generator[None, None, Any]:
        token = uuid.uuid4().hex
        keys = {rank: f"{token}/value/{rank}" for rank in range(1, self.size)}
        self.store.set("state", token)
        all_came = yield from self._count_up_to(f"{token}/posted", len(keys), self.timeout)
        missing = [] if all_came else [rank for rank, key in keys.items() if not self.store.check([key])]
        answers: Mapping[str, Any] = {}
        if not missing:
            posted = self.store.multi_get(list(keys.values())) if keys else []
            answers = decide([json.loads(json.dumps(value)), *map(json.loads, posted)])
        answer_keys = [f"{token}/answer/{name}" for name in answers]
        for key, answer in zip(answer_keys, answers.values(), strict=True):
            self.store.set(key, zlib.compress(json.dumps(answer).encode()))
        self.store.set("state", f"{token}:{name_ranks(missing) if missing else _ANSWERED}")

        # Rank 0 may host the store, so it must not raise and exit before the others have read.
        yield from self._count_up_to(f"{token}/read", len(keys) - len(missing), _ANSWER_SECONDS)
        if missing:
            raise self._absence(name_ranks(missing))
        for key in ["state", f"{token}/posted", f"{token}/read", *answer_keys]:
            self.store.delete_key(key)
        return json.loads(json.dumps(answers[audience]))

    def _follow(self, value: Any, audience: str) -> Generator[None, None, Any]:
        posted_under = None
        deadline = time.monotonic() + self.timeout
        while True:
            state = self.store.compare_set("state", "", "").decode()  # a read that does not block
            token, _, outcome = state.partition(":")
            if outcome and token == posted_under:
                break
            if token and not outcome and token != posted_under:
                self.store.set(f"{token}/value/{self.rank}", json.dumps(value))
                self.store.add(f"{token}/posted", 1)
                posted_under = token
                deadline = time.monotonic() + self.timeout + _ANSWER_SECONDS  # rank 0 keeps the time now
            if time.monotonic() > deadline:
                raise self._absence("rank 0")
            yield
        answer = self.store.get(f"{token}/answer/{audience}") if outcome == _ANSWERED else None
        self.store.delete_key(f"{token}/value/{self.rank}")
        self.store.add(f"{token}/read", 1)
        if answer is None:
            raise self._absence(outcome)
        return json.loads(zlib.decompress(answer))

    def _count_up_to(self, key: str, wanted: int, seconds: float) -> Generator[None, None, bool]:
        deadline = time.monotonic() + seconds
        while self.store.add(key, 0) < wanted:
            if time.monotonic() > deadline:
                return False
            yield
        return True

    def _absence(self, who: str) -> Exception:
        return dist.DistStoreError(
            f"{who} did not call {self.caller} within {self.timeout:g} s. "
            "Every rank must call it, at the same point in the program."
        )
