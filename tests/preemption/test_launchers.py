"""SIGTERM to the one process that a scheduler knows of: the launcher, or the script that starts the other ranks."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from tests.launches.commands import ROOT
from tests.preemption.jobs import trained_by

SCRIPT = """
import os
from tests.preemption.jobs import lightning_job

lightning_job(os.getcwd(), 0.15, workers=1, world=2)
"""
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--standalone", "--local-addr", "127.0.0.1"]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [[], TORCHRUN], ids=["Lightning's own", "torchrun"])
def test_sigterm_to_the_launcher_saves(tmp_path, launcher):
    (tmp_path / "train.py").write_text(SCRIPT)
    variables = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, *launcher, "train.py"], cwd=tmp_path, env=variables, **options) as job:
        try:
            while len(trained_by(tmp_path, 1)) < 3 and job.poll() is None:
                time.sleep(0.05)
            job.terminate()
            output = job.communicate(timeout=100)[0]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGTERM)
    assert "received SIGTERM, saved a checkpoint and stops" in output
    assert (tmp_path / "hpc_ckpt_1.ckpt").exists()
    assert len(trained_by(tmp_path, 0)) == len(trained_by(tmp_path, 1))
