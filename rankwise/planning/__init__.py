"""From lengths to an immutable epoch plan, with numpy alone."""

from rankwise.planning.lengths import as_lengths
from rankwise.planning.measures import Usage, mates_again, measure, measure_plan, skew
from rankwise.planning.options import Buckets, FixedShapes, Order, Oversize, PlanOptions, StepSize, TimeRates
from rankwise.planning.plan import EpochPlan
from rankwise.planning.planner import Planner

__all__ = [
    "Buckets",
    "EpochPlan",
    "FixedShapes",
    "Order",
    "Oversize",
    "PlanOptions",
    "Planner",
    "StepSize",
    "TimeRates",
    "Usage",
    "as_lengths",
    "mates_again",
    "measure",
    "measure_plan",
    "skew",
]
