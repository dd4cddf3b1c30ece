"""A mix goes on from a checkpoint, on any ranks and with any weights."""

import pickle

import numpy as np
import pytest

from rankwise import BucketLoader, Buckets, PositionError
from rankwise.state.format import checksum
from tests.mixing.corpora import SIZES, WEIGHTS, contents, examples_in, mix_of, ranks_of, run, shares_in, unevenness

NEW_WEIGHTS = {"web": 0.2, "books": 0.2, "code": 0.6}
BY_EXAMPLE = {name: np.random.default_rng(0).uniform(0.2, 2, size) for name, size in SIZES.items()}


def stopped_and_resumed(weights, steps, first, second, new_weights=None):
    """Three epochs, with a stop after some steps of the second."""
    loaders = ranks_of(mix_of(weights=weights), **first)
    before = run(loaders) + run(loaders, steps)
    assert len({repr(loader.state_dict()) for loader in loaders}) == 1
    loaders = ranks_of(mix_of(weights=new_weights or weights), state=loaders[0].state_dict(), **second)
    return before, run(loaders), run(loaders)


def unbroken(weights, **options):
    loaders = ranks_of(mix_of(weights=weights), **options)
    return run(loaders) + run(loaders) + run(loaders)


@pytest.mark.parametrize("weights", [WEIGHTS, BY_EXAMPLE], ids=["by source", "by example"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {}),
        ({"replicas": 4}, {"replicas": 3, "max_tokens": 400}),
        ({"step_tokens": 4800}, {"step_tokens": 4800, "replicas": 3, "max_tokens": 400}),
        ({"packed": True}, {"packed": True, "replicas": 1}),
    ],
    ids=["same ranks", "kept steps", "step_tokens", "packed"],
)
def test_a_resume_has_the_steps_of_the_unbroken_run(weights, first, second):
    before, rest, following = stopped_and_resumed(weights, 5, first, second)
    assert contents(before + rest + following) == contents(unbroken(weights, **first))


def test_steps_of_another_size_train_the_same_examples():
    before, rest, following = stopped_and_resumed(WEIGHTS, 7, {}, {"replicas": 3, "keep_step_size": False})
    assert sorted(examples_in(before + rest + following)) == sorted(examples_in(unbroken(WEIGHTS)))


def test_a_rest_that_was_planned_anew_can_be_stopped_again():
    loaders = ranks_of(mix_of(weights=WEIGHTS))
    trained = run(loaders, 6)
    for replicas, steps in [(3, 4), (3, 2), (1, None)]:
        loaders = ranks_of(mix_of(weights=WEIGHTS), replicas, loaders[0].state_dict(), keep_step_size=False)
        trained += run(loaders, steps)
    assert sorted(examples_in(trained)) == sorted(examples_in(run(ranks_of(mix_of(weights=WEIGHTS)))))


def test_new_weights_at_a_resume_hold_at_once_and_lose_no_turn(capsys):
    before, rest, following = stopped_and_resumed(WEIGHTS, 20, {}, {}, NEW_WEIGHTS)
    assert "weights have changed" in capsys.readouterr().out
    assert len(examples_in(before + rest)) == 2 * sum(SIZES.values())
    assert shares_in(rest) == pytest.approx(NEW_WEIGHTS, abs=0.002)
    assert shares_in(following) == pytest.approx(NEW_WEIGHTS, abs=0.001)
    assert unevenness(before + rest + following) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"step_tokens": 6000}, {}], ids=["step_tokens", "kept steps"])
def test_the_rest_under_new_weights_is_planned_for_the_loops_accumulation(options):
    sizes = {"web": 3000, "books": 700, "code": 200}
    loaders = ranks_of(mix_of(sizes, weights=WEIGHTS), 4, max_tokens=1000, **options)
    run(loaders, 20)
    for max_tokens in range(300, 1500, 170):
        for replicas in (1, 2, 3):
            mix = mix_of(sizes, weights=dict.fromkeys(sizes, 1))
            loader = ranks_of(mix, replicas, loaders[0].state_dict(), max_tokens=max_tokens, **options)[0]
            next(iter(loader))
            assert loader.step.progress.schedule.accumulation == loader.accumulation


def test_weights_assigned_between_epochs():
    mix = mix_of(weights=WEIGHTS)
    loaders = ranks_of(mix)
    trained = []
    for weights in (WEIGHTS, NEW_WEIGHTS, {"web": 0, "books": 1, "code": 0}, WEIGHTS, NEW_WEIGHTS):
        mix.weights = weights
        steps = run(loaders)
        trained += steps
        assert len(steps) == len(loaders[0])
        assert dict.fromkeys(SIZES, 0) | shares_in(steps) == pytest.approx(weights, abs=0.001)
        assert unevenness(trained) <= 1


def test_an_epoch_is_finished_under_assigned_weights_that_the_resumed_script_does_not_repeat():
    mix = mix_of(weights=WEIGHTS)
    loaders = ranks_of(mix)
    mix.weights = NEW_WEIGHTS
    before = run(loaders, 9)
    rest = run(ranks_of(mix_of(weights=WEIGHTS), state=loaders[0].state_dict()))
    assert shares_in(before + rest) == pytest.approx(NEW_WEIGHTS, abs=0.001)


def test_a_jump_to_an_epoch_gives_what_running_up_to_it_would():
    for weights in (WEIGHTS, BY_EXAMPLE):
        loaders = ranks_of(mix_of(weights=weights))
        for loader in loaders:
            loader.set_epoch(2)
        steps = run(loaders)
        assert steps == unbroken(weights)[-len(steps) :]


def test_an_epoch_that_is_cut_short_leaves_the_next_as_it_is():
    loaders = ranks_of(mix_of(weights=WEIGHTS), step_tokens=4800)
    run(loaders)
    run(loaders, 3)
    for loader in loaders:
        loader.set_epoch(2)
    steps = run(loaders)
    assert steps == unbroken(WEIGHTS, step_tokens=4800)[-len(steps) :]


def test_sources_may_change_between_epochs_but_not_within_one():
    loaders = ranks_of(mix_of(weights=WEIGHTS))
    first = run(loaders)
    at_end = loaders[0].state_dict()
    run(loaders, 3)
    grown = mix_of({"news": 50, "web": 900}, weights={"news": 1, "web": 1}, epoch_size=600)
    assert unevenness(first + run(ranks_of(grown, state=at_end)), {"web": 900}) == 0
    with pytest.raises(PositionError, match="other data"):
        ranks_of(grown, state=loaders[0].state_dict())
    plain = BucketLoader(range(10), [1] * 10, max_tokens=10, keep_step_size=False)
    plain.load_state_dict(at_end)
    assert (plain.epoch, sum(map(len, plain))) == (1, 10)


@pytest.mark.parametrize(
    "damage",
    [
        lambda mix: mix.pop("plan"),
        lambda mix: mix["plan"].update(step=-1),
        lambda mix: mix["sources"].pop("web"),
        lambda mix: mix["sources"]["web"].update(draws=[]),
        lambda mix: mix["sources"]["web"].update(trained=mix["sources"]["code"]["trained"]),
        lambda mix: mix["sources"]["web"].update(seen=3),
    ],
)
def test_a_damaged_position_is_refused(damage):
    loaders = ranks_of(mix_of(weights=WEIGHTS), 1)
    run(loaders, 3)
    state = pickle.loads(pickle.dumps(loaders[0])).state_dict()
    damage(state["mix"])
    with pytest.raises(PositionError, match="damaged"):
        ranks_of(mix_of(weights=WEIGHTS), state=state | {"checksum": checksum(state)})


@pytest.mark.parametrize("keep", [True, False])
def test_bucket_repeats_resume_on_other_ranks(keep):
    class Plain(list):
        lengths = np.random.default_rng(0).integers(5, 100, 300)

    data = Plain(range(300))
    buckets = Buckets([30, 60, 100], repeats=[3, 1, 2])
    whole = run(ranks_of(data, buckets=buckets))
    loaders = ranks_of(data, buckets=buckets)
    before = run(loaders, 8)
    steps = before + run(ranks_of(data, 3, loaders[0].state_dict(), buckets=buckets, keep_step_size=keep))
    assert sorted(examples_in(steps)) == sorted(examples_in(whole))
    assert (contents(steps) == contents(whole)) == keep
