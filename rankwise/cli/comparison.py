"""Plans the first epoch as the loader would and as the stock loader would, and measures both alike."""

from dataclasses import dataclass, replace

import numpy as np

from rankwise.cli.mix import first_epoch
from rankwise.cli.stock import repeated_examples, stock_plan
from rankwise.planning import EpochPlan, PlanOptions, Usage, measure_plan, skew
from rankwise.planning.arrays import Floats, Ints, divide_up
from rankwise.planning.cost import both_sides, users_costs
from rankwise.sources.mix import Mix
from rankwise.sources.mixed.repeats import planner_for


@dataclass(frozen=True)
class Measured:
    """One sampler's first epoch."""

    plan: EpochPlan
    usage: Usage
    accumulation: int
    skew: float


@dataclass(frozen=True)
class Comparison:
    """The first epoch under one budget, beside the stock loader's epoch of the same examples."""

    options: PlanOptions
    ours: Measured
    stock: Measured


def compare(
    lengths: Floats, groups: Ints | None, mix: Mix | None, options: PlanOptions, *, ranks: int, seed: int
) -> Comparison:
    """Raises ValueError where the loader would."""
    if mix is None:
        planner = planner_for(lengths, options, ranks, groups=groups)
        plan, accumulation = planner.plan(seed, epoch=0), planner.accumulation
    else:
        plan, accumulation = first_epoch(mix, groups, options, ranks, seed)
    ours = Measured(plan, _usage(lengths, plan, options), accumulation, skew(lengths, plan, accumulation))
    return Comparison(options, ours, _stock_beside(ours, lengths, options, ranks=ranks, seed=seed))


def _stock_beside(ours: Measured, lengths: Floats, options: PlanOptions, *, ranks: int, seed: int) -> Measured:
    examples = np.sort(ours.plan.members[ours.plan.bounds[ours.plan.fillers] :])  # after drops and repeats
    plan = stock_plan(examples, lengths, options, ranks, seed)
    usage = _usage(lengths, plan, replace(options, packed=False))
    repeated = repeated_examples(plan, len(examples))
    usage.real[-1, ranks - len(repeated) :] -= _costs(lengths, options)[repeated]  # that work is done in vain
    accumulation = 1
    if options.step_tokens is not None:
        # The stock loader accumulates up to steps of about the same size.
        accumulation = max(1, round(len(plan) / divide_up(len(ours.plan), ours.accumulation)))
    return Measured(plan, usage, accumulation, skew(lengths, plan, accumulation))


def _costs(lengths: Floats, options: PlanOptions) -> Floats:
    return both_sides(lengths) if options.cost is None else users_costs(lengths, options)


def _usage(lengths: Floats, plan: EpochPlan, options: PlanOptions) -> Usage:
    """In the unit of the cost, if there is one."""
    if options.cost is None:
        return measure_plan(lengths, plan, packed=options.packed)
    usage = measure_plan(users_costs(lengths, options), plan, packed=options.packed)
    if options.packed:
        return usage
    # Each side is padded to its own longest, so a row can cost more than any of the batch's examples.
    rows, longest = np.diff(plan.bounds), np.maximum.reduceat(lengths[plan.members], plan.bounds[:-1])
    if plan.shapes is not None:
        rows, longest = plan.shapes[:, 0], plan.shapes[:, 1].astype(np.float64)
    return replace(usage, padded=(rows * users_costs(longest, options))[plan.table])
