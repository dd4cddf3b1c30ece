"""Checkpoints resume by planning again, so these orders must give the plans that the first release gave."""

import hashlib

import numpy as np
import pytest

from rankwise.planning import Buckets, FixedShapes, Planner, PlanOptions, as_lengths

LENGTHS = 1 + np.arange(3000) ** 2 * 7919 % 1009 * (np.arange(3000) % 7) // 9
JOBS = {
    "padded": (LENGTHS, {}),
    "seconds": (LENGTHS / 10, {"quadratic_length": 50, "costliest_first": True}),
    "packed": (LENGTHS, {"packed": True}),
    "two-sided": (np.stack([LENGTHS, LENGTHS[::-1] // 3], axis=1), {}),
    "fixed shapes": (LENGTHS, {"buckets": FixedShapes(4, 8)}),
    "buckets": (LENGTHS, {"buckets": Buckets([100, 300, 700], repeats=[2, 1, 1])}),
}
DIGESTS = {
    "padded": "394fcd3a95c8964c",
    "seconds": "4414b213f2edcae5",
    "packed": "7eb27bcc57683e7d",
    "two-sided": "a21f115300fb2460",
    "fixed shapes": "2a3b8a3c9ac9069a",
    "buckets": "e225a8882ea9a09a",
}


def digest(job):
    lengths, options = JOBS[job]
    batches = []
    for order in ("synced", "fixed"):
        plan = Planner(as_lengths(lengths), PlanOptions(4096, order, **options), 3).plan(7, 1)
        batches += [list(plan.batches(rank)) for rank in range(3)]
    return hashlib.sha256(repr(batches).encode()).hexdigest()[:16]


@pytest.mark.parametrize("job", JOBS)
def test_plans_are_those_of_the_first_release(job):
    assert digest(job) == DIGESTS[job]
