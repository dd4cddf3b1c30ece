"""What the ranks' watchdogs post to each other."""

import json
import time
import uuid
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from rankwise.distributed.rings import internals
from rankwise.distributed.rings.exchange import exchange
from rankwise.watchdog.beats import Beat, Position, Verdict
from rankwise.watchdog.link import Link
from rankwise.watchdog.processes import Process
from rankwise.watchdog.stragglers import Arrivals


class Board:
    """Every rank must build one at the same point. No method blocks for more than a few seconds."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        prefix = f"rankwise-watchdog-{uuid.uuid4().hex}"  # a restarted job may find its old keys
        if self.rank == 0:
            # Reading a key that is not there would block.
            keys = ["alert", "verdict", *(f"beat/{rank}" for rank in range(self.size))]
            internals.default_store(prefix).multi_set(keys, [""] * len(keys))
        cards = exchange("Watchdog.start", [prefix, Process.current()])
        prefix, self.processes = cards[0][0], [Process(*process) for _, process in cards]
        self._clock_origin = self._shared_instant(internals.default_store(prefix))
        self.name, self.link = prefix, Link(prefix)
        self.verdict: Verdict | None = None
        self.host_left = False
        self._alert, self._alert_at = b"", float("-inf")
        self._seen: dict[int, tuple[bytes, Beat, float]] = {}
        self._counted: set[str] = set()

    def _shared_instant(self, store: dist.Store) -> float:
        """This host's clock at a moment that is the same on all ranks, to a millisecond or so."""
        if store.add("ready", 1) == self.size:
            store.set("go", "")
        store.wait(["go"], internals.timeout_of(dist.group.WORLD))
        return time.time()

    @property
    def in_reach(self) -> bool:
        return not (self.link.down or self.host_left or self.link.stalled_for > 2)

    def is_alert(self, now: float) -> bool:
        return now - self._alert_at < 2.5

    def post(self, beat: Beat, now: float, troubled: bool, read_all: bool) -> None:
        """Post this rank's beat and read the news. Rank 0's beat always, as it may take the store with it."""
        ranks = range(self.size) if read_all else range(1)
        values = {f"beat/{self.rank}": beat.encode()}
        if troubled:
            values["alert"], self._alert_at = f"{self.rank} {beat.serial}", now

        def swap(store: Any) -> list[bytes]:
            store.multi_set(list(values), list(values.values()))
            return store.multi_get(["alert", "verdict", *(f"beat/{rank}" for rank in ranks)])

        if self.host_left or (news := self.link.call(swap)) is None:
            return
        alert, verdict, *beats = news
        if alert != self._alert:
            self._alert, self._alert_at = alert, now
        if verdict:
            self.verdict = Verdict(**json.loads(verdict))
        for rank, raw in zip(ranks, beats, strict=True):
            if rank not in self._seen or raw != self._seen[rank][0]:
                theirs = Beat.decode(raw) if raw else Beat(rank, 0, 1, Position("the start"))
                self._seen[rank] = raw, theirs, now
        if self.rank != 0 and self.link.hosted_by_rank_zero and self._seen[0][1].left:
            self.host_left = bool(self.count("out"))

    def beats(self, own: Beat, now: float) -> dict[int, Beat]:
        """All beats as last read; or, with the store out of reach, this rank's and its host's."""
        known: Iterable[int] = self._seen
        if not self.in_reach:
            known = {0} & set(self._seen) if self.link.hosted_by_rank_zero else ()
            if known and self.link.down:
                own = replace(own, dead=[*own.dead, 0])
        beats = {rank: replace(self._seen[rank][1], age=now - self._seen[rank][2]) for rank in known}
        return {**beats, self.rank: own}

    def count(self, name: str) -> int | None:
        """How many ranks have reached a point, this one included, which is counted once."""

        def add(store: dist.Store) -> int:
            first = name not in self._counted
            self._counted.add(name)
            return store.add(name, int(first))

        return None if self.host_left else self.link.call(add)

    def wait_for_count(self, name: str, wanted: int, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (self.count(name) or 0) < wanted and self.in_reach and time.monotonic() < deadline:
            time.sleep(0.005)

    def propose(self, verdict: Verdict) -> None:
        text = json.dumps(vars(verdict))
        if winner := self.link.call(lambda store: store.compare_set("verdict", "", text)):
            self.verdict = Verdict(**json.loads(winner))

    def post_arrivals(self, epoch: int, arrivals: Arrivals) -> None:
        text = json.dumps([epoch, self._clock_origin, arrivals])
        if not self.host_left:
            self.link.call(lambda store: (store.set(f"arrivals/{self.rank}", text), store.add(f"epoch/{epoch}", 1)))

    def arrivals(self, epoch: int) -> list[Arrivals] | None:
        """Every rank's arrivals on one clock, once all have posted theirs for this epoch."""
        if self.link.call(lambda store: store.add(f"epoch/{epoch}", 0)) != self.size:
            return None
        keys = [f"arrivals/{rank}" for rank in range(self.size)]
        posts = [json.loads(raw) for raw in self.link.call(lambda store: store.multi_get(keys)) or ()]
        if {post[0] for post in posts} != {epoch}:
            return None
        origins = {process.host: post[1] for process, post in zip(self.processes, posts, strict=True)}
        return [
            {group: [t - origins[process.host] for t in times] for group, times in post[2].items()}
            for process, post in zip(self.processes, posts, strict=True)
        ]
