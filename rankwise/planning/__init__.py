"""From lengths to an immutable epoch plan, with numpy alone."""

from rankwise.planning.lengths import as_lengths
from rankwise.planning.measures import Usage, mates_again, measure, measure_plan
from rankwise.planning.options import Buckets, FixedShapes, PlanOptions
from rankwise.planning.plan import EpochPlan
from rankwise.planning.planner import Planner

__all__ = [
    "Buckets",
    "EpochPlan",
    "FixedShapes",
    "PlanOptions",
    "Planner",
    "Usage",
    "as_lengths",
    "mates_again",
    "measure",
    "measure_plan",
]
