"""One pass over a stream: hands out each buffer row by row, and brings examples to the rank that needs them."""

from collections import deque
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import dropwhile
from typing import Any

import numpy as np

from rankwise.distributed.exchange import Exchange
from rankwise.planning import PlanOptions
from rankwise.planning.arrays import Bools, Floats, Ints, ascending
from rankwise.planning.lengths import unit_of
from rankwise.sources.base import ReadContext
from rankwise.sources.batch_maker import BatchRequest
from rankwise.sources.batches import Planned
from rankwise.sources.holding import pack
from rankwise.sources.planned import Schedule, continue_schedule
from rankwise.sources.streams.batching import Buffer
from rankwise.sources.streams.buffers import Buffers
from rankwise.sources.streams.checkpoint import Place, StreamProgress
from rankwise.sources.streams.items import Items, as_column
from rankwise.state.position import BadExample, Position, Progress

_READ_AHEAD_BY_LOOP = 8  # the most batches that a framework or a wrapper is expected to hold untrained
_MOST_RECENT_BYTES = 100_000_000
_ROWS_SENT_AT_ONCE = 8  # few, so that examples in transit take little memory


@dataclass(slots=True)
class _Batch:
    """One rank's batch before it is collated."""

    rows: "_Rows"
    progress: StreamProgress  # after it
    indices: list[Any]
    examples: list[Any]  # as they are held
    lengths: Floats | None  # None where `examples` holds one ready list of them
    size: int  # in bytes
    skipped: list[BadExample]


class _Rows:
    """One rank's way through a schedule. `held` has the examples that it read or was sent, until their last use."""

    def __init__(self, buffer: Buffer, schedule: Schedule, first_row: int, rank: int) -> None:
        self.buffer, self.schedule, self.first_row = buffer, schedule, first_row
        self.held = buffer.own
        self._rank = rank
        self._batches = schedule.plan.batch_arrays(rank, first_row)
        self._sent_until = first_row if len(buffer.starts) > 2 else len(schedule)

        members, rows, _ = self._members(range(len(schedule)))
        rows_needed = np.zeros(len(buffer.items), dtype=np.int64)
        np.maximum.at(rows_needed, members, rows + 1)
        self._by_last_use = ascending(rows_needed)
        self._done_before = np.cumsum(np.bincount(rows_needed, minlength=len(schedule) + 1)).tolist()  # each row
        self._released = 0
        self.release_before(first_row)

    def take(self, row: int, exchange: Exchange) -> Ints:
        """This rank's items in a row. Every rank must call, for each row in turn."""
        if row >= self._sent_until:
            self._sent_until = row + _ROWS_SENT_AT_ONCE
            self._send(range(row, self._sent_until), exchange)
        return next(self._batches)

    def release_before(self, row: int) -> None:
        """Lets go of the examples that only earlier rows need."""
        stop = self._done_before[row]
        if len(self.held) and stop > self._released:
            released, self._released = self._by_last_use[self._released : stop], stop
            self.held.examples[released] = None

    def _members(self, rows: range) -> tuple[Ints, Ints, Ints]:
        """The items of all ranks' batches in these rows, each with its row, counted from the first, and its rank."""
        table = self.schedule.plan.table[rows.start : rows.stop]
        members, sizes = self.schedule.members_of(table.ravel())
        row_of, rank_of = np.divmod(np.arange(table.size), table.shape[1])
        return members, np.repeat(row_of, sizes), np.repeat(rank_of, sizes)

    def _send(self, rows: range, exchange: Exchange) -> None:
        members, _, ranks = self._members(rows)
        holders = np.searchsorted(self.buffer.starts, members, side="right") - 1
        if (holders == ranks).all():
            return
        leaving = (holders == self._rank) & (ranks != self._rank)
        parcels = {}
        for rank in np.unique(ranks[leaving]).tolist():
            numbers = members[leaving & (ranks == rank)]
            examples = as_column([pack(example) for example in self.held.examples[numbers]])
            parcels[rank] = numbers, replace(self.held[numbers], examples=examples)
        for numbers, items in exchange.send(parcels):
            self.held[numbers] = items


class StreamPass:
    """It can be left and taken up again a few batches back, as between epochs that are counted in steps.

    Args:
        buffers: Started, unless `saved` is given.
        context: The ranks and the workers.
        epoch: As it goes into seeds.
        saved: The place and the entries of a checkpoint whose buffer is to be read again.
        batches: How many the epoch has had so far.

    Attributes:
        exchange: Is set anew each time that the pass is taken up.
        following: What the next epoch must remember, once the last batch is planned.
    """

    exchange: Exchange

    def __init__(
        self,
        buffers: Buffers,
        context: ReadContext,
        *,
        epoch: int,
        saved: tuple[Place, Mapping[str, Any]] | None = None,
        batches: int = 0,
    ) -> None:
        self.buffers = buffers
        self.context = context
        self.unit: str | None = None
        self.following: Place | None = None
        self._epoch = epoch
        self._is_by_shard = [each.stream.shards is not None for each in buffers.share.interleavers.values()]
        self._rows: _Rows | None = None  # of the latest buffer, until the epoch's last batch is planned
        self._unreported: list[BadExample] = []
        self._recent: deque[_Batch] = deque()
        self._upcoming = self._with_last_marked(self._batches(saved, batches))

    def has_place(self, position: Position) -> bool:
        """Whether it can go on from this position with nothing read again."""
        progress = position.progress
        if progress is self.following:
            return progress is not None and self.buffers.mixer is not None
        if not any(batch.progress is progress for batch in self._recent):
            return False
        assert isinstance(progress, StreamProgress)
        return self._is_in_step(progress.row, position.batches)

    def revise(self, options: PlanOptions, progress: Progress | None) -> None:
        """Plans what follows a place that `has_place` accepts with these options. Every rank must call."""
        planner, rows = self.buffers.planner, self._rows
        has_changed, planner.options = planner.options != options, options
        if not has_changed or rows is None or not isinstance(progress, StreamProgress):
            return
        row = progress.row if progress.schedule is rows.schedule else rows.first_row
        if row == len(rows.schedule):
            return
        while self._recent[-1].rows is rows and self._recent[-1].progress.row > row:
            self._unreported += self._recent.pop().skipped
        self._upcoming.close()
        done = rows.schedule.done_before(row)
        schedule = planner.plan(rows.buffer, done, self.exchange, rows=len(rows.schedule) - row)
        rest = _Rows(rows.buffer, schedule, 0, self.context.rank)
        rows.held = Items.none()
        self._upcoming = self._with_last_marked(self._from(rest))

    def batches_after(self, progress: Progress | None) -> Iterator[Planned]:
        """The batches that follow a place which `has_place` accepts, or else the next ones."""
        again = deque(dropwhile(lambda batch: batch.progress is not progress, self._recent))
        while len(again) > 1:
            again.popleft()
            yield self._planned(again[0])
        again.clear()
        workers, recent = self.context.workers, self._recent
        in_workers = workers.num_workers * (workers.prefetch_factor or 2)
        size = sum(batch.size for batch in recent)
        while (batch := next(self._upcoming, None)) is not None:
            recent.append(batch)
            size += batch.size
            while len(recent) > in_workers + (_READ_AHEAD_BY_LOOP if size <= _MOST_RECENT_BYTES else 2):
                oldest = recent.popleft()
                size -= oldest.size
                oldest.rows.release_before(oldest.progress.row)
            yield self._planned(batch)

    def spares(self, group: Any) -> Iterator[BatchRequest]:
        """Batches of one example each, from those of this group that the rank has at hand."""
        for rows in dict.fromkeys(batch.rows for batch in self._recent):
            for number in np.flatnonzero(rows.held.counts).tolist():
                if rows.held.examples[number] is not None and rows.schedule.group_of(number) == group:
                    indices, examples, lengths = self._contents(rows, np.array([number]))
                    yield BatchRequest(indices, None, lengths, examples)

    def close(self) -> None:
        """Lets go of all examples."""
        self._upcoming.close()
        self._recent.clear()
        self._rows = None

    def _with_last_marked(self, batches: Iterator[_Batch]) -> Generator[_Batch, None, None]:
        """Whether a batch is the last is known only once the next is planned."""
        held = next(batches, None)
        for upcoming in batches:
            assert held is not None
            try:
                yield held
            except GeneratorExit:
                self._unreported += upcoming.skipped
                raise
            held = upcoming
        self._rows, self.following = None, self.buffers.following(self.exchange)
        if held is not None:
            progress = replace(held.progress, ends_epoch=True, following=self.following)
            yield replace(held, progress=progress, skipped=held.skipped + self._unreported)

    def _batches(self, saved: tuple[Place, Mapping[str, Any]] | None, batches: int) -> Iterator[_Batch]:
        if saved is None:
            yield from self._from(self._next_rows())
            return
        buffer = self.buffers.again(self.exchange, saved[0], self._epoch)
        yield from self._from(self._rows_of(buffer, *self._saved_schedule(buffer, saved[1], batches)))

    def _from(self, rows: _Rows) -> Iterator[_Batch]:
        while True:
            self._rows, is_last = rows, rows.buffer.is_last
            count = len(rows.schedule) - rows.first_row
            for row in range(rows.first_row, len(rows.schedule)):
                yield self._batch(rows, row)
                # The next buffer fills as this one drains, which keeps the workers busy and memory level.
                if not is_last:
                    self.buffers.stage((row + 1 - rows.first_row) / count)
            if is_last:
                return
            rows = self._next_rows()

    def _next_rows(self) -> _Rows:
        buffer = self.buffers.next(self.exchange, self._epoch)
        return self._rows_of(buffer, self.buffers.planner.plan(buffer, None, self.exchange), 0)

    def _rows_of(self, buffer: Buffer, schedule: Schedule, first_row: int) -> _Rows:
        own, rank = buffer.own, self.context.rank
        self._unreported += [each for each in own.examples[~own.is_usable] if isinstance(each, BadExample)]
        if len(schedule):
            self.unit = unit_of(buffer.items.lengths)
        first = int(buffer.starts[rank]) if len(buffer.starts) > 2 else 0
        held = Items.unknown(buffer.items.lengths)
        if len(own):
            held[first : first + len(own)] = own
        own.examples[:] = None
        return _Rows(buffer._replace(own=held, place=self.buffers.with_shapes(buffer.place)), schedule, first_row, rank)

    def _saved_schedule(self, buffer: Buffer, saved: Mapping[str, Any], batches: int) -> tuple[Schedule, int]:
        planner, plan = self.buffers.planner, saved["plan"]

        def plan_without(done: Bools | None, rows_done: int) -> Schedule:
            is_whole = done is None and planner.options.batch_size is None
            if "rows" not in plan or is_whole or not (planner.steps.is_size_set or plan["ranks"] == replicas):
                return planner.plan(buffer, done, self.exchange)
            rows_left = (plan["rows"] - rows_done) * planner.accumulation
            return planner.plan(buffer, done, self.exchange, rows=rows_left // plan["accumulation"])

        replicas, is_in_step = self.context.replicas, partial(self._is_in_step, batches=batches)
        return continue_schedule(saved, len(buffer.items), plan_without, may_go_on_at=is_in_step)

    def _is_in_step(self, row: int, batches: int) -> bool:
        planner = self.buffers.planner
        is_cut = planner.accumulation != self.context.accumulation or self.context.kept or planner.options.step_tokens
        return not is_cut or (row - batches) % planner.accumulation == 0

    def _batch(self, rows: _Rows, row: int) -> _Batch:
        numbers = rows.take(row, self.exchange)
        progress = StreamProgress(rows.buffer.place, rows.schedule, row + 1)
        skipped, self._unreported = self._unreported, []
        size = sum(rows.held.sizes[numbers].tolist())
        return _Batch(rows, progress, *self._contents(rows, numbers), size, skipped)

    def _contents(self, rows: _Rows, numbers: Ints) -> tuple[list[Any], list[Any], Floats | None]:
        """What `StepInfo.indices` calls these items, the items as they are held, and their lengths."""
        held, sources = rows.held, rows.buffer.sources
        keys, examples = held.keys[numbers].tolist(), held.examples[numbers].tolist()
        if self.buffers.planner.steps.has_ready_batches:
            return [(keys[0], place) for place in range(held.counts[numbers[0]])], examples, None
        if sources is not None:
            each = zip(sources.numbers_of(numbers).tolist(), keys, held.positions[numbers].tolist(), strict=True)
            keys = [
                (sources.names[source], (key, position) if self._is_by_shard[source] else key)
                for source, key, position in each
            ]
        elif self._is_by_shard[0]:
            keys = list(zip(keys, held.positions[numbers].tolist(), strict=True))
        return keys, examples, held.lengths[numbers]

    def _planned(self, batch: _Batch) -> Planned:
        """A new step and request each time, as the loader writes into them."""
        schedule, row, rank = batch.progress.schedule, batch.progress.row - 1, self.context.rank
        step = schedule.step_at(row, rank, batch.progress, batch.indices)
        step.last, step.batches_left, step.skipped = batch.progress.ends_epoch, None, batch.skipped
        if batch.lengths is None:
            step.padded_length = 0.0
        examples = list(map(pack, batch.examples)) if self.context.workers.num_workers else batch.examples
        return step, BatchRequest(batch.indices, schedule.shape_at(row, rank), batch.lengths, examples)
