"""Plans the epochs of a mix, for all ranks at once and with no communication."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from rankwise.planning import EpochPlan, Planner, PlanOptions, StepSize
from rankwise.planning.arrays import Bools, Floats, Ints, index_type, sort_exactly
from rankwise.planning.cost import both_sides, over_budget
from rankwise.planning.strata import FAIR_STRATA
from rankwise.sources.mixed.draws import Lineup
from rankwise.sources.mixed.filling import due_times, match_in_time, part_copies
from rankwise.sources.mixed.quotas import Quota
from rankwise.sources.mixed.slots import Slots, make_slots

WorstBatches = tuple[list[tuple[list[int], tuple[int, ...] | None]], float]

# Keys of random streams, apart from those in rankwise.planning.seeds.
_TURNS, _FILLING = range(100, 102)


def usable_examples(lengths: Floats, options: PlanOptions, kept: StepSize | None = None) -> Bools:
    """Marks all examples but those that `oversize="drop"` leaves out."""
    if options.oversize != "drop":
        return np.ones(len(lengths), dtype=bool)
    return ~(over_budget(lengths, options) | over_budget(lengths, _as_first_planned(options, kept)))


class MixPlanner:
    """Plans epochs that meet `quotas`, all with the same number of batches. Its other arguments are `Planner`'s.

    Example:
        planner = MixPlanner(quotas_of(mix, usable), mix.lengths, options, replicas=8)
        seen = planner.seen_before(seed=0, epoch=2)
        plan = planner.plan(planner.draw(seen, seed=0, epoch=2), seen, seed=0, epoch=2)
    """

    def __init__(
        self,
        quotas: list[Quota],
        lengths: Floats,
        options: PlanOptions,
        replicas: int,
        *,
        accumulation: int = 1,
        kept: StepSize | None = None,
        rows_a_step: int | None = None,
    ) -> None:
        if lengths.ndim == 2:
            # A slot has its group's longest on each side, which together may pass a budget that no example does.
            options = replace(options, oversize="alone")
        self._lengths = lengths
        self._options = options
        self._replicas = replicas
        self._accumulation = accumulation
        self._kept = kept if options.step_tokens is None else None
        self._rows_a_step = rows_a_step
        self._lineups = [Lineup(quota, lengths) for quota in quotas]
        self._real_length = sum(float(quota.rates @ both_sides(lengths[quota.examples])) for quota in quotas)

    @cached_property
    def of_slots(self) -> Planner:
        """The planner of the slots. Its `steps` and `accumulation` are the mix's."""
        return Planner(
            self._slots.lengths,
            self._options,
            self._replicas,
            accumulation=self._accumulation,
            kept=self._kept,
            rows_a_step=self._rows_a_step,
        )

    @property
    def mean_step(self) -> tuple[float, float]:
        """The examples and the real length of a mean optimizer step."""
        examples, _ = self.of_slots.mean_step
        return examples, examples * self._real_length / max(self.of_slots.items, 1)

    def seen_before(self, seed: int, epoch: int) -> Ints:
        """Marks the examples that are one ahead of the rest of their source after so many whole epochs."""
        seen = np.zeros(len(self._lengths), dtype=np.int64)
        for lineup in self._lineups:
            ahead = lineup.count * epoch % len(lineup.examples)
            if lineup.weights is None and ahead:
                seen[lineup.examples] = lineup.draw_least_seen(seen[lineup.examples], ahead, start=self._start(seed))
        return seen

    def rebased(self, seen: Ints) -> Ints:
        """`seen`, less the times that each source has been gone through whole."""
        seen = seen.copy()
        for lineup in self._lineups:
            own = seen[lineup.examples]
            seen[lineup.examples] = own - own.min() if lineup.weights is None else 0
        return seen

    def draw(self, seen: Ints, seed: int, epoch: int) -> Ints:
        """How often each example is in the epoch, given how often each has been trained before it."""
        draws = np.zeros(len(self._lengths), dtype=np.int64)
        for lineup in self._lineups:
            draws[lineup.examples] = lineup.draw(seen[lineup.examples], start=self._start(seed), epoch=epoch)
        return draws

    def fits(self, draws: Ints) -> bool:
        """Whether these draws fill the slots. Those of `draw` do, unless weights changed in the middle of an epoch."""
        counts = [lineup.count for lineup in self._lineups]
        if draws.sum() != sum(counts) or [draws[lineup.examples].sum() for lineup in self._lineups] != counts:
            return False
        return bool(np.all(self._lengths[self._first_filling(draws)] <= self._slots.lengths))

    def plan(self, draws: Ints, seen: Ints, seed: int, epoch: int) -> EpochPlan:
        """All ranks' batches of draws that fit. Its members are indices into the mix."""
        plan = self.of_slots.plan(seed, epoch)
        examples = self._first_filling(draws)
        bounds = self._slots.bounds
        if len(bounds) - 1 < len(examples):  # some group has a choice
            rng = self._stream(seed, _FILLING, epoch if self._options.shuffle else 0)
            due = [due_times(lineup, draws[lineup.examples], seen[lineup.examples], rng) for lineup in self._lineups]
            times = self._times(plan, seed, epoch)
            examples = match_in_time(examples, np.concatenate(due)[self._slots.draws], times, bounds)
            part_copies(examples, times, bounds, rng)
        members = examples[plan.members]
        return replace(plan, members=members, items=members)

    def worst_batches(self) -> WorstBatches:
        """As `Planner.worst_batches`, with the longest example that fits each slot."""
        examples = np.concatenate([lineup.examples for lineup in self._lineups])
        order, ordered = sort_exactly(both_sides(self._lengths[examples]))
        batches, cost = self.of_slots.worst_batches()
        worst = []
        for slots, shape in batches:
            places = np.searchsorted(ordered, both_sides(self._slots.lengths[slots]), side="right") - 1
            worst.append((examples[order[places]].tolist(), shape))
        return worst, cost

    @cached_property
    def _slots(self) -> Slots:
        options = _as_first_planned(self._options, self._kept)
        return make_slots(self._lineups, self._lengths, options, _one_batch(options))

    def _first_filling(self, draws: Ints) -> Ints:
        """The example that each slot starts with, before any trade places."""
        drawn = [np.repeat(lineup.examples, draws[lineup.examples]) for lineup in self._lineups]
        return np.concatenate([draws[:0], *drawn], dtype=index_type(len(draws)))[self._slots.draws]

    def _times(self, plan: EpochPlan, seed: int, epoch: int) -> Ints:
        """When each slot is trained. Where the optimizer steps do not depend on the ranks, neither does this."""
        if self._kept is not None:
            plan = self._first_planner.plan(seed, epoch)
        batch_times = np.empty(len(plan.bounds) - 1, dtype=np.int64)
        batch_times[plan.table.ravel()] = np.arange(plan.table.size)
        if self._options.step_tokens is not None:
            batch_times //= self._replicas * self.of_slots.accumulation
        times = np.zeros(self.of_slots.items, dtype=np.int64)
        first_real = plan.bounds[plan.fillers]
        times[plan.members[first_real:]] = np.repeat(batch_times, np.diff(plan.bounds))[first_real:]
        return times

    @cached_property
    def _first_planner(self) -> Planner:
        """The planner of the run whose optimizer steps are kept."""
        assert self._kept is not None
        options = _as_first_planned(self._options, self._kept)
        return Planner(self._slots.lengths, options, self._kept.replicas, accumulation=self._kept.accumulation)

    def _start(self, seed: int) -> float:
        """Where the examples of a source begin to take turns, from 0 to 1."""
        return self._stream(seed, _TURNS).random()

    def _stream(self, seed: int, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(seed if self._options.shuffle else 0, spawn_key=key))


def _as_first_planned(options: PlanOptions, kept: StepSize | None) -> PlanOptions:
    return options if kept is None else replace(options, max_tokens=kept.max_tokens)


def _one_batch(options: PlanOptions) -> PlanOptions:
    """The options that size a batch. With `step_tokens` it is a part of a step, whatever the hardware."""
    if options.step_tokens is None:
        return options
    parts = FAIR_STRATA if options.mixes_lengths else 1
    budget = (np.asarray(options.step_tokens) / parts).tolist()
    return replace(options, max_tokens=budget, step_tokens=None, max_batch_size=None)
