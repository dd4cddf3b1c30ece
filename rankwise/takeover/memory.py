"""Has the planner count what a collator adds to a batch, beyond the lengths of its examples."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rankwise.planning import PlanOptions
from rankwise.planning.arrays import Floats
from rankwise.planning.cost import example_memory
from rankwise.sources.holding import unpack
from rankwise.takeover.collator import Padding, probe_collator

# A row that is taken to hold this many times the longest length makes memory go by rows alone.
_ROWS_ALONE = 2**16


def limits_for_padding(padding: Padding, lengths: Floats, options: PlanOptions) -> dict[str, Any]:
    """The changes to `options` under which batches fit in memory as this collator makes them."""
    limits = _added_tokens(padding, options)
    is_one_fixed_row = options.packed and not padding.follows_lengths  # which its tokens alone limit
    if options.step_tokens is not None or is_one_fixed_row:
        return limits
    return limits | _rows(padding, lengths, replace(options, **limits))


def limits_for_stream(
    collate_fn: Callable[[Any], Any], options: PlanOptions, examples: list[Any], lengths: Floats
) -> dict[str, Any]:
    """The same, from the examples of a stream's first buffer."""
    padding = probe_collator(_Unpacking(examples), lengths, collate_fn)
    return limits_for_padding(padding, lengths, options)


class _Unpacking:
    """A buffer's examples as a dataset."""

    def __init__(self, examples: list[Any]) -> None:
        self._examples = examples

    def __getitem__(self, index: int) -> Any:
        return unpack(self._examples[index])


def _added_tokens(padding: Padding, options: PlanOptions) -> dict[str, Any]:
    """Counts special tokens, and rounding up to a multiple."""
    if options.cost or options.buckets or options.packed:
        return {}  # these say what is padded to
    if not padding.follows_lengths and (options.step_tokens is None or options.max_tokens is None):
        return {}
    if padding.multiple > 1 and options.quadratic_length in (None, "auto"):
        return {"cost": padding.padded_length}
    return {"row_length": padding.multiple - 1 + padding.added}


def _rows(padding: Padding, lengths: Floats, options: PlanOptions) -> dict[str, Any]:
    """Counts what a row holds whatever its length: an image, or all of it at a fixed length."""
    longest = float(example_memory(lengths, replace(options, max_tokens=None)).max()) or 1
    row_length = padding.row_length
    if not padding.follows_lengths:
        longest = longest if options.cost else max(longest, padding.multiple)
        row_length = _ROWS_ALONE * longest
    max_tokens = options.max_tokens
    if isinstance(max_tokens, float):
        # The user's limit is in tokens. It still allows as many of the longest rows, and no batch of more tokens.
        max_tokens += row_length * max(1, max_tokens // longest)
    return {"row_length": options.row_length + row_length, "max_tokens": max_tokens}
