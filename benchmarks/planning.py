"""Time and memory to build a sampler and go through one rank's epoch."""

import time
import tracemalloc
from collections import deque
from collections.abc import Callable, Iterable

import numpy as np
from torch.utils.data import BatchSampler

from benchmarks import peers
from benchmarks.length_sets import long_tailed
from benchmarks.tables import heading, row
from rankwise import DistributedBucketSampler, FixedShapes

BUDGET = 16_384


def seconds(make: Callable[[], Iterable], runs: int = 5) -> float:
    times = []
    for _ in range(runs):
        started = time.perf_counter()
        deque(make(), maxlen=0)
        times.append(time.perf_counter() - started)
    return float(np.median(times))


def peak_bytes(make: Callable[[], Iterable]) -> int:
    tracemalloc.start()
    deque(make(), maxlen=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def ours(
    lengths: object, ranks: int = 8, max_tokens: float | None = BUDGET, **options: object
) -> Callable[[], Iterable]:
    return lambda: DistributedBucketSampler(
        lengths, max_tokens=max_tokens, num_replicas=ranks, rank=0, seed=0, **options
    )


def beside_peers() -> None:
    from lhotse import CutSet
    from transformers.trainer_pt_utils import BatchRebalanceSampler, LengthGroupedSampler

    lengths = long_tailed(10**6)
    values, size, cuts = lengths.tolist(), peers.safe_size(lengths, BUDGET), CutSet.from_cuts(peers.cuts_for(lengths))
    durations = np.random.default_rng(0).uniform(1, 30, len(lengths))
    pairs = np.stack([lengths, long_tailed(10**6, 1)], axis=1)
    groups = np.random.default_rng(1).integers(0, 1000, len(lengths))
    cases = {
        "LengthGroupedSampler": lambda: LengthGroupedSampler(size, lengths=values),
        "rankwise": ours(lengths),
        "rankwise, from a list": ours(values),
        "rankwise, 1 rank in all": ours(lengths, 1),
        "rankwise, 1,024 ranks": ours(lengths, 1024),
        "rankwise, seconds": ours(durations, max_tokens=200),
        "rankwise, seconds, 1 rank in all": ours(durations, 1, max_tokens=200),
        "rankwise, batch_size=16": ours(lengths, max_tokens=None, batch_size=16),
        "rankwise, 10 groups": ours(lengths, groups=groups % 10),
        "rankwise, 1,000 groups": ours(lengths, groups=groups),
        "rankwise, synced": ours(lengths, order="synced"),
        "rankwise, step_tokens": ours(lengths, step_tokens=8 * BUDGET),
        "rankwise, step_tokens, 3 ranks": ours(lengths, 3, step_tokens=8 * BUDGET),
        "rankwise, step_tokens, 32 budgets a step": ours(lengths, step_tokens=32 * BUDGET),
        "rankwise, packed": ours(lengths, packed=True),
        "rankwise, packed, 2 or 3 a batch": ours(np.minimum(lengths, 768), max_tokens=768, packed=True),
        "rankwise, packed, a budget of 1e12": ours(lengths, max_tokens=1e12, packed=True),
        "rankwise, two-sided": ours(pairs),
        "rankwise, packed, two budgets": ours(pairs, max_tokens=(BUDGET, BUDGET), packed=True),
        "rankwise, 8 fixed shapes": ours(lengths, buckets=FixedShapes(8, 8)),
    }
    slow = {
        "BatchRebalanceSampler": lambda: BatchRebalanceSampler(values, 8 * size, 8, 1),
        "Lhotse": lambda: peers.lhotse_sampler(cuts, BUDGET, 30, 8, 0, 0),
    }
    heading(
        "Planning 1M lengths, one rank of 8",
        "Sampler",
        "Seconds",
        "Speed over LengthGroupedSampler",
        "Peak bytes an example",
    )
    times = {name: seconds(make) for name, make in cases.items()} | {
        name: seconds(make, 1) for name, make in slow.items()
    }
    for name, taken in times.items():
        memory = f"{peak_bytes(cases[name]) / len(lengths):.0f}" if name in cases else ""
        row(name, f"{taken:.3f}", f"{times['LengthGroupedSampler'] / taken:.2g}x", memory)


def scale(huge: bool) -> None:
    from transformers.trainer_pt_utils import LengthGroupedSampler

    million = seconds(ours(long_tailed(10**6)))
    heading(
        "Scale, one rank of 8",
        "Lengths",
        "Seconds",
        "Over 1M's time",
        "LengthGroupedSampler, seconds",
        "Peak bytes an example",
    )
    for count in (10**3, 10**4, 10**5, 10**6, 10**7, *[10**8] * huge):
        lengths, runs = long_tailed(count), 5 if count < 10**8 else 1
        taken, peer = seconds(ours(lengths), runs), ""
        if count <= 10**7:
            values, size = lengths.tolist(), peers.safe_size(lengths, BUDGET)
            peer = f"{seconds(lambda: BatchSampler(LengthGroupedSampler(size, lengths=values), size, False), 1):.3f}"  # noqa: B023
        row(
            f"{count:,}",
            f"{taken:.3f}",
            f"{taken / million:.2f}",
            peer,
            f"{peak_bytes(ours(lengths)) / count:.0f}",
        )


def run(huge: bool) -> None:
    beside_peers()
    scale(huge)
