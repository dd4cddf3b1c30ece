"""A trainer's run is the same on any ranks, and through any resume."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import Trainer, TrainerCallback, get_cosine_schedule_with_warmup

from accelerate_ext import PadCollator
from tests.released.write_trainer import build
from tests.toy import relative_error
from tests.trainers.harness import (
    all_examples,
    arguments,
    classes,
    classifier,
    joined_steps,
    on_ranks,
    train,
    trainer_for,
)

RELEASED = Path(__file__).parents[1] / "released"
EXAMPLES = 80
TWO_EPOCHS = {"num_train_epochs": 2, "lr_scheduler_type": "cosine", "warmup_steps": 0.2}


def _run(folder, resume=None, settings=None, options=None):
    args = arguments(folder, **TWO_EPOCHS | {"save_steps": 3} | (settings or {}))
    return train(trainer_for(classifier(), classes(EXAMPLES), args, **{"max_tokens": 96} | (options or {})), resume)


def assert_goes_on(resumed, whole, *, at, tolerance=1e-9):
    assert joined_steps(resumed) == joined_steps(whole)[at:]
    assert resumed[0]["rates"] == pytest.approx(whole[0]["rates"])  # the log's history is resumed too
    assert relative_error(resumed[0]["weights"], whole[0]["weights"]) < tolerance
    assert resumed[0]["epoch"] == whole[0]["epoch"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, on_ranks(_run, 2, folder)


@pytest.mark.slow
@pytest.mark.parametrize(("world", "max_tokens"), [(2, 96), (1, 96), (3, 96), (2, 40)])
def test_a_resume_keeps_the_steps_the_rates_and_the_weights(unbroken, tmp_path, world, max_tokens):
    folder, whole = unbroken
    assert all_examples(whole) == sorted([*range(EXAMPLES)] * 2)
    assert joined_steps(whole)[:3] != joined_steps(whole)[len(whole[0]["steps"]) // 2 :][:3]
    resumed = on_ranks(_run, world, tmp_path, folder / "checkpoint-3", None, {"max_tokens": max_tokens})
    assert_goes_on(resumed, whole, at=3)


@pytest.mark.slow
def test_step_tokens_gives_one_run_on_any_ranks(tmp_path):
    def run(world, max_tokens, resume=None):
        options = {"step_tokens": 300, "max_tokens": max_tokens}
        return on_ranks(_run, world, tmp_path / f"{world}-{max_tokens}", resume, None, options)

    whole = run(1, 96)
    assert_goes_on(run(3, 32), whole, at=0)
    assert_goes_on(run(2, 400, tmp_path / "3-32/checkpoint-3"), whole, at=3)


RELEASED_RUNS = [
    ("v1/trainer", {}),
    ("v2/trainer", {}),
    ("v2/trainer", {"max_tokens": None}),  # the script has been upgraded to the one line
    ("v2/trainer_step_tokens", {"step_tokens": 400}),
]


def _resume_released(folder):
    """Each run resumes, and then resumes again from a checkpoint of its own."""
    runs = []
    for number, (name, options) in enumerate(RELEASED_RUNS):
        first = train(build(str(folder / f"{number}"), **options), RELEASED / name)
        runs.append((first, train(build(str(folder / "again"), **options), folder / f"{number}/checkpoint-4")))
    with pytest.raises(ValueError, match="the max_tokens that the run began with"):
        build(str(folder), max_tokens=None).train(str(RELEASED / "v1/trainer"))
    return runs


@pytest.mark.slow
def test_released_checkpoints_resume_whole_and_with_their_steps(tmp_path):
    ranks = on_ranks(_resume_released, 2, tmp_path)
    for number, (name, options) in enumerate(RELEASED_RUNS):
        unbroken = json.loads((RELEASED / name / "unbroken.json").read_text())
        resumed, again = zip(*(rank[number] for rank in ranks), strict=True)
        steps = joined_steps(unbroken)[:2] + joined_steps(resumed)
        for epoch in (steps[: len(steps) // 2], steps[len(steps) // 2 :]):
            assert sorted(index for step in epoch for index in step) == list(range(60)), (name, options)
        assert resumed[0]["rates"] == pytest.approx(unbroken[0]["rates"]), (name, options)
        assert_goes_on(again, resumed, at=2, tolerance=1e-6)  # this model is in float32
        saved = json.loads((tmp_path / f"{number}/checkpoint-4/trainer_state.json").read_text())
        assert "rankwise" not in saved["stateful_callbacks"]  # which would be stale


class SaveFrom(TrainerCallback):
    """Saves from one hook, as `enable_jit_checkpoint` or a signal handler does."""

    def __init__(self, trainer, hook, step, folder):
        def save(args, state, control, **_):
            if state.global_step == step and not folder.exists():
                trainer._save_checkpoint(trainer.model, None)
                shutil.move(Path(args.output_dir, f"checkpoint-{step}"), folder)

        setattr(self, hook, save)


def _from_every_hook(folder):
    def trainer(**settings):
        args = arguments(**TWO_EPOCHS, gradient_accumulation_steps=2, **settings)
        return trainer_for(classifier(), classes(30), args)

    first = trainer()
    epoch = first.get_train_dataloader().steps_per_epoch
    # Each hook, the Trainer's count when it saves, and the steps that the weights then hold.
    saves = [(hook, 2, 2) for hook in ("on_step_begin", "on_substep_end", "on_pre_optimizer_step", "on_step_end")]
    saves += [("on_optimizer_step", 2, 3), ("on_train_begin", 0, 0), ("on_train_end", 2 * epoch, 2 * epoch)]
    saves += [(hook, epoch, epoch) for hook in ("on_log", "on_epoch_end", "on_epoch_begin")]
    for hook, step, _ in saves:
        first.add_callback(SaveFrom(first, hook, step, folder / hook))
    whole = train(first)
    for hook, _, trained in saves:
        resumed = train(trainer(restore_callback_states_from_checkpoint=True), folder / hook)
        assert resumed["steps"] == whole["steps"][trained:], hook
        assert relative_error(resumed["weights"], whole["weights"]) < 1e-12, hook


@pytest.mark.slow
def test_a_checkpoint_from_any_hook_resumes_exactly(tmp_path):
    on_ranks(_from_every_hook, 1, tmp_path)


class Truth(TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_epoch_begin(self, args, state, control, train_dataloader, **_):
        assert train_dataloader.epoch == int(state.epoch or 0)
        assert next(iter(train_dataloader))["input_ids"].ndim == 2  # a look at the data does not move the position

    def on_step_end(self, args, state, control, train_dataloader, **_):
        saved = train_dataloader.state_dict()
        self.seen.append((train_dataloader.epoch, train_dataloader.step.number, saved["epoch"], saved["steps"]))


def _with_dropout(folder):
    def trainer(name):
        args = arguments(folder / name, num_train_epochs=2, save_steps=2)
        return trainer_for(classifier(hidden_dropout_prob=0.3), classes(12), args, callbacks=[truth], max_tokens=None)

    truth = Truth()
    whole = train(trainer("whole"))
    steps = len(whole["steps"]) // 2
    numbers = [(epoch, number) for epoch in (0, 1) for number in range(1, steps + 1)]
    assert truth.seen == [(epoch, number, epoch + number // steps, number % steps) for epoch, number in numbers]
    assert torch.equal(train(trainer("again"), folder / "whole/checkpoint-2")["weights"], whole["weights"])


def test_the_loader_tells_the_truth_and_a_resume_restores_the_random_state(tmp_path):
    on_ranks(_with_dropout, 1, tmp_path)


def _due_evaluation(folder):
    def rates(name, resume=None):
        args = arguments(
            folder / name,
            num_train_epochs=4,
            save_steps=1,
            eval_strategy="epoch",
            metric_for_best_model="loss",
            lr_scheduler_type="reduce_lr_on_plateau",
            lr_scheduler_kwargs={"patience": 0, "factor": 0.5, "threshold": 0.9},
        )
        return train(trainer_for(classifier(), classes(8), args, eval_dataset=classes(4)), resume)["rates"]

    whole = rates("whole")
    assert len(set(whole)) == 3
    assert rates("again", folder / f"whole/checkpoint-{len(whole) // 2}") == whole


@pytest.mark.slow
def test_a_resume_makes_up_an_evaluation_that_was_due(tmp_path):
    on_ranks(_due_evaluation, 1, tmp_path)


def _own_scheduler(folder, resume=None):
    trainer = trainer_for(classifier(), classes(EXAMPLES), arguments(folder, save_steps=3))
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), lr=0.1)
    trainer.lr_scheduler = get_cosine_schedule_with_warmup(trainer.optimizer, 0, len(trainer.get_train_dataloader()))
    return train(trainer, resume)


@pytest.mark.slow
def test_a_scheduler_built_from_the_loaders_length_keeps_its_course(tmp_path):
    whole = on_ranks(_own_scheduler, 2, tmp_path / "whole")
    assert_goes_on(on_ranks(_own_scheduler, 1, tmp_path / "again", tmp_path / "whole/checkpoint-3"), whole, at=3)


def _short_of_memory(limit, from_step):
    args = arguments(**TWO_EPOCHS, auto_find_batch_size=True, per_device_train_batch_size=1)
    trainer = trainer_for(classifier(), classes(EXAMPLES), args, max_tokens=200)

    def allocate(module, args, inputs):
        if trainer.state.global_step >= from_step and inputs["input_ids"].numel() > limit:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

    trainer.model.register_forward_pre_hook(allocate, with_kwargs=True)
    return train(trainer)


def _lower_the_budget():
    whole = _short_of_memory(1000, 0)
    assert_goes_on([_short_of_memory(60, 0)], [whole], at=0)
    assert_goes_on([_short_of_memory(60, 4)], [whole], at=0)
    with pytest.raises(RuntimeError, match="held one example"):
        _short_of_memory(20, 0)


@pytest.mark.slow
def test_auto_find_batch_size_lowers_the_budget_and_keeps_the_steps():
    on_ranks(_lower_the_budget, 1)


@pytest.mark.slow
def test_auto_find_batch_size_lowers_the_budget_on_all_ranks():
    assert_goes_on(on_ranks(_short_of_memory, 2, 60, 0), on_ranks(_short_of_memory, 2, 1000, 0), at=0)


def _saved_after_an_interrupt(folder):
    class Interrupt(TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            if state.global_step == 2:
                raise KeyboardInterrupt

    def trainer(**options):
        return trainer_for(classifier(), classes(24), arguments(folder, gradient_accumulation_steps=2), **options)

    interrupted = trainer(callbacks=[Interrupt()])
    with pytest.raises(KeyboardInterrupt):
        interrupted.train()
    interrupted._save_checkpoint(interrupted.model, None)
    assert torch.equal(train(trainer(), folder / "checkpoint-2")["weights"], train(trainer())["weights"])


@pytest.mark.slow
def test_a_checkpoint_that_is_saved_after_an_interrupt_resumes_exactly(tmp_path):
    on_ranks(_saved_after_an_interrupt, 1, tmp_path)


def _from_the_stock_trainer(folder):
    Trainer(classifier(), arguments(folder, save_steps=2), PadCollator(), classes(24)).train()
    with pytest.raises(ValueError, match="ignore_data_skip"):
        trainer_for(classifier(), classes(24)).train(str(folder / "checkpoint-2"))
    trainer = trainer_for(classifier(), classes(24), arguments(ignore_data_skip=True, save_steps=2))
    assert all_examples([train(trainer, folder / "checkpoint-2")]) == list(range(24))


@pytest.mark.slow
def test_a_checkpoint_with_no_position_is_refused_or_starts_its_epoch_afresh(tmp_path):
    on_ranks(_from_the_stock_trainer, 1, tmp_path)
