"""A trainer on DeepSpeed's real engine, as far as that runs on a CPU."""

import os
from importlib.util import find_spec

import pytest
from accelerate import PartialState

from accelerate_ext import PackCollator
from tests.test_deepspeed import CONFIG, use_cpu
from tests.toy import flat, relative_error
from tests.trainers.harness import arguments, llama, on_ranks, texts, trainer_for

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed")]
AUTOMATIC = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


def _change_of_weights(with_deepspeed):
    if with_deepspeed:
        use_cpu()
        del os.environ["ACCELERATE_USE_CPU"]  # which would turn DeepSpeed off
        args = arguments(deepspeed=CONFIG | dict.fromkeys(AUTOMATIC, "auto"), use_cpu=False)
        PartialState._reset_state()
        PartialState(cpu=True)  # Accelerate starts no process group for DeepSpeed on a CPU
        args.deepspeed_plugin.deepspeed_config["train_batch_size"] *= 2  # which was worked out before that group
    else:
        args = arguments()
    trainer = trainer_for(llama(), texts(30), args, step_tokens=300, data_collator=PackCollator())
    assert trainer.is_deepspeed_enabled == with_deepspeed
    assert trainer.args.world_size == 2
    trainer.train()
    return flat(trainer.model.parameters()) - flat(llama().parameters())


@pytest.mark.timeout(400)
def test_the_weights_are_those_of_ddp():
    found, expected = (on_ranks(_change_of_weights, 2, with_deepspeed)[0] for with_deepspeed in (True, False))
    assert relative_error(found, expected) < 1e-4
