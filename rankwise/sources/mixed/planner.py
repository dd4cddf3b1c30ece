"""Plans the epochs of a mix, for all ranks at once and with no communication."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rankwise.planning import EpochPlan, Planner, PlanOptions, StepSize
from rankwise.planning.arrays import Bools, Floats, Ints, narrowed
from rankwise.planning.cost import both_sides
from rankwise.planning.parts import LARGEST_SIZE
from rankwise.planning.planner import WorstBatches, first_options, never_planned
from rankwise.planning.strata import FAIR_STRATA
from rankwise.sources.mixed.draws import Lineup
from rankwise.sources.mixed.filling import due_times, match_in_time, part_copies
from rankwise.sources.mixed.quotas import Quota, exact_quotas, split_by_kind
from rankwise.sources.mixed.slots import Slots, kinds_of, last_examples, make_slots

# Keys of random streams, apart from those in rankwise.planning.seeds.
_TURNS, _FILLING = range(100, 102)


def usable_examples(lengths: Floats, options: PlanOptions, kept: StepSize | None = None) -> Bools:
    """Marks all examples but those that `oversize="drop"` leaves out before steps are made."""
    if options.oversize != "drop":
        return np.ones(len(lengths), dtype=bool)
    return ~never_planned(lengths, options, kept)


class MixPlan(NamedTuple):
    """The batches of an epoch, or of its rest. Their members are indices into the mix."""

    batches: EpochPlan
    accumulation: int
    mean_step: tuple[float, float]


class MixPlanner:
    """Plans epochs that meet `quotas`, all with the same number of batches. Its other arguments are `Planner`'s.

    Example:
        planner = MixPlanner(quotas_of(mix, usable), mix.lengths, options, replicas=8)
        seen = planner.seen_before(seed=0, epoch=2)
        draws = planner.draw(seen, seed=0, epoch=2)
        plan = planner.plan(draws, seen, seed=0, epoch=2, sources=list(mix.spans.values())).batches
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
        groups = None if self._groups is None else self._groups[self._slot_examples()]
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
        for quota in self._quotas:
            own = seen[quota.picks]
            if (times := own.min() if quota.weights is None else own).any():
                seen[quota.picks] = own - times
        return seen

    def draw(self, seen: Ints, seed: int, epoch: int) -> Ints:
        """How often each example is in the epoch, given how often each has been trained before it."""
        seen, start = narrowed(seen), self._start(seed)
        by_source = [narrowed(own.draw(seen.take(own.examples), start=start, epoch=epoch)) for own in self._lineups]
        draws = np.zeros(len(self._lengths), dtype=np.result_type(np.int8, *by_source))
        for lineup, own in zip(self._lineups, by_source, strict=True):
            draws[lineup.examples] = own
        return draws

    def plan(
        self, draws: Ints, seen: Ints, seed: int, epoch: int, *, sources: list[slice], steps_done: int = 0
    ) -> MixPlan:
        """All ranks' batches of these draws, which follow `steps_done` of the epoch's optimizer steps.

        Draws that do not fill the slots get slots of their own, and as many batches if that can be. For that,
        `sources` says where each source is among the examples.
        """
        places = [lineup.places_of(draws) for lineup in self._slot_lineups]
        if self._fits(places, count=int(draws.sum())):
            return self._filled(places, draws, seen, seed, epoch)
        planner = MixPlanner(
            exact_quotas([np.arange(source.start, source.stop) for source in sources], draws),
            self._lengths,
            self._options,
            self._replicas,
            groups=self._groups,
            rows_a_step=self.of_slots.accumulation,
            rows_left=self.of_slots.rows_after(steps_done),
            is_whole_epoch=steps_done == 0,
            **self._first_run,
        )
        return planner._filled([lineup.places_of(draws) for lineup in planner._slot_lineups], draws, seen, seed, epoch)

    def worst_batches(self) -> WorstBatches:
        """As `Planner.worst_batches`, with the longest example that each slot can get."""
        batches, cost = self.of_slots.worst_batches()
        examples = self._slot_examples()
        return [(examples[slots].tolist(), shape) for slots, shape in batches], cost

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

    def _slot_examples(self) -> Ints:
        """For each slot, a long one of the examples that it can get."""
        return last_examples(self._slot_lineups)[self._slots.draws]

    def _fits(self, places: list[Ints], *, count: int) -> bool:
        """Whether `count` draws, of which the lineups have these, fill the slots."""
        counts = [lineup.count for lineup in self._slot_lineups]
        if count != sum(counts) or list(map(len, places)) != counts:
            return False
        if self._lengths.ndim == 1 and all(map(Lineup.is_as_assumed, self._slot_lineups, places)):
            return True
        return bool(np.all(self._lengths[self._first_filling(places)] <= self._slots.lengths))

    def _filled(self, places: list[Ints], draws: Ints, seen: Ints, seed: int, epoch: int) -> MixPlan:
        """The plan of draws that fit the slots. `places` is emptied, to free its memory."""
        planner, slots = self.of_slots, self._slots
        examples, rng = self._first_filling(places), self._stream(seed, _FILLING, epoch if self._options.shuffle else 0)
        has_choice = slots.run_size > 1
        if has_choice:
            seen = narrowed(seen)
            due = np.concatenate([due_times(lineup, places.pop(0), seen, rng) for lineup in self._slot_lineups])
            due = due.take(slots.draws)
        steps = planner.choose(seed, epoch)
        if steps is None:
            return MixPlan(EpochPlan.empty(self._replicas, epoch), planner.accumulation, self.mean_step)
        if has_choice:
            times = self._times(steps.plan)
            examples = match_in_time(examples, due, times, slots)
            del due
            part_copies(examples, times, slots, draws > 1, rng)
        members = examples.take(steps.plan.members)
        batches = planner.cut(replace(steps, plan=replace(steps.plan, members=members, items=members)), seed)
        return MixPlan(batches, planner.accumulation, self.mean_step)

    def _first_filling(self, places: list[Ints]) -> Ints:
        """The example that each slot starts with, before any trade places."""
        drawn = [lineup.examples.take(own) for lineup, own in zip(self._slot_lineups, places, strict=True)]
        return np.concatenate([np.zeros(0, dtype=np.int32), *drawn]).take(self._slots.draws)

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
