"""Packed batches, ours beside TRL's best-fit packing."""

import math

import numpy as np

from benchmarks import peers
from benchmarks.length_sets import LengthSet
from benchmarks.tables import heading, row


def best_fit(lengths: np.ndarray, budget: int, ranks: int, epoch: int) -> peers.Shares:
    """TRL packs once, a thousand examples at a time; the packs are then shuffled and dealt."""
    import datasets
    from trl import pack_dataset

    datasets.disable_progress_bars()
    table = datasets.Dataset.from_dict({"input_ids": [np.full(int(n), i, np.int32) for i, n in enumerate(lengths)]})
    packs = [np.unique(pack).tolist() for pack in pack_dataset(table, budget).with_format("numpy")["input_ids"]]
    return peers.deal([packs[index] for index in np.random.default_rng(epoch).permutation(len(packs))], ranks)


def run(sets: list[LengthSet]) -> None:
    heading(
        "Packed batches, 8 ranks", "Set", "Budget", "Floor", "Packer", "Steps", "Waste", "Skew", "Mates again", "Lost"
    )
    for name, lengths, budget in sets:
        if lengths.ndim == 2:
            continue
        budget *= 2 if name == "openchat" else 1  # the budget that multipack reports on
        packers = {"rankwise": lambda *job: peers.ours(*job, packed=True)}
        if (lengths % 1 == 0).all():
            packers["TRL"] = best_fit
        for packer, pack in packers.items():
            found, later = (
                peers.outcome(lengths, pack(lengths, int(budget), 8, epoch), packed=True) for epoch in (0, 1)
            )
            job = (
                (name, f"{budget:,.0f}", math.ceil(lengths.sum() / (8 * budget))) if packer == "rankwise" else ("",) * 3
            )
            row(
                *job,
                packer,
                found.steps,
                f"{found.waste:.3%}",
                f"{found.skew:.3f}",
                f"{found.mates(later)[0]:.1%}",
                found.lost,
            )
