import os
import pickle
import signal
import sys
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning import Trainer
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader

from lightning_ext import RankWatchdog, RingDDPStrategy
from rankwise.distributed import internals
from rankwise.distributed.failure_modes import ASYNC
from rankwise.distributed.rings import Ring
from tests.ranks import run_ranks
from tests.rings.backends import as_one_gpu_nodes, assert_close, each_backend
from tests.rings.faults import QUIET, Line, make_trainer

DATA = torch.arange(32.0).reshape(8, 4) / 10


def test_the_name_is_registered_beside_the_stock_ones():
    assert type(Trainer(strategy="ddp_rings", devices=2, **QUIET).strategy) is RingDDPStrategy
    assert type(Trainer(strategy="ddp", devices=2, **QUIET).strategy) is DDPStrategy


def test_mistakes_that_show_before_the_job_starts():
    with pytest.raises(RuntimeError, match=r"Use them in setup\(\)"):
        _ = RingDDPStrategy().rings
    with pytest.raises(ValueError, match="needs two gradient rings"):
        RingDDPStrategy(gradient_mode="hierarchical")
    with pytest.raises(ValueError, match="one communication hook"):
        RingDDPStrategy({1: Ring()}, gradient_rings=[1], ddp_comm_hook=allreduce_hook)
    with pytest.raises(ValueError, match="whole world, not over data_ring=1"):
        RingDDPStrategy({1: Ring()}, data_ring=1, ddp_comm_hook=allreduce_hook)


def test_the_dataloader_rank_is_known_before_the_rings_open():
    trainer = Trainer(strategy=RingDDPStrategy({3: [[2, 0], [1, 3]]}, data_ring=3), devices=4, **QUIET)
    assert trainer.distributed_sampler_kwargs == {"num_replicas": 2, "rank": 1}


class Observer(Line):
    def setup(self, stage):
        self.seen = [
            *getattr(self, "seen", []),
            (self.trainer.strategy.rings[1].group_name, os.environ[ASYNC]),
        ]


def _four_runs():
    strategy = RingDDPStrategy({1: [1, 0], 2: Ring()}, on_failure="raise", timeout=timedelta(seconds=90))
    trainer, model = make_trainer(strategy), Observer()
    handler = signal.getsignal(signal.SIGTERM)
    for run in (trainer.fit, trainer.validate, trainer.test, trainer.predict):
        run(model, DataLoader(DATA))
        assert ASYNC not in os.environ
        assert not [thread for thread in threading.enumerate() if thread.name.startswith("rankwise")]
    assert model.seen == [model.seen[0]] * 4
    assert model.seen[0][1] == "2"
    assert signal.getsignal(signal.SIGTERM) == handler
    assert "rankwise" not in sys.excepthook.__module__
    assert sum(isinstance(callback, RankWatchdog) for callback in trainer.callbacks) == 1
    assert internals.timeout_of(strategy.rings[2]) == timedelta(seconds=90)
    pickle.dumps(strategy)
    opened = len(internals.open_groups())
    strategy.close_rings()
    return opened, len(internals.open_groups())


def test_rings_open_once_and_leave_nothing_behind():
    assert run_ranks(_four_runs, 2, init=False) == [(3, 1)] * 2


def _trained_weights():
    calls = []

    def hook(state, bucket):
        calls.append(bucket.index())
        return allreduce_hook(None, bucket)

    layout = {1: Ring(), 2: Ring.within_nodes(), 3: Ring.across_nodes()}
    weights = []
    for strategy in [
        "ddp",
        RingDDPStrategy(layout, gradient_rings=[0, 1]),
        RingDDPStrategy(layout, gradient_rings=[2, 3], gradient_mode="hierarchical"),
        RingDDPStrategy(ddp_comm_hook=hook, watchdog=False),
    ]:
        torch.manual_seed(0)
        trainer, model = make_trainer(strategy, accumulate_grad_batches=2), Line()
        trainer.fit(model, DataLoader(DATA))
        weights.append(model.layer.weight)
        if len(weights) in (2, 3):
            assert strategy.rings[len(weights) - 1]._get_sequence_number_for_group() > 0
    torch.testing.assert_close(weights[1:], weights[:1] * 3)
    assert not trainer.callbacks
    return calls


def test_gradient_rings_and_a_hook_of_the_user_work_on_the_cpu():
    assert run_ranks(_trained_weights, 4, init=False, nodes=2) == [[0]] * 4


def _as_one_device_nodes(backend):
    as_one_gpu_nodes()
    strategy = RingDDPStrategy({1: [1, 0], 2: [1], 3: Ring([0], backend="gloo")}, gradient_rings=[0, 1])
    trainer, model = make_trainer(strategy, accelerator="cuda" if backend == "nccl" else "cpu"), Line()
    trainer.fit(model, DataLoader(DATA))
    assert dist.get_backend(strategy.rings[1]) == backend
    return model.layer.weight.tolist()


@each_backend
def test_rings_take_the_backend_of_the_device(backend):
    first, second = run_ranks(_as_one_device_nodes, 2, backend, init=False, nodes=2)
    assert_close(first, second)


class Part(Line):
    """Ranks 0 and 2 hold one part, ranks 1 and 3 the other, under one name or two."""

    def __init__(self, same_names, seed=0):
        super().__init__()
        part = int(os.environ["RANK"]) % 2
        torch.manual_seed(10 * seed + part)
        self.name = "layer" if same_names else f"stage{part}"
        self.layer = torch.nn.ModuleDict({self.name: torch.nn.Linear(4, 1)})
        self.batches = []

    @property
    def weights(self):
        return self.layer[self.name].weight.tolist()

    def training_step(self, batch):
        self.batches.append(int(batch[0, 0] * 2.5 + 0.5))
        return self.validation_step(batch)

    def validation_step(self, batch):
        return self.layer[self.name](batch).square().sum()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


def _model_in_parts(same_names):
    def fit(model, epochs, **options):
        strategy = RingDDPStrategy({3: [[0, 2], [1, 3]]}, data_ring=3)
        trainer = make_trainer(strategy, max_epochs=epochs, enable_checkpointing=True)
        trainer.fit(model, DataLoader(DATA), **options)
        return trainer

    straight, first, resumed = Part(same_names), Part(same_names), Part(same_names, seed=1)
    fit(straight, 2)
    trainer = fit(first, 1)
    before = first.weights
    trainer.validate(first, DataLoader(DATA), verbose=False)
    assert first.weights == before
    path = trainer.checkpoint_callback.best_model_path
    fit(resumed, 2, ckpt_path=path)
    assert resumed.weights == straight.weights

    saved = torch.load(path)
    assert "optimizer_states" not in saved
    if same_names:
        assert "state_dict" not in saved
        with pytest.raises(ValueError, match="holds a model in 2 parts"):
            make_trainer().validate(first, DataLoader(DATA), ckpt_path=path)
    else:
        assert len(saved["state_dict"]) == 4
        assert saved["state_dict"][f"layer.{first.name}.weight"].tolist() == before
    return first.batches, before


@pytest.mark.parametrize("same_names", [False, True])
def test_a_data_ring_shares_batches_and_saves_whole_checkpoints(same_names):
    batches, weights = zip(*run_ranks(_model_in_parts, 4, same_names, init=False), strict=True)
    assert batches[0] == batches[1]
    assert batches[2] == batches[3]
    assert sorted(batches[0] + batches[2]) == list(range(8))
    assert weights[0] == weights[2] != weights[1] == weights[3]


CONFIG = """
trainer:
  accelerator: cpu
  devices: 2
  max_steps: 1
  logger: false
  enable_checkpointing: false
  strategy:
    class_path: lightning_ext.RingDDPStrategy
    init_args:
      timeout: "0:01:30"
      find_unused_parameters: true
      gradient_rings: [1, 2]
      gradient_mode: deal
      on_failure: exit
      rings:
        1: {}
        2: [1, 0]
        3: [[0], [1]]
        4: {ranks: [1, 0], backend: gloo, timeout: 120, interface: lo, nccl: {is_high_priority_stream: true}}
        5: within_nodes
        6: {ranks: across_nodes, timeout: "0:03:00"}
"""


class Configured(Line):
    def __init__(self):
        super().__init__()

    def train_dataloader(self):
        return DataLoader(DATA)


def _from_yaml():
    path = Path(f"{os.environ['RANK']}.yaml")
    path.write_text(CONFIG)
    sys.argv = ["train.py", "fit", "--config", str(path)]
    rings = LightningCLI(Configured).trainer.strategy.rings
    assert "within_nodes" in Path("config.yaml").read_text()
    assert dist.get_world_size() == 2
    return {i: (rings.ranks(i), internals.timeout_of(rings[i]).seconds) for i in range(1, 7)}


def test_a_layout_from_lightning_cli():
    assert run_ranks(_from_yaml, 2, init=False)[1] == {
        1: ([0, 1], 90),
        2: ([1, 0], 90),
        3: ([1], 90),
        4: ([1, 0], 120),
        5: ([0, 1], 90),
        6: ([1], 180),
    }
