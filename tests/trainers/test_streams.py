"""A trainer over streams, shards and mixes of them."""

import datasets
import numpy as np
import pytest
import torch
from transformers import Trainer

from accelerate_ext import BucketTrainer, Mix, PadCollator, Shards
from tests.toy import relative_error
from tests.trainers.harness import arguments, classes, classifier, on_ranks, train, trainer_for

EXAMPLES = 60


def rows():
    """The first token is the example's index."""
    return [{**row, "input_ids": [index, *row["input_ids"]]} for index, row in enumerate(classes(EXAMPLES))]


def read_shard(shard):
    return rows()[shard::6]


class Stateful(torch.utils.data.IterableDataset):
    """Its state would not survive JSON."""

    start = 0

    def __iter__(self):
        start, self.start = self.start, 0
        for self.read in range(start + 1, EXAMPLES + 1):
            yield rows()[self.read - 1]

    def state_dict(self):
        return {0: torch.tensor(getattr(self, "read", 0))}

    def load_state_dict(self, state):
        self.read = self.start = int(state[0])


STREAMS = {
    "datasets": lambda: datasets.Dataset.from_list(rows()).to_iterable_dataset(num_shards=4).shuffle(seed=1),
    "shards": lambda: Shards(range(6), read_shard),
    "stateful": Stateful,
    "mix": lambda: Mix({"a": rows()[:30], "b": rows()[30:]}, weights={"a": 1, "b": 1}),
}


def _run(folder, resumed_from=None, names=tuple(STREAMS)):
    runs = {}
    for name in names:
        args = arguments(folder / name, max_steps=12, save_steps=3)
        trainer = trainer_for(classifier(), STREAMS[name](), args, step_tokens=256, bucketing={"buffer_size": 40})
        seen = []

        def note(module, args, inputs, trainer=trainer, seen=seen):
            loader = trainer.get_train_dataloader()
            indices = [] if loader.filler else inputs["input_ids"][:, 0].tolist()
            seen.extend((trainer.state.global_step, loader.epoch, index) for index in indices)

        trainer.model.register_forward_pre_hook(note, with_kwargs=True)
        runs[name] = seen, train(trainer, resumed_from and resumed_from / name / "checkpoint-3")["weights"]
    return runs


def records(ranks, name):
    return sorted(record for rank in ranks for record in rank[name][0])


def first_epoch(seen):
    return sorted(index for _, epoch, index in seen if epoch == 0)


@pytest.mark.slow
def test_streams_are_trained_once_an_epoch_and_resume(tmp_path):
    whole = on_ranks(_run, 2, tmp_path / "whole")
    resumed = on_ranks(_run, 2, tmp_path / "again", tmp_path / "whole")
    moved = on_ranks(_run, 1, tmp_path / "moved", tmp_path / "whole", ["datasets", "shards"])
    for name in STREAMS:
        seen = records(whole, name)
        assert {step for step, _, _ in seen} == set(range(12)), name
        assert first_epoch(seen) == list(range(EXAMPLES)), name
        assert records(resumed, name) == [record for record in seen if record[0] >= 3], name
        assert relative_error(resumed[0][name][1], whole[0][name][1]) < 1e-9, name
        if name in moved[0]:
            before = [record for record in seen if record[0] < 3]
            assert first_epoch(before + records(moved, name)) == list(range(EXAMPLES)), name


def _one_line():
    def batches(kind, **options):
        table = datasets.Dataset.from_list([{**row, "parity": index % 2} for index, row in enumerate(rows())])
        args = arguments(max_steps=10, gradient_accumulation_steps=2)
        trainer = kind(classifier(), args, PadCollator(), table.to_iterable_dataset(), **options)
        seen = []
        trainer.model.register_forward_pre_hook(lambda _, __, batch: seen.append(batch["input_ids"]), with_kwargs=True)
        trainer.train()
        assert sorted(index for ids in seen for index in ids[:, 0].tolist()) == list(range(EXAMPLES))
        return seen

    stock, ours = batches(Trainer), batches(BucketTrainer)
    assert len(ours) == len(stock)
    assert sum(ids.numel() for ids in ours) < 0.9 * sum(ids.numel() for ids in stock)
    assert all(len((ids[:, 0] % 2).unique()) == 1 for ids in batches(BucketTrainer, bucketing={"groups": "parity"}))


def test_the_one_line_keeps_a_streams_steps():
    on_ranks(_one_line, 1)


def _predict():
    table = datasets.Dataset.from_list(rows())
    trainer = trainer_for(classifier(), None)
    streamed, indexed = trainer.predict(table.to_iterable_dataset(num_shards=3)), trainer.predict(table)
    np.testing.assert_allclose(streamed.predictions, indexed.predictions, atol=1e-12)
    assert streamed.metrics["test_loss"] == pytest.approx(indexed.metrics["test_loss"])
    assert trainer.evaluate(STREAMS["shards"]())["eval_loss"] == pytest.approx(indexed.metrics["test_loss"])


@pytest.mark.slow
def test_a_stream_is_predicted_in_its_order():
    on_ranks(_predict, 2)
