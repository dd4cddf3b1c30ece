"""Every kind of batching keeps the guarantees through Lightning and Accelerate."""

import numpy as np
import pytest
import torch

from rankwise import BucketLoader, Buckets, FixedShapes
from tests.accelerate.harness import accelerator_for, train
from tests.lightning.harness import SaveEachBatch
from tests.lightning.test_resume import fit
from tests.ranks import run_ranks
from tests.toy import Sequences, collate, epoch_ids, flat, lengths_of

LENGTHS = lengths_of(40)
KINDS = {
    "attention cost": {"quadratic_length": 20, "order": "per_rank"},
    # The toy model has no attention to leak, so padding will do; a plain list hides the loader from PadCollator.
    "packed": {"packed": True, "collate_fn": lambda examples: collate(list(examples))},
    "two-sided": {"lengths": np.stack([LENGTHS, LENGTHS[::-1]], axis=1), "max_tokens": (40, 50)},
    "fixed shapes": {"buckets": FixedShapes(3, 4), "costliest_first": True},
    "explicit buckets": {"buckets": Buckets([10, 20], batch_size=2, repeats=[2, 1])},
}


def loader(options):
    return BucketLoader(Sequences(LENGTHS), **{"lengths": LENGTHS, "max_tokens": 40, "collate_fn": collate, **options})


def _lightning(folder, options):
    whole = fit(loader(options), callbacks=[SaveEachBatch(folder, only=3)], world=2, max_epochs=1)
    resumed = fit(loader(options), folder / "3.ckpt", world=2, max_epochs=1)
    return whole.trained, flat(whole.parameters()), flat(resumed.parameters())


def _accelerate(folder, options):
    trained, _, weights = train(accelerator_for(2), loader(options), save=folder)
    return trained, weights, train(accelerator_for(2), loader(options), load=folder / "3")[2]


def _every_kind(framework, folder):
    return {name: framework(folder / name, options) for name, options in KINDS.items()}


@pytest.mark.parametrize("framework", [_lightning, _accelerate])
def test_each_example_once_and_exact_resume(framework, tmp_path):
    ranks = run_ranks(_every_kind, 2, framework, tmp_path, init=False)
    for name in KINDS:
        times = np.where(LENGTHS <= 10, 2, 1) if name == "explicit buckets" else 1
        assert epoch_ids([rank[name][0] for rank in ranks], 0) == np.repeat(np.arange(40), times).tolist(), name
        assert torch.equal(*ranks[0][name][1:]), name
