"""The picture of a plan: lengths with bucket edges, and each rank's cost by step."""

import importlib.util
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from rankwise.cli.figures import Epoch, Figures
from rankwise.cli.report import column_label, counted, number
from rankwise.cli.terminal import printable
from rankwise.planning import Buckets, Usage
from rankwise.planning.arrays import Floats

_FORMATS = (".png", ".svg", ".pdf")
_MOST_EDGES = 40
_MOST_STEPS = 60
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


def draw(path: str, figures: Figures, lengths: Floats, epoch: Epoch) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 6.6), dpi=110, layout="constrained")
    axes: dict[str, Any] = figure.subplot_mosaic([["lengths", "lengths"], ["ours", "stock"]])
    files = figures["files"]
    name = Path(files[0]["path"]).name[:60] + (f" and {len(files) - 1} more" if len(files) > 1 else "")
    title = f"{name}: {counted(len(lengths), 'example')}, budget {number(figures['max_tokens'])}"
    figure.suptitle(printable(f"{title}, {counted(figures['ranks'], 'rank')}"), parse_math=False, usetex=False)

    (_histogram if lengths.ndim == 1 else _both_sides)(axes["lengths"], lengths, epoch)
    for side, label in enumerate([axes["lengths"].set_xlabel, axes["lengths"].set_ylabel][: lengths.ndim]):
        label(printable(f"length, {column_label(files[0], side)}"[:80]), parse_math=False, usetex=False)

    budget = float(np.sum(epoch.options.max_tokens))
    top = 1.06 * max(budget, epoch.ours.padded.max(), epoch.stock.padded.max())
    _costs(axes["ours"], "rankwise", epoch.ours, budget, top)
    _costs(axes["stock"], "stock", epoch.stock, budget, top)
    axes["ours"].set_ylabel("cost of a batch")
    figure.legend(*axes["ours"].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    for one in axes.values():
        one.spines[["top", "right"]].set_visible(False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in a script that the font lacks
        figure.savefig(path)


def _edges(lengths: Floats, epoch: Epoch) -> Floats:
    """Where buckets end. With no edges given, batches of one size count as a bucket."""
    if epoch.options.packed:
        return np.zeros(0)
    if isinstance(epoch.options.buckets, Buckets):
        return np.unique(np.minimum(epoch.options.buckets.edges, lengths.max()))
    sizes = epoch.ours.sizes.ravel()
    if epoch.plan.shapes is not None:
        return np.unique(epoch.plan.shapes[:, 1]).astype(np.float64)
    longest = np.zeros(sizes.max() + 1)
    np.maximum.at(longest, sizes, epoch.ours.padded.ravel() / sizes)
    return np.unique(np.maximum.accumulate(longest[np.unique(sizes)][::-1]))


def _histogram(axes: Any, lengths: Floats, epoch: Epoch) -> None:
    from matplotlib.ticker import StrMethodFormatter

    least, most = lengths.min(), lengths.max()
    is_whole = not (lengths % 1).any()
    if least > 0 and most > 10 * np.median(lengths):  # on a linear axis the tail would hide the rest
        bins = np.geomspace(least, most, 61)
        bins = np.unique(np.append(np.floor(bins), most + 1)) - 0.5 if is_whole else bins
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    elif is_whole:  # bins that held unequal numbers of whole lengths would draw a comb
        width = np.ceil((most - least + 1) / 80)
        bins = np.arange(least - 0.5, most + width, width)
    else:
        bins = np.histogram_bin_edges(lengths, 80)
    axes.stairs(np.histogram(lengths, bins)[0], bins, fill=True, color=_BLUE, alpha=0.75)
    axes.set_ylabel("examples")
    edges = _edges(lengths, epoch)
    if len(edges):
        shown = edges[::-1][:: -(-len(edges) // _MOST_EDGES)]
        label = "bucket edges" + (f" ({len(shown)} of {len(edges)})" if len(shown) < len(edges) else "")
        axes.vlines(shown, 0, 1, transform=axes.get_xaxis_transform(), color=_ORANGE, lw=0.7, label=label)
        axes.legend(loc="upper right", framealpha=1)


def _both_sides(axes: Any, lengths: Floats, epoch: Epoch) -> None:
    sample = lengths[:: -(-len(lengths) // 20_000)]
    axes.plot(*sample.T, ".", color=_BLUE, ms=2, alpha=0.4, label="examples", rasterized=True)
    if not epoch.options.packed:
        corners = np.maximum.reduceat(lengths[epoch.plan.members], epoch.plan.bounds[:-1])
        corners = corners[:: -(-len(corners) // 2000)]
        axes.plot(*corners.T, "+", color=_ORANGE, ms=4, label="what batches are padded to")
    axes.legend(loc="upper right", markerscale=2)


def _costs(axes: Any, name: str, usage: Usage, budget: float, top: float) -> None:
    padded, real = usage.padded[:_MOST_STEPS], usage.real[:_MOST_STEPS]
    steps = np.arange(len(padded) + 1) + 0.5
    axes.stairs(real.mean(axis=1), steps, fill=True, color=_BLUE, alpha=0.35, label="real length, mean of ranks")
    # With many ranks, an even spread from each step's cheapest to its costliest stands for all.
    picked = np.unique(np.linspace(0, padded.shape[1] - 1, _MOST_RANKS).astype(int))
    costs = np.sort(padded, axis=1)[:, picked]
    at = np.repeat(steps[:-1] + 0.5, len(picked))
    axes.plot(at, costs.ravel(), ".", color=_ORANGE, ms=4, alpha=0.7, label="each rank's cost, padding counted")
    axes.axhline(budget, color=_GREY, lw=0.8, ls="--", label="budget")
    axes.set_title(f"{name}: {counted(len(usage.padded), 'step')}, {abs(usage.waste):.1%} waste")
    axes.set_xlabel("step" + (f" (first {len(padded)})" if len(padded) < len(usage.padded) else ""))
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.set(xlim=(steps[0], steps[-1]), ylim=(0, top))
