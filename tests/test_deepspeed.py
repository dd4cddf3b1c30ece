"""DeepSpeed's real engine, as far as it runs on a CPU."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

import accelerate_ext
from tests.lightning.harness import Recorder, trainer_for
from tests.ranks import run_ranks
from tests.toy import flat, loader_for, mean_loss, network, relative_error

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed")]
# Seven examples on two ranks leave a filler, and four batches in threes a short last step.
CASES = {"accumulation": ([40] * 7, {}, 3), "step_tokens": (60, {"step_tokens": 200}, 1)}
CONFIG = {"zero_optimization": {"stage": 2}, "zero_allow_untested_optimizer": True, "gradient_clipping": 0.0}


class DeepSpeedOnCpu(DeepSpeedStrategy):
    """Lightning's own strategy, but for its insistence on CUDA."""

    def setup_environment(self):
        DDPStrategy.setup_environment(self)

    @property
    def root_device(self):
        return torch.device("cpu", 0)  # DeepSpeed is given its index

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()


class Plain(Recorder):
    def on_before_optimizer_step(self, optimizer):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def use_cpu():
    os.environ["DS_ACCELERATOR"] = "cpu"
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # it looks for ninja there
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it would compile its own all-reduce


def _lightning(config):
    if config:
        use_cpu()
    found = []
    for lengths, options, accumulation in CASES.values():
        strategy = DeepSpeedOnCpu(config=dict(config), process_group_backend="gloo") if config else "ddp"
        module = Plain(dtype=torch.float32)
        trainer = trainer_for(2, strategy=strategy, accumulate_grad_batches=accumulation, max_epochs=2)
        trainer.fit(module, loader := loader_for(lengths, **options))
        assert loader.state_dict()["epoch"] == 2
        found.append(flat(module.parameters()) - flat(network(torch.float32).parameters()))
    return found


def _accelerate(case):
    use_cpu()
    lengths, options, accumulation = CASES[case]
    PartialState(cpu=True)  # Accelerate would start no process group for DeepSpeed on a CPU
    plugin = DeepSpeedPlugin(zero_stage=2, gradient_clipping=0.0, gradient_accumulation_steps="auto")
    accelerator, model = (
        Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=accumulation),
        network(torch.float32),
    )
    assert (accelerator.distributed_type, accelerator.num_processes) == ("DEEPSPEED", 2)
    loader = accelerate_ext.prepare_loader(accelerator, loader_for(lengths, **options))
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    token_mean = accelerate_ext.TokenMeanLoss(accelerator, count="labels")
    for _ in range(2):
        for batch in loader:
            with accelerator.accumulate(model):
                token_mean.backward(mean_loss(model, batch), batch)
                optimizer.step()
    assert loader.state_dict()["epoch"] == 2
    plugin.deepspeed_config["tensor_parallel"] = {"autotp_size": 2}
    with pytest.raises(RuntimeError, match="autotp_size=2"):
        accelerate_ext.prepare_loader(accelerator, loader_for(5))
    return flat(model.parameters()) - flat(network(torch.float32).parameters())


@pytest.mark.timeout(400)
def test_the_weights_are_those_of_ddp():
    expected = run_ranks(_lightning, 2, None, init=False)[0]
    in_lightning = run_ranks(_lightning, 2, CONFIG, init=False)[0]
    for case, found, reference in zip(CASES, in_lightning, expected, strict=True):
        assert relative_error(found, reference) < 1e-4, case
        assert relative_error(run_ranks(_accelerate, 2, case, init=False)[0], reference) < 1e-4, case
