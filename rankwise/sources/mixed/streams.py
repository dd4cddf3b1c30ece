"""Chooses how much of each stream of a mix comes next, so that every buffer keeps to the shares."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from rankwise.distributed.exchange import Exchange, StreamError
from rankwise.planning.arrays import Floats
from rankwise.planning.cost import both_sides
from rankwise.progress import Bar, Tally, is_rank_zero, print_once
from rankwise.sources import libraries
from rankwise.sources.collating import MOST_BAD_IN_A_ROW
from rankwise.sources.mix import Mix, check_same_shares
from rankwise.sources.shards import Shards

# A buffer ends where a source does, so that no example is in it twice, but not before it holds so many steps.
_LEAST_STEPS = 4


@dataclass
class _Account:
    """What a mix remembers of one source. Amounts are in the unit of the shares."""

    in_pass: int = 0  # the examples taken since the source last began
    size: int | None = None  # its examples, once they are known
    owed: float = 0.0  # the amount by which it is behind its share
    mean_amount: float = 1.0  # of an example
    amount_in_pass: float | None = None
    is_new: bool = False  # its size was unknown when the epoch began


class Offered(NamedTuple):
    """The next examples of one source on one rank."""

    lengths: Floats
    is_all: bool  # the rank has no others in this pass


class Choice(NamedTuple):
    """An offered example is taken if its point, the mix's total amount when it falls due, is no later than `cut`."""

    points: list[list[Floats]]  # of the usable items, by rank and then by dataset
    cut: float
    restarts: list[int]  # the datasets that end at the cut, and go on into their next pass in this buffer
    rest: float = 0.0  # if there are any, the amount that the buffer is to get after the cut


class Mixer:
    """Takes each source's share of every buffer, over all ranks. Every rank has one, and all choose alike.

    Args:
        mix: The sources and their weights.
        length: The user's function.
        sharded: Whether the sources that are not `Shards` split themselves.

    Attributes:
        shares: In the order of the sources, from `update_shares`.
        counted: The examples and the total length of the sources whose shards have been counted.
    """

    def __init__(self, mix: Mix, length: Callable[[Any], Any], *, sharded: bool) -> None:
        self.by_length = mix.share_of == "length"
        self.shares = [1 / len(mix.sources)] * len(mix.sources)
        self.counted: dict[str, list[float]] = {}
        self._mix = mix
        self._length = length
        self._taken = 0  # examples in this epoch
        self._accounts = [_Account(is_new=True) for _ in mix.sources]
        for account, source in zip(self._accounts, mix.sources.values(), strict=True):
            # What a dataset that splits itself calls its length may be its own part or the whole.
            if libraries.is_indexed(source) and not sharded:
                account.size, account.is_new = len(source), False

    def state(self) -> dict[str, Any]:
        """What a checkpoint must hold, as plain data."""
        accounts = dict(zip(self._mix.sources, map(asdict, self._accounts), strict=True))
        return {"taken": self._taken, "sources": accounts, "counted": dict(self.counted)}

    def load(self, state: Mapping[str, Any], names: Sequence[str]) -> None:
        """Takes a checkpoint's record of the sources in `names`."""
        self._taken = state["taken"]
        self.counted.update({name: counts for name, counts in state["counted"].items() if name in names})
        for number, name in enumerate(self._mix.sources):
            if name in names:
                saved = state["sources"][name]
                self._accounts[number] = _Account(**{"is_new": saved["size"] is None, **saved})

    def update_shares(self, exchange: Exchange, own_part: slice, *, skips_bad: bool = False) -> None:
        """Takes up the mix's present weights. Every rank must call, and counts `own_part` of any shards to count."""
        sizes = {}
        for name in self._mix.sources_without_weight():
            if isinstance(self._mix.sources[name], Shards):
                examples, length = self._counts(name, exchange, own_part, skips_bad=skips_bad)
                sizes[name] = length if self.by_length else examples
                account = self._accounts[list(self._mix.sources).index(name)]
                if account.size is None:
                    account.size, account.is_new = int(examples), False
        by_rank = exchange.gather(lambda: (self._mix.shares(sizes), None))
        check_same_shares(by_rank)
        self.shares = list(by_rank[0][0].values())

    @property
    def mean_amount(self) -> float:
        """Of an example of the mix."""
        return 1 / sum(share / account.mean_amount for share, account in self._sources())

    @property
    def examples_left(self) -> float:
        """Those that the epoch still needs. One that must learn a stream's size lasts until that has been read once."""
        if self._mix.epoch_size is not None:
            return max(0, self._mix.epoch_size - self._taken)
        active = [(share, account) for share, account in self._sources() if share]
        if any(account.size is None for _, account in active):
            return math.inf
        whole = sum(account.size or 0 for _, account in active)
        read_once = [(own.size or 0) * own.mean_amount / share for share, own in active if own.is_new]
        return max(0, max(whole, round(max(read_once, default=0) / self.mean_amount)) - self._taken)

    def wanted(self, examples: float) -> list[float]:
        """How many of the next so many examples each source is to give, with what it is behind by."""
        amount = examples * self.mean_amount
        return [(share * amount + max(0, own.owed)) / own.mean_amount if share else 0 for share, own in self._sources()]

    def choose(
        self,
        offers: Sequence[Sequence[Offered]],
        *,
        step: float,
        groups_need: float,
        has_set_steps: bool,
        rest: float | None,
    ) -> Choice:
        """Where to cut the offers.

        Args:
            offers: By rank, then by dataset.
            step: The examples of an optimizer step.
            groups_need: The examples with which every group could fill its batches once.
            has_set_steps: Whether the buffer will be trimmed to whole steps.
            rest: What the last choice left to do, within one buffer.
        """
        least = max(_LEAST_STEPS * step, 2 * groups_need) * self.mean_amount
        by_source = [[own[number] for own in offers] for number in range(len(self.shares))]
        amounts = [[self._amounts(offer.lengths) for offer in own] for own in by_source]
        active = [number for number, share in enumerate(self.shares) if share]
        ending = [number for number in active if all(offer.is_all for offer in by_source[number])]
        for number in active:
            self._learn(number, amounts[number], is_ending=number in ending)
        points = [
            [self._points(number, own, rank) for number, own in enumerate(amounts)] for rank in range(len(offers))
        ]

        lasts_until = {number: self._point(number, _total(amounts[number])) for number in active}
        full = min((lasts_until[number] for number in active if number not in ending), default=math.inf)
        first_end = min((lasts_until[number] for number in ending), default=math.inf)
        step, left = step * self.mean_amount, self.examples_left * self.mean_amount
        spare = step if has_set_steps else 0  # which is given back, to leave whole steps
        cut = min(full, max(first_end, least) + spare if rest is None else rest)

        # A source that has ended sits out the rest of the buffer and makes up for it in the next, if it can.
        is_near_end = left <= cut + least
        horizon = left if left <= cut else max(cut - spare, cut / 2 if rest is None else -math.inf)
        restarts = []
        for number in ending:
            account = self._accounts[number]
            missing = self.shares[number] * (min(cut, left) - lasts_until[number]) / account.mean_amount
            is_unused = rest is None and not _total(amounts[number])
            is_needed = missing > (account.size or 0) / 2 or (is_near_end and has_set_steps and missing >= 1)
            if is_unused or (is_needed and lasts_until[number] < horizon):
                restarts.append(number)
        if not restarts:
            return Choice(
                points, min(cut, first_end) if is_near_end and not has_set_steps and rest is None else cut, []
            )
        end = min(lasts_until[number] for number in restarts)
        return Choice(points, end, [number for number in restarts if lasts_until[number] == end], cut)

    def settle(self, taken: Sequence[Sequence[Floats]]) -> float:
        """Notes the lengths that each rank has taken of each dataset, and gives their total amount."""
        amounts = [[self._amounts(own[number]) for own in taken] for number in range(len(self.shares))]
        total = sum(map(_total, amounts))
        for (share, account), own in zip(self._sources(), amounts, strict=True):
            account.owed = account.owed + share * total - _total(own) if share else 0.0
            account.amount_in_pass = self._amount_in_pass(account) + _total(own)
            account.in_pass += sum(map(len, own))
            self._taken += sum(map(len, own))
        return total

    def give_back(self, name: str, examples: int) -> None:
        """Forgets examples that were taken and not trained, as they will be offered again."""
        returned = self._accounts[list(self._mix.sources).index(name)]
        amount = examples * returned.mean_amount
        self._taken -= examples
        returned.amount_in_pass = self._amount_in_pass(returned) - amount
        returned.in_pass -= examples
        returned.owed += amount
        for share, account in self._sources():
            account.owed -= share * amount

    def next_pass(self, number: int) -> None:
        """Notes that a source starts over."""
        account = self._accounts[number]
        if self.shares[number] and account.in_pass > 0 and account.size is None:
            account.size = account.in_pass
        account.in_pass, account.amount_in_pass = 0, 0.0

    def next_epoch(self) -> None:
        """Notes that the epoch is over."""
        self._taken = 0
        for account in self._accounts:
            account.is_new = account.size is None

    def _sources(self) -> list[tuple[float, _Account]]:
        return list(zip(self.shares, self._accounts, strict=True))

    def _amounts(self, lengths: Floats) -> Floats:
        return np.maximum(both_sides(lengths), 1e-9) if self.by_length else np.ones(len(lengths))

    def _amount_in_pass(self, account: _Account) -> float:
        return account.in_pass * account.mean_amount if account.amount_in_pass is None else account.amount_in_pass

    def _learn(self, number: int, amounts: list[Floats], *, is_ending: bool) -> None:
        account = self._accounts[number]
        examples = account.in_pass + sum(map(len, amounts))
        amount = self._amount_in_pass(account) + _total(amounts)
        # The mean of a whole pass is the same whatever the buffers were.
        if examples > 0 and amount > 0 and (is_ending or not (account.is_new and account.size)):
            account.mean_amount = amount / examples
        if is_ending:
            account.size = examples
            if examples <= 0:
                raise StreamError(
                    f"The source {list(self._mix.sources)[number]!r} gave no examples, so it cannot have its share of "
                    "the mix. Check its data, and that it can be read more than once, or give it a weight of 0."
                )

    def _point(self, number: int, amount: Any) -> Any:
        """The mix's total amount at which so much of a source is due."""
        return (amount - self._accounts[number].owed) / self.shares[number]

    def _points(self, number: int, amounts: list[Floats], rank: int) -> Floats:
        own = amounts[rank]
        if not self.shares[number] or not len(own):
            return np.full(len(own), math.inf)
        return self._point(number, (np.cumsum(own) - own / 2) / own.sum() * _total(amounts))

    def _counts(self, name: str, exchange: Exchange, own_part: slice, *, skips_bad: bool) -> list[float]:
        def amount(example: Any) -> float:
            return float(np.sum(self._length(example))) if self.by_length else 0.0

        def count() -> tuple[float, float]:
            source, examples, length = self._mix.sources[name], 0, 0.0
            own = source.shards[own_part]
            with Bar(Tally(f"Counting {name}", len(own), name="shards"), shown=is_rank_zero()) as bar:
                for number, shard in enumerate(own, 1):
                    amounts = map(amount, source.read(shard))
                    for own_amount in _without_errors(amounts) if skips_bad else amounts:
                        examples += 1
                        length += own_amount
                    bar.advance(number)
            return examples, length

        if name not in self.counted:
            print_once(f"rankwise: reading all of {name!r} to learn its size. Give the mix weights= to spare that.")
            self.counted[name] = np.sum(exchange.gather(count), axis=0).tolist()
        return self.counted[name]


def _without_errors(values: Iterator[float]) -> Iterator[float]:
    """Leaves out the examples that fail. They are reported when they are read for training."""
    in_a_row = 0
    while in_a_row < MOST_BAD_IN_A_ROW:
        try:
            yield next(values)
            in_a_row = 0
        except StopIteration:
            return
        except Exception:
            in_a_row += 1


def _total(amounts: list[Floats]) -> float:
    return float(sum(own.sum() for own in amounts))
