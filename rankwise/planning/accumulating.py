"""Plans the batches of given optimizer steps: chooses the accumulation, then splits and deals each epoch's steps."""

from dataclasses import replace

import numpy as np

from rankwise.planning.arrays import Bools, Floats, Ints, bounds_of, divide_up, sort_within_groups
from rankwise.planning.capacity import Capacity, SortedCapacity, capacity_for, needs_sorting
from rankwise.planning.cost import both_sides, example_costs
from rankwise.planning.kept import KeptSteps
from rankwise.planning.length_bins import sort_into_bins
from rankwise.planning.options import FixedShapes, PlanOptions
from rankwise.planning.plan import EpochPlan
from rankwise.planning.seeds import dealing_stream
from rankwise.planning.splitting import batch_costs, paid_costs, split_steps
from rankwise.planning.steps import Steps, TokenSteps

# A fair step in few batches pads much, as each batch then spans many lengths. So it gets more batches than its
# budget needs, if that brings its waste under this share or saves that much of it.
_MOST_WASTE = 0.14
_LEAST_SAVING = 0.03
_MOST_BATCHES_FOR_WASTE = 24
_FEWEST_EXAMPLES_FOR_WASTE = 4  # in a mean batch: smaller ones pad little, but use a device badly
_SAMPLED_STEPS = 128


class StepPlanner:
    """Splits each of `steps` into `replicas * accumulation` batches within `options.max_tokens`.

    The examples marked in `dropped` are taken out of their steps, which leaves all others where they were.
    `rows_a_step` is the accumulation to use, if it is enough.
    """

    def __init__(
        self,
        steps: TokenSteps | KeptSteps,
        lengths: Floats,
        options: PlanOptions,
        replicas: int,
        dropped: Bools | None,
        rows_a_step: int | None = None,
    ) -> None:
        self._steps = steps
        self._lengths = lengths
        self._options = options
        self._replicas = replicas
        self._dropped = dropped
        remaining = lengths if dropped is None else lengths[~dropped]
        self._longest = remaining.max(axis=0)
        sums = both_sides(lengths)
        self._shortest = int(np.argmin(sums if dropped is None else np.where(dropped, np.inf, sums)))
        self._edges: Floats | None = None
        if options.buckets is not None:
            bins = sort_into_bins(remaining, options)  # this also refuses batch sizes that do not fit the budget
            self._edges = bins.longest if isinstance(options.buckets, FixedShapes) else None

        self.accumulation = divide_up(self._most_batches(options), replicas)
        self.accumulation = max(self.accumulation, rows_a_step or 1)
        if isinstance(options.buckets, FixedShapes):
            self._options = self._with_smallest_shapes(options.buckets)
        elif rows_a_step is None:
            self.accumulation = self._accumulation_for_low_waste()
        self.rows = steps.count * self.accumulation
        self.whole_steps = steps.whole_steps

    def plan(self, seed: int, epoch: int) -> EpochPlan:
        shuffle = self._options.shuffle
        steps, capacity = self._prepare(self._draw(seed, epoch))
        cuts = split_steps(capacity, steps.bounds, self._replicas, self.accumulation, self._steps.parts)

        # Fillers stand in for the empty batches, and are numbered first.
        sizes = np.diff(cuts, axis=1)
        is_real = sizes > 0
        fillers = np.count_nonzero(~is_real)
        ids = np.empty(sizes.shape, dtype=np.int64)
        ids[~is_real] = np.arange(fillers)
        ids[is_real] = np.arange(fillers, sizes.size)
        members = np.concatenate([np.full(fillers, self._shortest, dtype=steps.members.dtype), steps.members])
        bounds = bounds_of(np.concatenate([np.ones(fillers, dtype=np.int64), sizes[is_real]]))

        costliest_first = np.argsort(-batch_costs(capacity, cuts), axis=1, kind="stable")
        rows = np.take_along_axis(ids, costliest_first, axis=1).reshape(-1, self._replicas)
        rng = dealing_stream(seed, epoch) if shuffle else dealing_stream(0, 0)
        return EpochPlan(
            members=members,
            items=members,
            bounds=bounds,
            fillers=int(fillers),
            shapes=self._shapes(members[bounds[:-1]]),
            rows=rng.permuted(rows, axis=1),
            tiers=np.arange(len(rows)),
            seed=seed if shuffle else None,
            epoch=epoch,
        )

    def _draw(self, seed: int, epoch: int) -> Steps:
        steps = self._steps.draw(seed, epoch)
        if self._dropped is None:
            return steps
        stays = ~self._dropped[steps.members]
        return Steps(steps.members[stays], bounds_of(stays)[steps.bounds])

    def _prepare(self, steps: Steps) -> tuple[Steps, Capacity]:
        """Puts each step's examples in the order in which batches are cut from them."""
        members, bounds = steps.members, steps.bounds
        if needs_sorting(self._lengths, self._options):
            members = members[sort_within_groups(self._lengths[members], bounds)]
        return Steps(members, bounds), capacity_for(self._lengths[members], self._options, self._edges)

    def _shapes(self, longest_members: Ints) -> Ints | None:
        if self._edges is None:
            return None
        capacity = SortedCapacity(self._lengths[longest_members], self._options, self._edges)
        return np.stack([capacity.limits, capacity.lengths.astype(np.int64)], axis=1)

    def _most_batches(self, options: PlanOptions) -> int:
        return self._steps.most_batches(self._longest, options, self._edges)

    def _with_smallest_shapes(self, shapes: FixedShapes) -> PlanOptions:
        """A fixed shape costs the same however empty it is, so shapes get the least budget that is safe."""
        assert self._edges is not None
        options = self._options
        low = float(example_costs(self._edges[-1:], options)[0]) * shapes.batch_multiple
        high = float(np.sum(options.max_tokens))
        while high > low * 1.01:
            middle = (low * high) ** 0.5
            if self._most_batches(replace(options, max_tokens=middle)) <= self._replicas * self.accumulation:
                high = middle
            else:
                low = middle
        return replace(options, max_tokens=high)

    def _accumulation_for_low_waste(self) -> int:
        """The least accumulation, from the safe one up, at which a sample of the steps wastes little."""
        safe = self.accumulation
        candidates = range(safe + 1, self._most_accumulation_for_waste() + 1)
        if not candidates:
            return safe
        steps = self._draw(seed=0, epoch=0).sample(_SAMPLED_STEPS)
        if not len(steps.members):
            return safe
        steps, capacity = self._prepare(steps)

        def waste(accumulation: int) -> float:
            cuts = split_steps(capacity, steps.bounds, self._replicas, accumulation, self._steps.parts)
            return float(1 - capacity.costs.sum() / paid_costs(capacity, cuts, self._replicas).sum())

        best, least = safe, waste(safe)
        for accumulation in candidates:
            if least <= _MOST_WASTE:
                break
            found = waste(accumulation)
            if found <= max(_MOST_WASTE, least - _LEAST_SAVING):
                best, least = accumulation, found
        return best

    def _most_accumulation_for_waste(self) -> int:
        options = self._options
        if options.step_tokens is None:
            # A resumed run gets no more batches than it had, and does not begin to accumulate for waste alone.
            return divide_up(self._steps.parts, self._replicas) if self.accumulation > 1 else 1
        if np.sum(options.step_tokens) <= np.sum(options.max_tokens):
            return 1  # the user means a step to be one batch
        examples = len(self._lengths) // self._steps.count
        return min(_MOST_BATCHES_FOR_WASTE, examples // _FEWEST_EXAMPLES_FOR_WASTE) // self._replicas
