"""Makes one of our loaders from an ordinary DataLoader."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import Any, cast

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, Subset

from rankwise.lengths.cache import compute_lengths
from rankwise.loading.loader import Loader
from rankwise.loading.stream_loader import StreamBucketLoader
from rankwise.planning import as_lengths
from rankwise.planning.arrays import Ints
from rankwise.sources.indexable import check_one_length_each
from rankwise.sources.mix import Mix
from rankwise.sources.streams.source import StreamSource
from rankwise.sources.workers import WorkerOptions
from rankwise.takeover.memory import limits_for_stream
from rankwise.takeover.options import Lengths, same_length
from rankwise.takeover.randomness import fixed_randomness
from rankwise.takeover.samplers import Sampling, check_makes_batches, check_plain_dataloader, read_batch_sampler
from rankwise.takeover.steps import StockEpoch, Takeover, keep_steps

_ONLY_SOURCE = "data"  # of the mix that draws as a sampler would


def sampling_of(dataloader: DataLoader[Any], batch_sampler: Any = None) -> Sampling:
    """What a DataLoader draws. `batch_sampler` is its own one, where a framework has wrapped that."""
    check_plain_dataloader(dataloader)
    batch_sampler = dataloader.batch_sampler if batch_sampler is None else batch_sampler
    if not isinstance(dataloader.dataset, IterableDataset):
        return read_batch_sampler(batch_sampler, dataloader.dataset)
    check_makes_batches(batch_sampler)
    return Sampling(batch_sampler.batch_size, batch_sampler.drop_last, examples=None)


def for_each_example(dataset: Any, values: Any) -> Any:
    """The results of `values` for an indexed dataset if it is a function of an example, and else `values` itself."""
    if not callable(values) or isinstance(dataset, IterableDataset):
        return values
    if values is same_length:
        return np.ones(len(dataset))
    with fixed_randomness():  # a dataset may augment, and measuring must not change the run's random numbers
        return compute_lengths(dataset, values)


def take_over(
    dataloader: DataLoader[Any],
    lengths: Lengths,
    sampling: Sampling,
    stock: StockEpoch,
    *,
    replicas: int,
    **options: Any,
) -> Takeover:
    """A loader with the DataLoader's data, collator, workers and sampling, and with its number of batches.

    Args:
        dataloader: The ordinary DataLoader, which is not changed.
        lengths: One length for each example of its dataset, or a function from an example to its length.
        sampling: What all ranks together draw from it in an epoch.
        stock: What the framework would give one rank of that.
        replicas: The job's dataloader ranks.
        options: The user's `TakeoverOptions`.
    """
    if sampling.replicas not in (None, replicas):
        raise ValueError(
            f"The DataLoader's DistributedSampler has num_replicas={sampling.replicas}, but the job has {replicas} "
            "dataloader ranks, so its shares cannot be kept. Give the DataLoader shuffle=True in its place."
        )
    workers = {field.name: getattr(dataloader, field.name) for field in fields(WorkerOptions)}
    options |= {"collate_fn": dataloader.collate_fn, "shuffle": sampling.shuffle, **workers}
    if isinstance(dataloader.dataset, IterableDataset):
        takeover = _of_stream(dataloader.dataset, lengths, stock, options)
        takeover.stream_examples = _stated_examples(dataloader.dataset, replicas, is_sharded=options.get("sharded"))
    else:
        takeover = _of_indexed(dataloader.dataset, lengths, sampling, stock, options)
    if sampling.seed is not None:
        # Not as `seed=`, which must be the same on all ranks: scripts often add the rank to a generator's.
        takeover.loader.membership.adopt(sampling.seed % 2**32)
    # Scripts read these from their loader, and DataLoader lets nobody assign them.
    vars(takeover.loader).update(dataset=dataloader.dataset, batch_size=stock.batch_size)
    return takeover


def _of_indexed(
    dataset: Any, lengths: Lengths, sampling: Sampling, stock: StockEpoch, options: dict[str, Any]
) -> Takeover:
    dataloader_dataset = dataset
    measured = as_lengths(for_each_example(dataset, lengths))
    check_one_length_each(dataset, len(measured))
    if callable(groups := options.get("groups")):
        with fixed_randomness():
            options["groups"] = [groups(dataset[index]) for index in range(len(dataset))]
    if sampling.subset is not None:
        dataset, measured = Subset(dataset, sampling.subset.tolist()), measured[sampling.subset]
        if options.get("groups") is not None:
            options["groups"] = _groups_of_subset(options["groups"], sampling.subset, examples=len(dataloader_dataset))

    notes = []
    # A DistributedSampler gives every example, but for the few that it repeats or drops to even the ranks out.
    draws = len(dataset) if sampling.replicas else sampling.examples
    if isinstance(dataloader_dataset, Mix):
        _check_mix_draws_alone(sampling, draws, len(dataloader_dataset))
        if dataset.epoch_size not in (None, draws):
            stock = replace(stock, batches=None)  # the DataLoader knew nothing of it
    elif sampling.weighted is not None or draws != len(dataset):
        dataset = Mix(
            {_ONLY_SOURCE: dataset}, lengths={_ONLY_SOURCE: measured}, weights=sampling.weights, epoch_size=draws
        )
        notes.append(f"An epoch draws {draws:,} examples{'' if sampling.weighted is None else ', by their weights'}.")
    if not sampling.shuffle:
        notes.append("Every epoch has the same batches, which are not in the dataset's order.")
    takeover = keep_steps(dataset, measured, stock, **options)
    takeover.notes += notes
    if sampling.weighted is not None:
        takeover.before_pass = partial(_follow_weights, dataset, sampling)
    return takeover


def _follow_weights(mix: Mix, sampling: Sampling) -> None:
    weights = sampling.weights
    assert mix.weights is not None
    assert weights is not None
    if not np.array_equal(mix.weights[_ONLY_SOURCE], weights):
        mix.weights = {_ONLY_SOURCE: weights}


def _check_mix_draws_alone(sampling: Sampling, draws: int | None, examples: int) -> None:
    if sampling.weighted is not None or sampling.subset is not None or draws != examples:
        raise ValueError(
            "The DataLoader's sampler and its Mix both say which examples an epoch draws, and only one can be obeyed. "
            "Give the DataLoader shuffle=True, and the Mix its weights and epoch_size."
        )


def _groups_of_subset(groups: Any, subset: Ints, *, examples: int) -> Any:
    if len(groups) != examples:
        raise ValueError(
            f"groups has {len(groups)} labels, but the DataLoader's dataset has {examples} examples, so they cannot "
            "be matched. Give one for each, whichever of them the sampler draws."
        )
    labels = list(groups)
    return [labels[index] for index in subset]


def _of_stream(
    dataset: Any, length: Callable[[Any], Any] | Any, stock: StockEpoch, options: dict[str, Any]
) -> Takeover:
    if not callable(length):
        raise TypeError(
            f"The DataLoader's {type(dataset).__name__} is a stream, whose examples have no place in a list of "
            "lengths. Give lengths= a function of an example, such as lambda row: len(row['input_ids'])."
        )
    if options.get("step_tokens") is not None:
        return Takeover(StreamBucketLoader(dataset, length=length, **options), None)
    loader: Loader[Any] = StreamBucketLoader(dataset, length=length, batch_size=stock.batch_size, **options)
    source = cast(StreamSource, loader.source)
    assert source.options is not None
    if source.options.max_tokens is None:  # with it, the accumulation is settled before the collator can be tried
        source.limits_for = partial(limits_for_stream, loader.collate_fn, source.options)
    return Takeover(loader, stock)


def _stated_examples(stream: Any, replicas: int, *, is_sharded: bool | None) -> int | None:
    """What all ranks together read from a stream in an epoch, if it has a length."""
    try:
        return len(stream) * (replicas if is_sharded else 1)
    except (TypeError, NotImplementedError):
        return None
