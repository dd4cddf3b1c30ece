"""Waste and mixing of padded batches, ours beside the peers'."""

from functools import partial
from pathlib import Path
from statistics import geometric_mean

from benchmarks import peers
from benchmarks.length_sets import LengthSet
from benchmarks.tables import heading, row

OURS, PER_RANK, SORT = "rankwise", "rankwise, per_rank", "plain sort"


def contenders(data: LengthSet, ranks: int) -> dict:
    """Each sampler with its first epoch. Lhotse gets the bucket count at which it wastes least."""

    def first(sampler):
        return sampler, peers.outcome(data.lengths, sampler(data.lengths, data.budget, ranks, 0))

    tried = {buckets: first(partial(peers.lhotse, buckets=buckets)) for buckets in peers.LHOTSE_BUCKETS}
    best = min(tried, key=lambda buckets: tried[buckets][1].waste)
    return {
        OURS: first(peers.ours),
        PER_RANK: first(partial(peers.ours, order="per_rank")),
        f"Lhotse, {best} buckets": tried[best],
        "BatchRebalanceSampler": first(peers.batch_rebalance),
        "LengthGroupedSampler": first(peers.length_grouped),
        "DistributedSampler": first(peers.stock),
        SORT: first(peers.plain_sort),
    }


def run(sets: list[LengthSet], plot: Path | None) -> None:
    one_sided, points, first_epochs = [data for data in sets if data.lengths.ndim == 1], {}, {}
    columns = ("Waste", "Steps", "Mates again", "Step mates again", "Peak / budget", "Lost", "Repeated")
    heading("Padded batches, 8 ranks", "Set", "Sampler", *columns)
    for data in one_sided:
        first_epochs[data.name, 8] = contenders(data, 8)
        for name, (sampler, found) in first_epochs[data.name, 8].items():
            mates, step_mates = found.mates(peers.outcome(data.lengths, sampler(data.lengths, data.budget, 8, 1)))
            points.setdefault(data.name, {})[name] = mates, found.waste
            shares = (f"{found.waste:.2%}", found.steps, f"{mates:.1%}", f"{step_mates:.0%}")
            row(
                data.name if name == OURS else "",
                name,
                *shares,
                f"{found.peak / data.budget:.2f}",
                found.lost,
                found.repeated,
            )

    heading("Our waste over the best peer's", "Ranks", *(data.name for data in one_sided), "Geometric mean")
    for ranks in (2, 8, 64):
        ratios = []
        for data in one_sided:
            wastes = {
                name: found.waste
                for name, (_, found) in (first_epochs.get((data.name, ranks)) or contenders(data, ranks)).items()
            }
            ratios.append(
                wastes[OURS] / min(waste for name, waste in wastes.items() if name not in (OURS, PER_RANK, SORT))
            )
        row(ranks, *(f"{ratio:.2f}" for ratio in ratios), f"{geometric_mean(ratios):.2f}")

    two_sided([data for data in sets if data.lengths.ndim == 2])
    if plot:
        draw(points, plot)


def two_sided(sets: list[LengthSet]) -> None:
    for data in sets:
        heading(f"Two-sided lengths: {data.name}, 8 ranks", "Bucketed on", "Waste", "Steps", "Mates again")
        first = data.lengths[:, 0]
        # The first column's share of the budget gives batches of about the same size.
        ways = {
            "both columns": (data.lengths, data.budget),
            "the first": (first, data.budget * first.sum() / data.lengths.sum()),
        }
        for name, (lengths, budget) in ways.items():
            found, later = (peers.outcome(data.lengths, peers.ours(lengths, budget, 8, epoch)) for epoch in (0, 1))
            row(name, f"{found.waste:.1%}", found.steps, f"{found.mates(later)[0]:.1%}")


def draw(points: dict, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter

    figure = Figure(figsize=(12, 3 * -(-len(points) // 4)), layout="constrained")
    panels = figure.subplots(-(-len(points) // 4), 4, sharex=True, sharey=True, squeeze=False).ravel()
    for panel, (title, samplers) in zip(panels, points.items(), strict=False):
        for marker, (name, (mates, waste)) in zip("*PoDsv^", samplers.items(), strict=True):
            label = "Lhotse, at its best" if name.startswith("Lhotse") else name
            panel.plot(100 * mates, 100 * waste, marker, label=label, markersize=12 if name == OURS else 7)
        panel.axvline(15, color="grey", linestyle=":")
        panel.set(title=title, yscale="log")
        panel.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    for panel in panels[len(points) :]:
        panel.axis("off")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.supxlabel("Mates again, % (the dotted line is our limit)")
    figure.supylabel("Waste, %")
    figure.savefig(path, dpi=100)
