"""Every sampler as a function from (lengths, budget, ranks, epoch) to each rank's batches."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler

from rankwise import DistributedBucketSampler
from rankwise.planning import mates_again, measure
from rankwise.planning.cost import both_sides
from rankwise.planning.measures import skew_of_steps

Shares = list[list[list[int]]]
LHOTSE_BUCKETS = (15, 30, 50, 100)


def safe_size(lengths: np.ndarray, budget: float) -> int:
    return max(1, int(budget // lengths.max()))


def deal(batches: list[list[int]], ranks: int) -> Shares:
    return [batches[rank::ranks] for rank in range(ranks)]


def ours(lengths: np.ndarray, budget: float | None, ranks: int, epoch: int, **options: object) -> Shares:
    sampler = DistributedBucketSampler(lengths, max_tokens=budget, num_replicas=ranks, rank=0, seed=0, **options)
    plan = sampler.plan(epoch)
    return [list(plan.batches(rank)) for rank in range(ranks)]


def stock(lengths: np.ndarray, budget: float, ranks: int, epoch: int) -> Shares:
    return stock_of_size(len(lengths), safe_size(lengths, budget), ranks, epoch)


def stock_of_size(examples: int, batch_size: int, ranks: int, epoch: int) -> Shares:
    samplers = (DistributedSampler(range(examples), ranks, rank, seed=epoch) for rank in range(ranks))
    return [list(BatchSampler(sampler, batch_size, False)) for sampler in samplers]


def length_grouped(lengths: np.ndarray, budget: float, ranks: int, epoch: int) -> Shares:
    """As the Trainer runs it: one order for the job, whose batches Accelerate deals in turn."""
    from transformers.trainer_pt_utils import LengthGroupedSampler

    size = safe_size(lengths, budget)
    sampler = LengthGroupedSampler(size, lengths=lengths.tolist(), generator=torch.Generator().manual_seed(epoch))
    return deal(list(BatchSampler(sampler, size, False)), ranks)


def batch_rebalance(lengths: np.ndarray, budget: float, ranks: int, epoch: int) -> Shares:
    from transformers.trainer_pt_utils import BatchRebalanceSampler

    size, values = safe_size(lengths, budget) * ranks, lengths.tolist()
    return [
        list(BatchRebalanceSampler(values, size, ranks, 1, seed=epoch, rank=rank, drop_last=False))
        for rank in range(ranks)
    ]


def plain_sort(lengths: np.ndarray, budget: float, ranks: int, epoch: int) -> Shares:
    """Sorts with random ties, cuts under the budget and shuffles the batches, as fairseq does."""
    rng = np.random.default_rng(epoch)
    order, batches = np.lexsort((rng.random(len(lengths)), -lengths)).tolist(), []
    start = 0
    while start < len(order):
        batches.append(order[start : start + int(budget // lengths[order[start]])])
        start += len(batches[-1])
    return deal([batches[index] for index in rng.permutation(len(batches))], ranks)


def cuts_for(lengths: np.ndarray, ids: range | None = None) -> Iterator:
    from lhotse import MonoCut

    return (MonoCut(str(index), 0, float(lengths[index]), 0) for index in ids or range(len(lengths)))


def lhotse_sampler(cuts: object, budget: float, buckets: int, ranks: int, rank: int, epoch: int, **options: object):
    from lhotse.dataset import DynamicBucketingSampler

    warnings.filterwarnings("ignore", module="lhotse")
    return DynamicBucketingSampler(
        cuts,
        max_duration=budget,
        num_buckets=buckets,
        world_size=ranks,
        rank=rank,
        seed=epoch,
        **{"shuffle": True, **options},
    )


def lhotse_indices(sampler: object) -> list[list[int]]:
    return [[int(cut.id.partition("_")[0]) for cut in batch] for batch in sampler]


def lhotse(lengths: np.ndarray, budget: float, ranks: int, epoch: int, buckets: int = 30, **options: object) -> Shares:
    """Each of its ranks draws the whole step and keeps one batch, so rank 0's draws give them all."""
    from lhotse import CutSet

    sampler = lhotse_sampler(CutSet.from_cuts(cuts_for(lengths)), budget, buckets, ranks, 0, epoch, **options)
    drawn, draw = [], sampler._next_batch
    sampler._next_batch = lambda: drawn.append(draw()) or drawn[-1]
    own, batches = lhotse_indices(sampler), lhotse_indices(drawn)
    if spare := len(batches) % ranks:  # it splits a short last step evenly, with repeats if it must
        last = np.concatenate(batches[-spare:])
        batches[-spare:] = [part.tolist() for part in np.array_split(np.resize(last, max(len(last), ranks)), ranks)]
    if batches[::ranks] != own:
        raise RuntimeError("This Lhotse deals batches to ranks in another way than the benchmark assumes.")
    return deal(batches, ranks)


@dataclass
class Outcome:
    waste: float
    skew: float
    steps: int
    peak: float
    lost: int
    repeated: int
    batch_of: np.ndarray
    step_of: np.ndarray

    def mates(self, later: "Outcome") -> tuple[float, float]:
        return mates_again(self.batch_of, later.batch_of), mates_again(self.step_of, later.step_of)


def outcome(lengths: np.ndarray, shares: Shares, packed: bool = False, accumulation: int = 1) -> Outcome:
    """A rank with no batch at a step waits; a repeated example is real only once."""
    steps = np.array([step for share in shares for step, batch in enumerate(share) if batch])
    batches = [batch for share in shares for batch in share if batch]
    sizes = [len(batch) for batch in batches]
    members = np.concatenate(batches)
    member_steps = np.repeat(steps, sizes)

    padded = measure(lengths, members, np.cumsum([0, *sizes]), np.arange(len(batches)), packed).padded
    costliest = np.zeros(steps.max() + 1)
    np.maximum.at(costliest, steps, padded)
    times = np.bincount(members, minlength=len(lengths))
    batch_of, step_of = np.zeros((2, len(lengths)), dtype=np.int64)
    batch_of[members] = np.repeat(np.arange(len(batches)), sizes)
    step_of[members] = member_steps
    return Outcome(
        waste=1 - lengths[times > 0].sum() / (len(shares) * costliest.sum()),
        skew=skew_of_steps(both_sides(lengths)[members], member_steps // accumulation),
        steps=len(costliest),
        peak=padded.max(),
        lost=int((times == 0).sum()),
        repeated=int(np.maximum(times - 1, 0).sum()),
        batch_of=batch_of,
        step_of=step_of,
    )
