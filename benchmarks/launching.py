"""Runs a function on real CPU ranks, through torchrun's launcher."""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.launcher import LaunchConfig, elastic_launch


def _in_group(function: Callable, *args: object) -> object:
    torch.set_num_threads(1)
    os.environ["ACCELERATE_USE_CPU"] = "true"
    dist.init_process_group("gloo")
    result = function(*args)
    dist.barrier()
    dist.destroy_process_group()
    return result


def on_ranks(ranks: int, function: Callable, *args: object) -> list:
    config = LaunchConfig(
        1,
        1,
        ranks,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        run_id="benchmark",
        local_addr="127.0.0.1",
        max_restarts=0,
    )
    results = elastic_launch(config, _in_group)(function, *args)
    return [results[rank] for rank in range(ranks)]
