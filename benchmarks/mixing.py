"""A mix of three corpora beside Lhotse's `mux`, and the time and memory that planning one takes."""

import time
import tracemalloc
from itertools import islice

import numpy as np

from benchmarks import peers
from benchmarks.length_sets import LengthSet, long_tailed
from benchmarks.tables import heading, row
from rankwise import BucketLoader, Mix

RANKS = 8
# Each set is split at random into corpora of these sizes, which are mixed in these ways.
SIZES = {"large": 0.8, "medium": 0.15, "small": 0.05}
MIXES = {
    "temperature 2": {"temperature": 2},
    "50 / 30 / 20": {"weights": {"large": 5, "medium": 3, "small": 2}},
}


def split(lengths: np.ndarray, **options: object) -> Mix:
    """A mix whose examples are their own indices in it."""
    stops = (np.cumsum(list(SIZES.values()))[:-1] * len(lengths)).astype(int)
    sources = dict(zip(SIZES, np.split(np.arange(len(lengths)), stops), strict=True))
    shuffled = np.random.default_rng(0).permutation(lengths)
    return Mix(sources, lengths={name: shuffled[source] for name, source in sources.items()}, **options)


def ours(mix: Mix, budget: float, **options: object) -> peers.Shares:
    common = {"max_tokens": budget, "num_replicas": RANKS, "seed": 0, "collate_fn": list, **options}
    loaders = [BucketLoader(mix, mix.lengths, rank=rank, **common) for rank in range(RANKS)]
    return [[[] if loader.filler else batch for batch in loader] for loader in loaders]


def muxed(mix: Mix) -> np.ndarray:
    """As many examples as an epoch holds, from Lhotse's mux of the repeated corpora."""
    from lhotse import CutSet

    corpora = [
        CutSet.from_cuts(peers.cuts_for(mix.lengths, range(span.start, span.stop))).repeat(preserve_id=True)
        for span in mix.spans.values()
    ]
    stream = CutSet.mux(*corpora, weights=list(mix.shares().values()), seed=0)
    return np.array([int(cut.id) for cut in islice(stream, len(mix))])


def measured(mix: Mix, shares: peers.Shares) -> tuple[float, float, float]:
    """The waste, the share of batches that hold an example twice, and how far a step is from the mix's shares."""
    batches = [batch for share in shares for batch in share if batch]
    # A repeat that the weights ask for is no waste, so each is counted as an example of its own.
    places = iter(range(sum(map(len, batches))))
    distinct = [[list(islice(places, len(batch))) for batch in share] for share in shares]
    waste = peers.outcome(mix.lengths[np.concatenate(batches)], distinct).waste
    twice = np.mean([len(set(batch)) < len(batch) for batch in batches])

    stops = [span.stop for span in mix.spans.values()]
    gaps = []
    for step in zip(*shares, strict=True):
        counts = np.bincount(np.searchsorted(stops, np.concatenate(step), side="right"), minlength=len(stops))
        gaps.append(np.abs(counts / counts.sum() - list(mix.shares().values())).max())
    return waste, float(twice), float(np.mean(gaps))


def lhotse(mix: Mix, budget: float) -> tuple[float, float, float]:
    """Its figures with the number of buckets that wastes least."""
    examples = muxed(mix)
    figures = []
    for buckets in peers.LHOTSE_BUCKETS:
        places = peers.lhotse(mix.lengths[examples], budget, RANKS, 0, buckets)
        figures.append(measured(mix, [[examples[batch].tolist() for batch in share] for share in places]))
    return min(figures)


def waste(sets: list[LengthSet]) -> None:
    pairs = "Waste", "Ratio", 'Ratio, order="synced"', "Batches with an example twice", "A step's gap in share"
    heading(f"Mixes on {RANKS} ranks, ours / Lhotse's mux", "Set", "Mix", *pairs)
    for name, lengths, budget in sets:
        for label, options in MIXES.items():
            mix = split(lengths, **options)
            own, peer = measured(mix, ours(mix, budget)), lhotse(mix, budget)
            synced_waste, *_ = measured(mix, ours(mix, budget, order="synced"))
            wastes, twice, gaps = (f"{mine:.2%} / {theirs:.2%}" for mine, theirs in zip(own, peer, strict=True))
            row(name, label, wastes, f"{own[0] / peer[0]:.2f}", f"{synced_waste / peer[0]:.2f}", twice, gaps)


def first_batch(dataset: Mix | range, lengths: np.ndarray) -> BucketLoader:
    loader = BucketLoader(dataset, lengths, max_tokens=16_384, num_replicas=RANKS, rank=0, collate_fn=list)
    next(iter(loader))
    return loader


def planning() -> None:
    mix = split(long_tailed(1_000_000), **MIXES["50 / 30 / 20"])

    def seconds(dataset: Mix | range) -> tuple[float, float]:
        started = time.process_time()
        loader = first_batch(dataset, mix.lengths)
        between = time.process_time()
        loader.set_epoch(1)
        next(iter(loader))
        return between - started, time.process_time() - between

    plain, mixed = (np.min([seconds(dataset) for _ in range(3)], axis=0) for dataset in (range(len(mix)), mix))
    heading(f"Planning a million examples for {RANKS} ranks, in CPU seconds", "Until", "Plain", "Mix", "Over plain")
    for name, alone, own in zip(("the first batch", "the next epoch's first batch"), plain, mixed, strict=True):
        row(name, f"{alone:.2f}", f"{own:.2f}", f"{own / alone:.1f}x")


def memory(examples: int = 20_000_000) -> None:
    """The peak of what the loader allocates until its first batch. The mix and its lengths exist before."""
    mix = split(long_tailed(examples), **MIXES["50 / 30 / 20"])
    tracemalloc.start()
    try:
        first_batch(mix, mix.lengths)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    heading("Memory for planning a mix", "Examples", "Peak, bytes an example")
    row(f"{examples:,}", f"{peak / examples:.0f}")


def run(sets: list[LengthSet]) -> None:
    waste([data for data in sets if data.lengths.ndim == 1])
    planning()
    memory()
