"""What the ranks tell each other."""

import json
from dataclasses import dataclass, field

from rankwise.distributed.check_in import POLLS_A_SECOND

CHECK_INS = "check-ins"  # stands for the group in a wait for a check-in through the store
# A member can be done with one of these while others still wait.
_ROOTED = ("broadcast", "gather", "reduce", "scatter")


def longest_interval(ranks: int) -> float:
    """Seconds between a rank's heartbeats, unless a short timeout calls for more."""
    return max(1.0, ranks / POLLS_A_SECOND)


@dataclass
class Location:
    """Where a rank is in the job. The two counts, where known, expose a rank with a shorter epoch."""

    text: str
    batch: int | None = None  # batches begun in this epoch
    epoch_length: int | None = None


@dataclass
class Wait:
    """The oldest collective or transfer that a rank has launched and that has not ended."""

    group: str  # the same on all members
    label: str  # the group, for people
    operation: str
    number: int = 0  # a collective's place among those of its group, from 1
    peers: list[int] | None = None  # global ranks for a transfer, and None for a collective
    shape: str = ""
    backend: str = "gloo"
    started: bool = False  # the GPU is known to have begun it
    seconds: float = 0
    timeout: float = 0

    @property
    def is_rooted(self) -> bool:
        return self.operation.strip("_").removesuffix("_oop") in _ROOTED


@dataclass
class Heartbeat:
    """A rank's state. Its size does not depend on the size of the job."""

    rank: int
    host: str
    pid: int
    serial: int  # makes each heartbeat differ from the last
    interval: float
    location: Location
    activity: str = ""
    wait: Wait | None = None
    finished: dict[str, int] = field(default_factory=dict)  # collectives ended, for each group that the rank is in
    raised: bool = False  # an exception of its own, which is a cause
    gave_up: bool = False  # torch has failed its wait, which is an effect
    signalled: bool = False
    nccl_has_failed: bool = False  # so torch is about to write its flight recorder to a file
    left: bool = False  # it has stopped its watchdog
    dead: list[int] = field(default_factory=list)  # ranks on this host whose process has ended
    stopped: list[int] = field(default_factory=list)
    age: float = 0  # how long the reader has seen this same heartbeat

    @property
    def is_silent(self) -> bool:
        return self.age > 2 * self.interval + 1

    def encode(self) -> str:
        return json.dumps(self, default=vars, separators=(",", ":"))

    @classmethod
    def decode(cls, raw: bytes | str) -> "Heartbeat":
        heartbeat = cls(**(fields := json.loads(raw)))
        heartbeat.location = Location(**fields["location"])
        heartbeat.wait = fields["wait"] and Wait(**fields["wait"])
        return heartbeat


@dataclass
class Verdict:
    """The decision that the job has failed. The first one posted holds for all ranks."""

    report: str
    speaker: int | None  # None if the store was out of reach, so that each rank decided alone
    culprits: list[int]
    stuck: list[int]  # culprits that may never end by themselves
    frozen: list[int]  # ranks that live, but will not read this
    readers: int  # how many ranks will
    torch_dumps: bool  # torch is writing each rank's flight recorder to a file
