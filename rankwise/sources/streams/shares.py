"""The shares of a mix of streams, whose sizes may have to be counted first."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rankwise.distributed.collectives import world_size
from rankwise.progress import Bar, is_rank_zero, print_once
from rankwise.sources.base import ReadContext
from rankwise.sources.mix import Mix
from rankwise.sources.shards import Shards
from rankwise.sources.streams import libraries
from rankwise.sources.streams.blend import Blend
from rankwise.sources.streams.exchange import Exchange


class StreamShares:
    """A mix with no weights shares by size. Shards are then counted, once in a run; other streams must know theirs."""

    def __init__(self, mix: Mix, length: Callable[[Any], Any], *, sharded: bool) -> None:
        self._mix = mix
        self._length = length
        self._counted: dict[str, list[float]] = {}  # each source's examples and total length
        # What a dataset that splits itself calls its length may be its own part or the whole.
        self._sizes = {
            name: len(source) for name, source in mix.sources.items() if libraries.is_indexed(source) and not sharded
        }
        others = {name: source for name, source in mix.sources.items() if not isinstance(source, Shards)}
        if mix.weights is None and others:
            Mix(others, share_of=mix.share_of).shares()  # raises now for a stream whose size cannot be known

    def blend(self, exchange: Exchange, context: ReadContext, saved: Mapping[str, Any] | None) -> Blend:
        self._counted = {**({} if saved is None else saved["counted"]), **self._counted}
        shares = self.agreed(exchange, context)
        sizes = {name: int(examples) for name, (examples, _) in self._counted.items()} | self._sizes
        by_length = self._mix.share_of == "length"
        return Blend(shares, sizes, by_length=by_length, epoch_size=self._mix.epoch_size, counted=self._counted)

    def agreed(self, exchange: Exchange, context: ReadContext) -> dict[str, float]:
        """The shares as they are now. Every rank must call."""
        mix = self._mix
        if mix.weights is None:
            sizes = {name: self._size(name, exchange, context) for name in mix.sources}
            mix = Mix(mix.sources, weights=sizes, temperature=mix.temperature)
        shares = exchange.gather(mix.shares)
        for rank, theirs in enumerate(shares):
            if theirs != shares[0]:
                raise ValueError(
                    f"The ranks differ in the mix's shares: rank 0 has {shares[0]}, rank {rank} has {theirs}. Give "
                    "every rank the same weights and temperature."
                )
        return shares[0]

    def _size(self, name: str, exchange: Exchange, context: ReadContext) -> float:
        source = self._mix.sources[name]
        if not isinstance(source, Shards):
            return len(source)
        if name not in self._counted:
            print_once(f"rankwise: reading all of {name!r} to learn its size. Give the mix weights= to spare that.")
            replicas, rank = (context.replicas, context.rank) if context.replicas <= world_size() else (1, 0)
            counts = exchange.gather(lambda: self._count(name, source, range(rank, len(source.shards), replicas)))
            self._counted[name] = np.sum(counts, axis=0).tolist()
        examples, length = self._counted[name]
        return length if self._mix.share_of == "length" else examples

    def _count(self, name: str, source: Shards, own: range) -> tuple[float, float]:
        examples, length = 0, 0.0
        with Bar(f"Counting {name}", len(own), step_name="shards", shown=is_rank_zero(), minor=True) as bar:
            for shard in own:
                for example in source.read(source.shards[shard]):
                    examples += 1
                    length += float(np.sum(self._length(example))) if self._mix.share_of == "length" else 0
                bar.update()
        return examples, length
