"""Finishes an epoch that was saved in format version 1 with the buffers that it would have had."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rankwise.lengths.digest import digest
from rankwise.planning.arrays import divide_up
from rankwise.sources.streams.cursors import Item, Span
from rankwise.sources.streams.dealers import Dealer
from rankwise.sources.streams.rounds import Round
from rankwise.sources.streams.selection import EqualWork, Stock, Stocks
from rankwise.sources.streams.supply import Supply

_TARGET_SHARE = 0.95


def read_buffer_again(
    supply: Supply, record: Mapping[str, Any], *, check_states: bool
) -> tuple[list[Span], list[Item]] | None:
    """The spans and items of a saved buffer, or None if the stream gave another. Version 1 kept only its lengths."""
    supply.stage(record["examples"] + 1, math.inf)  # one more shows whether the stream ends here
    spans, items = supply.commit(record["examples"])
    if digest(Stock.of(items, is_exhausted=False).lengths) != record["lengths"]:
        return None
    states = [(lane.cursor.state or {}).get("dataset") for lane in supply.lanes]
    if check_states and hashlib.sha256(repr(states).encode()).hexdigest()[:16] != record["end_states"]:
        return None
    return spans, items


class WholeTurns(EqualWork):
    """Each rank takes whole turns of its workers, until it has a little less work than the last round's least."""

    def __init__(self, dealer: Dealer, *, block: int, turns: int) -> None:
        super().__init__(dealer)
        self._block = block
        self._turns = turns
        self._target = math.inf

    def stock(self, supply: Supply) -> Stock:
        stock = super().stock(supply)
        if not supply.staged:
            return stock
        turn = np.array([item.position // self._block for item in supply.staged])
        turn -= turn[0]
        has_enough = np.cumsum(self._dealer.costs(stock.lengths)) >= self._target
        last_turn = min(self._turns - 1, turn[has_enough].min(initial=self._turns))
        return stock.first(int(np.count_nonzero(turn <= last_turn)))

    def choose(self, stocks: Stocks) -> list[list[int]]:
        return [[len(stock.examples)] for (stock,) in stocks]

    def note(self, round: Round, spans: Sequence[Sequence[Span]]) -> None:
        costs = []
        for rank, own in enumerate(spans):
            cost = self._dealer.costs(round.lengths[round.part_of(rank)]).sum()
            if cost and len(spans) > 1 and not all(span.ends for span in own):
                costs.append(cost * self._turns / divide_up(max(span.taken for span in own), self._block))
        self._target = _TARGET_SHARE * min(costs, default=math.inf)
