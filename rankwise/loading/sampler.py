"""The batch sampler."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from rankwise.distributed.membership import Membership, Share
from rankwise.loading.guards import SAMPLER_MISUSE, callers, refuse
from rankwise.planning import Buckets, EpochPlan, FixedShapes, Planner, PlanOptions, as_lengths
from rankwise.planning.arrays import Floats
from rankwise.planning.options import whole_number
from rankwise.planning.planner import check_lengths


def digest(lengths: Floats) -> str:
    return hashlib.sha256(np.ascontiguousarray(lengths, dtype="<f8").data).hexdigest()[:16]


class DistributedBucketSampler(Sampler[list[int]]):
    """Yields one rank's batches, as lists of indices, each within `max_tokens` with its padding.

    In an epoch the ranks together get every example once, in `len(sampler)` steps each, the same in every
    epoch. Call `set_epoch` for a new order. In a process group, the first iteration compares the ranks'
    lengths and options, so every rank must make it. docs/batching.md explains the options.
    """

    def __init__(
        self,
        lengths: Any,
        *,
        max_tokens: float | Sequence[float],
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int | None = None,
        order: str = "synced",
        shuffle: bool = True,
        packed: bool = False,
        quadratic_length: float | None = None,
        max_batch_size: int | None = None,
        oversize: str = "error",
        buckets: Buckets | FixedShapes | None = None,
        costliest_first: bool = False,
    ) -> None:
        self.options = PlanOptions(
            max_tokens,
            order,
            shuffle,
            packed,
            quadratic_length,
            max_batch_size,
            oversize,
            buckets,
            costliest_first,
        )
        self.membership = Membership(num_replicas, rank, seed)
        self.lengths = as_lengths(lengths)
        check_lengths(self.lengths, self.options)
        self.epoch = 0
        self._planners: dict[int, Planner] = {}

    def set_epoch(self, epoch: int) -> None:
        self.epoch = whole_number("epoch", epoch, least=0)

    @property
    def num_replicas(self) -> int:
        return self.membership.ranks()[0]

    @property
    def rank(self) -> int:
        return self.membership.ranks()[1]

    def __len__(self) -> int:
        return self.planner().steps

    def __iter__(self) -> Iterator[list[int]]:
        refuse(SAMPLER_MISUSE, callers(depth=8))
        return self.plan().batches(self.share().rank)

    def plan(self, epoch: int | None = None) -> EpochPlan:
        """All ranks' batches for an epoch, by default the current one. `plan().filler` marks the fillers."""
        return self.planner().plan(self.share().seed, self.epoch if epoch is None else epoch)

    def planner(self) -> Planner:
        replicas = self.num_replicas
        if replicas not in self._planners:
            self._planners = {replicas: Planner(self.lengths, self.options, replicas)}
        return self._planners[replicas]

    def share(self) -> Share:
        return self.membership.agree(lambda: {**self.data, **vars(self.options)})

    @cached_property
    def data(self) -> dict[str, Any]:
        """What tells this data from other data."""
        return {"examples": len(self.lengths), "lengths": digest(self.lengths)}

    def __getattr__(self, name: str) -> Any:
        # Frameworks probe these names before they rebuild a batch sampler.
        if name in ("sampler", "batch_size"):
            refuse(SAMPLER_MISUSE, callers())
        if name == "sampler":
            return self  # where Lightning looks for set_epoch
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
