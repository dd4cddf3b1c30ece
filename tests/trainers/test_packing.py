"""Packed rows against separate examples, on real model classes."""

import pytest
import torch
from transformers import DataCollatorWithFlattening

from accelerate_ext import BucketLoader, PackCollator, PadCollator, check_packing
from tests.trainers.harness import SMALL, VOCABULARY, llama, make, on_ranks, texts, train, trainer_for

# The default kernel for the experts does not run on a CPU under torch 2.8.
EXPERTS = {"num_key_value_heads": 2, "num_local_experts": 4, "experts_implementation": "eager"}
SOUND = {
    "Llama": llama,
    "Llama, eager": lambda: llama(attn_implementation="eager"),
    "GPT-2": lambda: make("GPT2LMHeadModel", vocab_size=VOCABULARY, n_embd=16, n_layer=1, n_head=2),
    "Mixtral": lambda: make("MixtralForCausalLM", **SMALL, **EXPERTS),
}
LEAKING = {
    "Bloom": lambda: make("BloomForCausalLM", vocab_size=VOCABULARY, hidden_size=16, n_layer=1, n_head=2),
    "LFM2": lambda: make(
        "Lfm2ForCausalLM",
        **SMALL | {"num_hidden_layers": 2},
        num_key_value_heads=2,
        layer_types=["conv", "full_attention"],
    ),
    "Mamba": lambda: make("MambaForCausalLM", vocab_size=VOCABULARY, hidden_size=16, num_hidden_layers=1),
}


@pytest.mark.parametrize("collator", [PackCollator(), DataCollatorWithFlattening()], ids=["ours", "flattening"])
@pytest.mark.parametrize("name", ["Llama", "GPT-2"])
def test_a_packed_loss_equals_the_unpacked_one(name, collator):
    model, data = SOUND[name]().eval(), texts(12)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(10 if parameter.ndim > 1 else 1)  # so that a leak would show in the loss
    assert model.config.use_cache
    lengths = [len(row["input_ids"]) for row in data]
    loader = BucketLoader(data, lengths, max_tokens=100, packed=True, collate_fn=collator)
    for batch in loader:
        padded = PadCollator()([data[index] for index in loader.step.indices])
        assert model(**batch).loss.item() == pytest.approx(model(**padded).loss.item(), abs=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_model_passes_and_is_left_as_it_was(name, dtype):
    model, random_state = SOUND[name]().to(dtype), torch.get_rng_state()
    check_packing(model)
    assert model.training
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("name", LEAKING)
def test_a_model_that_leaks_is_refused(name):
    with pytest.raises(ValueError, match="padded batches"):
        check_packing(LEAKING[name]())
    with pytest.raises(ValueError, match="see each other"):
        check_packing(LEAKING[name](), DataCollatorWithFlattening())


def _refusals():
    for collator in (PackCollator(), DataCollatorWithFlattening()):
        with pytest.raises(ValueError, match="padded batches"):
            train(trainer_for(LEAKING["LFM2"](), texts(12), data_collator=collator))
    with pytest.raises(ValueError, match="Use PackCollator"):
        train(trainer_for(llama(), texts(12), bucketing={"packed": True}))
    unmarked = DataCollatorWithFlattening(return_position_ids=False)
    with pytest.raises(ValueError, match="each other"):
        train(trainer_for(llama(), texts(12), data_collator=unmarked))


def test_the_trainer_refuses_packing_that_would_leak():
    on_ranks(_refusals, 1)
