"""The loader for streams."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rankwise.distributed.collectives import world_size
from rankwise.distributed.membership import Membership, Share
from rankwise.loading.base import SAMPLER_OPTIONS, EpochLoader, Steps, take_options
from rankwise.loading.position import Position, PositionError, Step, continue_schedule, write_state
from rankwise.loading.streams.buffer import Buffer, Report, text_digest
from rankwise.loading.streams.exchange import Exchange, check_common, check_separate, exchanging
from rankwise.loading.streams.reader import ChunkReader, Cursor, Source, is_indexed, is_stateful, pack
from rankwise.loading.streams.rounds import CommonRound, Round, SeparateRound, fewest_batches
from rankwise.loading.workers import Examples
from rankwise.planning import PlanOptions
from rankwise.planning.arrays import Floats
from rankwise.planning.cost import both_sides, example_costs
from rankwise.planning.lengths import unit_of
from rankwise.planning.options import whole_number

_TURNS = 64  # of the workers to fill a buffer, which is how finely the ranks' buffers can be matched


class StreamBucketLoader(EpochLoader):
    """Buckets an iterable dataset, or one with no lengths, over a buffer of `buffer_size` examples a rank.

    `length(example)` gives a length or a pair. `sharded` is True if the dataset gives each rank and worker its own
    part, and False if this loader must split it. All ranks take the same number of steps and every example is used
    once. Every rank must iterate. It takes the sampler's options, but for `buckets` and `costliest_first`, and
    the DataLoader's. See docs/streams.md.
    """

    _common_round, _separate_round = CommonRound, SeparateRound

    def __init__(
        self,
        dataset: Any,
        *,
        length: Callable[[Any], Any],
        max_tokens: float | Sequence[float],
        sharded: bool,
        buffer_size: int = 10_000,
        on_mismatch: str = "error",
        **options: Any,
    ) -> None:
        if not isinstance(sharded, bool):
            raise TypeError(
                f"sharded={sharded!r} does not say who splits the data, and a guess would lose or repeat some. Pass "
                "True if the dataset gives each rank and worker its own part, else False."
            )
        if not callable(length):
            raise TypeError(f"length={length!r:.60} is not a function. Give one that takes an example.")
        planning = take_options(options, SAMPLER_OPTIONS - {"buckets", "costliest_first"})
        self.membership = Membership(*(planning.pop(name, None) for name in ("num_replicas", "rank", "seed")))
        self.options = PlanOptions(max_tokens, **planning)
        super().__init__(dataset, on_mismatch, options)
        self._length, self._sharded = length, sharded
        self._buffer_size = whole_number("buffer_size", buffer_size)
        self._in_common = not sharded and not is_indexed(dataset)
        self._unit, self._used = "tokens", False
        self._beginning: Any = None

    def __len__(self) -> int:
        raise TypeError(f"A {type(self).__name__} has no length, as its batches are cut while it reads.")

    def epoch_length(self, position: Position) -> None:
        return None

    @property
    def unit(self) -> str:
        return self._unit

    @property
    def _readers(self) -> int:
        """A stream that does not split itself would be read whole by each worker, so one is enough."""
        return 1 if self._in_common else max(1, self.num_workers)

    @property
    def data(self) -> dict[str, Any]:
        ranks = {} if self._in_common else {"ranks": self.membership.ranks()[0], "workers": self._readers}
        return {"sharded": self._sharded, "buffer_size": self._buffer_size, **ranks}

    def state_at(self, position: Position) -> dict[str, Any]:
        more = {}
        if position.schedule is not None:
            round = position.schedule.round
            more = {
                "round": round.number,
                "buffers": [report.record for report in round.reports],
                "dataset_states": [[cursor.state for cursor in report.start] for report in round.reports],
            }
        return copy.deepcopy(write_state(position, self.membership.known_seed, self.data, **more))

    def steps_from(self, position: Position) -> Steps:
        held = None
        with closing(self._uncollated(position)) as steps:
            # Whether a step is the last is known only once the next is planned.
            for following in steps:
                if held is not None:
                    yield self._collated(*held)
                held = following
            if held is not None:
                yield self._collated(replace(held[0], last=True), held[1])

    def _collated(self, step: Step, examples: list[Any]) -> tuple[Step, Any]:
        return step, self._pinned(self.collate_fn(Examples(examples)))

    def _uncollated(self, position: Position) -> Steps:
        source = self._source(self.membership.agree(lambda: {**self.data, **vars(self.options)}), position.epoch)
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(position.epoch)
        # Without workers the dataset itself moves on, so a pass that is left early must put it back. Only before the
        # first pass is its state sure to be a beginning.
        if self._beginning is None and is_stateful(self.dataset) and not self.num_workers:
            self._beginning = copy.deepcopy(self.dataset.state_dict())
        try:
            with exchanging(source.share.replicas > 1) as exchange:
                try:
                    yield from self._rounds(source, position, exchange)
                except PositionError as error:  # raised on all ranks, before any step
                    self.restart_or_raise(error, position.epoch)
                    self._rewind()
                    yield from self._rounds(source, Position(position.epoch, position.steps), exchange)
        except BaseException:
            self._rewind()
            raise

    def _rewind(self) -> None:
        if self._beginning is not None:
            self.dataset.load_state_dict(copy.deepcopy(self._beginning))

    def _source(self, share: Share, epoch: int) -> Source:
        if share.replicas > world_size() and not self._in_common:
            raise RuntimeError(
                f"num_replicas={share.replicas}, but this job has {world_size()} processes in its group, so the ranks "
                "cannot agree on their steps. Start the process group before iterating."
            )
        if self._used and isinstance(self.dataset, Iterator):
            raise RuntimeError(
                f"The dataset is a {type(self.dataset).__name__}, which can be read only once, so this pass would lose "
                "examples. Give an object whose __iter__ starts afresh."
            )
        self._used = True
        size = max(1, min(256, self._buffer_size // (self._readers * _TURNS)))
        turns = max(1, self._buffer_size // (self._readers * size))
        return Source(self.dataset, self._length, self.options, self._sharded, size, turns, share, epoch)

    def _rounds(self, source: Source, position: Position, exchange: Exchange) -> Steps:
        turns = source.turns
        saved, taken, spare, target = position.saved, position.steps, None, np.inf
        number = saved["round"] if saved else 0
        buffer = self._read_again(source, saved) if saved else self._open(source, [Cursor()] * self._readers)
        while True:
            if not saved:
                buffer.fill(turns, target)
            reports = exchange(self._report(buffer, source.share, with_spare=spare is None))
            if saved:
                self._check_resumed(reports, saved)
            spare = spare or next((report.spare for report in reports if report.spare), None)
            plan_without = self._planning(Round(number, position.epoch, reports, source.share, self.options), buffer)
            schedule, first = continue_schedule(saved, plan_without) if saved else (plan_without(None), 0)
            batches = buffer.batches(schedule.own_batches()[first:], spare)
            buffer, target = buffer.following(), self._target(reports, turns)
            for step in range(first, len(schedule)):
                keys, examples, filler = batches.popleft()
                taken += 1
                after = Position(position.epoch, taken, schedule, step + 1)
                yield Step(keys, len(examples), filler, schedule.fillers_at(step), None, False, after), examples
                # The next buffer fills as this one drains, which keeps the workers busy and memory level.
                buffer.fill(turns * (step + 1 - first) / (len(schedule) - first), target)
            if all(report.ended for report in reports):
                return
            saved, number = None, number + 1

    def _open(self, source: Source, cursors: list[Cursor]) -> Buffer:
        workers = min(self.num_workers, self._readers)
        options = {"num_workers": workers, "persistent_workers": False, "pin_memory": False}
        reader = ChunkReader(source, cursors)
        chunks = self._workers(reader, source.share, source.epoch, **options) if workers else reader
        return Buffer(iter(chunks), cursors, self.options)

    def _read_again(self, source: Source, saved: Any) -> Buffer:
        """By the dataset's own state if that gives the same buffer, else by skipping forward."""
        place = 0 if self._in_common else source.share.rank
        record, states = saved["buffers"][place], saved["dataset_states"][place]
        if is_stateful(self.dataset) and any(state is not None for state in states):
            buffer = self._open(
                source,
                [Cursor(read, ended, state) for (read, ended), state in zip(record["start"], states, strict=True)],
            )
            buffer.fill(record["turns"])
            if buffer.record() == record:
                return buffer
            self._rewind()
        buffer = self._open(source, [Cursor(*pair) for pair in record["start"]])
        buffer.fill(record["turns"])
        return buffer

    def _check_resumed(self, reports: list[Report], saved: Any) -> None:
        for report, record in zip(reports, saved["buffers"], strict=False):
            if report.record["lengths"] != record["lengths"]:
                raise PositionError(
                    f"On rank {report.rank} the stream did not repeat itself (saved: {record['examples']} examples "
                    f"with lengths {record['lengths']}; current: {report.record['examples']} with "
                    f"{report.record['lengths']}), so resuming would lose and repeat examples. Restore the data, and "
                    "seed its shuffling."
                )

    def _report(self, buffer: Buffer, share: Share, with_spare: bool) -> Report:
        report = Report(share.rank, buffer.start, buffer.record(), buffer.ended, buffer.error)
        if buffer.examples and not buffer.error:
            self._unit = unit_of(lengths := buffer.lengths())
            if not self._in_common:
                report.lengths, report.fewest_batches = lengths, self._fewest_batches(lengths)
                if with_spare and share.replicas > 1:
                    report.spare = pack(buffer.examples[both_sides(lengths).argmin()])
                    report.first = text_digest(buffer.examples[0])
        return report

    def _fewest_batches(self, lengths: Floats) -> int:
        return fewest_batches(lengths, self.options)

    def _planning(self, round: Round, buffer: Buffer) -> Callable[[Any], Any]:
        if self._in_common:
            check_common(round.reports)
            return partial(
                self._common_round,
                replace(round, reports=[replace(round.reports[0], lengths=buffer.lengths())]),
            )
        if self._sharded and round.reports[0].first:
            check_separate(round.reports)
        return partial(self._separate_round, round)

    def _target(self, reports: list[Report], turns: int) -> float:
        """A cost that every rank's buffer can reach, so that all hold the same amount of work."""
        if self._in_common or len(reports) == 1:
            return np.inf
        costs = [
            float(example_costs(report.lengths, self.options).sum()) * turns / report.record["turns"]
            for report in reports
            if not report.ended and report.lengths.any()
        ]
        return 0.95 * min(costs, default=np.inf)
