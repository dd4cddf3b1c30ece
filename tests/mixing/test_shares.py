"""What an epoch of a mix holds."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset

from rankwise import BucketLoader, Buckets, DistributedBucketSampler, FixedShapes, Mix, find_max_tokens
from rankwise.sources.mixed.draws import Lineup
from rankwise.sources.mixed.quotas import Quota
from tests.mixing.corpora import (
    SIZES,
    WEIGHTS,
    examples_in,
    mix_of,
    ranks_of,
    run,
    share_with_repeats,
    shares_in,
    unevenness,
)

OPTIONS = {
    "default": {},
    "packed": {"packed": True},
    "step_tokens": {"step_tokens": 4800},
    "synced": {"order": "synced"},
    "unshuffled": {"shuffle": False},
    "buckets": {"buckets": Buckets([30, 60, 100])},
    "fixed shapes": {"buckets": FixedShapes(4)},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_every_epoch_meets_the_shares_in_as_many_batches_and_goes_through_each_source(options):
    loaders = ranks_of(mix_of(weights=WEIGHTS), **options)
    batches = len(loaders[0])
    trained = []
    for _ in range(4):
        steps = run(loaders)
        trained += steps
        assert len(steps) * loaders[0].accumulation == batches == len(loaders[0])
        assert len(examples_in(steps)) == sum(SIZES.values())
        assert shares_in(steps) == pytest.approx(WEIGHTS, abs=0.001)
        assert unevenness(trained) <= 1
        assert unevenness(steps) <= 1
    all_batches = [batch for step in trained for batch in step]
    for lengths in ([length for *_, length in batch] for batch in all_batches):
        assert (sum(lengths) if "packed" in options else len(lengths) * max(lengths)) <= 600
    assert share_with_repeats(all_batches) < 0.02


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    sources=st.lists(st.tuples(st.integers(1, 120), st.floats(0.01, 1)), min_size=1, max_size=3),
    replicas=st.integers(1, 3),
    sides=st.sampled_from([(), (2,)]),
    packed=st.booleans(),
    max_tokens=st.sampled_from([80, 200, 900]),
)
def test_any_mix_keeps_its_length_and_its_budget(sources, replicas, sides, packed, max_tokens):
    sizes = {f"s{number}": size for number, (size, _) in enumerate(sources)}
    weights = {f"s{number}": weight for number, (_, weight) in enumerate(sources)}
    mix = mix_of(sizes, sides, weights=weights)
    loaders = ranks_of(mix, replicas, max_tokens=max_tokens, packed=packed, oversize="alone")
    trained = []
    for _ in range(3):
        steps = run(loaders)
        trained += steps
        assert len(steps) == len(loaders[0])
        assert len(examples_in(steps)) == len(mix)
        assert unevenness(trained, sizes) <= 1
    for lengths in (np.array([length for *_, length in batch]) for step in trained for batch in step):
        cost = lengths.sum() if packed else len(lengths) * lengths.max(axis=0).sum()
        assert cost <= max_tokens or len(lengths) == 1


@pytest.mark.parametrize("size", [2, 7, 34, 100, 233, 611, pytest.param(5000, marks=pytest.mark.slow)])
def test_any_run_of_turns_is_as_even_over_the_lengths_as_the_slots_assume(size):
    for count in range(1, size, 1 + size // 60):
        lineup = Lineup(Quota(np.arange(size), None, count), np.arange(size, dtype=float))
        for start in np.linspace(0, 1, 20, endpoint=False):
            draws = lineup.draw_least_seen(np.zeros(size, dtype=int), count, start=start)
            assert np.abs(np.cumsum(draws) - lineup.expected[1:]).max() <= lineup.deviation


@pytest.mark.parametrize("copies", [126, 127, 128, 300])
def test_an_example_may_have_hundreds_of_copies(copies):
    mix = Mix({"few": range(3)}, lengths={"few": [2, 3, 4]}, weights={"few": 1}, epoch_size=3 * copies + 1)
    loader = BucketLoader(mix, mix.lengths, max_tokens=40, collate_fn=list)
    times = sum(np.bincount(np.concatenate(list(loader))) for _ in range(3))
    assert times.tolist() == [3 * copies + 1] * 3


def test_within_an_epoch_repeats_come_late():
    steps = run(ranks_of(mix_of({"web": 4000, "code": 1000}, weights={"web": 2, "code": 3})))
    first_thousand = [example for example in examples_in(steps) if example[0] == "code"][:1000]
    assert len(set(first_thousand)) > 780  # in random order, three copies of each would give 704


@pytest.mark.parametrize(("examples", "shuffle", "most"), [(20_000, False, 0.06), (500_000, True, 0.004)])
def test_copies_are_kept_apart_among_many_equal_lengths(examples, shuffle, most):
    lengths = np.random.default_rng(0).integers(5, 200, examples)
    sources = dict(zip("abc", np.split(np.arange(examples), [examples // 20, examples // 5]), strict=True))
    mix = Mix(sources, lengths={name: lengths[own] for name, own in sources.items()}, weights={"a": 2, "b": 3, "c": 5})
    loader = BucketLoader(mix, mix.lengths, max_tokens=4096, shuffle=shuffle, collate_fn=list)
    times = 0
    for _ in range(2):
        batches = list(loader)
        times += np.bincount(np.concatenate(batches), minlength=examples)
        assert len(batches) == len(loader)
        assert max(len(batch) * lengths[batch].max() for batch in batches) <= 4096
        assert np.mean([len(set(batch)) < len(batch) for batch in batches]) < most
    assert [set(times[own]) for own in sources.values()] == [{8}, {4}, {1, 2}]


def test_each_optimizer_step_is_near_the_shares():
    mix = mix_of({"web": 4000, "books": 1000, "code": 400}, weights=WEIGHTS)
    steps = [step for seed in range(4) for step in run(ranks_of(mix, step_tokens=16_000, seed=seed))]
    gaps = [abs(shares_in([step]).get(name, 0) - share) for step in steps for name, share in WEIGHTS.items()]
    random_gap = np.sqrt(2 / np.pi * 0.21 / (len(examples_in(steps)) / len(steps)))  # of a step drawn at random
    assert np.mean(gaps) < 1.2 * random_gap


def test_a_temperature_evens_out_the_sizes_or_the_weights():
    roots = np.sqrt(list(SIZES.values()))
    expected = dict(zip(SIZES, roots / roots.sum(), strict=True))
    assert shares_in(run(ranks_of(mix_of(temperature=2)))) == pytest.approx(expected, abs=0.001)
    assert Mix({"a": iter([]), "b": iter([])}, weights={"a": 9, "b": 1}, temperature=2).shares()["a"] == pytest.approx(
        0.75
    )
    assert list(mix_of(temperature=float("inf")).shares().values()) == pytest.approx([1 / 3] * 3)
    assert mix_of(temperature=1e-4).shares()["web"] == 1


def test_without_weights_every_example_comes_once():
    mix = mix_of()
    assert sorted(examples_in(run(ranks_of(mix)))) == sorted(mix[index] for index in range(len(mix)))


def test_shares_of_length():
    rng = np.random.default_rng(0)
    lengths = {"short": rng.integers(5, 20, 1500), "long": rng.lognormal(4, 0.5, 500).round()}
    sources = {name: [(name, length) for length in own] for name, own in lengths.items()}
    loaders = ranks_of(Mix(sources, lengths=lengths, weights={"short": 1, "long": 3}, share_of="length"))
    for _ in range(3):
        examples = examples_in(run(loaders))
        long = sum(length for name, length in examples if name == "long")
        assert long / sum(length for _, length in examples) == pytest.approx(0.75, abs=0.005)


def test_a_small_epoch_still_goes_through_everything():
    loaders = ranks_of(mix_of(weights={"web": 1, "books": 1e-6, "code": 0}, epoch_size=301))
    epochs = [examples_in(run(loaders)) for _ in range(3)]
    assert [len(epoch) for epoch in epochs] == [301] * 3
    distinct = Counter(name for name, *_ in {example for epoch in epochs for example in epoch})
    assert distinct == {"web": 900, "books": 3}


def test_a_weight_for_each_example():
    weights = {name: np.random.default_rng(0).choice([0, 0.3, 1, 2.5], size) for name, size in SIZES.items()}
    mix = mix_of(weights=weights)
    loaders = ranks_of(mix)
    joined = np.concatenate(list(weights.values()))
    assert mix_of(weights=torch.tensor(joined)).weights_digest() == mix.weights_digest()
    expected = joined * len(mix) / joined.sum()
    total = 0
    for _ in range(8):
        steps = run(loaders)
        counts = Counter(examples_in(steps))
        found = np.array([counts[mix[index]] for index in range(len(mix))])
        total += found
        assert len(steps) == len(loaders[0])
        assert np.abs(found - expected).max() < 1
    assert np.abs(total - 8 * expected).max() < 2
    assert not total[joined == 0].any()


def test_dropped_examples_do_not_change_the_shares():
    steps = run(ranks_of(mix_of(weights=WEIGHTS), max_tokens=50, oversize="drop"))
    assert shares_in(steps) == pytest.approx(WEIGHTS, abs=0.002)
    assert max(length for *_, length in examples_in(steps)) <= 50


def test_the_step_names_each_examples_source():
    mix = mix_of(weights=WEIGHTS)
    first, second = ranks_of(mix)
    for batch, other in zip(first, second, strict=True):
        assert first.step.sources == [name for name, *_ in batch]
        assert [mix.locate(index) for index in first.step.indices] == [example[:2] for example in batch]
        assert Counter(first.step.source_amounts) == Counter(name for name, *_ in batch + other)


@pytest.mark.slow
def test_sources_hear_of_the_epoch_and_are_read_in_batches():
    datasets = pytest.importorskip("datasets")

    class Epochs(list):
        def set_epoch(self, epoch):
            self[:] = [{"x": -epoch}] * len(self)

    table = datasets.Dataset.from_dict({"x": list(range(1, 21))})
    mix = Mix({"table": table, "own": Epochs([None] * 5)}, lengths={"table": [3] * 20, "own": [4] * 5})
    loader = BucketLoader(mix, mix.lengths, max_tokens=24)
    for epoch in range(2):
        assert sorted(torch.cat([batch["x"] for batch in loader]).tolist()) == [-epoch] * 5 + list(range(1, 21))


@pytest.mark.slow
def test_the_budget_search_tries_batches_that_only_repeats_make():
    lengths = {"short": [2] * 200, "long": [50] * 2}
    mix = Mix(lengths, lengths=lengths, weights={"short": 1, "long": 1})
    loader = BucketLoader(mix, mix.lengths, max_tokens=100, collate_fn=list)

    def step(batch):
        if len(batch) * max(batch) ** 2 > 4 * 50**2:
            raise MemoryError

    model = torch.nn.Linear(1, 1)
    assert 150 <= find_max_tokens(loader, step, model, torch.optim.SGD(model.parameters()), margin=0) < 250


@pytest.mark.parametrize("options", [{}, {"step_tokens": 9600}], ids=["default", "step_tokens"])
def test_bucket_repeats_keep_an_examples_copies_apart(options):
    lengths = np.random.default_rng(0).integers(5, 100, 400)
    buckets = Buckets([30, 60, 100], repeats=[3, 1, 4])
    sampler = DistributedBucketSampler(lengths, max_tokens=1200, buckets=buckets, **options)
    batches = list(sampler)
    counts = np.bincount(np.concatenate(batches))
    assert counts.tolist() == np.take([3, 1, 4], np.searchsorted([30, 60], lengths)).tolist()
    assert all(len(set(np.searchsorted([30, 60], lengths[batch]))) == 1 for batch in batches)
    assert share_with_repeats(batches) < 0.02


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"web": 1, "books": 1}}, "an entry for each of"),
        ({"weights": [1, 2, 3]}, "is a list"),
        ({"weights": WEIGHTS | {"web": -1}}, r"weights\['web'\] is -1"),
        ({"weights": WEIGHTS | {"web": float("nan")}}, "finite"),
        ({"weights": WEIGHTS | {"web": "1"}}, "finite"),
        ({"weights": WEIGHTS | {"web": [1, 2]}}, "has 900 examples"),
        ({"weights": dict.fromkeys(SIZES, 0)}, "All weights are zero"),
        ({"temperature": 0}, "above zero"),
        ({"share_of": "tokens"}, "'length'"),
        ({"epoch_size": 0}, "at least 1"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        mix_of(**options)


def test_uses_that_would_ignore_the_weights_or_the_data_are_refused():
    mix = mix_of(weights=WEIGHTS)
    with pytest.raises(TypeError, match="ignore its weights"):
        next(iter(DataLoader(mix, batch_size=2)))
    with pytest.raises(TypeError, match="ignore its weights"):
        BucketLoader(Subset(mix, [0, 1]), [5, 5], max_tokens=10)
    with pytest.raises(TypeError, match="does not support item assignment"):
        mix.weights["web"] = 1
    with pytest.raises(ValueError, match="would change the shares"):
        ranks_of(mix, buckets=Buckets([100], repeats=[2]))
    with pytest.raises(TypeError, match="StreamBucketLoader"):
        BucketLoader(Mix({"a": [1]}), [1], max_tokens=1)
    with pytest.raises(ValueError, match="'a' has 2 examples but lengths has 1"):
        BucketLoader(Mix({"a": [1, 2], "b": [3]}, lengths={"a": [1], "b": [1, 1]}), [1] * 3, max_tokens=1)
    with pytest.raises(ValueError, match="size of the stream 'a' is not known"):
        Mix({"a": iter([])}, temperature=2).shares()
