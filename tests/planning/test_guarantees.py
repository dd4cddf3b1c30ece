"""What holds for any lengths, options and number of ranks."""

from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise.planning import Buckets, FixedShapes, Planner, PlanOptions, as_lengths

KINDS = {
    "uniform": lambda rng, n: rng.integers(0, 101, n),
    "seconds": lambda rng, n: rng.uniform(0, 100, n),
    "tenths": lambda rng, n: rng.integers(1, 1000, n) / 10,
    "tail": lambda rng, n: np.minimum(rng.lognormal(2, 1, n).astype(int), 100),
    "ties": lambda rng, n: rng.choice([0, 7, 50, 51, 100], n),
    "equal": lambda rng, n: np.full(n, rng.integers(0, 101)),
    "near ties": lambda rng, n: 50 + rng.integers(-2, 3, n) * 1e-14,
}
lengths_sets = st.builds(
    lambda kind, count, seed: KINDS[kind](np.random.default_rng(seed), count),
    st.sampled_from(sorted(KINDS)),
    st.one_of(st.integers(1, 20), st.integers(1, 600)),
    st.integers(0, 1000),
)
budgets = st.sampled_from([100, 101.5, 150, 256, 1000, 10**6])
replicas = st.sampled_from([1, 2, 3, 4, 8, 64])
common = st.fixed_dictionaries(
    {
        "order": st.sampled_from(["stratified", "synced", "per_rank", "fixed"]),
        "shuffle": st.booleans(),
        "max_batch_size": st.sampled_from([None, None, 1, 3, 16]),
        "costliest_first": st.booleans(),
    }
)


def real_batches(lengths, world, expected=None, **options):
    """Checks what every plan promises, and gives the batches of two epochs that are not fillers."""
    planner = Planner(as_lengths(lengths), PlanOptions(**options), world)
    expected = Counter(range(len(lengths)) if expected is None else expected)
    found = []
    for epoch in range(2):
        plan = planner.plan(3, epoch)
        shares = [list(plan.batches(rank)) for rank in range(world)]
        assert [len(share) for share in shares] == [planner.steps] * world
        assert all(1 <= len(b) <= (options.get("max_batch_size") or len(b)) for s in shares for b in s)
        filler = plan.filler
        real = [b for rank, s in enumerate(shares) for step, b in enumerate(s) if not filler[step, rank]]
        assert Counter(index for batch in real for index in batch) == expected
        assert filler.sum() == max(0, planner.steps * world - expected.total()) < world
        found += real
    return planner, found


def fewest_padded_batches(lengths, budget, most):
    ordered, count, place = sorted(lengths, reverse=True), 0, 0
    while place < len(ordered):
        size = 1
        while size < min(most or len(ordered), len(ordered)) and (size + 1) * ordered[place] <= budget:
            size += 1
        place, count = place + size, count + 1
    return count


@settings(max_examples=200)
@given(lengths_sets, budgets, replicas, common, st.sampled_from([None, 40]))
def test_padded(lengths, budget, world, options, quadratic):
    costs = lengths + lengths * lengths / quadratic if quadratic else lengths
    budget = max(budget, costs.max())
    planner, batches = real_batches(lengths, world, max_tokens=budget, quadratic_length=quadratic, **options)
    assert all(len(batch) * costs[batch].max() <= budget for batch in batches)
    if planner.steps * world > len(lengths):
        fewest = fewest_padded_batches(costs, budget, options["max_batch_size"])
        assert planner.steps == -(-fewest // world)


@settings(max_examples=150)
@given(lengths_sets, budgets, replicas, common, st.sampled_from([None, 40]))
def test_packed(lengths, budget, world, options, quadratic):
    costs = lengths + lengths * lengths / quadratic if quadratic else lengths
    budget = max(budget, costs.max())
    _, batches = real_batches(lengths, world, max_tokens=budget, packed=True, quadratic_length=quadratic, **options)
    assert all(sum(costs[batch]) <= budget for batch in batches)


@settings(max_examples=100)
@given(lengths_sets, replicas, common, st.sampled_from([200, 700, (100, 100), (300, 900)]))
def test_two_sided(first, world, options, budget):
    lengths = np.stack([first, np.random.default_rng(0).integers(0, 101, len(first))], axis=1)
    for batch in real_batches(lengths, world, max_tokens=budget, **options)[1]:
        padded = len(batch) * lengths[batch].max(axis=0)
        assert (padded <= budget).all() if isinstance(budget, tuple) else padded.sum() <= budget + 1e-9


@settings(max_examples=40)
@given(lengths_sets, replicas, common, st.sampled_from([(100, 100), (60, 400), (900, 80), (10**6, 150)]))
def test_packed_with_two_budgets(first, world, options, budget):
    lengths = np.stack([first, np.random.default_rng(0).integers(0, 101, len(first))], axis=1)
    for batch in real_batches(lengths, world, max_tokens=budget, packed=True, oversize="alone", **options)[1]:
        assert len(batch) == 1 or (lengths[batch].sum(axis=0) <= np.add(budget, 1e-9)).all()


@settings(max_examples=100)
@given(lengths_sets, replicas, common, st.booleans(), st.booleans(), st.sampled_from(["drop", "alone"]))
def test_oversize(lengths, world, options, packed, two_sided, oversize):
    costs = np.append(lengths, 1)
    lengths = np.stack([costs / 2, costs / 2], axis=1) if two_sided else costs
    kept = np.flatnonzero(costs <= 50).tolist() if oversize == "drop" else None
    _, batches = real_batches(lengths, world, kept, max_tokens=50, packed=packed, oversize=oversize, **options)
    for batch in batches:
        assert len(batch) == 1 or (costs[batch].sum() if packed else len(batch) * costs[batch].max()) <= 50


@settings(max_examples=100)
@given(lengths_sets, replicas, st.sampled_from(["stratified", "synced", "per_rank", "fixed"]), st.integers(1, 6))
def test_fixed_shapes(lengths, world, order, count):
    shapes = FixedShapes(count, length_multiple=8, batch_multiple=2)
    planner, _ = real_batches(lengths, world, max_tokens=512, buckets=shapes, order=order)
    seen = set()
    for epoch in range(2):
        plan = planner.plan(0, epoch)
        for batch_id, (rows, width) in enumerate(plan.shapes.tolist()):
            assert len(plan.batch(batch_id)) <= rows
            assert lengths[plan.batch(batch_id)].max() <= width
            assert (rows % 2, width % 8, rows * width <= 512) == (0, 0, True)
            seen.add((rows, width))
    assert len(seen) <= count


@settings(max_examples=100)
@given(
    lengths_sets,
    replicas,
    st.sampled_from(["stratified", "synced", "per_rank", "fixed"]),
    st.sampled_from([2, [9, 5, 1]]),
)
def test_explicit_buckets(lengths, world, order, batch_size):
    buckets = Buckets([10, 50, 100], batch_size=batch_size, repeats=[1, 3, 2])
    bucket = np.searchsorted([10, 50, 100], lengths)
    expected = np.repeat(np.arange(len(lengths)), np.array([1, 3, 2])[bucket]).tolist()
    sizes = [6, 4, 2] if batch_size == 2 else batch_size
    for batch in real_batches(lengths, world, expected, max_tokens=300, buckets=buckets, order=order)[1]:
        assert len(set(bucket[batch])) == 1
        assert len(batch) <= sizes[bucket[batch[0]]]
