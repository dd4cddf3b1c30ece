"""A text file in blocks, so that it is never all in memory."""

import re
from collections.abc import Iterator
from typing import TextIO

from rankwise.lengths.manifests.errors import ManifestError

BLOCK_SIZE = 1 << 18
MAX_RECORD = 64_000_000  # characters


def blocks(text: TextIO, *, ending: str = "\n") -> Iterator[str]:
    """Yield the rest of `text` in blocks that stop after an `ending`. The last one stops after a newline."""
    unfinished: list[str] = []
    while piece := text.read(BLOCK_SIZE):
        end = piece.rfind(ending) + 1
        if end:
            yield "".join([*unfinished, piece[:end]])
            unfinished = []
        unfinished.append(piece[end:])
        if sum(map(len, unfinished)) > MAX_RECORD:
            raise ManifestError(
                f"a record is longer than {MAX_RECORD:,} characters, the most that is read. "
                "Write the lengths to a file of their own, one a line."
            )
    if any(unfinished):
        yield "".join([*unfinished, "\n"])


def locate_line(block: str, skipped: re.Pattern[str], first_line: int, row: int) -> str:
    """Return the place of a block's `row`-th line, of those left when `skipped` is taken out."""
    # A carriage return stands for a line break inside a row. Reading in text mode has left no others.
    block = skipped.sub(lambda lines: "\r" * lines[0].count("\n"), "\n" + block)
    rows_before = "\n".join(block.split("\n", row + 1)[:-1])
    line = first_line + row + rows_before.count("\r")
    return f"line {line}"
