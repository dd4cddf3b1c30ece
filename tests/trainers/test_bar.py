"""The bucketed trainers show the same bar as the other adapters."""

import re
import sys

import pytest
from transformers import ProgressCallback, TrainerCallback

from accelerate_ext import BucketTrainer, PadCollator
from accelerate_ext.trainer import GlobalProgressBar
from tests.terminal import screens
from tests.trainers.harness import arguments, llama, on_ranks, texts


def trainer_for(callbacks=(), **settings):
    defaults = {"disable_tqdm": False, "max_steps": 9, "logging_steps": 4, "gradient_accumulation_steps": 2}
    data = {"train_dataset": texts(24), "eval_dataset": texts(8), "data_collator": PadCollator()}
    settings = arguments(**defaults | {"per_device_train_batch_size": 3} | settings)
    return BucketTrainer(llama(), settings, max_tokens=90, callbacks=list(callbacks), **data)


def _train():
    trainer_for(eval_strategy="epoch").train()


def test_one_bar_beneath_the_logs():
    (lines,) = screens(_train, columns=120)
    first = next(number for number, line in enumerate(lines) if "━" in line)
    run, epoch, rates, *values = lines[first:]
    assert sum(line.startswith("{'loss': ") for line in lines[:first]) == 2
    assert re.fullmatch(r"Training +━+ +9/9 steps +\d+s elapsed", run)
    assert re.fullmatch(r"Epoch [12] +━+ +(\d+)/\1 batches", epoch)
    assert re.fullmatch(r"\S+ steps/s  \S+ tokens/s  \S+% padding", rates)
    assert {"loss", "grad_norm", "learning_rate", "eval_loss"} <= set(re.findall(r"(\w+)=", " ".join(values)))


def _bars_by_setting():
    def bars(trainer):
        return [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, ProgressCallback)]

    assert bars(trainer_for(disable_tqdm=True)) == []
    given = GlobalProgressBar(unit="frames")
    assert bars(trainer_for([given])) == [given]
    trainer = trainer_for()
    trainer.remove_callback(ProgressCallback)
    assert bars(trainer) == []


def test_the_users_choice_of_bar_is_obeyed():
    on_ranks(_bars_by_setting, 1)


def _fail():
    class Fail(TrainerCallback):
        def on_step_end(self, args, state, *_, **__):
            assert state.global_step < 2

    stdout = sys.stdout
    with pytest.raises(AssertionError):
        trainer_for([Fail()]).train()
    assert sys.stdout is stdout


def test_an_error_closes_the_bar():
    assert any(re.match(r"Training .* 1/9 steps +\d+s elapsed", line) for line in screens(_fail)[-1])
