"""The figures of a report, as the plain data that `--json` prints."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rankwise.cli.stock import stock_usage
from rankwise.lengths.manifests import Manifest
from rankwise.planning import EpochPlan, Planner, PlanOptions, Usage, measure_plan
from rankwise.planning.arrays import Floats, Ints
from rankwise.planning.cost import example_costs, over_budget, padded_lengths, side_costs

Figures = dict[str, Any]

_LISTED_OUTLIERS = 5


@dataclass(frozen=True)
class Epoch:
    """The first epoch under one budget, and the stock loader's epoch of the same examples."""

    options: PlanOptions
    plan: EpochPlan
    ours: Usage
    stock: Usage


def plan_epoch(lengths: Floats, options: PlanOptions, ranks: int, seed: int) -> Epoch:
    plan = Planner(lengths, options, ranks).plan(seed, 0)
    examples = np.sort(plan.members[plan.bounds[plan.fillers] :])  # after drops and repeats
    stock = stock_usage(lengths[examples], options, ranks, seed)
    return Epoch(options, plan, measure_plan(lengths, plan, options.packed), stock)


def plain(value: Any) -> Any:
    """A number or a pair for JSON, with no ".0" on whole numbers."""
    if np.ndim(value):
        return [plain(side) for side in value]
    return int(value) if value == int(value) else float(f"{value:.12g}")


def data_figures(manifests: Sequence[Manifest], lengths: Floats, options: PlanOptions) -> Figures:
    shares = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}
    spread = dict(zip(shares, np.percentile(lengths, list(shares.values()), axis=0, method="nearest"), strict=True))
    return {
        "files": [
            {"path": one.path, "examples": len(one.lengths), "columns": one.columns, "units": one.units}
            for one in manifests
        ],
        "examples": len(lengths),
        "total_length": plain(lengths.sum()),
        "lengths": {name: plain(value) for name, value in {**spread, "mean": lengths.mean(axis=0)}.items()},
        **_outlier_figures(manifests, lengths, options),
    }


def _outliers(costs: Floats) -> Ints:
    """Examples over twice the 99th percentile, or in the top 5% and twice all the others; costliest first."""
    ordered = np.sort(costs)
    top = ordered[-max(2, len(costs) // 20 + 1) :]
    below_gaps = top[:-1][(top[1:] > 2 * top[:-1]) & (top[:-1] > 0)]
    limit = min([2 * ordered[int(0.99 * (len(costs) - 1))] or np.inf, *below_gaps[:1]])
    # Worth naming only if the budget could be a third lower without them.
    matters = ordered[-1] > 1.5 * ordered[np.searchsorted(ordered, limit, side="right") - 1]
    indices = np.flatnonzero(costs > (limit if matters else np.inf))
    return indices[np.argsort(-costs[indices], kind="stable")]


def _outlier_figures(manifests: Sequence[Manifest], lengths: Floats, options: PlanOptions) -> Figures:
    padded = padded_lengths(lengths, options)
    costs = example_costs(padded, options)
    outliers = _outliers(costs)
    if isinstance(options.max_tokens, tuple):
        costs = side_costs(padded, options)
    starts = np.cumsum([0, *(len(one.lengths) for one in manifests)])
    longest = []
    for index in outliers[:_LISTED_OUTLIERS].tolist():
        file = np.searchsorted(starts, index, side="right") - 1
        place = {"path": manifests[file].path, "index_in_file": int(index - starts[file])}
        longest.append({"index": index, "length": plain(lengths[index]), **place})
    return {
        "least_budget": _rounded_up(costs.max(axis=0)),
        "outliers": {
            "count": len(outliers),
            "least_budget_without": _rounded_up(np.delete(costs, outliers, axis=0).max(axis=0)),
            "longest": longest,
        },
    }


def _rounded_up(cost: Any) -> Any:
    """Short enough to type, and never under the cost."""
    short = np.round(cost, 3)
    return plain(short + 0.001 * (short < cost))


def budget_figures(lengths: Floats, epoch: Epoch) -> Figures:
    return {
        "max_tokens": plain(epoch.options.max_tokens),
        **_usage_figures(epoch.ours),
        "over_budget": int(over_budget(lengths, epoch.options).sum()),
        "fillers": epoch.plan.fillers,
        "stock": _usage_figures(epoch.stock),
    }


def _usage_figures(usage: Usage) -> Figures:
    largest = usage.padded.argmax()
    return {
        "steps": len(usage.sizes),
        "batch_size": {
            "min": int(usage.sizes.min()),
            "median": int(np.median(usage.sizes)),
            "max": int(usage.sizes.max()),
        },
        "largest_batch": {
            "examples": int(usage.sizes.flat[largest]),
            "cost": plain(usage.padded.flat[largest]),
        },
        # Sums of floats can leave a trace below zero.
        **{name: max(0.0, getattr(usage, name)) for name in ("padding", "waiting", "waste")},
    }
