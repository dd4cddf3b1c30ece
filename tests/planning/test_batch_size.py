"""A step's size, a batch's memory and its time are apart, on lengths made here."""

import numpy as np
import pytest

from rankwise import BucketLoader, DistributedBucketSampler, Mix
from rankwise.planning import Planner, PlanOptions, StepSize, TimeRates, as_lengths, mates_again, measure_plan, skew
from tests.planning.test_steps import optimizer_steps

RNG = np.random.default_rng(31)
SETS = {
    "text": as_lengths(np.minimum(RNG.lognormal(5, 0.7, 12_000), 2048).astype(int)),
    "speech": as_lengths(np.round(RNG.beta(4, 2, 12_000) * 20, 2)),
    "truncated": as_lengths(np.minimum(RNG.lognormal(6.5, 0.9, 8000), 1024).astype(int)),
}
TEXT = SETS["text"]


def stock_waste(lengths, batch_size, ranks=8):
    shuffled = np.random.default_rng(0).permutation(lengths)
    steps = shuffled[: len(lengths) - len(lengths) % (batch_size * ranks)].reshape(-1, batch_size * ranks)
    return 1 - steps.mean() / steps.max(axis=1).mean()


@pytest.mark.parametrize("unit", [None, "tokens"])
@pytest.mark.parametrize(("batch_size", "share"), [(1, 1), (2, 1), (4, 0.55), (16, 0.3)])
@pytest.mark.parametrize("name", SETS)
def test_waste_is_a_share_of_the_stock_loaders(name, batch_size, share, unit):
    lengths = SETS[name]
    planner = Planner(lengths, PlanOptions(batch_size=batch_size, loss_unit=unit), 8)
    first, second = planner.plan(0, 0), planner.plan(0, 1)
    assert measure_plan(lengths, first).waste <= share * stock_waste(lengths, batch_size)
    assert mates_again(first.labels(len(lengths)), second.labels(len(lengths))) <= 0.15
    assert batch_size < 4 or skew(lengths, first) <= 0.14


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("ranks", "batch_size"), [(1, 7), (3, 1), (3, 4), (8, 16)])
def test_fewer_batches_as_under_drop_last_still_hold_every_example(ranks, batch_size, packed):
    lengths = TEXT[:1003]
    batches = len(lengths) // (ranks * batch_size)
    plan = Planner(lengths, PlanOptions(batch_size=batch_size, epoch_batches=batches, packed=packed), ranks).plan(0, 0)
    assert (len(plan), sorted(plan.members)) == (batches, list(range(len(lengths))))
    assert measure_plan(lengths, plan, packed).padded.max() <= batch_size * lengths.max()


def test_where_no_batch_has_room_for_the_last_examples_the_steps_stay_and_accumulate():
    planner = Planner(as_lengths([10] * 35), PlanOptions(batch_size=4, epoch_batches=4), 2)
    plan = planner.plan(0, 0)
    assert (planner.steps, planner.accumulation) == (8, 2)
    assert sorted(plan.members) == list(range(35))
    assert np.diff(plan.bounds).max() <= 4


def test_memory_that_goes_by_rows_limits_them():
    plan = Planner(TEXT, PlanOptions(batch_size=8, row_length=10_000, loss_unit="tokens"), 8).plan(0, 0)
    assert np.diff(plan.bounds).max() <= 9


@pytest.mark.parametrize("sizes", [{"batch_size": 16}, {"step_tokens": 32_768, "max_tokens": 16_384}])
def test_quadratic_length_matches_ranks_and_keeps_the_number_of_steps(sizes):
    times = as_lengths(TEXT + TEXT**2 / 200)
    plain, matched = (Planner(TEXT, PlanOptions(**sizes, quadratic_length=q), 8) for q in (None, 200))
    assert (matched.steps, matched.accumulation) == (plain.steps, plain.accumulation)
    assert measure_plan(times, matched.plan(0, 0)).waste < 0.5 * measure_plan(times, plain.plan(0, 0)).waste


def test_step_tokens_at_the_tokens_of_a_stock_step_gives_about_its_steps():
    lengths = TEXT[:1600]
    step_tokens = lengths.sum() / 50
    for quadratic_length in (None, 300):
        options = PlanOptions(4096, step_tokens=step_tokens, quadratic_length=quadratic_length)
        assert 50 <= len(optimizer_steps(Planner(lengths, options, 1), 0)) <= 52


def test_quadratic_length_makes_no_example_oversize():
    assert sorted(DistributedBucketSampler([100, 5, 5], max_tokens=100, quadratic_length=10), key=len)[0] == [0]


def test_steps_of_one_band_need_few_more_batches_under_max_batch_size():
    options = {"max_tokens": 4096, "max_batch_size": 8, "order": "synced"}
    without, in_steps = (Planner(TEXT, PlanOptions(**options, step_tokens=size), 1) for size in (None, 16_384))
    assert in_steps.steps <= 1.35 * without.steps
    assert in_steps.plan(0, 0).fillers <= 0.01 * in_steps.steps


def test_a_loss_by_example_limits_the_examples_in_a_batch():
    sizes = np.diff(Planner(TEXT, PlanOptions(4096, loss_unit="examples"), 8).plan(0, 0).bounds)
    assert sizes.max() <= 2.3 * sizes.mean()


@pytest.mark.parametrize(
    "sizes", [{"batch_size": 8}, {"max_tokens": 2048}, {"max_tokens": 2048, "step_tokens": 20_000}]
)
@pytest.mark.parametrize("is_mix", [False, True])
def test_a_time_that_is_measured_within_an_epoch_keeps_its_batches(sizes, is_mix):
    lengths = TEXT[:3000]
    data = Mix({"all": range(3000)}, lengths={"all": lengths}) if is_mix else range(3000)
    trained = []
    for rank in range(2):
        options = {"num_replicas": 2, "rank": rank, "seed": 0, "quadratic_length": "auto", "collate_fn": list}
        loader = BucketLoader(data, lengths, **options, **sizes)
        whole, accumulation = len(loader), loader.accumulation
        batches = [batch for _, batch in zip(range(5 * accumulation), loader, strict=False)]
        state = loader.state_dict()
        loader.source.revise(measured_time=TimeRates(token=1, pair=0.01))
        loader.load_state_dict(state)
        batches += list(loader)
        assert (len(batches), len(loader), loader.accumulation) == (whole, whole, accumulation)
        trained += [index for batch in batches for index in batch]
    assert sorted(trained) == list(range(3000))


def test_dropping_oversize_examples_changes_no_other_step_of_a_mix():
    lengths = {"short": TEXT[:2000], "long": TEXT[2000:2500] * 2}

    def steps(max_tokens):
        mix = Mix(
            {name: own.tolist() for name, own in lengths.items()}, lengths=lengths, weights={"short": 1, "long": 1}
        )
        options = {"step_tokens": 40_000, "oversize": "drop", "num_replicas": 1, "rank": 0, "collate_fn": list}
        loader = BucketLoader(mix, mix.lengths, max_tokens=max_tokens, **options)
        found = [[]]
        for _ in loader:
            found[-1] += [] if loader.filler else loader.step.indices
            found += [[]] * loader.ends_step
        return [sorted(step) for step in found], mix.lengths

    (roomy, all_lengths), (tight, _) = steps(5000), steps(600)
    assert tight == [[index for index in step if all_lengths[index] <= 600] for step in roomy] != roomy


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give batch_size"),
        ({"batch_size": 8, "max_batch_size": 4}, "max_batch_size=4 is under batch_size=8"),
        ({"batch_size": 8, "max_batch_size": 8, "max_tokens": 50}, "never cut"),
        ({"batch_size": 8, "quadratic_length": "auto"}, "a sampler never sees"),
    ],
)
def test_sizes_that_cannot_be_met_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        DistributedBucketSampler([10] * 20, **options)


@pytest.mark.parametrize("measured_time", [None, TimeRates(1, 0.01)])
def test_the_rest_of_an_epoch_of_so_many_batches_takes_the_steps_that_are_left(measured_time):
    lengths, options = TEXT[:400], PlanOptions(batch_size=4, epoch_batches=50, measured_time=measured_time)
    done = np.arange(400) < 240
    assert Planner(lengths, options, 2, done, rows_a_step=1, rows_left=21).steps == 21


def test_steps_that_were_sized_by_a_budget_are_kept_whatever_a_row_holds():
    lengths, kept = TEXT[:400], StepSize(replicas=2, accumulation=1, max_tokens=4096)
    resumed = Planner(lengths, PlanOptions(batch_size=8, row_length=10_000), 2, kept=kept)
    assert -(-resumed.steps // resumed.accumulation) == Planner(lengths, PlanOptions(4096), 2).steps


@pytest.mark.parametrize(("batch_size", "most"), [(1, 0.8), (4, 0.55), (16, 0.3)])
def test_outliers_share_their_wait(batch_size, most):
    lengths = as_lengths(np.minimum(20 * (1 + np.random.default_rng(4).pareto(1.5, 12_000)), 4096).astype(int))
    plan = Planner(lengths, PlanOptions(batch_size=batch_size), 8).plan(0, 0)
    assert sorted(plan.members[plan.fillers :]) == list(range(len(lengths)))
    assert measure_plan(lengths, plan).waste <= most * stock_waste(lengths, batch_size)


@pytest.mark.parametrize(("groups", "most"), [(None, 0.15), (np.arange(len(TEXT)) % 2, 0.22)])
def test_a_measured_time_leaves_full_batches_in_fair_steps(groups, most):
    options = PlanOptions(max_tokens=4096, quadratic_length="auto", measured_time=TimeRates(1, 1 / 100))
    assert skew(TEXT, Planner(TEXT, options, 8, groups=groups).plan(0, 0)) < most


def test_a_lone_batch_keeps_its_size_but_for_the_longest_under_a_loss_by_token():
    by_example, by_token = (
        measure_plan(TEXT, Planner(TEXT, PlanOptions(batch_size=16, loss_unit=unit), 1).plan(0, 0))
        for unit in ("examples", "tokens")
    )
    assert set(by_example.sizes.ravel()) == {16}
    assert np.median(by_token.sizes) == by_token.sizes.max() == 18
    assert by_token.real.max() < 0.5 * by_example.real.max()
