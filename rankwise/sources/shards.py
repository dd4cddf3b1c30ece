"""Data that is stored in many files, which the loader deals to ranks and workers."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Generic, TypeVar

Shard = TypeVar("Shard")
Example = TypeVar("Example")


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
