"""Users' lengths as one checked array."""

from typing import Any

import numpy as np

from rankwise.planning.arrays import Floats


def as_lengths(lengths: Any) -> Floats:
    """A read-only copy of a list, array, tensor, or Hugging Face or Arrow column, shaped (n,) or (n, sides)."""
    source = _unwrap(lengths)
    try:
        is_flat_list = isinstance(source, list) and source and isinstance(source[0], (int, float))
        # `fromiter` is quicker, as it need not look for a shape.
        values = np.fromiter(source, np.float64, len(source)) if is_flat_list else np.array(source, dtype=np.float64)
    except (TypeError, ValueError):
        raise ValueError(_describe_unreadable(source)) from None
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim and not len(values):
        raise ValueError("lengths is empty, so there is nothing to batch. Give one length for each example.")
    if values.ndim not in (1, 2) or not values.size:
        raise ValueError(
            f"lengths has shape {values.shape}, which cannot be matched to examples. "
            "Give one number for each example, or one for each of its sides."
        )
    if not (values.min() >= 0 and values.max() < np.inf):
        is_valid = (values >= 0) & (values < np.inf)
        bad = np.flatnonzero(~is_valid.reshape(len(values), -1).all(axis=1))
        raise ValueError(
            f"lengths[{bad[0]}] is {show(values[bad[0]])}, so its batch cannot be sized "
            f"({len(bad)} of {len(values)} lengths are missing, infinite or negative). "
            "Correct them, or remove those examples from the dataset and from lengths."
        )
    values.flags.writeable = False
    return values


def show(length: Any) -> str:
    """A length or a pair as the user would write it."""
    if np.ndim(length):
        return f"({', '.join(map(show, length))})"
    return f"{length:.12g}"


def unit_of(lengths: Floats) -> str:
    """What to call the lengths in a report: fractions can only be durations."""
    sample = lengths[:: max(1, len(lengths) // 4096)]
    return "tokens" if (sample == np.floor(sample)).all() else "seconds"


def _unwrap(lengths: Any) -> Any:
    if hasattr(lengths, "detach"):
        return lengths.detach().cpu().double().numpy()
    if hasattr(lengths, "column_name") and hasattr(lengths.source, "with_format"):
        # A Hugging Face column would be read row by row.
        lengths = lengths.source.with_format("arrow")[lengths.column_name][:]
    if hasattr(lengths, "to_pylist") and hasattr(lengths.type, "value_type"):
        return lengths.to_pylist()  # numpy reads an Arrow column of pairs as objects
    return lengths


def _describe_unreadable(lengths: Any) -> str:
    remedy = "Give a list, array, tensor or column with one number, or one pair, for each example."
    if hasattr(lengths, "__len__") and not isinstance(lengths, (str, dict, set)):
        shape = None
        for index, value in enumerate(lengths):
            try:
                found = np.array(value, dtype=np.float64).shape
            except (TypeError, ValueError):
                return f"lengths[{index}] is {value!r:.80}, which is not a number. {remedy}"
            if shape not in (None, found):
                return f"lengths[{index}] is {value!r:.80}, unlike the entries before it. {remedy}"
            shape = found
    return f"lengths is a {type(lengths).__name__}, which has no length for each index. {remedy}"
