"""Fills one buffer after another, in agreement with the other ranks, and reads a saved one again."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rankwise.planning.arrays import Ints, bounds_of
from rankwise.sources.streams import released
from rankwise.sources.streams.blend import Blend
from rankwise.sources.streams.cursors import Cursor, Item, Span
from rankwise.sources.streams.exchange import Answer, Exchange, NotRepeatedError, StreamError, one_for_each_rank
from rankwise.sources.streams.overlap import check_own_parts
from rankwise.sources.streams.reading_pool import Readers
from rankwise.sources.streams.rounds import Round
from rankwise.sources.streams.saved import Place
from rankwise.sources.streams.selection import Selection, Stock, Stocks, with_same_sides
from rankwise.sources.streams.supply import Supply, SupplyState, WorkerSupply

_IF_AUGMENTED = "If the examples are the same but for some random field, give the loader identify=."


@dataclass(frozen=True)
class BufferOptions:
    """How large a rank's buffer is, and whose it is."""

    count: int
    size: int  # in bytes
    is_common: bool  # every rank holds the same one
    identities: Mapping[str, Any]
    must_not_overlap: Mapping[str, str]  # the datasets that split themselves, each with its words for an error


class Buffer(NamedTuple):
    round: Round
    items: list[Item]  # this rank's part
    source_of: Ints  # for each item of the round
    place: Place


class _Commit(NamedTuple):
    """What a rank tells the others of its buffer. Each list has an entry for each dataset."""

    spans: list[list[Span]]
    stocks: list[Stock]  # in the buffer's order, which for shards is not that of staging
    size: int  # in bytes, over all datasets

    def contents(self) -> list[Any]:
        return [[(span.taken, span.checksum, span.ends) for span in own] for own in self.spans]


class Buffers:
    """Every rank must make the same calls, but for `stage`, which involves no other rank."""

    def __init__(
        self, supplies: Mapping[str, Supply], selection: Selection, readers: Readers, options: BufferOptions
    ) -> None:
        self.supplies = dict(supplies)
        self.selection = selection
        self.readers = readers
        self.number = 0  # of the next round
        self.identities = options.identities
        self._options = options
        self._portions: list[float] | None = None
        self._failure: Exception | None = None
        self._has_checked_overlap = False
        self._items: list[Item] = []
        self._stocks: list[Stock] = []

    @property
    def _all(self) -> list[Supply]:
        return list(self.supplies.values())

    def stage(self, share: float) -> None:
        """Reads until this share of the next buffer is staged. An error is kept, to be raised on all ranks."""
        if self._failure is not None:
            return
        self._portions = self._portions or self.selection.portions(self._all)
        try:
            for supply, portion in zip(self._all, self._portions, strict=True):
                supply.stage(share * portion * self._options.count, share * portion * self._options.size)
        except Exception as error:
            self._failure = error

    def next(self, exchange: Exchange, epoch: int) -> Buffer:
        self.stage(1)
        stocks = self._gather_stocks(exchange)
        counts = self.selection.choose(stocks)
        own_counts = counts[self._all[0].spec.rank]

        def commit() -> _Commit:
            return self._committed([supply.commit(count) for supply, count in zip(self._all, own_counts, strict=True)])

        return self._buffer(exchange, commit, epoch)

    def again(self, exchange: Exchange, place: Place, epoch: int) -> Buffer:
        """The buffer that a checkpoint was saved in."""

        def commit() -> _Commit:
            parts = [self._read_again(supply, place.supplies[name], place) for name, supply in self.supplies.items()]
            return self._committed(parts)

        return self._buffer(exchange, commit, epoch)

    def following(self, exchange: Exchange) -> Place | None:
        """What the next epoch must remember, now that this one has ended."""
        states: dict[str, SupplyState] = {}
        if isinstance(self.selection, Blend):
            self.selection.taken = 0
            cursors = exchange.gather(lambda: [[lane.cursor for lane in supply.lanes] for supply in self._all])
            for source, (name, supply) in enumerate(self.supplies.items()):
                spans = [[Span(cursor) for cursor in own[source]] for own in cursors[: supply.spec.replicas]]
                states[name] = SupplyState(supply.spec.epoch, spans, supply.started)
        elif isinstance(supply := self._all[0], WorkerSupply):
            finals = exchange.gather(supply.final_states)[: supply.spec.replicas]
            if any(state is not None for own in finals for state in own):
                states[""] = SupplyState(None, [[Span(Cursor(opening=state)) for state in own] for own in finals])
        self.number = 0
        return self._place(states, number=None, epoch=None) if states else None

    def _gather_stocks(self, exchange: Exchange) -> Stocks:
        own: list[Stock] = []

        def offer() -> Any:
            if self._failure is not None:
                raise self._failure
            own.extend(self.selection.stock(supply) for supply in self._all)
            return [len(stock.examples) for stock in own] if self._options.is_common else own

        offers = exchange.gather(offer)
        if self._options.is_common:  # only a limit in bytes can have made the counts differ
            offers = [[stock.first(count) for stock, count in zip(own, np.min(offers, axis=0), strict=True)]]
        return with_same_sides(offers)

    def _committed(self, parts: list[tuple[list[Span], list[Item]]]) -> _Commit:
        self._items = [item for _, items in parts for item in items]
        self._portions = None
        self._stocks = [Stock.of(items, is_exhausted=False) for _, items in parts]
        size = sum(item.size for item in self._items)
        return _Commit([spans for spans, _ in parts], [] if self._options.is_common else self._stocks, size)

    def _read_again(self, supply: Supply, state: SupplyState, place: Place) -> tuple[list[Span], list[Item]]:
        """By the dataset's own state if that gives the same examples, else by reading forward."""
        saved = state.spans[supply.spec.rank]
        if any(span.start.state is not None and not span.start.ended for span in saved):
            try:
                return self._read_spans(supply, state, place, is_last_try=False)
            except (NotRepeatedError, StreamError):
                pass  # some datasets fail on their own state; a fault in the data will show again
            # The dataset must be put back to where it was before the state was loaded.
            saved = [
                replace(
                    span,
                    start=span.start
                    if span.start.ended
                    else replace(span.start, state=None, opening=lane.cursor.opening),
                )
                for span, lane in zip(saved, supply.lanes, strict=True)
            ]
            state = replace(state, spans=[saved] * len(state.spans))
        return self._read_spans(supply, state, place, is_last_try=True)

    def _read_spans(
        self, supply: Supply, state: SupplyState, place: Place, *, is_last_try: bool
    ) -> tuple[list[Span], list[Item]]:
        supply.start(state)
        if place.records is not None:
            found = released.read_buffer_again(supply, place.records[supply.spec.rank], check_states=not is_last_try)
            if found is None:
                raise NotRepeatedError
            return found
        saved = state.spans[supply.spec.rank]
        supply.stage_again(saved)
        spans, items = supply.commit(len(supply.staged))
        for span, wanted in zip(spans, saved, strict=True):
            if (span.taken, span.checksum, span.ends) != (wanted.taken, wanted.checksum, wanted.ends):
                raise NotRepeatedError(span.start.shard)
        return spans, items

    def _agreed(self, answers: list[Answer]) -> list[_Commit]:
        """One commit for each rank that has a buffer of its own, if all that should be alike are."""
        first_of_rank: dict[int, int] = {}
        for process, answer in enumerate(answers):
            other = 0 if self._options.is_common else first_of_rank.setdefault(answer.rank, process)
            if other == process or answer.value.contents() == answers[other].value.contents():
                continue
            if self._options.is_common:
                raise StreamError(
                    f"With sharded=False every rank must read the same examples in the same order, but ranks 0 and "
                    f"{process} did not, so splitting them would lose and repeat some. Give the dataset's shuffling "
                    f"one seed on all ranks, or pass sharded=True if it splits itself. {_IF_AUGMENTED}"
                )
            raise StreamError(
                f"Rank {process} read other examples than rank {other}, which holds another part of the same model. "
                f"Shard the dataset by dataloader rank ({answer.rank} here), and seed its shuffling by that. "
                f"{_IF_AUGMENTED}"
            )
        commits = one_for_each_rank(answers)
        return commits[:1] if self._options.is_common else commits

    def _buffer(self, exchange: Exchange, commit: Callable[[], _Commit], epoch: int) -> Buffer:
        commits = self._agreed(exchange.gather_all(commit))
        stocks = with_same_sides([self._stocks] if self._options.is_common else [own.stocks for own in commits])
        states = {
            name: supply.advance([own.spans[source] for own in commits])
            for source, (name, supply) in enumerate(self.supplies.items())
        }
        is_last = self.selection.is_over(self._all)
        sizes = np.array([[len(stock.examples) for stock in own] for own in stocks])
        round = Round(
            lengths=np.concatenate([stock.lengths for own in stocks for stock in own]),
            examples=np.concatenate([stock.examples for own in stocks for stock in own]),
            starts=bounds_of(sizes.sum(axis=1)),
            key=epoch << 32 | self.number,
            is_last=is_last,
            size=sum(own.size for own in commits),
        )
        source_of = np.repeat(np.tile(np.arange(sizes.shape[1], dtype=np.int32), len(sizes)), sizes.ravel())
        items, self._items = self._items, []
        buffer = Buffer(round, items, source_of, self._place(states, self.number, epoch))
        self._check_overlap(exchange)
        self.selection.note(round, [own.spans[0] for own in commits])
        self.selection.prepare_next(self._all)
        self.number += 1
        return buffer

    def _place(self, states: Mapping[str, SupplyState], number: int | None, epoch: int | None) -> Place:
        is_released = number is not None and self._all[0].spec.is_released
        return Place(
            states, self._options.identities, number, epoch, self.readers.workers, self.selection.state(), is_released
        )

    def _check_overlap(self, exchange: Exchange) -> None:
        """The first buffer shows most faults. Lanes that shuffle all the data differently overlap only later."""
        for name, label in self._options.must_not_overlap.items():
            supply = self.supplies[name]
            assert isinstance(supply, WorkerSupply)
            if not self._has_checked_overlap or not supply.readers_left:
                check_own_parts(exchange.gather(supply.samples), label)
        self._has_checked_overlap = True
