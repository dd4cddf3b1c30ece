"""Waste, skew and mixing of padded batches, ours beside the peers'."""

from functools import partial
from pathlib import Path
from statistics import geometric_mean

from benchmarks import peers
from benchmarks.length_sets import LengthSet
from benchmarks.tables import heading, row
from rankwise.planning import Planner, PlanOptions, measure_plan, skew

OURS, SYNCED, SORT = "rankwise", "rankwise, synced", "plain sort"
STEP_RANKS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)
BATCH_SIZES = (1, 2, 4, 16, 64)


def contenders(data: LengthSet, ranks: int) -> dict:
    """Each sampler with its first epoch. Lhotse gets the bucket count at which it wastes least."""

    def first(sampler):
        return sampler, peers.outcome(data.lengths, sampler(data.lengths, data.budget, ranks, 0))

    tried = {buckets: first(partial(peers.lhotse, buckets=buckets)) for buckets in peers.LHOTSE_BUCKETS}
    best = min(tried, key=lambda buckets: tried[buckets][1].waste)
    return {
        OURS: first(peers.ours),
        SYNCED: first(partial(peers.ours, order="synced")),
        f"Lhotse, {best} buckets": tried[best],
        "BatchRebalanceSampler": first(peers.batch_rebalance),
        "LengthGroupedSampler": first(peers.length_grouped),
        "DistributedSampler": first(peers.stock),
        SORT: first(peers.plain_sort),
    }


def run(sets: list[LengthSet], plot: Path | None) -> None:
    one_sided = [data for data in sets if data.lengths.ndim == 1]
    on_eight_ranks = {data.name: contenders(data, 8) for data in one_sided}
    beside_peers(one_sided, on_eight_ranks)

    heading("Our waste over the best peer's", "Ranks", *on_eight_ranks, "Geometric mean")
    for ranks in (2, 8, 64):
        results = on_eight_ranks.values() if ranks == 8 else [contenders(data, ranks) for data in one_sided]
        ratios = [over_best_peer(samplers) for samplers in results]
        row(ranks, *(f"{ratio:.2f}" for ratio in ratios), f"{geometric_mean(ratios):.2f}")

    with_batch_size(sets)
    by_order(sets)
    with_step_tokens(sets)
    two_sided([data for data in sets if data.lengths.ndim == 2])
    if plot:
        draw(on_eight_ranks, plot)


def beside_peers(sets: list[LengthSet], results: dict) -> None:
    columns = ("Waste", "Skew", "Steps", "Mates again", "Step mates again", "Peak / budget", "Lost", "Repeated")
    heading("Padded batches, 8 ranks", "Set", "Sampler", *columns)
    for data in sets:
        for name, (sampler, found) in results[data.name].items():
            next_epoch = peers.outcome(data.lengths, sampler(data.lengths, data.budget, 8, 1))
            mates, step_mates = found.mates(next_epoch)
            row(
                data.name if name == OURS else "",
                name,
                f"{found.waste:.2%}",
                f"{found.skew:.3f}",
                found.steps,
                f"{mates:.1%}",
                f"{step_mates:.0%}",
                f"{found.peak / data.budget:.2f}",
                found.lost,
                found.repeated,
            )


def over_best_peer(samplers: dict) -> float:
    wastes = {name: found.waste for name, (_, found) in samplers.items()}
    return wastes[OURS] / min(waste for name, waste in wastes.items() if name not in (OURS, SYNCED, SORT))


def with_batch_size(sets: list[LengthSet]) -> None:
    heading("Our waste over the stock loader's by batch_size, 8 ranks", "Set", *map(str, BATCH_SIZES))
    for name, lengths, _ in sets:
        cells = []
        for size in BATCH_SIZES:
            ours = peers.outcome(lengths, peers.ours(lengths, None, 8, 0, batch_size=size))
            stock = peers.outcome(lengths, peers.stock_of_size(len(lengths), size, 8, 0))
            cells.append(f"{ours.waste / stock.waste:.2f} ({ours.waste:.1%})")
        row(name, *cells)


def by_order(sets: list[LengthSet]) -> None:
    orders = ("stratified", "per_rank", "synced")
    jobs = {"8 ranks": (8, 1), "2 ranks, 4 batches": (2, 4)}
    heading("Skew by order", "Set", *(f"{order}, {job}" for job in jobs for order in orders))
    for name, lengths, budget in sets:
        skews = []
        for ranks, accumulation in jobs.values():
            for order in orders:
                # The planner is not told of the accumulation, as under a bare sampler.
                plan = Planner(lengths, PlanOptions(budget, order), ranks).plan(0, 0)
                skews.append(f"{skew(lengths, plan, accumulation):.3f}")
        row(name, *skews)


def with_step_tokens(sets: list[LengthSet]) -> None:
    title = "Waste (and accumulation) by ranks, with step_tokens of eight budgets"
    heading(title, "Set", "Steps", "Skew", *map(str, STEP_RANKS))
    for name, lengths, budget in sets:
        cells = []
        for ranks in STEP_RANKS:
            planner = Planner(lengths, PlanOptions(budget, step_tokens=8 * budget), ranks)
            plan = planner.plan(0, 0)
            cells.append(f"{measure_plan(lengths, plan).waste:.1%} ({planner.accumulation})")
        # The steps are the same on any ranks, so the last plan speaks for all.
        row(name, planner.steps // planner.accumulation, f"{skew(lengths, plan, planner.accumulation):.3f}", *cells)


def two_sided(sets: list[LengthSet]) -> None:
    for data in sets:
        heading(f"Two-sided lengths: {data.name}, 8 ranks", "Bucketed on", "Waste", "Skew", "Steps", "Mates again")
        first = data.lengths[:, 0]
        # The first column's share of the budget gives batches of about the same size.
        ways = {
            "both columns": (data.lengths, data.budget),
            "the first": (first, data.budget * first.sum() / data.lengths.sum()),
        }
        for name, (lengths, budget) in ways.items():
            found, later = (peers.outcome(data.lengths, peers.ours(lengths, budget, 8, epoch)) for epoch in (0, 1))
            row(name, f"{found.waste:.1%}", f"{found.skew:.3f}", found.steps, f"{found.mates(later)[0]:.1%}")


def draw(results: dict, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter

    rows = -(-len(results) // 4)
    figure = Figure(figsize=(12, 3 * rows), layout="constrained")
    panels = figure.subplots(rows, 4, sharex=True, sharey=True, squeeze=False).ravel()
    for panel, (title, samplers) in zip(panels, results.items(), strict=False):
        for marker, (name, (_, found)) in zip("*PoDsv^", samplers.items(), strict=True):
            label = "Lhotse, at its best" if name.startswith("Lhotse") else name
            panel.plot(found.skew, 100 * found.waste, marker, label=label, markersize=12 if name == OURS else 7)
        panel.set(title=title, yscale="log")
        panel.tick_params(labelbottom=True)
        panel.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    for panel in panels[len(results) :]:
        panel.axis("off")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.supxlabel("Skew of an optimizer step on 8 ranks (lower is fairer)")
    figure.supylabel("Waste, %")
    figure.savefig(path, dpi=100)
