"""A text file as numbered lines, or as blocks of whole lines."""

from collections import deque
from typing import TextIO

from rankwise.lengths.manifests.errors import ManifestError

MAX_RECORD = 64_000_000  # characters; one record has to fit in memory


def too_long(line: int) -> ManifestError:
    return ManifestError(
        f"a record is longer than {MAX_RECORD:,} characters, the most that is read. "
        "Look for an unclosed quote, or write the lengths to a file of their own.",
        f"line {line}",
    )


class Lines:
    """Hands out each line once; `number` is that of the last line handed out."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.queue: deque[str] = deque()
        self.number = 0
        self.latest_block = ""

    def peek(self) -> str | None:
        """Return the next line without taking it, or None at the end."""
        if not self.queue:
            self.enqueue(self._rest_of_line(self.number + 1))
        return self.queue[0] if self.queue else None

    def take(self) -> str | None:
        if not self.queue and self.peek() is None:
            return None
        self.number += 1
        return self.queue.popleft()

    def block(self, size: int) -> str:
        """Read about `size` characters of whole lines, which the caller must count or enqueue."""
        text = self._stream.read(size)
        if text and not text.endswith("\n"):
            text += self._rest_of_line(self.number + text.count("\n") + 1)
        if text:
            self.latest_block = text = text if text.endswith("\n") else text + "\n"
        return text

    def enqueue(self, block: str) -> None:
        if block:  # not splitlines(), which also breaks at characters that transcripts may hold
            self.queue.extend(block.removesuffix("\n").split("\n"))

    def _rest_of_line(self, number: int) -> str:
        text = self._stream.readline(MAX_RECORD + 1)
        if len(text) > MAX_RECORD:
            raise too_long(number)
        return text
