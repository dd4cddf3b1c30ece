"""Runs the Ray Train recipe of docs/several-nodes.md on two workers, one of which dies in the second epoch."""

import os
import re
import signal
import sys
from pathlib import Path

import lightning as L
import torch

import lightning_ext
from tests.launches import audited_job
from tests.launches.commands import ROOT
from tests.toy import loader_for

PAGE = (ROOT / "docs/several-nodes.md").read_text(encoding="utf-8")
RECIPE = re.search(r"## Ray Train.*?```python\n(.*?)```", PAGE, re.DOTALL)[1]


class DiesOnce(audited_job.Audited):
    def on_train_batch_start(self, batch, batch_idx):
        if (self.global_rank, self.current_epoch, batch_idx) == (1, 1, 3) and not Path("died").exists():
            import ray.train

            ray.train.get_all_reported_checkpoints()  # waits until Ray has noted the first epoch's
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def on_train_start(self):
        Path(f"began-in-epoch-{self.current_epoch}").touch()


def train(config):
    import ray.train.lightning

    from tests.launches.ray_job import DiesOnce

    os.chdir(config["folder"])
    torch.set_num_threads(1)
    names = {**vars(lightning_ext), **vars(ray.train.lightning), "ray": ray, "L": L, "epochs": audited_job.EPOCHS}
    names |= {"make_model": DiesOnce, "make_loader": lambda: loader_for(audited_job.EXAMPLES, seed=0)}
    exec(f"{RECIPE}\ntrain()", names)


def main(scratch):
    import ray
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    ray.init(
        address="local",
        num_cpus=3,
        num_gpus=0,
        resources={"TPU": 0},  # or Ray would ask a cloud's metadata server about any TPU that it finds
        include_dashboard=False,
        object_store_memory=80 * 2**20,
        _temp_dir=scratch,
    )
    try:
        TorchTrainer(
            train,
            train_loop_config={"folder": os.getcwd()},
            scaling_config=ScalingConfig(num_workers=2),
            run_config=RunConfig(storage_path=os.path.abspath("results"), failure_config=FailureConfig(max_failures=1)),
        ).fit()
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main(sys.argv[1])
