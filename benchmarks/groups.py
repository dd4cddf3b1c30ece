"""Groups and costs: images and graphs beside their peers, and a transducer's budget."""

import operator
from types import SimpleNamespace

import numpy as np
from torch.utils.data import DistributedSampler

from benchmarks import peers
from benchmarks.length_sets import LengthSet
from benchmarks.tables import heading, row
from rankwise import DistributedBucketSampler

RANKS = 8
SEEDS = range(5)

# Width over height, with the share of the images that has it.
_ASPECTS = {1: 0.2, 3 / 2: 0.2, 2 / 3: 0.15, 4 / 3: 0.15, 3 / 4: 0.1, 16 / 9: 0.08, 9 / 16: 0.04, 4 / 5: 0.04}
_ASPECTS |= {5 / 4: 0.02, 2: 0.01, 1 / 2: 0.01}
_FRAMES_A_SECOND, _LABELS_A_SECOND = 25, 4


def ours(lengths: np.ndarray, seed: int, **options: object) -> peers.Shares:
    plan = DistributedBucketSampler(lengths, num_replicas=RANKS, rank=0, seed=seed, **options).plan()
    return [list(plan.batches(rank)) for rank in range(RANKS)]


def dealt_evenly(batches: list[list[int]]) -> peers.Shares:
    """As Accelerate deals whole batches: in turn, starting over until the ranks have as many each."""
    return peers.deal(batches + batches[: -len(batches) % RANKS], RANKS)


def mean(outcomes: list[peers.Outcome], figure: str) -> float:
    return float(np.mean([getattr(outcome, figure) for outcome in outcomes]))


def image_shapes(count: int, resolutions: tuple[int, ...], seed: int) -> np.ndarray:
    """Each image's bucket as (height, width): about a resolution squared, in multiples of 64."""
    rng = np.random.default_rng(seed)
    stretch = np.sqrt(rng.choice(list(_ASPECTS), count, p=list(_ASPECTS.values())))
    sides = rng.choice(resolutions, count)[:, None] * np.stack([1 / stretch, stretch], axis=1)
    return np.round(sides / 64).astype(int) * 64


def by_bucket(shapes: np.ndarray, batch_size: int, seed: int, *, drop_last: bool) -> peers.Shares:
    """The way of kohya's and diffusers' scripts: each bucket is shuffled and cut, and the batches are shuffled."""
    rng = np.random.default_rng(seed)
    batches = []
    for shape in np.unique(shapes, axis=0):
        members = rng.permutation(np.flatnonzero((shapes == shape).all(axis=1))).tolist()
        batches += [members[start : start + batch_size] for start in range(0, len(members), batch_size)]
    kept = [batch for batch in batches if len(batch) == batch_size or not drop_last]
    return dealt_evenly([kept[index] for index in rng.permutation(len(kept))])


def image_samplers(shapes: np.ndarray, batch_size: int, seed: int) -> dict[str, peers.Shares]:
    options = {"groups": shapes, "batch_size": batch_size}
    pixels = shapes.prod(axis=1)
    return {
        "rankwise": ours(pixels, seed, **options),
        "rankwise, sync_groups": ours(pixels, seed, sync_groups=True, **options),
        "rankwise, batches of one size": ours(pixels, seed, max_batch_size=batch_size, **options),
        "kohya's way": by_bucket(shapes, batch_size, seed, drop_last=False),
        "diffusers' way, drop_last": by_bucket(shapes, batch_size, seed, drop_last=True),
    }


def images() -> None:
    heading("Aspect-ratio buckets, 8 ranks", "Images", "Sampler", "Waste", "Steps", "Lost", "Repeated")
    for resolutions in ((1024,), (512, 768, 1024)):
        for count, batch_size in ((1000, 4), (20_000, 16)):
            outcomes: dict[str, list[peers.Outcome]] = {}
            for seed in SEEDS:
                shapes = image_shapes(count, resolutions, seed)
                for name, shares in image_samplers(shapes, batch_size, seed).items():
                    outcomes.setdefault(name, []).append(peers.outcome(shapes.prod(axis=1), shares))
            title = f"{count:,} at {', '.join(map(str, resolutions))}; batches of {batch_size}"
            for name, found in outcomes.items():
                counts = (f"{mean(found, figure):.0f}" for figure in ("steps", "lost", "repeated"))
                row(title if name == "rankwise" else "", name, f"{mean(found, 'waste'):.2%}", *counts)


def graph_sizes(count: int, median_nodes: int, spread: float, degree: float, seed: int) -> np.ndarray:
    """Each graph's nodes and edges."""
    rng = np.random.default_rng(seed)
    nodes = (median_nodes * rng.lognormal(0, spread, count)).clip(2, 10 * median_nodes)
    edges = nodes * degree * rng.lognormal(0, spread / 3, count)
    return np.stack([nodes, edges], axis=1).astype(int)


def dynamic_batches(sizes: np.ndarray, indices: list[int], most_edges: int) -> list[list[int]]:
    """What PyTorch Geometric's own sampler makes of these graphs, in this order."""
    from torch_geometric.loader import DynamicBatchSampler

    graphs = [SimpleNamespace(num_edges=edges) for edges in sizes[indices, 1].tolist()]
    return [[indices[place] for place in batch] for batch in DynamicBatchSampler(graphs, most_edges, mode="edge")]


def graph_samplers(sizes: np.ndarray, budgets: tuple[int, int], seed: int) -> dict[str, peers.Shares]:
    """PyG's sampler knows nothing of ranks, so it is run in the two ways that a user can share it out."""
    shuffled = np.random.default_rng(seed).permutation(len(sizes)).tolist()
    shards = [list(DistributedSampler(range(len(sizes)), RANKS, rank, seed=seed)) for rank in range(RANKS)]
    own_batches = [dynamic_batches(sizes, shard, budgets[1]) for shard in shards]
    steps = min(map(len, own_batches))
    return {
        "rankwise, edges": ours(sizes[:, 1], seed, max_tokens=budgets[1], packed=True),
        "rankwise, nodes and edges": ours(sizes, seed, max_tokens=budgets, packed=True),
        "PyG, batches dealt in turn": dealt_evenly(dynamic_batches(sizes, shuffled, budgets[1])),
        "PyG on each rank's shard": [batches[:steps] for batches in own_batches],
    }


def graphs() -> None:
    columns = ("Waste in edges", "Waste in nodes + edges", "Steps", "Peak nodes / budget", "Lost", "Repeated")
    heading("Graphs, 8 ranks", "Graphs", "Sampler", *columns)
    sets = {
        "molecules": ((50_000, 25, 0.4, 2.2), (1000, 2200)),
        "crystals": ((20_000, 30, 0.9, 30), (1000, 30_000)),
    }
    for title, (shape, budgets) in sets.items():
        outcomes: dict[str, list[list[peers.Outcome]]] = {}
        for seed in SEEDS:
            sizes = graph_sizes(*shape, seed)
            for name, shares in graph_samplers(sizes, budgets, seed).items():
                views = (sizes[:, 0], sizes[:, 1], sizes)
                outcomes.setdefault(name, []).append([peers.outcome(view, shares, packed=True) for view in views])
        for number, (name, found) in enumerate(outcomes.items()):
            in_nodes, in_edges, in_both = map(list, zip(*found, strict=True))
            row(
                "" if number else f"{shape[0]:,} {title}",
                name,
                f"{mean(in_edges, 'waste'):.2%}",
                f"{mean(in_both, 'waste'):.2%}",
                f"{mean(in_both, 'steps'):.0f}",
                f"{max(outcome.peak for outcome in in_nodes) / budgets[0]:.2f}",
                f"{mean(in_both, 'lost'):.0f}",
                f"{mean(in_both, 'repeated'):.0f}",
            )


def speech_pairs(seconds: np.ndarray) -> np.ndarray:
    """Frames and labels of recordings whose speakers differ in pace by about a fifth."""
    pace = np.random.default_rng(0).lognormal(0, 0.2, len(seconds))
    return np.ceil(np.stack([seconds * _FRAMES_A_SECOND, seconds * _LABELS_A_SECOND * pace], axis=1))


def batch_costs(pairs: np.ndarray, shares: peers.Shares) -> np.ndarray:
    return np.array([len(batch) * pairs[batch].max(axis=0).prod() for share in shares for batch in share])


def transducers(sets: list[LengthSet]) -> None:
    title = "A transducer's budget of rows x frames x labels, 8 ranks"
    heading(title, "Recordings", "Batched by", "Real work / budget", "Peak / budget", "Steps")
    made = np.random.default_rng(1).lognormal(1.8, 0.6, 30_000).clip(0.5, 30)
    durations = {"0.5 to 30 s (made)": made} | {data.name: data.lengths for data in sets if data.name == "librispeech"}
    for name, seconds in durations.items():
        pairs = speech_pairs(seconds)
        budget = 4 * pairs.prod(axis=1).max()
        # The budget in frames at which rows x frames x labels can never pass the real one.
        safe_frames = budget / pairs[:, 1].max()
        ways = {
            "cost": ours(pairs, 0, max_tokens=budget, cost=operator.mul),
            "frames x labels as one length": ours(pairs.prod(axis=1), 0, max_tokens=budget),
            "frames, with a safe budget": ours(pairs[:, 0], 0, max_tokens=safe_frames),
        }
        for way, shares in ways.items():
            costs = batch_costs(pairs, shares)
            real_share = pairs.prod(axis=1).sum() / (budget * len(costs))
            row(name if way == "cost" else "", way, f"{real_share:.1%}", f"{costs.max() / budget:.2f}", len(shares[0]))


def run(sets: list[LengthSet]) -> None:
    images()
    graphs()
    transducers(sets)
