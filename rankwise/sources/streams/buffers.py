"""Fills one buffer after another, in agreement with the other ranks, and reads a saved one again."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rankwise.distributed.exchange import Exchange, NotRepeatedError, StreamError, one_for_each_rank
from rankwise.lengths.digest import digest
from rankwise.planning.arrays import Bools, Floats, Ints, bounds_of
from rankwise.planning.checks import check_lengths
from rankwise.planning.cost import example_costs
from rankwise.planning.groups import Groups, as_groups
from rankwise.sources.mixed.streams import Choice, Mixer, Offered
from rankwise.sources.planned import Sources
from rankwise.sources.streams.batching import Buffer, BufferPlanner
from rankwise.sources.streams.checkpoint import Cursor, Place, Span, StreamState
from rankwise.sources.streams.checks import check_own_parts, check_same_examples
from rankwise.sources.streams.interleaving import Interleaver
from rankwise.sources.streams.items import Items, Offer
from rankwise.sources.streams.layout import Share
from rankwise.sources.streams.reading import Readers, cannot_be_batched

Offers = list[list[Offer]]  # by rank, then by dataset

_LEAST_FILL = 0.75  # of one step, that a full buffer must hold


class Buffers:
    """Every rank must make the same calls, but for `stage`, which involves no other rank.

    Args:
        share: What this rank reads, and how much of it a buffer holds.
        readers: The workers that the share's interleavers read through.
        planner: Says what makes a whole optimizer step.
        mixer: For a mix.

    Attributes:
        number: Of the next buffer in its epoch.
        checks_size: Whether the next buffer is refused if it cannot hold a step.
    """

    def __init__(self, share: Share, readers: Readers, planner: BufferPlanner, mixer: Mixer | None) -> None:
        self.share = share
        self.readers = readers
        self.planner = planner
        self.mixer = mixer
        self.number = 0
        self.checks_size = False
        self._all = list(share.interleavers.values())
        self._failure: Exception | None = None
        self._has_checked_overlap = False

    def start(self, states: Mapping[str, StreamState], epoch: int) -> None:
        """Goes to the states' cursors. A dataset that has none begins a pass of this epoch."""
        for name, interleaver in self.share.interleavers.items():
            interleaver.start(states.get(name), epoch)
        self._restart_ended()

    def stage(self, part: float) -> None:
        """Reads until this part of the next buffer is staged. An error is kept, to be raised on all ranks."""
        if self._failure is not None:
            return
        try:
            for interleaver, (count, size) in zip(self._all, self._limits(part), strict=True):
                interleaver.stage(count, size)
        except Exception as error:
            self._failure = error

    def next(self, exchange: Exchange, epoch: int) -> Buffer:
        """The next buffer."""
        if self.mixer is None:
            self._take_level_work(self._offers(exchange, 1.0))
        else:
            self._take_shares(self.mixer, exchange)
        self.checks_size = False
        return self._finish(exchange, epoch, prepare=lambda: None)

    def again(self, exchange: Exchange, place: Place, epoch: int) -> Buffer:
        """The buffer that a checkpoint was saved in."""
        return self._finish(exchange, epoch, prepare=lambda: self._read_again(place, epoch))

    def following(self, exchange: Exchange) -> Place | None:
        """What the next epoch must remember, now that this one has ended."""
        states: dict[str, StreamState] = {}
        holders, self.number = self._all[0].shard.replicas, 0
        if self.mixer is not None:
            self.mixer.next_epoch()
            cursors = exchange.gather(lambda: [interleaver.cursors() for interleaver in self._all])[:holders]
            for source, (name, interleaver) in enumerate(self.share.interleavers.items()):
                states[name] = interleaver.state_of([own[source] for own in cursors])
        elif self._all[0].stream.shards is None:
            finals = exchange.gather(self._all[0].final_states)[:holders]
            if any(state is not None for own in finals for state in own):
                states[""] = at_openings(finals)
        place = self._place(states, number=None, epoch=None)
        place = self.with_shapes(place)
        return place if states or {"shapes", "ranks"} & set(place.planning) else None

    def with_shapes(self, place: Place) -> Place:
        """The place with the shapes that are settled by now, if there are any."""
        shapes = self.planner.shapes
        return place if shapes is None else replace(place, planning={**place.planning, "shapes": list(shapes)})

    def sample(self, exchange: Exchange, *, examples: int, steps: int) -> tuple[Floats, Ints | None]:
        """The lengths and groups of so many of the first examples or steps, whichever is more. It takes none."""
        for _ in range(2):
            (offers,) = self._offers(exchange, min(1.0, examples / self.share.count))
            items = Items.joined([self._labelled(offer.items, source) for source, offer in enumerate(offers)])
            examples = max(examples, round(steps * self.planner.steps.examples_in_step(items.lengths)))
        return items.lengths, None if items.groups is None else as_groups(items.groups).numbers

    def _limits(self, part: float) -> list[tuple[float, float]]:
        """The most items and bytes that this rank offers of each dataset, for this part of a buffer."""
        count, size = self.share.count, self.share.size
        if self.mixer is None:
            return [(part * count, part * size)]
        # The ranks that hold a source's shards make up for those that hold none.
        holders = self._all[0].shard.replicas
        wanted = np.array(self.mixer.wanted(part * count * holders))
        wanted /= [max(1, interleaver.ranks_reading) for interleaver in self._all]
        held = wanted[[interleaver.has_more for interleaver in self._all]].sum()
        wanted /= max(1.0, held / (part * count))
        return [(own, own / count * size) for own in wanted.tolist()]

    def _offers(self, exchange: Exchange, part: float) -> Offers:
        def offer() -> list[tuple[int, Offer]]:
            if self._failure is not None:
                raise self._failure
            own = [interleaver.offer(*limit) for interleaver, limit in zip(self._all, self._limits(part), strict=True)]
            for interleaver, each in zip(self._all, own, strict=True):
                self._check_lengths(interleaver, each.items)
            return [(len(each.items), Offer(self._to_send(each.items, exchange), each.is_all)) for each in own]

        ranks = exchange.gather(offer)
        if not self.share.is_common:
            return [[offer for _, offer in own] for own in ranks]
        common = []
        for by_rank in zip(*ranks, strict=True):  # only a limit in bytes should have made these differ
            count = min(length for length, _ in by_rank)
            is_all = all(offer.is_all and length == count for length, offer in by_rank)
            common.append(Offer(by_rank[0][1].items[:count], is_all))
        return [common]

    def _to_send(self, items: Items, exchange: Exchange) -> Items:
        return Items.none() if self.share.is_common and not exchange.is_first else items.for_other_ranks()

    def _check_lengths(self, interleaver: Interleaver, items: Items) -> None:
        """Raises for an example that the options cannot batch, and names it."""
        options = self.planner.options
        if self.planner.steps.has_ready_batches or not items.counts.any():
            return

        def problem(lengths: Floats) -> ValueError | None:
            try:
                check_lengths(lengths, options)
            except ValueError as error:
                # Unlike a dataset, a buffer may well hold nothing but examples to drop.
                return None if options.oversize == "drop" and "fit no batch" in str(error) else error
            return None

        overall = problem(items.usable_lengths)
        if overall is None:
            return
        for shard, staged in interleaver.staged():
            for place in np.flatnonzero(staged.counts).tolist():
                if (error := problem(staged.lengths[place : place + 1])) is not None:
                    raise cannot_be_batched(interleaver.stream.name(shard, int(staged.positions[place])), error)
        raise StreamError(str(overall))

    def _take_level_work(self, offers: Offers) -> None:
        """Each rank that has enough gives the same amount of work, so that none waits."""
        flat = [offer for (offer,) in offers]
        work = [np.cumsum(self._work(offer.items.usable_lengths)) for offer in flat]
        totals = [own[-1] for own, offer in zip(work, flat, strict=True) if not offer.is_all and len(own)]
        is_last = all(offer.is_all for offer in flat)
        if not is_last:
            self._check_size(offers, examples=sum(map(len, work)))
        choice = Choice([[own] for own in work], min(totals, default=math.inf), [])
        self._take(offers, choice, most=math.inf, earlier=None if is_last else [])

    def _work(self, lengths: Floats) -> Floats:
        if self.planner.steps.has_ready_batches or self.planner.steps.is_size_set or not len(lengths):
            return np.ones(len(lengths))
        return example_costs(lengths, self.planner.options)

    def _take_shares(self, mixer: Mixer, exchange: Exchange) -> None:
        """A source that is too small to fill its share of a buffer starts over within it, once for each round here."""
        earlier: list[Items] = []
        rest, part = None, 1.0
        while True:
            offers = self._offers(exchange, part)
            like = self._like_the_mix(offers, mixer)
            groups = 0 if like.groups is None else len(set(like.groups.tolist()))
            choice = mixer.choose(
                [[Offered(offer.items.usable_lengths, offer.is_all) for offer in own] for own in offers],
                step=self.planner.steps.examples_in_step(like.lengths),
                groups_need=groups and groups * self.planner.steps.group_needs(like.lengths),
                has_set_steps=self.planner.steps.is_size_set,
                rest=rest,
            )
            if rest is None and not choice.restarts and not any(offer.is_all for own in offers for offer in own):
                self._check_size(offers, examples=choice.cut / mixer.mean_amount)
            taken = self._take(offers, choice, most=mixer.examples_left, earlier=None if choice.restarts else earlier)
            amount = mixer.settle([[items.usable_lengths for items in own] for own in taken])
            if not choice.restarts or not mixer.examples_left:
                return
            earlier += [self._labelled(own, source) for by_source in taken for source, own in enumerate(by_source)]
            for source in choice.restarts:
                self._all[source].next_pass()
                mixer.next_pass(source)
            rest = None if not any(map(len, earlier)) else choice.rest - amount
            if rest is not None:
                capacity = self.share.count * self._all[0].shard.replicas
                part = min(1.0, 1.1 * max(rest / mixer.mean_amount, 1) / capacity)

    def _like_the_mix(self, offers: Offers, mixer: Mixer) -> Items:
        """Some of the offered items, with the sources in their shares."""
        parts = []
        for source, wanted in enumerate(mixer.wanted(1024)):
            own = self._labelled(Items.joined([by_source[source].items for by_source in offers]), source)
            parts.append(own[np.arange(math.ceil(min(wanted, 1024))) % len(own)] if len(own) else own)
        return Items.joined(parts)

    def _take(self, offers: Offers, choice: Choice, *, most: float, earlier: list[Items] | None) -> list[list[Items]]:
        """Takes the items up to the cut, or as many as make whole steps with `earlier` ones. It gives all ranks'."""
        flat = [points for own in choice.points for points in own]
        points = np.concatenate(flat)
        order = np.argsort(points, kind="stable")
        count = int(min(int(np.count_nonzero((points <= choice.cut + 1e-6) & (points < math.inf))), most))
        planner = self.planner
        if earlier is not None and count < most and (planner.steps.is_size_set or planner.steps.has_ready_batches):
            offered = [self._labelled(offer.items, source) for own in offers for source, offer in enumerate(own)]
            all_items = Items.joined([*earlier, Items.joined(offered)[order[:count]]])
            groups = None if all_items.groups is None else as_groups(all_items.groups).numbers
            whole = planner.steps.whole_steps(all_items.lengths, groups, surplus=planner.surplus)
            count = max(0, whole - (len(all_items) - count))
        offer_of = np.repeat(np.arange(len(flat)), [len(own) for own in flat])
        counts = np.bincount(offer_of[order[:count]], minlength=len(flat)).reshape(len(offers), -1)
        taken = [
            [offer.items[: offer.items.holding(usable)] for offer, usable in zip(own, own_counts, strict=True)]
            for own, own_counts in zip(offers, counts, strict=True)
        ]
        for interleaver, items in zip(self._all, taken[self._all[0].shard.rank], strict=True):
            interleaver.take(len(items))
        return taken

    def _labelled(self, items: Items, source: int) -> Items:
        """The usable items, with their groups."""
        items = items[items.is_usable]
        return replace(items, groups=np.full(len(items), source)) if self.share.groups_by_source else items

    def _check_size(self, offers: Offers, *, examples: float) -> None:
        planner = self.planner
        if not (self.checks_size and planner.steps.is_size_set) or planner.steps.has_ready_batches:
            return
        offered = Items.joined([offer.items for own in offers for offer in own])
        steps = examples / planner.steps.examples_in_step(offered.usable_lengths)
        if steps < _LEAST_FILL:
            raise ValueError(
                f"A full buffer of {examples:.0f} examples holds only {steps:.0%} of an optimizer step, so every step "
                "would be smaller than you asked for. Raise buffer_size, or buffer_bytes if that is the limit, until "
                "the buffer holds many steps."
            )

    def _read_again(self, place: Place, epoch: int) -> None:
        """By the datasets' own states if those give the same examples, else by reading forward."""
        states = dict(place.streams)
        rank = self._all[0].shard.rank
        starts = [span.start for state in states.values() for span in state.spans[rank]]
        if any(start.state is not None and not start.ended for start in starts):
            try:
                return self._take_saved(states, place, epoch, checks_states=True)
            except (NotRepeatedError, StreamError):
                self.readers.forget_shards()  # some datasets fail on their own state; a fault in the data shows again
            for name, interleaver in self.share.interleavers.items():
                states[name] = _without_states(states[name], rank, interleaver.cursors())
        return self._take_saved(states, place, epoch, checks_states=False)

    def _take_saved(self, states: Mapping[str, StreamState], place: Place, epoch: int, *, checks_states: bool) -> None:
        for name, interleaver in self.share.interleavers.items():
            interleaver.start(states[name], epoch)
        for name, interleaver in self.share.interleavers.items():
            if place.records is None:
                interleaver.take_again(states[name].spans[interleaver.shard.rank])
            else:
                _take_version_1(interleaver, place.records[interleaver.shard.rank], checks_states=checks_states)

    def _finish(self, exchange: Exchange, epoch: int, *, prepare: Callable[[], None]) -> Buffer:
        """Tells all ranks what each has taken."""
        own: list[Items] = []

        def report() -> tuple[list[list[Span]], list[Items], int]:
            prepare()
            ended = [interleaver.end_buffer() for interleaver in self._all]
            own.extend(items for _, items in ended)
            size = sum(int(items.sizes.sum()) for items in own)
            return [spans for spans, _ in ended], [self._to_send(items, exchange) for items in own], size

        answers, is_common = exchange.gather_all(report), self.share.is_common
        check_same_examples([each.rank for each in answers], [each.value[0] for each in answers], is_common=is_common)
        spans, parts, sizes = zip(*one_for_each_rank(answers)[: 1 if is_common else None], strict=True)
        states = {
            name: interleaver.advance([by_source[source] for by_source in spans])
            for source, (name, interleaver) in enumerate(self.share.interleavers.items())
        }
        counts = np.array([[len(items) for items in by_source] for by_source in parts])
        items = Items.joined([items for by_source in parts for items in by_source])
        source_of = np.repeat(np.tile(np.arange(len(own), dtype=np.int32), len(counts)), counts.ravel())
        buffer = Buffer(
            items=items,
            own=Items.joined(own),
            starts=bounds_of(counts.sum(axis=1)),
            sources=None if self.mixer is None else Sources(list(states), source_of.take, self.mixer.by_length),
            groups=Groups(source_of, list(states)) if self.share.groups_by_source else _groups_of(items),
            size=sum(sizes),
            is_last=not (self._all[0].ranks_reading if self.mixer is None else self.mixer.examples_left),
            place=self._place(states, self.number, epoch),
        )
        self._check_overlap(exchange)
        self.number += 1
        return self._without_remainders(buffer)

    def _without_remainders(self, buffer: Buffer) -> Buffer:
        """Holds over what a group has beyond full batches, and readies the datasets for the next buffer."""
        shard, items, by_span = self._all[0].shard, buffer.items, None
        if buffer.groups is not None and not buffer.is_last and items.counts.any():
            usable, is_held = items.is_usable, np.zeros(len(items), dtype=bool)
            buffers_back = len(items) / (self.share.count * shard.replicas)
            is_held[usable] = self.planner.steps.remainders(
                items.lengths[usable], buffer.groups.numbers[usable], buffers_back=buffers_back
            )
            buffer, by_span = buffer._replace(is_held=is_held), buffer.place.by_span(is_held)
        for name, interleaver in self.share.interleavers.items():
            interleaver.hold_over(None if by_span is None else by_span[name][shard.rank])
        self._restart_ended()
        if self.mixer is not None and buffer.sources is not None and buffer.is_held is not None:
            held = buffer.sources.numbers_of(np.flatnonzero(buffer.is_held))
            for source, name in enumerate(buffer.sources.names):
                self.mixer.give_back(name, int(np.count_nonzero(held == source)))
        return buffer

    def _restart_ended(self) -> None:
        for source, interleaver in enumerate(self._all):
            if self.mixer is not None and not interleaver.ranks_reading:
                interleaver.next_pass()
                self.mixer.next_pass(source)

    def _place(self, states: Mapping[str, StreamState], number: int | None, epoch: int | None) -> Place:
        return Place(
            streams=states,
            identities=self.share.identities,
            number=number,
            epoch=epoch,
            workers=self.readers.workers,
            mix=None if self.mixer is None else self.mixer.state(),
            planning=self.share.remembered,
            is_version_1=number is not None and self._all[0].shard.is_version_1,
        )

    def _check_overlap(self, exchange: Exchange) -> None:
        """The first buffer shows most faults. Workers that shuffle all the data differently overlap only later."""
        for name in self.share.self_splitting:
            interleaver = self.share.interleavers[name]
            if not self._has_checked_overlap or not interleaver.ranks_reading:
                check_own_parts(exchange.gather(interleaver.samples), interleaver.stream.label)
        self._has_checked_overlap = True


def at_openings(openings: Sequence[Sequence[Any]]) -> StreamState:
    """The state of a pass that is yet to begin, from the dataset's own states by rank and worker."""
    return StreamState(
        None, [[Span(Cursor(worker, opening=own)) for worker, own in enumerate(rank)] for rank in openings]
    )


def _groups_of(items: Items) -> Groups | None:
    is_usable: Bools = items.is_usable
    if items.groups is None or not is_usable.any():
        return None
    usable = as_groups(items.groups[is_usable])
    numbers: Ints = np.zeros(len(items), dtype=np.int32)
    numbers[is_usable] = usable.numbers
    return Groups(numbers, usable.labels)


def _without_states(state: StreamState, rank: int, tried: Sequence[Cursor]) -> StreamState:
    """The state for reading forward. The dataset is put back to where it was before its saved state was loaded."""
    spans = list(state.spans)
    spans[rank] = [
        span if span.start.ended else replace(span, start=replace(span.start, state=None, opening=cursor.opening))
        for span, cursor in zip(spans[rank], tried, strict=False)
    ]
    return replace(state, spans=spans)


def _take_version_1(interleaver: Interleaver, record: Mapping[str, Any], *, checks_states: bool) -> None:
    """That format kept only a buffer's size, and the digests of its lengths and of the dataset's states at its end."""
    items = interleaver.offer(record["examples"] + 1, math.inf).items  # one more shows whether the stream ends here
    interleaver.take(record["examples"])
    states = [(state or {}).get("dataset") for state in interleaver.states_after_taken()]
    has_same_states = hashlib.sha256(repr(states).encode()).hexdigest()[:16] == record["end_states"]
    if digest(items[: record["examples"]].lengths) != record["lengths"] or (checks_states and not has_same_states):
        raise NotRepeatedError
