"""What a report says, as the plain data that `--json` prints."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rankwise.cli.comparison import Comparison, Measured
from rankwise.lengths.manifests import Manifest
from rankwise.planning import EpochPlan, PlanOptions
from rankwise.planning.arrays import Floats, Ints, bounds_of, divide_up
from rankwise.planning.cost import both_sides, example_memory, over_budget, padded_lengths
from rankwise.planning.groups import Groups

Summary = dict[str, Any]

_LISTED_OUTLIERS = 5
_PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}


def plain(value: Any) -> Any:
    """A number, one for each side, or None, for JSON. Whole numbers get no ".0"."""
    if value is None:
        return None
    if np.ndim(value):
        return [plain(side) for side in value]
    return int(value) if value == int(value) else float(f"{value:.12g}")


def data_summary(manifests: Sequence[Manifest], lengths: Floats, options: PlanOptions) -> Summary:
    """What is known before any planning."""
    files = [
        {"path": manifest.path, "examples": len(manifest.lengths), "columns": manifest.columns, "units": manifest.units}
        for manifest in manifests
    ]
    percentiles = np.percentile(lengths, list(_PERCENTILES.values()), axis=0, method="nearest")
    spread = dict(zip(_PERCENTILES, percentiles, strict=True))
    spread["mean"] = lengths.mean(axis=0)
    return {
        "files": files,
        "examples": len(lengths),
        "total_length": plain(lengths.sum()),
        "lengths": {name: plain(value) for name, value in spread.items()},
        **_outlier_summary(manifests, lengths, options),
    }


def _outliers(costs: Floats) -> Ints:
    """Examples over twice the 99th percentile, or in the top 5% and twice all the others; costliest first."""
    ordered = np.sort(costs)
    percentile_99 = ordered[int(0.99 * (len(costs) - 1))]
    limit = 2 * percentile_99 or np.inf

    top = ordered[-max(2, len(costs) // 20 + 1) :]
    is_below_a_gap = (top[1:] > 2 * top[:-1]) & (top[:-1] > 0)
    limit = top[:-1][is_below_a_gap].min(initial=limit)

    # They are worth naming only if the budget could be a third lower without them.
    costliest_other = ordered[np.searchsorted(ordered, limit, side="right") - 1]
    if ordered[-1] <= 1.5 * costliest_other:
        limit = np.inf
    indices = np.flatnonzero(costs > limit)
    return indices[np.argsort(-costs[indices], kind="stable")]


def _outlier_summary(manifests: Sequence[Manifest], lengths: Floats, options: PlanOptions) -> Summary:
    padded = padded_lengths(lengths, options)
    costs = example_memory(padded, options)
    outliers = _outliers(both_sides(costs))

    file_starts = bounds_of(np.array([len(manifest.lengths) for manifest in manifests]))
    longest = []
    for index in outliers[:_LISTED_OUTLIERS].tolist():
        file = np.searchsorted(file_starts, index, side="right") - 1
        longest.append(
            {
                "index": index,
                "length": plain(lengths[index]),
                "path": manifests[file].path,
                "index_in_file": int(index - file_starts[file]),
            }
        )
    other_costs = np.delete(costs, outliers, axis=0)
    return {
        "least_budget": _rounded_up(costs.max(axis=0)),
        "outliers": {
            "count": len(outliers),
            "least_budget_without": _rounded_up(other_costs.max(axis=0)),
            "longest": longest,
        },
    }


def _rounded_up(cost: Any) -> Any:
    """Short enough to type, and never under the cost."""
    short = np.round(cost, 3)
    return plain(np.where(short < cost, short + 0.001, short))


def budget_summary(lengths: Floats, groups: Groups | None, comparison: Comparison) -> Summary:
    """The figures of one budget, with the stock loader's."""
    options = comparison.options
    return {
        "max_tokens": plain(options.max_tokens),
        "step_tokens": plain(options.step_tokens),
        **_epoch_summary(comparison.ours, groups),
        "over_budget": int(over_budget(lengths, options).sum()),
        "fillers": comparison.ours.plan.fillers,
        "stock": _epoch_summary(comparison.stock, groups),
    }


def groups_summary(groups: Groups, plan: EpochPlan) -> list[Summary]:
    """What the epoch holds of each group, from the largest down."""

    def by_group(examples: Ints) -> list[int]:
        return np.bincount(groups.numbers[examples], minlength=len(groups.labels)).tolist()

    first_members = plan.members[plan.bounds[:-1]]
    columns = {
        "label": groups.labels,
        "examples": by_group(plan.members[plan.bounds[plan.fillers] :]),
        "batches": by_group(first_members[plan.fillers :]),
        "fillers": by_group(first_members[: plan.fillers]),
    }
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return sorted(rows, key=lambda row: -row["examples"])


def _mixed_batches(groups: Groups | None, plan: EpochPlan) -> int:
    if groups is None:
        return 0
    numbers, starts = groups.numbers[plan.members], plan.bounds[:-1]
    return int(np.sum(np.minimum.reduceat(numbers, starts) != np.maximum.reduceat(numbers, starts)))


def _epoch_summary(measured: Measured, groups: Groups | None) -> Summary:
    usage = measured.usage
    rows = len(usage.sizes)
    largest = usage.padded.argmax()
    return {
        "steps": rows,
        "accumulation": measured.accumulation,
        "optimizer_steps": divide_up(rows, measured.accumulation),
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
        "padding": max(0.0, usage.padding),
        "waiting": max(0.0, usage.waiting),
        "waste": max(0.0, usage.waste),
        "skew": measured.skew,
        "mixed_batches": _mixed_batches(groups, measured.plan),
    }
