"""Finds the largest budget that fits in memory."""

import gc
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from rankwise.distributed.collectives import gather_objects
from rankwise.loading.bucket_loader import BucketLoader
from rankwise.planning import PlanOptions
from rankwise.planning.arrays import Floats
from rankwise.planning.cost import example_costs, over_budget, padded_lengths
from rankwise.training.trials import indexed_source, restoring, trial_batch

_PRECISION = 0.02  # the search ends once the limit is known to within this share
_OUT_OF_MEMORY_MESSAGES = ("out of memory", "can't allocate memory", "ALLOC_FAILED")


def find_max_tokens(
    loader: BucketLoader[Any],
    step: Callable[[Any], Any],
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    margin: float = 0.1,
) -> int:
    """Finds the largest `max_tokens` whose worst batches your training step survives on every rank.

    Every rank must call, and all get the same value. Ranks may run out of memory at different budgets, so `step`
    must hold no collective: call this before wrapping the model. Weights, buffers, gradients, the optimizer and
    torch's random streams are left as they were.

    Args:
        loader: Gives the data, `collate_fn` and options, and the budget that the search starts at. It is not changed.
        step: Takes a batch as the loader yields it, and runs forward, backward and the optimizer.
        model: The model that `step` trains.
        optimizer: The optimizer that `step` uses, if any.
        margin: The share by which the result stays below the largest budget that fitted.

    Raises:
        MemoryError: If on some rank even the longest example alone does not fit.

    Example:
        >>> def step(batch):
        ...     model(batch).backward()
        ...     optimizer.step()
        ...     optimizer.zero_grad()
        >>> find_max_tokens(loader, step, model, optimizer)
        14745
    """
    source = indexed_source(loader, caller="find_max_tokens")
    lengths, options = source.lengths, source.options
    if not isinstance(options.max_tokens, float) or not 0 <= margin < 1:
        raise ValueError(
            f"The search needs one budget and a margin from 0 to below 1, not max_tokens={options.max_tokens} and "
            f"margin={margin}. Search with one budget for both sides."
        )
    replicas = loader.membership.ranks()[0]
    least, most = _budget_range(lengths, options)
    survived = [0]  # the costliest batch of each budget that fitted

    def fits(budget: int) -> bool:
        trial_options = replace(options, max_tokens=budget)
        batches, top_cost = source.worst_batches(trial_options, replicas)
        try:
            # Twice, as the first step makes the optimizer's state and only later ones hold it throughout.
            for indices, shape in batches * 2:
                step(trial_batch(loader, trial_options, indices, shape))
        except (RuntimeError, MemoryError) as error:
            if not _is_out_of_memory(error):
                raise
        else:
            # The planner may leave every batch below the budget, and only what ran is known to fit.
            survived.append(max(least, math.ceil(top_cost)))
            return True
        # Not in the except block, whose traceback still holds the failed step's tensors.
        model.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        return False

    with restoring(model, optimizer):
        _search(fits, first=int(options.max_tokens), least=least, most=most)
    by_rank = gather_objects(max(survived))
    if 0 in by_rank:
        raise MemoryError(
            f"On rank {by_rank.index(0)} even max_tokens={least}, which the longest example needs, runs out of "
            "memory. Shorten or drop the longest examples, or shrink the model."
        )
    return max(least, int(min(by_rank) * (1 - margin)))


def _budget_range(lengths: Floats, options: PlanOptions) -> tuple[int, int]:
    """The budget that the longest example needs, and the one past which no batch can grow."""
    costs = example_costs(padded_lengths(lengths, options), options)
    if options.oversize != "error":
        costs = costs[~over_budget(lengths, options)]
    fewest_rows = getattr(options.buckets, "batch_multiple", 1)
    least = math.ceil(costs.max(initial=1)) * fewest_rows
    most_rows = min(len(lengths), options.max_batch_size or len(lengths))
    return least, least * most_rows


def _search(fits: Callable[[int], bool], *, first: int, least: int, most: int) -> None:
    """Doubles the budget until one does not fit, and then bisects."""
    largest_fit = 0
    smallest_failure = most + 1
    budget = min(max(first, least), most)
    while True:
        if fits(budget):
            largest_fit = budget
        else:
            smallest_failure = budget
        is_close = smallest_failure - largest_fit <= max(1, largest_fit * _PRECISION)
        if is_close or smallest_failure == least:
            return
        middle = (largest_fit + smallest_failure) // 2
        budget = min(middle, 2 * largest_fit) if largest_fit else max(middle, least)


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        return True
    return any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES)
