"""Keeps a mix of streams to its shares."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from rankwise.planning.arrays import Floats
from rankwise.planning.cost import both_sides
from rankwise.sources.streams.exchange import StreamError
from rankwise.sources.streams.selection import Selection, Stock, Stocks, items_holding
from rankwise.sources.streams.supply import Supply

# A buffer ends where a source does, so that no example is in it twice. Where several sources would each cut it to
# less than this share of its size, it goes on to that share, and they make up for it in the next.
_SHORT_BUFFER = 0.25


@dataclass
class Account:
    """What a mix remembers of one source. Amounts are in the unit of the shares."""

    in_pass: int = 0  # the examples taken since the source last began
    size: int | None = None  # its examples, once they are known
    owed: float = 0.0  # the amount by which it is behind its share
    mean_amount: float = 1.0  # of an example


class Blend(Selection):
    """Takes each source's share of every buffer, over all ranks, and starts a source over when it has ended.

    Args:
        shares: By source name, in the order of the supplies. They add up to 1.
        sizes: The examples in each source, where that is known without reading it.
        by_length: Whether the shares are of the total length, and not of the examples.
        epoch_size: The examples in an epoch, or None for as many as the sources hold.
        counted: What is known from counting shards, which checkpoints keep so that it is done only once.
    """

    def __init__(
        self,
        shares: Mapping[str, float],
        sizes: Mapping[str, int],
        *,
        by_length: bool,
        epoch_size: int | None,
        counted: Mapping[str, Any],
    ) -> None:
        self.shares = dict(shares)
        self.taken = 0  # examples in this epoch
        self._accounts = {name: Account(size=sizes.get(name)) for name in shares}
        self.by_length = by_length
        self._epoch_size = epoch_size
        self._counted = counted

    def state(self) -> dict[str, Any]:
        accounts = {name: asdict(account) for name, account in self._accounts.items()}
        return {"taken": self.taken, "sources": accounts, "counted": dict(self._counted)}

    def load(self, state: Mapping[str, Any], names: Sequence[str]) -> None:
        """Takes a checkpoint's record of the sources in `names`."""
        self.taken = state["taken"]
        self._accounts.update({name: Account(**state["sources"][name]) for name in names})

    def give_back(self, name: str, examples: int) -> None:
        """Forgets examples that were taken and not trained, as they will be staged again."""
        self.taken -= examples
        returned = self._accounts[name]
        returned.in_pass -= examples
        returned.owed += examples * returned.mean_amount
        for other, account in self._accounts.items():
            account.owed -= self.shares[other] * examples * returned.mean_amount

    def portions(self, supplies: Sequence[Supply]) -> list[float]:
        accounts = self._accounts.values()
        wanted = np.array(
            [share / account.mean_amount for share, account in zip(self.shares.values(), accounts, strict=True)]
        )
        # The ranks that hold a source's shards make up for those that hold none.
        holding = np.array([max(1, supply.readers_left) / supply.spec.replicas for supply in supplies])
        is_held = np.array([supply.has_more for supply in supplies])
        portions = wanted / wanted.sum() / holding
        return (portions / max(1.0, portions[is_held].sum())).tolist()

    def is_over(self, supplies: Sequence[Supply]) -> bool:
        return self._examples_left() <= 0

    def prepare_next(self, supplies: Sequence[Supply]) -> None:
        for supply, account in zip(supplies, self._accounts.values(), strict=True):
            if not supply.readers_left:
                account.in_pass = 0
                following = supply.spec.epoch + 1
                supply.next_pass(following, None if supply.spec.dataset_epoch is None else following)

    def choose(self, stocks: Stocks) -> list[list[int]]:
        """Gives each example the point in the buffer at which its source's share calls for it, and cuts at one."""
        by_source = {name: [own[place] for own in stocks] for place, name in enumerate(self.shares)}
        active = {name: own for name, own in by_source.items() if self.shares[name]}
        amounts = {name: [self._amounts(stock) for stock in own] for name, own in active.items()}
        ending = [name for name, own in active.items() if all(stock.is_exhausted for stock in own)]
        for name in active:
            self._learn(name, amounts[name], is_ending=name in ending)

        points = {name: self._points(name, amounts[name]) for name in active}
        all_points = np.concatenate([own for name in active for own in points[name]])
        cut = self._cut(amounts, ending, all_points)
        count = int(min(int(np.count_nonzero(all_points <= cut)), self._examples_left()))
        is_taken = np.zeros(len(all_points), dtype=bool)
        is_taken[np.argsort(all_points, kind="stable")[:count]] = True
        pieces = iter(np.split(is_taken, np.cumsum([len(own) for name in active for own in points[name]])))
        counts = {name: [int(next(pieces).sum()) for _ in stocks] for name in active}

        self._settle(amounts, counts)
        return [
            [items_holding(by_source[name][rank], counts[name][rank]) if name in active else 0 for name in by_source]
            for rank in range(len(stocks))
        ]

    def _amounts(self, stock: Stock) -> Floats:
        """Of the stock's usable examples."""
        lengths = both_sides(stock.lengths)[stock.examples > 0]
        return np.maximum(lengths, 1e-9) if self.by_length else np.ones(len(lengths))

    def _learn(self, name: str, amounts: list[Floats], *, is_ending: bool) -> None:
        account = self._accounts[name]
        staged = sum(map(len, amounts))
        if staged:
            account.mean_amount = _total(amounts) / staged
        if is_ending:
            account.size = account.in_pass + staged
            if not account.size:
                raise StreamError(
                    f"The source {name!r} gave no examples, so it cannot have its share of the mix. Check its data, "
                    "and that it can be read more than once, or give it a weight of 0."
                )

    def _point_of(self, name: str, share_of_staged: Any, amounts: list[Floats]) -> Any:
        """The buffer's total amount at which so much of what is staged from a source is due."""
        return (share_of_staged * _total(amounts) - self._accounts[name].owed) / self.shares[name]

    def _points(self, name: str, amounts: list[Floats]) -> list[Floats]:
        middles = [(np.cumsum(own) - own / 2) / (own.sum() or 1) for own in amounts]
        return [self._point_of(name, own, amounts) for own in middles]

    def _cut(self, amounts: dict[str, list[Floats]], ending: list[str], all_points: Floats) -> float:
        """The buffer's total amount."""
        lasts_until = {name: self._point_of(name, 1.0, own) for name, own in amounts.items()}
        exact = min(lasts_until.values())
        limits = dict(lasts_until)
        for name in ending:
            account = self._accounts[name]
            limits[name] = (account.size or 0) * account.mean_amount / self.shares[name]
        short = _SHORT_BUFFER * min(limits.values())
        cutting_short = [name for name in ending if 0 < lasts_until[name] < short]
        # Near the epoch's end there may be no next buffer in which to make up.
        has_time = self._examples_left() > 4 * np.count_nonzero(all_points <= short)
        return short if exact > 0 and len(cutting_short) > 1 and has_time else exact

    def _settle(self, amounts: dict[str, list[Floats]], counts: dict[str, list[int]]) -> None:
        taken = {
            name: _total([own[:count] for own, count in zip(amounts[name], counts[name], strict=True)])
            for name in amounts
        }
        for name, account in self._accounts.items():
            if name not in taken:
                account.owed = 0.0
                continue
            account.owed += self.shares[name] * sum(taken.values()) - taken[name]
            account.in_pass += sum(counts[name])
            self.taken += sum(counts[name])

    def _examples_left(self) -> float:
        """An epoch of unknown size goes on until every source has ended once, which shows the size."""
        if self._epoch_size is not None:
            return max(0, self._epoch_size - self.taken)
        sizes = [account.size for name, account in self._accounts.items() if self.shares[name]]
        return np.inf if None in sizes else max(0, sum(filter(None, sizes)) - self.taken)


def _total(amounts: list[Floats]) -> float:
    return float(sum(own.sum() for own in amounts))
