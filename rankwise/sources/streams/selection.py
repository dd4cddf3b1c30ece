"""Chooses how many of the examples that the ranks have staged go into the next buffer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rankwise.planning.arrays import Floats, Ints
from rankwise.sources.streams.cursors import Item, Span
from rankwise.sources.streams.dealers import Dealer
from rankwise.sources.streams.exchange import StreamError
from rankwise.sources.streams.rounds import Round
from rankwise.sources.streams.supply import Supply


class Stock(NamedTuple):
    """What one rank has staged from one dataset."""

    lengths: Floats  # zero for an item with no examples
    examples: Ints
    is_exhausted: bool

    @classmethod
    def of(cls, items: Sequence[Item], *, is_exhausted: bool) -> "Stock":
        examples = np.array([item.examples for item in items], dtype=np.int32)
        try:
            usable = np.array([item.length for item in items if item.examples], dtype=np.float64)
        except ValueError:
            raise _mixed_sides() from None
        lengths = np.zeros((len(items), *usable.shape[1:]))
        lengths[examples > 0] = usable
        return cls(lengths, examples, is_exhausted)

    def first(self, count: int) -> "Stock":
        return Stock(self.lengths[:count], self.examples[:count], self.is_exhausted and count >= len(self.examples))


Stocks = list[list[Stock]]  # by rank, then by dataset


def with_same_sides(stocks: Stocks) -> Stocks:
    """A stock with no usable example cannot know whether lengths are pairs."""
    shapes = {stock.lengths.shape[1:] for own in stocks for stock in own if stock.examples.any()}
    if len(shapes) > 1:
        raise _mixed_sides()
    sides = shapes.pop() if shapes else ()

    def matched(stock: Stock) -> Stock:
        return stock if stock.examples.any() else stock._replace(lengths=np.zeros((len(stock.examples), *sides)))

    return [[matched(stock) for stock in own] for own in stocks]


def _mixed_sides() -> StreamError:
    return StreamError("length gave one number for some examples and a pair for others. Give all the same kind.")


class Selection(ABC):
    """Every rank has one, and all come to the same choices."""

    @abstractmethod
    def portions(self, supplies: Sequence[Supply]) -> list[float]:
        """The share of this rank's buffer to stage from each dataset."""

    @abstractmethod
    def choose(self, stocks: Stocks) -> list[list[int]]:
        """How many of its first items each stock gives."""

    @abstractmethod
    def is_over(self, supplies: Sequence[Supply]) -> bool:
        """Whether the buffer that was committed last ends the epoch."""

    def stock(self, supply: Supply) -> Stock:
        """What this rank offers."""
        return Stock.of(supply.staged, is_exhausted=supply.is_exhausted)

    def note(self, round: Round, spans: Sequence[Sequence[Span]]) -> None:  # noqa: B027
        """Is told of each round, with the spans of its first dataset."""

    def prepare_next(self, supplies: Sequence[Supply]) -> None:  # noqa: B027
        """Is called after each commit, before anything more is staged."""

    def state(self) -> dict[str, Any] | None:
        """What a checkpoint must hold, as plain data."""
        return None


class EqualWork(Selection):
    """One dataset, read to its end. Each rank that has enough takes the same amount of work, so that none waits."""

    def __init__(self, dealer: Dealer) -> None:
        self._dealer = dealer

    def portions(self, supplies: Sequence[Supply]) -> list[float]:
        return [1.0]

    def is_over(self, supplies: Sequence[Supply]) -> bool:
        return not supplies[0].readers_left

    def choose(self, stocks: Stocks) -> list[list[int]]:
        flat = [stock for (stock,) in stocks]
        if all(stock.is_exhausted for stock in flat):
            return [[len(stock.examples)] for stock in flat]
        work = [np.cumsum(np.where(stock.examples > 0, self._dealer.costs(stock.lengths), 0)) for stock in flat]
        totals = [own[-1] for own, stock in zip(work, flat, strict=True) if not stock.is_exhausted and own[-1]]
        least = min(totals, default=np.inf)
        level = [
            own.first(max(1, int(np.searchsorted(sums, least, side="right"))))
            for own, sums in zip(flat, work, strict=True)
        ]
        usable = self._dealer.whole_steps([stock.lengths[stock.examples > 0] for stock in level])
        return [[items_holding(stock, count)] for stock, count in zip(level, usable, strict=True)]


def items_holding(stock: Stock, usable: int) -> int:
    """The longest run of a stock's first items that holds no more than `usable` usable ones."""
    return int(np.searchsorted(np.cumsum(stock.examples > 0), usable, side="right"))
