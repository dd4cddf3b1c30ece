"""Which columns hold the lengths, and in what unit."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rankwise.lengths.manifests.errors import ManifestError, quote, quote_all
from rankwise.lengths.manifests.spelling import is_number

Samples = Mapping[str, Sequence[object]]  # each column's first values

_UNITS = {
    "milliseconds": {"ms", "msec", "millis", "milliseconds"},
    "seconds": {"s", "sec", "secs", "seconds"},
    "tokens": {"tokens", "ntokens", "toks", "tok", "token"},
    "frames": {"frames", "nframes", "frame"},
    "samples": {"samples", "nsamples"},
}
_UNIT_WORDS = {word for marks in _UNITS.values() for word in marks}
_DURATIONS = {"duration", "durations", "dur"}
_LENGTHS = {"length", "lengths", "len", "lens", "seqlen", "seqlens"} | _DURATIONS
_COUNTERS = {"n", "num", "count", "counts", "number", "total"}
_WEAK_NAMES = {"n", "size", "sizes", "count", "words", "chars", "characters", "residues"}
_NOT_LENGTHS = {"start", "begin", "end", "stop", "offset", "id", "ids", "index", "rate", "per", "shift"}
_SPANS = [("start", "end"), ("start", "stop"), ("begin", "end")]


@dataclass(frozen=True)
class Selection:
    """The fields to read: one length, two lengths, or with `span` the start and the end of one."""

    fields: tuple[str, ...]
    span: bool = False
    known_unit: str | None = None  # set where the format tells what the names do not

    @property
    def labels(self) -> tuple[str, ...]:
        return (f"{self.fields[1]} - {self.fields[0]}",) if self.span else self.fields

    def unit(self, field: str) -> str | None:
        named = set(words(field))
        if "input" in named and "ids" in named:
            named.add("tokens")
        return self.known_unit or next((unit for unit, marks in _UNITS.items() if named & marks), None)


def words(name: str) -> list[str]:
    """Split a name so that `numTokens`, `Num Tokens` and `num_tokens` compare equal."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def same_name(first: str, second: str) -> bool:
    return first == second or "".join(words(first)) == "".join(words(second)) != ""


def is_duration(name: str) -> bool:
    return bool(_DURATIONS.intersection(words(name)))


def is_plain_name(name: str) -> bool:
    """Whether the name is about length and nothing else, as `duration (ms)` is."""
    return set(words(name)) <= _LENGTHS | _COUNTERS | _UNIT_WORDS


def names_length(name: str) -> bool:
    named = set(words(name))
    units = _UNIT_WORDS & named
    if not named & _COUNTERS:
        units -= {"s", "tok", "token", "frame"}
    return bool(named & _LENGTHS or units) and not named & _NOT_LENGTHS and not name.strip()[:1].isdigit()


def is_sought(name: str, wanted: Sequence[str]) -> bool:
    """Whether this is a name that the user asked for, or one that a length would have."""
    return any(same_name(name, one) for one in wanted) or names_length(name)


def choose(samples: Samples, wanted: Sequence[str]) -> Selection:
    """Select the `wanted` columns, or else the one obvious column; never guess between several."""
    if len(wanted) == 1 and not any(same_name(name, wanted[0]) for name in samples):
        if (span := _span(samples)) and same_name(span.labels[0], wanted[0]):
            return span
        wanted = wanted[0].split(",", 1)
    if wanted:
        return Selection(tuple(_find(samples, name) for name in wanted))

    numeric = [name for name, values in samples.items() if any(map(is_number, values))]
    lists = [name for name, values in samples.items() if any(isinstance(one, list) for one in values)]
    named = [name for name in numeric if names_length(name)]
    # "tokens" may be text, but "length" and "num_tokens" are meant as numbers whatever they hold.
    meant = [name for name in samples if names_length(name) and (_LENGTHS | _COUNTERS) & set(words(name))]
    strong = (
        [name for name in named if "." not in name]  # nested objects have durations of their own
        or [name for name in meant if "." not in name and name not in lists]
        or [name for name in lists if same_name(name, "input_ids") or same_name(name, "tokens")]
    )
    if not strong and (span := _span(samples)):
        return span
    candidates = (
        strong
        or named
        or [name for name in numeric if _WEAK_NAMES.intersection(words(name))]
        or [name for name in numeric if name.isdecimal()]
    )
    if len(candidates) == 1:
        return Selection((candidates[0],))
    if candidates:
        raise ManifestError(
            f"several columns could be the length: {quote_all(candidates)}. {_how_to_name(candidates[0])}"
        )
    if usable := numeric + lists:
        raise ManifestError(
            f"no column is named like a length; those with numbers or lists are {quote_all(usable)}. "
            + _how_to_name(usable[0])
        )
    raise ManifestError(
        f"no column holds numbers; the columns are {quote_all(samples)}. "
        "To measure text or audio, use rankwise.compute_lengths and save its result with numpy.save."
    )


def _how_to_name(example: str) -> str:
    return f"Name one or two, as in --column {quote(example)} (column={quote(example)} in Python)."


def _find(samples: Samples, wanted: str) -> str:
    matches = [wanted] if wanted in samples else [name for name in samples if same_name(name, wanted)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ManifestError(f"{quote(wanted)} matches {quote_all(matches)}. Give the exact name.")
    raise ManifestError(f"there is no column {quote(wanted)}. Name one of {quote_all(samples)}.")


def _span(samples: Samples) -> Selection | None:
    by_words = {tuple(words(name)): name for name, values in samples.items() if any(map(is_number, values))}
    for key, name in by_words.items():
        for start, end in _SPANS:
            if key[:1] == (start,) and (other := by_words.get((end, *key[1:]))):
                return Selection((name, other), span=True)
    return None
