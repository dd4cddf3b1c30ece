import pickle

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_ext import DistributedBucketSampler, GlobalProgressBar, TokenMeanLoss, setup_loader
from tests.lightning.harness import Recorder, trainer_for
from tests.ranks import run_ranks
from tests.toy import Sequences, collate, count_labels, epoch_ids, ids_in, lengths_of, loader_for


class Data(L.LightningDataModule):
    def train_dataloader(self):
        return loader_for(61)

    def val_dataloader(self):
        return DataLoader(Sequences(lengths_of(8)), batch_size=1, collate_fn=collate)


def _fit(world, strategy):
    module, trainer = Recorder(), trainer_for(world, strategy=strategy, max_epochs=3, num_sanity_val_steps=2)
    trainer.fit(module, datamodule=Data())
    assert trainer.world_size == world
    return module.trained, trainer.num_val_batches


@pytest.mark.parametrize(("world", "strategy"), [(1, "auto"), (2, "ddp"), (2, "ddp_rings")])
def test_each_epoch_has_every_example_once_in_a_new_order(world, strategy):
    records, validation = zip(*run_ranks(_fit, world, world, strategy, init=False), strict=True)
    assert [epoch_ids(records, epoch) for epoch in range(3)] == [list(range(61))] * 3
    assert len({str([ids for at, _, ids in records[0] if at == epoch]) for epoch in range(3)}) == 3
    assert validation == ([8 // world],) * world  # an ordinary loader is sharded as usual


def _misuse():
    lengths = lengths_of(8)
    bare = DataLoader(Sequences(lengths), batch_sampler=DistributedBucketSampler(lengths, max_tokens=40))
    for method in ("fit", "validate", "predict"):
        with pytest.raises(RuntimeError, match=r"Bucketing\(\)"):
            getattr(trainer_for(2, bucketing=False), method)(Recorder(), loader_for(8))
    for bucketing in (True, False):
        with pytest.raises(RuntimeError, match="BucketLoader"):
            trainer_for(2, bucketing=bucketing).fit(Recorder(), bare)
    with pytest.raises(ValueError, match="Leave both arguments out"):
        trainer_for(2).fit(Recorder(), loader_for(8, num_replicas=1, rank=0))
    module = Recorder()
    with pytest.raises(ValueError, match="ranks differ in examples"):
        trainer_for(2).fit(module, loader_for(8 + torch.distributed.get_rank()))
    return module.trained


def test_wrong_ways_in_name_the_fix():
    assert run_ranks(_misuse, 2, init=False) == [[], []]


def test_a_forgotten_callback_is_named_on_one_device():
    with pytest.raises(RuntimeError, match=r"Bucketing\(\)"):
        trainer_for(bucketing=False).fit(Recorder(), loader_for(8))


def test_the_trainer_can_be_pickled_and_used_again():
    trainer, module = trainer_for(callbacks=[GlobalProgressBar(), TokenMeanLoss(count_labels)]), Recorder()
    loader = loader_for(30, num_workers=1, persistent_workers=True)
    trainer.fit(module, loader, loader)
    pickle.dumps(trainer)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, loader, loader)
    assert epoch_ids([module.trained], 1) == list(range(30))
    assert trainer.train_dataloader.dataset is loader.dataset


def test_the_learning_rate_finder_takes_nothing_from_the_first_epoch(tmp_path):
    finder = L.pytorch.callbacks.LearningRateFinder(num_training_steps=14, early_stop_threshold=None, max_lr=0.1)
    module, loader = Recorder(), loader_for(100)
    trainer_for(callbacks=[finder, TokenMeanLoss(count_labels)], default_root_dir=tmp_path).fit(module, loader)
    assert epoch_ids([module.trained[14:]], 0) == list(range(100))


def _fabric(world, folder, stop):
    fabric = L.Fabric(accelerator="cpu", devices=world, strategy="ddp")
    fabric.launch()
    assert fabric.world_size == world
    loader, seen = setup_loader(fabric, loader_for(61)), []
    if stop is None:
        fabric.load(f"{folder}/state", {"loader": loader})
    # Fabric's own way in works too, and does not send the epoch back to 0.
    batches = fabric.setup_dataloaders(loader) if stop is None else loader
    for epoch in range(loader.epoch, 3):
        for batch in batches:
            seen.append((epoch, None, [] if loader.filler else batch["id"].tolist()))
            if (epoch, loader.step.number) == stop:
                fabric.save(f"{folder}/state", {"loader": loader})
                return seen
    return seen


def test_fabric_reshuffles_and_resumes_on_other_ranks(tmp_path):
    records = run_ranks(_fabric, 2, 2, tmp_path, (1, 3), init=False)
    records += run_ranks(_fabric, 3, 3, tmp_path, None, init=False)
    assert [epoch_ids(records, epoch) for epoch in range(3)] == [list(range(61))] * 3
    assert ids_in(ids for _, _, ids in records[0][:3]) != ids_in(ids for _, _, ids in records[0][-3:])
