"""Labels of groups, and what batches of one size do with groups."""

import numpy as np
import pytest
import torch

from rankwise.planning import Planner, PlanOptions, as_lengths, measure_plan
from rankwise.planning.groups import as_groups

LENGTHS = as_lengths(np.random.default_rng(0).lognormal(3.5, 0.7, 12_000).clip(1, 200).astype(int))
GROUPS = np.random.default_rng(1).choice(4, len(LENGTHS), p=[0.5, 0.3, 0.15, 0.05]).astype(np.int32)


@pytest.mark.parametrize(
    ("labels", "distinct"),
    [
        (list(torch.tensor([7, 3, 7, 3])), [7, 3]),
        ([tuple(row) for row in torch.tensor([[1, 2], [2, 1], [1, 2], [2, 1]])], [(1, 2), (2, 1)]),
        ([np.array([1, 2]), None, [1, 2], None], [(1, 2), None]),
        (np.array([2**63 + 1, 2**63, 2**63 + 1, 2**63], dtype=np.uint64), [2**63 + 1, 2**63]),
        ([1, "1", 1, "1"], [1, "1"]),
    ],
)
def test_labels_compare_by_value(labels, distinct):
    groups = as_groups(labels)
    assert groups.numbers.tolist() == [0, 1, 0, 1]
    assert groups.labels == distinct


@pytest.mark.parametrize("sync_groups", [False, True])
def test_full_batches_of_groups_are_matched_by_length(sync_groups):
    options = PlanOptions(batch_size=8, max_batch_size=8, sync_groups=sync_groups)
    plan = Planner(LENGTHS, options, 8, groups=GROUPS).plan(0, 0)
    assert measure_plan(LENGTHS, plan).waste < 0.1
    if not sync_groups:
        groups_of_rows = GROUPS[plan.members[plan.bounds[:-1]]][plan.table]
        assert np.mean(abs((groups_of_rows == 0).sum(axis=1) - 4) <= 1) > 0.98


def test_a_step_of_full_batches_divides_by_the_usual_ranks():
    step_tokens = 9.3 * 6 * LENGTHS.mean()
    plan = Planner(LENGTHS, PlanOptions(batch_size=6, max_batch_size=6, step_tokens=step_tokens), 8).plan(0, 0)
    assert plan.filler.mean() < 0.01
