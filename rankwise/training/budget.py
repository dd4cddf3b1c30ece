"""Finds the largest budget that fits in memory."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from rankwise.distributed.collectives import gather_objects
from rankwise.loading.bucket_loader import BucketLoader
from rankwise.planning import Planner
from rankwise.planning.cost import example_costs, over_budget, padded_lengths
from rankwise.sources.batch_maker import BatchRequest
from rankwise.sources.indexed import IndexedSource
from rankwise.training.predictions import portable


def find_max_tokens(
    loader: BucketLoader,
    step: Callable[[Any], Any],
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    margin: float = 0.1,
) -> int:
    """The largest `max_tokens` whose worst batches `step` survives on every rank, less `margin`.

    The search starts at the loader's own budget. `step(batch)` runs forward, backward and the optimizer with no
    collective, so call this before wrapping the model. Every rank must call. Weights, buffers, gradients, the
    optimizer and torch's random streams are left as they were.
    """
    assert isinstance(loader.source, IndexedSource)
    lengths, options = loader.source.lengths, loader.source.options
    if isinstance(options.max_tokens, tuple) or not 0 <= margin < 1:
        raise ValueError(
            f"The search needs one budget and a margin from 0 to below 1, not max_tokens={options.max_tokens} and "
            f"margin={margin}. Search with one budget for both sides."
        )
    make = loader.source.batch_maker(loader.collate_fn, skip=loader.skipped.share > 0)
    costs = example_costs(padded_lengths(lengths, options), options)
    longest = costs.max() if options.oversize == "error" else costs[~over_budget(lengths, options)].max(initial=1)
    least = math.ceil(longest) * getattr(options.buckets, "batch_multiple", 1) or 1
    most = least * min(len(lengths), options.max_batch_size or len(lengths))

    proven = 0

    def fits(budget: int) -> bool:
        nonlocal proven
        batches, cost = Planner(
            lengths, replace(options, max_tokens=budget), loader.membership.ranks()[0]
        ).worst_batches()
        try:
            # Twice, as the first step makes the optimizer's state and only later ones hold it throughout.
            for indices, shape in batches * 2:
                step(make[BatchRequest(indices, shape, seed_key=(), epoch=None)].batch)
        except (RuntimeError, MemoryError) as error:
            if not _out_of_memory(error):
                raise
        else:
            # Evening out may leave every batch below the budget, and only what ran is known to fit.
            proven = max(proven, least, math.ceil(cost))
            return True
        model.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        return False

    good, bad, budget = 0, most + 1, min(max(int(options.max_tokens), least), most)  # type: ignore[arg-type]
    with _restoring(model, optimizer):
        while good < most and bad > least and bad - good > max(1, good // 50):
            good, bad = (budget, bad) if fits(budget) else (good, budget)
            budget = max(least, min((good + bad) // 2, 2 * good or bad))
    found = gather_objects(proven)
    if not min(found):
        raise MemoryError(
            f"On rank {found.index(0)} even max_tokens={least}, which the longest example needs, runs out of "
            "memory. Shorten or drop the longest examples, or shrink the model."
        )
    return max(least, int(min(found) * (1 - margin)))


def _out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or any(sign in str(error) for sign in signs)


@contextmanager
def _restoring(model: torch.nn.Module, optimizer: torch.optim.Optimizer | None) -> Iterator[None]:
    """The copies wait on the CPU, so that they take none of the memory being measured."""
    tensors = [*model.parameters(), *model.buffers()]
    values, gradients = portable(tensors), portable([tensor.grad for tensor in tensors])
    state = None if optimizer is None else portable(optimizer.state_dict())
    model.zero_grad()
    try:
        with torch.random.fork_rng(list({t.device.index for t in tensors if t.is_cuda})):
            yield
    finally:
        with torch.no_grad():
            for tensor, value, gradient in zip([*model.parameters(), *model.buffers()], values, gradients, strict=True):
                tensor.copy_(value)
                tensor.grad = None if gradient is None else gradient.to(tensor.device)
        if optimizer is not None and state is not None:
            optimizer.load_state_dict(state)
