"""Which columns hold the lengths, and in what unit, as far as their names tell."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rankwise.lengths.manifests.errors import ManifestError, quote, quote_all
from rankwise.lengths.manifests.numbers import is_number

Samples = Mapping[str, Sequence[object]]  # each column's first values

_UNITS = {
    "milliseconds": {"ms", "msec", "millis", "milliseconds"},
    "seconds": {"s", "sec", "secs", "seconds"},
    "tokens": {"tokens", "ntokens", "toks", "tok", "token"},
    "frames": {"frames", "nframes", "frame"},
    "samples": {"samples", "nsamples"},
}
_UNIT_WORDS = set().union(*_UNITS.values())
_DURATIONS = {"duration", "durations", "dur"}
_LENGTHS = {"length", "lengths", "len", "lens", "seqlen", "seqlens"} | _DURATIONS
_COUNTERS = {"n", "num", "count", "counts", "number", "total"}
_SIZES = {"n", "size", "sizes", "count", "words", "chars", "characters", "residues"}
_NOT_LENGTHS = {"start", "begin", "end", "stop", "offset", "id", "ids", "index", "rate", "per", "shift"}


class ChosenFields(NamedTuple):
    """The fields to read: a length for each side, or with `span` the start and the end of one."""

    fields: tuple[str, ...]
    span: bool = False
    unit: str | None = None  # set where the format tells what the names do not

    @property
    def labels(self) -> tuple[str, ...]:
        return (f"{self.fields[1]} - {self.fields[0]}",) if self.span else self.fields


def words(name: str) -> list[str]:
    """Split a name so that `numTokens`, `Num Tokens` and `num_tokens` compare equal."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:200]).casefold())


def same_name(first: str, second: str) -> bool:
    return first == second or "".join(words(first)) == "".join(words(second)) != ""


def unit_of(name: str) -> str | None:
    if {"input", "ids"}.issubset(words(name)):
        return "tokens"
    return next((unit for unit, spellings in _UNITS.items() if spellings.intersection(words(name))), None)


def is_duration(name: str) -> bool:
    return bool(_DURATIONS.intersection(words(name)))


def is_only_about_length(name: str) -> bool:
    """True for `duration (ms)`, and false for `too few frames`."""
    return set(words(name)) <= _LENGTHS | _COUNTERS | _UNIT_WORDS


def is_sought(name: str, wanted: Sequence[str] = ()) -> bool:
    """Whether this is a name that the user asked for, or one that a length would have."""
    if any(same_name(name, one) for one in wanted):
        return True
    parts = set(words(name))
    units = parts & _UNIT_WORDS
    if not parts & _COUNTERS:
        units -= {"s", "tok", "token", "frame"}  # `frame_count` is a length, and `frame` a position
    return bool(parts & _LENGTHS or units) and not parts & _NOT_LENGTHS and not name.strip()[:1].isdigit()


def choose(samples: Samples, wanted: Sequence[str]) -> ChosenFields:
    """Select the `wanted` columns, or else the one whose name says that it is the length."""
    numeric = [name for name, values in samples.items() if any(map(is_number, values))]
    span = _find_span(numeric)
    if len(wanted) == 1 and not any(same_name(name, wanted[0]) for name in samples):
        if span and same_name(span.labels[0], wanted[0]):
            return span
        wanted = wanted[0].split(",")
    if wanted:
        return ChosenFields(find_all(samples, wanted))

    lists = [name for name, values in samples.items() if any(isinstance(value, list) for value in values)]
    named = [name for name in samples if is_sought(name) and name not in lists]
    top_level = [name for name in named if "." not in name]  # nested objects have durations of their own
    candidates = (
        [name for name in top_level if name in numeric]
        # `tokens` may hold text, but `length` and `num_tokens` are meant as numbers whatever they hold.
        or [name for name in top_level if (_LENGTHS | _COUNTERS).intersection(words(name))]
        or [name for name in lists if same_name(name, "input_ids") or same_name(name, "tokens")]
    )
    if span and not candidates:
        return span
    candidates = candidates or [name for name in named if name in numeric]
    candidates = candidates or [name for name in numeric if _SIZES.intersection(words(name))]
    if len(candidates) == 1:
        return ChosenFields((candidates[0],))

    usable = candidates or numeric + lists
    if not usable:
        raise ManifestError(
            f"no column holds numbers; the columns are {quote_all(samples)}. "
            "To measure text or audio, use rankwise.compute_lengths and save its result with numpy.save."
        )
    problem = "several columns could be the length:"
    if not candidates:
        problem = "no column is named like a length, and a number may be a label; those with numbers or lists are"
    example = quote(usable[0])
    raise ManifestError(
        f"{problem} {quote_all(usable)}. Name one or more, as in --column {example} (column={example} in Python)."
    )


def find_all(samples: Samples, wanted: Sequence[str]) -> tuple[str, ...]:
    """The `wanted` columns, as the file spells them."""
    return tuple(_find(samples, name) for name in wanted)


def _find(samples: Samples, wanted: str) -> str:
    matches = [wanted] if wanted in samples else [name for name in samples if same_name(name, wanted)]
    if len(matches) > 1:
        raise ManifestError(f"{quote(wanted)} matches {quote_all(matches)}. Give the exact name.")
    if not matches:
        raise ManifestError(f"there is no column {quote(wanted)}. Name one of {quote_all(samples)}.")
    return matches[0]


def _find_span(numeric: Sequence[str]) -> ChosenFields | None:
    """Find two names that differ only as `start_time` and `end_time` do."""
    by_words = {tuple(words(name)): name for name in numeric}
    for parts, name in by_words.items():
        for start, end in [("start", "end"), ("start", "stop"), ("begin", "end")]:
            if parts[:1] == (start,) and (partner := by_words.get((end, *parts[1:]))):
                return ChosenFields((name, partner), span=True)
    return None
