"""Data that is stored in many files, which the loader deals to ranks and workers."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from numbers import Integral
from typing import Any, Generic, TypeVar

from rankwise.sources.contents import describe

Shard = TypeVar("Shard")
Example = TypeVar("Example")

_DEEPEST_FOLDER = 16
_ENTRIES_NAMED = 4  # of a shard that is a list, which may hold the examples themselves


class Shards(Generic[Shard, Example]):
    """A dataset for `StreamBucketLoader` that resumes on any number of ranks and workers.

    The loader shuffles the shards for each epoch, deals them to ranks and workers, and keeps its progress by shard.
    Every rank must give the same list, in the same order. docs/shards.md has recipes for the common formats.

    Args:
        shards: Anything that stands for a part of the data, such as paths or URLs.
        read: Gives all examples of one shard, in the same order each time. It may shuffle with Python's, NumPy's or
            torch's global random functions, which the loader seeds for each shard and epoch.

    Example:
        >>> words = Shards(["a rose", "is a rose"], read=str.split)
        >>> loader = StreamBucketLoader(words, length=len, max_tokens=8, collate_fn=list)
        >>> sorted(word for batch in loader for word in batch)
        ['a', 'a', 'is', 'rose', 'rose']
    """

    def __init__(self, shards: Iterable[Shard], read: Callable[[Shard], Iterable[Example]]) -> None:
        if isinstance(shards, (str, bytes, os.PathLike, Set, Mapping)) or not isinstance(shards, Iterable):
            raise TypeError(
                f"shards={shards!r:.80} is not a list of shards in a fixed order. Give a list, such as "
                "sorted(folder.glob('*.tar'))."
            )
        if not callable(read):
            raise TypeError(f"read={read!r:.60} is not a function. Give one that takes a shard and yields examples.")
        self.shards = list(shards)
        self.read = read
        if not self.shards:
            raise ValueError("shards is empty, so there is nothing to train on. Check the pattern that lists them.")
        paths = Counter(str(shard) for shard in self.shards if isinstance(shard, (str, os.PathLike)))
        for path, times in paths.most_common(1):
            if times > 1:
                raise ValueError(
                    f"The shard {path!r} is listed {times} times, so its examples would repeat. List it once, and use "
                    "Mix to give some shards more weight."
                )

    def __iter__(self) -> Iterator[Example]:
        """All examples, shard by shard, with no shuffling or splitting."""
        for shard in self.shards:
            yield from self.read(shard)

    def names(self) -> tuple[str, str]:
        """What a checkpoint calls this list, and what format version 2 called it.

        A file is known by the least of its path that tells it from the others, as the rest may differ between machines.
        """
        briefest = [describe(_name(shard, depth=0))[0] for shard in self.shards]
        depth, distinct = 0, len(set(briefest))
        for deeper in range(1, _DEEPEST_FOLDER + 2):
            if distinct == len(self.shards):
                break
            found = len({describe(_name(shard, depth=deeper))[0] for shard in self.shards})
            depth, distinct = (deeper, found) if found > distinct else (depth, distinct)
        present, earlier = (describe([_name(shard, depth=own) for shard in self.shards])[0] for own in (depth, 0))
        return f"{len(self.shards)} named {present:016x}", f"{len(self.shards)} named {earlier:016x}"


def _name(shard: Any, *, depth: int) -> Any:
    """The shard with each path cut to its last `depth` parts. At 0 it looks into fewer kinds of value."""
    if isinstance(shard, (str, os.PathLike)):
        if depth > _DEEPEST_FOLDER:
            return str(shard)  # a URL's query comes last, as it may hold a signature that expires
        path = str(shard).partition("?")[0]
        return re.split(r"[/\\]", path)[-depth:] if depth else os.path.basename(path)
    if isinstance(shard, (Mapping, tuple)):
        return [_name(part, depth=depth) for part in (shard.values() if isinstance(shard, Mapping) else shard)]
    if isinstance(shard, int):
        return shard
    if not depth:
        return None
    if isinstance(shard, (list, range)):
        return [len(shard), *(_name(part, depth=depth) for part in shard[:_ENTRIES_NAMED])]
    if dataclasses.is_dataclass(shard):
        return [_name(getattr(shard, field.name, None), depth=depth) for field in dataclasses.fields(shard)]
    if isinstance(shard, Integral):
        return int(shard)
    own_path = getattr(shard, "path", None)
    return _name(own_path, depth=depth) if isinstance(own_path, (str, os.PathLike)) else None
