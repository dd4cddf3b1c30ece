import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from rankwise.distributed.rings import Ring, RingLayoutError, RingLookupError, open_device_rings
from tests.rings.backends import needs_gpu, needs_kernels

three_gpus = pytest.mark.skipif(torch.cuda.device_count() < 3, reason="needs three GPUs in one process")


@pytest.fixture(autouse=True)
def on_loopback():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"


@pytest.mark.parametrize(
    "kind", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu, three_gpus, needs_kernels])]
)
def test_a_thread_for_each_device(kind):
    devices = [f"{kind}:{i}" for i in range(3)]

    def work(index):
        device = devices[index]
        if kind == "cuda":
            torch.cuda.set_device(device)
        own = torch.tensor([float(index)], device=device)
        out = [own.clone() for _ in devices]
        dist.all_gather(out, own, group=rings[1, device])
        first, total = own.clone(), own.clone()
        dist.broadcast(first, src=0, group=rings[1, device])
        dist.all_reduce(total, group=rings[0, torch.device(device)])
        if index == 2:
            dist.send(own, dst=1, group=rings[2, device])
        elif index == 0:
            dist.recv(own, src=0, group=rings[2, device])
        return [int(value) for value in (*out, first, total, own)]

    layout = {1: Ring([2, 0, 1], timeout=60), 2: Ring([[2, 0], [1]], timeout=60)}
    with open_device_rings(layout, devices) as rings, ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, range(3))) == [[2, 0, 1, 2, 3, own] for own in (2, 1, 2)]
    assert not dist.is_initialized()
    assert not dist.distributed_c10d._world.pg_group_ranks


def test_a_failed_lookup_lists_what_there_is():
    with open_device_rings({1: [1]}, ["cpu:0", "cpu:1"]) as rings:
        with pytest.raises(RingLookupError, match=r"no ring 1 on cpu:0.*1: \['cpu:1'\]"):
            rings[1, "cpu"]
        with pytest.raises(RingLookupError, match="by id and device"):
            rings[1]
    with pytest.raises(RingLookupError, match="closed"):
        rings[1, "cpu:1"]


def test_bad_devices_and_layouts():
    with pytest.raises(RingLayoutError, match="each device once"):
        open_device_rings({}, ["cpu", "cpu"])
    with pytest.raises(RingLayoutError, match="rank 2 is out of range"):
        open_device_rings({1: [0, 2]}, ["cpu:0", "cpu:1"])
    with pytest.raises(RingLayoutError, match="every device is a GPU"):
        open_device_rings({1: Ring(backend="nccl")}, ["cpu:0", "cpu:1"])
