"""A file of predictions that grows in input order, and that any number of ranks can go on with."""

import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from rankwise.distributed.collectives import gather_objects, world_size

_BLOCK = 1 << 20


class PredictionFile:
    """Rank zero appends a window of examples at a time. Until then each rank keeps its results in a journal.

    Every rank must make it, and call `finish_window`. The ranks need no shared file system.

    Args:
        path: The file, with one JSON value on each line.
        identity: Plain data that tells this input from others.

    Attributes:
        written: The lines that the file has.
        recovered: The lines, by example, that an interrupted run had made and not yet written.
    """

    def __init__(self, path: str | os.PathLike[str], identity: Mapping[str, Any]) -> None:
        self._path = Path(path)
        self._folder = self._path.with_name(f"{self._path.name}.progress")
        self._rank = dist.get_rank() if world_size() > 1 else 0
        opened: Any = None
        if self._rank == 0:
            try:
                opened = self._open(dict(identity))
            except (OSError, ValueError) as error:
                opened = error
        opened = gather_objects(opened)[0]
        if isinstance(opened, Exception):
            raise opened
        run, self.written = opened
        found = gather_objects(self._read_journals(run))
        self.recovered = {index: line for lines in found for index, line in lines.items()}
        self._lines: dict[int, str] = {}
        self._folder.mkdir(parents=True, exist_ok=True)
        # A name of its own, as an older journal may end in half a line.
        self._journal = self._folder / f"{run}-{uuid.uuid4().hex}.journal"

    def add(self, results: Mapping[int, Any]) -> None:
        """Keeps one batch's results, by example."""
        lines = {index: json.dumps(result, default=_as_plain) for index, result in results.items()}
        self._lines |= lines
        with self._journal.open("a", encoding="utf-8") as journal:
            journal.writelines(f"{index} {line}\n" for index, line in lines.items())

    def finish_window(self, stop: int) -> None:
        """Writes the lines of the examples before `stop`. One with no result gets null."""
        parts: list[Any] = [self._lines] * world_size()
        if world_size() > 1:
            dist.gather_object(self._lines, parts if self._rank == 0 else None)
        if self._rank == 0:
            lines = self.recovered | {index: line for part in parts for index, line in part.items()}
            with self._path.open("a", encoding="utf-8", newline="\n") as file:
                file.writelines(f"{lines.get(index, 'null')}\n" for index in range(self.written, stop))
                file.flush()
                os.fsync(file.fileno())
        gather_objects(None)  # no journal is dropped, and no rank returns, before the lines are in the file
        self.written, self._lines = stop, {}
        self.recovered = {index: line for index, line in self.recovered.items() if index >= stop}
        self._journal.unlink(missing_ok=True)

    def finish(self) -> None:
        """Removes the journals of interrupted runs."""
        for journal in self._folder.glob("*.journal"):
            journal.unlink(missing_ok=True)

    def _open(self, identity: dict[str, Any]) -> tuple[str, int]:
        """The name of the run that the file belongs to, and its number of whole lines."""
        record = self._folder / "input.json"
        if not self._path.exists() or not (record.exists() or self._path.stat().st_size):
            run = uuid.uuid4().hex
            self._folder.mkdir(parents=True, exist_ok=True)
            record.write_text(json.dumps({"run": run, "input": identity}), encoding="utf-8")
            self._path.touch()
            return run, 0
        if not record.exists():
            raise FileExistsError(
                f"{self._path} exists and {record} does not, so it is no file of predictions to go on with. Give "
                "another path, or delete it."
            )
        saved = json.loads(record.read_text(encoding="utf-8"))
        if saved["input"] != identity:
            raise ValueError(
                f"{self._path} holds predictions for other data (saved {saved['input']}, current {identity}), so its "
                "lines would not match the examples. Give another path, or delete it."
            )
        return saved["run"], self._count_whole_lines()

    def _count_whole_lines(self) -> int:
        """It also cuts off a last line that was only partly written."""
        lines = end = 0
        with self._path.open("r+b") as file:
            while block := file.read(_BLOCK):
                lines += block.count(b"\n")
                if b"\n" in block:
                    end = file.tell() - len(block) + block.rindex(b"\n") + 1
            file.truncate(end)
        return lines

    def _read_journals(self, run: str) -> dict[int, str]:
        lines: dict[int, str] = {}
        for path in self._folder.glob(f"{run}-*.journal"):
            *whole, _ = path.read_text(encoding="utf-8").split("\n")
            entries = (entry.partition(" ") for entry in whole)
            lines |= {int(index): line for index, _, line in entries if int(index) >= self.written}
        return lines


def _as_plain(value: Any) -> Any:
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        return value.tolist()
    raise TypeError(
        f"A result holds a {type(value).__name__}, which cannot be written as JSON. Return numbers, strings, tensors, "
        "and lists or dicts of those. Save anything else yourself, and return its path as a string."
    )
