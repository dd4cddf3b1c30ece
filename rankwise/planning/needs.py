"""How many batches an optimizer step may need, in any epoch.

The training loop gets one accumulation for the whole run. So this works on the longest examples that each place in
the parts can ever hold.
"""

import numpy as np

from rankwise.planning.arrays import Floats, Ints, ascending, bounds_of, divide_up, ranges, sort_exactly
from rankwise.planning.batches import Batches
from rankwise.planning.capacity import Capacity, cutting_order, is_cut_by_length
from rankwise.planning.chooser import Chooser
from rankwise.planning.cost import both_sides, bucket_size_limits, budgeted_costs
from rankwise.planning.options import FixedShapes, PlanOptions
from rankwise.planning.ordering import has_steady_rows
from rankwise.planning.packing import SteadyPacks
from rankwise.planning.padded import PaddedBatcher
from rankwise.planning.splitting import fewest_batches


def part_after_part(parts: Batches, ids: Ints, each_step: int) -> Ints:
    """Puts the parts of each step in one order for every epoch: by group, and from the longest down if padded."""
    order = np.arange(len(parts.cost))
    if parts.longest is not None:
        longest = both_sides(parts.longest)
        order = order[::-1][sort_exactly(longest[::-1].copy())[0][::-1]]  # ties stay in the order of their ids
    if parts.groups is not None:
        order = order[ascending(parts.groups[order])]
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    keys = np.arange(len(ids)) // each_step * len(order) + places[ids]
    return order[np.sort(keys) % len(order)]


class Needs:
    """What the chooser's steps of `rows` rows need, if no example is longer than `longest`.

    `edges` are the padded lengths, where shapes are fixed.
    """

    def __init__(self, chooser: Chooser, rows: int, *, longest: Floats, edges: Floats | None) -> None:
        self._chooser = chooser
        self._rows = rows
        self._edges = edges
        self._parts = chooser.layout()
        self.longest = longest
        self.has_fillers = self._parts.fillers > 0

    def parts_fit(self, options: PlanOptions) -> bool:
        """Whether each part is within the limits on a batch."""
        parts = self._parts
        if parts.longest is not None:
            rows = parts.sizes if parts.shapes is None else parts.shapes[:, 0]
            longest = np.minimum(parts.longest, self.longest) if parts.shapes is None else parts.longest
            multiple = options.buckets.batch_multiple if isinstance(options.buckets, FixedShapes) else 1
            return bool(np.all((rows <= bucket_size_limits(longest, options)) & (rows % multiple == 0)))
        if not options.packed or not isinstance(self._chooser.batcher, SteadyPacks):
            return False
        return bool(self._needs(np.arange(len(parts.cost))[:, None], options).max() <= 1)

    def fewest_rows(self, options: PlanOptions, replicas: int) -> int:
        """The rows that a mean step needs at the very least."""
        lengths = np.minimum(self._chooser.lengths[:: max(1, len(self._chooser.lengths) // 10_000)], self.longest)
        budgets = np.max(budgeted_costs(lengths, options).mean(axis=0) / np.asarray(options.max_tokens))
        examples = len(self._chooser.lengths) / self._chooser.rows * self._rows
        return int(np.ceil(budgets * examples / replicas))

    def most_batches(self, options: PlanOptions) -> int:
        """The batches that any step of any epoch can be cut into.

        Which rows meet in a step changes with the epoch, so this assumes that the neediest do.
        """
        chooser = self._chooser
        if not isinstance(chooser.batcher, (PaddedBatcher, SteadyPacks)):
            return self._most_packed_batches(options)
        # Unsorted examples of two rows may need more batches when their parts are interleaved than apart.
        is_by_row = self._rows == 1 or is_cut_by_length(chooser.lengths, options)
        if is_by_row and has_steady_rows(chooser.options):
            together = chooser.rows_of_layout(self._parts)
        else:
            together = np.arange(len(self._parts.cost))[:, None]
        needs = np.sort(self._needs(together, options))
        return int(needs[-self._rows * chooser.width // together.shape[1] :].sum())

    def sample(self, count: int) -> tuple[Ints, Ints]:
        """The examples of at most `count` steps from all over an epoch, and where each step's begin."""
        rows = self._chooser.rows_of_layout(self._parts)
        steps = rows[: len(rows) - len(rows) % self._rows].reshape(-1, self._rows * rows.shape[1])
        places, bounds = self._places(steps[np.unique(np.linspace(0, len(steps) - 1, count).astype(np.int64))])
        return self._parts.members[places], bounds

    def groups_of(self, members: Ints) -> Ints | None:
        """The groups of these examples of the chooser's."""
        return None if self._chooser.groups is None else self._chooser.groups[members]

    def _places(self, together: Ints) -> tuple[Ints, Ints]:
        """The places in the parts that are in each row of `together`, and where each row's begin."""
        parts = self._parts
        ids = part_after_part(parts, together.ravel(), together.shape[1])
        sizes = np.where(ids < parts.fillers, 0, parts.sizes[ids])
        return ranges(parts.bounds[ids], sizes), bounds_of(sizes)[:: together.shape[1]]

    def _needs(self, together: Ints, options: PlanOptions) -> Ints:
        batcher = self._chooser.batcher
        assert isinstance(batcher, (PaddedBatcher, SteadyPacks))
        places, bounds = self._places(together)
        worst = np.minimum(batcher.worst_lengths()[places - self._parts.fillers], self.longest)
        groups = self.groups_of(self._parts.members[places])
        worst = worst[cutting_order(worst, groups, bounds, options)]
        return fewest_batches(Capacity(worst, groups, options, self._edges), bounds)

    def _most_packed_batches(self, options: PlanOptions) -> int:
        """Every epoch is packed anew, so all that is known of a step is the budget of its parts."""
        chooser = self._chooser
        parts = self._rows * chooser.width
        costs = budgeted_costs(chooser.lengths, options).reshape(len(chooser.lengths), -1)
        budgets = np.atleast_1d(np.asarray(options.max_tokens))
        part_budgets = np.atleast_1d(np.asarray(chooser.options.max_tokens))
        if len(part_budgets) != len(budgets):
            part_budgets = np.full(len(budgets), part_budgets.sum())
        part_loads = np.minimum(np.maximum(part_budgets, costs.max(axis=0)), costs.sum(axis=0))

        # A batch ends at a side's budget, at `max_batch_size` or with its group, or is the step's last.
        may_end_early = options.max_batch_size is not None or chooser.groups is not None
        most = 1 + parts * (options.max_batch_size is not None) + parts * (chooser.groups is not None)
        if options.max_batch_size != chooser.options.max_batch_size:
            # A part holds no more examples than the shortest that fit its budget.
            cheapest_first = np.cumsum(np.sort(costs[:, 0]))
            examples = int(np.searchsorted(cheapest_first, part_loads[0], side="right"))
            most += parts * examples // (options.max_batch_size or 1)
        for side, budget in enumerate(budgets):
            most += _most_full_batches(costs[:, side], parts * part_loads[side], budget)
        if (budgets >= part_budgets).all() and options.max_batch_size == chooser.options.max_batch_size:
            parts_a_batch = 1 if may_end_early else int(np.min(budgets // np.maximum(part_loads, 1e-9)))
            most = min(most, divide_up(parts, max(1, parts_a_batch)))
        return min(most, len(costs))


def _most_full_batches(costs: Floats, total: float, budget: float) -> int:
    """The most batches in a row that can each lack room for the next example, if all of them cost `total`."""
    counts = np.arange(1, min(len(costs), int(2 * total / budget) + 1) + 1)
    next_examples = np.cumsum(np.sort(costs)[::-1][: len(counts)])
    # The margin covers the rounding of costs to whole numbers.
    possible = counts * budget < (total + np.minimum(next_examples, total)) * (1 + 1e-6)
    return int(counts[possible].max(initial=0))
