"""Deals shards to ranks, and keeps progress by shard."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from rankwise.planning.arrays import Bools
from rankwise.planning.seeds import shared_stream
from rankwise.sources.streams.cursors import Cursor, Item, LaneSpec, Span
from rankwise.sources.streams.reading_pool import Readers
from rankwise.sources.streams.supply import Lane, Supply, SupplyState
from rankwise.state.bitmaps import decode_bits, encode_bits


class ShardSupply(Supply):
    """Reads `width` shards side by side. The unstarted ones are dealt anew for each buffer, to whoever needs them."""

    def __init__(self, spec: LaneSpec, readers: Readers, *, shards: int, width: int, shuffle: bool) -> None:
        super().__init__(spec, readers)
        self._run = 1
        self._width = width
        self._shuffle = shuffle
        self.started: Bools = np.zeros(shards, dtype=bool)
        self._order = np.arange(shards)
        self._dealt: deque[int] = deque()
        self._readers_left = 0

    def start(self, state: SupplyState | None) -> None:
        self.close_lanes()
        count, replicas = len(self.started), self.spec.replicas
        if self._shuffle:
            # Two sources of a mix need orders of their own.
            self._order = shared_stream(self.spec.seed + self.spec.stream, self.spec.epoch).permutation(count)
        if state is None or state.started is None:
            state = SupplyState(None, [[]] * replicas, np.zeros(count, dtype=bool))
        assert state.started is not None
        self.started = state.started
        self.lanes = [self._lane(span.start) for span in state.spans[self.spec.rank]]
        self._deal([len(spans) for spans in state.spans])

    def next_pass(self, epoch: int, dataset_epoch: int | None) -> None:
        self.spec = replace(self.spec, epoch=epoch, dataset_epoch=dataset_epoch)
        self.start(None)

    def stage(self, count: float, size: float) -> None:
        if count:
            self._open_more()
        super().stage(count, size)

    def advance(self, spans: Sequence[Sequence[Span]]) -> SupplyState:
        self.started = self.started.copy()
        self.started[np.array([span.start.shard for span in chain.from_iterable(spans)], dtype=np.int64)] = True
        self.lanes = [lane for lane in self.lanes if not lane.cursor.ended]
        self._deal([sum(not span.ends for span in own) for own in spans])
        return SupplyState(self.spec.epoch, spans, self.started)

    @property
    def readers_left(self) -> int:
        return self._readers_left

    @property
    def has_more(self) -> bool:
        return bool(self.lanes or self._dealt)

    def _deal(self, open_shards: list[int]) -> None:
        """Deals the unstarted shards in turn, beginning with the ranks that have the fewest open."""
        replicas = self.spec.replicas
        unstarted = self._order[~self.started[self._order]]
        # Among equals the sources of a mix start at different ranks, so that small ones do not all land on rank 0.
        shift = self.spec.stream * len(self.started)
        neediest_first = sorted(range(replicas), key=lambda rank: (open_shards[rank], (rank - shift) % replicas))
        self._dealt = deque(unstarted[neediest_first.index(self.spec.rank) :: replicas].tolist())
        self._readers_left = min(replicas, int(np.count_nonzero(open_shards)) + len(unstarted))
        self._rotation = deque(self.lanes)

    def _open_more(self) -> None:
        while len(self._rotation) < self._width and self._dealt:
            self.lanes.append(self._lane(Cursor(shard=self._dealt.popleft())))
            self._rotation.append(self.lanes[-1])

    def _lane(self, cursor: Cursor) -> Lane:
        return Lane(replace(self.spec, cursor=cursor), self._readers, worker=None)

    def _in_buffer_order(self, items: list[Item], by_lane: list[list[Item]]) -> list[Item]:
        """Shard by shard, so that a checkpoint's bitmap can be split by shard without reading any."""
        return list(chain.from_iterable(by_lane))


def dealt_again(state: SupplyState, done: Sequence[Bools], replicas: int) -> SupplyState:
    """The state for another number of ranks. `done` marks what is trained of each saved rank's part of the buffer."""
    cursors = []
    for spans, own_done in zip(state.spans, done, strict=True):
        stops = np.cumsum([span.taken for span in spans])
        for span, stop in zip(spans, stops, strict=True):
            cursor = _with_buffer_folded_in(span, own_done[stop - span.taken : stop])
            if cursor is not None:
                cursors.append(cursor)
    return replace(state, spans=[[Span(cursor) for cursor in cursors[rank::replicas]] for rank in range(replicas)])


def _with_buffer_folded_in(span: Span, trained: Bools) -> Cursor | None:
    """A cursor that reads the span again and leaves out what is trained; None if the shard has nothing left."""
    cursor = span.start
    if span.ends and trained.all():
        return None
    if not span.taken:
        return cursor
    if cursor.read + span.taken >= cursor.until:
        return replace(cursor, until=cursor.read + span.taken, trained=encode_bits(trained), owed=span.checksum)
    # An earlier resume left a stretch to read again that is longer than this span.
    earlier = decode_bits(cursor.trained, cursor.until - cursor.read)
    earlier[: span.taken] |= trained
    return replace(cursor, trained=encode_bits(earlier))
