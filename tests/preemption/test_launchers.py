"""Under real launchers, a preempted job does not look finished, and is restarted."""

import itertools
import os
import signal
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch

from tests.launches.commands import ROOT
from tests.preemption import held_job
from tests.ranks import free_port, run_ranks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
SCRIPT = held_job.__file__
TORCHRUN = ["-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
VARIABLES = {
    "PYTHONPATH": str(ROOT),
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "ACCELERATE_USE_CPU": "true",
}


@contextmanager
def started(folder, *words, **variables):
    """Runs `python WORDS` in the background. Nothing that it started outlives the block."""
    with (folder / "log").open("a") as log:
        options = {"stdout": log, "stderr": log, "start_new_session": True}
        job = psutil.Popen([sys.executable, *words], cwd=folder, env=os.environ | VARIABLES | variables, **options)
    try:
        yield job
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [*job.children(recursive=True), job]:
                process.kill()
        print((folder / "log").read_text())


def held_rank(folder, job, step):
    """The process id of the rank that waits in this step, once it does."""
    while not (marks := list(folder.glob(f"holding-{step}-*"))):
        assert job.poll() is None
        time.sleep(0.05)
    return int(marks[0].name.rpartition("-")[2])


def assert_unbroken_weights(folder, framework, world):
    unbroken = run_ranks(held_job.main, world, framework, init=False)[0]
    torch.testing.assert_close(torch.load(folder / "weights-0"), unbroken, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("launcher", "status"),
    [([], 143), ([*TORCHRUN, "--standalone", "--nproc-per-node=2"], 1)],
    ids=["Lightning's own", "torchrun"],
)
def test_sigterm_to_the_launcher_saves_and_fails(tmp_path, launcher, status):
    # Lightning's launcher looks every 5 s for a rank that has failed, and would then kill the script.
    cleanup = "0" if launcher else "8"
    with started(tmp_path, *launcher, SCRIPT, "lightning", HOLD_AT="3", CLEANUP_SECONDS=cleanup) as job:
        held_rank(tmp_path, job, 3)
        job.terminate()
        assert job.wait() == status
    assert torch.load(tmp_path / "hpc_ckpt_1.ckpt")["global_step"] == 4
    assert (tmp_path / "cleaned-up").exists()
    assert not list(tmp_path.glob("weights-*"))
    assert "the job has failed" not in (tmp_path / "log").read_text()


def test_accelerate_launch_restarts_preempted_ranks(tmp_path):
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2", "--max_restarts=1"]
    address = ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    with started(tmp_path, *launcher, *address, SCRIPT, "accelerate", HOLD_AT="3") as job:
        os.kill(held_rank(tmp_path, job, 3), signal.SIGTERM)
        assert job.wait() == 0
    assert_unbroken_weights(tmp_path, "accelerate", 2)


def test_an_elastic_job_gains_a_node_and_loses_one(tmp_path):
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-id=test"]
    sooner = "--rdzv-conf=last_call_timeout=2,keep_alive_interval=2"
    node = [*TORCHRUN, *rendezvous, sooner, "--nnodes=1:2", "--max-restarts=4", SCRIPT, "lightning"]
    joinable = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}  # or torchrun never tells a late node where rank 0 is
    with started(tmp_path, *node, HOLD_AT="3", **joinable) as first:
        held_rank(tmp_path, first, 3)
        with started(tmp_path, *node, HOLD_AT="25", **joinable) as second:
            held_rank(tmp_path, second, 25)
            second.terminate()
            assert second.wait() == 1
        assert first.wait() == 0
    assert [world for world, _ in itertools.groupby((tmp_path / "worlds").read_text().split())] == ["1", "2", "1"]
    assert_unbroken_weights(tmp_path, "lightning", 1)
