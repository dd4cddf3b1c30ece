import itertools
from collections import Counter

import numpy as np
import pytest

from rankwise import Mix, StreamError
from tests.ranks import run_ranks
from tests.streams.sources import length_of, resumed, saved, shard_loader, shards_of, take
from tests.toy import ids_in

SIZES = {"big": 1200, "middle": 300, "small": 60}
FIRST = {"big": 0, "middle": 10_000, "small": 20_000}
WEIGHTS = {"big": 0.4, "middle": 0.4, "small": 0.2}


class Numbers:
    def __init__(self, name):
        self.name = name

    def __iter__(self):
        return iter(range(FIRST[self.name], FIRST[self.name] + SIZES[self.name]))


def as_shards(name):
    return shards_of([30] * (SIZES[name] // 30), FIRST[name])


def name_of(index):
    return list(SIZES)[index // 10_000]


def mix_loader(kinds, mix=None, **options):
    sources = {name: kind(name) for name, kind in zip(SIZES, kinds, strict=True)}
    sharded = None if all(kind is as_shards for kind in kinds) else False
    mix = Mix(sources, **({"weights": WEIGHTS} if mix is None else mix))
    return shard_loader(mix, **{"sharded": sharded, "buffer_size": 2000, "max_tokens": 150} | options)


def shares_in(batches, amount=lambda _: 1):
    totals = Counter()
    for index in ids_in(batches):
        totals[name_of(index)] += amount(index)
    return {name: total / totals.total() for name, total in totals.items()}


def check_whole_before_repeats(batches):
    times = Counter(ids_in(batches))
    for name in SIZES:
        counts = [times[index] for index in Numbers(name)]
        assert max(counts) - min(counts) <= 1, name


KINDS = {"shards": [as_shards] * 3, "streams": [Numbers] * 3, "both": [as_shards, Numbers, as_shards]}


@pytest.mark.parametrize("kinds", KINDS)
def test_shares_are_met_and_no_source_repeats_before_it_is_whole(kinds):
    loader, trained = mix_loader(KINDS[kinds], buffer_size=5000), []
    for size in (3000, 1560, 1560):  # the first epoch lasts until the big source has been read once
        epoch = []
        for batch in loader:
            assert loader.step.sources == [name_of(index) for index in batch["id"]]
            assert loader.step.source_amounts == {name: loader.step.sources.count(name) for name in SIZES}
            assert len(set(batch["id"])) == len(batch["id"])
            epoch.append(batch["id"])
        assert len(ids_in(epoch)) == size
        assert shares_in(epoch) == pytest.approx(WEIGHTS, abs=0.005)
        trained += epoch
        check_whole_before_repeats(trained)


def test_a_temperature_counts_shards_once_and_shares_may_be_of_length(capsys):
    first = mix_loader(KINDS["shards"], {"temperature": 2})
    roots = np.sqrt(list(SIZES.values()))
    assert shares_in(take(first)) == pytest.approx(dict(zip(SIZES, roots / roots.sum(), strict=True)), abs=0.005)
    assert "learn its size" in capsys.readouterr().out
    take(resumed(mix_loader(KINDS["shards"], {"temperature": 2}), saved(first)), 1)
    assert "learn its size" not in capsys.readouterr().out

    def length(index):
        return length_of(index) * (1 + index // 10_000)

    by_length = mix_loader(KINDS["shards"], {"weights": WEIGHTS, "share_of": "length"}, length=length)
    assert shares_in(take(by_length), length) == pytest.approx(WEIGHTS, abs=0.005)


def test_weights_change_between_epochs_and_an_epoch_has_the_size_asked_for():
    loader = mix_loader(KINDS["streams"], {"weights": WEIGHTS, "epoch_size": 400}, buffer_size=128)
    assert len(ids_in(take(loader))) == 400
    loader.dataset.weights = {"big": 3, "middle": 0, "small": 1}
    assert shares_in(take(loader)) == pytest.approx({"big": 0.75, "small": 0.25}, abs=0.005)


@pytest.mark.parametrize("kinds", KINDS)
def test_a_resume_is_exact_within_and_between_epochs(kinds):
    def make():
        return mix_loader(KINDS[kinds], {"weights": WEIGHTS, "epoch_size": 400}, buffer_size=128)

    whole = make()
    epochs = [take(whole), take(whole)]
    for steps in (17, None):
        first = make()
        before = take(first, steps)
        second = resumed(make(), saved(first))
        assert [before + (take(second) if steps else []), take(second)] == epochs


def _part(kinds, state, steps):
    loader = mix_loader(KINDS[kinds], {"weights": WEIGHTS, "epoch_size": 1500}, buffer_size=128)
    return take(resumed(loader, state), steps), saved(loader)


@pytest.mark.slow
@pytest.mark.parametrize("kinds", KINDS)
def test_a_mix_resumes_on_any_ranks(kinds):
    trained, state = [], None
    for ranks, steps in [(3, 11), (2, 12), (4, None), (1, None)]:
        shares, (state, *_) = zip(*run_ranks(_part, ranks, kinds, state, steps), strict=True)
        trained += itertools.chain(*shares)
    assert len(ids_in(trained)) == 3000
    assert shares_in(trained) == pytest.approx(WEIGHTS, abs=0.005)
    check_whole_before_repeats(trained)


def test_what_cannot_be_mixed_is_refused():
    with pytest.raises(ValueError, match="size of the stream 'big' is not known"):
        mix_loader(KINDS["streams"], {"temperature": 2})
    with pytest.raises(StreamError, match="'b' gave no examples"):
        take(shard_loader(Mix({"a": shards_of([5]), "b": shards_of([0])}, weights={"a": 1, "b": 1})))
    with pytest.raises(TypeError, match="Give it to BucketLoader"):
        shard_loader(Mix({"a": [1]}, lengths={"a": [1]}), sharded=False)
