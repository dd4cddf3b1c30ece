"""Where a trainer's lengths come from, what it does with long documents, and what it refuses."""

from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Trainer

from accelerate_ext import BucketTrainer, FixedShapes, Mix, PadCollator, bucketed
from accelerate_ext.trainer import measuring
from accelerate_ext.trainer.figures import LossSum
from accelerate_ext.trainer.losses import TrainerCount
from tests.trainers.harness import (
    all_examples,
    arguments,
    classes,
    classifier,
    llama,
    texts,
    train,
    trainer_for,
)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def inputs_of(trainer):
    """Trains, and gives the token ids of each forward pass."""
    seen = []

    def note(module, args, inputs):
        seen.extend([] if trainer.get_train_dataloader().filler else [inputs["input_ids"]])

    trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    train(trainer)
    return seen


def test_lengths_may_be_measured_an_array_a_column_or_a_function():
    rows = texts(30)
    sizes = [len(row["input_ids"]) for row in rows]
    table = datasets.Dataset.from_list(rows).add_column("size", sizes).add_column("text", ["unused"] * 30)
    for data in (table, table.to_list()):
        for lengths in (None, sizes, "size", "input_ids", lambda row: row["size"]):
            loader = trainer_for(llama(), data, lengths=lengths).get_train_dataloader()
            assert loader.source.lengths.tolist() == sizes
            assert loader.source.options.quadratic_length == 6 * 16
    shuffled = trainer_for(llama(), table.shuffle(seed=0)).get_train_dataloader()
    assert shuffled.source.lengths.tolist() == list(table.shuffle(seed=0)["size"])
    with pytest.raises(ValueError, match="names no column"):
        trainer_for(llama(), table, lengths="sizes").get_train_dataloader()


@pytest.mark.slow
def test_what_the_collator_adds_is_measured_or_caught():
    def wide(rows):
        batch = PadCollator()(list(rows))
        return {key: torch.nn.functional.pad(value, (0, -value.shape[1] % 32)) for key, value in batch.items()}

    for lengths in (None, "input_ids"):
        batches = inputs_of(trainer_for(llama(), texts(12), data_collator=wide, lengths=lengths))
        assert max(ids.numel() for ids in batches) <= 64
    with pytest.raises(ValueError, match="far over max_tokens=64"):
        train(trainer_for(llama(), texts(30), arguments(per_device_train_batch_size=10), lengths=[6] * 30))


def test_a_long_measuring_is_announced(monkeypatch, capsys):
    for seconds, is_announced in ((0.1, False), (60, True)):
        monkeypatch.setattr(measuring, "time", SimpleNamespace(monotonic=iter([0, seconds]).__next__))
        measuring.apply_to_rows(["ab"] * 768, len, range(768))
        assert ("768 examples may take about 120 seconds" in capsys.readouterr().out) == is_announced


def test_fixed_shapes_hold_for_rows_that_are_dicts():
    trainer = trainer_for(llama(), texts(40), bucketing={"buckets": FixedShapes(3)})
    assert len({ids.shape for ids in inputs_of(trainer)}) == 3


@pytest.mark.parametrize(("max_tokens", "context"), [(12, 100), (64, 12)])
def test_long_documents_are_split_or_truncated_to_the_budget_and_the_context(max_tokens, context):
    rows = texts(8)

    def tokens_trained(oversize):
        model = llama(max_position_embeddings=context)
        seen = inputs_of(trainer_for(model, rows, max_tokens=max_tokens, bucketing={"oversize": oversize}))
        assert max(ids.shape[1] for ids in seen) <= 12
        return sorted(token for ids in seen for token in ids[ids > 0].tolist())

    assert tokens_trained("split") == sorted(token for row in rows for token in row["input_ids"])
    assert tokens_trained("truncate") == sorted(token for row in rows for token in row["input_ids"][:12])


def test_a_mix_is_trained_in_its_shares():
    sources = {"large": texts(24), "small": texts(4, seed=1)}
    lengths = {name: [len(row["input_ids"]) for row in rows] for name, rows in sources.items()}
    mix = Mix(sources, lengths=lengths, weights={"large": 1, "small": 1})
    trained = np.array(all_examples([train(trainer_for(llama(), mix, max_tokens=200))]))
    assert (trained < 24).sum() == (trained >= 24).sum() == 14


def test_bad_examples_are_skipped_though_they_cannot_be_measured():
    class Damaged(list):
        def __getitem__(self, index):
            if index in (0, 5):
                raise OSError("corrupt")
            return super().__getitem__(index)

    trainer = trainer_for(classifier(), Damaged(classes(30)), bucketing={"skip_bad_examples": 0.1})
    assert all_examples([train(trainer)]) == [index for index in range(30) if index not in (0, 5)]


@pytest.mark.slow
def test_training_leaves_the_trainer_as_it_was():
    trainer = trainer_for(classifier(), classes(12), step_tokens=128)
    assert train(trainer)["steps"] == train(trainer)["steps"]
    assert trainer.args.gradient_accumulation_steps == 1
    assert trainer.args.average_tokens_across_devices
    assert not {"backward", "gather"} & set(vars(trainer.accelerator))


class OwnStep(BucketTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model(**inputs).loss
        self.accelerator.backward(loss)
        return loss.detach()


class OwnBackward(BucketTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model(**inputs).loss
        loss.backward()
        return loss.detach()


@pytest.mark.slow
def test_a_training_step_of_ones_own_is_weighted_too():
    own, stock = (train(trainer_for(classifier(), classes(12), kind=kind)) for kind in (OwnStep, BucketTrainer))
    assert torch.equal(own["weights"], stock["weights"])


@pytest.mark.parametrize("count", ["auto", None])
def test_max_tokens_changes_no_gradient(count):
    class Summed(BucketTrainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss * (1 if count else len(inputs["labels"]))

    def weights(**options):
        args = arguments(gradient_accumulation_steps=2)
        return train(trainer_for(classifier(), classes(20), args, kind=Summed, count=count, **options))["weights"]

    torch.testing.assert_close(weights(max_tokens=32), weights(max_tokens=None))


def test_a_training_step_of_ones_own_gets_its_batch_as_the_trainer_moves_it():
    class Watched(torch.Tensor):
        def to(self, *_, **options):
            moves.append(options)
            return self.as_subclass(torch.Tensor)

    def collator(rows):
        batch = PadCollator()(rows)
        return {**batch, "input_ids": batch["input_ids"].as_subclass(Watched)}

    moves = []
    args = arguments(accelerator_config={"non_blocking": True})
    steps = train(trainer_for(classifier(), classes(12), args, kind=OwnStep, data_collator=collator, max_tokens=None))[
        "steps"
    ]
    assert moves == [{"non_blocking": True}] * len(steps)


def test_counts_reach_the_device_with_no_blocking_copy():
    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            from_host = args and torch.is_tensor(args[0]) and args[0].is_cpu and not (kwargs or {}).get("non_blocking")
            assert not (from_host and torch.is_tensor(result) and result.is_meta), function
            return result

    device = torch.device("meta")
    count = TrainerCount(SimpleNamespace(args=SimpleNamespace(device=device), model=None), "labels")
    count._model_kind = id(None), False, None
    with Copies():
        assert count.num_items({"labels": torch.tensor([[1, -100]])}, None).is_meta
        losses = LossSum(skips_nan=True)
        for _ in range(300):  # more than it leaves unsummed
            losses.add([(torch.ones((), device=device), 3)])


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"gradient_accumulation_steps": 7}, {"step_tokens": 128}, "conflicts with step_tokens"),
        ({"gradient_accumulation_steps": 2}, {"kind": OwnStep}, "Override compute_loss"),
        ({}, {"kind": OwnBackward}, "accelerator.backward"),
        ({}, {"max_tokens": 10}, "over max_tokens=10"),
        ({}, {"bucketing": {"shufle": False}}, "shufle"),
        ({}, {"count": "tokens"}, "does not say what the loss averages"),
        ({"train_sampling_strategy": "sequential"}, {}, "cannot be obeyed"),
        ({}, {"data_collator": lambda rows: {"prompt": rows}}, "cannot be sized"),
        ({}, {"data_collator": lambda rows: {"input_ids": PadCollator()(rows)["input_ids"]}}, "count="),
        (
            {},
            {"data_collator": lambda rows: PadCollator()(list(rows)), "bucketing": {"buckets": FixedShapes(2)}},
            "shapes",
        ),
    ],
)
def test_what_would_go_wrong_is_refused(settings, options, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        train(trainer_for(llama(), texts(12), arguments(**settings), **options))


def test_it_is_an_error_if_every_label_is_masked():
    rows = [{**row, "labels": [-100] * len(row["labels"])} for row in texts(12)]
    with pytest.raises(ValueError, match="Every label is masked"):
        train(trainer_for(llama(), rows, max_tokens=None))


@pytest.mark.parametrize("method", ["get_train_dataloader", "get_batch_samples"])
def test_a_class_that_makes_its_own_batches_is_refused(method):
    with pytest.raises(TypeError, match="in its own way"):
        bucketed(type("Generating", (Trainer,), {method: print}))
    assert bucketed(Trainer) is bucketed(BucketTrainer) is BucketTrainer


def test_a_moved_private_name_is_an_error_before_any_training(monkeypatch):
    monkeypatch.delattr(Trainer, "_run_epoch")
    with pytest.raises(RuntimeError, match="no longer has _run_epoch"):
        trainer_for(llama(), texts(3))
