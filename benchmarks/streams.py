"""The stream loader beside Lhotse's sampler and online-dynamic-batching."""

import itertools
import time

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset

from benchmarks import peers
from benchmarks.launching import on_ranks
from benchmarks.length_sets import LengthSet, long_tailed
from benchmarks.planning import peak_bytes
from benchmarks.tables import heading, row
from rankwise import StreamBucketLoader

BUFFER, RANKS = 10_000, 8


class Indices(IterableDataset):
    def __init__(self, indices: range) -> None:
        self.indices = indices

    def __iter__(self):
        return iter(self.indices)


def _own_batches(sets: list[LengthSet], sharded: bool) -> list[list[list[int]]]:
    shares = []
    for _, lengths, budget in sets:
        indices = range(dist.get_rank(), len(lengths), RANKS) if sharded else range(len(lengths))
        options = {"max_tokens": budget, "sharded": sharded, "buffer_size": BUFFER, "collate_fn": list}
        shares.append(list(StreamBucketLoader(Indices(indices), length=lengths.__getitem__, **options)))
    return shares


def lhotse_waste(data: LengthSet, sharded: bool, buckets: int) -> float:
    from lhotse import CutSet

    _, lengths, budget = data
    if not sharded:
        return peers.outcome(lengths, peers.lhotse(lengths, budget, RANKS, 0, buckets, buffer_size=BUFFER)).waste
    shards = (CutSet.from_cuts(peers.cuts_for(lengths, range(rank, len(lengths), RANKS))) for rank in range(RANKS))
    samplers = (peers.lhotse_sampler(cuts, budget, buckets, 1, 0, 0, buffer_size=BUFFER) for cuts in shards)
    return peers.outcome(lengths, [peers.lhotse_indices(sampler) for sampler in samplers]).waste


def waste(sets: list[LengthSet]) -> None:
    heading(
        f"Streams, {RANKS} ranks, buffers of {BUFFER:,}",
        "sharded",
        "Set",
        "Waste",
        "Lhotse's",
        "Ratio",
        "Peak / budget",
    )
    for sharded in (False, True):
        for data, *shares in zip(sets, *on_ranks(RANKS, _own_batches, sets, sharded), strict=True):
            found = peers.outcome(data.lengths, shares)
            peer = min(lhotse_waste(data, sharded, buckets) for buckets in (5, *peers.LHOTSE_BUCKETS))
            row(
                sharded,
                data.name,
                f"{found.waste:.2%}",
                f"{peer:.2%}",
                f"{found.waste / peer:.2f}",
                f"{found.peak / data.budget:.2f}",
            )


class Rows:
    """Examples as online-dynamic-batching wants them."""

    def __init__(self, lengths: np.ndarray) -> None:
        self._lengths, self._rows = (
            lengths.tolist(),
            {n: torch.zeros(n, dtype=torch.int8) for n in np.unique(lengths).tolist()},
        )

    def __len__(self) -> int:
        return len(self._lengths)

    def __getitem__(self, index: int) -> dict:
        return {"input_ids": self._rows[self._lengths[index]]}


def count_rows(examples: list) -> dict:
    return {"rows": len(examples), "input_ids": examples[0]["input_ids"]}  # it skips batches without these


def speed() -> None:
    import odb
    from lhotse import CutSet

    lengths, budget = long_tailed(200_000), 16_384
    cuts, rows = CutSet.from_cuts(peers.cuts_for(lengths)), Rows(lengths[:30_000])
    common = {"max_tokens": budget, "buffer_size": BUFFER}
    by_duration = {"length": lambda cut: cut.duration, "collate_fn": len, **common}
    by_row = {"length": lambda example: len(example["input_ids"]), "collate_fn": len, "sharded": False, **common}
    cases = {
        "Lhotse": lambda: map(len, peers.lhotse_sampler(cuts, budget, 30, 1, 0, 0, buffer_size=BUFFER)),
        "rankwise, the same cuts, sharded=False": lambda: StreamBucketLoader(iter(cuts), sharded=False, **by_duration),
        "rankwise, the same cuts, sharded=True": lambda: StreamBucketLoader(iter(cuts), sharded=True, **by_duration),
        "online-dynamic-batching, tensors from 1 worker": lambda: (
            batch["rows"]
            for batch in odb.ODBDataLoader(
                rows, token_budget=budget, batch_size=1, num_workers=1, prefetch_factor=256, collate_fn=count_rows
            )
        ),
        "rankwise, tensors from 1 worker": lambda: StreamBucketLoader(rows, num_workers=1, **by_row),
    }
    heading("Streams, data that costs nothing to read", "Loader", "Examples a second", "Over Lhotse")
    rates = {}
    for name, make in cases.items():
        started = time.perf_counter()
        rates[name] = sum(make()) / (time.perf_counter() - started)
        row(name, f"{rates[name]:,.0f}", f"{rates[name] / rates['Lhotse']:.2g}x")

    heading("Streams, memory", "Examples", "Peak, MB")
    for count in (10**6, 10**7):
        stream = itertools.islice(itertools.cycle(lengths[:50_000].tolist()), count)
        loader = StreamBucketLoader(stream, length=int, sharded=True, collate_fn=len, **common)
        row(f"{count:,}", f"{peak_bytes(loader.__iter__) / 1e6:.1f}")


def run(sets: list[LengthSet]) -> None:
    waste([data for data in sets if data.lengths.ndim == 1])
    speed()
