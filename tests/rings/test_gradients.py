import contextlib
import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from rankwise.distributed import internals
from rankwise.distributed.rings import Ring, RingLayoutError, open_rings, reduce_over_rings
from rankwise.distributed.rings.gradients import RingReducer, may_overlap
from rankwise.distributed.rings.job import RingJob
from tests.ranks import run_ranks
from tests.rings.backends import device, each_backend, needs_kernels, run_on, set_timeout, sets_timeout

CASES = [("deal", [1, 2]), ("split", [1, 2, 0]), ("hierarchical", [3, 4])]


class Branches(nn.Module):
    """Odd sizes, a one-element bucket, and layers that some ranks, or all, leave out."""

    def __init__(self, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(11, 7, sparse=sparse)
        self.layers = nn.ModuleList(nn.Linear(7, 7) for _ in range(4))
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, tokens, skip=()):
        x = self.table(tokens)
        for index, layer in enumerate(self.layers):
            x = x if index in skip else layer(x).tanh()
        return (x * self.scale).square().mean()


def gradients(ddp, unused=False):
    """Three optimizer steps of two micro-batches each; DDP rebuilds its buckets after the first."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    optimizer, seen = torch.optim.SGD(ddp.parameters(), 0.1), []
    for _ in range(3):
        for syncs in (True,) if ddp.static_graph else (False, True):
            tokens = torch.randint(11, (5,), generator=generator).to(device())
            with contextlib.nullcontext() if syncs else ddp.no_sync():
                ddp(tokens, (3, dist.get_rank() % 2) if unused else ()).backward()
        seen.append([None if p.grad is None else p.grad.to_dense().clone() for p in ddp.parameters()])
        optimizer.step()
        optimizer.zero_grad()
    return seen


def layout_for(world):
    # On three ranks the nodes are uneven.
    within, across = {2: ([[0], [1]], [1, 0]), 3: ([[1, 0], [2]], [[0, 2], [1]])}.get(
        world, (Ring.within_nodes(), Ring.across_nodes())
    )
    return {1: Ring(), 2: list(reversed(range(world))), 3: within, 4: across}


def launched_on(ring):
    return ring._get_sequence_number_for_group()


def _compare_with_stock():
    variants = [{}, {"bucket_cap_mb": 1e-6}, {"bucket_cap_mb": 1e-4, "find_unused_parameters": True}]
    variants += [{"bucket_cap_mb": 1e-4, "gradient_as_bucket_view": True, "static_graph": True}]
    compared = 0
    with open_rings(layout_for(dist.get_world_size())) as rings:
        for options in variants:
            model = Branches(sparse=not options and device().type == "cpu").to(device())
            unused = "find_unused_parameters" in options
            expected = gradients(DistributedDataParallel(copy.deepcopy(model), **options), unused)
            for mode, ring_ids in CASES:
                ddp = DistributedDataParallel(copy.deepcopy(model), **options)
                before = launched_on(rings[ring_ids[0]]), launched_on(rings[2])
                if unused:  # one collective at a time, as on NCCL without the implicit order
                    ddp.register_comm_hook(None, RingReducer(rings, ring_ids, mode, overlap=False).reduce_bucket)
                else:
                    reduce_over_rings(ddp, rings, ring_ids, mode)
                torch.testing.assert_close(gradients(ddp, unused), expected, rtol=1e-5, atol=1e-7)
                if options:
                    assert launched_on(rings[ring_ids[0]]) > before[0]
                    assert 2 not in ring_ids or launched_on(rings[2]) > before[1]
                compared += 1
    return compared


@needs_kernels
@each_backend
@pytest.mark.parametrize("world", [2, 3, 4])
def test_gradients_equal_stock_ddp(backend, world):
    assert run_on(backend, _compare_with_stock, world, nodes=2 if world == 4 else 1) == [12] * world


def _within_a_data_ring():
    pairs = [[0, 2], [3, 1]]
    layout = {1: pairs, 2: [[2, 0], [1, 3]], 3: [[0], [1], [2], [3]], 4: pairs, 5: pairs}
    with open_rings(layout, data_ring=5) as rings:
        expected = gradients(DistributedDataParallel(Branches().to(device()), process_group=rings[5]))
        for mode, ring_ids in [("split", [1, 2]), ("hierarchical", [3, 4])]:
            ddp = DistributedDataParallel(Branches().to(device()), process_group=rings[5])
            reduce_over_rings(ddp, rings, ring_ids, mode)
            torch.testing.assert_close(gradients(ddp), expected)
        return expected[0][-1].tolist()


@needs_kernels
@each_backend
def test_gradients_stay_within_the_data_ring(backend):
    a, b, c, d = run_on(backend, _within_a_data_ring, 4)
    assert a == c != b == d


def _peer_never_comes(mode, ring_ids):
    with open_rings(layout_for(2)) as rings:
        ddp = DistributedDataParallel(Branches(), bucket_cap_mb=1e-4, find_unused_parameters=True)
        reduce_over_rings(ddp, rings, ring_ids, mode)
        for ring_id in set(ring_ids) - {0}:
            set_timeout(0.2, rings[ring_id])
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match=r"Timed out|timeout"):
                ddp(torch.tensor([1])).backward()
        dist.barrier()


@pytest.mark.parametrize(("mode", "ring_ids"), [("deal", [1, 2]), ("split", [1, 2]), ("hierarchical", [3, 4])])
@sets_timeout
def test_a_failed_collective_raises_from_backward(mode, ring_ids):
    assert run_ranks(_peer_never_comes, 2, mode, ring_ids) == [None, None]


def _launch_order():
    with open_rings(layout_for(4)) as rings:
        for mode, ring_ids in CASES:
            ddp = DistributedDataParallel(Branches(), bucket_cap_mb=1e-4)
            reduce_over_rings(ddp, rings, ring_ids, mode)
            gradients(ddp)
        ids = {group.group_name: ring_id for ring_id, group in rings.items()}
        return [(ids[record.group_name], record.operation) for record in internals.recent_records()]


def test_all_ranks_launch_in_one_order():
    first, *others = run_ranks(_launch_order, 4, nodes=2)
    assert {ring_id for ring_id, _ in first} == {0, 1, 2, 3, 4}
    assert others == [first] * 3


def test_nccl_rings_do_not_overlap_unless_the_order_is_implicit():
    os.environ.pop("NCCL_LAUNCH_ORDER_IMPLICIT", None)
    assert may_overlap(["gloo", "gloo"])
    assert not may_overlap(["gloo", "nccl"])


def _refusals():
    with open_rings({1: Ring(), 2: [[0, 1], [2]], 3: [0, 1], 4: [[0, 1], [2]]}) as rings:
        ddp = DistributedDataParallel(Branches())
        skipping = DistributedDataParallel(Branches(), skip_all_reduce_unused_params=True)
        for model, ring_ids, mode, message in [
            (ddp, [1, 2], "split", r"ring 2 is \[\[0, 1\], \[2\]\], so its sums would be wrong"),
            (ddp, [3], "deal", r"ring 3 is \[0, 1\]"),
            (ddp, [9], "deal", "no ring 9"),
            (ddp, [1, 1], "deal", "different ring ids"),
            (ddp, [1], "stripe", "'stripe' is not one of"),
            (ddp, [2], "hierarchical", "needs two gradient rings"),
            (ddp, [2, 4], "hierarchical", "no sum could cross all nodes"),
            (ddp, [0, 1] if dist.get_rank() else [1, 0], "deal", r"rank 0: deal over \[1, 0\]"),
            (Branches(), [1], "deal", "Branches holds no DistributedDataParallel"),
            (
                DistributedDataParallel(Branches(), process_group=rings[2]),
                [1],
                "deal",
                "but the data ring is",
            ),
            (skipping, [1], "deal", "skip_all_reduce_unused_params"),
        ]:
            with pytest.raises(RingLayoutError, match=message):
                reduce_over_rings(model, rings, ring_ids, mode)


def test_rings_that_would_give_wrong_sums_are_refused_on_every_rank():
    assert run_ranks(_refusals, 3) == [None] * 3


def _batch_norm_group():
    job = RingJob({1: [[0], [1]]}, data_ring=1)
    job.start()
    ddp = DistributedDataParallel(Branches(), **job.ddp_kwargs())
    ddp.module.norm = nn.SyncBatchNorm(1)  # added late, since DDP refuses one on the CPU
    job.attach(ddp)
    return ddp.module.norm.process_group is job.rings[1]


def test_batch_norm_syncs_over_the_data_ring():
    assert run_ranks(_batch_norm_group, 2) == [True, True]
