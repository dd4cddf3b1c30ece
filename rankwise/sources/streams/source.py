"""The source for streams, shards and mixes of them, whose batches are cut to a budget as they are read."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from rankwise.planning import PlanOptions
from rankwise.sources.base import ReadContext
from rankwise.sources.mix import Mix
from rankwise.sources.shards import Shards
from rankwise.sources.streams import libraries
from rankwise.sources.streams.assignment import Layout, check_sharded
from rankwise.sources.streams.base import BufferedSource
from rankwise.sources.streams.blend import Blend
from rankwise.sources.streams.datasets import IndexedStream, ShardStream, Stream
from rankwise.sources.streams.dealers import BatchDealer, Dealer, Moving
from rankwise.sources.streams.exchange import Exchange
from rankwise.sources.streams.measuring import Measuring
from rankwise.sources.streams.released import WholeTurns
from rankwise.sources.streams.saved import Place
from rankwise.sources.streams.selection import EqualWork, Selection
from rankwise.sources.streams.shares import StreamShares
from rankwise.sources.streams.steps import StepDealer


class StreamSource(BufferedSource):
    """The arguments are `StreamBucketLoader`'s."""

    options: PlanOptions

    def __init__(
        self,
        dataset: Any,
        options: PlanOptions,
        *,
        length: Callable[[Any], Any],
        identify: Callable[[Any], Any] | None,
        sharded: bool | None,
        buffer_size: int,
        buffer_bytes: int,
    ) -> None:
        if options.step_tokens is not None and options.max_batch_size is not None:
            raise ValueError(
                f"max_batch_size={options.max_batch_size} cannot be used with step_tokens on a stream: the batches "
                "that a step needs would depend on lengths that are not known yet. Leave one of them out, or let "
                "`length` give no example less than max_tokens / max_batch_size."
            )
        measuring = Measuring(length, identify, options)
        layout = Layout(
            _streams_of(dataset, sharded, shuffle=options.shuffle),
            sharded=sharded,
            buffer_size=buffer_size,
            buffer_bytes=buffer_bytes,
            shuffle=options.shuffle,
        )
        super().__init__(dataset, layout, measuring)
        self.length_of = length
        self._shares = StreamShares(dataset, length, sharded=bool(sharded)) if isinstance(dataset, Mix) else None

    def dealer(self, context: ReadContext, *, is_released: bool = False) -> Dealer:
        options, layout = self.options, self.layout
        moving: Moving = "if cheap" if layout.has_shards and not layout.sharded else "if needed"
        if options.step_tokens is not None or context.kept is not None:
            return StepDealer(options, context, is_common=layout.has_common_data, moving=moving)
        if not is_released:
            return BatchDealer(options, context, moving=moving if layout.has_shards or layout.is_mix else "never")
        options = replace(options, order="synced") if options.order == "stratified" else options
        return BatchDealer(options, context, moving="never", always_apart=not layout.has_common_data)

    def selection(self, dealer: Dealer, context: ReadContext, exchange: Exchange, place: Place) -> Selection:
        if self._shares is not None:
            blend = self._shares.blend(exchange, context, place.blend)
            self.layout.shares = blend.shares
            return blend
        if place.is_released and not self.layout.has_common_data:
            block, turns = self.layout.turns(context)
            return WholeTurns(dealer, block=block, turns=turns)
        return EqualWork(dealer)

    def update_shares(self, blend: Blend, context: ReadContext, exchange: Exchange) -> None:
        assert self._shares is not None
        blend.shares = self._shares.agreed(exchange, context)


def _streams_of(dataset: Any, sharded: bool | None, *, shuffle: bool) -> dict[str, Stream]:
    datasets = dataset.sources if isinstance(dataset, Mix) else {"": dataset}
    if isinstance(dataset, Mix):
        _check_mix(dataset)
    has_shards = [isinstance(each, Shards) for each in datasets.values()]
    if not all(has_shards):
        check_sharded(sharded)
    elif sharded is not None:
        raise TypeError(f"sharded={sharded!r} has no meaning for Shards, which the loader splits itself. Leave it out.")
    streams: dict[str, Stream] = {}
    for name, each in datasets.items():
        if isinstance(each, Shards):
            streams[name] = ShardStream(each.shards, each.read)
        elif any(has_shards) and not sharded:
            streams[name] = ShardStream([each], _itself)  # one rank reads it for all
        elif libraries.is_indexed(each):
            streams[name] = IndexedStream(each, sharded=bool(sharded), shuffle=shuffle)
        elif isinstance(each, Iterable) or hasattr(each, "__getitem__"):
            streams[name] = Stream(each, sharded=bool(sharded))
        else:
            raise TypeError(f"The dataset {each!r:.60} can be neither iterated nor read by index. Give one that can.")
        streams[name].label = f" in the source {name!r}" if name else ""
    return streams


def _check_mix(mix: Mix) -> None:
    if mix.lengths is not None:
        raise TypeError(
            "This Mix has lengths=, which StreamBucketLoader would ignore. Give it to BucketLoader, or leave them out."
        )
    for name, source in mix.sources.items():
        if isinstance(source, Mix) or not name:
            raise TypeError(f"The source {name!r} is itself a Mix or has no name. Give one flat dict of named sources.")


def _itself(dataset: Any) -> Any:
    return dataset
