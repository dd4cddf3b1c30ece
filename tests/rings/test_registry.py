import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

from rankwise.distributed import internals
from rankwise.distributed.rings import Ring, RingLayoutError, RingLookupError, open_rings
from tests.ranks import run_ranks
from tests.rings.backends import assert_close, device, each_backend, needs_gpu, run_on, start_world
from tests.rings.faults import shorten_timeout


def mine(*values):
    return torch.tensor(values or [dist.get_rank()], dtype=torch.float32, device=device())


def gathered(group):
    out = [mine() for _ in range(group.size())]
    dist.all_gather(out, mine(), group=group)
    return [int(value) for value in out]


def _check_order(order, as_on_old_torch):
    internals.SORTS_ON_REQUEST &= not as_on_old_torch
    with open_rings({1: order}) as rings:
        if dist.get_rank() not in order:
            return None
        ring, size, place = rings[1], len(order), order.index(dist.get_rank())
        assert (ring.rank(), rings.ranks(1)) == (place, order)

        whole = mine(*[0] * size)
        dist.all_gather_into_tensor(whole, mine(), group=ring)
        assert whole.tolist() == order

        value = mine()
        dist.broadcast(value, group=ring, group_src=0)
        assert int(value) == order[0]
        value = mine()
        dist.broadcast(value, src=order[1], group=ring)
        assert int(value) == order[1]
        value = mine()
        ring.broadcast(value, 2).wait()  # the raw group
        assert int(value) == order[2]

        value = mine()
        dist.reduce(value, group=ring, group_dst=0)
        if place == 0:
            assert_close(int(value), sum(order))
        pieces = [mine() for _ in order] if place == 0 else None
        dist.gather(mine(), pieces, group=ring, group_dst=0)
        assert place != 0 or [int(piece) for piece in pieces] == order
        dist.scatter(value, [mine(i) for i in range(size)] if place == 0 else None, group=ring, group_src=0)
        assert int(value) == place
        dist.reduce_scatter_tensor(value, mine(*range(size)), group=ring)
        assert_close(int(value), size * place)
        dist.all_to_all_single(whole, mine(*[10 * dist.get_rank() + i for i in range(size)]), group=ring)
        assert whole.tolist() == [10 * rank + place for rank in order]

        if place == 0:
            dist.send(mine(), group=ring, group_dst=1)
            ring.send([mine()], 2, 0).wait()
        elif place == 1:
            dist.recv(value, group=ring, group_src=0)
        elif place == 2:
            ring.recv([value], 0, 0).wait()
        assert place not in (1, 2) or int(value) == order[0]
        return gathered(ring)


@each_backend
@pytest.mark.parametrize("as_on_old_torch", [False, True])
@pytest.mark.parametrize("order", [[3, 2, 1, 0], [2, 0, 3]])
def test_ring_rank_is_the_place_in_the_list(backend, order, as_on_old_torch):
    results = run_on(backend, _check_order, 4, order, as_on_old_torch)
    assert results == [order if rank in order else None for rank in range(4)]


def _many_rings():
    layout = {1: Ring(), 2: Ring(), 3: [[0, 3], [2, 1]], 4: Ring.within_nodes(), 5: Ring.across_nodes()}
    with open_rings(layout, data_ring=3) as rings, open_rings({1: Ring([1, 0], backend="gloo")}) as others:
        assert rings[0] is dist.group.WORLD
        assert len({rings[0], rings[1], rings[2]}) == 3
        assert 1 not in others or dist.get_backend(others[1]) == "gloo"
        return [gathered(rings[i]) for i in (3, 4, 5)], rings.sampler_kwargs["rank"]


@each_backend
def test_disjoint_lists_nodes_and_a_second_registry(backend):
    assert run_on(backend, _many_rings, 4, nodes=2) == [
        ([[0, 3], [0, 1], [0, 2]], 0),
        ([[2, 1], [0, 1], [1, 3]], 1),
        ([[2, 1], [2, 3], [0, 2]], 0),
        ([[0, 3], [2, 3], [1, 3]], 1),
    ]


def _threads_on_their_own_rings():
    with open_rings({1: Ring(), 2: Ring(), 3: Ring()}) as rings:

        def total(ring_id):
            values = [torch.tensor(float(ring_id * step)) for step in range(30)]
            for value in values:
                dist.all_reduce(value, group=rings[ring_id])
            return int(sum(values))

        with ThreadPoolExecutor(3) as pool:
            totals = pool.map(total, [1, 2, 3])
            rings.add({4: [1, 0]})
            return list(totals), gathered(rings[4])


def test_two_ids_are_two_communicators_and_lookup_is_thread_safe():
    assert run_ranks(_threads_on_their_own_rings, 2) == [([870, 1740, 2610], [1, 0])] * 2


def _refusals():
    rank, messages = dist.get_rank(), []
    for layout, options in [
        ({1: [0, 3] if rank in (0, 3) else [1, 2]}, {}),
        ({1: [1, 0] if rank == 2 else [0, 1]}, {}),
        ({1: Ring(), 2: Ring()} if rank == 1 else {1: Ring()}, {}),
        ({1: Ring(timeout=5 if rank else 6)}, {}),
        ({1: Ring()}, {"data_ring": 1 if rank else None}),
        ({4: [0, 9] if rank == 3 else [0, 1]}, {}),
        ({1: Ring(), 2: Ring(interface="lo" if rank else "absent0")}, {}),
        ({1: Ring(backend="carrier-pigeon")}, {}),
    ]:
        with pytest.raises(RingLayoutError) as caught:
            open_rings(layout, **options)
        messages.append(str(caught.value))
        assert len(internals.open_groups()) == 1
    with open_rings({1: Ring()}) as rings, pytest.raises(RingLayoutError, match="ring 1 is already in use"):
        rings.add({1: [0, 1]})
    return messages


def test_a_bad_layout_is_one_error_on_every_rank_before_anything_opens():
    first, *others = run_ranks(_refusals, 4)
    assert others == [first] * 3
    expected = [
        "differ on ring 1. ranks 0, 3: [0, 3]; ranks 1, 2: [1, 2].",
        "ranks 0, 1, 3: [0, 1]; rank 2: [1, 0]",
        "differ on ring 2. ranks 0, 2, 3: not declared; rank 1",
        "rank 0: [0, 1, 2, 3], timeout=0:00:06",
        "differ on data_ring",
        "ring 4: rank 9 is out of range. The ranks are 0 to 3. (on rank 3)",
        "has no network interface 'absent0'",
        "'carrier-pigeon' is not available",
    ]
    for message, part in zip(first, expected, strict=True):
        assert part in message


def _one_rank_stays_away():
    shorten_timeout(1)
    if dist.get_rank() == 0:
        with pytest.raises(dist.DistStoreError, match="rank 1 did not call open_rings within 1 s"):
            open_rings({1: Ring()})


def test_a_rank_that_does_not_open_is_named():
    assert run_ranks(_one_rank_stays_away, 2) == [None, None]


def _lookups():
    with open_rings({1: [0], 2: Ring()}) as rings:
        with pytest.raises(RingLookupError, match=r"no ring 9.*1: \[0\], 2: \[0, 1\]"):
            rings[9]
        if dist.get_rank() == 1:
            with pytest.raises(KeyError, match=r"Rank 1 is not in ring 1, \[0\].*rank 1 is in \[0, 2\]"):
                rings[1]
        ids = list(rings)
    with pytest.raises(RingLookupError, match="closed"):
        rings[2]
    return ids


def test_a_failed_lookup_lists_what_there_is():
    assert run_ranks(_lookups, 2) == [[0, 1, 2], [0, 2]]


def test_opening_needs_a_process_group():
    with pytest.raises(RuntimeError, match="after init_process_group"):
        open_rings({1: Ring()})


def _timeouts():
    with open_rings({1: Ring(), 2: Ring(timeout=timedelta(minutes=2))}) as rings:
        return [internals.timeout_of(rings[i]).total_seconds() for i in (1, 2)]


def test_rings_inherit_the_timeout_of_the_job():
    assert run_ranks(_timeouts, 2) == [[90, 120]] * 2


def _footprint():
    gc.collect()
    process = psutil.Process()
    keys = getattr(internals.default_store(), "list_keys", list)()  # torch 2.8 cannot list them
    ours = [key for key in keys if "rankwise" in key]
    return len(internals.open_groups()), process.num_threads(), process.num_fds(), dict(os.environ), ours


def _open_and_close():
    start_world("gloo")
    dist.barrier()
    before, threads = _footprint(), threading.active_count()
    dist.barrier()
    for _ in range(3):
        with open_rings({1: Ring(interface="lo,lo"), 2: [1, 0], 3: [0]}) as rings:
            assert threading.active_count() == threads
            assert os.environ["GLOO_SOCKET_IFNAME"] == "lo"
            gathered(rings[1])
        rings.close()
    dist.barrier()
    deadline = time.monotonic() + 10
    while _footprint() != before and time.monotonic() < deadline:
        time.sleep(0.05)
    assert _footprint() == before


def test_closing_leaves_no_group_thread_socket_variable_or_key():
    assert run_ranks(_open_and_close, 2, init=False) == [None, None]


def _nccl_options():
    with open_rings({1: Ring(nccl={"is_high_priority_stream": True, "max_ctas": 4})}) as rings:
        options = rings[1]._get_backend(device()).options
        with pytest.raises(RingLayoutError, match="NCCL has no option 'priority'"):
            rings.add({2: Ring(nccl={"priority": 1})})
        with pytest.raises(RingLayoutError, match="NCCL_SOCKET_IFNAME"):
            rings.add({2: Ring(interface="lo")})
        return options.is_high_priority_stream, options.config.max_ctas, gathered(rings[1])


@pytest.mark.gpu
@needs_gpu
def test_nccl_options_reach_the_communicator():
    assert run_on("nccl", _nccl_options, 2) == [(True, 4, [0, 1])] * 2
