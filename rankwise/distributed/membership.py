"""A loader's place in the job: its dataloader rank, and the seed and data that all ranks must share."""

import os
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rankwise.distributed.collectives import gather_objects, world_size
from rankwise.planning.options import whole_number

_JOB_SIZE_VARIABLES = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


class Share(NamedTuple):
    """The part of the data that this process reads."""

    replicas: int
    rank: int
    seed: int


def users_seed() -> int | None:
    """The seed given to `seed_everything`, `set_seed` or `torch.manual_seed`, if any."""
    if "PL_GLOBAL_SEED" in os.environ:
        return int(os.environ["PL_GLOBAL_SEED"])
    seed = torch.initial_seed()
    return seed if seed < 2**32 else None  # left alone, torch draws a far larger one in each process


def _launched_size() -> str | None:
    found = next((name for name in _JOB_SIZE_VARIABLES if name in os.environ), None)
    return f"{found}={os.environ[found]}" if found and os.environ[found] not in ("", "1") else None


class Membership:
    """Learns the ranks as late as it can, so that a loader can be built before the process group."""

    def __init__(self, num_replicas: int | None, rank: int | None, seed: int | None) -> None:
        if (num_replicas is None) != (rank is None):
            raise ValueError(
                f"num_replicas={num_replicas} with rank={rank} does not say which share to read. "
                "Give both, or neither to take them from the process group."
            )
        self.given: tuple[int, int] | None = None
        if num_replicas is not None:
            self.given = whole_number("num_replicas", num_replicas), whole_number("rank", rank, least=0)
            if self.given[1] >= num_replicas:
                raise ValueError(
                    f"rank={rank} is out of range for num_replicas={num_replicas}, so it has no share. "
                    f"Give a rank from 0 to {num_replicas - 1}."
                )
        self._seed_given = seed is not None
        self._seed = users_seed() if seed is None else whole_number("seed", seed, least=0)
        self._bound: tuple[int, int] | None = None
        self._agreed: tuple[int, Share] | None = None

    def bind(self, num_replicas: int = 1, rank: int = 0) -> None:
        """Takes the dataloader rank from a framework."""
        if self.given not in (None, (num_replicas, rank)):
            raise ValueError(
                f"The loader was given (num_replicas, rank) = {self.given}, but the strategy makes it "
                f"{(num_replicas, rank)}, so examples would be lost or repeated. Leave both arguments out."
            )
        self._bound = num_replicas, rank
        self._agreed = None

    def adopt(self, seed: int | None) -> None:
        """Continues with a checkpoint's seed, unless the user gave one."""
        if seed is not None and not self._seed_given and seed != self.known_seed:
            self._seed, self._agreed = seed, None

    @property
    def known_seed(self) -> int | None:
        """The seed as far as it is known without asking the other ranks."""
        return self._agreed[1].seed if self._agreed else self._seed

    def ranks(self, *, required: bool = True) -> tuple[int, int]:
        """The number of dataloader ranks, and this one. No communication.

        Before a launched job has its process group they are unknown: an error, or (1, 0) if not `required`.
        """
        if known := self._bound or self.given:
            return known
        if dist.is_initialized():
            return dist.get_world_size(), dist.get_rank()
        if required and (launched := _launched_size()):
            raise RuntimeError(
                f"This process is one of several ({launched}) but no process group is open, so each would read "
                "all the data. Use the loader after init_process_group or Accelerator(), leave it to a Trainer "
                "with Bucketing(), or give num_replicas= and rank=."
            )
        return 1, 0

    def agree(self, describe: Callable[[], dict[str, Any]]) -> Share:
        """The share to read. The first call in a job compares `describe()`, so every rank must make it."""
        replicas, rank = self.ranks()
        world = world_size()
        if self._agreed and self._agreed[0] == world and self._agreed[1][:2] == (replicas, rank):
            return self._agreed[1]
        seed = (users_seed() or 0) if self._seed is None else self._seed
        needs_seed = replicas > 1 and not self._seed_given
        # Ranks given by hand that are not this process's own may belong to a loader that no other rank uses.
        if world > 1 and (self._bound or needs_seed or (replicas, rank) == (world, dist.get_rank())):
            mine = {**describe(), "num_replicas": replicas, "seed": seed if self._seed_given else None}
            settings, ranks, seeds = zip(*gather_objects((mine, rank, seed)), strict=True)
            _check_same(settings)
            _check_covered(ranks, replicas)
            seed = seeds[0]
        elif needs_seed and world == 1 and (launched := _launched_size()):
            raise RuntimeError(
                f"This process is one of several ({launched}) but no process group is open, so the ranks cannot "
                "agree on a seed and could lose examples. Give the same seed= on every rank."
            )
        self._agreed = world, Share(replicas, rank, seed)
        return self._agreed[1]


def _check_same(settings: tuple[dict[str, Any], ...]) -> None:
    for rank, theirs in enumerate(settings):
        for name, value in settings[0].items():
            if theirs.get(name) != value:
                raise ValueError(
                    f"The ranks differ in {name}: rank 0 has {value}, rank {rank} has {theirs.get(name)}. Their "
                    "plans would not match, and examples would be lost. Give every rank the whole dataset's "
                    "lengths, in one order, and the same options."
                )


def _check_covered(ranks: tuple[int, ...], replicas: int) -> None:
    readers = Counter(ranks)
    if replicas <= len(ranks) and (len(readers) < replicas or len(set(readers.values())) > 1):
        raise ValueError(
            f"The processes have the dataloader ranks {list(ranks)} of num_replicas={replicas}, so some shares "
            "would be lost or repeated. Give each its rank among the data-parallel replicas, not its local rank."
        )
