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
from rankwise import Mix, Shards, StreamBucketLoader

BUFFER, RANKS, SHARDS = 10_000, 8, 40


class Indices(IterableDataset):
    def __init__(self, indices: range) -> None:
        self.indices = indices

    def __iter__(self):
        return iter(self.indices)


def shards_of(indices: range) -> Shards:
    return Shards([indices[shard::SHARDS] for shard in range(SHARDS)], iter)


def halves(data: LengthSet) -> dict[str, range]:
    """Two sources of unequal size, which the mixes weigh by their sizes."""
    split = len(data.lengths) // 4
    return {"small": range(split), "large": range(split, len(data.lengths))}


def _own_batches(sets: list[LengthSet]) -> dict[tuple[str, str], list[list[int]]]:
    shares = {}
    for data in sets:
        everything, sources = range(len(data.lengths)), halves(data)
        weights = {name: len(indices) for name, indices in sources.items()}
        datasets = {
            "sharded=False": (Indices(everything), False),
            "sharded=True": (Indices(everything[dist.get_rank() :: RANKS]), True),
            "Shards": (shards_of(everything), None),
            "Mix of Shards": (Mix({name: shards_of(own) for name, own in sources.items()}, weights=weights), None),
        }
        for way, (dataset, sharded) in datasets.items():
            options = {"max_tokens": data.budget, "sharded": sharded, "buffer_size": BUFFER, "collate_fn": list}
            shares[way, data.name] = list(StreamBucketLoader(dataset, length=data.lengths.__getitem__, **options))
    return shares


def lhotse_waste(data: LengthSet, way: str, buckets: int) -> float:
    from lhotse import CutSet

    _, lengths, budget = data
    if way == "sharded=False":
        return peers.outcome(lengths, peers.lhotse(lengths, budget, RANKS, 0, buckets, buffer_size=BUFFER)).waste

    def own_cuts(rank: int) -> CutSet:
        parts = halves(data).values() if way == "Mix of Shards" else [range(len(lengths))]
        cuts = [CutSet.from_cuts(peers.cuts_for(lengths, part[rank::RANKS])) for part in parts]
        return CutSet.mux(*cuts, weights=[len(part) for part in parts], seed=rank) if len(cuts) > 1 else cuts[0]

    samplers = (
        peers.lhotse_sampler(own_cuts(rank), budget, buckets, 1, 0, 0, buffer_size=BUFFER) for rank in range(RANKS)
    )
    return peers.outcome(lengths, [peers.lhotse_indices(sampler) for sampler in samplers]).waste


def waste(sets: list[LengthSet]) -> None:
    heading(
        f"Streams, {RANKS} ranks, buffers of {BUFFER:,}", "Data", "Set", "Waste", "Lhotse's", "Ratio", "Peak / budget"
    )
    ranks = on_ranks(RANKS, _own_batches, sets)
    for data in sets:
        theirs = {}
        for way in ("sharded=False", "sharded=True", "Shards", "Mix of Shards"):
            found = peers.outcome(data.lengths, [own[way, data.name] for own in ranks])
            their_way = "sharded=True" if way == "Shards" else way
            if their_way not in theirs:
                theirs[their_way] = min(
                    lhotse_waste(data, their_way, buckets) for buckets in (5, *peers.LHOTSE_BUCKETS)
                )
            peer = theirs[their_way]
            row(
                way,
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
    for count in (10**5, 10**6):
        stream = itertools.islice(itertools.cycle(lengths[:50_000].tolist()), count)
        loader = StreamBucketLoader(stream, length=int, sharded=True, collate_fn=len, **common)
        row(f"{count:,}", f"{peak_bytes(loader.__iter__) / 1e6:.1f}")


def run(sets: list[LengthSet]) -> None:
    waste([data for data in sets if data.lengths.ndim == 1])
    speed()
