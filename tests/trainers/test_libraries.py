"""The trainers of TRL and sentence-transformers, as their users call them."""

import datasets
import numpy as np
import pytest
import torch
from accelerate.utils import gather_object
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.functional import cosine_similarity, cross_entropy, logsigmoid
from transformers import PreTrainedTokenizerFast

from accelerate_ext import bucketed
from tests.trainers.harness import (
    NO_DROPOUT,
    SMALL,
    VOCABULARY,
    all_examples,
    arguments,
    check_gradients,
    llama,
    make,
    on_ranks,
    token_ids,
    train,
)
from tests.trainers.test_packing import LEAKING

pytestmark = pytest.mark.slow

EXAMPLES = 30
TEMPLATE = (
    "{% for message in messages %}{% if message['role'] == 'assistant' %}"
    "{% generation %}{{ message['content'] }} <eos> {% endgeneration %}"
    "{% else %}{{ message['content'] }} <turn> {% endif %}{% endfor %}"
)


def tokenizer():
    words = ["<pad>", "<unk>", "<eos>", "<turn>", *(f"w{number}" for number in range(4, VOCABULARY))]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", chat_template=TEMPLATE)


def sentences(seed, longest=20):
    return [" ".join(f"w{token}" for token in ids) for ids in token_ids(EXAMPLES, longest=longest, seed=seed)]


def chats():
    turns = zip(sentences(0), sentences(1), strict=True)
    rows = [[{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in turns]
    return datasets.Dataset.from_dict({"messages": rows})


def still(kind, **settings):
    datasets.disable_progress_bars()
    return arguments(kind=kind, learning_rate=0.0, gradient_accumulation_steps=2, **settings)


def sft(model=None, options=None, **settings):
    from trl import SFTConfig, SFTTrainer

    options = {"train_dataset": chats(), "max_tokens": 96, **(options or {})}
    return bucketed(SFTTrainer)(model or llama(), still(SFTConfig, **settings), processing_class=tokenizer(), **options)


def run_and_check(trainer, example_loss, tolerance=1e-4):
    """The weights stand still, so afterwards the bare model serves as the reference."""

    sizes = []
    embedding = next(module for module in trainer.model.modules() if isinstance(module, torch.nn.Embedding))
    with embedding.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel())):
        ranks = gather_object([train(trainer)])
    assert 0 < max(sizes) <= 96
    check_gradients(ranks, trainer.model, example_loss, len(trainer.train_dataset), tolerance)


def _supervised():
    from peft import LoraConfig

    lora = {"peft_config": LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)}
    stale = {"lengths": [len(" ".join(turn["content"] for turn in row).split()) + 2 for row in chats()["messages"]]}
    for options, settings in [
        ({}, {}),
        (lora, {"assistant_only_loss": True}),
        (lora, {"assistant_only_loss": True, "padding_free": True, "max_length": None}),
        (stale, {"shuffle_dataset": True, "max_length": 24}),
    ]:
        trainer = sft(options={"eval_dataset": chats(), **options}, **settings)
        rows = trainer.train_dataset

        def example_loss(model, index, rows=rows):
            ids, labels = (torch.tensor(rows[index][key]) for key in ("input_ids", "labels"))
            logits = model(input_ids=ids[None]).logits[0, :-1]
            return cross_entropy(logits, labels[1:], reduction="sum"), int((labels[1:] != -100).sum())

        assert trainer.get_train_dataloader().source.options.packed == ("padding_free" in settings)
        run_and_check(trainer, example_loss)
        sums, counts = zip(*(example_loss(trainer.model, index) for index in range(EXAMPLES)), strict=True)
        assert trainer.evaluate()["eval_loss"] == pytest.approx(sum(sums).item() / sum(counts), rel=1e-5)


def _preferences():
    from trl import DPOConfig, DPOTrainer

    columns = {"prompt": sentences(0, 8), "chosen": sentences(1), "rejected": sentences(2)}
    data = datasets.Dataset.from_dict({name: [f" {text}" for text in texts] for name, texts in columns.items()})
    frozen = llama(initializer_range=0.2)
    trainer = bucketed(DPOTrainer)(
        llama(),
        frozen,
        still(DPOConfig),
        train_dataset=data,
        processing_class=tokenizer(),
        max_tokens=96,
    )

    def example_loss(model, index):
        row = trainer.train_dataset[index]

        def reward(answer):
            ids, start = torch.tensor(row["prompt_ids"] + answer), len(row["prompt_ids"])
            own, other = (one(input_ids=ids[None]).logits[0, start - 1 : -1] for one in (model, frozen))
            return cross_entropy(other.detach(), ids[start:], reduction="sum") - cross_entropy(
                own, ids[start:], reduction="sum"
            )

        return -logsigmoid(0.1 * (reward(row["chosen_ids"]) - reward(row["rejected_ids"]))), 1

    run_and_check(trainer, example_loss)


def _embeddings(folder):
    from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer
    from sentence_transformers import SentenceTransformerTrainingArguments as Arguments
    from sentence_transformers.sentence_transformer import losses

    model = SentenceTransformer(str(folder), device="cpu")
    columns = {"first": sentences(0), "second": sentences(1), "score": np.linspace(0, 1, EXAMPLES)}
    data = datasets.Dataset.from_dict(columns)

    def trainer(data, loss, **settings):
        args = still(Arguments, ddp_find_unused_parameters=True, **settings)
        return bucketed(SentenceTransformerTrainer)(model, args, data, data, loss=loss(model), max_tokens=96)

    def example_loss(model, index):
        first, second = (
            model(model.preprocess([data[index][key]]))["sentence_embedding"] for key in ("first", "second")
        )
        return (cosine_similarity(first, second)[0] - data[index]["score"]) ** 2, 1

    similarity = trainer(data, losses.CosineSimilarityLoss)
    run_and_check(similarity, example_loss, tolerance=1e-3)
    assert similarity.evaluate()["eval_loss"] > 0


def _all_libraries(folder):
    _supervised()
    _preferences()
    _embeddings(folder)


def test_gradients_equal_one_example_at_a_time_on_two_ranks(tmp_path):
    make("BertModel", **SMALL | NO_DROPOUT).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    on_ranks(_all_libraries, 2, tmp_path)


def _trl_options():
    from trl import GRPOTrainer

    with pytest.raises(TypeError, match="in its own way"):
        bucketed(GRPOTrainer)
    for settings in ({"padding_free": True, "max_length": None}, {"packing": True, "max_length": 48}):
        with pytest.raises(ValueError, match="padded batches"):
            sft(LEAKING["Bloom"](), **settings).train()
    packed = sft(packing=True, max_length=48)
    assert all_examples([train(packed)]) == list(range(len(packed.train_dataset)))
    stream = sft(
        options={"train_dataset": chats().to_iterable_dataset()}, max_steps=2, padding_free=True, max_length=None
    )
    assert len(train(stream)["steps"]) == 2
    split = {"max_tokens": 16, "bucketing": {"oversize": "split"}}
    with pytest.raises(ValueError, match="max_length=None"):
        sft(options=split, max_length=16).train()
    whole = sft(options=split, max_length=None)
    assert train(whole)["output"].training_loss > 0
    assert whole.get_train_dataloader().source.lengths.sum() == sum(map(len, whole.train_dataset["input_ids"]))


def test_packing_splitting_and_refusals_under_trl():
    on_ranks(_trl_options, 1)
