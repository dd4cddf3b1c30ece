"""Whole checkpoints that the first release wrote resume with each remaining example once, in steps of the same size."""

import json
from pathlib import Path

import numpy as np
import pytest
from lightning.pytorch.utilities import CombinedLoader

from tests.accelerate.harness import accelerator_for, train
from tests.lightning.test_resume import fit
from tests.ranks import run_ranks
from tests.toy import epoch_ids, loader_for

FOLDER = Path(__file__).parent / "v1"
FOLLOWING = json.loads((FOLDER / "following.json").read_text())


def _resume(world):
    combined = CombinedLoader([loader_for([20] * 24), loader_for([20] * 8)], "max_size_cycle")
    accelerator = accelerator_for(world, gradient_accumulation_steps=2)
    return {
        "lightning": fit(loader_for(90), FOLDER / "lightning.ckpt", world=world, accumulate_grad_batches=2).trained,
        "cycling": fit(combined, FOLDER / "cycling.ckpt", world=world).trained,
        "accelerate": train(accelerator, loader_for(90), epochs=2, load=FOLDER / "accelerate")[0],
    }


def first_epoch(records):
    return [ids for epoch, _, ids in records if epoch == 0]


def steps_by_epoch(records):
    return np.bincount([epoch for epoch, _ in {(epoch, step) for epoch, step, _ in records}])


@pytest.mark.parametrize("world", [2, 1])
def test_they_resume_exactly(world):
    ranks = run_ranks(_resume, world, world, init=False)
    for name in ("lightning", "accelerate"):
        records = [rank[name] for rank in ranks]
        assert epoch_ids(records, 0) == epoch_ids([rank[name] for rank in FOLLOWING], 0)
        assert epoch_ids(records, 1) == list(range(90))
    if world == 2:
        for name in FOLLOWING[0]:
            # The budget of a step is the same. The format does not say how many there were.
            assert set(steps_by_epoch(ranks[0][name]) - steps_by_epoch(FOLLOWING[0][name])) <= {0, 1}, name
    longer = [
        sorted(i for rank in run for ids in first_epoch(rank["cycling"]) for i in ids[0]) for run in (ranks, FOLLOWING)
    ]
    assert longer[0] == longer[1]
