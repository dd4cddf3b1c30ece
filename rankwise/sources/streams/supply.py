"""One rank's examples from one dataset, on their way from its lanes into buffers.

Examples are first staged. When the ranks have seen what each has staged, they commit some to a buffer, and the rest
go back to their lanes. So the lanes' cursors at a commit are all that a checkpoint needs.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rankwise.planning.arrays import Bools
from rankwise.sources.contents import FINGERPRINTS
from rankwise.sources.streams.cursors import Cursor, Item, LaneSpec, Span, checksum_of
from rankwise.sources.streams.exchange import NotRepeatedError, StreamError
from rankwise.sources.streams.overlap import Sample
from rankwise.sources.streams.reading_pool import Readers
from rankwise.state.bitmaps import decode_bits, encode_bits


@dataclass(frozen=True)
class SupplyState:
    """Where one dataset stands, on all ranks."""

    epoch: int | None  # that its present pass was shuffled for; None for a pass that is yet to begin
    spans: Sequence[Sequence[Span]]  # of each rank that reads a part of its own
    started: Bools | None = None  # for each shard


class Lane:
    """Takes a lane's examples one at a time."""

    def __init__(self, spec: LaneSpec, readers: Readers, *, worker: int | None) -> None:
        self.cursor = cursor = spec.cursor
        self.staged: list[Item] = []
        self.sample = Sample()  # of the examples that it has given to buffers
        self.has_hit_end = cursor.ended
        self._readers = readers
        self._connection = None if cursor.ended else readers.open(spec, worker=worker)
        self._ready: deque[Item] = deque()
        self._received = cursor.read
        self._states: deque[tuple[int, Any]] = deque()
        self._final_state = cursor.state if cursor.ended else None
        self._error: str | None = None
        self._trained = None if cursor.trained is None else decode_bits(cursor.trained, cursor.until - cursor.read)
        self._trained_from = cursor.read

    def take(self) -> Item | None:
        """Stages the next example, or gives None at the lane's end."""
        while not self._ready:
            if self._error is not None:
                raise StreamError(self._error)
            if self._connection is None:
                self.has_hit_end = True
                return None
            self._receive()
        item = self._ready.popleft()
        self.staged.append(item)
        return item

    def commit(self, count: int) -> tuple[Span, list[Item]]:
        """Moves the cursor past the first `count` staged examples, and puts the others back."""
        taken, rest, self.staged = self.staged[:count], self.staged[count:], []
        self._ready.extendleft(reversed(rest))
        self.has_hit_end &= not rest
        span = Span(self.cursor, len(taken), checksum_of(taken), ends=self.has_hit_end)
        cursor = replace(self.cursor, read=self.cursor.read + len(taken), ended=span.ends)
        if taken:
            cursor = replace(cursor, last=taken[-1].fingerprint)
        while self._states and self._states[0][0] <= cursor.read:
            state_read, state = self._states.popleft()
            cursor = replace(cursor, state=state, state_read=state_read)
        if span.ends:
            cursor = replace(cursor, state=self._final_state)
        self.cursor = self._after_reading_again(cursor, taken)
        return span, taken

    def close(self) -> None:
        if self._connection is not None:
            self._readers.drop(self._connection)

    def _receive(self) -> None:
        assert self._connection is not None
        chunk = self._readers.next_chunk(self._connection)
        if self.cursor.opening is None and chunk.opening is not None:
            self.cursor = replace(self.cursor, opening=chunk.opening)
        if not chunk.repeats_itself:
            raise NotRepeatedError(self.cursor.shard)
        self._ready.extend(chunk.items if self._trained is None else map(self._unless_trained, chunk.items))
        self._received += len(chunk.items)
        if chunk.ended:
            self._connection, self._final_state, self._error = None, chunk.state, chunk.error
        elif chunk.state is not None:
            self._states.append((self._received, chunk.state))

    def _unless_trained(self, item: Item) -> Item:
        assert self._trained is not None
        place = item.position - self._trained_from
        is_trained = place < len(self._trained) and self._trained[place]
        return item._replace(example=None, size=0, examples=0, problem=None) if is_trained else item

    def _after_reading_again(self, cursor: Cursor, taken: list[Item]) -> Cursor:
        """Checks off the examples that were in a buffer before a resume on other ranks."""
        if self._trained is None:
            return cursor
        owed = (cursor.owed - checksum_of([item for item in taken if item.position < cursor.until])) % FINGERPRINTS
        if cursor.read < cursor.until and not cursor.ended:
            return replace(cursor, owed=owed, trained=encode_bits(self._trained[cursor.read - self._trained_from :]))
        if owed:
            raise NotRepeatedError(cursor.shard)
        self._trained = None
        return replace(cursor, until=0, owed=0, trained=None)


class Supply(ABC):
    """Stages examples from some lanes in turn, in an order that depends only on their cursors."""

    def __init__(self, spec: LaneSpec, readers: Readers) -> None:
        self.spec = spec  # what all of its lanes have in common
        self.lanes: list[Lane] = []
        self.started: Bools | None = None  # for each shard
        self.staged: list[Item] = []
        self.is_exhausted = False  # this rank has nothing more to stage for the present buffer
        self._readers = readers
        self._staged_from: list[Lane] = []
        self._staged_count = 0  # without those that are bad or trained already
        self._staged_bytes = 0
        self._rotation: deque[Lane] = deque()
        self._run = spec.block  # how many examples a lane gives before the next has its turn

    @abstractmethod
    def start(self, state: SupplyState | None) -> None:
        """Opens the lanes at the state's cursors, or at their beginning."""

    @abstractmethod
    def next_pass(self, epoch: int, dataset_epoch: int | None) -> None:
        """Starts the dataset over, when all ranks have read it to its end."""

    @abstractmethod
    def advance(self, spans: Sequence[Sequence[Span]]) -> SupplyState:
        """Takes all ranks' spans of a commit, and gives the state that leads back to that buffer."""

    @property
    @abstractmethod
    def readers_left(self) -> int:
        """How many ranks still have something to read, as of the last commit."""

    @property
    def has_more(self) -> bool:
        """Whether this rank has something to read."""
        return any(not lane.cursor.ended for lane in self.lanes)

    def stage(self, count: float, size: float) -> None:
        """Reads until it holds `count` examples or `size` bytes, or has no more."""
        rotation = self._rotation
        while self._staged_count < count and self._staged_bytes < size:
            if not rotation:
                self.is_exhausted = True
                return
            lane = rotation[0]
            item = lane.take()
            if item is None:
                rotation.popleft()
                self._open_more()
                continue
            self._note(lane, item)
            if (item.position + 1) % self._run == 0:
                rotation.rotate(-1)

    def stage_again(self, spans: Sequence[Span]) -> None:
        """Stages what the lanes gave to a saved buffer. It may be less, if the data has changed."""
        wanted = {id(lane): span for lane, span in zip(self.lanes, spans, strict=True)}
        rotation = deque(self._in_turn_order())
        while rotation:
            lane = rotation[0]
            span = wanted[id(lane)]
            # A lane that ended in the buffer is asked once more, to see that it still ends there.
            item = lane.take() if len(lane.staged) < span.taken + span.ends else None
            if item is None:
                rotation.popleft()
                continue
            self._note(lane, item)
            if (item.position + 1) % self._run == 0:
                rotation.rotate(-1)

    def commit(self, count: int) -> tuple[list[Span], list[Item]]:
        """Gives the first `count` staged examples to a buffer, with each lane's span."""
        items = self.staged[:count]
        counts = dict.fromkeys(map(id, self.lanes), 0)
        for lane in self._staged_from[:count]:
            counts[id(lane)] += 1
        self._clear_stage()
        committed = [lane.commit(counts[id(lane)]) for lane in self.lanes]
        return [span for span, _ in committed], self._in_buffer_order(items, [taken for _, taken in committed])

    def close_lanes(self) -> None:
        for lane in self.lanes:
            lane.close()
        self.lanes = []
        self._clear_stage()

    def _clear_stage(self) -> None:
        self.staged, self._staged_from = [], []
        self._staged_count = self._staged_bytes = 0
        self.is_exhausted = False

    def _note(self, lane: Lane, item: Item) -> None:
        self.staged.append(item)
        self._staged_from.append(lane)
        self._staged_count += item.examples > 0
        self._staged_bytes += item.size

    def _restart_rotation(self) -> None:
        self._rotation = deque(self._in_turn_order())

    def _in_turn_order(self) -> list[Lane]:
        return [lane for lane in self.lanes if not lane.cursor.ended]

    @abstractmethod
    def _in_buffer_order(self, items: list[Item], by_lane: list[list[Item]]) -> list[Item]:
        """Is given the committed items in the order of staging, and the same by lane."""

    def _open_more(self) -> None:  # noqa: B027
        """Is called when a lane has ended."""


class WorkerSupply(Supply):
    """A dataset with one lane for each worker. `keeps_state` says that a worker's copy of it outlives a pass."""

    def __init__(self, spec: LaneSpec, readers: Readers, *, keeps_state: bool) -> None:
        super().__init__(spec, readers)
        self._keeps_state = keeps_state
        self._readers_left = spec.replicas

    def start(self, state: SupplyState | None) -> None:
        spans = [Span(Cursor())] * self.spec.workers if state is None else state.spans[self.spec.rank]
        self._open([span.start for span in spans])
        if state is not None:
            self._readers_left = sum(not all(span.start.ended for span in own) for own in state.spans)

    def next_pass(self, epoch: int, dataset_epoch: int | None) -> None:
        self.spec = replace(self.spec, epoch=epoch, dataset_epoch=dataset_epoch)
        self._open([Cursor(opening=opening) for opening in self.final_states()])

    def final_states(self) -> list[Any]:
        """The states in which a whole pass has left the dataset, as the next pass will find it."""
        cursors = [lane.cursor for lane in self.lanes]
        has_state = [self._keeps_state and cursor.opening is not None and bool(cursor.state) for cursor in cursors]
        return [cursor.state.get("dataset") if has else None for cursor, has in zip(cursors, has_state, strict=True)]

    def opening_states(self) -> list[Any]:
        """The states to which the dataset must be put back, to begin this pass again."""
        return [lane.cursor.opening if self._keeps_state else None for lane in self.lanes]

    def samples(self) -> list[Sample]:
        return [lane.sample for lane in self.lanes]

    def _in_buffer_order(self, items: list[Item], by_lane: list[list[Item]]) -> list[Item]:
        if self.spec.replicas * self.spec.workers > 1:
            for lane, taken in zip(self.lanes, by_lane, strict=True):
                lane.sample = lane.sample.plus(taken)
        return items

    def advance(self, spans: Sequence[Sequence[Span]]) -> SupplyState:
        self._readers_left = sum(not all(span.ends for span in own) for own in spans)
        self._restart_rotation()
        return SupplyState(self.spec.epoch, spans)

    @property
    def readers_left(self) -> int:
        return self._readers_left

    def _open(self, cursors: list[Cursor]) -> None:
        self.close_lanes()
        self._readers_left = self.spec.replicas
        for worker, cursor in enumerate(cursors):
            spec = replace(self.spec, cursor=cursor, worker=worker)
            self.lanes.append(Lane(spec, self._readers, worker=worker))
        self._restart_rotation()

    def _in_turn_order(self) -> list[Lane]:
        return sorted(super()._in_turn_order(), key=lambda lane: lane.cursor.read // self._run)
