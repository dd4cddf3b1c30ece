"""What `DistributedSampler` and a fixed batch size would do with the same examples."""

import numpy as np

from rankwise.planning import EpochPlan, PlanOptions
from rankwise.planning.arrays import Floats, Ints, divide_up
from rankwise.planning.cost import size_limits


def stock_plan(examples: Ints, lengths: Floats, options: PlanOptions, ranks: int, seed: int) -> EpochPlan:
    """Shuffled batches of `batch_size`, or else of the largest size that is safe for the budget."""
    longest = lengths[examples].max(axis=0, keepdims=True)
    batch_size = options.batch_size or int(size_limits(longest, options)[0])
    order = np.random.default_rng(seed).permutation(examples) if options.shuffle else examples
    # The sampler repeats its first examples until the ranks have as many each, and deals them in turn.
    per_rank = divide_up(len(order), ranks)
    members = np.resize(order, (per_rank, ranks)).T.ravel()
    starts = np.arange(ranks)[:, None] * per_rank + np.arange(0, per_rank, batch_size)
    rows = np.arange(starts.size).reshape(ranks, -1).T
    return EpochPlan(
        members=members,
        items=members,
        bounds=np.append(starts, len(members)),
        fillers=0,
        shapes=None,
        rows=rows,
        tiers=np.arange(len(rows)),
        seed=None,
        epoch=0,
    )


def repeated_examples(plan: EpochPlan, examples: int) -> Ints:
    """What a stock plan of so many examples repeats to even the ranks out: the last of each of the last ranks."""
    repeats = len(plan.members) - examples
    last_batches = plan.rows[-1, plan.rows.shape[1] - repeats :]
    return plan.members[plan.bounds[last_batches + 1] - 1]
