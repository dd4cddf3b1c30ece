"""What all sources that plan over a buffer have in common: their passes, and their positions."""

from abc import abstractmethod
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from rankwise.distributed.collectives import world_size
from rankwise.sources.base import Batches, ReadContext, Source
from rankwise.sources.planned import saved_bits
from rankwise.sources.streams.blend import Blend
from rankwise.sources.streams.buffers import BufferOptions, Buffers
from rankwise.sources.streams.collating import Collators
from rankwise.sources.streams.cursors import Cursor, Span
from rankwise.sources.streams.dealers import Dealer
from rankwise.sources.streams.exchange import Exchange, NotRepeatedError, open_exchange
from rankwise.sources.streams.layout import Layout
from rankwise.sources.streams.passes import StreamPass
from rankwise.sources.streams.reader import ChunkServer, Measuring
from rankwise.sources.streams.reading_pool import Readers
from rankwise.sources.streams.saved import Place, StreamProgress, items_in, read_place
from rankwise.sources.streams.selection import EqualWork, Selection
from rankwise.sources.streams.shard_supply import dealt_again
from rankwise.sources.streams.supply import SupplyState, WorkerSupply
from rankwise.state.position import Position, PositionError, Progress


class BufferedSource(Source):
    """Reads lanes into buffers, and plans one round of steps for each. Subclasses say how a round is dealt."""

    def __init__(self, dataset: Any, layout: Layout, measuring: Measuring) -> None:
        self.dataset = dataset
        self.options = measuring.options
        self.layout = layout
        self._measuring = measuring
        self._collators = Collators(dataset, packed=self.options is not None and self.options.packed)
        self._idle_readers: Readers | None = None
        self._paused: StreamPass | None = None
        self._openings: dict[str, list[Any]] = {}  # the datasets' states when the latest pass began

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle_readers": None, "_paused": None}

    @abstractmethod
    def dealer(self, context: ReadContext, *, is_released: bool = False) -> Dealer:
        """`is_released` asks for the batches of an epoch that began under format version 1."""

    def selection(self, dealer: Dealer, context: ReadContext, exchange: Exchange, place: Place | None) -> Selection:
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
        if self._idle_readers is not None:
            self._idle_readers.close()
        self._idle_readers = None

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
            raise self._not_repeated(error, position, context) from None
        finally:
            if may_go_on and not context.evaluation:
                self._end_paused()
                self._paused = stream_pass
            else:
                self._end(stream_pass.buffers, context)
                stream_pass.close()

    def _pass_at(self, position: Position, context: ReadContext, exchange: Exchange) -> StreamPass:
        """The pass that was left at this position if there is one, as that needs nothing read again."""
        paused, progress = self._paused, position.progress
        if paused is not None and progress is not None and _reads_alike(paused.context, context):
            self._paused = None
            selection = paused.buffers.selection
            if isinstance(selection, Blend):
                self.update_shares(selection, context, exchange)
            if paused.can_go_on_from(progress, position.batches):
                return paused
            if progress is paused.following and isinstance(selection, Blend):
                paused.close()
                return self._new_pass(paused.buffers, self.dealer(context), position, context, position.shuffle_epoch)
            self._paused = paused
        self._end_paused()
        return self._opened_pass(position, context, exchange)

    def update_shares(self, blend: Blend, context: ReadContext, exchange: Exchange) -> None:
        """Takes up weights that the user has assigned since the blend was made."""

    def _opened_pass(self, position: Position, context: ReadContext, exchange: Exchange) -> StreamPass:
        saved = position.saved()
        place = read_place(saved) if saved else None
        is_released = place is not None and place.is_released
        epoch = position.shuffle_epoch if place is None or place.epoch is None else place.epoch
        identities = self.layout.identities(context)
        states = {} if place is None else dict(place.supplies)
        if place is not None and place.round is None:  # between epochs, a dataset that has changed starts afresh
            states = {name: state for name, state in states.items() if place.identities[name] == identities.get(name)}

        dealer = self.dealer(context, is_released=is_released)
        selection = self.selection(dealer, context, exchange, place)
        if isinstance(selection, Blend) and place is not None and place.blend is not None:
            selection.load(place.blend, list(states))
        readers = self._readers(context, epoch)
        has_own_seed = len(set(exchange.gather(torch.initial_seed))) > 1
        supplies = self.layout.supplies(
            readers,
            context,
            epochs={
                name: epoch if name not in states or states[name].epoch is None else states[name].epoch
                for name in identities
            },
            has_own_seed=has_own_seed,
            is_released=is_released,
        )
        options = BufferOptions(
            count=self.layout.capacity(context),
            size=self.layout.buffer_bytes,
            is_common=self.layout.is_common(context),
            identities=identities,
            must_not_overlap=self.layout.self_splitting(context),
        )
        buffers = Buffers(supplies, selection, readers, options)

        holders = self.layout.holders(context)
        has_other_ranks = any(len(state.spans) != holders for state in states.values())
        if place is not None and place.round is not None:
            buffers.number = place.round + has_other_ranks
            if not has_other_ranks:
                return self._new_pass(buffers, dealer, position, context, epoch, (place, saved))
        if has_other_ranks:
            assert place is not None
            states = _for_other_ranks(states, place, saved, holders, selection)
        for name, supply in supplies.items():
            if (
                name not in states
                and isinstance(supply, WorkerSupply)
                and len(self._openings.get(name, ())) == supply.spec.workers
            ):
                states[name] = SupplyState(
                    None, [[Span(Cursor(opening=state)) for state in self._openings[name]]] * holders
                )
            supply.start(states.get(name))
        selection.prepare_next(list(supplies.values()))
        return self._new_pass(buffers, dealer, position, context, epoch)

    def _new_pass(
        self,
        buffers: Buffers,
        dealer: Dealer,
        position: Position,
        context: ReadContext,
        epoch: int,
        saved: tuple[Place, Mapping[str, Any]] | None = None,
    ) -> StreamPass:
        by_length = isinstance(buffers.selection, Blend) and buffers.selection.by_length
        return StreamPass(
            buffers, dealer, context, epoch=epoch, saved=saved, batches=position.batches, by_length=by_length
        )

    def _readers(self, context: ReadContext, epoch: int) -> Readers:
        workers = self.layout.reading_workers(context)
        idle, self._idle_readers = self._idle_readers, None
        if idle is not None and idle.workers == workers:
            return idle
        if idle is not None:
            idle.close()
        # Skipping a ready batch for one example would lose the others in it.
        measuring = replace(self._measuring, skips_bad=context.skips_bad_examples and self.options is not None)
        server = ChunkServer(self.dataset, list(self.layout.streams.values()), measuring)
        return Readers(server, context.workers, workers, seed_key=(context.seed, context.rank, epoch))

    def _end_paused(self) -> None:
        paused, self._paused = self._paused, None
        if paused is not None:
            self._end(paused.buffers, paused.context)
            paused.close()

    def _end(self, buffers: Buffers, context: ReadContext) -> None:
        for name, supply in buffers.supplies.items():
            if isinstance(supply, WorkerSupply) and any(state is not None for state in supply.opening_states()):
                self._openings[name] = supply.opening_states()
        readers = buffers.readers
        readers.drop_lanes()
        if context.workers.persistent_workers and self._idle_readers is None and not readers.has_failed:
            self._idle_readers = readers
        else:
            readers.close()

    def _not_repeated(self, error: NotRepeatedError, position: Position, context: ReadContext) -> PositionError:
        saved = position.saved()
        workers, saved_workers = self.layout.reading_workers(context), read_place(saved).workers if saved else 0
        what = "The stream" if error.shard is None else f"Shard {error.shard}"
        if error.shard is None and "stream" in saved and bool(workers) != bool(saved_workers):
            cause = (
                f"It was read {'in a worker' if saved_workers else 'with num_workers=0'} before, and some streams, "
                "such as shuffled ones from `datasets`, take another order in a worker. Restore num_workers."
            )
        else:
            cause = (
                "Either its data has changed, or its order depends on more than a seed and set_epoch: on the clock, as "
                "with webdataset's unseeded .shuffle and resampled=True, or on earlier passes, as with a "
                "random.Random of its own. Shards(...) shuffles repeatably. If the examples are the same but for some "
                "random field, save with identify=."
            )
        return PositionError(
            f"{what} did not repeat itself: it gives other examples at the saved position, so resuming would lose and "
            f"repeat some. {cause}"
        )


def _reads_alike(earlier: ReadContext, now: ReadContext) -> bool:
    return replace(earlier, collate_fn=now.collate_fn) == now


def _for_other_ranks(
    states: dict[str, SupplyState], place: Place, saved: Mapping[str, Any], holders: int, selection: Selection
) -> dict[str, SupplyState]:
    """Splits the saved buffer by shard, and deals the open shards to the present ranks."""
    done = np.zeros(0, dtype=bool) if place.round is None else saved_bits(saved, items_in(place))[0]
    sizes = np.array([[sum(span.taken for span in own) for own in state.spans] for state in states.values()])
    pieces = np.split(done, np.cumsum(sizes.T.ravel())[:-1])  # rank by rank, and within each source by source
    dealt = {}
    for source, (name, state) in enumerate(states.items()):
        own = pieces[source :: len(states)]
        dealt[name] = dealt_again(state, own, holders)
        if isinstance(selection, Blend):
            selection.give_back(name, sum(int(np.count_nonzero(~piece)) for piece in own))
    return dealt
