"""The samplers that the benchmarks of learning compare, all set to take an epoch in the same number of steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, Literal

import numpy as np

from benchmarks import peers
from rankwise.planning import Planner, PlanOptions, as_lengths

_LHOTSE_BUCKETS = (10, 30, 50, 100)
_BUDGET_TRIALS = 8

Step = list[list[int]]  # each rank's batch
Settings = dict[str, Any]
# A step's summed loss is divided by the count of a mean step, as in rankwise, or by its own, as in stock trainers.
Divisor = Literal["constant", "own count"]


@dataclass
class Sampler:
    """`steps(seed)` gives an epoch's optimizer steps."""

    steps: Callable[[int], list[Step]]
    divisor: Divisor
    settings: Settings


def examples_in(steps: Sequence[Step]) -> list[int]:
    return [index for step in steps for batch in step for index in batch]


def costs(lengths: np.ndarray, quadratic_length: float | None) -> np.ndarray:
    return lengths + lengths**2 / (quadratic_length or np.inf)


def cut_by_cost(examples: Sequence[int], example_costs: np.ndarray, batches: int) -> Step:
    """Sorts the examples, and cuts them into so many batches that the costliest is as cheap as it can be."""
    longest_first = sorted(examples, key=lambda index: -example_costs[index])

    def cut(limit: float) -> Step:
        step, start = [], 0
        while start < len(longest_first):
            step.append(longest_first[start : start + int(limit / example_costs[longest_first[start]])])
            start += len(step[-1])
        return step

    low = example_costs[longest_first[0]]
    high = low * (len(examples) + 1)
    while high - low > 1:
        middle = (low + high) / 2
        low, high = (low, middle) if len(cut(middle)) <= batches else (middle, high)
    step = cut(high)
    while len(step) < min(batches, len(examples)):  # no rank may go without
        step.remove(largest := max(step, key=len))
        step += [largest[: len(largest) // 2], largest[len(largest) // 2 :]]
    return step


@dataclass
class Samplers:
    """Makes the samplers for one job. The examples must fill a whole number of its steps."""

    lengths: np.ndarray
    ranks: int
    batch_size: int

    def stock(self) -> Sampler:
        """Random batches of one size."""

        def steps(seed: int) -> list[Step]:
            order = np.random.default_rng(seed).permutation(len(self.lengths))
            return order.reshape(-1, self.ranks, self.batch_size).tolist()

        return Sampler(steps, "own count", {"batch_size": self.batch_size})

    def cut_by_length(self, quadratic_length: float | None) -> Sampler:
        """The stock loader's steps, each sorted and cut anew for the ranks."""
        example_costs = costs(self.lengths, quadratic_length)

        def steps(seed: int) -> list[Step]:
            return [cut_by_cost(examples_in([step]), example_costs, self.ranks) for step in self.stock().steps(seed)]

        return Sampler(steps, "own count", {"quadratic_length": quadratic_length})

    def ours(self, rates_by_seed: Sequence[Any] | None = None, **options: Any) -> Sampler:
        """With `rates_by_seed`, the steps that follow once `quadratic_length="auto"` has measured those rates."""
        settings = {"batch_size": self.batch_size, **options}
        if rates_by_seed is not None:
            settings["quadratic_length"] = "auto"

        def steps(seed: int) -> list[Step]:
            measured = None if rates_by_seed is None else rates_by_seed[seed]
            planner = Planner(as_lengths(self.lengths), PlanOptions(**settings, measured_time=measured), self.ranks)
            plan = planner.plan(seed, epoch=0)
            return [[plan.batch(batch).tolist() for batch in row] for row in plan.table]

        return Sampler(steps, "constant", settings)

    def lhotse(self, settings: Settings) -> Sampler:
        """Its `DynamicBucketingSampler`, with settings from `lhotse_settings` or `best_lhotse_settings`."""
        return Sampler(partial(self._lhotse_steps, settings), "own count", settings)

    def lhotse_settings(self, num_buckets: int = 10, **options: Any) -> Settings:
        """These settings, with the `max_duration` whose steps come closest to the stock loader's in tokens."""
        example_costs = costs(self.lengths, options.get("quadratic_duration"))
        budget = example_costs.mean() * self.batch_size
        too_small, too_large, tried = 0, np.inf, []
        for _ in range(_BUDGET_TRIALS):
            budget = int(max(budget, example_costs.max() + 1))
            settings = {"max_duration": budget, "num_buckets": num_buckets, **options}
            # With independent buckets an epoch ends before some buckets' last batches, so steps alone would mislead.
            steps = self._lhotse_steps(settings, seed=0)
            tokens_a_batch = self.lengths[examples_in(steps)].sum() / len(steps) / self.ranks
            fill = tokens_a_batch / self.lengths.mean() / self.batch_size
            tried.append((abs(fill - 1), settings))
            if abs(fill - 1) < 0.5 / len(steps):
                break
            too_small, too_large = (budget, too_large) if fill < 1 else (too_small, budget)
            # The fill jumps where one more of the longest examples fits, so scaling alone could swing for ever.
            is_bracketed = too_small > 0 and too_large < np.inf
            budget = (too_small + too_large) / 2 if is_bracketed else budget / fill
        return min(tried, key=lambda trial: trial[0])[1]

    def best_lhotse_settings(self, quadratic_length: float | None, **options: Any) -> Settings:
        """The number of buckets, with or without the measured `quadratic_duration`, whose slowest ranks cost least."""
        example_costs = costs(self.lengths, quadratic_length)

        def cost_of_a_token(settings: Settings) -> float:
            steps = self._lhotse_steps(settings, seed=0)
            paid = sum(max(len(batch) * example_costs[batch].max() for batch in step) for step in steps)
            return paid / self.lengths[examples_in(steps)].sum()

        choices = product(_LHOTSE_BUCKETS, dict.fromkeys([None, quadratic_length]))
        candidates = [self.lhotse_settings(buckets, quadratic_duration=value, **options) for buckets, value in choices]
        return min(candidates, key=cost_of_a_token)

    def _lhotse_steps(self, settings: Settings, seed: int) -> list[Step]:
        options = dict(settings)
        budget, buckets = options.pop("max_duration"), options.pop("num_buckets")
        steps = list(zip(*peers.lhotse(self.lengths, budget, self.ranks, seed, buckets, **options), strict=True))
        # Synced buckets come in one order whatever the seed. A mean over seeds must not keep that order's luck.
        # The last quarter stays, as its small steps of leftovers would do more harm at a higher learning rate.
        order = np.arange(len(steps))
        np.random.default_rng(seed).shuffle(order[: len(steps) * 3 // 4])
        return [list(steps[place]) for place in order]
