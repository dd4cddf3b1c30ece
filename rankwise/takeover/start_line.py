"""The line that says what a takeover kept, and what it saves."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from rankwise.planning import FixedShapes, Planner
from rankwise.planning.arrays import Floats, Ints, divide_up
from rankwise.planning.cost import both_sides
from rankwise.sources.mix import Mix
from rankwise.takeover.collator import Padding
from rankwise.takeover.steps import Takeover

_MOST_EXAMPLES = 200_000  # that are planned to tell the padding


def start_line(takeover: Takeover) -> str:
    """Call it once the loader knows its ranks and accumulation. No communication."""
    loader, stock = takeover.loader, takeover.stock
    replicas = loader.membership.ranks()[0]
    ranks = "" if replicas == 1 else f" on each of {replicas} ranks"
    if stock is None:
        sentences = ["step_tokens sizes the optimizer steps, in place of the DataLoader's batch size."]
    elif stock.batches is None:
        sentences = [f"kept batches{ranks} at a mean of {stock.batch_size} examples, now of like length."]
    else:
        sentences = [_steps_kept(takeover, stock.batches, ranks)]
        if _pads_to_longest(takeover):
            before, after = _padding_shares(takeover, stock.batch_size)
            sentences += [f"Padding goes from {before:.0%} to {after:.0%}."] if before or after else []
    return " ".join(["rankwise:", *sentences, *takeover.notes])


def _steps_kept(takeover: Takeover, stock_batches: int, ranks: str) -> str:
    loader = takeover.loader
    steps, batches = loader.steps_per_epoch, len(loader)
    stock_steps = divide_up(stock_batches, loader.state.sizing.planned_accumulation)
    is_resumed = loader.state.sizing.saved is not None  # the steps are then the checkpoint's, as the loader says
    if steps != stock_steps and not is_resumed:
        return (
            f"an epoch has {steps:,} optimizer steps in place of {stock_steps:,}, as no example is dropped and no "
            "batch may grow."
        )
    data = loader.source.dataset
    examples = (data.epoch_size if isinstance(data, Mix) else None) or len(data)
    mean_size = round(examples / batches / loader.membership.ranks()[0], 1)
    kept = (
        f"kept {steps:,} optimizer steps an epoch, in {batches:,} batches{ranks}, "
        f"with a mean of {mean_size:g} examples."
    )
    if batches == stock_batches or is_resumed:
        return kept
    return f"{kept} In {stock_batches:,} batches they would pass the limit on memory."


def _pads_to_longest(takeover: Takeover) -> bool:
    options = takeover.loader.source.options
    assert options is not None
    return takeover.padding.follows_lengths and not (options.packed or isinstance(options.buckets, FixedShapes))


def _sample_of_epoch(source: Any) -> Ints:
    """The indices of an epoch's examples, or of enough of them. For a mix they are a draw by its weights."""
    generator, mix = np.random.default_rng(0), source.dataset
    if not isinstance(mix, Mix):
        return generator.choice(len(source.lengths), min(len(source.lengths), _MOST_EXAMPLES), replace=False)
    chances = np.ones(len(mix))
    for name, share in mix.shares().items():
        own = chances[mix.spans[name]]
        own *= mix.example_weights(name)
        own *= share / (own.sum() or 1)
    return generator.choice(len(mix), min(mix.epoch_size or len(mix), _MOST_EXAMPLES), p=chances)


def _padding_shares(takeover: Takeover, batch_size: int) -> tuple[float, float]:
    """The share of padding in random batches of this size, and in ours."""
    loader, source = takeover.loader, cast(Any, takeover.loader.source)
    sample = _sample_of_epoch(source)
    lengths, options = source.lengths[sample], source.options
    if len(sample) == _MOST_EXAMPLES:
        options = replace(options, epoch_batches=None)
    planner = Planner(
        lengths,
        options,
        loader.membership.ranks()[0],
        accumulation=loader.state.sizing.planned_accumulation,
        groups=None if source.groups is None else source.groups.numbers[sample],
    )
    plan = planner.plan(loader.membership.known_seed or 0, loader.epoch)
    stock_bounds = np.minimum(np.arange(divide_up(len(lengths), batch_size) + 1) * batch_size, len(lengths))
    return (
        _padding_share(lengths, stock_bounds, takeover.padding),
        _padding_share(lengths[plan.members], plan.bounds, takeover.padding),
    )


def _padding_share(lengths: Floats, bounds: Ints, padding: Padding) -> float:
    rows = padding.padded_length(both_sides(np.maximum.reduceat(lengths, bounds[:-1])))
    return 1 - float(lengths.sum()) / (float(rows @ np.diff(bounds)) or 1)
