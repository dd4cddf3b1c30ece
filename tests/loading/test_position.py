"""Resume in plain PyTorch, with all ranks in one process."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise import BucketLoader, Buckets, FixedShapes, PositionError
from rankwise.state.bitmaps import encode_bits
from rankwise.state.format import checksum
from tests.toy import ids_in, loader_for

LENGTHS = np.arange(120) * 7 % 20 + 1
OPTIONS = [
    {},
    {"order": "per_rank"},
    {"order": "fixed"},
    {"packed": True},
    {"quadratic_length": 100},
    {"buckets": FixedShapes(3)},
    {"costliest_first": True},
    {"shuffle": False},
]


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def run(state, world, steps=None, lengths=LENGTHS, max_tokens=40, **options):
    """Each rank's batches up to `steps`, and the state after them."""
    shares, states = [], []
    for rank in range(world):
        loader = BucketLoader(
            range(len(lengths)),
            lengths,
            max_tokens=max_tokens,
            num_replicas=world,
            rank=rank,
            collate_fn=list,
            **options,
        )
        if state is not None:
            loader.load_state_dict(through_a_file(state))
            loader.set_epoch(loader.epoch)
        batches = iter(loader)
        shares.append(
            [
                batch
                for _, batch in zip(range(999 if steps is None else steps), batches, strict=False)
                if not loader.filler
            ]
        )
        states.append(loader.state_dict())
    assert all(state == states[0] for state in states)
    return shares, states[0]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_the_same_batches_follow(options):
    whole, end = run(None, 2, seed=1, **options)
    for steps in (0, 1, 5, len(whole[0]) - 1):
        before, state = run(None, 2, steps, seed=1, **options)
        after, _ = run(state, 2, **options)  # the seed comes from the state
        assert [a + b for a, b in zip(before, after, strict=True)] == whole
    assert run(None, 2, len(whole[0]), seed=1, **options)[1] == end
    assert (end["epoch"], end["steps"]) == (1, 0)


changes = st.tuples(st.integers(1, 5), st.integers(0, 4), st.sampled_from([24, 40, 90]), st.sampled_from(OPTIONS))


@settings(max_examples=40)
@given(st.lists(changes, min_size=1, max_size=4), changes)
def test_any_changes_leave_each_example_once(stages, last):
    state, seen = None, []
    for world, steps, budget, options in [*stages, (last[0], None, *last[2:])]:
        if state is None or state["epoch"] == 0:
            shares, state = run(state, world, steps, max_tokens=budget, **options)
            seen += [batch for share in shares for batch in share]
    assert ids_in(seen) == list(range(120))
    assert ids_in(batch for share in run(state, 3)[0] for batch in share) == list(range(120))


def test_the_same_batches_follow_in_a_replanned_epoch():
    _, state = run(None, 2, 3)
    rest, _ = run(state, 3)
    before, state = run(state, 3, 2)
    assert [a + b for a, b in zip(before, run(state, 3)[0], strict=True)] == rest


@pytest.mark.parametrize(
    ("options", "times"),
    [
        ({"buckets": Buckets([10, 20], repeats=[3, 1])}, np.where(LENGTHS <= 10, 3, 1)),
        ({"lengths": np.stack([LENGTHS, LENGTHS[::-1]], axis=1)}, 1),
        ({"max_tokens": 15, "oversize": "drop"}, LENGTHS <= 15),
    ],
)
def test_repeats_two_sides_and_dropping_resume_on_other_ranks(options, times):
    before, state = run(None, 2, 4, **options)
    seen = ids_in(batch for share in before + run(state, 3, **options)[0] for batch in share)
    assert seen == np.repeat(np.arange(120), times).tolist()


@pytest.mark.parametrize("workers", [0, 2])
def test_prefetched_batches_are_not_skipped_and_skipped_ones_are_not_loaded(workers):
    loader, resumed = (loader_for([10] * 5, 10, num_workers=count) for count in (workers, 0))
    before = [batch["id"].tolist() for _, batch in zip(range(2), loader, strict=False)]
    resumed.load_state_dict(loader.state_dict())
    after = [batch["id"].tolist() for batch in resumed]
    assert ids_in(before + after) == list(range(5))
    assert sorted(resumed.dataset.loaded) == ids_in(after)


def test_a_state_saved_by_format_version_1_still_resumes():
    saved = json.loads((Path(__file__).parent / "position_v1.json").read_text())
    rest = ids_in(batch for share in run(saved["state"], 2)[0] for batch in share)
    assert sorted(rest + saved["trained"]) == list(range(120))


@pytest.mark.parametrize(
    ("change", "lengths", "message"),
    [
        ({}, LENGTHS[:-1], "examples: saved 120, current 119"),
        ({}, LENGTHS[::-1], r"lengths: saved \w+, current \w+"),
        ({"done": "AAAA"}, LENGTHS, "damaged: its checksum"),
        ({"steps": 9}, LENGTHS, "damaged: its checksum"),
        ({"version": 4}, LENGTHS, "version 4; this release reads versions 1 to 3"),
        ({"format": None}, LENGTHS, "damaged or not ours"),
    ],
)
def test_changed_data_and_damage_are_refused(change, lengths, message):
    state = run(run(None, 1)[1], 1, 3)[1] | change
    with pytest.raises(PositionError, match=f"{message}.*on_mismatch='restart'"):
        run(state, 1, lengths=lengths)
    with pytest.warns(UserWarning, match="Starting epoch 1 afresh"):
        assert ids_in(run(state, 1, lengths=lengths, on_mismatch="restart")[0][0]) == list(range(len(lengths)))


def test_data_may_change_between_epochs():
    shares, state = run(run(None, 1)[1], 1, lengths=LENGTHS[:50])
    assert (ids_in(shares[0]), state["epoch"]) == (list(range(50)), 2)


@pytest.mark.parametrize(
    "change",
    [
        {"done": encode_bits(np.ones(8, dtype=bool))},
        {"done": encode_bits(np.zeros(10**7, dtype=bool))},
        {"done": None},
        {"items": 10**10},
        {"plan": {"step": -1, "skipped": None}},
        {"plan": {"step": 1, "skipped": "AAAA"}},
        {"epoch": -1},
        {"step_size": {"replicas": 0, "accumulation": 1, "max_tokens": 40}},
    ],
    ids=lambda change: str(change)[:40],
)
def test_an_impossible_state_is_refused_despite_its_checksum(change):
    state = run(None, 1, 3)[1] | change
    with pytest.raises(PositionError, match="damaged"):
        run(state | {"checksum": checksum(state)}, 1, steps=0)


@pytest.mark.parametrize("taken", [1, 4, 7, 9, 11])
@pytest.mark.parametrize("options", [{"step_tokens": 300}, {"step_tokens": 90}, {"packed": True}], ids=str)
def test_a_replanned_epoch_has_the_accumulation_that_the_loop_was_given(taken, options):
    before, state = run(None, 3, taken)
    loader = BucketLoader(range(120), LENGTHS, max_tokens=24, collate_fn=list, **options)
    loader.load_state_dict(state)
    rest = [batch for batch in loader if not loader.filler]
    assert loader.step.progress.schedule.accumulation == loader.accumulation
    assert ids_in(rest + [batch for share in before for batch in share]) == list(range(120))
