"""The same script, without the line and with it."""

import contextlib
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate.utils import gather_object
from torch.utils.data import SequentialSampler, SubsetRandomSampler, WeightedRandomSampler
from transformers import HfArgumentParser, Trainer, TrainerCallback, TrainingArguments

from accelerate_ext import BucketTrainer, PadCollator, bucketed
from accelerate_ext.trainer import BucketingArguments
from rankwise.training import timer
from tests.trainers.harness import (
    all_examples,
    arguments,
    classes,
    classifier,
    llama,
    on_ranks,
    texts,
    train,
    trainer_for,
)
from tests.trainers.test_options import inputs_of
from tests.tuning.clock import Clock

EXAMPLES = 53
SCRIPT = {
    "num_train_epochs": 2,
    "warmup_steps": 0.2,
    "lr_scheduler_type": "cosine",
    "eval_strategy": "steps",
    "eval_steps": 0.4,
    "save_steps": 0.3,
    "save_only_model": True,
    "per_device_eval_batch_size": 3,
}
VARIANTS = [
    {},
    {"gradient_accumulation_steps": 4},
    {"gradient_accumulation_steps": 2, "dataloader_drop_last": True},
    {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "max_steps": 9},
    {"per_device_train_batch_size": 6, "num_train_epochs": 1.5, "accelerator_config": {"split_batches": True}},
]


class Course(TrainerCallback):
    """What a run does, and at which optimizer step."""

    def __init__(self, trainer):
        self.events, self.sizes, self.epochs = [], [], []
        trainer.add_callback(self)
        trainer.model.register_forward_pre_hook(self.note_size, with_kwargs=True)
        trainer.train()

    def note_size(self, model, _, batch):
        self.sizes += [batch["input_ids"].numel()] * model.training

    def on_step_end(self, args, state, control, lr_scheduler, **_):
        self.events.append((state.global_step, *lr_scheduler.get_last_lr()))
        self.epochs.append(state.epoch)

    def on_evaluate(self, args, state, control, **_):
        self.events.append("evaluate")

    def on_save(self, args, state, control, **_):
        self.events.append("save")

    def on_epoch_end(self, args, state, control, **_):
        self.events.append("epoch")


def _same_course(variants):
    def course(kind, settings, **options):
        return Course(
            kind(llama(), arguments(**SCRIPT | settings), PadCollator(), texts(EXAMPLES), texts(4), **options)
        )

    for settings in variants:
        stock, ours = course(Trainer, settings), course(BucketTrainer, settings)
        assert ours.events == stock.events, settings
        assert (ours.epochs, len(ours.sizes)) == (stock.epochs, len(stock.sizes)), settings
        assert max(ours.sizes) <= 30 * settings.get("per_device_train_batch_size", 3)
        for max_tokens in (32, 5000):
            limited = course(BucketTrainer, settings, max_tokens=max_tokens)
            assert limited.events == stock.events, (settings, max_tokens)
            assert max(limited.sizes) <= max_tokens


def test_the_line_keeps_the_steps_the_rates_and_the_points_of_evaluation_and_saving(capsys):
    on_ranks(_same_course, 1, VARIANTS[2:3])
    assert "kept 9 optimizer steps an epoch, in 17 batches" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("world", [1, 3])
def test_it_does_so_on_any_ranks(world):
    on_ranks(_same_course, world, VARIANTS)


def _dropping_nothing():
    trainer = trainer_for(llama(), texts(EXAMPLES), arguments(dataloader_drop_last=True), max_tokens=None)
    assert all_examples(gather_object([train(trainer)])) == list(range(EXAMPLES))
    plain = Trainer(trainer.model, trainer.args, PadCollator())
    assert trainer.evaluate(texts(20))["eval_loss"] == plain.evaluate(texts(20))["eval_loss"]


def test_no_example_is_dropped_and_evaluation_is_left_alone():
    on_ranks(_dropping_nothing, 1)


def _real_tokens():
    rows = texts(100)
    tokens = sum(len(row["input_ids"]) for row in rows)
    for max_tokens in (None, 40):
        trainer = trainer_for(llama(), rows, step_tokens=tokens / 10, max_tokens=max_tokens)
        assert trainer.get_train_dataloader().steps_per_epoch in (10, 11)  # with attention counted it would be 13


def test_step_tokens_counts_real_tokens():
    on_ranks(_real_tokens, 1)


def _padded_already():
    rows = [{key: (values * 10)[:30] for key, values in row.items()} for row in texts(6)]
    train(trainer_for(llama(), rows, max_tokens=None))


def test_the_line_says_when_there_is_no_padding_to_save(capsys):
    on_ranks(_padded_already, 1)
    printed = capsys.readouterr().out
    assert "Every example has 30 tokens" in printed
    assert "Padding goes" not in printed


def _loss_units():
    def unit(model, rows):
        return trainer_for(model, rows, max_tokens=None).get_train_dataloader().source.options.loss_unit

    assert unit(llama(), texts(30)) == "tokens"
    assert unit(classifier(), classes(30)) == "examples"


def test_steps_are_made_fair_in_the_unit_of_the_loss():
    on_ranks(_loss_units, 1)


def _timed(folder):
    """Each forward pass moves the clock as if attention were half the work at a length of 10.

    The plan is revised in the middle of the first epoch.
    """
    clock = timer.time = Clock(10)

    def run(name, resume=None):
        args = arguments(folder / name, num_train_epochs=2, per_device_train_batch_size=4, save_steps=70)
        trainer = trainer_for(llama(), texts(400, longest=60), args, max_tokens=None, bucketing=options)
        trainer.model.register_forward_pre_hook(
            lambda _, __, batch: clock.forward({"tokens": batch["input_ids"]}), with_kwargs=True
        )
        return train(trainer, resume)

    options = {"quadratic_length": "auto"}
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        whole = run("whole")
        clock.cost = np.asarray  # a resume must not measure again
        resumed = run("again", folder / "whole/checkpoint-70")
    assert resumed["steps"] == whole["steps"][70:]
    return {**whole, "printed": printed.getvalue()}


@pytest.mark.slow
def test_the_cost_of_attention_is_timed_once_and_the_steps_are_kept(tmp_path):
    ranks = on_ranks(_timed, 2, tmp_path)
    assert len(ranks[0]["steps"]) == 100
    assert all_examples(ranks) == sorted([*range(400)] * 2)
    assert re.findall(r"give quadratic_length=(\S+)", ranks[0]["printed"]) == ["10"]


def _own_samplers():
    rows = [{**row, "input_ids": [index, *row["input_ids"][1:]]} for index, row in enumerate(texts(40))]

    def trained(sampler, above):
        own = {"_get_train_sampler": lambda self, dataset=None: sampler}
        kind = type("Own", (BucketTrainer,), own) if above else bucketed(type("Own", (Trainer,), own))
        trainer = trainer_for(llama(), rows, kind=kind, max_tokens=None)
        batches = inputs_of(trainer)
        assert trainer.state.global_step == np.ceil(len(sampler) / 3)
        return np.sort(np.concatenate([ids[:, 0] for ids in batches]))

    for above in (True, False):
        drawn = trained(WeightedRandomSampler([6] * 10 + [1] * 30, 30), above)
        assert (drawn < 10).sum() == pytest.approx(20, abs=1)
        assert trained(SubsetRandomSampler(range(5, 12)), above).tolist() == list(range(5, 12))
        for sampler in (SequentialSampler(rows), [3, 1, 2]):
            with pytest.raises(TypeError, match="in its own way"):
                trained(sampler, above)


def test_a_subclasss_sampler_is_kept_or_refused():
    on_ranks(_own_samplers, 1)


def _reweighted():
    sampler = WeightedRandomSampler([1.0] * 6 + [0.0] * 6, 6)

    class Swap(TrainerCallback):
        def on_epoch_end(self, *_, **__):
            sampler.weights = sampler.weights.flip(0)

    kind = bucketed(type("Own", (Trainer,), {"_get_train_sampler": lambda self, dataset=None: sampler}))
    trainer = trainer_for(llama(), texts(12), arguments(num_train_epochs=2), kind, max_tokens=None, callbacks=[Swap()])
    assert all_examples([train(trainer)]) == list(range(12))


def test_a_samplers_weights_may_change_between_epochs():
    on_ranks(_reweighted, 1)


def _grouped_by_a_column():
    rows = [{**row, "language": index % 3} for index, row in enumerate(texts(30))]
    steps = train(trainer_for(llama(), rows, max_tokens=None, bucketing={"groups": "language"}))["steps"]
    assert all(len({index % 3 for index in step}) == 1 for step in steps)


def test_groups_may_be_a_column_that_the_model_does_not_take():
    on_ranks(_grouped_by_a_column, 1)


def _parsed_and_saved(parse):
    Path("run.yaml").write_text("max_tokens: 40\nquadratic_length: none\noversize: truncate\n", encoding="utf-8")
    for bucketing in parse():
        args = arguments(save_steps=2, gradient_accumulation_steps=2)
        trainer = trainer_for(llama(), texts(12), args, max_tokens=None, bucketing=bucketing)
        options = trainer.get_train_dataloader().source.options
        assert (options.max_tokens, options.quadratic_length) == (40, None)
        first = train(trainer)
        saved = torch.load(Path(args.output_dir, "checkpoint-2/training_args.bin"), weights_only=False)
        assert json.loads(json.dumps(saved.bucketing)) == {
            "max_tokens": 40,
            "quadratic_length": None,
            "oversize": "truncate",
        }
        assert saved.gradient_accumulation_steps == 2
        again = trainer_for(llama(), texts(12), saved, max_tokens=None, bucketing=saved.bucketing)
        assert train(again)["steps"] == first["steps"]
        with pytest.raises(ValueError, match="max_tokens is given twice"):
            trainer_for(llama(), texts(12), max_tokens=50, bucketing=bucketing)


FLAGS = ["--max_tokens", "40", "--quadratic_length", "none", "--oversize", "truncate"]


def test_options_come_from_yaml_or_the_command_line_and_are_saved():
    def parse():
        parser = HfArgumentParser((TrainingArguments, BucketingArguments))
        return parser.parse_args_into_dataclasses(FLAGS)[1], parser.parse_yaml_file("run.yaml")[1]

    on_ranks(_parsed_and_saved, 1, parse)


@pytest.mark.slow
def test_they_come_from_trls_parser_too():
    def parse():
        from trl import DatasetMixtureConfig, ModelConfig, ScriptArguments, SFTConfig, TrlParser

        for flags in (FLAGS, ["--config", "run.yaml"]):
            parser = TrlParser((ScriptArguments, SFTConfig, ModelConfig, DatasetMixtureConfig, BucketingArguments))
            yield parser.parse_args_and_config([*flags, "--use_cpu"])[-1]

    on_ranks(_parsed_and_saved, 1, parse)
