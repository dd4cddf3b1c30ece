"""Finds the largest budget that fits in memory."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from rankwise.distributed.collectives import gather_objects
from rankwise.loading.bucket_loader import BucketLoader
from rankwise.planning import Planner, PlanOptions
from rankwise.planning.arrays import Floats, Ints
from rankwise.planning.cost import budgeted_costs, example_memory, over_budget, padded_lengths, stock_budget
from rankwise.planning.parts import LARGEST_SIZE
from rankwise.planning.planner import WorstBatches
from rankwise.training.restoring import after_training
from rankwise.training.trials import indexed_source, trial_batch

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

    The result is in the unit of the loader's `cost` or lengths, and in examples if it has no lengths. It holds for
    each of the loader's `groups`, and leaves room for the gradients that accumulation keeps. The model, the optimizer
    and the random streams are left as they were.

    Every rank must call, and all get the same value. Ranks may run out of memory at different budgets, so `step`
    must hold no collective: call this before wrapping the model.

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
    if not isinstance(options.max_tokens, float | None) or not 0 <= margin < 1:
        raise ValueError(
            f"The search needs one budget and a margin from 0 to below 1, not max_tokens={options.max_tokens} and "
            f"margin={margin}. Search with one budget for both sides."
        )
    least, most = _budget_range(lengths, options)
    first = math.ceil(options.max_tokens or stock_budget(lengths, options))
    replicas = loader.membership.ranks()[0]
    with after_training(model, optimizer), _keeping_gradients(step, model) as accumulating_step:
        trials = _Trials(loader, options, accumulating_step, model)
        of_all = partial(source.worst_batches, replicas=replicas)
        _search(partial(trials.fit, of_all), first=first, least=least, most=most)
        largest = trials.largest_cost and max(least, trials.largest_cost)
        # A group may run modules that the others skip, or hold larger examples than its lengths say.
        for members in [] if source.groups is None else _members_of(source.groups.numbers):
            if largest:
                of_group = partial(_worst_among, members, lengths)
                largest = _search(partial(trials.fit, of_group), first=largest, least=least, most=largest)
    by_rank = gather_objects(largest)
    if 0 in by_rank:
        raise MemoryError(
            f"On rank {by_rank.index(0)} even max_tokens={least}, which the longest example needs, runs out of "
            "memory. Shorten or drop the longest examples, or shrink the model."
        )
    return max(least, int(min(by_rank) * (1 - margin)))


class _Trials:
    """Runs the step on the batches that a budget would give."""

    def __init__(
        self, loader: BucketLoader[Any], options: PlanOptions, step: Callable[[Any], Any], model: torch.nn.Module
    ) -> None:
        self.largest_cost = 0  # the planner may leave every batch below the budget, and only what ran is known to fit
        self._loader = loader
        self._options = options
        self._step = step
        self._model = model

    def fit(self, worst_under: Callable[[PlanOptions], WorstBatches], budget: int) -> bool:
        """Whether the step survives the worst batches under this budget."""
        options = replace(self._options, max_tokens=budget)
        batches, top_cost = worst_under(options)
        try:
            # Twice, as the first step makes the optimizer's state and only later ones hold it throughout.
            for indices, shape in batches * 2:
                self._step(trial_batch(self._loader, options, indices, shape))
        except (RuntimeError, MemoryError) as error:
            if not _is_out_of_memory(error):
                raise
        else:
            self.largest_cost = max(self.largest_cost, min(math.ceil(top_cost), budget), 1)
            return True
        # Not in the except block, whose traceback still holds the failed step's tensors.
        self._model.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        return False


@contextmanager
def _keeping_gradients(step: Callable[[Any], Any], model: torch.nn.Module) -> Iterator[Callable[[Any], None]]:
    """The step as it runs under accumulation, where the gradients of earlier batches stay in memory."""
    trained: dict[torch.Tensor, None] = {}  # the parameters that have had a dense gradient
    held: dict[torch.Tensor, torch.Tensor] = {}  # in case the step begins with `zero_grad`

    def note_gradient(parameter: torch.Tensor) -> None:
        held.pop(parameter, None)
        if parameter.grad is not None and not parameter.grad.is_sparse:
            trained[parameter] = None

    def accumulating_step(batch: Any) -> None:
        try:
            for parameter in trained:
                if parameter.grad is None:
                    held[parameter] = parameter.grad = torch.zeros_like(parameter)
            step(batch)
        finally:
            held.clear()

    with ExitStack() as hooks:
        for parameter in model.parameters():
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(note_gradient))
        yield accumulating_step


def _members_of(groups: Ints) -> list[Ints]:
    by_group = np.argsort(groups, kind="stable")
    return np.split(by_group, np.flatnonzero(np.diff(groups[by_group])) + 1)


def _worst_among(members: Ints, lengths: Floats, options: PlanOptions) -> WorstBatches:
    if options.oversize == "drop":
        members = members[~over_budget(lengths[members], options)]
    batches, top_cost = Planner(lengths[members], replace(options, epoch_batches=None), replicas=1).worst_batches()
    return [(members[places].tolist(), shape) for places, shape in batches], top_cost


def _budget_range(lengths: Floats, options: PlanOptions) -> tuple[int, int]:
    """The budget that the longest example needs, and the one past which no batch can grow."""
    if options.oversize != "error":
        lengths = lengths[~over_budget(lengths, options)]
    lengths = padded_lengths(lengths, options)
    fewest_rows = getattr(options.buckets, "batch_multiple", 1)
    least = example_memory(lengths, options).max(initial=1) * fewest_rows
    if options.has_full_batches:
        least = stock_budget(lengths, options)
    most_rows = options.max_batch_size or (LARGEST_SIZE * options.batch_size if options.batch_size else len(lengths))
    longest = lengths.max(axis=0, keepdims=True, initial=0)  # a batch is padded to the longest of each side
    most = max(least, float(budgeted_costs(longest, options)[0]) * min(most_rows, len(lengths)))
    return math.ceil(least), math.ceil(most)


def _search(fits: Callable[[int], bool], *, first: int, least: int, most: int) -> int:
    """The largest budget that fitted, or 0. It doubles the budget until one does not fit, and then bisects."""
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
            return largest_fit
        middle = (largest_fit + smallest_failure) // 2
        budget = min(middle, 2 * largest_fit) if largest_fit else max(middle, least)


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        return True
    return any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES)
