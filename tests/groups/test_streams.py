"""Groups and costs on streams, on two real ranks and after a resume on three."""

import operator
from collections import Counter
from functools import cache

import numpy as np
import pytest
import torch
import torch.distributed as dist

from rankwise import Mix, Shards, StreamBucketLoader
from tests.groups.epochs import long_tailed, uneven_groups
from tests.groups.test_costs import joint_size, speech_pairs
from tests.ranks import run_ranks

COUNT = 600
LENGTHS, PAIRS = long_tailed(COUNT), speech_pairs(COUNT)
LABELS = [[(768, 512), "text", None, frozenset("x"), 7][group] for group in [*uneven_groups(COUNT - 1, 4), 4]]
OPTIONS = {
    "budget": {"max_tokens": 400},
    "synced": {"batch_size": 6, "sync_groups": True},
    "packed steps": {"max_tokens": 400, "step_tokens": 1500, "packed": True, "sync_groups": True},
    "no lengths": {"batch_size": 6, "length": None},
    "full": {"batch_size": 6, "max_batch_size": 6},
    "cost": {"max_tokens": 100_000, "cost": operator.mul, "length": PAIRS.__getitem__},
}
CASES = [(kind, name) for kind in ("shards", "whole", "mix") for name in OPTIONS]


class Numbers(torch.utils.data.IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return iter(self.numbers)


def shards(first, last):
    return Shards([range(start, start + 100) for start in range(first, last, 100)], iter)


def loader_for(kind, **options):
    data = {
        "shards": {"dataset": shards(0, COUNT)},
        "whole": {"dataset": Numbers(range(COUNT)), "sharded": False},
        "mix": {"dataset": Mix({"a": shards(0, 300), "b": shards(300, COUNT)}, weights={"a": 1, "b": 1})},
    }
    usual = {"length": LENGTHS.__getitem__, "groups": LABELS.__getitem__, "buffer_size": 100, "collate_fn": list}
    return StreamBucketLoader(**data[kind], **usual | options, seed=0)


def _first_steps():
    found = {}
    for kind, name in CASES:
        loader, batches = loader_for(kind, **OPTIONS[name]), []
        for batch in loader:
            batches.append((batch, loader.step.group, loader.filler))
            if loader.ends_step and len(batches) >= 20:
                break
        found[kind, name] = batches, loader.state_dict()
    return found


def _the_rest(first_steps):
    found = {}
    for kind, name in CASES:
        loader = loader_for(kind, **OPTIONS[name])
        loader.load_state_dict(first_steps[kind, name][1])
        found[kind, name] = [(batch, loader.step.group, loader.filler) for batch in loader]
    return found


@cache
def rows_by_case():
    """For each row of an epoch, every rank's batch, its group, and whether it is a filler."""
    first = run_ranks(_first_steps, 2)
    rest = run_ranks(_the_rest, 3, first[0])
    return {
        case: [*zip(*(rank[case][0] for rank in first), strict=True), *zip(*(rank[case] for rank in rest), strict=True)]
        for case in CASES
    }


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_a_batch_holds_one_group_through_a_resume_on_other_ranks(kind, name):
    rows = rows_by_case()[kind, name]
    real = [batch for row in rows for batch, _, filler in row if not filler]
    assert sorted(example for batch in real for example in batch) == list(range(COUNT))
    assert all(LABELS[example] == group for row in rows for batch, group, _ in row for example in batch)
    if OPTIONS[name].get("sync_groups"):
        assert all(len({group for _, group, _ in row}) == 1 for row in rows)
    if name == "cost":
        assert max(joint_size(PAIRS[batch]) for batch in real) <= 100_000
    if name == "full":
        assert max(Counter(LABELS[batch[0]] for batch in real if len(batch) != 6).values()) == 1


def test_a_mix_groups_by_its_sources():
    loader = loader_for("mix", groups="sources", batch_size=8)
    assert {(loader.step.group, example // 300) for batch in loader for example in batch} == {("a", 0), ("b", 1)}


def test_a_label_may_be_a_tensor():
    loader = loader_for("whole", groups=lambda example: torch.tensor([example % 2, 3]), batch_size=10, length=None)
    sizes = Counter((loader.step.group, len(batch)) for batch in loader)
    assert sizes == {((0, 3), 10): 30, ((1, 3), 10): 30}


def _own_groups():
    own = [example for example in range(COUNT) if example % 3 % 2 == dist.get_rank()]
    options = {"length": LENGTHS.__getitem__, "max_tokens": 400, "buffer_size": 100, "collate_fn": list}
    loader = StreamBucketLoader(
        Numbers(own), sharded=True, groups=lambda example: example % 3, sync_groups=True, **options
    )
    return [(batch, loader.filler) for batch in loader]


def test_ranks_that_read_different_groups_are_still_synced():
    rows = list(zip(*run_ranks(_own_groups, 2), strict=True))
    assert all(len({example % 3 for batch, _ in row for example in batch}) == 1 for row in rows)
    trained = [example for row in rows for batch, filler in row if not filler for example in batch]
    assert sorted(trained) == list(range(COUNT))
    assert np.mean([filler for row in rows for _, filler in row]) < 0.03
