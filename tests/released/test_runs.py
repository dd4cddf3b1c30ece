"""Checkpoints of both released formats resume with each remaining example once, and with the same steps."""

import json
import os
import warnings
from pathlib import Path

import pytest

from tests.ranks import run_ranks
from tests.released import runs

FOLDERS = {version: Path(__file__).parent / version / "runs" for version in ("v1", "v2")}
UNBROKEN = {version: json.loads((folder / "unbroken.json").read_text()) for version, folder in FOLDERS.items()}
STATES = [(version, case) for version, cases in UNBROKEN.items() for case in cases if "state" in cases[case]]
CHECKPOINTS = [(version, name) for version, cases in UNBROKEN.items() for name in cases if "state" not in cases[name]]


def check(records, version, case, world):
    found, expected = runs.summary(records), UNBROKEN[version][case]
    assert found["examples"][0] == expected["examples"][0], (version, case)
    if "mix" in case:  # a source's next pass may begin with other examples
        assert [index < 450 for index in found["examples"][1]] == [index < 450 for index in expected["examples"][1]]
    else:
        assert found["examples"][1] == expected["examples"][1], (version, case)
    if version == "v2":
        assert found["epochs"] == expected["epochs"], case
        assert found["rates"] == pytest.approx(expected["rates"]), case
    elif world == 2:
        # The first format does not say how many steps there were. They have the same budget, and a little more padding.
        assert len(found["epochs"]) == pytest.approx(len(expected["epochs"]), rel=0.1), case
        assert found["rates"][:15] == pytest.approx(expected["rates"][:15], rel=0.05), case


@pytest.mark.parametrize("world", [2, 1, 3])
@pytest.mark.parametrize(("version", "case"), STATES)
def test_a_plain_loop(version, case, world):
    check(runs.plain(case, world, UNBROKEN[version][case]["state"])[0], version, case, world)


def _resume_each(world):
    os.environ["ACCELERATE_USE_CPU"] = "true"
    warnings.simplefilter("ignore")
    found = []
    for version, name in sorted(CHECKPOINTS, key=lambda pair: pair[1], reverse=True):  # Lightning opens the group
        run, case = name.split("_", 1)
        found.append((version, name, getattr(runs, run)(case, world, load=FOLDERS[version] / name)))
    return found


@pytest.mark.parametrize("world", [2, 1, pytest.param(3, marks=pytest.mark.slow)])
def test_lightning_and_accelerate(world):
    for ranks in zip(*run_ranks(_resume_each, world, world, init=False), strict=True):
        version, name, _ = ranks[0]
        check([record for *_, records in ranks for record in records], version, name, world)
