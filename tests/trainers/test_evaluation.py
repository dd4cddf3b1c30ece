"""A trainer's evaluation and prediction, against one example at a time."""

import numpy as np
import pytest
import torch
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

from accelerate_ext import PackCollator, bucketed
from tests.trainers.harness import (
    VOCABULARY,
    arguments,
    classes,
    classifier,
    llama,
    make,
    on_ranks,
    texts,
    token_ids,
    trainer_for,
)


def alone(model, row):
    with torch.no_grad():
        return model.eval()(**{key: torch.tensor([value]) for key, value in row.items()})


def _classify(examples):
    rows, shapes, totals = classes(examples), [], []

    def in_order(evaluation):
        return {"in_order": evaluation.label_ids.tolist() == [row["labels"] for row in rows]}

    def by_batch(evaluation, compute_result):
        totals.append(len(evaluation.predictions))
        return {"rows": sum(totals)} if compute_result else None

    trainer = trainer_for(classifier(), None, eval_dataset={"held": rows}, compute_metrics=in_order)
    trainer.model.register_forward_pre_hook(lambda _, __, inputs: shapes.append(inputs["input_ids"]), with_kwargs=True)
    metrics, predicted = trainer.evaluate(), trainer.predict([{"input_ids": row["input_ids"]} for row in rows])
    expected = [alone(classifier(), row) for row in rows]
    assert max(ids.numel() for ids in shapes) <= 64
    assert metrics["eval_held_in_order"]
    assert metrics["eval_held_loss"] == pytest.approx(np.mean([output.loss for output in expected]), rel=1e-9)
    np.testing.assert_allclose(predicted.predictions, torch.cat([output.logits for output in expected]), atol=1e-12)
    batched = trainer_for(classifier(), None, arguments(batch_eval_metrics=True), compute_metrics=by_batch)
    assert batched.evaluate(rows)["eval_rows"] == examples


def _score_tokens(examples):
    rows = texts(examples)
    expected = [alone(llama(), row) for row in rows]
    counts = [sum(label != -100 for label in row["labels"][1:]) for row in rows]
    for options in ({}, {"data_collator": PackCollator()}):
        output = trainer_for(llama(), None, **options).predict(rows)
        mean = np.average([one.loss for one in expected], weights=counts)
        assert output.metrics["test_loss"] == pytest.approx(mean, rel=1e-6)
        for logits, labels, one, row in zip(output.predictions, output.label_ids, expected, rows, strict=True):
            size = len(row["labels"])
            np.testing.assert_allclose(logits[:size], one.logits[0], atol=1e-5)
            assert labels[1:].tolist() == row["labels"][1:] + [-100] * (len(labels) - size)


def _generate(examples):
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 8, "num_layers": 1, "initializer_factor": 5.0}
    translator = make("T5ForConditionalGeneration", vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    decoder = llama(initializer_range=0.5, pad_token_id=0)
    prompts = token_ids(examples)
    settings = {"max_new_tokens": 4, "min_new_tokens": 4}
    for model in (translator, decoder):
        rows = [{"input_ids": ids, **({"labels": ids[:5]} if model is translator else {})} for ids in prompts]
        args = arguments(kind=Seq2SeqTrainingArguments, predict_with_generate=True)
        trainer = trainer_for(model.double(), rows, args, kind=bucketed(Seq2SeqTrainer), max_tokens=100)
        if model is translator:
            trainer.args.learning_rate = 1e-4
            trainer.train()
        found = trainer.predict(rows, **settings).predictions
        for tokens, ids in zip(found, prompts, strict=True):
            expected = model.generate(torch.tensor([ids]), **settings)[0].numpy()
            assert tokens[tokens > 0].tolist() == expected[expected > 0].tolist()


def _all_kinds(sizes):
    for examples in sizes:
        _classify(examples)
        _score_tokens(examples)
        _generate(examples)


def test_each_row_is_evaluated_once_and_in_order():
    on_ranks(_all_kinds, 1, [9])


@pytest.mark.slow
def test_the_same_holds_on_several_ranks_and_with_fewer_rows_than_ranks():
    on_ranks(_all_kinds, 3, [2, 31])


def _two_rows_each():
    rows = classes(8)
    trainer = trainer_for(classifier(), None, preprocess_logits_for_metrics=lambda logits, _: logits.repeat(2, 1))
    assert trainer.predict(rows).label_ids.tolist() == [row["labels"] for row in rows]


def test_outputs_that_cannot_be_ordered_get_the_trainers_own_batches(capsys):
    on_ranks(_two_rows_each, 1)
    assert "plain batches" in capsys.readouterr().out
