"""Every option with every kind of source, in an unbroken epoch and in one that is resumed on other ranks."""

import itertools
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
import torch.distributed as dist

from rankwise import BucketLoader, Buckets, FixedShapes, Mix, Shards, StreamBucketLoader
from tests.ranks import run_ranks
from tests.streams.sources import resumed, saved

SEED, EXAMPLES = 0, 600
RNG = np.random.default_rng(SEED)
LENGTHS = RNG.lognormal(3, 0.6, EXAMPLES).clip(1, 90).astype(int)
LABELS = RNG.integers(3, size=EXAMPLES)
EDGES = [15, 30, 90]

OPTIONS = {
    "max_tokens": {"max_tokens": 200},
    "batch_size": {"batch_size": 5},
    "batch_size within max_tokens": {"batch_size": 10, "max_tokens": 120},
    "full batches": {"batch_size": 4, "max_batch_size": 4},
    "step_tokens": {"max_tokens": 1000, "step_tokens": 1000},
    "step_tokens with max_batch_size": {"max_tokens": 400, "step_tokens": 1000, "max_batch_size": 3},
    "packed": {"max_tokens": 200, "packed": True},
    "cost": {"max_tokens": 10_000, "cost": np.square},
    "groups": {"max_tokens": 200, "groups": True},
    "groups in full batches": {"batch_size": 4, "max_batch_size": 4, "groups": True},
    "sync_groups": {"batch_size": 5, "groups": True, "sync_groups": True},
    "Buckets": {"max_tokens": 200, "buckets": Buckets(EDGES)},
    "FixedShapes": {"max_tokens": 200, "buckets": FixedShapes(4, length_multiple=2)},
    "FixedShapes with batch_size": {"batch_size": 5, "buckets": FixedShapes(5)},
}


class Numbers:
    def __init__(self, indices):
        self.indices = indices

    def __iter__(self):
        return iter(self.indices)


def shards(indices):
    return Shards([indices[shard::5] for shard in range(5)], iter)


def mix_of(kind, **lengths):
    """A mix within a mix, whose shares are the sources' sizes, so that an epoch holds each example once."""
    parts = {"a": range(100), "b": range(100, 300), "c": range(300, EXAMPLES)}

    def some(names):
        return {"lengths": {name: LENGTHS[parts[name]] for name in names}} if lengths else {}

    inner = Mix({name: kind(parts[name]) for name in "ab"}, weights={"a": 1, "b": 2}, **some("ab"))
    return Mix({"inner": inner, "c": kind(parts["c"])}, weights={"inner": 1, "c": 1}, **some("c"))


def own_part():
    return Numbers(range(dist.get_rank(), EXAMPLES, dist.get_world_size()))


# Each kind's dataset and `sharded`. The last two resume within an epoch only on the same ranks.
KINDS = {
    "indexed": lambda: (range(EXAMPLES), None),
    "indexed mix": lambda: (mix_of(list, lengths=True), None),
    "common stream": lambda: (Numbers(range(EXAMPLES)), False),
    "shards": lambda: (shards(range(EXAMPLES)), None),
    "mix of shards": lambda: (mix_of(shards), None),
    "sharded stream": lambda: (own_part(), True),
    "indexed as a stream": lambda: (range(EXAMPLES), False),
}
ON_SAME_RANKS = ("sharded stream", "indexed as a stream")


class Batch(NamedTuple):
    ids: list[int]
    shape: tuple[int, int] | None
    filler: bool
    group: int | None
    ends_step: bool


def collate(examples):
    return {"ids": list(examples), "shape": examples.shape}


collate.keeps_order = True


def loader_for(kind, option):
    (dataset, sharded), options = KINDS[kind](), {**OPTIONS[option], "seed": SEED, "collate_fn": collate}
    has_groups = options.pop("groups", False)
    if kind in ("indexed", "indexed mix"):
        return BucketLoader(dataset, LENGTHS, groups=LABELS if has_groups else None, **options)
    buffer_size = 300 if kind == "common stream" else 150
    options |= {"groups": LABELS.__getitem__ if has_groups else None, "sharded": sharded, "buffer_size": buffer_size}
    return StreamBucketLoader(dataset, length=LENGTHS.__getitem__, **options)


def _run(kind, option, state, steps=None):
    loader, batches = resumed(loader_for(kind, option), state), []
    for batch in loader:
        batches.append(Batch(batch["ids"], batch["shape"], loader.filler, loader.step.group, loader.ends_step))
        if sum(batch.ends_step for batch in batches) == steps:
            break
    return batches, saved(loader)


def _first_runs(kind):
    return {option: (_run(kind, option, None)[0], *_run(kind, option, None, steps=5)) for option in OPTIONS}


def _resumed_runs(kind, states):
    return {option: _run(kind, option, states[option])[0] for option in OPTIONS}


def steps_of(ranks):
    """The examples of each optimizer step."""
    steps = [[]]
    for row in zip(*ranks, strict=True):
        steps[-1] += [index for batch in row if not batch.filler for index in batch.ids]
        steps += [[]] * row[0].ends_step
    return steps[:-1]


def check_batches(ranks, options):
    for batch in itertools.chain(*ranks):
        lengths = LENGTHS[batch.ids]
        rows, longest = batch.shape or (len(lengths), lengths.max())
        assert len(lengths) <= rows <= options.get("max_batch_size", rows)
        assert lengths.max() <= longest
        memory = lengths.sum() if "packed" in options else rows * options.get("cost", int)(longest)
        assert memory <= options.get("max_tokens", memory)
        if "groups" in options:
            assert set(LABELS[batch.ids]) == {batch.group}
        if isinstance(options.get("buckets"), Buckets):
            assert len(set(np.searchsorted(EDGES, lengths))) == 1
    if options.get("max_batch_size") == options.get("batch_size", 0):
        short = [
            batch.group
            for batch in itertools.chain(*ranks)
            if len(batch.ids) < options["batch_size"] and not batch.filler
        ]
        assert len(short) == len(set(short) - {None})
    if isinstance(options.get("buckets"), FixedShapes):
        assert len({batch.shape for batch in itertools.chain(*ranks)}) <= options["buckets"].count
    if "sync_groups" in options:
        assert all(len({batch.group for batch in row}) == 1 for row in zip(*ranks, strict=True))


def check_steps(steps, options):
    assert Counter(itertools.chain(*steps)) == Counter(range(EXAMPLES))
    if "step_tokens" in options:
        tokens = [LENGTHS[step].sum() for step in steps]
        assert 0.7 * options["step_tokens"] < np.mean(tokens) <= max(tokens) <= options["step_tokens"]
    elif "batch_size" in options:
        expected = EXAMPLES // (2 * options["batch_size"])
        assert len(steps) == pytest.approx(expected, abs=2 if "groups" in options else 0)


@pytest.mark.filterwarnings("error:Some optimizer steps")
@pytest.mark.parametrize(
    "kind", [kind if kind == "mix of shards" else pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS]
)
def test_every_option_holds_with_every_kind_of_source(kind):
    first = run_ranks(_first_runs, 2, kind)
    states = {option: state for option, (*_, state) in first[0].items()}
    second = run_ranks(_resumed_runs, 2 if kind in ON_SAME_RANKS else 3, kind, states)
    failures = []
    for option, options in OPTIONS.items():
        whole, before, _ = zip(*(rank[option] for rank in first), strict=True)
        after = [rank[option] for rank in second]
        try:
            for ranks in (whole, after):
                check_batches(ranks, options)
            unbroken, broken = steps_of(whole), steps_of(before) + steps_of(after)
            for steps in (unbroken, broken):
                check_steps(steps, options)
            assert len(broken) == pytest.approx(len(unbroken), abs=2, rel=0.1)
            if kind in ON_SAME_RANKS:
                assert broken == unbroken
        except AssertionError as error:
            failures.append(f"{option}: {error}")
    assert not failures, "\n".join(failures)
