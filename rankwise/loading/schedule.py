"""A plan as the loaders follow it."""

from functools import cached_property

import numpy as np

from rankwise.planning import EpochPlan, Usage, measure_plan
from rankwise.planning.arrays import Bools, Floats


class PlannedSteps:
    def __init__(self, plan: EpochPlan, lengths: Floats, items: int, packed: bool, skipped: Bools | None) -> None:
        self.plan, self.skipped = plan, skipped
        self._lengths, self._items, self._packed = lengths, items, packed

    def __len__(self) -> int:
        return len(self.plan)

    def fillers_at(self, step: int) -> int:
        return self.plan.fillers and int(np.count_nonzero(self.plan.rows[step] < self.plan.fillers))

    def done_before(self, step: int) -> Bools:
        done = np.zeros(self._items, dtype=bool) if self.skipped is None else self.skipped.copy()
        done[self.plan.items_before(step)] = True
        return done

    @cached_property
    def _usage(self) -> Usage:
        return measure_plan(self._lengths, self.plan, self._packed)

    def usage(self, step: int) -> tuple[float, float]:
        return float(self._usage.real[step].sum()), float(self._usage.padded[step].sum())
