"""The source for all data that is read into buffers: begins, pauses and resumes passes, and has batches collated."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import tee
from typing import Any

import numpy as np
import torch

from rankwise.distributed.exchange import Exchange, NotRepeatedError, as_on_first_process, open_exchange
from rankwise.planning import PlanOptions
from rankwise.planning.arrays import Floats, Ints
from rankwise.planning.shapes import Shapes
from rankwise.progress import print_once
from rankwise.sources.base import Batches, ReadContext, Source
from rankwise.sources.batch_maker import BatchMaker, BatchRequest, MadeBatch
from rankwise.sources.batches import made_batches
from rankwise.sources.mix import Mix
from rankwise.sources.mixed.streams import Mixer
from rankwise.sources.planned import saved_bits
from rankwise.sources.streams.batching import BufferPlanner
from rankwise.sources.streams.buffers import Buffers, at_openings
from rankwise.sources.streams.checkpoint import Place, StreamProgress, as_changed, explain_not_repeated, read_place
from rankwise.sources.streams.items import Items
from rankwise.sources.streams.layout import Layout, is_read_once
from rankwise.sources.streams.passes import StreamPass
from rankwise.sources.streams.reading import ChunkServer, Measures, Readers
from rankwise.sources.streams.steps import READY_BATCHES, StepRules
from rankwise.sources.workers import WorkerPool, close_with
from rankwise.state.position import Position, PositionError, Progress, SavedProgress, StepInfo

_SAMPLED_EXAMPLES = 2048
_SAMPLED_STEPS = 8


class _Paused:
    """The pass that a source keeps open for the next `read`."""

    def __init__(self) -> None:
        self.stream_pass: StreamPass | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def close(self) -> None:
        if self.stream_pass is not None:
            _end(self.stream_pass)
        self.stream_pass = None


class StreamSource(Source):
    """Reads shards into buffers, and plans each buffer as a dataset's epoch is planned.

    Args:
        dataset: The user's.
        layout: Its streams.
        measures: The user's functions of an example.
        options: How batches are made, or None where the streams give ready ones.

    Attributes:
        limits_for: An adapter may set it. From the first examples that are read and their lengths, it gives changes
            to the options that limit a batch. They have no say in the accumulation, which is settled by then.
    """

    def __init__(self, dataset: Any, layout: Layout, measures: Measures, options: PlanOptions | None) -> None:
        self.dataset = dataset
        self.layout = layout
        self.options = options
        self.length_of = measures.length
        self.limits_for: Callable[[list[Any], Floats], dict[str, Any]] | None = None
        self._limits: dict[str, Any] | None = None
        self._measures = measures
        self._reading, self._collating = WorkerPool(), WorkerPool()
        self._paused = _Paused()
        close_with(self, self._paused.close)
        self._times_closed = 0
        self._accumulations: dict[str, int] = {}
        self._counted: dict[str, list[float]] = {}
        self._shapes: Shapes | None = None
        self._openings: dict[str, dict[int, list[Any]]] = {}  # stateful datasets' states when each epoch began

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        close_with(self, self._paused.close)

    def data(self, context: ReadContext) -> dict[str, Any]:
        return self.layout.data(context)

    def settings(self, context: ReadContext) -> dict[str, Any]:
        # Ranks that read ahead by different amounts would wait for each other in different collectives.
        workers = {"num_workers": context.workers.num_workers, "prefetch_factor": context.workers.prefetch_factor}
        return {**super().settings(context), **workers, "groups": self._has_groups}

    def accumulation(self, context: ReadContext) -> int:
        options = replace(self.options or READY_BATCHES, measured_time=None, loss_unit=None, epoch_batches=None)
        key = repr((options.settings(), context.replicas, context.accumulation, context.kept))
        if key not in self._accumulations:
            self._accumulations[key] = StepRules(options, context).accumulation(
                lambda: as_on_first_process(lambda: self._sample(options, context), key, replicas=context.replicas),
                has_groups=self._has_groups,
            )
        return self._accumulations[key]

    def carry_over(self, previous: Position, *, finished: bool) -> Progress | None:
        """An epoch that is cut short hands its place on, so that epochs counted in steps go on through the data."""
        progress = previous.progress
        if isinstance(progress, StreamProgress) and progress.ends_epoch:
            return progress.following
        return None if finished else progress

    def take_over(self, previous: Position) -> Progress | None:
        """Goes on where the replaced loader was, in each dataset that turns out to be the same."""
        progress = self.carry_over(previous, finished=False)
        saved = {} if progress is None else progress.entries()
        if "stream" not in saved:
            return None
        return SavedProgress({**saved, "stream": {**saved["stream"], "inherited": True}})

    def check_saved(self, position: Position, saved_data: Mapping[str, Any], context: ReadContext) -> None:
        saved = position.saved()
        place = _place_in(saved)
        self._read_as_at(place)
        if position.batches or (place.number is not None and not place.is_inherited):
            if "shards" in saved_data:
                saved_data = {**saved_data, "shards": [self.layout.renamed(name) for name in saved_data["shards"]]}
            try:
                super().check_saved(replace(position, batches=1), saved_data, context)
            except PositionError as error:
                data = self.data(context)
                has_other_readers = any(saved_data.get(name) != data.get(name) for name in ("ranks", "workers"))
                hint = " Only Shards(...) and sharded=False resume on other ranks or workers." * has_other_readers
                raise PositionError(error.problem + hint) from None
        if position.batches or place.number is not None:
            saved_bits(saved, read_place(saved).items)

    def close(self) -> None:
        self._times_closed += 1
        self._paused.close()
        self._reading.close()
        self._collating.close()

    def read(self, position: Position, context: ReadContext) -> Batches:
        with open_exchange(context.replicas, context.rank) as exchange:
            has_begun = False
            while True:
                try:
                    with closing(self._read(position, context, exchange)) as batches:
                        for batch in batches:
                            has_begun = True
                            yield batch
                    return
                except NotRepeatedError as error:  # it is raised on all ranks
                    saved = position.saved()
                    problem = explain_not_repeated(error, saved, workers=self.layout.reading_workers(context))
                    if has_begun or not saved:
                        raise problem from None
                    position = replace(position, progress=self._afresh(error, problem, position, context))

    def _afresh(
        self, error: NotRepeatedError, problem: PositionError, position: Position, context: ReadContext
    ) -> Progress | None:
        """The record to go on from, where a dataset gives other examples than were saved."""
        saved, name = position.saved(), list(self.layout.streams)[error.stream]
        if not _place_in(saved).is_inherited:
            context.restart_or_raise(problem, position.epoch)
            return None
        # A new loader may well hold other data than the one that it replaces.
        if self.layout.is_mix:
            print_once(f"rankwise: {name!r} gives other examples than under the last loader, so it starts afresh.")
        return SavedProgress(as_changed(saved, name))

    @property
    def _has_groups(self) -> bool:
        return self._measures.groups is not None or self.layout.groups_by_source

    @property
    def _planning_options(self) -> PlanOptions:
        return (
            READY_BATCHES if self.options is None else replace(self.options, epoch_batches=None, **self._limits or {})
        )

    def _learn_limits(self, own: Items, exchange: Exchange) -> PlanOptions:
        """All ranks take the answer of the first that holds examples."""
        limits_for, usable = self.limits_for, own[own.is_usable]
        if self._limits is None and limits_for is not None:
            answers = exchange.gather(
                lambda: limits_for(list(usable.examples), usable.lengths) if len(usable) else None
            )
            self._limits = next((answer for answer in answers if answer is not None), None)
        return self._planning_options

    def _read(self, position: Position, context: ReadContext, exchange: Exchange) -> Batches:
        stream_pass, times_closed = self._pass_at(position, context, exchange), self._times_closed
        is_mix, may_go_on = self.layout.is_mix, False
        try:
            with closing(self._collated(stream_pass, position, context)) as batches:
                for number, (step, batch) in enumerate(batches):
                    self.unit = stream_pass.unit or self.unit
                    if not number:
                        self._note_openings(stream_pass.buffers)
                    try:
                        yield step, batch
                    except GeneratorExit:
                        may_go_on = not step.last or is_mix
                        raise
            may_go_on = is_mix
        finally:
            self._shapes = stream_pass.buffers.planner.shapes
            if may_go_on and not context.evaluation and times_closed == self._times_closed:
                self._paused.close()
                self._paused.stream_pass = stream_pass
            else:
                self._note_openings(stream_pass.buffers)
                _end(stream_pass)
                if times_closed != self._times_closed:
                    self.close()

    def _pass_at(self, position: Position, context: ReadContext, exchange: Exchange) -> StreamPass:
        """The pass that was left at this position if there is one, as that needs nothing read again."""
        paused, progress = self._paused.stream_pass, position.progress
        is_at_hand = (
            paused is not None
            and replace(paused.context, collate_fn=context.collate_fn) == context
            and paused.has_place(position)
        )
        if progress is None or not all(answer.value for answer in exchange.gather_all(lambda: is_at_hand)):
            self._paused.close()
            return self._opened_pass(position, context, exchange)
        assert paused is not None
        self._paused.stream_pass, buffers = None, paused.buffers
        if buffers.mixer is not None:
            buffers.mixer.update_shares(exchange, self._own_part(context), skips_bad=context.skips_bad_examples)
        if progress is paused.following:  # a mix's sources go on into its next epoch
            paused.close()
            paused = StreamPass(buffers, context, epoch=position.shuffle_epoch)
        paused.exchange = exchange
        paused.revise(self._planning_options, progress)
        return paused

    def _opened_pass(self, position: Position, context: ReadContext, exchange: Exchange) -> StreamPass:
        saved = position.saved()
        place = _place_in(saved)
        self._read_as_at(place)
        self.layout.check_ranks(context)
        planner = self._planner(self._planning_options, context, self.accumulation(context))
        planner.options_for_first = None if self.limits_for is None else self._learn_limits
        self.layout.refuse_used_iterators()
        epoch = position.shuffle_epoch if place.epoch is None else place.epoch
        unchanged = self._unchanged(place, context)
        mixer = self._mixer()
        if mixer is not None:
            if place.mix is not None:
                mixer.load(place.mix, unchanged)
            mixer.update_shares(exchange, self._own_part(context), skips_bad=context.skips_bad_examples)
            self._counted = mixer.counted
        buffers = self._buffers(planner, mixer, context, exchange, place)
        buffers.checks_size = not position.optimizer_steps and not position.batches and context.kept is None
        planner.shapes = Shapes(*place.planning["shapes"]) if "shapes" in place.planning else self._shapes

        holders = self.layout.holders(context)
        is_as_saved = unchanged == list(place.streams) == list(self.layout.streams) and all(
            len(state.spans) == holders for state in place.streams.values()
        )
        if place.number is not None and is_as_saved:
            buffers.number = place.number
            stream_pass = StreamPass(buffers, context, epoch=epoch, saved=(place, saved), batches=position.batches)
        else:
            epoch = epoch if unchanged else position.shuffle_epoch
            self._start_between_buffers(buffers, place, saved, unchanged, epoch)
            stream_pass = StreamPass(buffers, context, epoch=epoch)
        stream_pass.exchange = exchange
        return stream_pass

    def _unchanged(self, place: Place, context: ReadContext) -> list[str]:
        """The datasets whose saved states hold. Any other starts afresh, which can happen only between epochs."""
        if place.records is not None:
            return list(place.streams)
        identities = self.layout.identities(context)
        saved = {name: [self.layout.renamed(own[0]), own[1]] for name, own in place.identities.items()}
        same = [name for name in place.streams if saved[name] == identities.get(name)]
        # Looking for the place would use up an iterator, which may be the replaced loader's own and be there already.
        return [name for name in same if not (place.is_inherited and is_read_once(self.layout.streams[name].dataset))]

    def _start_between_buffers(
        self, buffers: Buffers, place: Place, saved: Mapping[str, Any], unchanged: list[str], epoch: int
    ) -> None:
        """What is left of a saved buffer goes back to its shards, and those are dealt to the present ranks."""
        holders = next(iter(buffers.share.interleavers.values())).shard.replicas
        done = None if place.number is None else place.by_span(saved_bits(saved, place.items)[0])
        states = {}
        for name in unchanged:
            states[name] = place.streams[name].dealt_again(None if done is None else done[name], holders)
            if buffers.mixer is not None and done is not None:
                buffers.mixer.give_back(name, sum(int(np.sum(~span)) for own in done[name] for span in own))
        if done is not None and "rows" in saved["plan"] and unchanged == list(place.streams) and not self._has_groups:
            plan, left = saved["plan"], ~saved_bits(saved, place.items)[0]
            buffers.planner.take_back(int(left.sum()), steps=(plan["rows"] - plan["step"]) / plan["accumulation"])
        for name, interleaver in buffers.share.interleavers.items():
            by_epoch = self._openings.get(name, {})
            openings = by_epoch.get(epoch) or next(reversed(by_epoch.values()), [])
            if name not in states and len(openings) == interleaver.shard.workers:
                states[name] = at_openings([openings] * holders)
        buffers.number = 0 if place.number is None else place.number + 1
        buffers.start(states, epoch)

    def _planner(self, options: PlanOptions, context: ReadContext, accumulation: int) -> BufferPlanner:
        has_shards = self.layout.has_shards and not self.layout.sharded
        return BufferPlanner(
            options, context, accumulation=accumulation, has_shards=has_shards, is_mix=self.layout.is_mix
        )

    def _mixer(self) -> Mixer | None:
        if not isinstance(self.dataset, Mix):
            return None
        mixer = Mixer(self.dataset, self._measures.length, sharded=bool(self.layout.sharded))
        mixer.counted = dict(self._counted)
        return mixer

    def _buffers(
        self, planner: BufferPlanner, mixer: Mixer | None, context: ReadContext, exchange: Exchange, place: Place
    ) -> Buffers:
        has_own_seed = len(set(exchange.gather(torch.initial_seed))) > 1
        server = ChunkServer(self.dataset, list(self.layout.streams.values()), self._measures)
        workers = replace(context.workers, num_workers=self.layout.reading_workers(context))
        readers = Readers(self._reading, server, workers, seed_key=(context.seed, context.rank, place.epoch or 0))
        shares = [1.0] if mixer is None else mixer.shares
        share = self.layout.share(readers, context, place, shares, has_own_seed=has_own_seed)
        if planner.options.step_tokens is not None or (
            context.kept is not None and not planner.steps.has_ready_batches
        ):
            share = self.layout.for_set_steps(share, context, place)
        return Buffers(share, readers, planner, mixer)

    def _own_part(self, context: ReadContext) -> slice:
        """Of a list of shards that the ranks count together."""
        return slice(None) if self.layout.is_common(context) else slice(context.rank, None, context.replicas)

    def _read_as_at(self, place: Place) -> None:
        if self.layout.read_as_at(place):
            self.close()  # the workers have the streams as they were

    def _note_openings(self, buffers: Buffers) -> None:
        for name, interleaver in buffers.share.interleavers.items():
            openings = interleaver.opening_states()
            if any(state is not None for state in openings):
                by_epoch = self._openings.setdefault(name, {})
                by_epoch.pop(interleaver.epoch, None)
                by_epoch[interleaver.epoch] = openings

    def _sample(self, options: PlanOptions, context: ReadContext) -> tuple[Floats, Ints | None]:
        """The lengths and groups of the first few steps' examples, as one rank alone would read them."""
        alone = replace(context, replicas=1, rank=0, seed=0, kept=None, evaluation=True)
        alone = replace(alone, workers=replace(context.workers, persistent_workers=False))
        exchange, mixer = Exchange(0, None), self._mixer()
        if mixer is not None and not self.dataset.sources_without_weight():
            mixer.update_shares(exchange, slice(None))
        streams = [stream for stream in self.layout.streams.values() if is_read_once(stream.dataset)]
        copies = [tee(stream.dataset) for stream in streams]
        for stream, (sampled, _) in zip(streams, copies, strict=True):
            stream.dataset = sampled
        buffers = self._buffers(self._planner(options, context, 1), mixer, alone, exchange, Place({}, {}))
        try:
            self._start_between_buffers(buffers, Place({}, {}), {}, [], epoch=0)
            return buffers.sample(exchange, examples=_SAMPLED_EXAMPLES, steps=_SAMPLED_STEPS)
        finally:
            self._note_openings(buffers)
            buffers.readers.close()
            for stream, (_, whole) in zip(streams, copies, strict=True):
                stream.dataset = whole

    def _collated(self, stream_pass: StreamPass, position: Position, context: ReadContext) -> Batches:
        packed = self.options is not None and self.options.packed
        maker = BatchMaker(self.dataset, context.collate_fn, skip=context.skips_bad_examples, packed=packed)
        good: dict[Any, BatchRequest] = {}  # a batch of one example for each group

        def spares(step: StepInfo) -> Iterator[BatchRequest]:
            if step.group in good:
                yield good[step.group]
            yield from stream_pass.spares(step.group)
            if self.options is None or not self.options.sync_groups:
                for group, request in good.items():
                    step.group = group
                    yield request

        def review(step: StepInfo, request: BatchRequest, made: MadeBatch) -> MadeBatch:
            if made.batch is None:  # a worker has no other examples of a stream to fall back on
                made = maker.filler(made, request, spares(step))
            elif step.group not in good:
                good[step.group] = request.alone(made.indices[0])
            if self.layout.is_mix:
                step.sources = [name for name, _ in made.indices]
            return made

        planned = stream_pass.batches_after(position.progress)
        return made_batches(planned, position, context, pool=self._collating, make_maker=lambda: maker, review=review)


def _place_in(saved: Mapping[str, Any]) -> Place:
    """Between two epochs the record may be empty, or from another kind of loader."""
    return read_place(saved) if "stream" in saved or "buffers" in saved else Place({}, {})


def _end(stream_pass: StreamPass) -> None:
    stream_pass.buffers.readers.close()
    stream_pass.close()
