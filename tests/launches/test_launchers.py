import math
import re

import pytest
import torch

from tests.launches import audited_job
from tests.launches.commands import ROOT, launch
from tests.ranks import free_port, run_ranks


def audit(folder="."):
    found = torch.load(f"{folder}/audit.pt")
    assert (found["world"], found["times"].unique().tolist()) == (2, [audited_job.EPOCHS])
    return found["weights"]


def _unbroken():
    audited_job.main("ddp", 0)
    torch.distributed.barrier()
    return audit()


@pytest.mark.slow
def test_ranks_killed_under_torchrun_lose_nothing(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    # With torchrun's own store, a restarted gloo group may read the dead ranks' addresses and hang.
    fresh_store = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    output = launch(tmp_path, *torchrun, "--max-restarts=4", audited_job.__file__, "ddp", 2, **fresh_store)
    assert int(re.search(r"attempt (\d) ended", output)[1]) >= 2
    assert torch.equal(audit(tmp_path), run_ranks(_unbroken, 2, init=False)[0])


@pytest.mark.slow
def test_ddp_spawn(tmp_path):
    launch(tmp_path, audited_job.__file__, "ddp_spawn", 0)
    assert audit(tmp_path).isfinite().all()


def test_the_readme_example_under_lightnings_launcher(tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    (tmp_path / "train.py").write_text(example)
    output = launch(tmp_path, "train.py")
    assert "Starting with 2 processes" in output
    stock, ours = re.findall(r"(\d+) steps, \{'held_out_loss': ([\d.]+)", output)
    assert ours[0] == stock[0]
    assert float(ours[1]) == pytest.approx(float(stock[1]), abs=0.05)


@pytest.mark.slow
def test_accelerate_launch(tmp_path):
    job = ["--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    example = [ROOT / "examples/accelerate_text.py", "--examples=400", "--accumulate=2"]
    output = launch(tmp_path, "-m", "accelerate.commands.launch", *job, *example, ACCELERATE_USE_CPU="true")
    ((first, last),) = re.findall(r"Loss fell from (\S+) to (\S+) on 2 ranks", output)
    assert float(last) < float(first)


@pytest.mark.slow
def test_the_demo_on_a_users_text(tmp_path):
    (tmp_path / "own.txt").write_text("".join(f"{'to be or not ' * (1 + n * n % 23)}\n\n" for n in range(300)))
    output = launch(tmp_path, "-m", "rankwise", "demo", "--text=own.txt", "--max-tokens=256", "--epochs=1")
    (stock_steps, stock_loss), (steps, loss) = re.findall(r"(?:Without|With) the line +(\d+) +(\S+) +\S+\n", output)
    assert steps == stock_steps
    assert float(loss) < min(float(stock_loss) + 0.2, math.log(512) / 2)
    assert "270 texts" in output
    assert "on 2 cpu ranks" in output


@pytest.mark.slow
def test_the_speech_example(tmp_path):
    output = launch(tmp_path, ROOT / "examples/speech_stream.py")
    assert float(re.search(r"Word error rate: (\S+)%", output)[1]) < 50
