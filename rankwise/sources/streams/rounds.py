"""Plans one round: the steps that empty every rank's buffer."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rankwise.distributed.membership import Share
from rankwise.loading.schedule import PlannedSteps
from rankwise.loading.streams.buffer import Report
from rankwise.planning import EpochPlan, Planner, PlanOptions, measure
from rankwise.planning.arrays import Bools, Floats, ascending
from rankwise.planning.cost import over_budget, side_costs
from rankwise.planning.ordering import cost_tiers
from rankwise.planning.seeds import rank_stream, shared_stream


class Batch(NamedTuple):
    places: list[int]  # in this rank's buffer; none for a filler that needs the spare example
    filler: bool


@dataclass(frozen=True)
class Round:
    number: int
    epoch: int
    reports: list[Report]  # one for each dataloader rank, or one for all where they read the same
    share: Share
    options: PlanOptions

    @property
    def key(self) -> int:
        """Stands for the epoch in the planner's seeds."""
        return self.epoch << 32 | self.number


def planner_for(lengths: Floats, options: PlanOptions, replicas: int, done: Bools | None) -> Planner:
    """Unlike a dataset, a buffer may hold nothing, or nothing but examples to drop."""
    if options.oversize == "drop" and len(lengths):
        done = over_budget(lengths, options) | (False if done is None else done)
        options = replace(options, oversize="alone")
    return Planner(lengths, options, replicas, done, mix=False)  # a stream brings its own new batch-mates


def fewest_batches(lengths: Floats, options: PlanOptions, done: Bools | None = None) -> int:
    return planner_for(lengths, options, 1, done).steps


class CommonRound(PlannedSteps):
    """Every rank holds the same buffer, and takes its share of one plan."""

    def __init__(self, round: Round, skipped: Bools | None) -> None:
        lengths = round.reports[0].lengths
        super().__init__(self._planned(round, skipped), lengths, len(lengths), round.options.packed, skipped)
        self.round = round

    def _planned(self, round: Round, skipped: Bools | None) -> EpochPlan:
        planner = planner_for(round.reports[0].lengths, round.options, round.share.replicas, skipped)
        return planner.plan(round.share.seed, round.key)

    def own_batches(self) -> list[Batch]:
        rank = self.round.share.rank
        fillers = (self.plan.batch_ids(rank) < self.plan.fillers).tolist()
        return [Batch(*pair) for pair in zip(self.plan.batches(rank), fillers, strict=True)]


class SeparateRound:
    """Each rank cuts its own buffer into as many batches as the fullest needs, and like batches meet."""

    def __init__(self, round: Round, skipped: Bools | None) -> None:
        self.round, self.skipped = round, skipped
        reports = round.reports
        self._starts = np.cumsum([0, *(len(report.lengths) for report in reports)])
        self._open = [
            np.ones(len(report.lengths), dtype=bool)
            if skipped is None
            else ~skipped[start : start + len(report.lengths)]
            for report, start in zip(reports, self._starts, strict=False)
        ]
        if round.options.oversize == "drop":
            for report, still_open in zip(reports, self._open, strict=True):
                still_open &= ~over_budget(report.lengths, round.options) if len(still_open) else True
        self._counts = np.array([np.count_nonzero(still_open) for still_open in self._open])
        self._steps = max(map(self._needed, range(len(reports))))
        rng = shared_stream(round.share.seed, round.key) if round.options.shuffle else shared_stream(0, 0)
        self._order = np.arange(self._steps) if round.options.order == "fixed" else rng.permutation(self._steps)
        self._batches: dict[int, list[Batch]] = {}
        self._usage: tuple[float, float] | None = None

    def __len__(self) -> int:
        return self._steps

    def fillers_at(self, step: int) -> int:
        return int(np.count_nonzero(self._counts < self._steps - self._order[step]))

    def own_batches(self) -> list[Batch]:
        return self._batches_of(self.round.share.rank)

    def done_before(self, step: int) -> Bools:
        done = np.zeros(self._starts[-1], dtype=bool) if self.skipped is None else self.skipped.copy()
        for rank, start in enumerate(self._starts[:-1]):
            for batch in self._batches_of(rank)[:step]:
                if not batch.filler:
                    done[start + np.array(batch.places)] = True
        return done

    def usage(self, step: int) -> tuple[float, float]:
        """The round's mean, with this rank's padding standing for all: planning every rank would hold it up."""
        if self._usage is None:
            reports, rank = self.round.reports, self.round.share.rank
            real = sum(report.lengths[mask].sum() for report, mask in zip(reports, self._open, strict=True))
            own = [batch.places for batch in self.own_batches() if not batch.filler]
            usage = self._measure(reports[rank].lengths, own) if own else None
            ratio = usage.padded.sum() / usage.real.sum() if usage and usage.real.any() else 1
            self._usage = float(real / self._steps), float(real * ratio / self._steps)
        return self._usage

    def _needed(self, rank: int) -> int:
        report = self.round.reports[rank]
        if self.skipped is None:
            return report.fewest_batches
        return fewest_batches(report.lengths, self.round.options, ~self._open[rank])

    def _batches_of(self, rank: int) -> list[Batch]:
        if rank not in self._batches:
            real = self._cut(rank) if self._counts[rank] else []
            filler = Batch(real[0][:1] if real else [], True)
            ranked = [filler] * (self._steps - len(real)) + [Batch(places, False) for places in real]
            self._batches[rank] = [ranked[place] for place in self._order]
        return self._batches[rank]

    def _cut(self, rank: int) -> list[list[int]]:
        """A rank's batches, in the order by which they are matched with other ranks'."""
        round, lengths, done = self.round, self.round.reports[rank].lengths, ~self._open[rank]
        # The batches are planned as if for the ranks of one step, which cuts them to one cost.
        options = replace(round.options, order="per_rank")
        planner = planner_for(lengths, options, self._steps, done)
        if planner.steps > 1:  # packing is a search, which can miss with more bins what it found with fewer
            planner = planner_for(lengths, options, 1, done)
        plan = planner.plan(round.share.seed, round.key)
        batches = [plan.batch(batch_id).tolist() for batch_id in range(plan.fillers, plan.rows.size)]
        usage = self._measure(side_costs(lengths, round.options), batches)
        key = usage.padded if round.options.packed else usage.padded / usage.sizes
        if round.options.order == "per_rank":
            key = cost_tiers(usage.padded)
            key = key - key.min() + rank_stream(round.share.seed, rank, round.key).random(len(key)) / 2
        return [batches[place] for place in ascending(key)]

    def _measure(self, lengths: Floats, batches: list[list[int]]) -> Any:
        bounds = np.cumsum([0, *map(len, batches)])
        return measure(lengths, np.concatenate(batches), bounds, np.arange(len(batches)), self.round.options.packed)
