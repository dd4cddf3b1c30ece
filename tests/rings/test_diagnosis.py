"""Cases that need more hosts or ranks than a test can start."""

import random

import pytest

from rankwise.watchdog.diagnosis import Diagnosis
from rankwise.watchdog.heartbeats import Heartbeat, Location, Wait
from rankwise.watchdog.report import write_report
from rankwise.watchdog.stragglers import find_straggler


def collective(number=10, operation="all_reduce", group="0", **fields):
    return Wait(group, f"ring {group}", operation, number, seconds=70, timeout=1800, **fields)


def transfer(operation, peer):
    return Wait("0", "ring 0", operation, peers=[peer], seconds=70, timeout=1800)


def heartbeat(rank, wait=None, finished=None, **state):
    """By default the rank has finished 9 collectives of ring 0."""
    fields = {"wait": wait, "finished": finished or {"0": 9}, **state}
    return Heartbeat.decode(Heartbeat(rank, f"node{rank // 8}", rank, 1, 1, Location("step 9"), **fields).encode())


def diagnose(*heartbeats):
    return Diagnosis({heartbeat.rank: heartbeat for heartbeat in heartbeats})


def blame(*heartbeats):
    found = diagnose(*heartbeats)
    return found.cause, found.culprits


def test_a_silent_rank_on_another_host_is_named_in_a_short_report():
    found = diagnose(*[heartbeat(rank, collective(), age=60 * (rank == 300)) for rank in range(512)])
    assert found.culprits == [300]
    lines = write_report(found, lambda rank: "", final=False).splitlines()
    assert lines[1].startswith("  rank 300 (host node37, pid 300) does not answer")
    assert lines[2].startswith("  ranks 0-511 waited 70 s in all_reduce on ring 0")
    assert len(lines) == 4


def test_blame_follows_the_chain_to_the_rank_that_waits_for_nobody():
    assert blame(
        heartbeat(0, collective(group="1"), {"1": 9}),
        heartbeat(1, collective(group="2"), {"1": 9, "2": 9}),
        heartbeat(2, finished={"2": 9}),
        heartbeat(3),
    ) == ("late", [2])


def test_a_transfer_blames_its_peer_alone():
    assert blame(heartbeat(0, transfer("recv", 2)), heartbeat(1), heartbeat(2)) == ("late", [2])
    assert blame(heartbeat(0, transfer("recv", 1)), heartbeat(1, transfer("recv", 0))) == ("deadlock", [0, 1])
    assert blame(heartbeat(0, transfer("recv", 1)), heartbeat(1, transfer("send", 0))) == ("unknown", [])


def test_a_rank_that_is_done_with_a_rooted_collective_is_not_blamed():
    waiting = heartbeat(0, collective(operation="gather"))
    assert blame(waiting, heartbeat(1, finished={"0": 10}), heartbeat(2)) == ("late", [2])


def test_a_rank_in_another_call_on_the_same_ring():
    calls = [collective(), collective(operation="barrier"), collective()]
    assert blame(*map(heartbeat, range(3), calls)) == ("other call", [1])
    assert blame(*map(heartbeat, range(2), calls)) == ("other call", [0, 1])


def test_a_hung_gpu_is_named_only_if_torch_says_which_have_started():
    unknown = diagnose(*[heartbeat(rank, collective(backend="nccl")) for rank in range(3)])
    assert "cannot tell" in write_report(unknown, lambda rank: "", final=True)
    timed = [heartbeat(rank, collective(backend="nccl", started=rank != 1)) for rank in range(3)]
    assert blame(*timed) == ("stalled GPU", [1])


def test_a_checkpoint_after_sigterm_is_given_time():
    saving = diagnose(heartbeat(0, signalled=True), heartbeat(1, collective(), signalled=True))
    slow = diagnose(heartbeat(0, collective(), signalled=True), heartbeat(1, collective(), signalled=True))
    tangled = diagnose(heartbeat(0, collective()), heartbeat(1, collective(operation="broadcast"), signalled=True))
    assert [found.is_tangled_by_a_signal for found in (saving, slow, tangled)] == [False, False, True]


def test_a_rank_that_has_gone_matters_only_when_nobody_else_is_missing():
    def is_doomed(wait, other_wait=None, **gone):
        ranks = heartbeat(0, wait, dead=[2]), heartbeat(1, other_wait), heartbeat(2, **gone)
        return bool(diagnose(*ranks).waiting_for_vanished)

    gather = collective(operation="gather", backend="nccl")
    assert is_doomed(collective(), collective())
    assert is_doomed(transfer("recv", 2))
    assert is_doomed(gather, gather)
    assert not is_doomed(gather)
    assert not is_doomed(transfer("recv", 1))
    assert not is_doomed(collective(), collective(), left=True)


def arrivals(delay, ranks=3, buckets=4):
    times, now = [[] for _ in range(ranks)], 0.0
    for step in range(100):
        ready = [now + 0.1 + delay(step, rank) for rank in range(ranks)]
        for rank in range(ranks):
            times[rank] += [ready[rank] + 0.001 * bucket for bucket in range(buckets)]
        now = max(ready)
    return [{"0": own} for own in times]


def test_a_straggler_is_charged_once_for_the_buckets_of_a_step():
    rank, share = find_straggler(arrivals(lambda step, rank: 0.1 * (rank == 1)))
    assert (rank, share) == (1, pytest.approx(0.5, abs=0.03))


@pytest.mark.parametrize("ranks", [2, 8])
def test_jitter_a_pause_and_a_slight_lag_are_no_straggler(ranks):
    noise = random.Random(0)
    assert find_straggler(arrivals(lambda step, rank: noise.uniform(0, 0.1), ranks)) is None
    assert find_straggler(arrivals(lambda step, rank: 60 * (rank == 0 and step == 50), ranks)) is None
    assert find_straggler(arrivals(lambda step, rank: 0.005 * (rank == 0), ranks)) is None
