"""One rank's items from one dataset, on their way from its shards into buffers.

Items are first staged. When the ranks have seen what each has staged, they take some for the buffer, and the rest go
back to their shards. So the shards' cursors at a buffer's start are all that a checkpoint needs.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rankwise.distributed.exchange import NotRepeatedError
from rankwise.planning.arrays import Bools
from rankwise.planning.seeds import shared_stream
from rankwise.sources.contents import FINGERPRINTS
from rankwise.sources.streams.checkpoint import Cursor, Span, StreamState, buffer_order
from rankwise.sources.streams.checks import Sample
from rankwise.sources.streams.datasets import Shard, Stream
from rankwise.sources.streams.items import Items, Offer
from rankwise.sources.streams.reading import Readers
from rankwise.state.bitmaps import decode_bits, encode_bits

_UNCHECKABLE = -1  # stands for a checksum of which some example cannot be read any more


class _Queue:
    """The items of one shard that are read and not yet in a finished buffer."""

    def __init__(self, shard: Shard, readers: Readers, *, is_workers_own: bool) -> None:
        self.shard = shard
        self.cursor = cursor = shard.cursor  # as of the buffer's start
        self.position = cursor.read  # of the next item to stage
        self.taken: list[Items] = []
        self.has_hit_end = cursor.ended
        self.sample = Sample()
        self.final_state = cursor.state if cursor.ended else None
        self._readers = readers
        self._worker = cursor.shard if is_workers_own else None
        self._number: int | None = None
        self._is_received = cursor.ended
        self._ready: deque[Items] = deque()
        self._states: deque[tuple[int, object]] = deque()
        self._error: Exception | None = None
        self._trained = None if cursor.trained is None else decode_bits(cursor.trained, cursor.until - cursor.read)
        self._trained_from = cursor.read

    def open(self) -> None:
        """Has a worker begin to read."""
        if self._number is None and not self._is_received:
            self._number = self._readers.open(self.shard, worker=self._worker)

    def next(self, most: int) -> Items | None:
        """Up to so many of the next items, or None at the shard's end."""
        while not self._ready:
            if self._error is not None:
                raise self._error
            if self._is_received:
                self.has_hit_end = True
                return None
            self._receive()
        items = self._ready.popleft()
        if len(items) > most:
            self._ready.appendleft(items[most:])
            items = items[:most]
        self.position += len(items)
        return items

    def put_back(self, items: Items) -> None:
        """Undoes `next` for these items."""
        self._ready.appendleft(items)
        self.position -= len(items)
        self.has_hit_end = False

    def end_buffer(self) -> tuple[Span, Items]:
        """Moves the cursor past the items that are taken, and gives them."""
        items, self.taken = Items.joined(self.taken), []
        read = self.cursor.read + len(items)
        unreadable = {*self.cursor.unreadable, *items.positions[items.fingerprints == 0].tolist()}
        start = replace(self.cursor, unreadable=tuple(sorted(unreadable)))
        cursor = replace(start, read=read, ended=self.has_hit_end, unreadable=tuple(p for p in unreadable if p >= read))
        if len(items):
            cursor = replace(cursor, last=int(items.fingerprints[-1]))
        state_read, state = self.state_after_taken()
        cursor = replace(cursor, state=state, state_read=state_read)
        self._states = deque(later for later in self._states if later[0] > start.read)
        self.cursor = self._after_reading_again(cursor, items)
        return Span(start, len(items), items.checksum(), ends=cursor.ended), items

    def hold_over(self, span: Span, items: Items, is_held: Bools) -> None:
        """Moves the cursor back to the first held item of its last span. The others after that count as trained."""
        first = int(is_held.argmax())
        cursor, again, is_trained = self.cursor, items[first:], ~is_held[first:]
        again.leave_out(is_trained)
        self.put_back(again)
        later = decode_bits(cursor.trained, cursor.until - cursor.read) if cursor.trained else np.zeros(0, dtype=bool)
        self._trained, self._trained_from = np.append(is_trained, later), self.position
        self.cursor = replace(
            span.start,
            read=self.position,
            last=int(items.fingerprints[first - 1]) if first else span.start.last,
            unreadable=tuple(position for position in span.start.unreadable if position >= self.position),
            until=self.position + len(self._trained),
            trained=encode_bits(self._trained),
            owed=_UNCHECKABLE if cursor.owed == _UNCHECKABLE else (cursor.owed + again.checksum()) % FINGERPRINTS,
        )
        state_read, state = self.state_after_taken()
        self.cursor = replace(self.cursor, state=state, state_read=state_read)

    def state_after_taken(self) -> tuple[int, object]:
        """The latest of the dataset's own states that is not past the items taken, and the position that it is for."""
        known = [(self.cursor.state_read, self.cursor.state), *(own for own in self._states if own[0] <= self.position)]
        return (known[-1][0], self.final_state) if self.has_hit_end else known[-1]

    def not_repeated(self) -> NotRepeatedError:
        """The error for a shard that gives other examples than were saved."""
        return NotRepeatedError(self.shard.stream, self.cursor.shard if self._worker is None else None)

    def _receive(self) -> None:
        self.open()
        assert self._number is not None
        chunk = self._readers.next_chunk(self._number)
        if self.cursor.opening is None and chunk.opening is not None:
            self.cursor = replace(self.cursor, opening=chunk.opening)
        if len(chunk.items):
            self._leave_out_known(chunk.items)
            self._ready.append(chunk.items)
        if chunk.ended:
            self._is_received, self.final_state, self._error = True, chunk.state, chunk.error
        elif chunk.state is not None:
            self._states.append((int(chunk.items.positions[-1]) + 1, chunk.state))

    def _leave_out_known(self, items: Items) -> None:
        """Leaves out what the checkpoint has as trained, and what it has as skipped even if it can be read now."""
        saved = self.shard.cursor
        if saved.unreadable:
            was_skipped = np.isin(items.positions, saved.unreadable)
            items.leave_out(was_skipped & items.is_usable)
            items.fingerprints[was_skipped] = 0
        if self._trained is not None:
            is_trained = np.zeros(len(items), dtype=bool)
            known = self._trained[items.positions[0] - self._trained_from :][: len(items)]
            is_trained[: len(known)] = known
            items.leave_out(is_trained)

    def is_newly_unreadable(self, items: Items) -> bool:
        """Whether one of these was read well when it was saved and is skipped now, so that no checksum can match."""
        return not {*items.positions[items.fingerprints == 0].tolist()} <= {*self.shard.cursor.unreadable}

    def _after_reading_again(self, cursor: Cursor, items: Items) -> Cursor:
        """Checks off the examples that were in a buffer before a resume on other ranks."""
        if self._trained is None:
            return cursor
        again = items[items.positions < cursor.until]
        owed = (cursor.owed - again.checksum()) % FINGERPRINTS
        if cursor.owed == _UNCHECKABLE or (owed and self.is_newly_unreadable(again)):
            owed = _UNCHECKABLE
        if cursor.read < cursor.until and not cursor.ended:
            return replace(cursor, owed=owed, trained=encode_bits(self._trained[cursor.read - self._trained_from :]))
        if owed not in (0, _UNCHECKABLE):
            raise self.not_repeated()
        self._trained = None
        return replace(cursor, until=0, owed=0, trained=None)


class Interleaver:
    """Takes turns among a rank's open shards, in an order that depends only on their cursors.

    Args:
        stream: The dataset.
        shard: What all of its shards have in common.
        readers: The workers.
        width: How many of `Shards` are read side by side.
        shuffle: Whether those come in a new order in each pass.
        keeps_state: Whether a worker's copy of the dataset outlives a pass.

    Attributes:
        epoch: Of the latest pass.
        ranks_reading: How many ranks have something left to read, as of the last buffer.
    """

    def __init__(
        self, stream: Stream, shard: Shard, readers: Readers, *, width: int, shuffle: bool, keeps_state: bool
    ) -> None:
        self.stream = stream
        self.shard = shard
        self.epoch = 0
        self.ranks_reading = shard.replicas
        self._readers = readers
        self._width = width
        self._shuffle = shuffle
        self._keeps_state = keeps_state
        self._queues: list[_Queue] = []
        self._turns: deque[_Queue] = deque()
        self._started: Bools | None = None
        self._order = np.zeros(0, dtype=np.int64)  # of the latest pass's shards
        self._dealt: deque[int] = deque()  # the unstarted shards that this rank may open
        self._staged: list[tuple[_Queue, Items]] = []
        self._staged_count = self._staged_bytes = 0
        self._given: list[tuple[_Queue, Span, Items]] = []  # to the latest buffer, until `hold_over`

    def start(self, state: StreamState | None, epoch: int) -> None:
        """Goes to the state's cursors. `epoch` is for a pass that is yet to begin."""
        self._queues, self._staged = [], []
        self._staged_count = self._staged_bytes = 0
        if state is None:
            self._begin_pass(epoch, openings=[None] * self.shard.workers)
            return
        self._set_epoch(epoch if state.epoch is None else state.epoch)
        self._started = state.started
        for span in state.spans[self.shard.rank]:
            self._add(replace(span.start, epoch=self.epoch) if span.start.epoch is None else span.start)
        self._deal([sum(not span.start.ended for span in own) for own in state.spans])

    def next_pass(self) -> None:
        """Starts the dataset over, when all ranks have taken all of it."""
        self._begin_pass(self.epoch + 1, openings=self.final_states())

    @property
    def has_more(self) -> bool:
        """Whether this rank has something to read."""
        return bool(self._dealt) or any(not queue.has_hit_end for queue in self._queues)

    def stage(self, count: float, size: float) -> None:
        """Reads until so many usable items or bytes are staged, or it has no more."""
        block = self.shard.block
        while self._staged_count < count and self._staged_bytes < size and self._fill_turns():
            queue = self._turns[0]
            items = queue.next(block - queue.position % block)
            if items is None:
                self._turns.popleft()
                continue
            self._staged.append((queue, items))
            self._staged_count += int(np.count_nonzero(items.counts))
            self._staged_bytes += int(items.sizes.sum())
            if queue.position % block == 0:
                self._turns.rotate(-1)

    def offer(self, count: float, size: float) -> Offer:
        """The first items up to these limits."""
        self.stage(count, size)
        items = Items.joined([items for _, items in self._staged])
        is_reached = (np.cumsum(items.is_usable) >= count) | (np.cumsum(items.sizes) >= size)
        if not count or is_reached.any():
            return Offer(items[: int(is_reached.argmax()) + 1 if count else 0], is_all=False)
        return Offer(items, is_all=True)

    def take(self, count: int) -> None:
        """Gives the first so many staged items to the buffer, and the others back to their shards."""
        returned = []
        for queue, items in self._staged:
            if count >= len(items):
                queue.taken.append(items)
            else:
                queue.taken.append(items[:count])
                returned.append((queue, items[count:]))
            count = max(0, count - len(items))
        for queue, items in reversed(returned):
            queue.put_back(items)
        self._staged, self._staged_count, self._staged_bytes = [], 0, 0
        self._turns.clear()

    def take_again(self, spans: Sequence[Span]) -> None:
        """Takes what the shards gave to a saved buffer. It raises if they give something else now."""
        for queue, span in zip(self._queues, spans, strict=True):
            for other in self._queues:
                if other.cursor.epoch == queue.cursor.epoch:
                    other.open()
            stop = span.start.read + span.taken
            while queue.position < stop and (items := queue.next(stop - queue.position)) is not None:
                queue.taken.append(items)
            taken = Items.joined(queue.taken)
            is_alike = taken.checksum() == span.checksum or queue.is_newly_unreadable(taken)
            if queue.position < stop or not is_alike or (span.ends and queue.next(1) is not None):
                raise queue.not_repeated()

    def end_buffer(self) -> tuple[list[Span], Items]:
        """Each shard's span, and all items that are taken."""
        ended = [queue.end_buffer() for queue in self._queues]
        if self.stream.sharded and self.shard.replicas * self.shard.workers > 1:
            for queue, (_, items) in zip(self._queues, ended, strict=True):
                queue.sample = queue.sample.plus(items)
        self._given = [(queue, *own) for queue, own in zip(self._queues, ended, strict=True)]
        spans = [span for span, _ in ended]
        order = buffer_order(spans, block=self.shard.block if self._started is None else None)
        return spans, Items.joined([items for _, items in ended])[order]

    def advance(self, spans: Sequence[Sequence[Span]]) -> StreamState:
        """Takes all ranks' spans of a buffer, and gives the state that leads back to it."""
        if self._started is not None:
            self._started = self._started.copy()
            self._started[[span.start.shard for own in spans for span in own if span.start.epoch == self.epoch]] = True
        # A worker's shard stays until its pass is over, as it knows the dataset's state at the end.
        stays = self._latest() if self._started is None else []
        self._queues = [queue for queue in self._queues if not queue.cursor.ended or queue in stays]
        self._deal([sum(not span.ends for span in own) for own in spans])
        return StreamState(self.epoch, spans, self._started)

    def hold_over(self, is_held: Sequence[Bools] | None) -> None:
        """Call after `advance`. The items that are marked, span by span, are offered again to the next buffer."""
        given, self._given = self._given, []
        if is_held is None:
            return
        for (queue, span, items), own in zip(given, is_held, strict=True):
            if own.any():
                queue.hold_over(span, items, own)
        self._queues = [queue for queue, _, _ in given if not queue.cursor.ended or queue in self._queues]

    def cursors(self) -> list[Cursor]:
        """Where this rank's shards stand between two buffers."""
        return [queue.cursor for queue in self._queues]

    def state_of(self, cursors: Sequence[Sequence[Cursor]]) -> StreamState:
        """The state that goes on from all ranks' `cursors`."""
        return StreamState(self.epoch, [[Span(cursor) for cursor in own] for own in cursors], self._started)

    def final_states(self) -> list[Any]:
        """For each worker, the state in which a whole pass has left the dataset, as the next pass will find it."""
        finals = {queue.cursor.shard: queue.final_state for queue in self._latest() if queue.cursor.opening is not None}
        states = [finals.get(worker) if self._keeps_state else None for worker in range(self.shard.workers)]
        return [state.get("dataset") if state else None for state in states]

    def opening_states(self) -> list[object]:
        """For each worker, the state to which the dataset must be put back, to begin the latest pass again."""
        openings = {queue.cursor.shard: queue.cursor.opening for queue in self._latest() if self._keeps_state}
        return [openings.get(worker) for worker in range(self.shard.workers)]

    def states_after_taken(self) -> list[Any]:
        """For each shard, the dataset's own state as a cursor holds it."""
        return [queue.state_after_taken()[1] for queue in self._queues]

    def samples(self) -> list[Sample]:
        """Of what each worker has given to buffers in the earliest pass that is still open."""
        return [queue.sample for queue in self._queues if queue.cursor.epoch == self._queues[0].cursor.epoch]

    def staged(self) -> Iterator[tuple[Shard, Items]]:
        """The staged items in their order, with their shards."""
        return ((queue.shard, items) for queue, items in self._staged)

    def _latest(self) -> list[_Queue]:
        return [queue for queue in self._queues if queue.cursor.epoch == self.epoch]

    def _set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        if self.stream.shards is not None:
            count = len(self.stream.shards.shards)
            rng = shared_stream(self.shard.seed + self.shard.stream, epoch)  # each source of a mix has its own order
            self._order = rng.permutation(count) if self._shuffle else np.arange(count)

    def _begin_pass(self, epoch: int, openings: Sequence[object]) -> None:
        self._set_epoch(epoch)
        if self.stream.shards is None:
            for worker, opening in enumerate(openings):
                self._add(Cursor(worker, epoch, opening=opening))
        else:
            self._started = np.zeros(len(self._order), dtype=bool)
        self._deal([int(self.stream.shards is None)] * self.shard.replicas)

    def _add(self, cursor: Cursor) -> _Queue:
        shard = replace(self.shard, cursor=cursor)
        self._queues.append(_Queue(shard, self._readers, is_workers_own=self.stream.shards is None))
        return self._queues[-1]

    def _deal(self, open_shards: list[int]) -> None:
        """Deals the unstarted shards in turn, beginning with the ranks that have the fewest open."""
        replicas = self.shard.replicas
        unstarted = self._order if self._started is None else self._order[~self._started[self._order]]
        # Among equals the sources of a mix start at different ranks, so that small ones do not all land on rank 0.
        shift = self.shard.stream * len(self._order)
        neediest_first = sorted(range(replicas), key=lambda rank: (open_shards[rank], (rank - shift) % replicas))
        self._dealt = deque(unstarted[neediest_first.index(self.shard.rank) :: replicas].tolist())
        self.ranks_reading = min(replicas, int(np.count_nonzero(open_shards)) + len(unstarted))
        self._turns.clear()

    def _fill_turns(self) -> bool:
        """Opens as many shards as are read side by side, and says whether there are any."""
        if not self._turns:
            # Passes follow one another, as two iterators of one dataset may share its state.
            waiting = [queue for queue in self._queues if not queue.has_hit_end]
            earliest = min((queue.shard.epoch for queue in waiting), default=None)
            waiting = [queue for queue in waiting if queue.shard.epoch == earliest]
            self._turns = deque(sorted(waiting, key=lambda queue: queue.position // self.shard.block))
            for queue in self._turns:
                queue.open()
        while self._dealt and len(self._turns) < self._width:
            self._turns.append(self._add(Cursor(self._dealt.popleft(), self.epoch)))
            self._turns[-1].open()
        return bool(self._turns)
