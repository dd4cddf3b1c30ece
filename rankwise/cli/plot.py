"""The picture of a plan: lengths with bucket edges, and each rank's cost by step."""

import importlib.util
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from rankwise.cli.comparison import Comparison, Measured
from rankwise.cli.report import column_label, counted, sizing
from rankwise.cli.summary import Summary
from rankwise.cli.terminal import printable
from rankwise.planning import Buckets
from rankwise.planning.arrays import Floats, divide_up

_PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # for names that come from the user
_FORMATS = (".png", ".svg", ".pdf")
_MOST_EDGES = 40
_MOST_ROWS = 60
_MOST_RANKS = 16
_BLUE, _ORANGE, _GREY = "#2b6cb0", "#dd6b20", "#4a5568"


def check_plot(path: str) -> None:
    """Refuse at once, not after a long read, what `draw` could not do."""
    if Path(path).suffix.lower() not in _FORMATS:
        raise ValueError(f"--plot {path}: the format is not known. End the name in {', '.join(_FORMATS)}.")
    if not Path(path).parent.is_dir():
        raise ValueError(f"--plot {path}: there is no such folder. Make it, or name another.")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot draws with matplotlib, which is missing. Run: pip install matplotlib")


def draw(path: str, summary: Summary, lengths: Floats, comparison: Comparison) -> None:
    """Of three or more columns of lengths, it draws the first two."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 6.6), dpi=110, layout="constrained")
    axes: dict[str, Any] = figure.subplot_mosaic([["lengths", "lengths"], ["ours", "stock"]])
    figure.suptitle(_title(summary), **_PLAIN_TEXT)

    first_file = summary["files"][0]
    axes["lengths"].set_xlabel(_length_label(first_file, side=0), **_PLAIN_TEXT)
    if lengths.ndim == 1:
        _draw_histogram(axes["lengths"], lengths, comparison)
    else:
        _draw_both_sides(axes["lengths"], lengths[:, :2], comparison)
        axes["lengths"].set_ylabel(_length_label(first_file, side=1), **_PLAIN_TEXT)

    budget = float(np.sum(comparison.options.max_tokens or 0))
    highest = max(budget, comparison.ours.usage.padded.max(), comparison.stock.usage.padded.max())
    _draw_costs(axes["ours"], "rankwise", comparison.ours, budget, highest)
    _draw_costs(axes["stock"], "stock", comparison.stock, budget, highest)
    axes["ours"].set_ylabel("cost of a batch")
    figure.legend(*axes["ours"].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)

    for panel in axes.values():
        panel.spines[["top", "right"]].set_visible(False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in a script that the font lacks
        figure.savefig(path)


def _title(summary: Summary) -> str:
    first, *others = summary["files"]
    name = Path(first["path"]).name[:60]
    if others:
        name += f" and {len(others)} more"
    examples = counted(summary["examples"], "example")
    ranks = counted(summary["ranks"], "rank")
    return printable(f"{name}: {examples}, {sizing(summary)}, {ranks}")


def _length_label(file: Summary, side: int) -> str:
    return printable(f"length, {column_label(file, side)}"[:80])


def _thinned(values: Floats, most: int) -> Floats:
    return values[:: divide_up(len(values), most)]


def _bucket_edges(lengths: Floats, comparison: Comparison) -> Floats:
    """Where buckets end. With no edges given, full batches of one size count as a bucket."""
    options, plan = comparison.options, comparison.ours.plan
    if isinstance(options.buckets, Buckets):
        return np.unique(np.minimum(options.buckets.edges, lengths.max()))
    if plan.shapes is not None:
        return np.unique(plan.shapes[:, 1]).astype(np.float64)
    if options.packed or not options.is_sized_by_budget:
        return np.zeros(0)
    sizes = np.diff(plan.bounds)[plan.fillers :]
    longest = np.maximum.reduceat(lengths[plan.members], plan.bounds[:-1])[plan.fillers :]
    longest_at_size = np.zeros(sizes.max() + 1)
    np.maximum.at(longest_at_size, sizes, longest)
    from_largest_size = longest_at_size[np.unique(sizes)][::-1]
    return np.unique(np.maximum.accumulate(from_largest_size))


def _draw_histogram(axes: Any, lengths: Floats, comparison: Comparison) -> None:
    from matplotlib.ticker import StrMethodFormatter

    least, most = lengths.min(), lengths.max()
    is_whole = not (lengths % 1).any()
    if least > 0 and most > 10 * np.median(lengths):  # on a linear axis the tail would hide the rest
        bins = np.geomspace(least, most, 61)
        if is_whole:
            bins = np.unique(np.append(np.floor(bins), most + 1)) - 0.5
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    elif is_whole:  # bins that held unequal numbers of whole lengths would draw a comb
        width = np.ceil((most - least + 1) / 80)
        bins = np.arange(least - 0.5, most + width, width)
    else:
        bins = np.histogram_bin_edges(lengths, 80)
    counts, _ = np.histogram(lengths, bins)
    axes.stairs(counts, bins, fill=True, color=_BLUE, alpha=0.75)
    axes.set_ylabel("examples")

    edges = _bucket_edges(lengths, comparison)
    if len(edges):
        shown = _thinned(edges[::-1], _MOST_EDGES)
        label = "bucket edges"
        if len(shown) < len(edges):
            label += f" ({len(shown)} of {len(edges)})"
        axes.vlines(shown, 0, 1, transform=axes.get_xaxis_transform(), color=_ORANGE, lw=0.7, label=label)
        axes.legend(loc="upper right", framealpha=1)


def _draw_both_sides(axes: Any, lengths: Floats, comparison: Comparison) -> None:
    axes.plot(*_thinned(lengths, 20_000).T, ".", color=_BLUE, ms=2, alpha=0.4, label="examples", rasterized=True)
    if not comparison.options.packed:
        plan = comparison.ours.plan
        corners = np.maximum.reduceat(lengths[plan.members], plan.bounds[:-1])
        axes.plot(*_thinned(corners, 2000).T, "+", color=_ORANGE, ms=4, label="what batches are padded to")
    axes.legend(loc="upper right", markerscale=2)


def _draw_costs(axes: Any, name: str, measured: Measured, budget: float, highest: float) -> None:
    usage = measured.usage
    padded = usage.padded[:_MOST_ROWS]
    real = usage.real[:_MOST_ROWS]
    edges = np.arange(len(padded) + 1) + 0.5
    axes.stairs(real.mean(axis=1), edges, fill=True, color=_BLUE, alpha=0.35, label="real work, mean of ranks")

    # With many ranks, an even spread from each row's cheapest to its costliest stands for all.
    picked = np.unique(np.linspace(0, padded.shape[1] - 1, _MOST_RANKS).astype(int))
    costs = np.sort(padded, axis=1)[:, picked]
    centres = np.repeat(edges[:-1] + 0.5, len(picked))
    axes.plot(centres, costs.ravel(), ".", color=_ORANGE, ms=4, alpha=0.7, label="each rank's cost, padding counted")
    if budget:
        axes.axhline(budget, color=_GREY, lw=0.8, ls="--", label="budget")

    steps = counted(divide_up(len(usage.padded), measured.accumulation), "step")
    axes.set_title(f"{name}: {steps}, {abs(usage.waste):.1%} waste, skew {measured.skew:.2f}")
    label = "step" if measured.accumulation == 1 else "batch of each rank"
    if len(padded) < len(usage.padded):
        label += f" (first {len(padded)})"
    axes.set_xlabel(label)
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.set(xlim=(edges[0], edges[-1]), ylim=(0, 1.06 * highest or 1))
