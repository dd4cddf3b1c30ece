"""Lightning under Ray Train, in a network namespace that has only a loopback interface."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile

import pytest
import torch

from tests.launches import audited_job
from tests.launches.commands import ROOT
from tests.lightning.harness import trainer_for
from tests.ranks import run_ranks
from tests.toy import flat, loader_for

# With a process namespace too, all that Ray started ends with the script.
ISOLATED = ["unshare", "--map-root-user", "--net", "--uts", "--pid", "--kill-child", "--mount-proc", "sh", "-ec"]
# torch looks up the name of each peer, which must not go to a name server. The mount is the namespace's own.
NO_NAME_SERVER = "echo 'hosts: files' > nsswitch.conf; mount --bind nsswitch.conf /etc/nsswitch.conf"
SET_UP = f"ip link set lo up; hostname localhost; {NO_NAME_SERVER}"


def can_isolate(folder):
    if not shutil.which("unshare"):
        return False
    return not subprocess.run([*ISOLATED, SET_UP], cwd=folder, capture_output=True).returncode


def packets_with_no_route(folder):
    """How often the job tried to reach an address other than its own."""
    names, values = [line.split() for line in (folder / "snmp").read_text().splitlines() if line.startswith("Ip:")]
    return int(values[names.index("OutNoRoutes")])


def _unbroken():
    module = audited_job.Audited()
    trainer_for(2, max_epochs=audited_job.EPOCHS).fit(module, loader_for(audited_job.EXAMPLES, seed=0))
    return flat(module.parameters())


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs ray[train]")
def test_a_worker_that_dies_under_ray_train_loses_nothing(tmp_path):
    if not can_isolate(tmp_path):
        pytest.skip("needs unshare, iproute2 and the right to make namespaces")
    # Without this file, Ray asks the clouds' metadata servers where it runs, even with usage statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    variables = {
        "HOME": str(tmp_path),
        "PYTHONPATH": str(ROOT),
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, Ray then takes the loopback address for its own
    }
    script = f'{SET_UP}; "$0" -m tests.launches.ray_job "$1"; cat /proc/net/snmp > snmp'
    with tempfile.TemporaryDirectory() as scratch:  # pytest's own paths are too long for Ray's sockets
        command = [*ISOLATED, script, sys.executable, scratch]
        subprocess.run(command, cwd=tmp_path, env=os.environ | variables, timeout=560, check=True)
    assert packets_with_no_route(tmp_path) == 0
    assert {path.name for path in tmp_path.glob("began-*")} == {"began-in-epoch-0", "began-in-epoch-1"}
    found = torch.load(tmp_path / "audit.pt")
    assert (found["world"], found["times"].unique().tolist()) == (2, [audited_job.EPOCHS])
    assert torch.equal(found["weights"], run_ranks(_unbroken, 2, init=False)[0])
