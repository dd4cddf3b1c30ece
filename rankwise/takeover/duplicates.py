"""Groups within which no two examples share a text, which would be a false negative for an in-batch loss."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence, Set
from itertools import islice

import numpy as np

from rankwise.planning.arrays import Ints, divide_up

_MOST_TRADES_TRIED = 200


def without_duplicates(rows: Sequence[Set[Hashable]], batch_size: int) -> Ints:
    """A group for each row, such that no text is in two rows of one group.

    The groups are few, so that each has lengths to choose from. All but one hold whole batches, unless the texts
    repeat so often that they cannot.
    """
    rows_with = Counter(text for row in rows for text in row)
    repeated = [[text for text in row if rows_with[text] > 1] for row in rows]
    rivals = np.array([sum(rows_with[text] - 1 for text in row) for row in repeated])
    batches = divide_up(len(rows), batch_size)
    # With twice as many groups as a row has rivals, there is a choice among those that hold none of them.
    shares = np.array_split(range(batches), min(batches, 2 * rivals.max() + 1))
    sizes = [len(share) * batch_size for share in shares]
    sizes[0] -= batches * batch_size - len(rows)

    groups = _Groups(repeated, sizes)
    shuffled = np.random.default_rng(0).permutation(len(rows))
    for row in shuffled[np.argsort(-rivals[shuffled], kind="stable")].tolist():  # the hardest to place come first
        if not groups.place(row) and not groups.trade(row):
            groups.room.append(batch_size)
            groups.place(row)
    return np.array([groups.of_row[row] for row in range(len(rows))])


class _Groups:
    """Groups that are being filled."""

    def __init__(self, texts: list[list[Hashable]], sizes: list[int]) -> None:
        self.room = sizes
        self.of_row: dict[int, int] = {}
        self._texts = texts
        self._groups_with: dict[Hashable, set[int]] = defaultdict(set)
        self._latest = -1

    def place(self, row: int) -> bool:
        """Puts a row into the next group in turn that has room and none of its texts, if there is one."""
        for offset in range(1, len(self.room) + 1):
            group = (self._latest + offset) % len(self.room)
            if self.room[group] and self._fits(row, group):
                self._latest = group
                self._add(row, group)
                return True
        return False

    def trade(self, row: int) -> bool:
        """Gives a row the place of a recent one that can move to another group, if there is one."""
        with_room = [group for group, room in enumerate(self.room) if room]
        for other, group in islice(reversed(self.of_row.items()), _MOST_TRADES_TRIED):
            free = (one for one in with_room if self._fits(other, one))
            if self._fits(row, group) and (target := next(free, None)) is not None:
                self.room[group] += 1
                for text in self._texts[other]:
                    self._groups_with[text].remove(group)
                self._add(other, target)
                self._add(row, group)
                return True
        return False

    def _fits(self, row: int, group: int) -> bool:
        return not any(group in self._groups_with[text] for text in self._texts[row])

    def _add(self, row: int, group: int) -> None:
        self.of_row[row] = group
        self.room[group] -= 1
        for text in self._texts[row]:
            self._groups_with[text].add(group)
