"""Finds which example is in which row of a batch, as many collators sort their examples. This runs in workers."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from rankwise.planning.arrays import Bools, Floats, Ints
from rankwise.sources.contents import describe
from rankwise.sources.holding import pack, unpack
from rankwise.sources.workers import Examples
from rankwise.state.position import StepInfo
from rankwise.state.randomness import random_state, set_random_state

_CPU = torch.device("cpu")
_SAMPLE = 6  # examples of a batch that are collated again to check a rule
_LEAST_DRAWS = 32  # of a random collator's fields, after which none looks steady by chance
_FIRST_CHECKS = 2
_MOST_TIE_BREAKS = 8  # checks to choose between rules; examples that are all alike never decide it
_COMPARED_ELEMENTS = 2048  # of a row, spread over all of it
_DEEPEST_FIELD = 6


class _Rule(NamedTuple):
    """A way in which collators order their examples."""

    sign: int = 0  # 1 sorts from the shortest up, -1 from the longest down, and 0 keeps the order
    side: int | None = None  # the column of the lengths to sort by, or None for their sum
    reverses_ties: bool = False

    def order(self, lengths: Floats) -> Ints:
        """The place of the example in each row."""
        keys = self.sign * (lengths.sum(axis=1) if self.side is None else lengths[:, self.side])
        return np.argsort(-keys, kind="stable")[::-1] if self.reverses_ties else np.argsort(keys, kind="stable")


_KEEPS_ORDER = _Rule()


class RowOrder:
    """Follows one collator through a pass.

    A few examples are collated again, alone and in another order, and are looked for in the batch. If a rule such as
    "longest first" explains where they are, later batches are checked ever more seldom. If no rule does, every
    example of every batch is looked for.
    """

    def __init__(self, collate: Callable[[Examples], Any]) -> None:
        self._collate = collate
        self._rules: list[_Rule] | None = None  # that explain all batches so far, likeliest first
        self._batches = 0
        self._checks = 0
        self._is_tie_break = False  # whether the check that is due is only to choose between rules

    def copies_if_due(self, examples: Examples, *, evaluation: bool) -> list[Any] | None:
        """Copies of the examples if this batch is to be checked, as the collator may change the originals."""
        if len(examples) < 2:
            return None
        self._batches += 1
        lengths = _columns(examples)
        if self._rules is None:
            sides = [None, *range(lengths.shape[1])] if lengths.shape[1] > 1 else [None]
            sorts = [_Rule(sign, side, ties) for ties in (False, True) for side in sides for sign in (-1, 1)]
            self._rules = [_KEEPS_ORDER, *sorts]
        is_power_of_four = self._batches.bit_count() == 1 and self._batches.bit_length() % 2
        is_due = (
            self._checks < _FIRST_CHECKS
            or not self._rules
            or (evaluation and self._rules[0] != _KEEPS_ORDER)
            or (is_power_of_four and self._batches > 4)
        )
        may_break_ties = not is_due and len(self._rules) > 1 and self._checks < _MOST_TIE_BREAKS
        self._is_tie_break = may_break_ties and self._placed_differently(lengths) is not None
        return [_copied(example) for example in examples] if is_due or self._is_tie_break else None

    def of(self, batch: Any, examples: Examples, copies: list[Any] | None, *, evaluation: bool) -> list[int] | None:
        """For each row, the place of its example among `examples`. None if that cannot be told."""
        if len(examples) < 2 or self._rules is None:
            return list(range(len(examples)))
        if copies is not None:
            self._checks += 1
            users = random_state(_CPU)
            try:
                return self._checked(Examples(copies, examples.shape, examples.lengths), batch, evaluation)
            except _CannotRepeatError:
                if not self._rules:
                    return None
            finally:
                set_random_state(users, _CPU)
        if self._rules[0] == _KEEPS_ORDER:
            return list(range(len(examples)))
        return self._rules[0].order(_columns(examples)).tolist()

    def _placed_differently(self, lengths: Floats) -> Ints | None:
        """Two examples that the likeliest rule and another put in different rows, if there are any."""
        likeliest, *others = (rule.order(lengths) for rule in self._rules or ())
        for order in others:
            rows = np.flatnonzero(order != likeliest)
            if len(rows):
                return np.sort([likeliest[rows[0]], order[rows[0]]])
        return None

    def _checked(self, examples: Examples, batch: Any, evaluation: bool) -> list[int] | None:
        assert self._rules is not None
        lengths = _columns(examples)
        everyone = np.arange(len(lengths))
        disputed = self._placed_differently(lengths) if self._is_tie_break else None
        sample = _sample_of(lengths) if disputed is None else disputed
        trial = _Trial(self._collate, examples, first=int(sample[0]))
        if self._rules:
            fits = trial.fits(batch, everyone, sample)
            if fits is None and trial.hides_its_sorting(sample):
                self._rules = []
                return None
            rules = [rule for rule in self._rules if _allows(fits, np.argsort(rule.order(lengths))[sample])]
            # A batch may be in order by chance, but a large one is not sorted by chance. Each trial costs a collation.
            is_shown = fits is not None and _KEEPS_ORDER not in rules and len(lengths) >= 2 * _SAMPLE
            if not is_shown:
                other_order = np.roll(sample[::-1], 1) if len(sample) > 2 else sample[::-1]
                fits = trial.fits(trial.collated(other_order), other_order, other_order)
                rules = [rule for rule in rules if _allows(fits, np.argsort(rule.order(lengths[other_order])))]
            if rules and (rules[0] == _KEEPS_ORDER or not evaluation):
                self._rules = rules
                return rules[0].order(lengths).tolist()
        else:
            rules = []

        fits = trial.fits(batch, everyone, everyone)
        if fits is None and self._rules:  # what spoke against the rules was chance in a random field
            return self._rules[0].order(lengths).tolist()
        self._rules = [rule for rule in rules if _allows(fits, np.argsort(rule.order(lengths)))]
        if self._rules:
            return self._rules[0].order(lengths).tolist()
        rows = None if fits is None else _match(fits)
        if fits is None or rows is None or not trial.tells_apart(fits):
            return None
        return np.argsort(rows).tolist()


class _CannotRepeatError(Exception):
    """The collator fails on a part of a batch, as one that needs pairs of examples does."""


class _Trial:
    """Collates some of a batch's examples again. The `first` is collated twice, to see whether that is random."""

    def __init__(self, collate: Callable[[Examples], Any], examples: Examples, *, first: int) -> None:
        self.lengths = _columns(examples)
        self._collate = collate
        self._examples = examples
        self._alone: dict[tuple[int, int], Any] = {}
        before = describe(random_state(_CPU))
        self._is_random = describe(self.alone(first)) != describe(self.alone(first, draw=1))
        self._is_random |= describe(random_state(_CPU)) != before

    def collated(self, places: Ints) -> Any:
        shape, lengths = self._examples.shape, self._examples.lengths
        examples = Examples(
            [_copied(self._examples[place]) for place in places],
            None if shape is None else (len(places), *shape[1:]),
            None if lengths is None else lengths[places],
        )
        try:
            return self._collate(examples)
        except Exception as error:
            raise _CannotRepeatError from error

    def alone(self, place: int, *, draw: int = 0) -> Any:
        if (place, draw) not in self._alone:
            self._alone[place, draw] = self.collated(np.array([place]))
        return self._alone[place, draw]

    def fits(self, batch: Any, members: Ints, sought: Ints) -> Bools | None:
        """Whether each sought example may be in each row of a batch of `members`. None if no field shows it."""
        rows = {len(members), *(self._examples.shape or ())[:1]}
        draws = max(2, _LEAST_DRAWS // len(sought)) if self._is_random else 1
        singles = [self.alone(place, draw=draw) for draw in range(draws) for place in sought.tolist()]
        tables: list[Bools] = [
            np.logical_and.reduce(_where_found(column[: len(members)], parts).reshape(draws, len(sought), -1))
            for column, parts in _fields(batch, singles, rows, depth=0)
        ]
        # A field that is random, or that only numbers the rows, has no row for some example, and so is passed over.
        fits = None
        for table in sorted((table for table in tables if not table.all()), key=np.count_nonzero):
            narrower = table if fits is None else fits & table
            if _match(narrower) is not None:
                fits = narrower
        return fits

    def tells_apart(self, fits: Bools) -> bool:
        """Whether examples that fit the same rows are also equal, so that it does not matter which is where."""
        contents: dict[bytes, int] = {}
        for place, rows in enumerate(fits):
            own = describe(self.alone(place))[0]
            if contents.setdefault(rows.tobytes(), own) != own:
                return False
        return True

    def hides_its_sorting(self, sample: Ints) -> bool:
        """Whether unlike examples give one batch in two orders, as when they are sorted and then joined."""
        _, firsts = np.unique(self.lengths[sample], axis=0, return_index=True)
        unlike = sample[firsts]
        if len(unlike) < 2 or self._is_random:
            return False
        one, size = describe(self.collated(unlike))
        other, _ = describe(self.collated(unlike[::-1]))
        alone = [describe(self.alone(place)) for place in unlike.tolist()]
        holds_them = size > max(own for _, own in alone) + len(unlike)  # unlike a count or a sum
        return one == other and holds_them and len(set(alone)) > 1


def _columns(examples: Examples) -> Floats:
    lengths = np.zeros(len(examples)) if examples.lengths is None else examples.lengths
    return lengths.reshape(len(examples), -1)


def _copied(example: Any) -> Any:
    with suppress(Exception):
        return unpack(pack(example))
    with suppress(Exception):
        return copy.copy(example)
    return example


def _sample_of(lengths: Floats) -> Ints:
    """The shortest and longest examples, and two from the middle. Neighbors in length are likely to tie."""
    by_length = np.argsort(lengths.sum(axis=1), kind="stable")
    if len(by_length) > _SAMPLE:
        middle = len(by_length) // 2
        by_length = by_length[[0, 1, middle - 1, middle, -2, -1]]
    return np.sort(by_length)


def _allows(fits: Bools | None, rows: Ints) -> bool:
    return fits is None or bool(fits[np.arange(len(rows)), rows].all())


def _match(fits: Bools) -> Ints | None:
    """A row of its own for each example, or None. A short example may fit a longer one's row, so it chooses later."""
    is_free = np.ones(fits.shape[1], dtype=bool)
    rows = np.zeros(len(fits), dtype=np.int64)
    for example in np.argsort(fits.sum(axis=1), kind="stable"):
        choices = fits[example] & is_free
        if not choices.any():
            return None
        rows[example] = choices.argmax()
        is_free[rows[example]] = False
    return rows


def _fields(batch: Any, singles: list[Any], rows: set[int], depth: int) -> Iterator[tuple[Any, list[Any]]]:
    """Each part of a batch that has a row for each example, with the same part of each example that was alone."""
    if depth > _DEEPEST_FIELD or any(type(single) is not type(batch) for single in singles):
        return
    if isinstance(batch, PackedSequence):
        batch, *singles = (pad_packed_sequence(each, batch_first=True)[0] for each in (batch, *singles))
    if isinstance(batch, (torch.Tensor, np.ndarray)):
        for axis in range(min(2, batch.ndim)):  # recurrent models put time first
            if batch.shape[axis] in rows and all(single.shape[axis : axis + 1] == (1,) for single in singles):
                yield batch.swapaxes(0, axis), [single.swapaxes(0, axis)[0] for single in singles]
    elif isinstance(batch, Mapping):
        for name in batch:
            if all(name in single for single in singles):
                yield from _fields(batch[name], [single[name] for single in singles], rows, depth + 1)
    elif isinstance(batch, (list, tuple)):
        if len(batch) in rows and all(len(single) == 1 for single in singles):
            yield batch, [single[0] for single in singles]
        elif all(len(single) == len(batch) for single in singles):
            for part, *parts in zip(batch, *singles, strict=True):
                yield from _fields(part, parts, rows, depth + 1)
    elif hasattr(batch, "__dict__"):
        yield from _fields(dict(vars(batch)), [dict(vars(single)) for single in singles], rows, depth + 1)


def _where_found(rows: Any, singles: list[Any]) -> Bools:
    """Whether each row holds each single, with any padding on either side."""
    rows = [_as_array(row) for row in rows]
    by_shape = defaultdict(list)
    for place, single in enumerate(map(_as_array, singles)):
        by_shape[single.shape].append((place, single))
    found = np.zeros((len(singles), len(rows)), dtype=bool)
    for shape, alike in by_shape.items():
        holders = defaultdict(list)
        for place, row in enumerate(rows):
            if row.ndim == len(shape) and all(map(int.__ge__, row.shape, shape)):
                for ends in {shape, row.shape}:
                    holders[_elements(row, shape, ends)].append(place)
        for place, single in alike:
            found[place, holders[_elements(single, shape, shape)]] = True
    return found


def _as_array(value: Any) -> np.ndarray:
    """Numbers as an array, and anything else as its fingerprint."""
    with suppress(Exception):
        if isinstance(value, torch.Tensor):
            return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        if isinstance(value, (list, np.ndarray, np.generic)) and np.asarray(value).dtype.kind in "biufc":
            return np.asarray(value)
    return np.array(describe(value)[0])


def _elements(array: np.ndarray, shape: tuple[int, ...], ends: tuple[int, ...]) -> bytes:
    """Some elements from all over the block of this shape that stops at `ends`."""
    most = int(_COMPARED_ELEMENTS ** (1 / max(1, len(shape))))
    block = tuple(slice(end - size, end, 1 + size // most) for size, end in zip(shape, ends, strict=True))
    return array[block].tobytes()


class _UnknownOrder(Sequence[Any]):
    """Stands for a batch's indices or sources where only their number is known to be right."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"<{self._count} examples in an unknown order>"

    def __getitem__(self, place: Any) -> NoReturn:
        raise RuntimeError(
            "collate_fn changes the order of its examples, and the batch does not show which is in which row. So "
            "predictions, step.indices and step.sources would go to the wrong examples. Keep the order in collate_fn, "
            "or put a field such as each example's id into the batch."
        )


def without_order(step: StepInfo) -> StepInfo:
    """What is known of a batch whose rows could not be followed. Training needs no order, and goes on."""
    unknown: Any = _UnknownOrder(len(step.indices))
    return replace(step, indices=unknown, sources=None if step.sources is None else unknown)
