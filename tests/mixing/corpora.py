"""Mixes whose examples say where they come from, and all ranks' loaders in one process."""

import json
from collections import Counter

import numpy as np

from rankwise import BucketLoader, Mix

SIZES = {"web": 900, "books": 230, "code": 70}
WEIGHTS = {"web": 0.5, "books": 0.3, "code": 0.2}


def mix_of(sizes=SIZES, sides=(), **options):
    """Each example is (source, index, length)."""
    lengths = {name: np.random.default_rng(size).integers(5, 100, (size, *sides)) for name, size in sizes.items()}
    sources = {name: [(name, *example) for example in enumerate(own.tolist())] for name, own in lengths.items()}
    return Mix(sources, lengths=lengths, **options)


def ranks_of(mix, replicas=2, state=None, max_tokens=600, **options):
    loaders = [
        BucketLoader(
            mix,
            mix.lengths,
            max_tokens=max_tokens,
            num_replicas=replicas,
            rank=rank,
            collate_fn=list,
            **{"seed": 1} | options,
        )
        for rank in range(replicas)
    ]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def run(loaders, steps=None):
    """The batches of each optimizer step of a pass, or of its first `steps`, without fillers."""
    done = [[]]
    for batches in zip(*loaders, strict=True):
        done[-1] += [batch for loader, batch in zip(loaders, batches, strict=True) if not loader.filler]
        if all([loader.ends_step for loader in loaders]):  # noqa: C419
            if len(done) == steps:
                return done
            done.append([])
    return done[:-1]


def examples_in(steps):
    return [example for step in steps for batch in step for example in batch]


def contents(steps):
    """What each optimizer step holds, however it is cut into batches."""
    return [sorted(examples_in([step])) for step in steps]


def shares_in(steps):
    examples = examples_in(steps)
    return {name: count / len(examples) for name, count in Counter(name for name, *_ in examples).items()}


def unevenness(steps, sizes=SIZES):
    """The most by which two examples of one source differ in how often they were trained."""
    counts = Counter(example[:2] for example in examples_in(steps))
    return max(np.ptp([counts[name, index] for index in range(size)]) for name, size in sizes.items())


def share_with_repeats(batches):
    return np.mean([len({repr(example) for example in batch}) < len(batch) for batch in batches])
