"""Real signals to real ranks."""

import multiprocessing
import os
import random
import signal
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from lightning import Trainer
from torch.utils.data import DataLoader

import accelerate_ext
from lightning_ext import RingDDPStrategy, SaveOnPreemption
from rankwise import Preemption
from rankwise.distributed import internals
from tests.preemption.jobs import EPOCHS, EXAMPLES, accelerate_job, interrupt, lightning_job, trained_by
from tests.ranks import run_ranks
from tests.rings.faults import QUIET, Line, make_trainer
from tests.rings.jobs import Job, run_job

JOBS = {
    "ddp_rings": lightning_job,
    "ddp with the callback": partial(lightning_job, strategy="ddp"),
    "accelerate": accelerate_job,
}


def assert_like_an_unbroken_run(folder, function, world, tmp_path):
    batches = [batch for rank in range(world) for batch in trained_by(folder, rank)]
    for epoch in range(EPOCHS):
        assert sorted(index for at, _, ids in batches if at == epoch for index in ids) == list(range(EXAMPLES))
    unbroken = tmp_path / "unbroken"
    unbroken.mkdir()
    assert run_job(tmp_path, function, world, str(unbroken), 0).codes == [0] * world
    torch.testing.assert_close(torch.load(folder / "weights-0"), torch.load(unbroken / "weights-0"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", JOBS)
@pytest.mark.parametrize("seed", range(3))
def test_sigterm_at_random_moments_loses_and_repeats_nothing(tmp_path, kind, seed):
    rng, folder = random.Random(f"{kind} {seed}"), tmp_path / "run"
    world, workers = 2 + seed % 2, seed % 2 or seed // 2
    folder.mkdir()
    for _ in range(3):
        job = Job(tmp_path, JOBS[kind], world, str(folder), 0.15, workers)
        interrupt(job, after=rng.uniform(0, 1), ranks=rng.sample(range(world), rng.choice([1, 1, world])))
        outcome = job.finish()
        assert (outcome.codes, outcome.orphans) == ([143] * world, []), outcome.text
        assert outcome.text.count("received SIGTERM, saved a checkpoint and stops") == 1
        assert "TCPStore" not in outcome.text
        assert len({len(trained_by(folder, rank)) for rank in range(world)}) == 1
        assert not list(folder.glob("weights-*"))
    assert run_job(tmp_path, JOBS[kind], world, str(folder), 0).codes == [0] * world
    assert_like_an_unbroken_run(folder, JOBS[kind], world, tmp_path)


def _signalled_in_step(step, ahead):
    """With `ahead`, no collective holds the ranks together, as when CPUs run ahead of their GPUs."""
    saved, current = [], 0
    with pytest.raises(SystemExit), Preemption(lambda: saved.append(current)) as preemption:  # noqa: PT012
        for current in range(10_000):
            if (current, dist.get_rank()) == (step, 1):
                signal.raise_signal(signal.SIGTERM)
                time.sleep(2)  # for the others to hear of it, however busy the machine is
            time.sleep(0.01) if ahead else dist.barrier()
            preemption.check()
    return saved


def test_all_ranks_stop_at_the_next_step_that_none_has_passed():
    assert run_ranks(_signalled_in_step, 3, 5, False) == [[5]] * 3
    first, *others = run_ranks(_signalled_in_step, 3, 0, True)
    assert others == [first] * 2


def _keys_after_a_stop():
    dist.barrier(dist.new_group())
    store = internals.default_store()
    addresses = [key for key in store.list_keys() if "cpu" in key]
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    _signalled_in_step(0, False)
    return len(addresses), set(addresses) & set(store.list_keys())


@pytest.mark.skipif(not hasattr(dist.Store, "list_keys"), reason="this torch cannot list a store's keys")
def test_no_address_is_left_for_restarted_ranks_to_find():
    assert run_ranks(_keys_after_a_stop, 2) == [(4, set())] * 2


def _undisturbed():
    before = signal.getsignal(signal.SIGTERM)
    with Preemption(print) as preemption:
        child = multiprocessing.Process(target=time.sleep, args=(600,))
        child.start()
        time.sleep(0.5)
        child.terminate()  # neither ignored by the child, nor taken for a preemption
        child.join()
        dist.barrier()
        records = len(internals.recent_records())
        for _ in range(100):
            preemption.check()
        assert len(internals.recent_records()) == records
    assert signal.getsignal(signal.SIGTERM) == before
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("rankwise")]
    return child.exitcode


def test_steps_gain_no_collective_and_nothing_is_left_behind():
    assert run_ranks(_undisturbed, 2) == [-signal.SIGTERM] * 2


def _signalled_too_late():
    os.environ["WORLD_SIZE"] = "1"
    with Preemption(print):
        signal.raise_signal(signal.SIGTERM)


def test_a_signal_after_the_last_step_is_not_swallowed(tmp_path):
    assert run_job(tmp_path, _signalled_too_late, 1).codes == [-signal.SIGTERM]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "state", "requeued"),
    [(signal.SIGUSR1, "RUNNING", True), (signal.SIGTERM, "RUNNING", True), (signal.SIGTERM, "COMPLETING", False)],
)
def test_slurm_requeues_unless_the_job_was_cancelled(tmp_path, number, state, requeued):
    folder, commands = tmp_path / "run", tmp_path / "bin"
    commands.mkdir()
    folder.mkdir()
    for name, script in {
        "scontrol": f'echo "$@" $(ls {folder}/hpc*) >> {tmp_path}/calls',
        "squeue": f"echo {state}",
    }.items():
        (commands / name).write_text(f"#!/bin/sh\n{script}\n")
        (commands / name).chmod(0o755)
    variables = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "2", "PATH": f"{commands}:{os.environ['PATH']}"}
    job = Job(tmp_path, lightning_job, 2, str(folder), 0.15, 1, "ddp_rings", variables)
    interrupt(job, after=0.7, ranks=[1], number=number)
    outcome = job.finish()
    assert outcome.codes == [143, 143], outcome.text
    assert (tmp_path / "calls").exists() == requeued
    if number == signal.SIGUSR1:
        assert (tmp_path / "calls").read_text() == f"requeue 77 {folder}/hpc_ckpt_1.ckpt\n"
        assert run_job(tmp_path, lightning_job, 2, str(folder), 0, 0, "ddp_rings", variables).codes == [0, 0]
        assert_like_an_unbroken_run(folder, lightning_job, 2, tmp_path)


def _callbacks_added():
    added = []
    for checkpointing, preemption in [(True, True), (True, False), (False, True)]:
        trainer = make_trainer(RingDDPStrategy(preemption=preemption), enable_checkpointing=checkpointing)
        trainer.fit(Line(), DataLoader(torch.ones(4, 4)))
        added.append(any(isinstance(callback, SaveOnPreemption) for callback in trainer.callbacks))
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    return added


def test_the_strategy_saves_on_preemption_when_checkpointing_is_on():
    assert run_ranks(_callbacks_added, 2, init=False) == [[True, False, False]] * 2


def _one_process_under_accelerate():
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"):
        del os.environ[name]
    accelerator = Accelerator(cpu=True)
    accelerator.prepare(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="does not say where to save"):
        accelerate_ext.SaveOnPreemption(accelerator)
    Path("state").mkdir()
    Path("state/notes.txt").write_text("the user's own")
    preemption = accelerate_ext.SaveOnPreemption(accelerator, "state")
    signal.raise_signal(signal.SIGTERM)
    with pytest.raises(SystemExit):
        preemption.check()
    return sorted(path.name for path in Path("state").iterdir())


def test_one_process_saves_beside_the_files_that_are_there():
    files = ["model.safetensors", "notes.txt", "random_states_0.pkl"]
    assert run_ranks(_one_process_under_accelerate, 1, init=False) == [files]


class SignalsItself(Line):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if (self.global_rank, batch_idx) == (1, 2):
            signal.raise_signal(signal.SIGTERM)


def _fit_in_spawned_ranks():
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "GROUP_RANK", "TORCHELASTIC_RUN_ID"):
        del os.environ[name]
    trainer = Trainer(
        **QUIET | {"enable_checkpointing": True}, devices=2, strategy=RingDDPStrategy(start_method="fork")
    )
    with pytest.raises(torch.multiprocessing.ProcessExitedException, match="143"):
        trainer.fit(SignalsItself(), DataLoader(torch.ones(40, 4)))
    return torch.load("hpc_ckpt_1.ckpt")["global_step"]


@pytest.mark.slow
def test_the_parent_of_spawned_ranks_does_not_wait_for_ever():
    assert run_ranks(_fit_in_spawned_ranks, 1, init=False)[0] in (3, 4)


def _with_automatic_names():
    naming = ProjectConfiguration("project", automatic_checkpoint_naming=True)
    accelerator = Accelerator(cpu=True, project_config=naming)
    accelerator.prepare(torch.nn.Linear(1, 1))
    preemption = accelerate_ext.SaveOnPreemption(accelerator)
    signal.raise_signal(signal.SIGTERM)
    with pytest.raises(SystemExit):
        preemption.check()
    return Path("project/checkpoints/checkpoint_0/model.safetensors").exists()


def test_accelerate_may_name_the_checkpoint():
    assert run_ranks(_with_automatic_names, 2, init=False) == [True, True]


def _worker_signalled_as_it_starts():
    with Preemption(lambda: None):
        os.register_at_fork(after_in_child=lambda: signal.raise_signal(signal.SIGTERM))
        return [int(index) for index in DataLoader(range(3), num_workers=1)]


def test_a_worker_survives_a_signal_in_its_first_moment():
    assert run_ranks(_worker_signalled_as_it_starts, 1) == [[0, 1, 2]]


def _signals_its_own_group(number):
    dist.init_process_group("gloo")
    loader, steps = DataLoader(torch.arange(400), num_workers=2, persistent_workers=True), []
    preemption = Preemption(lambda: Path(f"saved-{dist.get_rank()}").write_text(str(len(steps))), signals=[number])
    for _ in loader:
        steps.append(dist.barrier())
        if (len(steps), dist.get_rank()) == (3, 1):
            assert os.getpgrp() == os.getpid()  # the group that `Job` made for this rank
            os.killpg(os.getpid(), number)
            time.sleep(0.5)
            assert len(multiprocessing.active_children()) == 2
        preemption.check()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_rank_may_signal_its_own_process_group(tmp_path, number):
    job = Job(tmp_path, _signals_its_own_group, 2, number)
    outcome = job.finish()
    assert outcome.codes == [143, 143], outcome.text
    assert [(job.folder / f"saved-{rank}").read_text() for rank in range(2)] in (["3", "3"], ["4", "4"])


class Stuck:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        time.sleep(600 * index)
        return index


def _abandons_stuck_workers():
    torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.1
    with Preemption(print):
        first, second = (iter(DataLoader(Stuck(), num_workers=1)) for _ in range(2))
        workers = [first._workers[0], second._workers[0]]
        next(first), next(second)
        del first
        workers[0].join(60)
    workers[1].terminate()  # as multiprocessing does when the program exits
    workers[1].join(60)
    return [worker.exitcode for worker in workers]


def test_workers_can_still_be_ended():
    assert run_ranks(_abandons_stuck_workers, 1) == [[0, 0]]
