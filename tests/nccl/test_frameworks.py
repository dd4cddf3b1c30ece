"""Loaders, strategies and FSDP on "cuda". The models are elementwise, which is all that the stand-in can launch."""

import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, InitProcessGroupKwargs, ParallelismConfig
from lightning.pytorch.strategies import FSDPStrategy
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import accelerate_ext
import rankwise
from lightning_ext import Bucketing, GlobalProgressBar, RankWatchdog, RingDDPStrategy, SaveOnPreemption, TokenMeanLoss
from rankwise import BucketLoader, PadCollator, Ring, Watchdog, failure_mode, open_rings
from rankwise.distributed import internals
from rankwise.distributed.collectives import gather_objects
from tests.ranks import run_ranks
from tests.rings.backends import as_one_gpu_nodes, needs_gpu, needs_stand_in, set_timeout, share_one_gpu, start_world
from tests.rings.faults import shorten_timeout
from tests.rings.jobs import Job, run_job

pytestmark = [pytest.mark.gpu, needs_gpu]
LENGTHS = [3 + index % 5 for index in range(60)]


class Rows:
    stuck = False

    def __len__(self):
        return len(LENGTHS)

    def __getitem__(self, index):
        if self.stuck and os.environ["RANK"] == "1":
            time.sleep(600)
        return {"id": index, "values": torch.ones(LENGTHS[index])}


def loader_for(rows=None, **options):
    return BucketLoader(rows or Rows(), LENGTHS, max_tokens=24, collate_fn=PadCollator(), **options)


def count_on_gpu(batch):
    """A count that stays on the GPU, but is copied there rather than computed."""
    return torch.tensor(len(batch["id"])).to(batch["values"].device)


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(4))

    def forward(self, batch):
        assert batch["values"].is_cuda
        return (self.weight * 2).sum()


class Module(L.LightningModule):
    def __init__(self, at_second_step=None):
        super().__init__()
        self.scale, self.seen, self.at_second_step = Scale(), [], at_second_step

    def training_step(self, batch, batch_idx):
        if batch_idx == 1 and self.at_second_step:
            self.at_second_step()
        if not self.trainer.train_dataloader.filler:
            self.seen += batch["id"].tolist()
        loss = self.scale(batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def predict_step(self, batch):
        return batch["id"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)  # FSDP cannot resume an optimizer with no state


def trainer_for(strategy, callbacks=(), **options):
    as_one_gpu_nodes()
    callbacks = [Bucketing(), TokenMeanLoss(count=count_on_gpu), GlobalProgressBar(), *callbacks]
    defaults = {"max_epochs": 2, "logger": False, "enable_model_summary": False, "accumulate_grad_batches": 2}
    return L.Trainer(
        accelerator="gpu", devices=1, num_nodes=2, strategy=strategy, callbacks=callbacks, **defaults | options
    )


def _fit(case):
    loader, callbacks, options = loader_for(pin_memory=True), [], {}
    if case == "hierarchical":
        layout = {1: Ring.within_nodes(), 2: Ring.across_nodes()}
        strategy = RingDDPStrategy(layout, gradient_rings=[1, 2], gradient_mode="hierarchical")
    elif case.startswith("fsdp"):
        strategy = FSDPStrategy(cpu_offload=case == "fsdp with offload")
        callbacks, options = [RankWatchdog()], {"enable_checkpointing": False}
    else:
        strategy = "ddp_rings"
    if case == "stream":
        rows = [Rows()[index] for index in range(len(LENGTHS))]
        settings = {"max_tokens": 24, "sharded": False, "collate_fn": PadCollator(), "pin_memory": True}
        loader = rankwise.StreamBucketLoader(rows, length=lambda row: len(row["values"]), **settings)
    module = Module()
    trainer_for(strategy, callbacks, **options).fit(module, loader)
    return module.seen


@pytest.mark.parametrize("case", ["default", "hierarchical", "stream", "fsdp", "fsdp with offload"])
def test_lightning_trains_on_every_example(case):
    first, second = run_ranks(_fit, 2, case, init=False, nodes=2)
    assert sorted(first + second) == sorted([*range(len(LENGTHS))] * 2)


def _predict():
    return [int(index) for index in trainer_for("ddp_rings").predict(Module(), loader_for())]


def test_predictions_come_back_in_order():
    assert run_ranks(_predict, 2, init=False, nodes=2) == [list(range(len(LENGTHS)))] * 2


def _stuck_loader(mode):
    trainer, rows = trainer_for(RingDDPStrategy(on_failure=mode)), Rows()

    def get_stuck():
        shorten_timeout(6)
        rows.stuck = True

    try:
        trainer.fit(Module(get_stuck), loader_for(rows))
    except RuntimeError as error:
        Path("caught").write_text(str(error))


def test_both_failure_modes_under_lightning(tmp_path):
    exiting, raising = [Job(tmp_path, _stuck_loader, 2, mode, nodes=2) for mode in ("exit", "raise")]
    assert "held up by rank 1." in exiting.finish().failed_cleanly()
    outcome = raising.finish()
    assert outcome.codes == [0, -signal.SIGKILL], outcome.text
    assert "held up by rank 1." in (raising.folder / "caught").read_text()


def _preempted(strategy):
    module = Module(lambda: dist.get_rank() == 1 and signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        trainer_for(strategy, [SaveOnPreemption()]).fit(module, loader_for())
    resumed = Module()
    trainer_for(strategy, max_epochs=1).fit(resumed, loader_for(), ckpt_path="hpc")
    return module.seen + resumed.seen


@pytest.mark.parametrize("strategy", ["ddp_rings", "fsdp"])
def test_preemption_saves_and_resumes(strategy):
    first, second = run_ranks(_preempted, 2, strategy, init=False, nodes=2)
    assert sorted(first + second) == list(range(len(LENGTHS)))


def _accelerate(stuck_at_start):
    as_one_gpu_nodes()
    timeout = InitProcessGroupKwargs(timeout=timedelta(seconds=150))
    accelerator = Accelerator(gradient_accumulation_steps=2, kwargs_handlers=[timeout])
    with Watchdog():
        if stuck_at_start:
            set_timeout(6)
            time.sleep(600 * accelerator.process_index)  # as in loading the model
        model, seen = Scale(), []
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        loader = accelerate_ext.prepare_loader(accelerator, loader_for())
        token_mean = accelerate_ext.TokenMeanLoss(accelerator, count=count_on_gpu)
        for batch in loader:
            with accelerator.accumulate(model):
                token_mean.backward(model(batch), batch)
                optimizer.step()
                optimizer.zero_grad()
            seen += accelerator.gather_for_metrics(batch["id"]).tolist()
    return sorted(seen)


def test_accelerate_trains_and_gathers_every_example():
    assert run_ranks(_accelerate, 2, False, init=False, nodes=2) == [list(range(len(LENGTHS)))] * 2


def test_a_rank_that_is_stuck_before_accelerate_prepares_is_named(tmp_path):
    assert "held up by rank 1." in run_job(tmp_path, _accelerate, 2, True, nodes=2).failed_cleanly()


def _context_parallel():
    os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_VERSION="2")
    as_one_gpu_nodes()
    accelerator = Accelerator(parallelism_config=ParallelismConfig(dp_shard_size=2, cp_size=2))
    gathered, shard = [], accelerator.process_index % 2
    for batch in accelerate_ext.prepare_loader(accelerator, loader_for()):
        own = torch.tensor([(index, shard) for index in batch["id"].tolist()]).cuda()
        gathered += accelerator.gather_for_metrics(own).tolist()
    return sorted(gathered)


def test_gather_for_metrics_keeps_every_context_parallel_shard():
    expected = [[index, shard] for index in range(len(LENGTHS)) for shard in range(2)]
    assert run_ranks(_context_parallel, 4, init=False, nodes=4) == [expected] * 4


def _fsdp2_with_offload():
    start_world("nccl")
    model = fully_shard(Scale(), offload_policy=CPUOffloadPolicy())
    optimizer, loader = torch.optim.SGD(model.parameters(), 0.1), loader_for()
    token_mean = rankwise.TokenMeanLoss(loader, count=lambda batch: count_on_gpu(batch).cuda())
    for batch in loader:
        token_mean(model({"values": batch["values"].cuda()}), batch).backward()
        assert model.weight.grad.is_cpu
        optimizer.step()
        optimizer.zero_grad()


def test_loss_weights_with_gradients_on_the_cpu():
    assert run_ranks(_fsdp2_with_offload, 2, init=False) == [None, None]


def _objects():
    start_world("nccl")
    with open_rings({1: [1, 0]}) as rings:
        torch.cuda.reset_peak_memory_stats()
        before, records = torch.cuda.memory_allocated(), len(internals.recent_records())
        gathered = gather_objects(dist.get_rank()), gather_objects(dist.get_rank(), rings[1])
        assert len(next(iter(loader_for()))["id"])
        assert torch.cuda.max_memory_allocated() == before
        assert sum(record.backend == "nccl" for record in internals.recent_records()) == records
    return gathered


def test_objects_travel_over_gloo_and_use_no_gpu_memory():
    assert run_ranks(_objects, 2, init=False) == [([0, 1], [1, 0])] * 2


def _no_set_device(bound):
    """The current device stays 0 on every rank."""
    gpu = torch.device("cuda", int(os.environ["RANK"]))
    dist.init_process_group("nccl", device_id=gpu if bound else None)
    value = torch.ones(1, device=gpu)
    with Watchdog(), open_rings({1: Ring()}) as rings:
        next(iter(loader_for()))
        dist.all_reduce(value, group=rings[1])
        value.item()
    return [index for index in range(2) if torch.cuda.max_memory_allocated(index)]


@needs_stand_in
@pytest.mark.parametrize("bound", [True, False])
def test_a_program_that_never_sets_its_device_touches_no_other_gpu(bound):
    assert run_ranks(_no_set_device, 2, bound, init=False) == [[0], [1]]


def _unnamed_backend(backend):
    share_one_gpu()
    torch.cuda.set_device(0)
    dist.init_process_group(backend)
    with pytest.raises(RuntimeError, match="comes too late"):
        failure_mode("raise")
    with open_rings({1: Ring(nccl={"is_high_priority_stream": True})}) as rings:
        with pytest.raises(rankwise.RingLayoutError, match="NCCL has no option"):
            rings.add({2: Ring(nccl={"no_such_option": 1})})
        return internals.nccl_backend(rings[1]).options.is_high_priority_stream


@pytest.mark.parametrize("backend", [None, "cpu:gloo,cuda:nccl"])
def test_nccl_is_recognised_under_any_name(backend):
    assert run_ranks(_unnamed_backend, 2, backend, init=False) == [True, True]


def _gradient_rings():
    start_world("nccl")
    launched = []
    with open_rings({1: Ring(), 2: [1, 0], 3: [[0], [1]], 4: [0, 1]}) as rings:
        names = {group.group_name: ring_id for ring_id, group in rings.items()}
        for mode, ring_ids in [("split", [1, 2]), ("deal", [2, 1]), ("hierarchical", [3, 4])]:
            model = torch.nn.parallel.DistributedDataParallel(Scale().cuda())
            rankwise.reduce_over_rings(model, rings, ring_ids, mode)
            before = len(internals.recent_records())
            model({"values": torch.ones(1).cuda()}).backward()
            torch.cuda.synchronize()
            launched.append([names[record.group_name] for record in internals.recent_records()[before:]])
    return launched


def test_gradient_rings_launch_in_one_order_and_end():
    assert run_ranks(_gradient_rings, 2, init=False) == [[[1, 2], [2], [3, 4, 3]]] * 2
