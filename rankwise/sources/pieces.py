"""Cuts documents that are too long for the budget or for the model."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from rankwise.planning import as_lengths
from rankwise.planning.options import one_of, whole_number
from rankwise.sources.workers import read_examples, set_dataset_epoch


class Pieces:
    """A dataset of documents, seen as pieces of at most `max_length`. It uses no communication.

    Each piece is an example to a loader, so it is trained once an epoch and resumes exactly. A document is a sequence,
    or a dict or tuple of fields. Fields as long as the document are cut, and the others go whole with every piece.

    Args:
        dataset: Anything that can be read by index.
        lengths: The exact length of each document.
        max_length: The length of the longest piece.
        keep: "all" splits a long document into the fewest pieces, of equal length. "first" truncates it.

    Attributes:
        lengths: The length of each piece, to give to the loader.
        documents: For each piece, the index of its document.
        starts: For each piece, where it starts in its document.

    Example:
        >>> pieces = Pieces([[1, 2, 3, 4, 5], [6]], [5, 1], max_length=3)
        >>> list(pieces), pieces.lengths.tolist()
        ([[1, 2], [3, 4, 5], [6]], [2, 3, 1])
    """

    def __init__(
        self, dataset: Any, lengths: ArrayLike, *, max_length: int, keep: Literal["all", "first"] = "all"
    ) -> None:
        one_of("keep", keep, ("all", "first"))
        max_length = whole_number("max_length", max_length)
        given = as_lengths(lengths)
        if given.ndim != 1 or (given != np.floor(given)).any():
            raise ValueError(
                "Pieces cannot cut by two-sided or fractional lengths. Give each document's number of tokens or frames."
            )
        if hasattr(dataset, "__len__") and len(dataset) != len(given):
            raise ValueError(
                f"The dataset has {len(dataset)} documents but lengths has {len(given)}, so they would be cut at the "
                "wrong places. Give one length for each document, in dataset order."
            )
        self.dataset = dataset
        self._whole_lengths = given.astype(np.int64)
        kept = self._whole_lengths if keep == "all" else np.minimum(self._whole_lengths, max_length)
        counts = np.maximum(-(-kept // max_length), 1)
        self.documents = np.repeat(np.arange(len(kept)), counts)
        number = np.arange(len(self.documents)) - (np.cumsum(counts) - counts)[self.documents]
        # Equal pieces leave no scrap of a few tokens, which would be trained with almost no context.
        length, count = kept[self.documents], counts[self.documents]
        self.starts = length * number // count
        self.lengths = length * (number + 1) // count - self.starts

    def __len__(self) -> int:
        return len(self.documents)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        wanted = list(dict.fromkeys(self.documents[indices].tolist()))
        documents = dict(zip(wanted, read_examples(self.dataset, wanted), strict=True))
        return [self._piece(index, documents[self.documents[index]]) for index in indices]

    def set_epoch(self, epoch: int) -> None:
        """Passes the epoch on to the dataset."""
        set_dataset_epoch(self.dataset, epoch)

    def _piece(self, index: int, document: Any) -> Any:
        number = self.documents[index]
        whole_length = int(self._whole_lengths[number])
        start, length = int(self.starts[index]), int(self.lengths[index])
        sizes = _sizes_in(document)
        if length == whole_length and max(sizes, default=0) <= whole_length:
            return document
        if whole_length not in sizes or (length < whole_length and {whole_length - 1, whole_length + 1} & sizes):
            raise ValueError(
                f"Document {number} has fields of the lengths {sorted(sizes)}, but lengths[{number}] is "
                f"{whole_length}, so cutting it would lose or misalign tokens. Give exact lengths, and shift labels "
                "after the cut."
            )
        return _cut(document, whole_length, slice(start, start + length))


def _is_sequence(value: Any) -> bool:
    return isinstance(value, (list, str, bytes, range)) or getattr(value, "ndim", 0) > 0


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, Mapping):
        return list(value.values())
    return list(value) if isinstance(value, tuple) else None


def _sizes_in(value: Any, *, is_field: bool = False) -> set[int]:
    """The lengths of a document's sequences. A string in a field is a name or the raw text, and is not cut."""
    parts = _parts(value)
    if parts is not None:
        return {size for part in parts for size in _sizes_in(part, is_field=True)}
    return {len(value)} if _is_sequence(value) and not (is_field and isinstance(value, str)) else set()


def _cut(value: Any, whole_length: int, piece: slice, *, is_field: bool = False) -> Any:
    parts = _parts(value)
    if parts is None:
        return value[piece] if _sizes_in(value, is_field=is_field) == {whole_length} else value
    cut = [_cut(part, whole_length, piece, is_field=True) for part in parts]
    if isinstance(value, Mapping):
        return dict(zip(value, cut, strict=True))
    return value._make(cut) if hasattr(value, "_make") else tuple(cut)
