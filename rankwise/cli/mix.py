"""`rankwise plan` for files that are the sources of a mix."""

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np

from rankwise.lengths.manifests import Manifest
from rankwise.planning import EpochPlan, PlanOptions
from rankwise.planning.arrays import Ints
from rankwise.planning.checks import check_lengths
from rankwise.planning.cost import both_sides
from rankwise.sources.mix import Mix
from rankwise.sources.mixed.planner import MixPlanner, usable_examples
from rankwise.sources.mixed.quotas import quotas_of


def mix_of(arguments: argparse.Namespace, manifests: Sequence[Manifest]) -> Mix | None:
    """The mix that the arguments describe, with each file as a source, or None if they describe none."""
    weights, temperature = arguments.weights, arguments.temperature
    if weights is None and temperature is None and arguments.share_of is None and arguments.epoch_size is None:
        return None
    if weights is not None and len(weights) != len(manifests):
        raise ValueError(f"--weights has {len(weights)} for {len(manifests)} files. Give one for each, in their order.")
    if arguments.bucket_repeats:
        raise ValueError("--bucket-repeats would change the shares of the mix. Leave one of the two out.")
    # Numbered, as a file may be named twice.
    lengths = {f"{number}: {manifest.path}": manifest.lengths for number, manifest in enumerate(manifests, 1)}
    return Mix(
        lengths,
        lengths=lengths,
        weights=None if weights is None else dict(zip(lengths, weights, strict=True)),
        temperature=temperature,
        share_of=arguments.share_of or "examples",
        epoch_size=arguments.epoch_size,
    )


def first_epoch(mix: Mix, groups: Ints | None, options: PlanOptions, ranks: int, seed: int) -> tuple[EpochPlan, int]:
    """The plan of the mix's first epoch, and its accumulation."""
    assert mix.lengths is not None
    check_lengths(mix.lengths, options)
    quotas = quotas_of(mix, usable_examples(mix.lengths, options))
    planner = MixPlanner(quotas, mix.lengths, options, ranks, groups=groups)
    seen = planner.seen_before(seed, epoch=0)
    draws = planner.draw(seen, seed, epoch=0)
    plan = planner.plan(draws, seen, seed, epoch=0, sources=list(mix.spans.values()))
    return plan.batches, plan.accumulation


def mix_summary(mix: Mix, plan: EpochPlan) -> list[dict[str, Any]]:
    """What the epoch takes from each file."""
    assert mix.lengths is not None
    draws = np.bincount(plan.members[plan.bounds[plan.fillers] :], minlength=len(mix))
    lengths = draws * both_sides(mix.lengths)
    return [
        {
            "examples": int(draws[span].sum()),
            "share_of_examples": float(draws[span].sum() / draws.sum()),
            "share_of_length": float(lengths[span].sum() / (lengths.sum() or 1)),
            "passes": float(draws[span].mean()),
        }
        for span in mix.spans.values()
    ]
