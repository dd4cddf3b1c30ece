"""What `DistributedSampler` and a fixed batch size would do with the same examples."""

import numpy as np

from rankwise.planning import PlanOptions, Usage, measure
from rankwise.planning.arrays import Floats
from rankwise.planning.cost import size_limits


def stock_usage(lengths: Floats, options: PlanOptions, ranks: int, seed: int) -> Usage:
    """Shuffled padded batches of the largest size that is safe for the budget."""
    size = int(size_limits(lengths.max(axis=0, keepdims=True), options)[0])
    order = np.random.default_rng(seed).permutation(len(lengths)) if options.shuffle else np.arange(len(lengths))
    # The sampler repeats its first examples until the ranks have as many each, and deals them in turn.
    dealt = np.resize(order, (-(-len(order) // ranks), ranks))
    starts = np.arange(0, len(dealt), size)
    bounds = np.append(np.arange(ranks)[:, None] * len(dealt) + starts, dealt.size)
    table = np.arange(ranks * len(starts)).reshape(ranks, -1).T
    usage = measure(lengths, dealt.T.ravel(), bounds, table)
    for_repeats = slice(ranks - (dealt.size - len(order)), ranks)
    repeated = lengths[dealt[-1, for_repeats]]
    usage.real[-1, for_repeats] -= repeated if repeated.ndim == 1 else repeated.sum(axis=1)
    return usage
