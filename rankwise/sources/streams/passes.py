"""One pass over a stream: hands out each buffer row by row, and brings examples to the rank that needs them."""

from collections import deque
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from itertools import dropwhile
from typing import Any, NamedTuple

import numpy as np

from rankwise.planning import PlanOptions
from rankwise.planning.arrays import Bools, Floats, Ints, ascending, ranges
from rankwise.planning.cost import both_sides
from rankwise.planning.lengths import unit_of
from rankwise.sources.base import ReadContext
from rankwise.sources.contents import pack
from rankwise.sources.planned import saved_bits
from rankwise.sources.streams.batching import Buffer, BufferRows
from rankwise.sources.streams.buffers import Buffers
from rankwise.sources.streams.checkpoint import Place, StreamProgress
from rankwise.sources.streams.exchange import Exchange
from rankwise.sources.streams.items import Items, as_column
from rankwise.state.position import BadExample, Position, Progress, StepInfo

_READ_AHEAD_BY_LOOP = 8  # the most batches that a framework or a wrapper is expected to hold untrained
_MOST_RECENT_BYTES = 100_000_000
_ROWS_SENT_AT_ONCE = 8  # few, so that examples in transit take little memory


class Planned(NamedTuple):
    """One rank's batch before it is collated."""

    step: StepInfo
    examples: list[Any]  # which may be packed
    lengths: Floats | None  # None where `examples` holds one ready list of them
    shape: tuple[int, ...] | None
    size: int  # in bytes


class _Rows:
    """One rank's way through a schedule. `held` has the examples that it read or was sent, until their last use."""

    def __init__(self, buffer: Buffer, schedule: BufferRows, first_row: int, rank: int) -> None:
        self.buffer, self.schedule, self.first_row = buffer, schedule, first_row
        self.held = buffer.own
        self._rank = rank
        self._batches = schedule.plan.batches(rank, first_row)
        self._sent_until = first_row if len(buffer.starts) > 2 else len(schedule)

        members, cells = self.members(range(len(schedule)))
        last_row = np.full(len(buffer.items), -1)
        np.maximum.at(last_row, members, cells // schedule.plan.table.shape[1])
        self._by_last_row = ascending(last_row + 1)
        self._last_rows = last_row[self._by_last_row]
        self._released = 0
        self.release(first_row - 1)

    def members(self, rows: range) -> tuple[Ints, Ints]:
        """The items of all ranks' batches in these rows, each with its row * ranks + rank, counted from the first."""
        plan = self.schedule.plan
        batches = plan.table[rows.start : rows.stop].ravel()
        sizes = plan.bounds[batches + 1] - plan.bounds[batches]
        return plan.members[ranges(plan.bounds[batches], sizes)], np.repeat(np.arange(len(batches)), sizes)

    def take(self, row: int, exchange: Exchange) -> list[int]:
        """This rank's items in a row. Every rank must call, for each row in turn."""
        if row >= self._sent_until:
            self._sent_until = row + _ROWS_SENT_AT_ONCE
            self._send(range(row, self._sent_until), exchange)
        return next(self._batches)

    def release(self, row: int) -> None:
        """Lets go of the examples that no later row needs."""
        stop = int(np.searchsorted(self._last_rows, row, side="right")) if len(self.held) else 0
        released = self._by_last_row[self._released : stop]
        self.held.examples[released], self.held.counts[released] = None, 0
        self._released = max(stop, self._released)

    def _send(self, rows: range, exchange: Exchange) -> None:
        members, cells = self.members(rows)
        ranks = cells % (len(self.buffer.starts) - 1)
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
        self._names = list(buffers.share.interleavers)
        self._rows: _Rows | None = None  # of the latest buffer, until the epoch's last batch is planned
        self._unreported: list[BadExample] = []
        self._recent: deque[tuple[Planned, _Rows]] = deque()
        self._upcoming = self._with_last_marked(self._batches(saved, batches))

    def has_place(self, position: Position) -> bool:
        """Whether it can go on from this position with nothing read again."""
        progress = position.progress
        if progress is self.following:
            return progress is not None and self.buffers.mixer is not None
        if not any(planned.step.progress is progress for planned, _ in self._recent):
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
        while self._recent[-1][1] is rows and _row_after(self._recent[-1][0]) > row:
            self._unreported += self._recent.pop()[0].step.skipped
        self._upcoming.close()
        done = rows.schedule.done_before(row)
        schedule = planner.plan(rows.buffer, done, self.exchange, rows=len(rows.schedule) - row)
        rest = _Rows(rows.buffer, schedule, 0, self.context.rank)
        rows.held = Items.none()
        self._upcoming = self._with_last_marked(self._from(rest))

    def batches_after(self, progress: Progress | None) -> Iterator[Planned]:
        """The batches that follow a place which `has_place` accepts, or else the next ones."""
        again = deque(dropwhile(lambda each: each.step.progress is not progress, (own for own, _ in self._recent)))
        while len(again) > 1:
            again.popleft()
            yield again[0]._replace(step=replace(again[0].step))
        again.clear()
        workers = self.context.workers
        most = workers.num_workers * (workers.prefetch_factor or 2) + _READ_AHEAD_BY_LOOP
        while (upcoming := next(self._upcoming, None)) is not None:
            recent = self._recent
            recent.append(upcoming)
            while len(recent) > most or (
                len(recent) > most - _READ_AHEAD_BY_LOOP + 2 and sum(own.size for own, _ in recent) > _MOST_RECENT_BYTES
            ):
                oldest, rows = recent.popleft()
                rows.release(_row_after(oldest) - 1)
            yield upcoming[0]._replace(step=replace(upcoming[0].step))  # the loader writes into its copy

    def spares(self, like: Planned) -> Iterator[Planned]:
        """Batches of one example each, of the same group, from those that this rank has at hand."""
        for rows in dict.fromkeys(rows for _, rows in self._recent):
            groups = rows.buffer.groups
            for number in np.flatnonzero(rows.held.counts).tolist():
                if groups is None or groups.labels[groups.numbers[number]] == like.step.group:
                    yield self._planned(like.step, rows, [number], like.shape)

    def close(self) -> None:
        """Lets go of all examples."""
        self._upcoming.close()
        self._recent.clear()
        self._rows = None

    def _with_last_marked(
        self, batches: Iterator[tuple[Planned, _Rows]]
    ) -> Generator[tuple[Planned, _Rows], None, None]:
        """Whether a batch is the last is known only once the next is planned."""
        held = next(batches, None)
        for upcoming in batches:
            assert held is not None
            try:
                yield held
            except GeneratorExit:
                self._unreported += upcoming[0].step.skipped
                raise
            held = upcoming
        self._rows, self.following = None, self.buffers.following(self.exchange)
        if held is not None:
            planned, rows = held
            assert isinstance(planned.step.progress, StreamProgress)
            progress = replace(planned.step.progress, ends_epoch=True, following=self.following)
            skipped = planned.step.skipped + self._unreported
            yield planned._replace(step=replace(planned.step, last=True, progress=progress, skipped=skipped)), rows

    def _batches(self, saved: tuple[Place, Mapping[str, Any]] | None, batches: int) -> Iterator[tuple[Planned, _Rows]]:
        if saved is None:
            yield from self._from(self._next_rows())
            return
        buffer = self.buffers.again(self.exchange, saved[0], self._epoch)
        yield from self._from(self._rows_of(buffer, *self._saved_schedule(buffer, saved[1], batches)))

    def _from(self, rows: _Rows) -> Iterator[tuple[Planned, _Rows]]:
        while True:
            self._rows, is_last = rows, rows.buffer.is_last
            count = len(rows.schedule) - rows.first_row
            for row in range(rows.first_row, len(rows.schedule)):
                yield self._batch(rows, row), rows
                # The next buffer fills as this one drains, which keeps the workers busy and memory level.
                if not is_last:
                    self.buffers.stage((row + 1 - rows.first_row) / count)
            if is_last:
                return
            rows = self._next_rows()

    def _next_rows(self) -> _Rows:
        buffer = self.buffers.next(self.exchange, self._epoch)
        return self._rows_of(buffer, self.buffers.planner.plan(buffer, None, self.exchange), 0)

    def _rows_of(self, buffer: Buffer, schedule: BufferRows, first_row: int) -> _Rows:
        own, rank = buffer.own, self.context.rank
        self._unreported += [each for each in own.examples[~own.is_usable] if isinstance(each, BadExample)]
        if len(schedule):
            self.unit = unit_of(buffer.items.lengths)
        first = int(buffer.starts[rank]) if len(buffer.starts) > 2 else 0
        count = len(buffer.items)
        nothing, zeros = np.full(count, None), np.zeros(count, dtype=np.int32)
        held = Items(buffer.items.lengths.copy(), zeros, None, nothing, nothing.copy(), sizes=zeros.astype(np.int64))
        if len(own):
            held[first : first + len(own)] = own
        own.examples[:] = None
        return _Rows(buffer._replace(own=held, place=self.buffers.with_shapes(buffer.place)), schedule, first_row, rank)

    def _saved_schedule(self, buffer: Buffer, saved: Mapping[str, Any], batches: int) -> tuple[BufferRows, int]:
        """The interrupted schedule and its next row if it comes out the same, else a schedule for the rest."""
        planner, plan = self.buffers.planner, saved["plan"]
        done, skipped = saved_bits(saved, len(buffer.items))

        def cut_as_now(rows: int) -> int:
            return rows * planner.accumulation // (plan.get("accumulation") or planner.accumulation)

        def without(done: Bools | None, rows_before: int) -> BufferRows:
            is_whole = done is None and planner.options.batch_size is None
            has_rows = "rows" in plan and not is_whole and (planner.has_set_steps or plan["ranks"] == replicas)
            rows = cut_as_now(plan["rows"] - rows_before) if has_rows else None
            return planner.plan(buffer, done, self.exchange, rows=rows)

        replicas = self.context.replicas
        schedule, row = without(skipped, 0), cut_as_now(plan["step"])
        is_same = row <= len(schedule) and np.array_equal(schedule.done_before(row), done)
        if is_same and (row == len(schedule) or self._is_in_step(row, batches)):
            return schedule, row
        return without(done, plan["step"]), 0

    def _is_in_step(self, row: int, batches: int) -> bool:
        planner = self.buffers.planner
        is_cut = planner.accumulation != self.context.accumulation or self.context.kept or planner.options.step_tokens
        return not is_cut or (row - batches) % planner.accumulation == 0

    def _batch(self, rows: _Rows, row: int) -> Planned:
        schedule, buffer, rank = rows.schedule, rows.buffer, self.context.rank
        numbers = rows.take(row, self.exchange)
        real_length, padded_length, own_length = schedule.lengths_at(row, rank)
        batch_id, groups = schedule.plan.table[row, rank], buffer.groups
        step = StepInfo(
            indices=[],
            rows=0,
            filler=bool(batch_id < schedule.plan.fillers),
            fillers=schedule.fillers_at(row),
            last=False,
            batches_left=None,
            real_length=real_length,
            padded_length=0.0 if self.buffers.planner.has_ready_batches else padded_length,
            step_examples=schedule.mean_step[0],
            step_length=schedule.mean_step[1],
            own_length=own_length,
            progress=StreamProgress(buffer.place, schedule, row + 1),
            source_amounts=self._source_amounts(rows, row),
            group=None if groups is None else groups.labels[groups.numbers[numbers[0]]],
            skipped=self._unreported,
        )
        self._unreported = []
        return self._planned(step, rows, numbers, schedule.plan.shape(batch_id))

    def _planned(self, step: StepInfo, rows: _Rows, numbers: list[int], shape: tuple[int, ...] | None) -> Planned:
        items, own = rows.buffer.items, rows.held[np.array(numbers)]
        indices = keys = own.keys.tolist()
        lengths: Floats | None = own.lengths
        sources = None
        if self.buffers.planner.has_ready_batches:
            indices, lengths = [(keys[0], place) for place in range(items.counts[numbers[0]])], None
        elif self.buffers.mixer is not None:
            sources = [self._names[source] for source in rows.buffer.source_of[numbers].tolist()]
            indices = list(zip(sources, keys, strict=True))
        step = replace(step, indices=indices, rows=shape[0] if shape else len(indices), sources=sources)
        return Planned(step, own.examples.tolist(), lengths, shape, size=int(own.sizes.sum()))

    def _source_amounts(self, rows: _Rows, row: int) -> dict[str, float] | None:
        """For a mix, how much of each source all ranks' batches hold."""
        mixer, plan = self.buffers.mixer, rows.schedule.plan
        if mixer is None:
            return None
        members, ranks = rows.members(range(row, row + 1))
        members = members[plan.table[row][ranks] >= plan.fillers]
        weights = both_sides(rows.buffer.items.lengths[members]) if mixer.by_length else np.ones(len(members))
        amounts = np.bincount(rows.buffer.source_of[members], weights, minlength=len(self._names))
        return dict(zip(self._names, amounts.tolist(), strict=True))


def _row_after(planned: Planned) -> int:
    assert isinstance(planned.step.progress, StreamProgress)
    return planned.step.progress.row
