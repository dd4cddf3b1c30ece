"""What the ranks' watchdogs post to each other, in the job's store.

A rank writes and reads a few short keys for each heartbeat. Only one rank at a time, the judge, reads all
heartbeats, so the traffic grows with the number of ranks and not with its square.
"""

import json
import time
import zlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from rankwise.watchdog.heartbeats import Heartbeat, Verdict, longest_interval
from rankwise.watchdog.link import Link

_SHARED_KEYS = ["judge", "verdict"]


class Board:
    """One rank's view of the store. No method blocks for more than a few seconds."""

    def __init__(self, link: Link, rank: int, size: int) -> None:
        self.link, self.rank, self.size = link, rank, size
        self.verdict: Verdict | None = None
        self.is_judge = False
        self.host_left = False
        self._judge_entry = ""
        self._judge_seen_at = float("-inf")
        self._seen: dict[int, tuple[bytes, Heartbeat, float]] = {}
        self._counted: set[str] = set()
        self._posted_trace = ""

    def create_keys(self, store: Any, first: Heartbeat) -> None:
        """All ranks must have done this before any posts, because reading a missing key would block."""
        values = dict.fromkeys(_SHARED_KEYS if self.rank == 0 else [], "")
        values |= {f"heartbeat/{self.rank}": first.encode(), f"trace/{self.rank}": "", f"notice/{self.rank}": ""}
        store.multi_set(list(values), list(values.values()))

    def note_host(self, store: Any) -> None:
        """Read rank 0's first heartbeat, so that it can be named even if it takes the store away at once."""
        self._note_heartbeats([0], [store.get("heartbeat/0")], now=0)

    @property
    def in_reach(self) -> bool:
        return not (self.link.down or self.host_left or self.link.is_stalled)

    def is_alert(self, now: float) -> bool:
        """Whether some rank is acting as the judge."""
        return bool(self._judge_entry) and now - self._judge_seen_at < 2.5 * longest_interval(self.size)

    def post(self, heartbeat: Heartbeat, trace: str, now: float) -> str:
        """Post this rank's heartbeat and read the news. Returns the latest notice for this rank to print."""
        values = {f"heartbeat/{self.rank}": heartbeat.encode()}
        if trace and trace != self._posted_trace:
            values[f"trace/{self.rank}"] = trace
        # Rank 0's heartbeat is always read, as it may take the store with it.
        keys = ["judge", "heartbeat/0", f"notice/{self.rank}"] + ([] if self.verdict else ["verdict"])

        def swap(store: Any) -> list[bytes]:
            store.multi_set(list(values), list(values.values()))
            return store.multi_get(keys)

        news = None if self.host_left else self.link.call(swap)
        if news is None:
            return ""
        self._posted_trace = trace or self._posted_trace
        judge_entry, first_heartbeat, notice, *verdict = news
        self._note_judge(judge_entry.decode(), now)
        self._note_heartbeats([0], [first_heartbeat], now)
        if any(verdict):
            self.verdict = _decode_verdict(verdict[0])
        if self.rank != 0 and self.link.hosted_by_rank_zero and self._seen[0][1].left:
            self.host_left = bool(self.count("out"))
        return notice.decode()

    def offer_to_judge(self, serial: int, now: float, *, troubled: bool) -> None:
        """A rank in trouble becomes the judge if there is none, and stays it until its trouble is over."""
        wanted = self.is_judge or (troubled and not self.is_alert(now))
        if not wanted or self.host_left:
            return
        entry = f"{self.rank} {serial}" if troubled else ""
        winner = self.link.call(lambda store: store.compare_set("judge", self._judge_entry, entry))
        if winner is not None:
            self._note_judge(winner.decode(), now)

    def read_heartbeats(self, own: Heartbeat, now: float) -> dict[int, Heartbeat] | None:
        """Every rank's, or None if the store is slow. With the store out of reach, this rank's and its host's."""
        known: Iterable[int] = range(self.size)
        if self.in_reach:
            raws = self.link.call(lambda store: store.multi_get([f"heartbeat/{rank}" for rank in known]))
            if raws is None:
                return None
            self._note_heartbeats(known, raws, now)
        else:
            known = {0} & set(self._seen) if self.link.hosted_by_rank_zero else ()
            if known and self.link.down:
                own = replace(own, dead=[*own.dead, 0])
        heartbeats = {}
        for rank in known:
            _, heartbeat, seen_at = self._seen[rank]
            heartbeat.age = now - seen_at
            heartbeats[rank] = heartbeat
        return {**heartbeats, self.rank: own}

    def read_trace(self, rank: int) -> str:
        raw = self.link.call(lambda store: store.get(f"trace/{rank}")) if self.in_reach else None
        return raw.decode() if raw else ""

    def send_notice(self, rank: int, text: str) -> None:
        self.link.call(lambda store: store.set(f"notice/{rank}", text))

    def propose(self, verdict: Verdict) -> None:
        packed = zlib.compress(json.dumps(vars(verdict)).encode()).hex()  # every rank will read it
        if winner := self.link.call(lambda store: store.compare_set("verdict", "", packed)):
            self.verdict = _decode_verdict(winner)

    def count(self, name: str) -> int | None:
        """How many ranks have reached a point, this one included, which is counted once."""

        def add(store: Any) -> int:
            first = name not in self._counted
            self._counted.add(name)
            return store.add(name, int(first))

        return None if self.host_left else self.link.call(add)

    def wait_for_count(self, name: str, wanted: int, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (self.count(name) or 0) < wanted and self.in_reach and time.monotonic() < deadline:
            time.sleep(max(0.01, self.size / 8192))

    def _note_judge(self, entry: str, now: float) -> None:
        if entry != self._judge_entry:
            self._judge_entry, self._judge_seen_at = entry, now
        self.is_judge = entry.startswith(f"{self.rank} ")

    def _note_heartbeats(self, ranks: Iterable[int], raws: list[bytes], now: float) -> None:
        for rank, raw in zip(ranks, raws, strict=True):
            if rank not in self._seen or raw != self._seen[rank][0]:
                self._seen[rank] = raw, Heartbeat.decode(raw), now


def _decode_verdict(raw: bytes) -> Verdict:
    return Verdict(**json.loads(zlib.decompress(bytes.fromhex(raw.decode()))))
