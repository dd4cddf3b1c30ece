import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from lightning_ext import RingDDPStrategy, TokenMeanLoss
from rankwise.training import weights
from tests.lightning.harness import Recorder, SaveEachBatch, trainer_for
from tests.ranks import run_ranks
from tests.toy import (
    GRADIENT_CASES,
    Sequences,
    count_labels,
    epoch_ids,
    flat,
    lengths_of,
    loader_for,
    network,
    relative_error,
    true_gradient,
    worst_error,
)


def _fit(world, lengths, unlabelled=(), window=1, module=None, **options):
    module = module or Recorder(lr=0)
    trainer = trainer_for(world, [TokenMeanLoss(count=count_labels)], accumulate_grad_batches=window, **options)
    trainer.fit(module, loader_for(lengths, unlabelled=unlabelled))
    assert trainer.world_size == world
    return module.trained, module.gradients


def _all_cases(world):
    if world == 2:
        weights.is_on_host = lambda terms: False  # as on a GPU, where the count stays a tensor
    return {name: _fit(world, *case) for name, case in GRADIENT_CASES.items()}


@pytest.mark.parametrize("world", [1, 2, 3])
def test_gradients_are_the_summed_loss_over_one_constant(world):
    ranks = run_ranks(_all_cases, world, world, init=False)
    for name, (lengths, unlabelled, _) in GRADIENT_CASES.items():
        assert worst_error([rank[name] for rank in ranks], lengths, unlabelled) < 1e-9, name


def _low_precision():
    scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))
    runs = [{"precision": "bf16-mixed"}, {"plugins": [scaled]}]
    found = [_fit(2, lengths_of(50), window=3, module=Recorder(lr=0, dtype=torch.float32), **run) for run in runs]
    clipped = Recorder(lr=1)
    trained, _ = _fit(2, lengths_of(50), window=3, module=clipped, gradient_clip_val=0.01, max_steps=1)
    return *found, (trained, flat(network().parameters()) - flat(clipped.parameters()))


def test_mixed_precision_and_clipping():
    bfloat16, float16, clipped = zip(*run_ranks(_low_precision, 2, init=False), strict=True)
    assert worst_error(bfloat16, lengths_of(50)) < 2e-2
    assert worst_error(float16, lengths_of(50)) < 3e-3
    expected = true_gradient(Sequences(lengths_of(50)), epoch_ids([trained for trained, _ in clipped], 0))
    assert relative_error(clipped[0][1], expected * 0.01 / expected.norm()) < 1e-5  # torch adds 1e-6 to the norm


class Sharded(Recorder):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def _model_parallel(folder, source):
    module = Sharded(lr=0)
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=2)
    callbacks = [TokenMeanLoss(count_labels), *([] if source else [SaveEachBatch(folder, only=4)])]
    trainer = trainer_for(4, callbacks, strategy=strategy, accumulate_grad_batches=2)
    trainer.fit(module, loader_for(50), ckpt_path=source)
    assert dist.get_world_size() == 4
    return module.trained, module.gradients


def test_ranks_that_share_a_model_read_the_same_batches_under_fsdp2(tmp_path):
    ranks = run_ranks(_model_parallel, 4, tmp_path, None, init=False)
    assert ranks[0][0] == ranks[1][0] != ranks[2][0] == ranks[3][0]
    assert epoch_ids([ranks[0][0], ranks[2][0]], 0) == list(range(50))
    assert worst_error(ranks, lengths_of(50)) < 1e-9
    resumed = run_ranks(_model_parallel, 4, tmp_path, tmp_path / "4.ckpt", init=False)
    assert [trained for trained, _ in resumed] == [trained[4:] for trained, _ in ranks]


def _data_ring():
    return _fit(4, lengths_of(50), window=2, strategy=RingDDPStrategy(rings={1: [[2, 0], [3, 1]]}, data_ring=1))


def test_a_data_ring_gives_the_dataloader_rank_and_the_weights():
    ranks = run_ranks(_data_ring, 4, init=False)
    assert ranks[0][0] == ranks[1][0] != ranks[2][0] == ranks[3][0]
    assert worst_error(ranks, lengths_of(50)) < 1e-9


class Profiled(Recorder):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 2:  # the second optimizer step
            self.profile = torch.profiler.profile()
            self.profile.start()

    def on_train_end(self):
        self.profile.stop()


def _collectives():
    weights.is_on_host = lambda terms: False
    counts = []
    for count in (None, count_labels):
        trainer = trainer_for(2, [TokenMeanLoss(count)], accumulate_grad_batches=2)
        trainer.fit(module := Profiled(), loader_for(350))
        events = [event.name for event in module.profile.events()]
        counts.append((sum(name.startswith("c10d::") for name in events), events.count("aten::item")))
    return counts, trainer.global_step


def test_after_the_first_step_it_waits_for_no_collective_and_reads_no_tensor():
    (without, with_weights), steps = run_ranks(_collectives, 2)[0]
    assert steps > 20
    # Counts are steady after two reviews. They go in each step up to the 16th, and in every eighth from the 20th.
    counts, losses = 15 + len(range(20, steps + 1, 8)), (steps - 1) // 10
    assert with_weights[0] - without[0] == counts + losses
    assert with_weights[1] == without[1]


class Skipping(Recorder):
    def training_step(self, batch, batch_idx):
        return None if batch_idx % 3 == 2 else super().training_step(batch, batch_idx)


def test_a_skipped_batch_has_no_weight():
    run = _fit(1, lengths_of(50), window=2, module=Skipping(lr=0), limit_train_batches=8)
    assert worst_error([run], lengths_of(50)) < 1e-9


def test_what_cannot_be_exact_is_refused():
    module = Recorder()
    with pytest.raises(ValueError, match="one number"):
        trainer_for(callbacks=[TokenMeanLoss(lambda batch: batch["labels"])]).fit(module, loader_for(50))
    with pytest.raises(RuntimeError, match=r"Add lightning_ext.TokenMeanLoss.*count=None"):
        trainer_for(weighted=False).fit(module, loader_for(50))
    with pytest.raises(TypeError, match="'examples', 'labels'"):
        TokenMeanLoss("tokens")
