import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader

from lightning_ext import PositionError, TokenMeanLoss
from tests.lightning.harness import Recorder, SaveEachBatch, trainer_for
from tests.ranks import run_ranks
from tests.toy import count_labels, epoch_ids, flat, lengths_of, loader_for

FIVE_BATCHES = [20] * 10


def fit(loaders, checkpoint=None, callbacks=(), world=1, estimate=False, **options):
    module = Recorder(estimate=estimate)
    weights = [] if isinstance(loaders, CombinedLoader) else [TokenMeanLoss(count_labels)]
    trainer = trainer_for(world, [*callbacks, *weights], **{"max_epochs": 3, **options})
    trainer.fit(module, loaders, loader_for(6), ckpt_path=checkpoint)
    assert trainer.world_size == world
    return module


@pytest.mark.parametrize(
    ("workers", "options"),
    [
        ({}, {}),
        ({}, {"estimate": True}),
        ({}, {"accumulate_grad_batches": 2}),
        ({}, {"max_steps": 13, "max_epochs": -1}),
        ({}, {"limit_train_batches": 4, "reload_dataloaders_every_n_epochs": 1}),
        ({"num_workers": 2, "persistent_workers": True}, {"estimate": True}),
    ],
    ids=str,
)
def test_a_run_resumed_from_any_batch_equals_an_unbroken_one(tmp_path, workers, options):
    whole = fit(loader_for(FIVE_BATCHES, **workers), callbacks=[SaveEachBatch(tmp_path)], **options)
    for name in (2, 7, "end1") if workers else (1, 2, 3, 4, 5, 6, 8, 10, "end0", "end1"):
        path = tmp_path / f"{name}.ckpt"
        resumed = fit(loader_for(FIVE_BATCHES, **workers), path, **options)
        step = torch.load(path, weights_only=True)["global_step"]
        assert resumed.trained == [record for record in whole.trained if record[1] >= step]
        assert torch.equal(flat(resumed.parameters()), flat(whole.parameters()))
        first_epoch = resumed.trained[0][0]
        # A checkpoint from an epoch's last batch was taken before that epoch's validation.
        owed = isinstance(name, int) and whole.trained[name - 1][0] < first_epoch
        assert resumed.validated == [epoch for epoch in whole.validated if epoch >= first_epoch - owed]
        assert resumed.estimate == whole.estimate
        assert set(resumed.epoch_starts) >= {epoch for epoch in (1, 2) if epoch > resumed.trained[0][0]}


@pytest.mark.parametrize("saver", [{}, {"every_n_train_steps": 1}, {"save_on_train_epoch_end": False}], ids=str)
def test_an_epoch_cut_short_by_max_steps_is_finished(tmp_path, saver):
    checkpoint = ModelCheckpoint(tmp_path, **saver)
    first = fit(loader_for(FIVE_BATCHES), callbacks=[checkpoint], max_steps=2, val_check_interval=1 if saver else None)
    second = fit(loader_for(FIVE_BATCHES), checkpoint.best_model_path, max_epochs=1)
    assert epoch_ids([first.trained, second.trained], 0) == list(range(10))
    assert second.validated == [0]


@pytest.mark.parametrize("mode", ["max_size_cycle", "max_size", "min_size"])
def test_several_train_loaders(tmp_path, mode):
    def loaders():
        return CombinedLoader([loader_for(FIVE_BATCHES), loader_for([20] * 4)], mode)

    whole = fit(loaders(), callbacks=[SaveEachBatch(tmp_path)], max_epochs=2)
    for batches in range(1, len(whole.trained)):
        assert fit(loaders(), tmp_path / f"{batches}.ckpt", max_epochs=2).trained == whole.trained[batches:]


def test_several_train_loaders_with_a_new_budget(tmp_path):
    first = fit(
        CombinedLoader([loader_for(60), loader_for(9)], "max_size_cycle"), callbacks=[SaveEachBatch(tmp_path, only=8)]
    )
    second = fit(CombinedLoader([loader_for(60, 25), loader_for(9, 25)], "max_size_cycle"), tmp_path / "8.ckpt")
    longer = [(epoch, step, ids[0]) for epoch, step, ids in first.trained[:8] + second.trained]
    assert [epoch_ids([longer], epoch) for epoch in range(3)] == [list(range(60))] * 3
    assert second.validated == [0, 1, 2]


def _stage(world, folder, source, stop, budget, window):
    callbacks = [SaveEachBatch(folder, only=stop)] if stop else []
    options = {"world": world, "accumulate_grad_batches": window, "max_epochs": 1 if stop else 2}
    module = fit(loader_for(200, budget), source and f"{folder}/{source}.ckpt", callbacks, **options)
    return module.trained, module.validated


def test_ranks_budget_and_accumulation_change_twice_in_an_epoch(tmp_path):
    records, source = [], None
    for world, stop, budget, window in [(2, 5, 40, 2), (4, 3, 30, 3), (1, None, 24, 2)]:
        trained, validated = zip(
            *run_ranks(_stage, world, world, tmp_path, source, stop, budget, window, init=False), strict=True
        )
        step = torch.load(tmp_path / f"{stop}.ckpt", weights_only=True)["global_step"] if stop else 10**9
        records += [[record for record in rank if record[1] < step] for rank in trained]
        source = stop
    assert epoch_ids(records, 0) == epoch_ids(records, 1) == list(range(200))
    assert validated == ([0, 1],)


def test_a_position_saved_by_format_version_1_still_resumes(tmp_path):
    fixture = json.loads((Path(__file__).parent / "position_v1.json").read_text())
    fit(loader_for(FIVE_BATCHES), callbacks=[SaveEachBatch(tmp_path, only=7)])
    checkpoint = torch.load(tmp_path / "7.ckpt", weights_only=True) | {"rankwise": fixture["state"]}
    torch.save(checkpoint, tmp_path / "7.ckpt")
    resumed = fit(loader_for(FIVE_BATCHES), tmp_path / "7.ckpt")
    assert sorted(fixture["trained"] + epoch_ids([resumed.trained], 1)) == list(range(10))


def test_changed_data_is_refused_or_starts_the_epoch_afresh(tmp_path):
    fit(loader_for(FIVE_BATCHES), callbacks=[SaveEachBatch(tmp_path, only=7)])
    with pytest.raises(PositionError, match="saved 10, current 30"):
        fit(loader_for(lengths_of(30)), tmp_path / "7.ckpt")
    module = fit(loader_for(lengths_of(30), on_mismatch="restart"), tmp_path / "7.ckpt")
    assert [epoch_ids([module.trained], epoch) for epoch in range(3)] == [[], list(range(30)), list(range(30))]


@pytest.mark.parametrize(("name", "first_epoch"), [(7, 1), (5, 1), ("end1", 2)])
def test_a_checkpoint_with_no_position_goes_on_in_whole_epochs(tmp_path, name, first_epoch):
    whole = fit(loader_for(FIVE_BATCHES), callbacks=[SaveEachBatch(tmp_path)])
    checkpoint = torch.load(tmp_path / f"{name}.ckpt", weights_only=True)
    del checkpoint["rankwise"]
    torch.save(checkpoint, tmp_path / "bare.ckpt")
    resumed = fit(loader_for(FIVE_BATCHES), tmp_path / "bare.ckpt")
    assert [record[::2] for record in resumed.trained] == [record[::2] for record in whole.trained[5 * first_epoch :]]


def test_a_position_survives_a_run_that_had_nothing_to_train(tmp_path):
    first = fit(loader_for(FIVE_BATCHES), callbacks=[SaveEachBatch(tmp_path, only=2)], max_steps=2)
    idle = trainer_for(max_steps=2)
    idle.fit(Recorder(), loader_for(FIVE_BATCHES), ckpt_path=tmp_path / "2.ckpt")
    idle.save_checkpoint(tmp_path / "again.ckpt")
    second = fit(loader_for(FIVE_BATCHES), tmp_path / "again.ckpt")
    assert epoch_ids([first.trained, second.trained], 0) == list(range(10))
