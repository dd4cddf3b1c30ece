"""What holds under `batch_size`, groups and any cost, with every other option, and through a resume."""

from collections import Counter
from dataclasses import replace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise.planning import Buckets, FixedShapes, Planner, PlanOptions, StepSize, TimeRates, as_lengths
from tests.planning.test_guarantees import lengths_sets
from tests.planning.test_steps import optimizer_steps

EDGES = [10, 50, 100]
KINDS = {
    "padded": (1, {}),
    "quadratic": (1, {"quadratic_length": 40}),
    "measured": (1, {"quadratic_length": "auto", "measured_time": TimeRates(1, 0.01, 1e-4)}),
    "packed": (1, {"packed": True}),
    "packed, quadratic": (1, {"packed": True, "quadratic_length": 40}),
    "two-sided": (2, {}),
    "three-sided": (3, {}),
    "packed, three-sided": (3, {"packed": True}),
    "product": (2, {"cost": lambda frames, labels: frames * labels / 40}),
    "square": (1, {"cost": lambda residues: residues**2 / 50}),
    "rows": (1, {"row_length": 30}),
    "shapes": (1, {"buckets": FixedShapes(3, length_multiple=4)}),
    "buckets": (1, {"buckets": Buckets(EDGES)}),
}
ranks = st.sampled_from([1, 2, 3, 8])


@st.composite
def jobs(draw):
    """Lengths, groups and options."""
    rng = np.random.default_rng(draw(st.integers(0, 100)))
    lengths = draw(lengths_sets)
    sides, options = KINDS[draw(st.sampled_from(sorted(KINDS)))]
    if sides > 1:
        lengths = np.column_stack([lengths, rng.integers(0, 101, (len(lengths), sides - 1))])
    group_count = draw(st.sampled_from([0, 0, 2, 9]))
    groups = np.minimum(rng.geometric(0.4, len(lengths)), group_count) if group_count else None
    size = draw(st.sampled_from([1, 2, 5, 16]))
    sizes = draw(
        st.sampled_from(
            [
                {"batch_size": size},
                {"batch_size": size},
                {"batch_size": size, "max_tokens": 320},
                {"batch_size": size, "max_batch_size": size},
                {"batch_size": size, "max_batch_size": size, "step_tokens": 2000},
                {"max_tokens": 700},
                {"max_tokens": 700, "step_tokens": 5000},
                {"max_tokens": 320, "step_tokens": 600, "max_batch_size": 3},
            ]
        )
    )
    options = PlanOptions(
        order=draw(st.sampled_from(["stratified", "stratified", "synced", "per_rank", "fixed"])),
        shuffle=draw(st.sampled_from([True, True, False])),
        costliest_first=draw(st.sampled_from([False, False, True])),
        sync_groups=groups is not None and draw(st.booleans()),
        loss_unit=draw(st.sampled_from([None, "examples", "tokens"])),
        **sizes,
        **options,
    )
    return as_lengths(lengths), groups, options


def memory(lengths, options):
    """Of one batch of these lengths, by the definition."""
    rows = lengths if options.packed else np.broadcast_to(lengths.max(axis=0), lengths.shape)
    each = options.cost(*rows.reshape(len(rows), -1).T) if options.cost else rows
    return each.sum() + options.row_length * len(rows)


def check_epoch(planner, lengths, groups, options, epoch):
    plan = planner.plan(5, epoch)
    assert len(plan) == planner.steps
    assert sorted(plan.table.ravel()) == list(range(len(plan.bounds) - 1))
    assert Counter(plan.members[plan.bounds[plan.fillers] :].tolist()) == Counter(range(len(lengths)))
    longest = np.ceil(lengths.max(axis=0) / 4 + 0.01) * 4 if plan.shapes is not None else lengths.max(axis=0)
    limit = options.max_tokens or memory(np.array([longest] * options.batch_size), options)
    short_batches = Counter()
    for batch_id in range(len(plan.bounds) - 1):
        batch = plan.batch(batch_id)
        assert 1 <= len(batch) <= (options.max_batch_size or 4 * (options.batch_size or len(batch)))
        assert memory(lengths[batch], options) <= limit + 1e-6
        if groups is not None:
            assert len(set(groups[batch])) == 1
        if isinstance(options.buckets, Buckets):
            assert len(set(np.searchsorted(EDGES, lengths[batch]))) == 1
        if plan.shapes is not None:
            assert (plan.shapes[batch_id] >= (len(batch), lengths[batch].max())).all()
        if options.has_full_batches and batch_id >= plan.fillers and len(batch) < options.batch_size:
            short_batches[0 if groups is None else groups[batch[0]]] += 1
    if not isinstance(options.buckets, Buckets):
        assert max(short_batches.values(), default=0) <= 1
    if options.sync_groups:
        row_groups = groups[plan.members[plan.bounds[plan.table]]]
        assert (row_groups == row_groups[:, :1]).all()


@settings(max_examples=300)
@given(jobs(), ranks, st.integers(1, 3), ranks)
def test_limits_hold_and_other_ranks_get_the_same_steps(job, world, accumulation, other_world):
    lengths, groups, options = job
    first = Planner(lengths, options, world, accumulation=accumulation, groups=groups)
    kept = StepSize.of(options, world, accumulation)
    resumed = Planner(lengths, options, other_world, kept=kept, groups=groups)
    for epoch in range(2):
        check_epoch(first, lengths, groups, options, epoch)
        check_epoch(resumed, lengths, groups, options, epoch)
        steps = optimizer_steps(first, epoch)
        if options.measured_time is None:
            assert optimizer_steps(resumed, epoch) == steps
        if options.step_tokens and not options.batch_size:
            assert all(len(step) == 1 or lengths[step].sum() <= options.step_tokens + 1e-6 for step in steps)


@settings(max_examples=200)
@given(jobs(), ranks, st.integers(1, 3))
def test_only_the_size_of_a_step_decides_how_many_there_are(job, world, accumulation):
    lengths, groups, options = job

    def planned(**changes):
        return Planner(lengths, replace(options, **changes), world, accumulation=accumulation, groups=groups)

    planner = planned()
    steps = -(-planner.steps // planner.accumulation)
    if options.batch_size and not options.step_tokens and groups is None and not isinstance(options.buckets, Buckets):
        batches = -(-len(lengths) // (world * options.batch_size))
        assert steps == -(-batches // accumulation)
        assert options.max_tokens or (planner.steps, planner.accumulation) == (batches, accumulation)
    if not options.is_sized_by_budget and not options.has_full_batches:
        assert optimizer_steps(planned(max_tokens=10**5), 0) == optimizer_steps(planner, 0) or options.measured_time
    if options.measured_time or (options.step_tokens and options.quadratic_length):
        unmatched = planned(quadratic_length=None, measured_time=None)
        assert -(-unmatched.steps // unmatched.accumulation) == steps
        assert not options.measured_time or (unmatched.steps, unmatched.accumulation) == (
            planner.steps,
            planner.accumulation,
        )
