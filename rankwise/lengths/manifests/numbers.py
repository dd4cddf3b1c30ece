"""Numbers as people and spreadsheets write them."""

import re
import unicodedata
from typing import NamedTuple

_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_DECIMAL = re.compile(r"-?(?:\d++|(?=[.,]\d))(?:([.,])\d*+)?(?:[eE][-+]?\d+)?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([., '\u2019])\d{3}(?:\1\d{3}){0,4}(?:(?!\1)([.,])\d+)?")


class Number(NamedTuple):
    value: float
    decimal_mark: str = ""
    thousands_mark: str = ""
    ambiguous_mark: str = ""  # could be either, as in 1,234; `value` takes it as the decimal mark


def parse_number(text: str) -> Number | None:
    """Return the number in `text` with what it shows about its marks, or None if it holds none."""
    text = unicodedata.normalize("NFKC", text).strip().removeprefix("+")
    if match := _AMBIGUOUS.fullmatch(text):
        return Number(float(text.replace(",", ".")), ambiguous_mark=match[1])
    if match := _DECIMAL.fullmatch(text):
        return Number(float(text.replace(",", ".")), decimal_mark=match[1] or "")
    if match := _GROUPED.fullmatch(text):
        value = float(text.replace(match[1], "").replace(",", "."))
        return Number(value, decimal_mark=match[2] or "", thousands_mark=match[1])
    return None


def is_number(value: object) -> bool:
    return parse_number(value) is not None if isinstance(value, str) else type(value) in (int, float)
