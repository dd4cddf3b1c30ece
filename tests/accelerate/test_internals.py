"""Fails when a release moves a private name, where overriding it would otherwise do nothing."""

import inspect

from accelerate.state import GradientState
from transformers import Trainer

from accelerate_ext import BucketTrainer


def test_accelerate_tracks_loaders_as_we_assume():
    assert {"_add_dataloader", "_remove_dataloader", "dataloader_references"} <= set(vars(GradientState))


def test_the_trainer_methods_that_we_override_exist():
    overridden = {name for name in vars(BucketTrainer) if not name.startswith("__")} - {"_windows", "_batches_left"}
    assert overridden <= set(dir(Trainer))
    epoch_arguments = set(inspect.signature(Trainer._run_epoch).parameters)
    assert {"epoch", "steps_in_epoch", "num_update_steps_per_epoch"} <= epoch_arguments
