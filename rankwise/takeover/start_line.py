"""The line that says what a takeover kept, and what it saves."""

import numpy as np

from rankwise.planning import Planner
from rankwise.planning.arrays import Floats, Ints, divide_up
from rankwise.planning.cost import both_sides
from rankwise.sources.mix import Mix
from rankwise.takeover.collator import Padding
from rankwise.takeover.steps import Takeover


def start_line(takeover: Takeover) -> str:
    """Call it once the loader knows its ranks and accumulation. No communication."""
    loader, stock = takeover.loader, takeover.stock
    replicas = loader.membership.ranks()[0]
    ranks = "" if replicas == 1 else f" on each of {replicas} ranks"
    if stock is None:
        sentences = ["step_tokens sizes the optimizer steps, in place of the DataLoader's batch size."]
    elif stock.batches is None:
        sentences = [f"kept batches of {stock.batch_size} examples{ranks}, now of like length."]
    else:
        sentences = [_steps_kept(takeover, stock.batch_size, stock.batches, ranks)]
        if takeover.padding.follows_lengths and not takeover.padding.packs:
            before, after = _padding_shares(takeover, stock.batch_size)
            sentences += [f"Padding goes from {before:.0%} to {after:.0%}."] if before or after else []
    return " ".join(["rankwise:", *sentences, *takeover.notes])


def _steps_kept(takeover: Takeover, batch_size: int, stock_batches: int, ranks: str) -> str:
    loader = takeover.loader
    steps, batches = loader.steps_per_epoch, len(loader)
    stock_steps = divide_up(stock_batches, loader.sizing.planned_accumulation)
    is_resumed = loader.sizing.saved is not None  # the steps are then the checkpoint's, as the loader says
    if steps != stock_steps and not is_resumed:
        return (
            f"an epoch has {steps:,} optimizer steps in place of {stock_steps:,}, as no example is dropped and no "
            "batch may grow."
        )
    kept = f"kept {steps:,} optimizer steps an epoch, in {batches:,} batches{ranks}"
    if batches == stock_batches:
        return f"{kept}, with a mean of {batch_size} examples."
    mean_size = len(_epoch_lengths(takeover)) / batches / loader.membership.ranks()[0]
    reason = "" if is_resumed else f" In {stock_batches:,} batches they would pass the limit on memory, or max_tokens."
    return f"{kept}, with a mean of {mean_size:.1f} examples.{reason}"


def _epoch_lengths(takeover: Takeover) -> Floats:
    """The lengths of an epoch's examples. For a mix they are a draw by its weights."""
    source = takeover.loader.source
    mix = source.dataset
    if not isinstance(mix, Mix):
        return source.lengths  # type: ignore[attr-defined]
    assert mix.lengths is not None
    chances = np.ones(len(mix))
    for name, share in mix.shares().items():
        own = chances[mix.spans[name]]
        own *= 1 if mix.weights is None else mix.weights[name]
        own *= share / (own.sum() or 1)
    return np.random.default_rng(0).choice(mix.lengths, mix.epoch_size or len(mix), p=chances)


def _padding_shares(takeover: Takeover, batch_size: int) -> tuple[float, float]:
    """The share of padding in random batches of this size, and in ours."""
    loader, lengths = takeover.loader, _epoch_lengths(takeover)
    shuffled = np.random.default_rng(0).permutation(len(lengths))
    stock_bounds = np.minimum(np.arange(divide_up(len(lengths), batch_size) + 1) * batch_size, len(lengths))
    assert loader.source.options is not None
    replicas = loader.membership.ranks()[0]
    planner = Planner(lengths, loader.source.options, replicas, accumulation=loader.sizing.planned_accumulation)
    plan = planner.plan(loader.membership.known_seed or 0, loader.epoch)
    return (
        _padding_share(lengths[shuffled], stock_bounds, takeover.padding),
        _padding_share(lengths[plan.members], plan.bounds, takeover.padding),
    )


def _padding_share(lengths: Floats, bounds: Ints, padding: Padding) -> float:
    rows = padding.padded_length(both_sides(np.maximum.reduceat(lengths, bounds[:-1])))
    return 1 - float(lengths.sum()) / (float(rows @ np.diff(bounds)) or 1)
