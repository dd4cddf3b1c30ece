"""Plans the epochs of a mix, for all ranks at once and with no communication."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from rankwise.planning import EpochPlan, Planner, PlanOptions, StepSize
from rankwise.planning.arrays import Bools, Floats, Ints, bounds_of, index_type
from rankwise.planning.cost import both_sides, over_budget
from rankwise.planning.strata import FAIR_STRATA
from rankwise.sources.mixed.draws import draw_by_weight, draw_least_seen
from rankwise.sources.mixed.groups import Groups, make_groups
from rankwise.sources.mixed.quotas import Quota
from rankwise.sources.mixed.slots import fill, fits, slot_lengths

WorstBatches = tuple[list[tuple[list[int], tuple[int, ...] | None]], float]

# Keys of random streams, apart from those in rankwise.planning.seeds.
_TURNS, _FILLING, _SCRAMBLING = range(100, 103)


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
    ) -> None:
        if lengths.ndim == 2:
            # A slot has its group's longest on each side, which together may pass a budget that no example does.
            options = replace(options, oversize="alone")
        self._lengths = lengths
        self._options = options
        self._replicas = replicas
        self._accumulation = accumulation
        self._kept = kept if options.step_tokens is None else None
        first_options = _as_first_planned(options, self._kept)
        self._groups = make_groups(quotas, lengths, first_options, _one_batch(first_options))
        self._real_length = sum(float(quota.rates @ both_sides(lengths[quota.examples])) for quota in quotas)
        self._turns: tuple[int, list[Ints]] | None = None

    @cached_property
    def slots(self) -> Planner:
        """The planner of the slots. Its `steps` and `accumulation` are the mix's."""
        return Planner(
            self._scrambled_lengths, self._options, self._replicas, accumulation=self._accumulation, kept=self._kept
        )

    @property
    def mean_step(self) -> tuple[float, float]:
        """The examples and the real length of a mean optimizer step."""
        examples, _ = self.slots.mean_step
        return examples, examples * self._real_length / max(len(self._scrambled), 1)

    def seen_before(self, seed: int, epoch: int) -> Ints:
        """Marks the examples that are one ahead of the rest of their source after so many whole epochs."""
        seen = np.zeros(len(self._lengths), dtype=np.int64)
        for groups, turns in zip(self._groups, self._turn_orders(seed), strict=True):
            ahead = groups.count * epoch % len(turns)
            if groups.weights is None and ahead:
                seen[turns] = draw_least_seen(seen[turns], groups.bounds, ahead)
        return seen

    def rebased(self, seen: Ints) -> Ints:
        """`seen`, less the times that each source has been gone through whole."""
        seen = seen.copy()
        for groups in self._groups:
            own = seen[groups.order]
            seen[groups.order] = own - own.min() if groups.weights is None else 0
        return seen

    def draw(self, seen: Ints, seed: int, epoch: int) -> Ints:
        """How often each example is in the epoch, given how often each has been trained before it."""
        draws = np.zeros(len(self._lengths), dtype=np.int64)
        start = self._stream(seed, _TURNS).random()
        for groups, turns in zip(self._groups, self._turn_orders(seed), strict=True):
            if groups.weights is None:
                draws[turns] = draw_least_seen(seen[turns], groups.bounds, groups.count)
            else:
                draws[groups.order] = draw_by_weight(groups, start=start, epoch=epoch)
        return draws

    def fits(self, draws: Ints) -> bool:
        """Whether these draws fill the slots. Those of `draw` do, unless the epoch before was out of the ordinary."""
        if draws.sum() != len(self._scrambled):
            return False
        return all(fits(groups, own, draws) for groups, own in zip(self._groups, self._slot_lengths, strict=True))

    def plan(self, draws: Ints, seen: Ints, seed: int, epoch: int) -> EpochPlan:
        """All ranks' batches of draws that fit. Its members are indices into the mix."""
        plan = self.slots.plan(seed, epoch)
        if not self._groups:
            return plan
        times = np.zeros(len(self._scrambled), dtype=np.int64)
        if draws.max() > 1:
            times[self._scrambled] = self._times(plan, seed, epoch)
        rng = self._stream(seed, _FILLING, epoch if self._options.shuffle else 0)
        own_times = np.split(times, bounds_of(np.array([groups.count for groups in self._groups]))[1:-1])
        filled = [fill(groups, draws, seen, own, rng) for groups, own in zip(self._groups, own_times, strict=True)]
        members = np.concatenate(filled).astype(index_type(len(self._lengths)))[self._scrambled][plan.members]
        return replace(plan, members=members, items=members)

    def worst_batches(self) -> WorstBatches:
        """As `Planner.worst_batches`, with the longest example that each slot can get."""
        examples = []
        for groups, lengths in zip(self._groups, self._slot_lengths, strict=True):
            by_length = groups.order[np.argsort(both_sides(self._lengths[groups.order]), kind="stable")]
            places = np.searchsorted(both_sides(self._lengths[by_length]), both_sides(lengths), side="right") - 1
            examples.append(by_length[places])
        longest = np.concatenate(examples)[self._scrambled]
        batches, cost = self.slots.worst_batches()
        return [(longest[slots].tolist(), shape) for slots, shape in batches], cost

    @cached_property
    def _slot_lengths(self) -> list[Floats]:
        """Of each source's slots."""
        longest_of_kind: dict[int, Floats] = {}
        for groups in self._groups:
            for kind in range(groups.kinds[0], groups.kinds[-1] + 1):
                longest = groups.longest[groups.kinds == kind].max(axis=0, initial=0)
                longest_of_kind[kind] = np.maximum(longest, longest_of_kind.get(kind, 0))
        packed = self._options.packed
        return [slot_lengths(groups, longest_of_kind=longest_of_kind, packed=packed) for groups in self._groups]

    @cached_property
    def _scrambled(self) -> Ints:
        """The order in which the planner gets the slots. It keeps ties in order, which must not part the sources."""
        slots = sum(groups.count for groups in self._groups)
        return self._stream(0, _SCRAMBLING).permutation(np.arange(slots, dtype=index_type(slots)))

    @cached_property
    def _scrambled_lengths(self) -> Floats:
        return np.concatenate([self._lengths[:0], *self._slot_lengths])[self._scrambled]

    def _turn_orders(self, seed: int) -> list[Ints]:
        """Each source's examples, group by group, in the order in which they take turns in all epochs."""
        if self._turns is None or self._turns[0] != seed:
            rng = self._stream(seed, _TURNS, 0)
            self._turns = (
                seed,
                [groups.shuffled(rng) if _takes_turns(groups) else groups.order for groups in self._groups],
            )
        return self._turns[1]

    def _times(self, plan: EpochPlan, seed: int, epoch: int) -> Ints:
        """When each slot is trained. Where the optimizer steps do not depend on the ranks, neither does this."""
        if self._kept is not None:
            plan = self._first_planner.plan(seed, epoch)
        batch_times = np.empty(len(plan.bounds) - 1, dtype=np.int64)
        batch_times[plan.table.ravel()] = np.arange(plan.table.size)
        if self._options.step_tokens is not None:
            batch_times //= self._replicas * self.slots.accumulation
        times = np.zeros(len(self._scrambled), dtype=np.int64)
        first_real = plan.bounds[plan.fillers]
        times[plan.members[first_real:]] = np.repeat(batch_times, np.diff(plan.bounds))[first_real:]
        return times

    @cached_property
    def _first_planner(self) -> Planner:
        """The planner of the run whose optimizer steps are kept."""
        assert self._kept is not None
        options = _as_first_planned(self._options, self._kept)
        return Planner(self._scrambled_lengths, options, self._kept.replicas, accumulation=self._kept.accumulation)

    def _stream(self, seed: int, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(seed if self._options.shuffle else 0, spawn_key=key))


def _takes_turns(groups: Groups) -> bool:
    """Whether an epoch holds some of a source's examples more often than others, by turns."""
    return groups.weights is None and groups.count % len(groups.order) > 0


def _as_first_planned(options: PlanOptions, kept: StepSize | None) -> PlanOptions:
    return options if kept is None else replace(options, max_tokens=kept.max_tokens)


def _one_batch(options: PlanOptions) -> PlanOptions:
    """The options that size a batch. With `step_tokens` it is a part of a step, whatever the hardware."""
    if options.step_tokens is None:
        return options
    parts = FAIR_STRATA if options.mixes_lengths else 1
    budget = (np.asarray(options.step_tokens) / parts).tolist()
    return replace(options, max_tokens=budget, step_tokens=None, max_batch_size=None)
