"""After a run's first steps, nothing of ours makes the host wait for the GPU."""

import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator

import accelerate_ext
import rankwise
from rankwise import BucketLoader, PadCollator
from tests.nccl.test_frameworks import Module, Scale, count_on_gpu, trainer_for
from tests.ranks import run_ranks
from tests.rings.backends import as_one_gpu_nodes, needs_gpu, start_world

pytestmark = [pytest.mark.gpu, needs_gpu]
LENGTHS = [3 + index % 5 for index in range(500)]
FIRST_STEPS = 2


def loader_for(**options):
    rows = [{"id": index, "values": torch.ones(n), "labels": torch.ones(n).long()} for index, n in enumerate(LENGTHS)]
    return BucketLoader(rows, LENGTHS, batch_size=4, collate_fn=PadCollator(), **options)


@contextmanager
def waits_noted():
    """Gives the packages whose lines have waited since `start_noting`. This file's own waits show that it works."""
    packages = set()
    with warnings.catch_warnings(record=True) as caught:
        yield packages
    root = Path(rankwise.__file__).parents[1]
    for warning in caught:
        if "synchronizing" in str(warning.message) and Path(warning.filename).is_relative_to(root):
            package = Path(warning.filename).relative_to(root).parts[0]
            packages.add(package if package == "tests" else f"{warning.filename}:{warning.lineno}")
    packages -= {package for package in packages if "site-packages" in package}


def start_noting():
    warnings.simplefilter("always")
    torch.cuda.set_sync_debug_mode("warn")


def _plain_loop():
    start_world("nccl")
    found = []
    for count in ("labels", "examples", count_on_gpu):
        loader, model = loader_for(quadratic_length="auto"), Scale().cuda()
        token_mean = rankwise.TokenMeanLoss(loader, count=count)
        with waits_noted() as packages:
            for batch in loader:
                if loader.step.number > FIRST_STEPS:
                    start_noting()
                on_gpu = {**batch, "values": batch["values"].cuda()}
                token_mean(model(on_gpu), on_gpu).backward()
                loader.loop.step_loss.shown()
        torch.cuda.set_sync_debug_mode("default")
        assert loader.state_dict()["measured_time"]
        found.append(packages)
    return set.union(*found)


def _lightning():
    trainer = trainer_for("ddp", max_epochs=1, enable_checkpointing=False)
    with waits_noted() as packages:
        trainer.fit(Module(at_second_step=start_noting), loader_for())
    return packages


def _accelerate():
    as_one_gpu_nodes()
    accelerator = Accelerator()
    model, loader = accelerator.prepare(Scale()), accelerate_ext.prepare_loader(accelerator, loader_for())
    token_mean = accelerate_ext.TokenMeanLoss(accelerator, count=count_on_gpu)
    with waits_noted() as packages:
        for batch in loader:
            if loader.step.number > FIRST_STEPS:
                start_noting()
            token_mean.backward(model(batch), batch)
    return packages


@pytest.mark.parametrize("job", [_plain_loop, _lightning, _accelerate])
def test_only_the_tests_own_copies_block(job):
    assert run_ranks(job, 2, init=False, nodes=2) == [{"tests"}] * 2
