"""What all sources that plan over a buffer have in common: their passes, and their positions."""

from abc import abstractmethod
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from rankwise.distributed.collectives import world_size
from rankwise.sources.base import Batches, ReadContext, Source
from rankwise.sources.planned import saved_bits
from rankwise.sources.streams.assignment import Layout
from rankwise.sources.streams.blend import Blend
from rankwise.sources.streams.buffers import Buffers
from rankwise.sources.streams.collating import Collators
from rankwise.sources.streams.dealers import Dealer
from rankwise.sources.streams.exchange import Exchange, NotRepeatedError, open_exchange
from rankwise.sources.streams.measuring import Measuring
from rankwise.sources.streams.passes import StreamPass
from rankwise.sources.streams.reader import ChunkServer
from rankwise.sources.streams.reading_pool import Readers
from rankwise.sources.streams.resuming import explain_not_repeated, go_to_place, open_buffers
from rankwise.sources.streams.saved import Place, StreamProgress, items_in, read_place
from rankwise.sources.streams.selection import EqualWork, Selection
from rankwise.sources.streams.supply import WorkerSupply
from rankwise.sources.workers import close_with
from rankwise.state.position import Position, PositionError, Progress


class _Kept:
    """What a source keeps open between passes."""

    def __init__(self) -> None:
        self.paused: StreamPass | None = None
        self.idle_readers: Readers | None = None

    def close(self) -> None:
        if self.paused is not None:
            self.paused.buffers.readers.close()
            self.paused.close()
        if self.idle_readers is not None:
            self.idle_readers.close()
        self.paused = self.idle_readers = None


class BufferedSource(Source):
    """Reads lanes into buffers, and plans one round of steps for each. Subclasses say how a round is dealt."""

    def __init__(self, dataset: Any, layout: Layout, measuring: Measuring) -> None:
        self.dataset = dataset
        self.options = measuring.options
        self.layout = layout
        self._measuring = measuring
        self._collators = Collators(dataset, packed=self.options is not None and self.options.packed)
        self._kept = _Kept()
        close_with(self, self._kept.close)
        self._openings: dict[str, list[Any]] = {}  # the datasets' states when the latest pass began

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_kept": _Kept()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        close_with(self, self._kept.close)

    @abstractmethod
    def dealer(self, context: ReadContext, *, is_released: bool = False) -> Dealer:
        """`is_released` asks for the batches of an epoch that began under format version 1."""

    def selection(self, dealer: Dealer, context: ReadContext, exchange: Exchange, place: Place) -> Selection:
        return EqualWork(dealer)

    def data(self, context: ReadContext) -> dict[str, Any]:
        return self.layout.data(context)

    def settings(self, context: ReadContext) -> dict[str, Any]:
        # Ranks that read ahead by different amounts would wait for each other in different collectives.
        workers = {"num_workers": context.workers.num_workers, "prefetch_factor": context.workers.prefetch_factor}
        return {**super().settings(context), **workers}

    def accumulation(self, context: ReadContext) -> int:
        return self.dealer(context).accumulation

    def carry_over(self, previous: Position, *, finished: bool) -> Progress | None:
        """An epoch that is cut short hands its place on, so that epochs counted in steps go on through the data."""
        progress = previous.progress
        if isinstance(progress, StreamProgress) and progress.ends_epoch:
            return progress.following
        return None if finished else progress

    def check_saved(self, position: Position, saved_data: Mapping[str, Any], context: ReadContext) -> None:
        if position.progress is None:
            return
        saved = position.saved()
        is_within_buffer = "done" in saved
        if is_within_buffer or position.batches:
            try:
                super().check_saved(replace(position, batches=1), saved_data, context)
            except PositionError as error:
                has_other_readers = any(
                    saved_data.get(name) != self.data(context).get(name) for name in ("ranks", "workers")
                )
                hint = " Only Shards(...) and sharded=False resume on other ranks or workers." * has_other_readers
                raise PositionError(error.problem + hint) from None
        place = read_place(saved)
        if is_within_buffer:
            saved_bits(saved, items_in(place))

    def close(self) -> None:
        self._end_paused()
        self._collators.close()
        self._kept.close()

    def read(self, position: Position, context: ReadContext) -> Batches:
        self.layout.check_ranks(context, processes=world_size())
        with open_exchange(context.replicas, context.rank) as exchange:
            has_begun = False
            try:
                with closing(self._read(position, context, exchange)) as batches:
                    for batch in batches:
                        has_begun = True
                        yield batch
            except PositionError as error:  # it is raised on all ranks
                if has_begun:
                    raise
                context.restart_or_raise(error, position.epoch)
                yield from self._read(replace(position, progress=None), context, exchange)

    def _read(self, position: Position, context: ReadContext, exchange: Exchange) -> Batches:
        stream_pass = self._pass_at(position, context, exchange)
        stream_pass.exchange = exchange
        batches = self._collators.collate(
            stream_pass.batches_after(position.progress),
            context,
            seed_key=(context.seed, context.rank, position.shuffle_epoch),
            first_number=position.batches,
            spares=stream_pass.spares,
        )
        may_go_on = False
        try:
            with closing(batches):
                for step, batch in batches:
                    self.unit = stream_pass.unit or self.unit
                    try:
                        yield step, batch
                    except GeneratorExit:
                        may_go_on = not step.last or isinstance(stream_pass.buffers.selection, Blend)
                        raise
            may_go_on = isinstance(stream_pass.buffers.selection, Blend)
        except NotRepeatedError as error:
            workers = self.layout.reading_workers(context)
            raise explain_not_repeated(error, position.saved(), workers=workers) from None
        finally:
            if may_go_on and not context.evaluation:
                self._end_paused()
                self._kept.paused = stream_pass
            else:
                self._end(stream_pass.buffers, context)
                stream_pass.close()

    def _pass_at(self, position: Position, context: ReadContext, exchange: Exchange) -> StreamPass:
        """The pass that was left at this position if there is one, as that needs nothing read again."""
        paused, progress = self._kept.paused, position.progress
        is_at_hand = paused is not None and _reads_alike(paused.context, context) and paused.has_place(position)
        if progress is None or not all(answer.value for answer in exchange.gather_all(lambda: is_at_hand)):
            self._end_paused()
            return self._opened_pass(position, context, exchange)
        assert paused is not None
        self._kept.paused = None
        if isinstance(paused.buffers.selection, Blend):
            self.update_shares(paused.buffers.selection, context, exchange)
        if progress is not paused.following:
            return paused
        paused.close()  # a mix's sources go on into its next epoch
        epoch = position.shuffle_epoch
        return StreamPass(paused.buffers, self.dealer(context), context, epoch=epoch, saved=None, batches=0)

    def update_shares(self, blend: Blend, context: ReadContext, exchange: Exchange) -> None:
        """Takes up weights that the user has assigned since the blend was made."""

    def _opened_pass(self, position: Position, context: ReadContext, exchange: Exchange) -> StreamPass:
        saved = position.saved()
        place = read_place(saved) if saved else Place({}, {})
        epoch = position.shuffle_epoch if place.epoch is None else place.epoch
        dealer = self.dealer(context, is_released=place.is_released)
        selection = self.selection(dealer, context, exchange, place)
        has_own_seed = len(set(exchange.gather(torch.initial_seed))) > 1
        readers = self._readers(context, epoch)
        buffers = open_buffers(self.layout, selection, readers, context, place, epoch, has_own_seed=has_own_seed)
        is_saved_buffer = go_to_place(buffers, place, saved, self._openings)
        again = (place, saved) if is_saved_buffer else None
        return StreamPass(buffers, dealer, context, epoch=epoch, saved=again, batches=position.batches)

    def _readers(self, context: ReadContext, epoch: int) -> Readers:
        workers = self.layout.reading_workers(context)
        idle, self._kept.idle_readers = self._kept.idle_readers, None
        if idle is not None and idle.workers == workers:
            return idle
        if idle is not None:
            idle.close()
        # Skipping a ready batch for one example would lose the others in it.
        measuring = replace(self._measuring, skips_bad=context.skips_bad_examples and self.options is not None)
        server = ChunkServer(self.dataset, list(self.layout.streams.values()), measuring)
        return Readers(server, context.workers, workers, seed_key=(context.seed, context.rank, epoch))

    def _end_paused(self) -> None:
        paused, self._kept.paused = self._kept.paused, None
        if paused is not None:
            self._end(paused.buffers, paused.context)
            paused.close()

    def _end(self, buffers: Buffers, context: ReadContext) -> None:
        for name, supply in buffers.supplies.items():
            if isinstance(supply, WorkerSupply) and any(state is not None for state in supply.opening_states()):
                self._openings[name] = supply.opening_states()
        readers = buffers.readers
        readers.drop_lanes()
        if context.workers.persistent_workers and self._kept.idle_readers is None and not readers.has_failed:
            self._kept.idle_readers = readers
        else:
            readers.close()


def _reads_alike(earlier: ReadContext, now: ReadContext) -> bool:
    return replace(earlier, collate_fn=now.collate_fn) == now
