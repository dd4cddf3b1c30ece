"""Runs one test body on gloo, and on NCCL where there is a GPU or the stand-in for one."""

import os
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from rankwise.distributed.collectives import gather_objects
from rankwise.distributed.groups import uses_nccl
from tests.ranks import run_ranks

needs_gpu = pytest.mark.skipif(
    not (dist.is_nccl_available() and torch.cuda.is_available()),
    reason="needs a GPU and torch built with NCCL",
)
ON_STAND_IN = "NCCL_STAND_IN_FOLDER" in os.environ
needs_kernels = pytest.mark.skipif(ON_STAND_IN, reason="the stand-in computes nothing")
needs_stand_in = pytest.mark.skipif(not ON_STAND_IN, reason="needs the stand-in; `make test-nccl` runs it")
sets_timeout = pytest.mark.skipif(torch.__version__ < "2.9", reason="this gloo keeps the timeout that it started with")
each_backend = pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=[pytest.mark.gpu, needs_gpu])])


def assert_close(found, expected, **tolerances):
    """For computed values. On the stand-in there are none, and a test shows only that the calls match and end."""
    if not ON_STAND_IN:
        torch.testing.assert_close(found, expected, **tolerances)


def set_timeout(seconds, group=None):
    setter = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    setter(timedelta(seconds=seconds), group)


def share_one_gpu():
    """NCCL lets ranks share a GPU if it takes them for different hosts."""
    os.environ.update(NCCL_HOSTID=f"rank-{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def as_one_gpu_nodes():
    """For a framework's job. Lightning refuses two ranks on one GPU of a node, and a machine may have only one."""
    warnings.simplefilter("ignore")
    share_one_gpu()
    if ON_STAND_IN:
        dist.broadcast_object_list = _broadcast_objects  # torch's own needs kernels


def _broadcast_objects(objects, src=0, group=None, **_):
    objects[:] = gather_objects(list(objects), group)[src]


def start_world(backend, timeout=150, bound=True):
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    options = {}
    if backend == "nccl":
        if torch.cuda.device_count() < world:
            share_one_gpu()
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if bound:  # as under Lightning, and unlike Accelerate
            options["device_id"] = torch.device("cuda", torch.cuda.current_device())
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout), **options)
    assert dist.get_world_size() == world


def device():
    return torch.device("cuda", torch.cuda.current_device()) if uses_nccl() else torch.device("cpu")


def _on_backend(backend, function, *args):
    start_world(backend)
    return function(*args)


def run_on(backend, function, world, *args, nodes=1):
    if backend == "gloo":
        return run_ranks(function, world, *args, nodes=nodes)
    return run_ranks(_on_backend, world, backend, function, *args, init=False, nodes=nodes)
