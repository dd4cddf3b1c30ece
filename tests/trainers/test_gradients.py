"""Real model classes on two ranks with accumulation, against one process that takes one example at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import Trainer

from accelerate_ext import BucketTrainer, FixedShapes, PackCollator, bucketed
from tests.trainers.harness import (
    NO_DROPOUT,
    SMALL,
    VOCABULARY,
    arguments,
    check_gradients,
    classes,
    classifier,
    llama,
    make,
    on_ranks,
    texts,
    token_ids,
    train,
    trainer_for,
)

EXAMPLES = 30
TRANSLATION = {"vocab_size": VOCABULARY, "d_model": 16, "decoder_start_token_id": 0, "pad_token_id": 0}
TWO_STACKS = {
    **{f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("attention_heads", "ffn_dim")},
    **{"encoder_layers": 1, "decoder_layers": 1, "dropout": 0.0, "bos_token_id": 1, "eos_token_id": 2},
}


def labelled(row):
    return sum(label != -100 for label in row["labels"])


def predicted(row):
    return sum(label != -100 for label in row["labels"][1:])


def stock_loss(model, batch):
    return model(**batch).loss


def causal_loss(model, batch, **options):
    return cross_entropy(model(batch["input_ids"]).logits[0, :-1], batch["labels"][0, 1:], **options)


def pairs():
    targets = token_ids(EXAMPLES, longest=12, seed=1)
    return [{"input_ids": ids, "labels": target} for ids, target in zip(token_ids(EXAMPLES), targets, strict=True)]


def with_labels(labels_of):
    return [{"input_ids": ids, **labels_of(ids)} for ids in token_ids(EXAMPLES)]


def recordings():
    generator = np.random.default_rng(0)
    sounds = [(generator.normal(size=20 * len(ids) + 40), ids) for ids in token_ids(EXAMPLES, longest=12)]
    return [{"input_values": x, "attention_mask": np.ones(len(x), dtype=int), "labels": ids} for x, ids in sounds]


def spectrograms():
    generator = np.random.default_rng(0)
    return [{"input_features": generator.normal(size=(8, 20)), "labels": ids} for ids in token_ids(EXAMPLES)]


def speech_model(reduction):
    dropouts = ("hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout", "layerdrop")
    return make(
        "Wav2Vec2ForCTC",
        **SMALL,
        **dict.fromkeys(dropouts, 0.0),
        conv_dim=(8,),
        conv_stride=(5,),
        conv_kernel=(10,),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        feat_extract_norm="layer",
        mask_time_prob=0.0,
        ctc_loss_reduction=reduction,
    ).double()


def summed_over_items(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, :-1].flatten(0, 1)
    return cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum") / num_items_in_batch


class OwnLoss:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        return cross_entropy(model(**inputs).logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


class OwnLossBelow(OwnLoss, Trainer):
    pass


class OwnLossAbove(OwnLoss, BucketTrainer):
    pass


@dataclass
class Case:
    model: Callable
    data: Callable
    terms: Callable = lambda row: 1
    loss: Callable = stock_loss
    tolerance: float = 1e-9
    settings: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)


def causal(model=lambda: llama().double(), data=lambda: texts(EXAMPLES), **options):
    """These models take their loss in float32."""
    return Case(model, data, predicted, **{"loss": causal_loss, "tolerance": 1e-5, **options})


def bert(name, **settings):
    return lambda: make(name, **SMALL | NO_DROPOUT | settings).double()


CASES = {
    "Llama": causal(),
    "GPT-2": causal(lambda: make("GPT2LMHeadModel", **SMALL_GPT2).double()),
    "packed": causal(options={"data_collator": PackCollator()}),
    "fixed shapes": causal(options={"bucketing": {"buckets": FixedShapes(3)}}),
    "step_tokens": causal(settings={"gradient_accumulation_steps": 1}, options={"step_tokens": 300}),
    "label smoothing": causal(
        loss=lambda model, batch: causal_loss(model, batch, label_smoothing=0.2),
        settings={"label_smoothing_factor": 0.2},
    ),
    "compute_loss_func": causal(options={"compute_loss_func": summed_over_items}),
    "compute_loss_func, tokens not averaged": causal(
        settings={"average_tokens_across_devices": False}, options={"compute_loss_func": summed_over_items}
    ),
    "compute_loss in the parent": causal(options={"kind": bucketed(OwnLossBelow)}),
    "compute_loss in a subclass": causal(options={"kind": OwnLossAbove}),
    "masked": Case(bert("BertForMaskedLM"), lambda: texts(EXAMPLES), labelled),
    "token classes": Case(bert("BertForTokenClassification", num_labels=VOCABULARY), lambda: texts(EXAMPLES), labelled),
    "sequence classes": Case(classifier, lambda: classes(EXAMPLES)),
    "a decoder's classes": Case(
        lambda: make("LlamaForSequenceClassification", **SMALL, pad_token_id=0).double(),
        lambda: classes(EXAMPLES),
        tolerance=1e-6,
    ),
    "regression": Case(lambda: classifier(num_labels=1), lambda: with_labels(lambda ids: {"labels": np.log(len(ids))})),
    "several flags": Case(
        lambda: classifier(num_labels=3), lambda: with_labels(lambda ids: {"labels": np.array(ids[:3]) % 2.0})
    ),
    "answer spans": Case(
        bert("BertForQuestionAnswering"),
        # Of one length, as this model's softmax takes in the padding.
        lambda: [
            {"input_ids": (ids * 4)[:12], "start_positions": 1, "end_positions": 2} for ids in token_ids(EXAMPLES)
        ],
    ),
    "T5": Case(
        lambda: make("T5ForConditionalGeneration", **TRANSLATION, d_kv=4, d_ff=8, num_layers=1, dropout_rate=0.0),
        pairs,
        labelled,
        tolerance=1e-4,
    ),
    "BART": Case(lambda: make("BartForConditionalGeneration", **TRANSLATION, **TWO_STACKS).double(), pairs, labelled),
    "BART's decoder": Case(
        lambda: make("BartForCausalLM", **TRANSLATION, **TWO_STACKS).double(), lambda: texts(EXAMPLES), labelled
    ),
    "CTC, mean": Case(lambda: speech_model("mean"), recordings, tolerance=1e-4, options={"max_tokens": 600}),
    "CTC, sum": Case(lambda: speech_model("sum"), recordings, tolerance=1e-4, options={"max_tokens": 600}),
    "Whisper": Case(
        lambda: make(
            "WhisperForConditionalGeneration", **TRANSLATION, **TWO_STACKS, num_mel_bins=8, max_source_positions=10
        ).double(),
        spectrograms,
        labelled,
        options={"max_tokens": 128},
    ),
}
SMALL_GPT2 = {"vocab_size": VOCABULARY, "n_embd": 16, "n_layer": 1, "n_head": 2}
SMALL_GPT2 |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


def _train(names):
    runs = {}
    for name in names:
        case = CASES[name]
        args = arguments(learning_rate=0.0, **{"gradient_accumulation_steps": 2, **case.settings})
        runs[name] = train(trainer_for(case.model(), case.data(), args, **case.options))
    return runs


@pytest.fixture(scope="module")
def runs():
    return on_ranks(_train, 2, list(CASES))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_gradients_and_logged_losses_equal_one_example_at_a_time(runs, name):
    case = CASES[name]
    data = case.data()

    def example_loss(model, index):
        batch = {key: torch.as_tensor(value)[None] for key, value in data[index].items()}
        terms = case.terms(data[index])
        return case.loss(model, batch) * terms, terms

    check_gradients([rank[name] for rank in runs], case.model(), example_loss, EXAMPLES, case.tolerance)


def _with_fillers():
    data = [{"input_ids": list(range(4, 4 + size)), "labels": list(range(4, 4 + size))} for size in (40, 30, 35)]
    args = arguments(learning_rate=0.0, gradient_accumulation_steps=2, include_num_input_tokens_seen="non_padding")
    trainer = trainer_for(llama(), data, args, max_tokens=42)
    return data, train(trainer), trainer.state.num_input_tokens_seen


@pytest.mark.slow
def test_fillers_count_in_no_gradient_and_no_figure():
    (data, first, tokens), (_, second, _) = on_ranks(_with_fillers, 2)

    def example_loss(model, index):
        ids = torch.tensor([data[index]["input_ids"]])
        return model(ids, labels=ids).loss * (ids.numel() - 1), ids.numel() - 1

    assert first["fillers"] + second["fillers"] == 1
    check_gradients([first, second], llama(), example_loss, 3, 1e-5)
    metrics = first["output"].metrics
    assert tokens == 105
    assert metrics["train_samples_per_second"] * metrics["train_runtime"] == pytest.approx(3, rel=0.01)
    assert metrics["rankwise/tokens_per_second"] * metrics["train_runtime"] == pytest.approx(105)
