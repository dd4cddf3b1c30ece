"""The one line over an iterable dataset."""

from collections import Counter
from functools import partial

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from accelerate_ext import prepare_loader
from tests.accelerate.harness import accelerator_for
from tests.ranks import run_ranks
from tests.takeover.scripts import collate, length, lightning_script
from tests.takeover.test_dataloader import BATCH_SIZE, COLLATORS, LENGTHS, values_in
from tests.toy import Sequences, epoch_ids, lengths_of, relative_error, true_gradient


class Stream(IterableDataset):
    """It says how long it is, and each rank reads a part of its own."""

    def __init__(self, examples):
        self.data = Sequences(lengths_of(examples))

    def _own(self):
        world, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
        return range(rank, len(self.data), world)

    def __len__(self):
        return len(self._own())

    def __iter__(self):
        return map(self.data.__getitem__, self._own())


def stream_loader():
    return DataLoader(Stream(74), 4, collate_fn=collate)


def _without_and_with(world):
    script = partial(lightning_script, world, make_loader=stream_loader, lr=1e-30, accumulate_grad_batches=2)
    return [script(line, val_check_interval=0.5) for line in (None, {"buffer_size": 16})]


@pytest.mark.parametrize("world", [1, 2])
def test_lightning_keeps_the_schedule_of_a_stream_that_has_a_length(world):
    stock, ours = zip(*run_ranks(_without_and_with, world, world, init=False), strict=True)
    assert [run.points for run in ours] == [run.points for run in stock]
    assert epoch_ids([run.trained for run in ours], 1) == list(range(74))
    for step, found in enumerate(ours[0].gradients):  # whose size may vary, as the divisor starts from one small buffer
        indices = [index for run in ours for _, at, ids in run.trained if at == step for index in ids]
        expected = true_gradient(Sequences(lengths_of(74)), indices)
        assert relative_error(found / found.norm(), expected / expected.norm()) < 1e-9


class ReadOnce(IterableDataset):
    """As one that is fed by a queue, it gives each example only once."""

    def __init__(self):
        self.rest = iter(Sequences(LENGTHS)[index] for index in range(len(LENGTHS)))

    def __iter__(self):
        yield from self.rest


def _batches_of_each_collator():
    accelerator = accelerator_for(2)
    return {
        name: list(prepare_loader(accelerator, DataLoader(ReadOnce(), BATCH_SIZE, collate_fn=collator), lengths=length))
        for name, collator in COLLATORS.items()
    }


def test_accelerate_tries_the_collator_on_a_stream_and_loses_nothing():
    ranks = run_ranks(_batches_of_each_collator, 2, init=False)
    for name, collator in COLLATORS.items():
        batches = [batch for own in ranks for batch in own[name]]
        assert [len(own[name]) for own in ranks] == [26, 26], name
        assert Counter(index for batch in batches for index in batch["id"].tolist()) == Counter(range(len(LENGTHS)))
        largest = collator([Sequences(LENGTHS)[LENGTHS.argmax()]] * BATCH_SIZE)
        assert max(map(values_in, batches)) <= values_in(largest), name
    assert max(len(batch["id"]) for batch in ranks[0]["plain"]) > BATCH_SIZE  # so the ranks' work can be matched
