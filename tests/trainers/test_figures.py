"""Every figure that a trainer logs, on data whose result goes with length."""

import datasets
import numpy as np
import pytest
import torch
from transformers import Trainer

from accelerate_ext import PadCollator, bucketed
from tests.toy import relative_error
from tests.trainers.harness import (
    SMALL,
    VOCABULARY,
    arguments,
    check_gradients,
    classes,
    classifier,
    gradient_of,
    llama,
    make,
    on_ranks,
    texts,
    train,
    trainer_for,
)
from tests.trainers.test_libraries import tokenizer
from tests.trainers.test_packing import EXPERTS

SIZES = [3] * 19 + [24, 26, 28, 30, 32, 34]
# These are of one batch, or of the clock. ORPO and CPO also average their logits over the padding.
NOT_OF_THE_DATA = ("grad_norm", "learning_rate", "step", "epoch", "min_reward", "max_reward", "runtime", "second")


def words(size, word):
    return f" w{word}" * size


def pairs():
    """The long pairs prefer what the short ones reject."""
    chosen = [words(size, 5 if size < 10 else 6) for size in SIZES]
    rejected = [words(size // 2 + 1, 6 if size < 10 else 5) for size in SIZES]
    prompts = [f"w{7 + place}" for place in range(len(SIZES))]
    return datasets.Dataset.from_dict({"prompt": prompts, "chosen": chosen, "rejected": rejected})


def knows_short_answers():
    """A model that has learned to repeat the word of the short answers."""
    model = llama(initializer_range=0.3, pad_token_id=0)
    optimizer, ids = torch.optim.Adam(model.parameters(), lr=0.05), torch.full((1, 8), 5)
    for _ in range(5):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def trl_trainer(name, wrap, settings, **options):
    import trl
    from trl.experimental import cpo, orpo

    datasets.disable_progress_bars()
    module = {"ORPO": orpo, "CPO": cpo}.get(name, trl)
    data, model = pairs(), knows_short_answers()
    if name == "SFT":
        data = data.remove_columns("rejected").rename_column("chosen", "completion")
    elif name == "DPO":
        options["ref_model"] = llama(initializer_range=0.3)
    elif name == "Reward":
        model = make("LlamaForSequenceClassification", **SMALL, num_labels=1, pad_token_id=0, initializer_range=0.3)
    still = {"learning_rate": 0.0, "logging_strategy": "epoch", "gradient_checkpointing": False}
    args = arguments(kind=getattr(module, f"{name}Config"), **still | settings)
    kind = wrap(getattr(module, f"{name}Trainer"))
    return kind(model=model, args=args, train_dataset=data, eval_dataset=data, processing_class=tokenizer(), **options)


def stock(kind):
    return kind


def logged(trainer):
    """The figures of one epoch and of the evaluation that ends it."""
    trainer.train()
    entries = trainer.state.log_history[:2]
    figures = {name: value for entry in entries for name, value in entry.items()}
    return {name: value for name, value in figures.items() if not name.endswith(NOT_OF_THE_DATA)}


def _all_figures():
    cases = [("SFT", {}), ("DPO", {}), ("DPO", {"loss_type": ["sft"]}), ("Reward", {})]
    cases += [("ORPO", {}), ("CPO", {})]
    for name, settings in cases:
        settings = {"eval_strategy": "epoch", "per_device_eval_batch_size": 3, **settings}
        plain = logged(trl_trainer(name, stock, settings | {"per_device_train_batch_size": 4}))
        # Each rank's one batch is the whole data, so its figures are the true means.
        sizes = dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), len(SIZES))
        true = logged(trl_trainer(name, stock, settings | sizes))
        for options in ({}, {"max_tokens": 150}) if name == "SFT" else [{"max_tokens": 150}]:
            found = logged(trl_trainer(name, bucketed, settings | {"per_device_train_batch_size": 4}, **options))
            for figure, value in true.items():
                if figure.endswith("num_tokens"):
                    value /= 2
                elif figure.startswith("eval_") and not (name == "SFT" and options):
                    value = plain[figure]
                elif name in ("ORPO", "CPO") and figure.startswith("logits/"):
                    continue
                assert found[figure] == pytest.approx(value, rel=1e-4, abs=1e-6), (name, settings, options, figure)


@pytest.mark.slow
def test_trl_logs_true_means_in_training_and_true_or_stock_figures_in_evaluation():
    on_ranks(_all_figures, 2)


def _two_kinds_of_mean():
    """The weights stand still, so an epoch's gradients add up to that of one batch of all the data, but for a scale."""
    cases = [("ORPO", {}), ("CPO", {"cpo_alpha": 0.5}), ("DPO", {"loss_type": ["sft"]})]
    cases += [("DPO", {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.1]})]
    for name, settings in cases:
        whole = trl_trainer(name, stock, settings | {"per_device_train_batch_size": len(SIZES)})
        whole.compute_loss(whole.model, next(iter(whole.get_train_dataloader()))).backward()
        found = train(trl_trainer(name, bucketed, settings | {"per_device_train_batch_size": 5}))["gradients"]
        assert relative_error(torch.stack(found).mean(dim=0), gradient_of(whole.model)) < 1e-3, (name, settings)

    def with_own_loss(kind):
        return bucketed(type("Own", (kind,), {"compute_loss": print}))

    with pytest.raises(ValueError, match="mean over tokens"):
        trl_trainer("ORPO", with_own_loss, {}).train()


@pytest.mark.slow
def test_each_part_of_a_preference_loss_is_weighted_by_its_own_count():
    on_ranks(_two_kinds_of_mean, 1)


def _learned_prompts():
    from peft import PrefixTuningConfig, PromptTuningConfig, get_peft_model

    rows = texts(12, longest=8)
    for config, first_label in ((PromptTuningConfig, 0), (PrefixTuningConfig, 1)):
        model = get_peft_model(llama(), config(task_type="CAUSAL_LM", num_virtual_tokens=3))

        def example_loss(model, index, first_label=first_label):
            batch = {key: torch.tensor([value]) for key, value in rows[index].items()}
            terms = int((batch["labels"][:, first_label:] != -100).sum())
            return model(**batch).loss * terms, terms

        trainer = trainer_for(model, rows, arguments(learning_rate=0.0))
        check_gradients([train(trainer)], model, example_loss, len(rows), 1e-4)
        sums, counts = zip(*(example_loss(model, index) for index in range(len(rows))), strict=True)
        assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(sum(sums).item() / sum(counts), rel=1e-5)


def _learned_prompt_under_trl():
    from peft import PromptTuningConfig, get_peft_model
    from trl import SFTConfig, SFTTrainer

    data = datasets.Dataset.from_dict({"input_ids": [[5] * size for size in SIZES]})
    model = get_peft_model(knows_short_answers(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))

    def figures(kind, **options):
        args = arguments(kind=SFTConfig, per_device_eval_batch_size=len(SIZES), gradient_checkpointing=False)
        trainer = kind(model, args, train_dataset=data, eval_dataset=data, processing_class=tokenizer(), **options)
        found = trainer.evaluate()
        return [found["eval_entropy"], found["eval_mean_token_accuracy"]]

    assert figures(bucketed(SFTTrainer), max_tokens=64) == pytest.approx(figures(SFTTrainer), rel=1e-5)


@pytest.mark.slow
def test_a_learned_prompt_predicts_each_rows_first_label():
    on_ranks(_learned_prompts, 1)
    on_ranks(_learned_prompt_under_trl, 1)


class OwnFigure(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.shares.append(inputs["labels"].double().mean().item())
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)


def _unknown_figures():
    rows = classes(21)

    def own_figure(kind, **options):
        trainer = kind(classifier(), arguments(), PadCollator(), **options)
        trainer.shares = []
        return trainer.evaluate(rows)["eval_loss"], np.mean(trainer.shares)

    assert own_figure(bucketed(OwnFigure), max_tokens=64) == pytest.approx(own_figure(OwnFigure))

    experts = make("MixtralForCausalLM", **SMALL, **EXPERTS, output_router_logits=True, router_aux_loss_coef=1.0)
    plain = Trainer(experts, arguments(prediction_loss_only=True), PadCollator())
    ours = trainer_for(experts, None, plain.args, data_collator=plain.data_collator)
    assert ours.evaluate(texts(20))["eval_loss"] == plain.evaluate(texts(20))["eval_loss"]

    two_labels = [{**row, "next_sentence_label": len(row["labels"]) % 2} for row in texts(9)]
    model = make("BertForPreTraining", **SMALL | {"vocab_size": VOCABULARY})
    plain = Trainer(model, arguments(prediction_loss_only=True), PadCollator())
    ours = trainer_for(model, two_labels, arguments(prediction_loss_only=True), data_collator=plain.data_collator)
    assert ours.evaluate(two_labels)["eval_loss"] == plain.evaluate(two_labels)["eval_loss"]
    with pytest.raises(ValueError, match="each kind of label"):
        ours.train()


def test_a_trainer_whose_figures_are_unknown_evaluates_in_its_own_batches():
    on_ranks(_unknown_figures, 1)
