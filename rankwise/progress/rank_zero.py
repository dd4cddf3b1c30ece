"""Which process prints for the job."""

import os
from typing import Any, TextIO

import torch.distributed as dist
from tqdm import tqdm

_GLOBAL_RANK = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_LOCAL_RANK = ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK")


def _first_is_zero(names: tuple[str, ...]) -> bool:
    return next((os.environ[name] for name in names if name in os.environ), "0") == "0"


def is_rank_zero(*, per_node: bool = False) -> bool:
    """Whether this is global rank zero, or with `per_node` the first rank of its node."""
    if per_node:
        return _first_is_zero(_LOCAL_RANK)
    if dist.is_initialized():
        return dist.get_rank() == 0
    # Lightning's own launcher sets no global rank.
    return _first_is_zero(_GLOBAL_RANK) and _first_is_zero(_LOCAL_RANK) and _first_is_zero(("NODE_RANK",))


def print_once(
    *values: object, sep: str | None = " ", end: str | None = "\n", file: TextIO | None = None, flush: bool = True
) -> None:
    """`print`, on global rank zero alone, flushed, and clear of any bar. It takes the arguments of `print`.

    Example:
        >>> print_once("Starting epoch", 3)
        Starting epoch 3
    """
    if is_rank_zero():
        print_above_bars(*values, sep=sep, end=end, file=file, flush=flush)


def print_above_bars(*values: Any, **options: Any) -> None:
    """`print`, flushed, without breaking a framework's own tqdm bar. Ours makes way by itself."""
    with tqdm.external_write_mode(file=options.get("file")):
        print(*values, **{"flush": True, **options})
