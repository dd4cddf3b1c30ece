"""Checkpoints of streams that earlier releases wrote resume with each remaining example once."""

import itertools
import json
from pathlib import Path

import pytest

from rankwise import PositionError
from rankwise.state.bitmaps import encode_bits
from rankwise.state.format import checksum
from tests.accelerate.harness import accelerator_for, train
from tests.ranks import run_ranks
from tests.streams import write_v2
from tests.streams.sources import resumed, saved, take
from tests.streams.write_v1 import IN_FRAMEWORKS, LOADERS, fit
from tests.toy import ids_in

FOLDER = Path(__file__).parent / "v1"
FIXTURE = json.loads((FOLDER / "streams_v1.json").read_text())
VERSION_2 = json.loads((FOLDER.parent / "streams_v2.json").read_text())


def _resume(make, state):
    """With a second resume on the way, from a state of the present format."""
    first = resumed(make(), state)
    before = take(first, 2)
    return before + (take(resumed(make(), saved(first))) if not first.step.last else [])


def _resume_version_1():
    return {name: _resume(make, FIXTURE["states"][name]) for name, make in LOADERS.items()}


def test_version_1_goes_on_with_the_examples_that_were_left():
    ranks = run_ranks(_resume_version_1, 2)
    for name in LOADERS:
        expected = ids_in(batch for rank in FIXTURE["following"] for batch in rank[name])
        assert ids_in(batch for rank in ranks for batch in rank[name]) == expected, name
        assert abs(len(ranks[0][name]) - len(FIXTURE["following"][0][name])) <= 3, name


def _resume_version_2(names):
    loaders = {name: write_v2.LOADERS[VERSION_2[name]["loader"]] for name in names}
    return {name: (_resume(make, VERSION_2[name]["state"]), take(make())) for name, make in loaders.items()}


ON_ANY_RANKS = [name for name in VERSION_2 if not any(word in name for word in ("sharded", "indexed", "state, "))]


@pytest.mark.parametrize(("world", "names"), [(2, list(VERSION_2)), (3, ON_ANY_RANKS)])
def test_version_2_goes_on_with_the_examples_that_were_left(world, names):
    ranks = run_ranks(_resume_version_2, world, names)
    for name in names:
        rest, whole = (ids_in(itertools.chain(*own)) for own in zip(*(rank[name] for rank in ranks), strict=True))
        assert sorted(VERSION_2[name]["trained"] + rest) == whole, name


def _resume_in_frameworks(place):
    make = LOADERS[IN_FRAMEWORKS[place]]
    lightning = fit(make(), checkpoint=FOLDER / f"lightning{place}.ckpt")
    accelerator = accelerator_for(2, gradient_accumulation_steps=2)
    return {"lightning": lightning, "accelerate": train(accelerator, make(), 2, load=FOLDER / f"accelerate{place}")[0]}


@pytest.mark.slow
@pytest.mark.parametrize("place", range(len(IN_FRAMEWORKS)))
def test_lightning_and_accelerate_go_on_with_the_examples_that_were_left(place):
    def first_epoch(ranks, key):
        return ids_in(ids for rank in ranks for epoch, _, ids in rank[key] if epoch == 0)

    ranks = run_ranks(_resume_in_frameworks, 2, place, init=False)
    for framework, records in ranks[0].items():
        assert first_epoch(ranks, framework) == first_epoch(FIXTURE["following"], f"{framework} {IN_FRAMEWORKS[place]}")
        assert records[-1][0] == 1


@pytest.mark.parametrize("bits", [8, 8000])
def test_a_bitmap_of_the_wrong_size_is_refused(bits):
    state = FIXTURE["states"]["common"] | {"done": encode_bits([True] * bits)}
    with pytest.raises(PositionError, match="damaged"):
        LOADERS["common"]().load_state_dict(state | {"checksum": checksum(state)})
