"""Optimizer steps that are chosen first, by `step_tokens` or from an earlier run, and then split for the ranks."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise.planning import Buckets, FixedShapes, Planner, PlanOptions, StepSize, as_lengths
from tests.planning.test_guarantees import lengths_sets

EDGES = [10, 50, 100]
KINDS = {
    "padded": {},
    "quadratic": {"quadratic_length": 400},
    "packed": {"packed": True},
    "two-sided": {},
    "two budgets": {},
    "packed, two-sided": {"packed": True},
    "packed, two budgets": {"packed": True},
    "shapes": {"buckets": FixedShapes(3, length_multiple=4)},
    "buckets": {"buckets": Buckets(EDGES, repeats=[1, 2, 1])},
    "sized buckets": {"buckets": Buckets(EDGES, batch_size=[5, 2, 1])},
}
ranks = st.sampled_from([1, 2, 3, 4, 8, 11])
budgets = st.sampled_from([200, 256.5, 400, 1000, 10**6])


@st.composite
def jobs(draw):
    """Lengths, and a function from budgets to the options."""
    lengths = draw(lengths_sets)
    kind = draw(st.sampled_from(sorted(KINDS)))
    if "two" in kind:
        lengths = np.stack([lengths, np.random.default_rng(0).integers(0, 101, len(lengths))], axis=1)
    common = {
        "order": draw(st.sampled_from(["stratified", "stratified", "synced", "per_rank", "fixed"])),
        "shuffle": draw(st.sampled_from([True, True, False])),
        "max_batch_size": draw(st.sampled_from([None, None, 5])),
        "costliest_first": draw(st.booleans()),
        "oversize": "error" if kind == "shapes" else draw(st.sampled_from(["error", "alone"])),
    }

    def options(max_tokens, step_tokens=None):
        if common["oversize"] == "alone" and kind != "sized buckets":
            max_tokens /= 3
        if "two budgets" in kind:
            max_tokens = (max_tokens, max_tokens * 0.75)
            step_tokens = step_tokens and (step_tokens, step_tokens * 0.75)
        return PlanOptions(max_tokens, step_tokens=step_tokens, **common, **KINDS[kind])

    return as_lengths(lengths), options


def optimizer_steps(planner, epoch):
    plan = planner.plan(5, epoch)
    assert len(plan) == planner.steps
    groups = [plan.table[row : row + planner.accumulation].ravel() for row in range(0, len(plan), planner.accumulation)]
    return [sorted(int(i) for batch in group if batch >= plan.fillers for i in plan.batch(batch)) for group in groups]


def check_batches(planner, lengths, options, epoch):
    plan = planner.plan(5, epoch)
    assert sorted(plan.table.ravel()) == list(range(len(plan.bounds) - 1))
    costs = lengths + lengths**2 / (options.quadratic_length or np.inf)
    for batch_id in plan.table.ravel():
        batch = plan.batch(batch_id)
        assert 1 <= len(batch) <= (options.max_batch_size or len(batch))
        cost = costs[batch].sum(axis=0) if options.packed else len(batch) * costs[batch].max(axis=0)
        cost = cost if isinstance(options.max_tokens, tuple) else np.sum(cost)
        assert np.all(cost <= np.add(options.max_tokens, 1e-9)) or (options.oversize == "alone" and len(batch) == 1)
        if isinstance(options.buckets, Buckets):
            (bucket,) = set(np.searchsorted(EDGES, lengths[batch]))
            assert options.buckets.batch_size is None or len(batch) <= options.buckets.batch_size[bucket]
        if isinstance(options.buckets, FixedShapes):
            rows, width = plan.shape(batch_id)
            assert len(batch) <= rows <= options.max_tokens / width
            assert lengths[batch].max() <= width
    if plan.shapes is not None:
        assert len(np.unique(plan.shapes, axis=0)) <= options.buckets.count
    count = planner.accumulation * plan.table.shape[1]
    missing = [max(0, count - len(step)) for step in optimizer_steps(planner, epoch)]
    assert plan.fillers == sum(missing)


@settings(max_examples=40)
@given(
    jobs(), st.sampled_from([60, 300, 1000, 3200, 10**7]), st.lists(st.tuples(ranks, budgets), min_size=2, max_size=2)
)
def test_step_tokens_gives_the_same_steps_on_any_hardware(job, step_tokens, machines):
    lengths, options_for = job
    options = [options_for(budget, step_tokens) for _, budget in machines]
    first, second = (Planner(lengths, one, world) for one, (world, _) in zip(options, machines, strict=True))
    assert first.mean_step == second.mean_step
    repeats = getattr(options[0].buckets, "repeats", None)
    times = np.take(repeats, np.searchsorted(EDGES, lengths)) if repeats else np.ones(len(lengths), dtype=int)
    for epoch in range(2):
        steps = optimizer_steps(first, epoch)
        assert steps == optimizer_steps(second, epoch)
        assert Counter(index for step in steps for index in step) == dict(enumerate(times))
        for step in steps:
            total = lengths[step].sum(axis=0 if isinstance(options[0].step_tokens, tuple) else None)
            assert len(step) == 1 or np.all(total <= np.add(options[0].step_tokens, 1e-9))
        check_batches(first, lengths, options[0], epoch)
        check_batches(second, lengths, options[1], epoch)


@settings(max_examples=40)
@given(jobs(), ranks, st.integers(1, 4), budgets, ranks, budgets)
def test_a_resume_keeps_the_earlier_steps(job, old_world, accumulation, old_budget, world, budget):
    lengths, options_for = job
    old_options, options = options_for(old_budget), options_for(budget)
    earlier = Planner(lengths, old_options, old_world, accumulation=accumulation)
    resumed = Planner(lengths, options, world, kept=StepSize(old_world, accumulation, old_options.max_tokens))
    assert resumed.mean_step == earlier.mean_step
    for epoch in range(3):
        assert optimizer_steps(resumed, epoch) == optimizer_steps(earlier, epoch)
        if (world, budget) == (old_world, old_budget):
            assert (resumed.plan(5, epoch).table == earlier.plan(5, epoch).table).all()
        else:
            check_batches(resumed, lengths, options, epoch)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("oversize", ["drop", "alone"])
@pytest.mark.parametrize(("old_budget", "budget"), [(60, 90), (90, 60)])
def test_examples_that_are_oversize_under_one_budget(old_budget, budget, oversize, packed):
    lengths = as_lengths(np.random.default_rng(0).integers(1, 101, 150))
    options = PlanOptions(budget, oversize=oversize, packed=packed)
    old_options = replace(options, max_tokens=old_budget)
    most = budget if oversize == "drop" else np.inf

    earlier = Planner(lengths, old_options, 4)
    resumed = Planner(lengths, options, 3, kept=StepSize(4, 1, old_budget))
    expected = [[i for i in step if lengths[i] <= most] for step in optimizer_steps(earlier, 1)]
    assert optimizer_steps(resumed, 1) == expected
    check_batches(resumed, lengths, options, 1)

    roomy = Planner(lengths, replace(options, max_tokens=100, step_tokens=900), 4)
    tight = Planner(lengths, replace(options, step_tokens=900), 3)
    expected = [[i for i in step if lengths[i] <= most] for step in optimizer_steps(roomy, 1)]
    assert optimizer_steps(tight, 1) == expected
    check_batches(tight, lengths, options, 1)
