"""A stream's place as a checkpoint holds it. docs/streams.md describes the entries."""

import json
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from rankwise.sources.planned import ScheduleProgress
from rankwise.sources.streams.cursors import Cursor, Span
from rankwise.sources.streams.rounds import RoundSchedule
from rankwise.sources.streams.supply import SupplyState
from rankwise.state.bitmaps import decode_bits, encode_bits
from rankwise.state.position import PositionError

_CURSOR_FIELDS = ("read", "ended", "last", "shard", "until", "trained", "owed", "state_read")
_SPAN_FIELDS = ("taken", "checksum", "ends")


@dataclass(frozen=True)
class Place:
    """What leads back to one buffer, or to the start of an epoch where `round` is None."""

    supplies: Mapping[str, SupplyState]  # by the name of the dataset, which is "" outside a mix
    identities: Mapping[str, Any]  # what each of those states holds for
    round: int | None = None
    epoch: int | None = None  # that the round's pass began in, as it goes into seeds
    workers: int = 0  # that read
    blend: Mapping[str, Any] | None = None  # a mix's own record, as of the buffer's end
    is_released: bool = False
    records: Sequence[Mapping[str, Any]] | None = field(default=None, repr=False)  # format version 1's

    def entries(self) -> dict[str, Any]:
        return pickle.loads(self._pickled)  # a copy, several times quicker than deepcopy

    @cached_property
    def _pickled(self) -> bytes:
        sources = {name: _supply_entries(state, self.identities[name]) for name, state in self.supplies.items()}
        stream = {
            "round": self.round,
            "epoch": self.epoch,
            "workers": self.workers,
            "released": self.is_released,
            "mix": self.blend,
            "sources": [[name, entries] for name, entries in sources.items()],
        }
        states = {name: _dataset_states(state) for name, state in self.supplies.items()}
        return pickle.dumps({"stream": stream, "dataset_states": states})


@dataclass(frozen=True)
class StreamProgress:
    """The place before one row of a round."""

    place: Place
    schedule: RoundSchedule
    row: int
    ends_epoch: bool = False
    following: Place | None = None  # if so, what the next epoch must remember

    def entries(self) -> dict[str, Any]:
        return {**ScheduleProgress(self.schedule, self.row).entries(), **self.place.entries()}


def read_place(saved: Mapping[str, Any]) -> Place:
    """The inverse of `Place.entries`, for every released format. It raises `PositionError` for a damaged record."""
    try:
        if "buffers" in saved:
            return _from_version_1(saved)
        stream, sources = saved["stream"], dict(saved["stream"]["sources"])
        return Place(
            supplies={name: _supply_state(own, saved["dataset_states"][name]) for name, own in sources.items()},
            identities={name: own["data"] for name, own in sources.items()},
            round=stream["round"],
            epoch=stream["epoch"],
            workers=stream["workers"],
            blend=stream["mix"],
            is_released=stream["released"],
        )
    except PositionError:
        raise
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise PositionError(
            f"The saved position is damaged, or is not a stream's ({error!r:.80}). Resume from another checkpoint."
        ) from error


def items_in(place: Place) -> int:
    """How many items all ranks' buffers hold."""
    if place.records is not None:
        return sum(record["examples"] for record in place.records)
    return sum(span.taken for state in place.supplies.values() for own in state.spans for span in own)


def _supply_entries(state: SupplyState, identity: Any) -> dict[str, Any]:
    def row(span: Span) -> list[Any]:
        start = span.start
        return [
            *(start.read, start.ended, start.last, start.shard, start.until, start.trained, start.owed),
            *(start.state_read, span.taken, span.checksum, span.ends),
        ]

    return {
        "data": identity,
        "epoch": state.epoch,
        "shards": None if state.started is None else len(state.started),
        "started": None if state.started is None else encode_bits(state.started),
        # One string, as thousands of ranks' lanes would take long to copy and to check as separate values.
        "lanes": json.dumps([[row(span) for span in own] for own in state.spans], separators=(",", ":")),
    }


def _dataset_states(state: SupplyState) -> list[list[Any]] | None:
    def states(span: Span) -> list[Any]:
        # A state that does not lead back to the same examples shows only in those that the buffer took after it.
        is_usable = span.taken or span.start.ended
        return [span.start.opening, span.start.state if is_usable else None]

    starts = [span.start for own in state.spans for span in own]
    if all(start.opening is None and start.state is None for start in starts):
        return None
    return [[states(span) for span in own] for own in state.spans]


def _supply_state(entries: Mapping[str, Any], states: Any) -> SupplyState:
    def span(row: list[Any], opening: Any, state: Any) -> Span:
        cursor = dict(zip(_CURSOR_FIELDS, row[: len(_CURSOR_FIELDS)], strict=True))
        rest = dict(zip(_SPAN_FIELDS, row[len(_CURSOR_FIELDS) :], strict=True))
        return Span(Cursor(**cursor, opening=opening, state=state), **rest)

    spans = [
        [span(row, *(states[rank][lane] if states else (None, None))) for lane, row in enumerate(own)]
        for rank, own in enumerate(json.loads(entries["lanes"]))
    ]
    started = None if entries["started"] is None else decode_bits(entries["started"], entries["shards"])
    return SupplyState(entries["epoch"], spans, started)


def _from_version_1(saved: Mapping[str, Any]) -> Place:
    def span(read: int, ended: bool, state: Any) -> Span:
        return Span(Cursor(read, ended, state=None if state is None else {"dataset": state}, state_read=read))

    spans = [
        [span(read, ended, state) for (read, ended), state in zip(record["start"], states, strict=True)]
        for record, states in zip(saved["buffers"], saved["dataset_states"], strict=True)
    ]
    return Place({"": SupplyState(None, spans)}, {}, saved["round"], is_released=True, records=saved["buffers"])
