"""The examples that one rank holds during a round, and their way to the rank that trains on them."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from rankwise.planning.arrays import Ints
from rankwise.planning.cost import both_sides
from rankwise.sources.contents import pack
from rankwise.sources.streams.buffers import Buffer
from rankwise.sources.streams.cursors import Item
from rankwise.sources.streams.exchange import Exchange
from rankwise.sources.streams.rounds import RoundSchedule

_ROWS_SENT_AT_ONCE = 8  # few, so that examples in transit take little memory


class Holdings:
    """Takes over a buffer's items, and lets go of each as its batch is made. Items come with their source's number."""

    def __init__(self, buffer: Buffer, schedule: RoundSchedule, first_row: int, rank: int) -> None:
        round, dealing = buffer.round, schedule.dealing
        self._dealing = dealing
        self._rank = rank
        self._source_of = buffer.source_of
        self._is_common = len(round.starts) == 2
        part = round.part_of(0 if self._is_common else rank)
        is_due = dealing.row_of >= first_row
        self._own: Ints = part.start + np.flatnonzero(is_due[part])
        self._items = {number: buffer.items[number - part.start] for number in self._own.tolist()}
        buffer.items.clear()

        due = np.flatnonzero(is_due)
        self._shortest = int(due[both_sides(round.lengths)[due].argmin()]) if len(due) else None
        holder_of = np.searchsorted(round.starts, due, side="right") - 1
        moves = not self._is_common and bool((holder_of != dealing.rank_of[due]).any())
        self._sent_until = first_row if moves else len(schedule)
        if self._is_common:
            keeps = {*self._own[dealing.rank_of[self._own] == rank].tolist(), self._shortest}
            self._items = {number: item for number, item in self._items.items() if number in keeps}

    def shortest(self, exchange: Exchange) -> tuple[Item, int]:
        """The round's shortest item, from whichever rank holds it. Every rank must call, before any `take`."""
        assert self._shortest is not None
        item = self._items.get(self._shortest)
        if not self._is_common:
            item = next(filter(None, exchange.gather(lambda: None if item is None else _packed(item))))
        assert item is not None
        return item, int(self._source_of[self._shortest])

    def take(self, row: int, exchange: Exchange) -> list[tuple[Item, int]]:
        """This rank's items in a row. Every rank must call, for each row in turn."""
        if row >= self._sent_until:
            self._sent_until = row + _ROWS_SENT_AT_ONCE
            self._send(range(row, self._sent_until), exchange)
        return [(self._items.pop(number), int(self._source_of[number])) for number in self._dealing.own[row]]

    def at_hand(self) -> Iterator[tuple[Item, int]]:
        return ((item, int(self._source_of[number])) for number, item in self._items.items())

    def _send(self, rows: range, exchange: Exchange) -> None:
        row_of, rank_of = self._dealing.row_of[self._own], self._dealing.rank_of[self._own]
        leaving = (row_of >= rows.start) & (row_of < rows.stop) & (rank_of != self._rank)
        parcels: dict[int, dict[int, Item]] = defaultdict(dict)
        for number, rank in zip(self._own[leaving].tolist(), rank_of[leaving].tolist(), strict=True):
            parcels[rank][number] = _packed(self._items.pop(number))
        for parcel in exchange.send(parcels):
            self._items.update(parcel)


def _packed(item: Item) -> Item:
    return item._replace(example=pack(item.example))
