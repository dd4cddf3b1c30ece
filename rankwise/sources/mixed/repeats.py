"""Plans the repeats of `Buckets(repeats=...)` as a mix of the buckets, which keeps an example's copies apart."""

from dataclasses import replace
from typing import Any

import numpy as np

from rankwise.planning import Buckets, EpochPlan, Planner, PlanOptions, StepSize
from rankwise.planning.arrays import Bools, Floats
from rankwise.planning.planner import WorstBatches, item_examples
from rankwise.sources.mixed.planner import MixPlanner, usable_examples
from rankwise.sources.mixed.quotas import exact_quotas


class RepeatPlanner:
    """Stands in for a `Planner`, with the same arguments and attributes, where `options.buckets` has repeats."""

    def __init__(
        self,
        lengths: Floats,
        options: PlanOptions,
        replicas: int,
        done: Bools | None = None,
        *,
        kept: StepSize | None = None,
        **arguments: Any,
    ) -> None:
        examples = item_examples(lengths, options)
        assert examples is not None
        assert isinstance(options.buckets, Buckets)
        is_planned = usable_examples(lengths, options, kept)[examples]
        self._items = np.flatnonzero(is_planned if done is None else is_planned & ~done)
        self._draws = np.bincount(examples[self._items], minlength=len(lengths))
        buckets = np.searchsorted(options.buckets.edges, lengths)
        members = [np.flatnonzero(buckets == bucket) for bucket in range(len(options.buckets.edges))]
        once = replace(options, buckets=replace(options.buckets, repeats=None))
        quotas = exact_quotas(members, self._draws)
        self._planner = MixPlanner(quotas, lengths, once, replicas, kept=kept, **arguments)
        self.items = len(examples)
        self.steps = self._planner.of_slots.steps
        self.accumulation = self._planner.of_slots.accumulation
        self.mean_step = self._planner.mean_step
        self.rows_after = self._planner.of_slots.rows_after

    def plan(self, seed: int, epoch: int) -> EpochPlan:
        """One epoch's batches for all ranks. An example's items are used up in the order of training."""
        draws = self._draws
        plan = self._planner.plan(draws, np.zeros_like(draws), seed, epoch, sources=[slice(0, len(draws))]).batches
        batch_rows = np.empty(len(plan.bounds) - 1, dtype=np.int64)
        batch_rows[plan.table] = np.arange(len(plan))[:, None]
        rows = np.repeat(batch_rows, np.diff(plan.bounds))
        first_real = plan.bounds[plan.fillers]
        items = np.zeros(len(plan.members), dtype=np.int64)
        items[first_real + np.lexsort((rows[first_real:], plan.members[first_real:]))] = self._items
        return replace(plan, items=items)

    def worst_batches(self) -> WorstBatches:
        """As `Planner.worst_batches`."""
        return self._planner.worst_batches()


AnyPlanner = Planner | RepeatPlanner


def planner_for(
    lengths: Floats, options: PlanOptions, replicas: int, done: Bools | None = None, **arguments: Any
) -> AnyPlanner:
    """The planner of a dataset's epochs, or with `done` of the rest of one. The arguments are `Planner`'s."""
    if isinstance(options.buckets, Buckets) and options.buckets.repeats is not None:
        return RepeatPlanner(lengths, options, replicas, done, **arguments)
    # The rest of an epoch is planned once, so it needs no new batch-mates.
    return Planner(lengths, options, replicas, done=done, mix=done is None, **arguments)
