"""One pass over a stream: plans each buffer, and gives this rank its batches."""

from collections import deque
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from itertools import chain, dropwhile
from typing import Any

import numpy as np

from rankwise.planning.arrays import Bools
from rankwise.planning.cost import both_sides
from rankwise.planning.lengths import unit_of
from rankwise.sources.base import ReadContext
from rankwise.sources.planned import continue_schedule, saved_bits
from rankwise.sources.streams.blend import Blend
from rankwise.sources.streams.buffers import Buffer, Buffers
from rankwise.sources.streams.collating import Planned
from rankwise.sources.streams.cursors import Item
from rankwise.sources.streams.dealers import Dealer
from rankwise.sources.streams.exchange import Exchange
from rankwise.sources.streams.holdings import Holdings
from rankwise.sources.streams.rounds import RoundSchedule
from rankwise.sources.streams.saved import Place, StreamProgress
from rankwise.state.position import BadExample, Position, Progress, StepInfo

_READ_AHEAD_BY_LOOP = 8  # the most batches that a framework or a wrapper is expected to hold untrained
_MOST_RECENT_BYTES = 100_000_000


class StreamPass:
    """It can be left and taken up again a few batches back, as between epochs that are counted in steps.

    Args:
        buffers: With its supplies started, unless `saved` is given.
        dealer: Plans each round.
        context: The ranks and the workers.
        epoch: As it goes into seeds.
        saved: The place and the entries of a checkpoint whose buffer is to be read again.
        batches: How many the epoch has had so far.
    """

    exchange: Exchange  # is set anew each time that the pass is taken up

    def __init__(
        self,
        buffers: Buffers,
        dealer: Dealer,
        context: ReadContext,
        *,
        epoch: int,
        saved: tuple[Place, Mapping[str, Any]] | None,
        batches: int,
    ) -> None:
        self.buffers = buffers
        self.context = context
        self.unit: str | None = None
        self.following: Place | None = None
        self._dealer = dealer
        self._epoch = epoch
        self._by_length = isinstance(buffers.selection, Blend) and buffers.selection.by_length
        self._names = list(buffers.supplies)
        self._holdings: Holdings | None = None
        self._spare: tuple[Item, int] | None = None  # what a filler repeats, with its source
        self._unreported: list[BadExample] = []
        workers = context.workers
        self._recent: deque[Planned] = deque(
            maxlen=workers.num_workers * (workers.prefetch_factor or 2) + _READ_AHEAD_BY_LOOP
        )
        self._upcoming = self._with_last_marked(self._batches(saved, batches))

    def has_place(self, position: Position) -> bool:
        """Whether it can go on from this position with nothing read again."""
        progress = position.progress
        if progress is self.following:
            return progress is not None and isinstance(self.buffers.selection, Blend)
        if not any(planned.step.progress is progress for planned in self._recent):
            return False
        assert isinstance(progress, StreamProgress)
        return self._is_in_step(progress.row, position.batches)

    def batches_after(self, progress: Progress | None) -> Iterator[Planned]:
        recent = deque(dropwhile(lambda planned: planned.step.progress is not progress, self._recent))
        while len(recent) > 1:
            recent.popleft()
            yield recent[0]._replace(step=replace(recent[0].step))
        recent.clear()
        while (upcoming := next(self._upcoming, None)) is not None:
            self._recent.append(upcoming)
            while len(self._recent) > 2 and sum(planned.size for planned in self._recent) > _MOST_RECENT_BYTES:
                self._recent.popleft()
            yield upcoming._replace(step=replace(upcoming.step))  # the loader writes into its copy

    def spares(self) -> Iterator[Planned]:
        """Batches of one example each, of those that this rank has at hand."""
        held = [] if self._holdings is None else self._holdings.at_hand()
        for item, source in chain([] if self._spare is None else [self._spare], held):
            yield self._planned(self._recent[-1].step, [(item, source)])
        yield from list(self._recent)

    def close(self) -> None:
        self._upcoming.close()
        self._recent.clear()
        self._holdings = None

    def _with_last_marked(self, batches: Iterator[Planned]) -> Generator[Planned, None, None]:
        """Whether a batch is the last is known only once the next is planned."""
        held = next(batches, None)
        for upcoming in batches:
            assert held is not None
            yield held
            held = upcoming
        self.following = self.buffers.following(self.exchange)
        if held is not None:
            assert isinstance(held.step.progress, StreamProgress)
            progress = replace(held.step.progress, ends_epoch=True, following=self.following)
            skipped = held.step.skipped + self._unreported
            yield held._replace(step=replace(held.step, last=True, progress=progress, skipped=skipped))

    def _batches(self, saved: tuple[Place, Mapping[str, Any]] | None, batches: int) -> Iterator[Planned]:
        is_last = False
        while not is_last:
            if saved is None:
                buffer = self.buffers.next(self.exchange, self._epoch)
                schedule, first_row = self._schedule(buffer, None), 0
            else:
                buffer = self.buffers.again(self.exchange, saved[0], self._epoch)
                schedule, first_row = self._saved_schedule(buffer, saved[1], batches)
            saved, is_last = None, buffer.round.is_last
            yield from self._round(buffer, schedule, first_row)

    def _schedule(self, buffer: Buffer, skipped: Bools | None) -> RoundSchedule:
        dealer, round = self._dealer, buffer.round
        dealing = dealer.deal(round, round.left_out(skipped), self.exchange)
        return RoundSchedule(
            round,
            dealing,
            skipped,
            replicas=self.context.replicas,
            accumulation=dealer.accumulation,
            padded=dealer.is_padded,
        )

    def _saved_schedule(self, buffer: Buffer, saved: Mapping[str, Any], batches: int) -> tuple[RoundSchedule, int]:
        items = len(buffer.round.examples)
        schedule, row = continue_schedule(saved, items, lambda skipped: self._schedule(buffer, skipped))
        if row == len(schedule) or self._is_in_step(row, batches):
            return schedule, row
        done, _ = saved_bits(saved, items)
        return self._schedule(buffer, done), 0

    def _is_in_step(self, row: int, batches: int) -> bool:
        return not self._dealer.keeps_steps_whole or (row - batches) % self._dealer.accumulation == 0

    def _round(self, buffer: Buffer, schedule: RoundSchedule, first_row: int) -> Iterator[Planned]:
        round, rank, rows = buffer.round, self.context.rank, len(schedule)
        self._unreported += [item.problem for item in buffer.items if item.problem is not None]
        holdings = self._holdings = Holdings(buffer, schedule, first_row, rank)
        if first_row < rows:
            self.unit = unit_of(round.lengths)
            self._spare = self._spare or holdings.shortest(self.exchange)
        amounts = self._source_amounts(buffer, schedule)
        for row in range(first_row, rows):
            own = holdings.take(row, self.exchange)
            assert self._spare is not None
            step = StepInfo(
                indices=[],
                rows=0,
                filler=not own,
                fillers=int(np.count_nonzero(schedule.sizes[row] == 0)),
                last=False,
                batches_left=None,
                real_length=float(schedule.real[row].sum()),
                padded_length=float(schedule.padded[row]) if not self._dealer.has_ready_batches else 0.0,
                step_examples=schedule.mean_step[0],
                step_length=schedule.mean_step[1],
                own_length=float(schedule.real[row, rank]),
                progress=StreamProgress(buffer.place, schedule, row + 1),
                source_amounts=None if amounts is None else dict(zip(self._names, amounts[row].tolist(), strict=True)),
                skipped=self._unreported,
            )
            self._unreported = []
            yield self._planned(step, own or [self._spare])
            # The next buffer fills as this one drains, which keeps the workers busy and memory level.
            if not round.is_last:
                self.buffers.stage((row + 1 - first_row) / (rows - first_row))

    def _planned(self, step: StepInfo, own: list[tuple[Item, int]]) -> Planned:
        items = [item for item, _ in own]
        sources = None if self._names == [""] else [self._names[source] for _, source in own]
        if self._dealer.has_ready_batches:
            indices = [(items[0].key, place) for place in range(items[0].examples)]
            lengths = None
        else:
            indices = [item.key if sources is None else (self._names[source], item.key) for item, source in own]
            lengths = np.array([item.length for item in items])
        step = replace(step, indices=indices, rows=len(indices), sources=sources)
        return Planned(step, [item.example for item in items], lengths, size=sum(item.size for item in items))

    def _source_amounts(self, buffer: Buffer, schedule: RoundSchedule) -> np.ndarray | None:
        """For a mix, how much of each source each row holds."""
        if self._names == [""]:
            return None
        planned, sources = schedule.planned, len(self._names)
        cells = schedule.dealing.row_of[planned] * sources + buffer.source_of[planned]
        weights = both_sides(buffer.round.lengths)[planned] if self._by_length else np.ones(len(planned))
        return np.bincount(cells, weights, minlength=len(schedule) * sources).reshape(-1, sources)
