"""A place in a stream, and the form in which a checkpoint holds it. docs/sources.md describes the entries.

A shard is a run of examples that is read in order. It is one of `Shards`, or one worker's part of another dataset.
"""

import json
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from rankwise.distributed.exchange import NotRepeatedError
from rankwise.planning.arrays import Bools
from rankwise.sources.planned import Schedule, ScheduleProgress
from rankwise.state.bitmaps import decode_bits, encode_bits
from rankwise.state.position import PositionError


@dataclass(frozen=True)
class Cursor:
    """How far one shard has gone into buffers."""

    shard: int
    epoch: int | None = None  # that its pass is shuffled for; None where the pass is yet to begin
    read: int = 0
    ended: bool = False
    last: int | None = None  # the fingerprint of the example before `read`
    unreadable: tuple[int, ...] = ()  # the positions from `read` on that were skipped, and must be so again
    is_version_2: bool = False  # the shard was begun under that format, and keeps its kind of fingerprint to its end

    # Where a resume on other ranks has broken up a buffer, the examples from `read` to `until` are read again.
    until: int = 0
    trained: str | None = None  # a bitmap of those that are trained already
    owed: int = 0  # the checksum that they must give

    # The dataset's own states, if it has any.
    opening: Any = None  # before the shard's first example
    state: Any = None  # after `state_read` examples, with its iterator's; once the shard has ended, at the end
    state_read: int = 0


@dataclass(frozen=True)
class Span:
    """The examples that one shard gave to one buffer."""

    start: Cursor
    taken: int = 0
    checksum: int = 0
    ends: bool = False

    def without(self, trained: Bools) -> Cursor | None:
        """A cursor that reads the span again and leaves out what is trained; None if the shard has nothing left."""
        cursor = self.start if self.start.ended else replace(self.start, state=None)  # as nothing would check it
        if self.ends and trained.all():
            return None
        if not self.taken:
            return cursor
        if cursor.read + self.taken >= cursor.until:
            return replace(cursor, until=cursor.read + self.taken, trained=encode_bits(trained), owed=self.checksum)
        # An earlier resume left a stretch to read again that is longer than this span.
        earlier = decode_bits(cursor.trained, cursor.until - cursor.read)
        earlier[: self.taken] |= trained
        return replace(cursor, trained=encode_bits(earlier))


@dataclass(frozen=True)
class StreamState:
    """Where one dataset stands, on all ranks."""

    epoch: int | None  # of its latest pass; in a mix each source is in a pass of its own
    spans: Sequence[Sequence[Span]]  # of each rank that reads a part of its own
    started: Bools | None = None  # for each of `Shards`, whether that pass has opened it

    def dealt_again(self, done: Sequence[Sequence[Bools]] | None, ranks: int) -> "StreamState":
        """The state for so many ranks, with the buffer given back but for what `done` marks in each span."""
        by_rank = [
            [span.start if done is None else span.without(done[rank][place]) for place, span in enumerate(own)]
            for rank, own in enumerate(self.spans)
        ]
        spans = [[Span(cursor) for cursor in own if cursor is not None] for own in by_rank]
        if len(spans) != ranks:
            open_shards = [span for own in spans for span in own]
            spans = [open_shards[rank::ranks] for rank in range(ranks)]
        return replace(self, spans=spans)


@dataclass(frozen=True)
class Place:
    """What leads back to one buffer, or to the start of an epoch where `number` is None."""

    streams: Mapping[str, StreamState]  # by the name of the dataset, which is "" outside a mix
    identities: Mapping[str, Any]  # what must be unchanged for each of those states to hold
    number: int | None = None
    epoch: int | None = None  # that the buffer's pass began in, as it goes into seeds
    workers: int = 0  # that read
    mix: Mapping[str, Any] | None = None  # a mix's own record, as of the buffer's end
    planning: Mapping[str, Any] = field(default_factory=dict)  # what earlier buffers have settled for the run
    is_inherited: bool = False  # it is from a loader that this one replaced, whose data may have been other
    is_version_1: bool = False  # the epoch began under format version 1, which seeded less
    records: Sequence[Mapping[str, Any]] | None = field(default=None, repr=False)  # that version's buffers

    @property
    def items(self) -> int:
        """How many items all ranks' buffers hold."""
        if self.records is not None:
            return sum(record["examples"] for record in self.records)
        return sum(span.taken for state in self.streams.values() for own in state.spans for span in own)

    def by_span(self, marks: Bools) -> dict[str, list[list[Bools]]]:
        """Splits a bitmap of the buffer, which goes by rank, then by dataset, then in each dataset's own order."""
        split: dict[str, list[list[Bools]]] = {name: [] for name in self.streams}
        first = 0
        for rank in range(max((len(state.spans) for state in self.streams.values()), default=0)):
            for name, state in self.streams.items():
                spans = state.spans[rank]
                order = buffer_order(spans, block=None if state.started is not None else self.identities[name][1])
                own = np.empty(len(order), dtype=bool)
                own[order] = marks[first : first + len(order)]
                split[name].append(np.split(own, np.cumsum([span.taken for span in spans]))[:-1])
                first += len(order)
        return split

    def entries(self) -> dict[str, Any]:
        """The place as plain data."""
        return pickle.loads(self._pickled)  # a copy, several times quicker than deepcopy

    @cached_property
    def _pickled(self) -> bytes:
        stream = {
            "round": self.number,
            "epoch": self.epoch,
            "workers": self.workers,
            "released": self.is_version_1,
            "inherited": self.is_inherited,
            "mix": self.mix,
            "planning": dict(self.planning),
            "sources": [[name, _entries_of(state, self.identities[name])] for name, state in self.streams.items()],
        }
        states = {name: _dataset_states(state) for name, state in self.streams.items()}
        return pickle.dumps({"stream": stream, "dataset_states": states})


@dataclass(frozen=True)
class StreamProgress:
    """The place before one row of a buffer's plan."""

    place: Place
    schedule: Schedule
    row: int
    ends_epoch: bool = False
    following: Place | None = None  # if so, what the next epoch must remember

    def entries(self) -> dict[str, Any]:
        """The record as plain data."""
        entries = ScheduleProgress(self.schedule, self.row).entries()
        entries["plan"].update(rows=len(self.schedule), ranks=self.schedule.plan.rows.shape[1])
        return {**entries, **self.place.entries()}


def buffer_order(spans: Sequence[Span], *, block: int | None) -> np.ndarray:
    """The order in which a buffer lists these spans' items: by the workers' turns of `block`, or else span by span."""
    if block is None or len(spans) < 2:
        return np.arange(sum(span.taken for span in spans))
    turns = np.concatenate([(span.start.read + np.arange(span.taken)) // block for span in spans])
    return np.argsort(turns, kind="stable")


def read_place(saved: Mapping[str, Any]) -> Place:
    """The inverse of `Place.entries`, for every released format. It raises `PositionError` for a damaged record."""
    try:
        if "buffers" in saved:
            return _from_version_1(saved)
        stream, sources = saved["stream"], dict(saved["stream"]["sources"])
        return Place(
            streams={name: _stream_state(own, saved["dataset_states"][name]) for name, own in sources.items()},
            identities={name: own["data"] for name, own in sources.items()},
            number=stream["round"],
            epoch=stream["epoch"],
            workers=stream["workers"],
            mix=stream["mix"],
            planning=stream.get("planning", {}),
            is_inherited=stream.get("inherited", False),
            is_version_1=stream["released"],
        )
    except PositionError:
        raise
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise PositionError(
            f"The saved position is damaged, or is not a stream's ({error!r:.80}). Resume from another checkpoint."
        ) from error


def as_changed(saved: Mapping[str, Any], name: str) -> dict[str, Any]:
    """A place's entries, with one dataset marked as other data than any that a loader can have."""
    sources = [
        [own_name, {**own, "data": [None, own["data"][1]]} if own_name == name else own]
        for own_name, own in saved["stream"]["sources"]
    ]
    return {**saved, "stream": {**saved["stream"], "sources": sources}}


def explain_not_repeated(error: NotRepeatedError, saved: Mapping[str, Any], *, workers: int) -> PositionError:
    """The error for a stream that gave other examples than were saved. `workers` is how many read it now."""
    what = "The stream" if error.shard is None else f"Shard {error.shard}"
    was_in_worker = bool(saved["stream"]["workers"]) if "stream" in saved else bool(workers)
    if error.shard is None and was_in_worker != bool(workers):
        cause = (
            f"It was read {'in a worker' if was_in_worker else 'with num_workers=0'} before, and some streams, such "
            "as shuffled ones from `datasets`, take another order in a worker. Restore num_workers."
        )
    else:
        cause = (
            "Either its data has changed, or its order depends on more than a seed and set_epoch: on the clock, as "
            "with webdataset's unseeded .shuffle and resampled=True, or on earlier passes, as with a random.Random "
            "of its own. Shards(...) shuffles repeatably. If the examples are the same but for some random field, "
            "train with identify=."
        )
    return PositionError(
        f"{what} did not repeat itself: it gives other examples at the saved position, so resuming would lose and "
        f"repeat some. {cause}"
    )


def _entries_of(state: StreamState, identity: Any) -> dict[str, Any]:
    def row(span: Span) -> list[Any]:
        start = span.start
        return [
            *(start.read, start.ended, start.last, start.shard, start.until, start.trained, start.owed),
            *(start.state_read, span.taken, span.checksum, span.ends, start.epoch, start.unreadable),
            start.is_version_2,
        ]

    return {
        "data": identity,
        "epoch": state.epoch,
        "shards": None if state.started is None else len(state.started),
        "started": None if state.started is None else encode_bits(state.started),
        # One string, as thousands of ranks' spans would take long to copy and to check as separate values.
        "lanes": json.dumps([[row(span) for span in own] for own in state.spans], separators=(",", ":")),
    }


def _dataset_states(state: StreamState) -> list[list[Any]] | None:
    def states(span: Span) -> list[Any]:
        # A state that does not lead back to the same examples shows only in those that the buffer took after it.
        is_usable = span.taken or span.start.ended
        return [span.start.opening, span.start.state if is_usable else None]

    starts = [span.start for own in state.spans for span in own]
    if all(start.opening is None and start.state is None for start in starts):
        return None
    return [[states(span) for span in own] for own in state.spans]


def _stream_state(entries: Mapping[str, Any], states: Any) -> StreamState:
    def span(row: list[Any], worker: int, opening: Any, state: Any) -> Span:
        read, ended, last, shard, until, trained, owed, state_read, taken, checksum, ends, *added = row
        epoch, unreadable, is_version_2 = added or (entries["epoch"], (), True)
        shard = worker if shard is None else shard
        cursor = Cursor(shard, epoch, read, ended, last, tuple(unreadable), is_version_2, until, trained, owed)
        return Span(replace(cursor, opening=opening, state=state, state_read=state_read), taken, checksum, ends)

    spans = [
        [span(row, place, *(states[rank][place] if states else (None, None))) for place, row in enumerate(own)]
        for rank, own in enumerate(json.loads(entries["lanes"]))
    ]
    started = None if entries["started"] is None else decode_bits(entries["started"], entries["shards"])
    return StreamState(entries["epoch"], spans, started)


def _from_version_1(saved: Mapping[str, Any]) -> Place:
    def span(worker: int, start: Sequence[Any], state: Any) -> Span:
        read, ended = start
        states = None if state is None else {"dataset": state}
        return Span(Cursor(worker, read=read, ended=ended, state=states, state_read=read))

    spans = [
        [span(worker, start, states[worker]) for worker, start in enumerate(record["start"])]
        for record, states in zip(saved["buffers"], saved["dataset_states"], strict=True)
    ]
    return Place({"": StreamState(None, spans)}, {}, saved["round"], is_version_1=True, records=saved["buffers"])
