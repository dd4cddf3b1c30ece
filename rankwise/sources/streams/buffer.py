"""One rank's buffer of examples, and what it tells the other ranks about it."""

import hashlib
import pickle
import traceback
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rankwise.loading.sampler import digest
from rankwise.loading.streams.reader import Chunk, Cursor
from rankwise.planning import PlanOptions
from rankwise.planning.arrays import Floats, Ints
from rankwise.planning.cost import example_costs


def text_digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


@dataclass
class Report:
    rank: int
    start: list[Cursor]
    record: dict[str, Any]  # enough to read the buffer again and to know that it is the same
    ended: bool
    error: str | None
    lengths: Floats = field(default_factory=lambda: np.zeros(0))
    fewest_batches: int = 0
    spare: bytes | None = None  # an example to repeat on ranks that have none
    first: str = ""


class Buffer:
    """Grows by whole turns of the workers, so that reading again from `start` gives the same order."""

    def __init__(self, chunks: Iterator[Chunk], start: list[Cursor], options: PlanOptions) -> None:
        self._chunks, self._options = chunks, options
        self.start, self.cursors = start, list(start)
        self.examples: list[Any] = []
        self._lengths: list[Floats] = []
        self._keys: list[Ints] = []
        self.turns, self.cost = 0, 0.0
        self.error: str | None = None

    def following(self) -> "Buffer":
        return Buffer(self._chunks, self.cursors, self._options)

    @property
    def ended(self) -> bool:
        return self.error is not None or all(cursor.ended for cursor in self.cursors)

    def fill(self, turns: float, cost: float = np.inf) -> None:
        """Reads until it has taken `turns` or holds `cost`. An error is kept, to be raised on all ranks."""
        while not self.ended and self.turns < turns and self.cost < cost:
            self.turns += 1
            for _ in range(sum(not cursor.ended for cursor in self.cursors)):
                try:
                    self._take(next(self._chunks))
                except Exception:
                    self.error = f"A DataLoader worker failed:\n{traceback.format_exc()}"
                if self.error:
                    return

    def _take(self, chunk: Chunk) -> None:
        self.cursors[chunk.worker], self.error = chunk.cursor, chunk.error
        if len(chunk.lengths):
            self.examples += pickle.loads(chunk.examples) if isinstance(chunk.examples, bytes) else chunk.examples
            self._lengths.append(chunk.lengths)
            self._keys.append(chunk.keys)
            self.cost += float(example_costs(chunk.lengths, self._options).sum())

    def lengths(self) -> Floats:
        return np.concatenate(self._lengths or [np.zeros(0)])

    def batches(self, planned: list[tuple[list[int], bool]], spare: Any) -> deque[tuple[list[int], list[Any], bool]]:
        """The keys and examples of each (places, filler). A filler with no place gets the spare example."""
        keys, examples = np.concatenate(self._keys or [np.zeros(0, dtype=np.int64)]), self.examples
        return deque(
            (keys[places].tolist() or [-1], [examples[place] for place in places] or [pickle.loads(spare)], filler)
            for places, filler in planned
        )

    def record(self) -> dict[str, Any]:
        return {
            "start": [[cursor.read, cursor.ended] for cursor in self.start],
            "turns": self.turns,
            "examples": len(self.examples),
            "lengths": digest(self.lengths()),
            "end_states": text_digest([cursor.state for cursor in self.cursors]),
        }
