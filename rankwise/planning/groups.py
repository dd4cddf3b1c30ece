"""Users' group labels as numbers. A batch holds examples of one group."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rankwise.planning.arrays import Floats, Ints, ascending, bounds_of
from rankwise.planning.lengths import as_lengths
from rankwise.planning.options import PlanOptions


class Groups(NamedTuple):
    """Example `i` has the label `labels[numbers[i]]`. Labels are numbered in the order in which they first appear."""

    numbers: Ints
    labels: list[Hashable]


def as_groups(labels: Any) -> Groups:
    """The groups of a list, array, tensor or column with one hashable label for each example."""
    if isinstance(labels, Groups):
        return labels
    if hasattr(labels, "detach"):
        labels = labels.detach().cpu().numpy()
    if isinstance(labels, str) and labels == "sources":
        raise TypeError("groups='sources' needs a Mix as the dataset. Give one, or a label for each example.")
    if isinstance(labels, (str, bytes, dict, set)) or not hasattr(labels, "__len__"):
        raise TypeError(f"groups={labels!r:.60} has no label for each example. Give a list or an array of them.")
    if isinstance(labels, np.ndarray) and labels.ndim == 1 and labels.dtype.kind in "iub" and len(labels):
        return _of_whole_numbers(labels)
    if hasattr(labels, "columns") and hasattr(labels, "to_numpy"):
        labels = labels.to_numpy()  # a table iterates over the names of its columns
    values = labels.to_pylist() if hasattr(labels, "to_pylist") else labels
    values = values.tolist() if hasattr(values, "tolist") else list(values)
    if not set(map(type, values)) <= {str, int}:
        values = [plain_label(value) for value in values]
    try:
        numbers = {label: number for number, label in enumerate(dict.fromkeys(values))}
    except TypeError as error:
        raise TypeError(f"groups holds a label that cannot be compared ({error}). Give strings or tuples.") from None
    if any(label != label for label in numbers):
        raise ValueError("groups holds NaN, so each such example would be a group of its own. Give them a label.")
    return Groups(np.fromiter(map(numbers.__getitem__, values), np.int32, len(values)), list(numbers))


def plain_label(label: Any) -> Hashable:
    """A label that compares by value. Tensors hash by identity, and arrays and lists not at all."""
    if hasattr(label, "tolist"):
        label = label.tolist()
    if not isinstance(label, (list, tuple)):
        return label
    parts = tuple(plain_label(part) for part in label)
    if isinstance(label, tuple) and all(new is old for new, old in zip(parts, label, strict=True)):
        return label  # so that a named tuple stays one
    return parts


def lengths_and_groups(lengths: Any, labels: Any, options: PlanOptions) -> tuple[Floats, Groups | None]:
    """A user's `lengths` and `groups`, checked against each other. Without lengths, every example has length 1."""
    groups = None if labels is None else as_groups(labels)
    if groups is None and options.sync_groups:
        raise ValueError("sync_groups=True has no groups to keep in step. Give groups=, a label for each example.")
    if lengths is None:
        if groups is None or options.batch_size is None or options.max_tokens or options.step_tokens or options.cost:
            raise ValueError(
                "lengths is missing, so batches cannot be sized. Give one for each example. It may be left out only "
                "with groups= and batch_size=, and no budget, where each group's examples are of one size."
            )
        lengths = np.ones(len(groups.numbers))
    lengths = as_lengths(lengths)
    if groups is not None and len(groups.numbers) != len(lengths):
        raise ValueError(
            f"groups has {len(groups.numbers)} labels but lengths has {len(lengths)}, so they cannot be matched. Give "
            "one label for each example, in dataset order."
        )
    return lengths, groups


def members_by_group(groups: Ints) -> Iterator[Ints]:
    """The places of each group's examples, from the lowest group up. Empty groups are left out."""
    sizes = np.bincount(groups)
    return iter(np.split(ascending(groups), bounds_of(sizes[sizes > 0])[1:-1]))


def _of_whole_numbers(labels: Ints) -> Groups:
    """Labels from a small range need no sorting."""
    lowest, highest = int(labels.min()), int(labels.max())
    if highest - lowest > len(labels) or highest > np.iinfo(np.int64).max:
        return as_groups(labels.tolist())
    offsets = labels.astype(np.int64) - lowest
    firsts = np.full(highest - lowest + 1, len(labels))
    np.minimum.at(firsts, offsets, np.arange(len(labels)))
    firsts = np.sort(firsts[firsts < len(labels)])
    numbers = np.empty(highest - lowest + 1, dtype=np.int32)
    numbers[offsets[firsts]] = np.arange(len(firsts))
    return Groups(numbers[offsets], labels[firsts].tolist())
