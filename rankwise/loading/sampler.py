"""The batch sampler."""

from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import ArrayLike
from torch.utils.data import Sampler

from rankwise.distributed.membership import Membership, Share
from rankwise.lengths.digest import digest, digests_of
from rankwise.loading.guards import SAMPLER_MISUSE, refuse_callers
from rankwise.planning import Buckets, EpochPlan, FixedShapes, PlanOptions
from rankwise.planning.checks import check_lengths
from rankwise.planning.groups import lengths_and_groups
from rankwise.planning.options import Cost, Order, Oversize, whole_number
from rankwise.sources.mixed.repeats import AnyPlanner, planner_for

_DATA_LOADER_DEPTH = 8  # the calls between a framework and the sampler of its DataLoader


class DistributedBucketSampler(Sampler[list[int]]):
    """Yields one rank's batches, as lists of indices, each tight in length.

    In an epoch the ranks together get every example once, in `len(sampler)` batches each, the same number in every
    epoch. Call `set_epoch` for a new order. In a process group the first iteration compares the ranks' lengths and
    options, so every rank must make it. Use `BucketLoader` with a framework, or to resume.

    Args:
        lengths: One length for each example, or one for each of its sides, in tokens, frames or seconds. With `groups`
            whose examples are each of one size, it may be left out.
        batch_size: The mean number of examples in a batch. An epoch then has as many batches as random ones of
            that size would make, and none takes more memory than the largest of those could.
        max_tokens: The most memory for one batch: its examples times its longest. Several numbers limit each side.
            Without `batch_size` and `step_tokens`, every batch is filled up to it.
        step_tokens: The real tokens of an optimizer step, at most. Step after every `accumulation` batches.
        num_replicas: The number of dataloader ranks. By default it is the job's.
        rank: This process's dataloader rank. Give it together with `num_replicas`, or not at all.
        seed: The seed of the order. By default it is the one given to torch or the framework, else 0.
        order: How batches are dealt to steps. "stratified" makes each step a fair sample of all lengths.
        shuffle: False gives the same batches for any seed and epoch.
        packed: Whether the budget is for the summed length, as examples are joined and nothing is padded.
        quadratic_length: With q, ranks are matched as if an example of length n took the time n + n*n/q.
        max_batch_size: The most examples in a batch. If it equals `batch_size`, batches are full and never cut.
        groups: A label for each example. A batch holds one group.
        sync_groups: Whether all ranks hold the same group at the same time.
        cost: Gives the memory and time of one row, from an array of padded lengths for each side.
        oversize: What becomes of an example that is over the budget.
        buckets: Buckets that you set by hand, or a fixed number of shapes.
        costliest_first: Whether each epoch starts with the steps that are most likely to run out of memory.

    Example:
        >>> sampler = DistributedBucketSampler([1, 6, 3], max_tokens=6)
        >>> sorted(sorted(batch) for batch in sampler)
        [[0, 2], [1]]
    """

    def __init__(
        self,
        lengths: Sequence[float] | Sequence[Sequence[float]] | ArrayLike | None = None,
        *,
        batch_size: int | None = None,
        max_tokens: float | Sequence[float] | None = None,
        step_tokens: float | Sequence[float] | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int | None = None,
        order: Order = "stratified",
        shuffle: bool = True,
        packed: bool = False,
        quadratic_length: float | None = None,
        max_batch_size: int | None = None,
        groups: Any = None,
        sync_groups: bool = False,
        cost: Cost | None = None,
        oversize: Oversize = "error",
        buckets: Buckets | FixedShapes | None = None,
        costliest_first: bool = False,
    ) -> None:
        self.options = PlanOptions(
            batch_size=batch_size,
            max_tokens=max_tokens,
            step_tokens=step_tokens,
            order=order,
            shuffle=shuffle,
            packed=packed,
            quadratic_length=quadratic_length,
            max_batch_size=max_batch_size,
            sync_groups=sync_groups,
            cost=cost,
            oversize=oversize,
            buckets=buckets,
            costliest_first=costliest_first,
        )
        if self.options.quadratic_length == "auto":
            raise ValueError(
                "quadratic_length='auto' times the training steps, which a sampler never sees. Use BucketLoader, or "
                "give the number that find_quadratic_length measures."
            )
        self.membership = Membership(num_replicas, rank, seed)
        self.lengths, self.groups = lengths_and_groups(lengths, groups, self.options)
        check_lengths(self.lengths, self.options)
        self.epoch = 0
        self._planners: dict[int, AnyPlanner] = {}

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of the next iteration."""
        self.epoch = whole_number("epoch", epoch, least=0)

    @property
    def num_replicas(self) -> int:
        """The number of dataloader ranks."""
        return self.membership.ranks()[0]

    @property
    def rank(self) -> int:
        """This process's dataloader rank."""
        return self.membership.ranks()[1]

    @property
    def accumulation(self) -> int:
        """How many of a rank's batches make an optimizer step. It is 1 unless `max_tokens` cuts a step."""
        return self._planner().accumulation

    def __len__(self) -> int:
        return self._planner().steps

    def __iter__(self) -> Iterator[list[int]]:
        refuse_callers(SAMPLER_MISUSE, depth=_DATA_LOADER_DEPTH)
        return self.plan().batches(self._share().rank)

    def plan(self, epoch: int | None = None) -> EpochPlan:
        """All ranks' batches for an epoch, by default the current one. `plan().filler` marks the fillers."""
        return self._planner().plan(self._share().seed, self.epoch if epoch is None else epoch)

    def _planner(self) -> AnyPlanner:
        replicas = self.num_replicas
        if replicas not in self._planners:
            groups = None if self.groups is None else self.groups.numbers
            self._planners = {replicas: planner_for(self.lengths, self.options, replicas, groups=groups)}
        return self._planners[replicas]

    def _share(self) -> Share:
        return self.membership.agree(self._settings)

    def _settings(self) -> dict[str, Any]:
        data = {"examples": len(self.lengths), "lengths": digest(self.lengths)}
        return data | self.options.settings() | digests_of(self.lengths, self.groups, self.options)

    def __getattr__(self, name: str) -> Any:
        # Frameworks probe these names before they rebuild a batch sampler.
        if name in ("sampler", "batch_size"):
            refuse_callers(SAMPLER_MISUSE, depth=1)
        if name == "sampler":
            return self  # where Lightning looks for set_epoch
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
