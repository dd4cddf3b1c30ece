"""Which process speaks for the job."""

import os
from typing import Any

import torch.distributed as dist
from tqdm import tqdm

_GLOBAL_RANK = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_LOCAL_RANK = ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK")


def _first_is_zero(names: tuple[str, ...]) -> bool:
    return next((os.environ[name] for name in names if name in os.environ), "0") == "0"


def speaks(per_node: bool = False) -> bool:
    """Whether this is global rank zero, or with `per_node` the first rank of its node."""
    if per_node:
        return _first_is_zero(_LOCAL_RANK)
    if dist.is_initialized():
        return dist.get_rank() == 0
    # Lightning's own launcher sets no global rank.
    return _first_is_zero(_GLOBAL_RANK) and _first_is_zero(_LOCAL_RANK) and _first_is_zero(("NODE_RANK",))


def print_once(*values: Any, **options: Any) -> None:
    """`print`, on global rank zero alone, flushed, and clear of any bar."""
    if speaks():
        print_above_bars(*values, **options)


def print_above_bars(*values: Any, **options: Any) -> None:
    with tqdm.external_write_mode(file=options.get("file")):
        print(*values, **{"flush": True, **options})
