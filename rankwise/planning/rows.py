"""Plans batches for given ranks and a given budget. A row is one batch for each rank."""

import numpy as np

from rankwise.planning.arrays import Floats, divide_up
from rankwise.planning.options import PlanOptions
from rankwise.planning.ordering import arrange
from rankwise.planning.packed import PackedBatcher
from rankwise.planning.packed_pairs import PairBatcher
from rankwise.planning.padded import PaddedBatcher
from rankwise.planning.plan import EpochPlan
from rankwise.planning.seeds import shared_stream


def epoch_stream(options: PlanOptions, seed: int, epoch: int) -> np.random.Generator:
    """Without shuffling the steps still come in one scrambled order, so that any first few are a fair sample."""
    return shared_stream(seed, epoch) if options.shuffle else shared_stream(0, 0)


Batcher = PaddedBatcher | PackedBatcher | PairBatcher


def batcher_for(lengths: Floats, options: PlanOptions, replicas: int, *, mix: bool) -> Batcher:
    mix = mix and options.shuffle
    if not options.packed:
        return PaddedBatcher(lengths, options, replicas, mix=mix)
    if isinstance(options.max_tokens, tuple):
        return PairBatcher(lengths, options, replicas, mix=mix)
    return PackedBatcher(lengths, options, replicas, mix=mix)


class RowPlanner:
    """Cuts all of `lengths` into batches once, then draws their members and deals them for each epoch."""

    def __init__(self, lengths: Floats, options: PlanOptions, replicas: int, accumulation: int, *, mix: bool) -> None:
        self.lengths = lengths
        self.options = options
        self.replicas = replicas
        self.accumulation = accumulation
        self.batcher = batcher_for(lengths, options, replicas, mix=mix)
        self.rows = divide_up(self.batcher.count, replicas)

    @property
    def whole_steps(self) -> float:
        """The optimizer steps of an epoch, with a short last one counted as the fraction that it is."""
        return max(1, self.rows / self.accumulation)

    def plan(self, seed: int, epoch: int) -> EpochPlan:
        shuffle = self.options.shuffle
        rng = epoch_stream(self.options, seed, epoch)
        batches = self.batcher.draw(rng if shuffle else None)
        batches = batches.with_fillers(self.lengths, self.replicas)
        rows, tiers = arrange(batches, self.lengths, self.options, self.replicas, self.accumulation, rng)
        return EpochPlan(
            members=batches.members,
            items=batches.members,
            bounds=batches.bounds,
            fillers=batches.fillers,
            shapes=batches.shapes,
            rows=rows,
            tiers=tiers,
            seed=seed if shuffle else None,
            epoch=epoch,
        )
