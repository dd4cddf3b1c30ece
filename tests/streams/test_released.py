"""Checkpoints of streams that the first release wrote resume with the very batches that it went on to train."""

import json
from pathlib import Path

import pytest

from rankwise import PositionError
from rankwise.state.bitmaps import encode_bits
from rankwise.state.format import checksum
from tests.accelerate.harness import accelerator_for, train
from tests.ranks import run_ranks
from tests.streams.sources import resumed, saved, take
from tests.streams.write_v1 import IN_FRAMEWORKS, LOADERS, fit

FOLDER = Path(__file__).parent / "v1"
FIXTURE = json.loads((FOLDER / "streams_v1.json").read_text())


def as_sets(batches):
    return [sorted(batch) for batch in batches]


def _resume(name):
    first = resumed(LOADERS[name](), FIXTURE["states"][name])
    before = take(first, 3)
    return before + take(resumed(LOADERS[name](), saved(first)))


@pytest.mark.parametrize(
    "name", [name if name == IN_FRAMEWORKS[0] else pytest.param(name, marks=pytest.mark.slow) for name in LOADERS]
)
def test_a_plain_loop_goes_on_with_the_same_batches(name):
    for found, expected in zip(run_ranks(_resume, 2, name), FIXTURE["following"], strict=True):
        assert as_sets(found) == as_sets(expected[name])


def _resume_in_frameworks(place):
    make = LOADERS[IN_FRAMEWORKS[place]]
    lightning = fit(make(), checkpoint=FOLDER / f"lightning{place}.ckpt")
    accelerator = accelerator_for(2, gradient_accumulation_steps=2)
    return {"lightning": lightning, "accelerate": train(accelerator, make(), 2, load=FOLDER / f"accelerate{place}")[0]}


@pytest.mark.slow
@pytest.mark.parametrize("place", range(len(IN_FRAMEWORKS)))
def test_lightning_and_accelerate_go_on_with_the_same_batches(place):
    def first_epoch(records):
        return as_sets(ids for epoch, _, ids in records if epoch == 0)

    for found, expected in zip(
        run_ranks(_resume_in_frameworks, 2, place, init=False), FIXTURE["following"], strict=True
    ):
        for framework, records in found.items():
            assert first_epoch(records) == first_epoch(expected[f"{framework} {IN_FRAMEWORKS[place]}"])
            assert records[-1][0] == 1


@pytest.mark.parametrize("bits", [8, 8000])
def test_a_bitmap_of_the_wrong_size_is_refused(bits):
    state = FIXTURE["states"]["common"] | {"done": encode_bits([True] * bits)}
    with pytest.raises(PositionError, match="damaged"):
        LOADERS["common"]().load_state_dict(state | {"checksum": checksum(state)})
