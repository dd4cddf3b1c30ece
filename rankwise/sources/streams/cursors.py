"""Places in a stream. A lane is one run of examples that is read in order: a worker's part, or a shard."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from rankwise.sources.contents import FINGERPRINTS
from rankwise.state.position import BadExample


@dataclass(frozen=True)
class Cursor:
    """How far one lane has gone into buffers."""

    read: int = 0
    ended: bool = False
    last: int | None = None  # the fingerprint of the example before `read`
    shard: int | None = None

    # Where a resume on other ranks has broken up a buffer, a shard's examples from `read` to `until` are read again.
    until: int = 0
    trained: str | None = None  # a bitmap of those that are trained already
    owed: int = 0  # the checksum that they must give

    # The dataset's own states, if it has any.
    opening: Any = None  # before the lane's first example
    state: Any = None  # after `state_read` examples, with its iterator's; once the lane has ended, at the end
    state_read: int = 0


@dataclass(frozen=True)
class Span:
    """The examples that one lane gave to one buffer."""

    start: Cursor
    taken: int = 0
    checksum: int = 0
    ends: bool = False


@dataclass(frozen=True)
class LaneSpec:
    """What a worker needs to read a lane."""

    stream: int  # which of the source's datasets
    cursor: Cursor
    seed: int  # the ranks' shared one
    seed_rank: int  # stands for the rank in seeds: 0 where all ranks must draw alike
    epoch: int  # as it goes into seeds
    dataset_epoch: int | None  # for the dataset's `set_epoch`; None leaves the dataset's epoch alone
    block: int  # examples that are read at once, after seeding the random streams
    chunk_bytes: int  # a block is handed over in several chunks where it is larger than this
    rank: int = 0
    replicas: int = 1
    worker: int = 0
    workers: int = 1
    is_released: bool = False  # the epoch began under format version 1, and is read as that release read it

    def seed_key(self, position: int) -> tuple[int, ...]:
        """Seeds the block that begins at `position`. A shard's seeds do not depend on who reads it."""
        part = self.worker if self.cursor.shard is None else self.cursor.shard
        key = self.seed, self.seed_rank, self.epoch, part, position
        return (*key, self.stream) if self.stream else key


class Item(NamedTuple):
    """An example with what is known of it. For pre-bucketed data it is a whole batch."""

    example: Any
    length: Any
    fingerprint: int
    size: int  # in bytes
    key: Any  # sorts into dataset order
    position: int  # in its lane
    examples: int  # that are to be trained: 0 if it is bad or trained already
    problem: BadExample | None = None


def checksum_of(items: list[Item]) -> int:
    """Stands for these examples at these positions. The checksums of a lane's spans add up."""
    return sum(item.fingerprint * (2 * item.position + 1) for item in items) % FINGERPRINTS
