"""Plans the epochs of a mix, for all ranks at once and with no communication."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from rankwise.planning import EpochPlan, Planner, PlanOptions, StepSize
from rankwise.planning.arrays import Bools, Floats, Ints, index_type
from rankwise.planning.cost import both_sides
from rankwise.planning.parts import LARGEST_SIZE
from rankwise.planning.planner import WorstBatches, first_options, never_planned
from rankwise.planning.strata import FAIR_STRATA
from rankwise.sources.mixed.draws import Lineup
from rankwise.sources.mixed.filling import due_times, match_in_time, part_copies
from rankwise.sources.mixed.quotas import Quota, exact_quotas, split_by_kind
from rankwise.sources.mixed.slots import Slots, kinds_of, make_slots

# Keys of random streams, apart from those in rankwise.planning.seeds.
_TURNS, _FILLING = range(100, 102)


def usable_examples(lengths: Floats, options: PlanOptions, kept: StepSize | None = None) -> Bools:
    """Marks all examples but those that `oversize="drop"` leaves out before steps are made."""
    if options.oversize != "drop":
        return np.ones(len(lengths), dtype=bool)
    return ~never_planned(lengths, options, kept)


class MixPlanner:
    """Plans epochs that meet `quotas`, all with the same number of batches. Its other arguments are `Planner`'s.

    Example:
        planner = MixPlanner(quotas_of(mix, usable), mix.lengths, options, replicas=8)
        seen = planner.seen_before(seed=0, epoch=2)
        draws = planner.draw(seen, seed=0, epoch=2)
        plan = planner.for_draws(draws, sources, steps_done=0).plan(draws, seen, seed=0, epoch=2)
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
        groups: Ints | None = None,
        **of_the_rest: Any,
    ) -> None:
        self._lengths = lengths
        self._groups = groups
        self._options = options
        self._first_options = first_options(options, kept, sum(quota.count for quota in quotas))
        self._kinds = kinds_of(lengths, groups, self._first_options)
        self._quotas = quotas
        self._lineups = [Lineup(quota, lengths, self._kinds) for quota in quotas]
        self._real_length = sum(quota.total(lengths) for quota in quotas)
        self._replicas = replicas
        self._first_run: dict[str, Any] = {"accumulation": accumulation, "kept": kept}
        self._of_the_rest = of_the_rest

    @cached_property
    def of_slots(self) -> Planner:
        """The planner of the slots. Its `steps` and `accumulation` are the mix's."""
        groups = None if self._groups is None else self._groups[self._slots.examples]
        return Planner(
            self._slots.lengths,
            self._options,
            self._replicas,
            groups=groups,
            examples=(self._lengths, self._groups),
            **self._first_run,
            **self._of_the_rest,
        )

    @property
    def mean_step(self) -> tuple[float, float]:
        """The examples and the real length of a mean optimizer step."""
        share = self.of_slots.mean_step[0] / max(self.of_slots.items, 1)  # of the epoch
        return share * sum(quota.count for quota in self._quotas), share * self._real_length

    def seen_before(self, seed: int, epoch: int) -> Ints:
        """Marks the examples that are one ahead of the rest of their source after so many whole epochs."""
        seen = np.zeros(len(self._lengths), dtype=np.int32)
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
        draws = np.zeros(len(self._lengths), dtype=np.int32)
        for lineup in self._lineups:
            draws[lineup.examples] = lineup.draw(seen[lineup.examples], start=self._start(seed), epoch=epoch)
        return draws

    def for_draws(self, draws: Ints, sources: list[Ints], *, steps_done: int) -> "MixPlanner":
        """This planner if the draws fill its slots. Else one for just these draws, with as many batches if it can.

        `sources` has each source's examples, and `steps_done` of the epoch's optimizer steps come before the draws.
        """
        if self._fits(draws):
            return self
        return MixPlanner(
            exact_quotas(sources, draws),
            self._lengths,
            self._options,
            self._replicas,
            groups=self._groups,
            rows_a_step=self.of_slots.accumulation,
            rows_left=self.of_slots.rows_after(steps_done),
            is_whole_epoch=steps_done == 0,
            **self._first_run,
        )

    def plan(self, draws: Ints, seen: Ints, seed: int, epoch: int) -> EpochPlan:
        """All ranks' batches of draws that `for_draws` gave this planner for. Its members are indices into the mix."""
        steps = self.of_slots.choose(seed, epoch)
        if steps is None:
            return EpochPlan.empty(self._replicas, epoch)
        examples = self._first_filling(draws)
        bounds = self._slots.bounds
        if len(bounds) - 1 < len(examples):  # some run of slots has a choice
            rng = self._stream(seed, _FILLING, epoch if self._options.shuffle else 0)
            due = [due_times(own, draws[own.examples], seen[own.examples], rng) for own in self._slot_lineups]
            times = self._times(steps.plan)
            examples = match_in_time(examples, np.concatenate(due)[self._slots.draws], times, bounds)
            part_copies(examples, times, bounds, rng)
        members = examples[steps.plan.members]
        return self.of_slots.cut(replace(steps, plan=replace(steps.plan, members=members, items=members)), seed)

    def worst_batches(self) -> WorstBatches:
        """As `Planner.worst_batches`, with the longest example that each slot can get."""
        batches, cost = self.of_slots.worst_batches()
        return [(self._slots.examples[slots].tolist(), shape) for slots, shape in batches], cost

    @cached_property
    def _slots(self) -> Slots:
        batch = _one_batch(self._lengths, self._first_options)
        return make_slots(self._slot_lineups, self._lengths, self._kinds, batch)

    @cached_property
    def _slot_lineups(self) -> list[Lineup]:
        """A slot takes one kind of example. Where a kind's draws vary, its slots only bound the number of batches."""
        if self._kinds is None:
            return self._lineups
        lineups = []
        for quota, lineup in zip(self._quotas, self._lineups, strict=True):
            spare = 0 if self._first_options.batch_size else 2 * lineup.deviation
            lineups += [Lineup(own, self._lengths) for own in split_by_kind(quota, self._kinds, spare=spare)]
        return lineups

    def _fits(self, draws: Ints) -> bool:
        counts = [lineup.count for lineup in self._slot_lineups]
        if draws.sum() != sum(counts) or [draws[lineup.examples].sum() for lineup in self._slot_lineups] != counts:
            return False
        return bool(np.all(self._lengths[self._first_filling(draws)] <= self._slots.lengths))

    def _first_filling(self, draws: Ints) -> Ints:
        """The example that each slot starts with, before any trade places."""
        drawn = [np.repeat(lineup.examples, draws[lineup.examples]) for lineup in self._slot_lineups]
        return np.concatenate([draws[:0], *drawn], dtype=index_type(len(draws)))[self._slots.draws]

    def _times(self, plan: EpochPlan) -> Ints:
        """When each slot is trained, given the chooser's plan. So this does not depend on the ranks either."""
        part_times = np.empty(len(plan.bounds) - 1, dtype=np.int32)
        part_times[plan.table.ravel()] = np.arange(plan.table.size)
        if self._options.step_tokens is not None:
            part_times //= plan.table.shape[1]  # any of a step's parts may come to share a batch
        times = np.zeros(self.of_slots.items, dtype=np.int32)
        first_real = plan.bounds[plan.fillers]
        times[plan.members[first_real:]] = np.repeat(part_times, np.diff(plan.bounds))[first_real:]
        return times

    def _start(self, seed: int) -> float:
        """Where the examples of a source begin to take turns, from 0 to 1."""
        return self._stream(seed, _TURNS).random()

    def _stream(self, seed: int, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(seed if self._options.shuffle else 0, spawn_key=key))


def _one_batch(lengths: Floats, options: PlanOptions) -> PlanOptions:
    """Options whose budget gives about the size of a part of a step, whatever the hardware."""
    if options.is_sized_by_budget:
        return options
    if options.batch_size is not None:
        budget = options.batch_size * float(both_sides(lengths).mean()) or 1
    else:
        budget = float(np.sum(options.step_tokens or 0)) / (FAIR_STRATA if options.mixes_lengths else 1)
    most = options.batch_size and LARGEST_SIZE * options.batch_size
    return PlanOptions(budget, shuffle=options.shuffle, packed=options.packed, max_batch_size=most)
