"""The recipe of docs/vision-language.md, whose rows do not all have an image."""

import datasets
import numpy as np
import pytest
import torch
from accelerate.utils import gather_object
from PIL import Image
from torch.distributed.fsdp import FSDPModule
from torch.nn.functional import cross_entropy

from accelerate_ext import BucketTrainer, bucketed
from tests.test_docs import ROOT, blocks_of
from tests.trainers.harness import all_examples, arguments, check_gradients, on_ranks, train
from tests.trainers.test_libraries import tokenizer

SETTINGS = {
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.0,
    "remove_unused_columns": False,
    "ddp_find_unused_parameters": False,  # as under activation checkpointing
}


def recipe():
    names = {}
    exec(blocks_of(ROOT / "docs/vision-language.md")[0], names)
    return names["model"], names["collate"], names["rows"]


def with_adapters(model):
    """They are in the vision tower too, and FSDP does not manage them."""
    from peft import LoraConfig

    torch.manual_seed(0)
    model.add_adapter(LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    return model


def run_and_check(model, reference=None, **options):
    plain, collate, rows = recipe()
    has_image = []
    model.register_forward_pre_hook(lambda _, __, batch: has_image.append("pixel_values" in batch), with_kwargs=True)
    ranks = gather_object([train(BucketTrainer(model, arguments(**SETTINGS), collate, rows, **options))])
    first, *others = gather_object([has_image])
    assert set(first) == {True, False}
    assert all(other == first for other in others)

    def example_loss(model, index):
        batch = collate([rows[index]])
        labels = batch.pop("labels")[0, 1:]
        return cross_entropy(model(**batch).logits[0, :-1], labels, reduction="sum"), int((labels != -100).sum())

    check_gradients(ranks, reference or plain, example_loss, len(rows), 1e-4)
    return len(ranks[0]["steps"])


def _with_given_lengths():
    sides = np.array([(len(row["input_ids"]), 16 * len(row["images"])) for row in recipe()[2]])
    run_and_check(recipe()[0], lengths=sides)
    run_and_check(recipe()[0], lengths=sides @ [1, 2], max_tokens=128)


def test_lengths_may_count_an_image_in_any_way():
    on_ranks(_with_given_lengths, 1)


def _under_trl():
    from transformers import CLIPImageProcessorPil, LlavaProcessor
    from trl import SFTConfig, SFTTrainer

    words = tokenizer()
    words.add_tokens("<turn>", special_tokens=True)
    words.image_token = "<turn>"  # its id is the recipe's image token
    images = CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    template = (
        "{% for message in messages %}{% for part in message['content'] %}"
        "{{ '<turn>' if part['type'] == 'image' else part['text'] }} {% endfor %}{% endfor %}"
    )
    processor = LlavaProcessor(images, words, 4, "default", template, "<turn>", num_additional_image_tokens=1)
    rows = [
        {
            "messages": [{"role": "user", "content": "w5 " * (2 + number % 7)}, {"role": "assistant", "content": "w6"}],
            "images": [Image.new("RGB", (8, 8))] * (number % 5 < 3),
        }
        for number in range(30)
    ]
    args = arguments(kind=SFTConfig, **SETTINGS | {"ddp_find_unused_parameters": None})
    data = datasets.Dataset.from_list(rows)
    trainer = bucketed(SFTTrainer)(recipe()[0], args, train_dataset=data, processing_class=processor)
    assert all_examples(gather_object([train(trainer)])) == list(range(30))


class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(recipe()[2])


def _from_a_stream(model):
    has_image = []
    model.register_forward_pre_hook(lambda _, __, batch: has_image.append("pixel_values" in batch), with_kwargs=True)
    BucketTrainer(model, arguments(**SETTINGS, max_steps=6), recipe()[1], Rows()).train()
    assert set(has_image) == {True, False}
    assert gather_object([has_image]) == [has_image] * 2


def _on_two_ranks(folder):
    from transformers import DistributedConfig

    stock_steps = 4  # of 60 rows, 16 at a time
    assert run_and_check(recipe()[0]) == stock_steps
    _with_given_lengths()
    _under_trl()

    def sharded():
        config = DistributedConfig(fsdp_size=2, fsdp_plan={"model.vision_tower.encoder.layers.*": "free_full_weight"})
        model = type(recipe()[0]).from_pretrained(folder, distributed_config=config)
        model.model.vision_tower.post_layernorm.requires_grad_(False)
        assert isinstance(model.model.vision_tower.encoder.layers[0], FSDPModule)
        return model

    assert run_and_check(sharded()) == stock_steps
    _from_a_stream(recipe()[0])
    _from_a_stream(sharded())
    run_and_check(with_adapters(sharded()), reference=with_adapters(recipe()[0]))


@pytest.mark.slow
def test_no_rank_skips_a_module_that_another_runs_under_ddp_or_fsdp2(tmp_path):
    with torch.random.fork_rng():
        recipe()[0].save_pretrained(tmp_path)
    on_ranks(_on_two_ranks, 2, tmp_path)
