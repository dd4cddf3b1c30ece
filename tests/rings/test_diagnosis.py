"""Cases that need more hosts or ranks than a test can start."""

import random

import pytest

from rankwise.watchdog.beats import Beat, Position, Wait
from rankwise.watchdog.diagnosis import Diagnosis
from rankwise.watchdog.processes import Process
from rankwise.watchdog.report import write_report
from rankwise.watchdog.stragglers import find_straggler


def beat(rank, waits_with=None, seconds=70, group="0", operation="all_reduce", **state):
    waits = [Wait(group, f"ring {group}", list(waits_with), operation, seconds, 1800)] if waits_with else []
    return Beat.decode(Beat(rank, 1, 1, Position("step 9"), waits=waits, **state).encode())


def diagnose(*beats):
    return Diagnosis({beat.rank: beat for beat in beats})


def test_a_silent_rank_on_another_host_is_named_in_a_short_report():
    beats = [beat(rank, range(512), age=60 * (rank == 300)) for rank in range(512)]
    found = diagnose(*beats)
    assert (found.culprits, found.worth_a_notice, found.overdue, found.hopeless) == (
        [300],
        True,
        False,
        False,
    )
    lines = write_report(found, [Process(f"node{r // 8}", r, "", 0) for r in range(512)], False, True).splitlines()
    assert lines[1].startswith("  rank 300 (host node37, pid 300) does not answer")
    assert lines[2].startswith("  ranks 0-299, 301-511 waited 70 s in all_reduce on ring 0")
    assert len(lines) == 4


def test_blame_follows_the_chain_to_the_rank_that_waits_for_nobody():
    found = diagnose(beat(0, [0, 1], group="1"), beat(1, [1, 2], group="2"), beat(2), beat(3))
    assert found.culprits == [2]


def test_a_rank_in_another_call_on_the_same_ring():
    found = diagnose(beat(0, range(3)), beat(1, range(3), operation="barrier"), beat(2, range(3)))
    assert (found.kind, found.culprits) == ("astray", [1])


def test_only_a_call_that_would_never_raise_is_ended_by_the_clock():
    waiting = beat(0, range(2), seconds=1800)
    assert not diagnose(waiting, beat(1)).overdue
    waiting.waits[0].raises = False
    assert diagnose(waiting, beat(1)).overdue
    waiting.waits[0].seconds = 1799.9
    assert not diagnose(waiting, beat(1)).overdue


def test_a_checkpoint_after_sigterm_is_given_time():
    assert not diagnose(beat(0, signalled=True), beat(1, range(2), signalled=True)).hopeless


def test_a_rank_that_ended_matters_only_to_those_that_wait_for_it():
    assert not diagnose(beat(0, [0, 1], dead=[2]), beat(1), beat(2, left=True)).hopeless
    assert diagnose(beat(0, [0, 2], dead=[2]), beat(1), beat(2)).hopeless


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
