"""Each optimizer step is a fair sample of the lengths, on lengths made here."""

from functools import cache

import numpy as np
import pytest

from rankwise.planning import Buckets, FixedShapes, Planner, PlanOptions, as_lengths, measure, measure_plan, skew
from rankwise.planning.measures import skew_of_steps
from rankwise.planning.ordering import stratified_order

RNG = np.random.default_rng(23)
TEXT = as_lengths(np.minimum(RNG.lognormal(5, 0.7, 15_000), 2048).astype(int))
SPEECH = as_lengths(np.round(RNG.beta(4, 2, 12_000) * 20, 2))
TWO_KINDS = as_lengths(np.append(RNG.normal(40, 8, 9000), RNG.normal(300, 60, 3000)).clip(1).astype(int))
PAIRS = as_lengths(RNG.lognormal([4, 4.5], 0.4, (9000, 2)).astype(int))
JOBS = {
    "text": (TEXT, {"max_tokens": 8192}),
    "speech": (SPEECH, {"max_tokens": 250}),
    "two kinds": (TWO_KINDS, {"max_tokens": 4096}),
    "two-sided": (PAIRS, {"max_tokens": 4096}),
    "fixed shapes": (TEXT, {"max_tokens": 8192, "buckets": FixedShapes(8)}),
    "buckets": (SPEECH, {"max_tokens": 250, "buckets": Buckets(range(2, 21, 2))}),
    "packed": (TEXT, {"max_tokens": 2048, "packed": True}),
}


@cache
def planner_for(job, replicas, accumulation=1, **more):
    lengths, options = JOBS[job]
    return Planner(lengths, PlanOptions(**options, **more), replicas, accumulation=accumulation)


def largest_gap(step, dataset):
    """The definition of skew, one length at a time."""
    return max(
        abs(step[step <= length].sum() / step.sum() - dataset[dataset <= length].sum() / dataset.sum())
        for length in np.unique(dataset)
    )


def test_skew_follows_its_definition():
    lengths = as_lengths(np.random.default_rng(1).integers(0, 30, 200))
    plan = Planner(lengths, PlanOptions(100, order="synced"), 2).plan(0, 0)
    steps = [np.concatenate([*map(plan.batch, plan.table[row : row + 3].ravel())]) for row in range(0, len(plan), 3)]
    assert skew(lengths, plan, 3) == pytest.approx(np.mean([largest_gap(lengths[step], lengths) for step in steps]))


@pytest.mark.parametrize("job", JOBS)
def test_a_step_on_eight_ranks_is_fair(job):
    assert skew(JOBS[job][0], planner_for(job, 8).plan(0, 0)) <= 0.13


@pytest.mark.parametrize("job", JOBS)
def test_any_four_rows_on_two_ranks_are_fair(job):
    lengths = JOBS[job][0].reshape(len(JOBS[job][0]), -1).sum(axis=1)
    row = planner_for(job, 2).plan(0, 0).labels(len(lengths), by_step=True)
    assert max(skew_of_steps(lengths, (row + shift) // 4) for shift in range(4)) <= 0.16


def test_two_sided_steps_span_each_side():
    plan = planner_for("two-sided", 8).plan(0, 0)
    assert max(skew(PAIRS[:, side], plan) for side in (0, 1)) < 0.22


def test_per_rank_steps_are_fair_and_synced_ones_are_not():
    assert skew(TEXT, planner_for("text", 8, order="per_rank").plan(0, 0)) <= 0.13
    assert skew(TEXT, planner_for("text", 8, order="synced").plan(0, 0)) > 0.6


@pytest.mark.parametrize("accumulation", [2, 3, 8])
def test_with_accumulation_ranks_share_a_band_and_the_step_stays_fair(accumulation):
    planner = planner_for("text", 8, accumulation)
    plan = planner.plan(0, 0)
    assert (planner.steps, planner.accumulation) == (planner_for("text", 8).steps, accumulation)
    assert skew(TEXT, plan, accumulation) <= 0.13
    attention = as_lengths(TEXT**2)
    spanning = measure_plan(attention, planner_for("text", 8).plan(0, 0))
    assert measure_plan(attention, plan).waiting < 0.85 * spanning.waiting


@pytest.mark.parametrize("job", ["text", "speech", "two kinds"])
def test_steps_are_level_in_examples_and_tokens(job):
    usage = measure_plan(JOBS[job][0], planner_for(job, 8).plan(0, 0))
    examples, tokens = usage.sizes.sum(axis=1), usage.real.sum(axis=1)
    assert examples.std() < 0.2 * examples.mean()
    assert tokens.std() < 0.1 * tokens.mean()


@pytest.mark.parametrize(("lengths", "quadratic_length", "budget"), [(TEXT, 200, 30_000), (SPEECH, 10, 700)])
def test_with_the_cost_known_ranks_are_nearly_as_busy_as_when_synced(lengths, quadratic_length, budget):
    costs = as_lengths(lengths + lengths**2 / quadratic_length)
    busy = {}
    for order in ("stratified", "synced"):
        plan = Planner(lengths, PlanOptions(budget, order, quadratic_length=quadratic_length), 8).plan(0, 0)
        busy[order] = 1 - measure_plan(costs, plan).waste
    assert busy["stratified"] >= 0.97 * busy["synced"]


def test_a_small_buffer_gives_fair_steps():
    assert skew(TEXT[:1500], Planner(TEXT[:1500], PlanOptions(4096), 8, mix=False).plan(0, 0)) <= 0.13


def test_a_rank_orders_its_interchangeable_batches_by_its_own_seed():
    plan = planner_for("fixed shapes", 8).plan(0, 0)
    assert (plan.table != plan.rows).mean() > 0.3
    assert (plan.shapes[plan.table] == plan.shapes[plan.rows]).all()


@pytest.mark.parametrize(("replicas", "rows", "most"), [(8, 1, 0.135), (2, 4, 0.16), (20, 1, 0.135)])
def test_ranks_that_cut_alone_order_their_batches_into_fair_steps(replicas, rows, most):
    count, lengths, steps = 100, [], []
    for rank in range(replicas):
        own = np.random.default_rng(rank).choice(SPEECH, 1800)
        plan = Planner(own, PlanOptions(300), count, mix=False).plan(0, 0)
        usage = measure(own, plan.members, plan.bounds, np.arange(count))
        order = stratified_order(usage.padded / usage.sizes, usage.padded, rank, replicas, seed=3)
        assert sorted(order) == list(range(count))
        lengths.append(own[plan.members])
        steps.append(np.repeat(np.argsort(order), usage.sizes) // rows)
    assert skew_of_steps(np.concatenate(lengths), np.concatenate(steps)) <= most


@pytest.mark.parametrize("job", ["text", "speech", "two-sided", "packed"])
@pytest.mark.parametrize("replicas", [1, 3, 5, 8])
def test_step_tokens_gives_fair_full_steps_that_waste_little(job, replicas):
    lengths, options = JOBS[job]
    step_tokens = 8 * options["max_tokens"]
    planner = planner_for(job, replicas, step_tokens=step_tokens)
    plan = planner.plan(0, 0)
    assert planner.accumulation == -(-8 // replicas)
    assert planner.mean_step[1] > 0.85 * step_tokens
    assert skew(lengths, plan, planner.accumulation) <= 0.13
    assert measure_plan(lengths, plan, "packed" in options).waste < 0.15


def test_a_step_gets_more_batches_than_fit_only_to_waste_less():
    roomy = Planner(TEXT, PlanOptions(32_768, step_tokens=65_536), 3)
    assert roomy.accumulation > 1
    assert measure_plan(TEXT, roomy.plan(0, 0)).waste < 0.15
    assert Planner(TEXT, PlanOptions(10**6, step_tokens=65_536), 1).accumulation == 1


def test_ranks_do_not_wait_for_buckets_that_cost_far_more():
    buckets = Buckets([50, 100, 200, 400, 800, 2048], batch_size=[16] * 6)
    plans = [
        Planner(TEXT, PlanOptions(32_768, order, buckets=buckets), 8).plan(0, 0) for order in ("stratified", "synced")
    ]
    stratified, synced = (measure_plan(TEXT, plan).waiting for plan in plans)
    assert stratified < synced + 0.1
