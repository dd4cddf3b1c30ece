"""Each documented recipe resumes as it is printed, and ends as the unbroken run does."""

import os
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator

import accelerate_ext
from rankwise import Preemption
from tests.preemption.recipes import RECIPES, in_folder, run_alone, run_recipe


def lightning_script(checkpoint="ModelCheckpoint(save_last=True)", options="", fit='ckpt_path="last"'):
    return f"""
callbacks = [SaveOnPreemption(), Bucketing(), TokenMeanLoss("labels"), {checkpoint}]
trainer = L.Trainer(callbacks=callbacks, max_epochs=epochs, {options})
trainer.fit(model, loader, {fit})
"""


VALIDATED = 'val_dataloaders=[[0]], ckpt_path="last"'
ONE_LINE = RECIPES["lightning"].replace(
    'Bucketing(), TokenMeanLoss("labels")', 'Bucketing(lengths=lengths, count="labels")'
)
SCRIPTS = {
    "lightning": ("lightning", "run", None),
    "lightning, remote": ("lightning", "bucket://run", None),
    "accelerate": ("accelerate", "run", None),
    "lightning, one line": ("lightning, one line", "run", ONE_LINE),
    "accelerate, one line": ("accelerate, one line", "run", None),
    "fabric": ("fabric", "run", None),
    "fabric, remote": ("fabric", "bucket://run", None),
    "no dirpath": ("lightning", "", lightning_script()),
    "no dirpath, remote": ("lightning", "bucket://run", lightning_script(options="default_root_dir=folder")),
    "no save_last": ("lightning", "", lightning_script("ModelCheckpoint()")),
    "a link": ("lightning", "", lightning_script('ModelCheckpoint("run", save_last="link", every_n_train_steps=1)')),
    "validation": ("lightning", "", lightning_script(options="val_check_interval=1", fit=VALIDATED)),
    "asynchronous": ("lightning", "", lightning_script(options="plugins=L.pytorch.plugins.AsyncCheckpointIO()")),
}


def _preempted_often(kind, folder, text):
    in_folder("unbroken")
    unbroken, status = run_recipe(kind, folder, text=text)
    assert status == 0
    in_folder("../preempted")
    # Inside an epoch, in an epoch's last step, and in the run's last step.
    runs = [run_recipe(kind, folder, signal_at, text) for signal_at in (1, 3, 6, None)]
    assert [status for _, status in runs] == [143, 143, 143, 0]
    assert torch.equal(runs[-1][0].result(), unbroken.result())
    assert not list(Path().rglob(".saving-*"))
    assert not list(Path().glob("bucket:*/**/*.ckpt"))  # tensorboardX takes the URL for a local path, and we must not
    return [model.first_step for model, _ in runs]


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_that_is_preempted_often_ends_as_the_unbroken_run(script):
    first_steps = run_alone(_preempted_often, *SCRIPTS[script])
    assert first_steps == [0, 1, 4 if script.startswith("accelerate") else 3, None]


def _other_experiments():
    for name in ("a", "b"):
        script = lightning_script(f"ModelCheckpoint({name!r}, save_last=True)")
        assert run_recipe("lightning", "", 2, script)[0].first_step == 0
    assert run_recipe("lightning", "", 2, lightning_script(fit=""))[0].first_step == 0
    chosen_version = lightning_script(options="logger=L.pytorch.loggers.CSVLogger('logs', 'sweep', version=VERSION)")
    for version in ("0", "7", "'other'"):
        assert run_recipe("lightning", "", 2, chosen_version.replace("VERSION", version))[0].first_step == 0
    with pytest.raises(RuntimeError, match=r"version_7/checkpoints/last\.ckpt.*dirpath"):
        run_recipe("lightning", "", 2, chosen_version.replace("VERSION", "None"))


def test_last_never_takes_up_what_may_be_another_experiment():
    run_alone(_other_experiments)


def _mistakes():
    with pytest.raises(ValueError, match="mounted bucket"):
        accelerate_ext.SaveOnPreemption(Accelerator(cpu=True), "bucket://run")
    with pytest.raises(TypeError, match="function of one path"):
        Preemption(lambda: None, "last.ckpt")
    with pytest.raises(TypeError, match="function of one path"):
        Preemption(lambda path: None)
    with pytest.raises(RuntimeError, match="wrote no file"), Preemption(lambda path: None, "run/a") as preemption:
        preemption.save()
    assert os.listdir("run") == []


def test_a_save_that_cannot_work_is_refused():
    run_alone(_mistakes)
