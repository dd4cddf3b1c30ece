"""What a reader raises, and how it quotes the user's text."""

import reprlib
from collections.abc import Collection

NO_EXAMPLES = "holds no examples. Check that the file was written in full."

_QUOTER = reprlib.Repr()
_QUOTER.maxstring = 60
_QUOTER.maxlist = 20


class ManifestError(ValueError):
    """A manifest cannot be read with certainty. The message gives the file, the place and the remedy."""

    def __init__(self, problem: str, place: str = "") -> None:
        super().__init__(problem)
        self.problem, self.place, self.path = problem, place, ""

    def __str__(self) -> str:
        where = ", ".join(filter(None, [self.path, self.place]))
        return f"{where}: {self.problem}" if where else self.problem


def quote(value: object) -> str:
    """Return `value` short, and with control characters escaped."""
    return _QUOTER.repr(value)


def quote_all(values: Collection[object]) -> str:
    return quote(list(values))[1:-1]
