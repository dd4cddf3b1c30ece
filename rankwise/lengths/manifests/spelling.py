"""Numbers as people and spreadsheets write them."""

import re
import unicodedata
from typing import NamedTuple

_EITHER = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_DECIMAL = re.compile(r"-?(?:\d+|(?=[.,]\d))(?:([.,])\d*)?(?:[eE][-+]?\d+)?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([., '\u2019])\d{3}(?:\1\d{3})*(?:(?!\1)([.,])\d+)?")


class Spelled(NamedTuple):
    value: float
    decimal: str = ""  # the mark that this number shows to be the decimal one
    grouping: str = ""  # the mark that it shows to part thousands
    doubtful: str = ""  # a mark that could be either, as in 1,234; `value` takes it as decimal


def parse_number(text: str) -> Spelled | None:
    """Return the number in `text` with what its marks reveal, or None if it holds none."""
    text = unicodedata.normalize("NFKC", text).strip().removeprefix("+")
    if match := _EITHER.fullmatch(text):
        return Spelled(float(text.replace(",", ".")), doubtful=match[1])
    if match := _DECIMAL.fullmatch(text):
        return Spelled(float(text.replace(",", ".")), decimal=match[1] or "")
    if match := _GROUPED.fullmatch(text):
        return Spelled(float(text.replace(match[1], "").replace(",", ".")), match[2] or "", match[1])
    return None


def is_number(value: object) -> bool:
    return parse_number(value) is not None if isinstance(value, str) else type(value) in (int, float)
