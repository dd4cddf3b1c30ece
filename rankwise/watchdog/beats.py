"""What a rank tells the others about itself."""

import json
from dataclasses import dataclass, field


@dataclass
class Position:
    """Where a rank is in the job. The two counts, where known, expose a rank with a shorter epoch."""

    text: str
    batch: int | None = None  # batches begun in this epoch
    epoch_length: int | None = None


@dataclass
class Wait:
    """A collective that a rank has launched and that has not ended."""

    group: str  # the same on all members
    label: str
    members: list[int]
    operation: str
    seconds: float
    timeout: float
    raises: bool = True  # at the timeout the call itself raises, as on gloo; NCCL's would block for ever

    @property
    def overdue(self) -> bool:
        return not self.raises and self.seconds >= self.timeout


@dataclass
class Beat:
    rank: int
    serial: int
    interval: float
    position: Position
    activity: str = ""
    stack: str = ""
    waits: list[Wait] = field(default_factory=list)
    error: str = ""  # a traceback
    lost: bool = False  # the error is a failed collective: an effect, not a cause
    signalled: bool = False
    left: bool = False
    dead: list[int] = field(default_factory=list)  # ranks on this host whose process has ended
    stopped: list[int] = field(default_factory=list)
    age: float = 0  # how long the reader has seen this same beat

    @property
    def silent(self) -> bool:
        return self.age > 2 * self.interval + 1

    def encode(self) -> str:
        return json.dumps(self, default=vars)

    @classmethod
    def decode(cls, raw: bytes) -> "Beat":
        values = json.loads(raw)
        position, waits = Position(**values.pop("position")), [Wait(**wait) for wait in values.pop("waits")]
        return cls(**values, position=position, waits=waits)


@dataclass
class Verdict:
    """The decision that the job has failed. The first one posted holds for all ranks."""

    report: str
    speaker: int | None  # None if the store was out of reach, so that each rank decided alone
    culprits: list[int]
    absent: list[int]  # ranks that will not read this
    stuck: list[int]  # ranks that may never end by themselves
