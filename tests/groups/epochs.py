"""All ranks of a job in one process, through the public loaders."""

import numpy as np

from rankwise import BucketLoader, Mix

NAMES = ("first", "second", "third")


def long_tailed(count, seed=0):
    return np.random.default_rng(seed).lognormal(3.5, 0.7, count).clip(1, 200).astype(int)


def uneven_groups(count, groups, seed=0):
    """The k-th group has a share of 1/k."""
    shares = 1 / np.arange(1, groups + 1)
    return np.random.default_rng(seed).choice(groups, count, p=shares / shares.sum())


def thirds(lengths, **options):
    """A mix of three sources, whose examples are their own indices among `lengths`."""
    parts = dict(zip(NAMES, np.array_split(np.arange(len(lengths)), 3), strict=True))
    sources = {name: part.tolist() for name, part in parts.items()}
    return Mix(sources, lengths={name: lengths[part] for name, part in parts.items()}, **options)


def job(ranks, dataset, lengths=None, *, seed=0, state=None, **options):
    """A loader for each rank, whose batches are lists of examples."""
    loaders = [
        BucketLoader(dataset, lengths, num_replicas=ranks, rank=rank, seed=seed, collate_fn=list, **options)
        for rank in range(ranks)
    ]
    for loader in loaders if state else []:
        loader.load_state_dict(state)
    return loaders


def rows_of(loaders):
    """For each row of a pass, every rank's batch with its `loader.step`."""
    passes = [((batch, loader.step) for loader in [loader] for batch in loader) for loader in loaders]
    return list(zip(*passes, strict=True))


def resumed_rows(first_ranks, other_ranks, *arguments, steps=2, **options):
    """The rows of a few optimizer steps on some ranks, and those of the rest of the epoch on others."""
    loaders = job(first_ranks, *arguments, **options)
    passes = [iter(loader) for loader in loaders]
    before = [
        [(next(batches), loader.step) for batches, loader in zip(passes, loaders, strict=True)]
        for _ in range(steps * loaders[0].accumulation)
    ]
    return before, rows_of(job(other_ranks, *arguments, state=loaders[0].state_dict(), **options))


def real_batches(rows):
    return [batch for row in rows for batch, step in row if not step.filler]


def examples_of(rows):
    return sorted(example for batch in real_batches(rows) for example in batch)
