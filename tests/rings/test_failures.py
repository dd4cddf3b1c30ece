"""Real processes that fail. With no timeout given, the job's is minutes, so it must end of its own accord."""

import multiprocessing
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from lightning import Fabric
from torch.utils.data import DataLoader

from lightning_ext import RankWatchdog, RingDDPStrategy
from rankwise import Ring, failure_mode, open_rings
from rankwise.watchdog.watchdog import Watchdog
from tests.rings.backends import device, each_backend, set_timeout, sets_timeout, start_world
from tests.rings.faults import Faulty, Line, lightning_job, make_trainer, plain_job, shorten_timeout
from tests.rings.jobs import Job, run_job

FAULTS = [
    pytest.param("sleep", 2, ["at epoch 0, step 2, loading a batch", "time.sleep(600)"], marks=sets_timeout),
    pytest.param("SIGSTOP", 2, ["is stopped"], marks=sets_timeout),
    ("SIGKILL", None, ["has died"]),
    ("SIGTERM", None, ["received SIGTERM"]),
    ("raise", None, ["raised an exception at epoch 0, step 2", "ValueError: a corrupt sample"]),
]


@pytest.mark.parametrize(
    ("fault", "timeout", "phrases"), FAULTS, ids=["sleep", "SIGSTOP", "SIGKILL", "SIGTERM", "raise"]
)
def test_the_strategy_names_the_rank_and_ends_the_job(tmp_path, fault, timeout, phrases):
    jobs = [Job(tmp_path, lightning_job, 3, fault, culprit, timeout) for culprit in (0, 1)]
    for culprit, outcome in enumerate([job.finish() for job in jobs]):
        report = outcome.failed_cleanly()
        assert f"held up by rank {culprit}.\n  rank {culprit} (host " in report
        assert [phrase for phrase in phrases if phrase not in report] == [], report


def _short_then_checkpoint(culprit):
    lightning_job("short", culprit, 2, enable_checkpointing=True)


@sets_timeout
def test_one_batch_fewer(tmp_path):
    jobs = [Job(tmp_path, lightning_job, 3, "short", culprit, 2) for culprit in (0, 1)]
    jobs += [Job(tmp_path, _short_then_checkpoint, 2, culprit) for culprit in (0, 1)]
    for culprit, outcome in zip((0, 1, 0, 1), [job.finish() for job in jobs], strict=True):
        assert f"rank {culprit} ran out of batches before the others" in outcome.report()
        assert None not in outcome.codes
        assert outcome.codes[1 - culprit] != 0


@sets_timeout
def test_a_sleeping_loader_worker_is_not_left_behind(tmp_path):
    report = run_job(tmp_path, plain_job, 4, "gloo", "sleep", 3, 2, 1, nodes=2).failed_cleanly()
    assert "held up by rank 3." in report
    assert "is at step 2, loading a batch" in report


def _opposite_order(backend):
    start_world(backend)
    ring = Ring(timeout=4 if backend == "gloo" else None)  # NCCL may take longer to connect
    with open_rings({1: ring, 2: ring}) as rings, Watchdog():
        for ring_id in (1, 2):
            shorten_timeout(4, rings[ring_id])
        for ring_id in (2, 1) if dist.get_rank() == 0 else (1, 2):
            value = torch.ones(1, device=device())
            dist.all_reduce(value, group=rings[ring_id])
            value.item()


@each_backend
def test_two_rings_in_opposite_order(tmp_path, backend):
    report = run_job(tmp_path, _opposite_order, 2, backend).failed_cleanly()
    assert "ranks 0, 1 wait for each other on ring 1 and ring 2" in report


def _pipeline_with_a_stuck_head():
    start_world("gloo")
    with open_rings({1: Ring(timeout=4)}) as rings, Watchdog(lambda: "micro-batch 7"):
        if dist.get_rank() == 2:
            time.sleep(600)
        dist.recv(torch.ones(1), dist.get_rank() + 1, rings[1])


def _accelerate_job():
    accelerator = Accelerator(cpu=True)
    assert accelerator.num_processes == 2
    Watchdog().start()
    model = torch.nn.Linear(4, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    for batch in DataLoader(Faulty("raise", 1)):
        accelerator.backward(model(batch).sum())
        optimizer.step()


def _fabric_job():
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp_rings")
    fabric.launch()
    model = fabric.setup(torch.nn.Linear(4, 1))
    for batch in DataLoader(Faulty("SIGKILL", 1)):
        fabric.backward(model(batch).sum())


def _stock_strategy_job():
    lightning_job("raise", 1, None, strategy="ddp", callbacks=[RankWatchdog()])


def test_accelerate_fabric_other_strategies_and_chains_of_receives(tmp_path):
    jobs = [Job(tmp_path, function, 2) for function in (_accelerate_job, _fabric_job, _stock_strategy_job)]
    jobs.append(Job(tmp_path, _pipeline_with_a_stuck_head, 3))
    accelerate, fabric, stock, chain = [outcome.failed_cleanly() for outcome in [job.finish() for job in jobs]]
    assert "rank 1 (host" in accelerate
    assert "raised an exception at step 2" in accelerate
    assert "held up by rank 1." in fabric
    assert "held up by rank 1." in stock
    assert "held up by rank 2." in chain
    assert "in recv from rank 1 on ring 1, at micro-batch 7" in chain
    assert "in recv from rank 2 on ring 1, at micro-batch 7" in chain


def _spawned_rank(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    start_world("gloo")
    Watchdog().start()
    shorten_timeout(2)
    time.sleep(600 * rank)
    dist.all_reduce(torch.ones(1))


def _spawn():
    torch.multiprocessing.start_processes(_spawned_rank, nprocs=2, start_method="fork")


@sets_timeout
def test_an_error_that_multiprocessing_turns_into_an_exit(tmp_path):
    assert "held up by rank 1." in run_job(tmp_path, _spawn, 1).failed_cleanly()


def _behind_a_log_filter():
    """As `python train.py 2> >(grep -v Warning > err.log)`, with an uploader beside it."""
    rank = os.environ["RANK"]
    uploader = multiprocessing.Process(target=time.sleep, args=(600,))
    uploader.start()
    Path(f"uploader-{rank}").write_text(str(uploader.pid))
    with open(f"filtered-{rank}", "w") as log:
        log_filter = subprocess.Popen(["grep", "-v", "Warning"], stdin=subprocess.PIPE, stdout=log)
    os.dup2(log_filter.stdin.fileno(), 2)
    log_filter.stdin.close()
    plain_job("gloo", "raise", 1, None, workers=1)


@pytest.mark.slow
def test_a_log_filter_and_an_uploader_are_left_alone(tmp_path):
    job = Job(tmp_path, _behind_a_log_filter, 2)
    outcome = job.finish()
    assert outcome.codes == [1, 1]
    assert set(outcome.orphans) == {int((job.folder / f"uploader-{rank}").read_text()) for rank in range(2)}
    assert "held up by rank 1." in (job.folder / "filtered-0").read_text()
    assert "ValueError: a corrupt sample" in (job.folder / "filtered-1").read_text()


def _raises_before_a_ring_opens():
    start_world("gloo")
    with Watchdog():
        if dist.get_rank() == 1:
            raise MemoryError("no room for the model")
        open_rings({1: Ring()})


@pytest.mark.slow
def test_ranks_that_wait_to_open_rings_are_watched_too(tmp_path):
    report = run_job(tmp_path, _raises_before_a_ring_opens, 2).failed_cleanly()
    assert "held up by rank 1." in report
    assert "in open_rings on the store" in report


def _catch(backend, fault, timeout):
    failure_mode("raise")
    try:
        plain_job(backend, fault, 1, timeout)
    except RuntimeError as error:
        Path(f"caught-{os.environ['RANK']}").write_text(str(error))


def _catch_in_lightning():
    try:
        lightning_job("SIGTERM", 1, None, strategy=RingDDPStrategy(on_failure="raise"))
    except RuntimeError as error:
        Path(f"caught-{os.environ['RANK']}").write_text(str(error))


@each_backend
@sets_timeout
def test_the_raise_mode_gives_an_error_that_names_the_rank(tmp_path, backend):
    jobs = [Job(tmp_path, _catch, 3, backend, "sleep", 4), Job(tmp_path, _catch_in_lightning, 2)]
    asleep, signalled = [job.finish() for job in jobs]
    assert (asleep.codes, asleep.orphans) == ([0, -signal.SIGKILL, 0], []), asleep.text
    assert signalled.codes[0] == 0, signalled.text
    for job in jobs:
        assert "held up by rank 1." in (job.folder / "caught-0").read_text()


class Patient(Line):
    """Rank 0 saves until the notice is out; then all ranks are busy for longer than the timeout."""

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 0:
            shorten_timeout(12)
            while self.global_rank == 0 and "is waiting" not in Path("0.log").read_text():
                self.save_checkpoint()
        elif batch_idx == 2:
            shorten_timeout(2)
            time.sleep(2.5)
            set_timeout(1800)

    def save_checkpoint(self):
        time.sleep(0.1)


def _slow_but_healthy():
    make_trainer(use_distributed_sampler=False).fit(Patient(), DataLoader(Faulty(None, 0)))


def _all_raise_then_go_on():
    trainer = make_trainer(use_distributed_sampler=False)
    with pytest.raises(ValueError, match="corrupt"):
        trainer.fit(Line(), DataLoader(Faulty("raise", int(os.environ["RANK"]))))
    lightning_job(None, 0, None)


def _rank_zero_leaves_first():
    start_world("gloo")
    with Watchdog():
        dist.barrier()
        time.sleep(2.5 * dist.get_rank())


def _gather_that_one_rank_leaves_early(way_out):
    start_world("gloo")
    rank = dist.get_rank()
    with Watchdog():
        dist.barrier()
        time.sleep(12 * (rank == 2))
        dist.gather(torch.ones(1), [torch.ones(1) for _ in range(3)] if rank == 0 else None, dst=0)
        if rank == 1 and way_out == "os._exit":
            os._exit(0)


@pytest.mark.slow
def test_a_rank_that_exited_with_0_is_not_dead_to_a_gather(tmp_path):
    jobs = [Job(tmp_path, _gather_that_one_rank_leaves_early, 3, way_out) for way_out in ("return", "os._exit")]
    for outcome in [job.finish() for job in jobs]:
        assert outcome.codes == [0, 0, 0], outcome.text


@pytest.mark.slow
@sets_timeout
def test_healthy_jobs_are_left_alone(tmp_path):
    jobs = [Job(tmp_path, job, 2) for job in (_slow_but_healthy, _all_raise_then_go_on, _rank_zero_leaves_first)]
    slow, retried, early = [job.finish() for job in jobs]
    assert [slow.codes, retried.codes, early.codes] == [[0, 0]] * 3, slow.text + retried.text + early.text
    assert slow.text.count("rankwise: the job is waiting: held up by rank 0.") == 1
    assert "saving a checkpoint" in slow.text
    assert "has failed" not in slow.text + retried.text
    assert "rankwise" not in early.text
    assert "TCPStore" not in early.text


class Slow(Faulty):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        time.sleep(0.1 if self.fault else 0)
        return torch.ones(4)


def _one_slow_rank():
    make_trainer(use_distributed_sampler=False).fit(Line(), DataLoader(Slow("slow", 2)))


def test_a_straggler_is_named_once_by_rank_zero(tmp_path):
    outcome = run_job(tmp_path, _one_slow_rank, 3)
    assert outcome.codes == [0, 0, 0]
    assert outcome.text.count("is a straggler") == 1
    assert "rankwise: rank 2 (host " in outcome.logs[0]
