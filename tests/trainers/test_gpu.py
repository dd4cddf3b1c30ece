"""What a trainer can do only on a GPU: flash attention, and Accelerate's FSDP."""

import os
from importlib.util import find_spec

import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.ranks import run_ranks
from tests.rings.backends import as_one_gpu_nodes, needs_gpu, needs_kernels

pytestmark = [pytest.mark.gpu, needs_gpu, needs_kernels]
pytest.importorskip("transformers")

from accelerate_ext import PackCollator  # noqa: E402
from tests.trainers.harness import arguments, check_gradients, llama, texts, train, trainer_for  # noqa: E402

ROWS = texts(40)
STILL = {"use_cpu": False, "learning_rate": 0.0, "gradient_accumulation_steps": 2}
# Flash attention needs heads of some width. Large weights make a leak between packed examples show.
SIZES = {"hidden_size": 64, "initializer_range": 0.2}


def example_loss(model, index):
    ids, labels = (torch.tensor(ROWS[index][key]) for key in ("input_ids", "labels"))
    return cross_entropy(model(ids[None]).logits[0, :-1], labels[1:], reduction="sum"), int((labels[1:] != -100).sum())


def _packed_under_flash_attention():
    model = llama(**SIZES).to("cuda", torch.bfloat16)
    model.set_attn_implementation("flash_attention_2")
    trainer = trainer_for(model, ROWS, arguments(**STILL), data_collator=PackCollator(), max_tokens=None)
    return train(trainer)


@pytest.mark.skipif(not find_spec("flash_attn"), reason="needs flash-attn")
def test_the_packed_loss_under_flash_attention_is_that_of_separate_examples():
    ranks = run_ranks(_packed_under_flash_attention, 1, init=False)
    reference = llama(**SIZES).bfloat16().float()
    check_gradients(ranks, reference, example_loss, len(ROWS), tolerance=0.1, loss_tolerance=0.02)


def _under_fsdp():
    as_one_gpu_nodes()
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    trainer = trainer_for(llama(**SIZES), ROWS, arguments(**STILL, fsdp=True, fsdp_config={"version": 2}))
    assert trainer.is_fsdp_enabled
    return train(trainer), trainer.evaluate(ROWS)["eval_loss"]


def test_gradients_and_evaluation_under_fsdp_are_those_of_one_process():
    ranks, losses = zip(*run_ranks(_under_fsdp, 2, init=False, nodes=2), strict=True)
    reference = llama(**SIZES)
    check_gradients(ranks, reference, example_loss, len(ROWS), tolerance=1e-3, loss_tolerance=1e-4)
    sums, counts = zip(*(example_loss(reference, index) for index in range(len(ROWS))), strict=True)
    assert losses == pytest.approx([sum(sums).item() / sum(counts)] * 2, rel=1e-4)
