"""Waste, mixing and order, on lengths made here."""

from itertools import combinations

import numpy as np
import pytest

from rankwise.planning import Planner, PlanOptions, as_lengths, mates_again, measure, measure_plan
from rankwise.planning.edges import least_padding_edges

RNG = np.random.default_rng(11)
SETS = {
    "speech": (as_lengths(np.round(RNG.beta(5, 2, 20_000) * 20, 2)), 200, 0.01),
    "long tail": (as_lengths(np.minimum(RNG.lognormal(5, 0.8, 30_000), 4096).astype(int)), 8192, 0.025),
    "outliers": (as_lengths(np.append(RNG.integers(20, 200, 20_000), [3000, 4000])), 4096, 0.02),
    "ties": (as_lengths(RNG.choice([64, 128, 512], 20_000)), 4096, 0.005),
}
TEXT = SETS["long tail"][0]


def planned(lengths, world, epoch=0, seed=0, **options):
    return Planner(as_lengths(lengths), PlanOptions(**options), world).plan(seed, epoch)


def longest_by_step(plan, lengths):
    return np.array([[lengths[plan.batch(batch)].max() for batch in step] for step in plan.table])


@pytest.mark.parametrize("order", ["stratified", "synced", "per_rank"])
@pytest.mark.parametrize("name", SETS)
def test_little_waste_and_new_mates(name, order):
    lengths, budget, most = SETS[name]
    first, second = (planned(lengths, 8, epoch, max_tokens=budget, order=order) for epoch in (0, 1))
    assert measure_plan(lengths, first).waste < (most if order == "synced" else 1.5 * most)
    assert mates_again(first.labels(len(lengths)), second.labels(len(lengths))) <= 0.15


@pytest.mark.parametrize("name", SETS)
def test_packing_is_near_the_floor(name):
    lengths, budget, _ = SETS[name]
    first, second = (planned(lengths, 8, epoch, max_tokens=budget, packed=True) for epoch in (0, 1))
    floor = np.ceil(lengths.sum() / (8 * budget))
    assert len(first) <= max(floor + 1, floor * 1.005)
    assert measure_plan(lengths, first, packed=True).waste < 0.001
    assert mates_again(first.labels(len(lengths)), second.labels(len(lengths))) <= 0.15


def test_packing_matches_attention_cost_within_a_step():
    plan = planned(TEXT, 8, max_tokens=8192, packed=True)
    attention = measure_plan(as_lengths(TEXT**2), plan, packed=True)
    dealt_blindly = np.random.default_rng(0).permutation(plan.table.ravel()).reshape(-1, 8)
    blind = measure(TEXT**2, plan.members, plan.bounds, dealt_blindly, packed=True)
    assert attention.waste < blind.waste / 3


def test_quadratic_length_matches_ranks_on_attention_cost():
    costs = as_lengths(TEXT + TEXT**2 / 512)
    plain, aware = (planned(TEXT, 8, max_tokens=40_000, order="per_rank", quadratic_length=q) for q in (None, 512))
    assert measure_plan(costs, aware).waiting < 0.02 < 0.2 < measure_plan(costs, plain).waiting


def test_two_sides_waste_less_than_half_of_one():
    lengths = as_lengths(RNG.lognormal([4, 4.5], 0.4, (9000, 2)).astype(int))
    both, first = planned(lengths, 8, max_tokens=4096), planned(lengths[:, 0], 8, max_tokens=1500)
    assert measure_plan(lengths, both).waste < measure_plan(lengths, first).waste / 2


def test_orders():
    synced, per_rank, fixed = (
        np.log(longest_by_step(planned(TEXT, 2, max_tokens=8192, order=order), TEXT))
        for order in ("synced", "per_rank", "fixed")
    )
    assert np.corrcoef(synced.T)[0, 1] > 0.99
    assert abs(np.corrcoef(synced[1:, 0], synced[:-1, 0])[0, 1]) < 0.15  # no sawtooth
    assert np.corrcoef(per_rank.T)[0, 1] < 0.5
    assert (np.diff(fixed, axis=0) >= 0).all()


def test_seed_and_epoch_do_not_alias():
    plans = [planned(TEXT, 2, epoch, seed, max_tokens=8192) for seed, epoch in [(0, 1), (1, 0), (0, 0), (0, 0)]]
    firsts = [next(plan.batches(0)) for plan in plans]
    assert firsts[2] == firsts[3]
    assert all(a != b for a, b in combinations(firsts[:3], 2))


def test_without_shuffling_seed_and_epoch_change_nothing():
    first, second = (planned(TEXT, 2, n, n, max_tokens=8192, shuffle=False) for n in (0, 5))
    assert list(first.batches(1)) == list(second.batches(1))


def test_costliest_steps_come_first():
    plan = planned(TEXT, 2, max_tokens=8192, costliest_first=True)
    usage = measure_plan(TEXT, plan)
    assert longest_by_step(plan, TEXT)[:4].max() == TEXT.max()
    assert usage.sizes[:4].max() == usage.sizes.max()
    assert usage.padded[:4].max() == usage.padded.max()


def test_edges_are_the_best_choice():
    lengths = np.random.default_rng(2).integers(1, 25, 60).astype(float)

    def padded(edges):
        return np.asarray(edges)[np.searchsorted(edges, lengths)].sum()

    best = min(padded([*rest, lengths.max()]) for rest in combinations(np.unique(lengths)[:-1], 3))
    assert padded(least_padding_edges(lengths, 4, PlanOptions(100))) == best


@pytest.mark.parametrize(
    ("lengths", "budget", "world", "sizes", "fillers"),
    [
        ([10, 10, 5, 5], 10, 2, [1, 1, 1, 1], 0),
        ([500] * 8 + [2000] * 2, 4000, 1, [2, 8], 0),
        ([1.0] * 5 + [20.0], 50, 1, [1, 5], 0),
        ([10, 10, 10], 10, 2, [1, 1, 1, 1], 1),
        ([3], 10, 4, [1, 1, 1, 1], 3),
        ([0, 0, 0], 10, 1, [3], 0),
    ],
)
def test_small_cases(lengths, budget, world, sizes, fillers):
    plan = planned(lengths, world, max_tokens=budget)
    found = sorted(np.diff(plan.bounds).tolist())
    assert found == sizes
    assert plan.fillers == fillers


def test_measures_on_a_worked_case():
    usage = measure(np.array([4.0, 2, 3, 1]), np.arange(4), np.array([0, 2, 3, 4]), np.array([[0, 1], [2, 2]]))
    assert (usage.paid, usage.padding, usage.waiting) == (18, 2 / 18, 5 / 18)
    assert mates_again(np.array([0, 0, 0, 1]), np.array([0, 0, 1, 1])) == pytest.approx(1 / 3)


def test_a_side_that_is_the_same_fraction_throughout():
    plan = planned([(10.24, 1)] * 1000, 1, max_tokens=(300, 800))
    assert (len(plan), np.diff(plan.bounds).max()) == (35, 29)


@pytest.mark.parametrize("order", ["stratified", "synced"])
def test_a_budget_far_above_the_data_gives_one_level_row(order):
    lengths = as_lengths(np.tile(TEXT, 4))
    plan = planned(lengths, 8, max_tokens=1e12, packed=True, order=order)
    assert len(plan) == 1
    assert sorted(plan.members) == list(range(len(lengths)))
    assert measure_plan(lengths, plan, packed=True).waste < 0.01


def test_packing_graphs_fills_both_budgets():
    rng = np.random.default_rng(4)
    nodes = rng.lognormal(3, 0.5, 10_000).astype(int)
    graphs = as_lengths(np.stack([nodes, nodes * rng.integers(1, 6, len(nodes))], axis=1))
    budgets = (600, 1800)
    first, second = (planned(graphs, 4, epoch, max_tokens=budgets, packed=True) for epoch in (0, 1))
    assert (np.add.reduceat(graphs[first.members], first.bounds[:-1]) <= budgets).all()
    assert len(first) <= 1.04 * np.max(graphs.sum(axis=0) / budgets) / 4
    assert mates_again(first.labels(len(graphs)), second.labels(len(graphs))) <= 0.15
