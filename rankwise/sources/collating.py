"""Makes a batch of the examples that can be used, and says which those are. This runs in workers."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from rankwise.sources.row_order import RowOrder
from rankwise.sources.workers import Examples
from rankwise.state.position import BadExample

MOST_BAD_IN_A_ROW = 10_000  # an iterator that only ever raises would never fill a batch

_MOST_FRUITLESS_SEARCHES = 3
_MOST_FIELDS = 16  # a longer list is taken to hold examples
_HOW_TO_SKIP = "Repair or remove it, or give the loader skip_bad_examples=0.01 to skip up to 1% of the examples."


class BadExampleError(RuntimeError):
    """An example could not be read, or more were skipped than `skip_bad_examples` allows."""


def unreadable(name: str, error: Exception, *, skip: bool) -> BadExample:
    """The record of an example that could not be read. Unless `skip` is true, this raises instead.

    `name` says where the example is, such as "example 17" or "example 3 of the shard 'a.tar'".
    """
    reason = f"{type(error).__name__}: {error}"
    if not skip:
        raise BadExampleError(f"Could not read {name} ({reason}), so the run stops. {_HOW_TO_SKIP}") from error
    return BadExample(name, reason)


class Collated(NamedTuple):
    """A batch, and what became of the examples that were meant for it."""

    batch: Any  # None if no example is left
    kept: list[int]  # the places, among those examples, of the ones that are in the batch, row by row
    skipped: list[BadExample]
    is_ordered: bool = True  # False if `collate_fn` reorders in a way that could not be followed


class Collator:
    """Calls the user's `collate_fn`, and finds the examples on which it fails, those that it drops, and their rows.

    Args:
        collate_fn: The user's function.
        skip: Whether an example on which it fails is skipped. If not, its error is raised, with the example named.
        packed: Whether it joins examples, so that a batch's rows say nothing of how many it holds.
    """

    def __init__(self, collate_fn: Callable[[Any], Any], *, skip: bool, packed: bool) -> None:
        self._collate_fn = collate_fn
        self._skip = skip
        self._searches_left = 0 if packed else _MOST_FRUITLESS_SEARCHES
        self._has_fewer_rows = False
        self._order = None if getattr(collate_fn, "keeps_order", False) else RowOrder(self._collate)

    def __call__(self, examples: Examples, name_of: Callable[[int], str], *, evaluation: bool = False) -> Collated:
        """Collates the examples. `name_of(place)` names one of them for messages, as for `unreadable`."""
        if self._order is None or (self._has_fewer_rows and not evaluation):
            return self._usable(examples, name_of)
        copies = self._order.copies_if_due(examples, evaluation=evaluation)
        collated = self._usable(examples, name_of)
        if self._has_fewer_rows and not evaluation:
            return collated  # no row stands for an example, so there is none to follow
        kept = collated.kept
        if len(kept) < len(examples):
            examples = examples.at(kept)
            copies = None if copies is None else [copies[place] for place in kept]
        order = self._order.of(collated.batch, examples, copies, evaluation=evaluation)
        if order is None:
            return collated._replace(is_ordered=False)
        return collated._replace(kept=[kept[place] for place in order])

    def _usable(self, examples: Examples, name_of: Callable[[int], str]) -> Collated:
        kept = list(range(len(examples)))
        skipped = []
        try:
            batch = self._collate(examples)
        except Exception as error:
            errors = self._errors_alone(examples)
            if not (self._skip and errors):
                error.add_note(_describe_failure([name_of(place) for place in errors or kept], alone=bool(errors)))
                raise
            skipped = [unreadable(name_of(place), own, skip=True) for place, own in errors.items()]
            kept = [place for place in kept if place not in errors]
            examples = examples.at(kept)
            batch = self._collate(examples)
        if is_empty(batch, examples=len(examples)):
            return Collated(None, [], skipped)
        dropped = self._dropped(examples, batch)
        return Collated(batch, [place for at, place in enumerate(kept) if at not in dropped], skipped)

    def _collate(self, examples: Examples) -> Any:
        try:
            # A copy, as the function may sort or empty its list.
            return self._collate_fn(Examples(examples, examples.shape, examples.lengths)) if examples else None
        except StopIteration as error:  # a DataLoader would take it for the end of the data
            raise RuntimeError("collate_fn raised StopIteration.") from error

    def _errors_alone(self, examples: Examples) -> dict[int, Exception]:
        """The error of each example that cannot be collated even alone, by its place."""
        errors = {}
        for place, example in enumerate(examples):
            try:
                self._collate(Examples([example], examples.shape))
            except Exception as error:
                errors[place] = error
        return errors

    def _dropped(self, examples: Examples, batch: Any) -> set[int]:
        """The places of the examples that `collate_fn` left out of a batch that is not empty."""
        missing = {place for place, example in enumerate(examples) if example is None}
        if not (missing or self._searches_left):
            return set()
        rows = _row_counts(batch, len(examples))
        if len(examples) in rows and examples.shape is None:
            return set()
        is_explained = examples.shape is not None or len(examples) - len(missing) in rows
        if is_explained or not self._searches_left or min(rows, default=len(examples)) >= len(examples):
            return missing
        dropped = {place for place, example in enumerate(examples) if self._is_dropped_alone(example)}
        if len(examples) - len(dropped) in rows:
            return dropped
        # This function's rows are not examples, and searching every batch would double its work.
        self._searches_left -= 1
        self._has_fewer_rows = True
        return missing

    def _is_dropped_alone(self, example: Any) -> bool:
        try:
            return is_empty(self._collate(Examples([example])), examples=1)
        except Exception:
            return True  # it was left with nothing to stack


def is_empty(batch: Any, *, examples: int) -> bool:
    """Whether `collate_fn` made a batch of nothing, such as None, [] or {"x": torch.empty(0)}, from some examples."""
    if batch is None:
        return True
    if isinstance(batch, (torch.Tensor, np.ndarray)):
        return batch.ndim > 0 and len(batch) == 0
    if isinstance(batch, list) and len(batch) == examples:
        return all(entry is None for entry in batch)  # these may be the examples, and one may have no tokens
    if isinstance(batch, (Mapping, list, tuple)):
        parts = batch.values() if isinstance(batch, Mapping) else batch
        return all(is_empty(part, examples=examples) for part in parts)
    return False


def _row_counts(batch: Any, examples: int) -> set[int]:
    """How many rows each part of a batch has."""
    if isinstance(batch, PackedSequence):
        return {int(batch.batch_sizes[0])}
    if isinstance(batch, (torch.Tensor, np.ndarray)):
        return {len(batch)} if batch.ndim else set()
    if isinstance(batch, Mapping):
        return {rows for part in batch.values() for rows in _row_counts(part, examples)}
    if not isinstance(batch, (list, tuple)):
        return set()
    # A short list or tuple holds either examples or, like that from `default_collate`, fields.
    fields = batch if len(batch) <= _MOST_FIELDS else ()
    inner = {rows for part in fields for rows in _row_counts(part, examples)}
    are_fields_of_fewer = len(batch) > 1 and len(inner) == 1 and min(inner) < examples == len(batch)
    return inner if are_fields_of_fewer else inner | {len(batch)}


def _describe_failure(names: list[str], *, alone: bool) -> str:
    listed = ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
    if not alone:
        return f"collate_fn raised this on the batch of {listed}, though on none of them alone."
    return f"collate_fn raises on {listed}. If the fault is in the data: {_HOW_TO_SKIP}"
