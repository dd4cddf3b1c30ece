"""Takes the optimizer steps from an earlier run's plan, for a resume on other ranks or with another budget."""

import numpy as np

from rankwise.planning.arrays import Floats, Ints, bounds_of, divide_up, ranges, sort_within_groups
from rankwise.planning.cost import both_sides, budgeted_costs
from rankwise.planning.options import PlanOptions
from rankwise.planning.ordering import arrange
from rankwise.planning.padded import PaddedBatcher
from rankwise.planning.rows import RowPlanner
from rankwise.planning.splitting import fewest_batches
from rankwise.planning.steps import Steps


class KeptSteps:
    """The optimizer steps that `earlier` makes. Its batches are their parts."""

    def __init__(self, earlier: RowPlanner) -> None:
        self._earlier = earlier
        self._rows_a_step = min(earlier.accumulation, earlier.rows)
        self.parts = earlier.replicas * self._rows_a_step
        self.count = divide_up(earlier.rows, earlier.accumulation)
        self.whole_steps = earlier.whole_steps

    def draw(self, seed: int, epoch: int) -> Steps:
        plan = self._earlier.plan(seed, epoch)
        ids = plan.table.ravel()
        step_bounds = np.append(np.arange(0, len(ids), self.parts), len(ids))
        if not self._earlier.options.packed:
            longest = np.maximum.reduceat(self._earlier.lengths[plan.members], plan.bounds[:-1])
            ids = ids[sort_within_groups(both_sides(longest)[ids], step_bounds)]
        sizes = np.where(ids < plan.fillers, 0, np.diff(plan.bounds)[ids])
        return Steps(plan.members[ranges(plan.bounds[ids], sizes)], bounds_of(sizes)[step_bounds])

    def most_batches(self, longest: Floats, options: PlanOptions, edges: Floats | None) -> int:
        """The batches that any step of any epoch can be split into, if no example is longer than `longest`.

        Which rows or batches meet in a step changes with the epoch, so this assumes that the neediest do.
        """
        earlier = self._earlier
        if not isinstance(earlier.batcher, PaddedBatcher):
            return self._most_packed_batches(options)
        batches = earlier.batcher.draw(None)
        # Otherwise a row's batches are not of the same sizes and lengths in every epoch.
        has_steady_rows = (
            earlier.lengths.ndim == 1
            and options.order != "fixed"
            and options.buckets is None
            and len(batches.cost) % earlier.replicas == 0
        )
        if has_steady_rows:
            rng = np.random.default_rng(0)
            groups, _ = arrange(batches, earlier.lengths, earlier.options, earlier.replicas, earlier.accumulation, rng)
        else:
            groups = np.arange(len(batches.cost))[:, None]
        sizes = batches.sizes[groups]
        places = ranges(batches.bounds[groups].ravel(), sizes.ravel())
        worst = np.minimum(earlier.batcher.worst_lengths(earlier.lengths)[places], longest)
        needs = fewest_batches(worst, bounds_of(sizes.sum(axis=1)), options, edges)
        return _sum_of_largest(needs, self.parts // groups.shape[1])

    def _most_packed_batches(self, options: PlanOptions) -> int:
        """Every epoch is packed anew, so all that is known of a step is the budget of its parts."""
        costs = budgeted_costs(self._earlier.lengths, options).reshape(len(self._earlier.lengths), -1)
        budgets = np.atleast_1d(options.max_tokens)
        part_budgets = np.atleast_1d(self._earlier.options.max_tokens)
        if len(part_budgets) != len(budgets):
            part_budgets = np.full(len(budgets), part_budgets.sum())
        part_loads = np.minimum(np.maximum(part_budgets, costs.max(axis=0)), costs.sum(axis=0))

        # A batch ends at a side's budget or at `max_batch_size`, or is the step's last.
        most = 1 if options.max_batch_size is None else 1 + self.parts
        for side, budget in enumerate(budgets):
            most += _most_full_batches(costs[:, side], self.parts * part_loads[side], budget)
        if (budgets >= part_budgets).all():
            parts_a_batch = 1 if options.max_batch_size else int(np.min(budgets // np.maximum(part_loads, 1e-9)))
            most = min(most, divide_up(self.parts, max(1, parts_a_batch)))
        return min(most, len(costs))


def _most_full_batches(costs: Floats, total: float, budget: float) -> int:
    """The most batches in a row that can each lack room for the next example, if all of them cost `total`."""
    counts = np.arange(1, min(len(costs), int(2 * total / budget) + 1) + 1)
    next_examples = np.cumsum(np.sort(costs)[::-1][: len(counts)])
    # The margin covers the rounding of costs to whole numbers.
    possible = counts * budget < (total + np.minimum(next_examples, total)) * (1 + 1e-6)
    return int(counts[possible].max(initial=0))


def _sum_of_largest(values: Ints, count: int) -> int:
    return int(np.sort(values)[-count:].sum())
