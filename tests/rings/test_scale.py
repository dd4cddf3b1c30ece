"""Thousands of simulated ranks on a real TCPStore. `python -m benchmarks.rings_scale` gives the times."""

import psutil
import pytest
import torch.distributed as dist

from benchmarks.rings_scale import MeteredStore, agree_on_a_layout, diagnose_a_wait, run_meeting
from rankwise.distributed import collectives
from rankwise.distributed.check_in import EVERYONE, Meeting
from tests.ranks import run_ranks


@pytest.mark.parametrize("task", [agree_on_a_layout, diagnose_a_wait])
def test_store_traffic_grows_like_the_ranks(task):
    small, large = task(64), task(512)
    assert large.calls < 8.5 * small.calls
    assert large.bytes < 10 * small.bytes  # numbers gain a digit


@pytest.mark.slow
def test_a_diagnosis_of_8192_ranks_moves_under_20_mb():
    assert diagnose_a_wait(8192).bytes < 20e6


def _sockets_of_a_gloo_twin(most_ranks):
    collectives.MOST_RANKS_IN_A_FULL_MESH = most_ranks
    before = psutil.Process().num_fds()
    twin = collectives._open_gloo_twin(dist.group.WORLD)
    assert collectives.gather_objects(dist.get_rank(), twin) == list(range(6))
    return psutil.Process().num_fds() - before


def test_the_gloo_group_of_a_large_nccl_job_connects_only_neighbours():
    full_mesh, lazy = (run_ranks(_sockets_of_a_gloo_twin, 6, most_ranks) for most_ranks in (6, 5))
    assert max(full_mesh) - max(lazy) == 3  # five peers, against two


def _total(values):
    return {EVERYONE: sum(values)}


def test_a_restarted_job_is_not_misled_by_a_meeting_that_broke_off():
    store = MeteredStore(dist.HashStore())
    for rank in (0, 1, 0):  # rank 2 never came
        next(Meeting(store, rank, 3, "open_rings", 60).steps(100, _total))
    meetings = {rank: Meeting(store, rank, 3, "open_rings", 60).steps(rank, _total) for rank in (2, 1, 0)}
    assert run_meeting(meetings) == {0: 3, 1: 3, 2: 3}


@pytest.mark.parametrize(("present", "named"), [([0, 1], "ranks 2, 3"), ([1, 2, 3], "rank 0")])
def test_every_rank_that_came_hears_who_did_not(present, named):
    store = MeteredStore(dist.HashStore())
    meetings = {rank: Meeting(store, rank, 4, "open_rings", 0.2).steps(rank, _total) for rank in present}
    errors = run_meeting(meetings)
    assert {str(error).partition(" did not call open_rings")[0] for error in errors.values()} == {named}
