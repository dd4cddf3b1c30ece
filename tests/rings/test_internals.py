"""Fails when a release of torch or a framework moves something private that the rings rely on."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from lightning.fabric.strategies import DDPStrategy as FabricDDPStrategy
from lightning.pytorch.strategies import DDPStrategy

from accelerate_ext import internals as accelerate_internals
from lightning_ext import internals as lightning_internals
from rankwise.distributed import internals
from rankwise.distributed.rings import Ring, backends, open_rings
from rankwise.watchdog.interrupting import close_gloo_group
from rankwise.watchdog.probe import is_failed_collective
from rankwise.watchdog.waits import WaitFinder
from tests.ranks import run_ranks


def _blocked_in(call):
    with open_rings({1: [1, 0]}) as rings, ThreadPoolExecutor(1) as pool:
        wait = None
        if dist.get_rank() == 0:
            thread = pool.submit(threading.get_ident).result()
            options = {"src": 1} if call == "recv" else {}
            blocked = pool.submit(getattr(dist, call), torch.ones(3), group=rings[1], **options)
            finder = WaitFinder(dist.group.WORLD)
            while not (wait := finder.wait):
                finder.update(time.monotonic(), sys._current_frames()[thread], patience=0.05, urgent=False)
                time.sleep(0.02)
            close_gloo_group(wait)
            assert is_failed_collective(blocked.exception(30))
        dist.barrier()
        return wait and (wait.label, wait.operation, wait.peers, wait.number, wait.timeout)


@pytest.mark.parametrize(("call", "peers", "number"), [("all_reduce", None, 1), ("recv", [1], 0)])
def test_a_blocked_gloo_call_can_be_seen_and_interrupted(call, peers, number):
    assert run_ranks(_blocked_in, 2, call) == [("ring 1", call, peers, number, 90), None]


def test_a_private_name_that_has_moved_is_a_clear_error(monkeypatch):
    internals.check_private_names.__wrapped__()
    monkeypatch.delattr(dist.distributed_c10d, "_new_process_group_helper")
    with pytest.raises(RuntimeError, match="_new_process_group_helper"):
        internals.check_private_names.__wrapped__()


def _unbound_while_opening():
    world, device = dist.group.WORLD, torch.device("cuda", 0)
    world.bound_device_id = device
    with open_rings({1: [0]}) as rings:
        return world.bound_device_id == device and (1 not in rings or rings[1].bound_device_id is None)


def test_rings_do_not_inherit_the_bound_device():
    assert run_ranks(_unbound_while_opening, 2) == [True, True]


@pytest.mark.gpu
@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs torch built with NCCL")
def test_nccl_options_and_recorder():
    options = backends.nccl_options(Ring(nccl={"is_high_priority_stream": True, "max_ctas": 4}), "nccl")
    assert (options.is_high_priority_stream, options.config.max_ctas) == (True, 4)
    assert hasattr(options, "_timeout")
    assert set(internals._flight_recorders()) == {"gloo", "nccl"}


@pytest.mark.parametrize("kind", [DDPStrategy, FabricDDPStrategy])
def test_lightning_keeps_ddp_options_where_we_add_to_them(kind):
    strategy = kind(static_graph=True)
    with lightning_internals.ddp_options(strategy, {"dim": 1}):
        assert strategy._ddp_kwargs == {"static_graph": True, "dim": 1}
    assert strategy._ddp_kwargs == {"static_graph": True}


def _accelerate_lists():
    accelerator = Accelerator(cpu=True)
    checks = accelerate_internals.has_prepared_model, accelerate_internals.has_sharded_loader
    before = [check(accelerator) for check in checks]
    accelerator.prepare(torch.nn.Linear(1, 1), torch.utils.data.DataLoader(range(4)))
    return before, [check(accelerator) for check in checks]


def test_accelerate_lists_what_it_has_prepared():
    assert run_ranks(_accelerate_lists, 2, init=False) == [([False, False], [True, True])] * 2
