"""The samplers of the `learning` benchmark, each set to give the same number of tokens a step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, Literal

import numpy as np

from benchmarks import peers
from rankwise import BucketLoader

RANKS = 8
_LHOTSE_BUCKETS = (10, 30, 50, 100)
_BUDGET_TRIALS = 8

Step = list[list[list[int]]]  # for each rank, the batches that it accumulates
Weighting = Literal["step's count", "TokenMeanLoss"]


@dataclass
class Sampler:
    """`steps(seed, epoch)` gives an epoch's optimizer steps. Ours also has the options of its loader."""

    steps: Callable[[int, int], list[Step]]
    weighting: Weighting
    settings: dict[str, Any]


def costs(lengths: np.ndarray, quadratic_length: float | None) -> np.ndarray:
    return lengths + lengths**2 / (quadratic_length or np.inf)


def examples_in(steps: list[Step]) -> list[int]:
    return [index for step in steps for rank in step for batch in rank for index in batch]


def _steps_of(shares: peers.Shares) -> list[Step]:
    return [[[batch] for batch in row] for row in zip(*shares, strict=True)]


def _budget_for(steps: int, steps_at: Callable[[float], int], example_costs: np.ndarray) -> int:
    """The budget under which an epoch comes closest to this many steps."""
    budget = example_costs.sum() / steps / RANKS
    too_small, too_large, misses = 0, np.inf, {}
    for _ in range(_BUDGET_TRIALS):
        budget = int(max(budget, example_costs.max() + 1))
        found = steps_at(budget)
        misses[budget] = abs(found - steps)
        if found == steps:
            break
        too_small, too_large = (budget, too_large) if found > steps else (too_small, budget)
        # The count jumps where one more of the longest examples fits, so scaling alone could swing for ever.
        is_bracketed = too_small > 0 and too_large < np.inf
        budget = (too_small + too_large) / 2 if is_bracketed else budget * found / steps
    return min(misses, key=misses.get)


def _random_examples(count: int, steps: int, seed: int, epoch: int) -> list[np.ndarray]:
    return np.array_split(np.random.default_rng([seed, epoch]).permutation(count), steps)


def stock(count: int, steps: int, batch_size: int | None) -> Sampler:
    """Random examples dealt to the ranks in turn. A rank accumulates batches of this size, or takes one batch."""

    def split(share: list[int]) -> list[list[int]]:
        size = batch_size or len(share)
        return [share[start : start + size] for start in range(0, len(share), size)]

    def steps_of(seed: int, epoch: int) -> list[Step]:
        chosen = _random_examples(count, steps, seed, epoch)
        return [[split(examples[rank::RANKS].tolist()) for rank in range(RANKS)] for examples in chosen]

    return Sampler(steps_of, "step's count", {"batch_size": batch_size or round(count / steps / RANKS)})


def cut_by_length(lengths: np.ndarray, steps: int, quadratic_length: float | None) -> Sampler:
    """The stock loader's steps, each sorted and cut so that its costliest batch is as cheap as it can be."""
    example_costs = costs(lengths, quadratic_length)

    def cut(longest_first: np.ndarray, limit: float) -> list[list[int]]:
        batches = []
        while len(longest_first):
            size = int(limit // example_costs[longest_first[0]])
            batches.append(longest_first[:size].tolist())
            longest_first = longest_first[size:]
        return batches

    def best_cut(examples: np.ndarray) -> Step:
        longest_first = examples[np.argsort(-lengths[examples], kind="stable")]
        low = example_costs[longest_first[0]]
        high = low * len(examples)
        while high - low > 1:
            middle = (low + high) / 2
            low, high = (low, middle) if len(cut(longest_first, middle)) <= RANKS else (middle, high)
        return [[batch] for batch in cut(longest_first, high)]

    def steps_of(seed: int, epoch: int) -> list[Step]:
        return [best_cut(examples) for examples in _random_examples(len(lengths), steps, seed, epoch)]

    return Sampler(steps_of, "step's count", {"quadratic_length": quadratic_length})


def _lhotse_steps(lengths: np.ndarray, settings: dict[str, Any], seed: int, epoch: int) -> list[Step]:
    options = dict(settings)
    budget, buckets = options.pop("max_duration"), options.pop("num_buckets")
    return _steps_of(peers.lhotse(lengths, budget, RANKS, 100 * seed + epoch, buckets, **options))


def best_lhotse_settings(
    lengths: np.ndarray, steps: int, quadratic_length: float | None, *, sync: bool
) -> dict[str, Any]:
    """The number of buckets, with or without the measured `quadratic_duration`, whose slowest ranks cost least."""
    example_costs = costs(lengths, quadratic_length)
    candidates = []
    for buckets, quadratic in product(_LHOTSE_BUCKETS, dict.fromkeys([None, quadratic_length])):
        settings = {"num_buckets": buckets, "quadratic_duration": quadratic, "sync_buckets": sync}

        def epoch_at(budget: float, settings: dict[str, Any] = settings) -> list[Step]:
            return _lhotse_steps(lengths, {**settings, "max_duration": budget}, 0, 0)

        def steps_for_all_tokens(budget: float) -> int:
            # With independent buckets, Lhotse ends an epoch before some buckets' last partial batches.
            epoch = epoch_at(budget)
            return round(len(epoch) * lengths.sum() / lengths[examples_in(epoch)].sum())

        budget = _budget_for(steps, steps_for_all_tokens, costs(lengths, quadratic))
        epoch = epoch_at(budget)
        paid = sum(max(len(batch) * example_costs[batch].max() for (batch,) in step) for step in epoch)
        paid_a_token = paid / lengths[examples_in(epoch)].sum()
        candidates.append((paid_a_token, {**settings, "max_duration": budget}))
    return min(candidates, key=lambda candidate: candidate[0])[1]


def lhotse(lengths: np.ndarray, settings: dict[str, Any]) -> Sampler:
    return Sampler(partial(_lhotse_steps, lengths, settings), "step's count", settings)


def our_loaders(dataset: Any, lengths: np.ndarray, seed: int, **options: Any) -> list[BucketLoader]:
    """One loader for each rank."""
    return [
        BucketLoader(dataset, lengths, num_replicas=RANKS, rank=rank, seed=seed, **options) for rank in range(RANKS)
    ]


def ours(lengths: np.ndarray, steps: int, **options: Any) -> Sampler:
    indices = range(len(lengths))

    def steps_at(budget: float) -> int:
        return len(our_loaders(indices, lengths, 0, max_tokens=budget, **options)[0])

    settings = {"max_tokens": _budget_for(steps, steps_at, costs(lengths, options.get("quadratic_length"))), **options}

    def steps_of(seed: int, epoch: int) -> list[Step]:
        loaders = our_loaders(indices, lengths, seed, collate_fn=list, **settings)
        for loader in loaders:
            loader.set_epoch(epoch)
        return _steps_of([list(loader) for loader in loaders])

    return Sampler(steps_of, "TokenMeanLoss", settings)
