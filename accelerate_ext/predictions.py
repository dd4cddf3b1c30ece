"""Inference under an Accelerator, with one result for each example and in the input's order."""

import os
from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch

from accelerate_ext.loader import PreparedLoader
from rankwise.distributed.collectives import gather_objects
from rankwise.loading.windows import Windows
from rankwise.planning.options import whole_number
from rankwise.progress import print_once
from rankwise.training.generation_check import CheckedFunction
from rankwise.training.prediction_file import PredictionFile
from rankwise.training.predictions import Results, portable, split_by_example


def predict(loader: PreparedLoader[Any], function: Callable[[Any], Any], *, by_example: bool = True) -> list[Any]:
    """On every rank, `function(batch)` split into one result for each example, in dataset order.

    Every rank must call. Every rank holds all results, so for a large input use `write_predictions`.

    Args:
        loader: A loader from `prepare_loader`.
        function: Runs without gradients. It returns a tensor or list with an entry for each example of the batch, or
            a dict or tuple of those.
        by_example: False is for outputs of any other form. The result is then a list of (indices, output) pairs, one
            for each batch of any rank.

    Example:
        >>> classes = predict(loader, lambda batch: model(**batch).logits.argmax(dim=-1))
    """
    _check_prepared(loader)
    results = Results(loader.source.examples)
    whole_outputs = []
    function = CheckedFunction(function)
    with torch.no_grad():
        for batch in loader:
            step = loader.step
            output = function(batch)
            if by_example:
                results.add(step, output)
            elif not step.filler:
                whole_outputs.append((step.indices, portable(output)))
    if by_example:
        return results.in_order()
    by_share = dict(gather_objects((loader.membership.ranks()[1], whole_outputs)))  # parts of one model share a batch
    return [pair for pairs in by_share.values() for pair in pairs]


def write_predictions(
    loader: PreparedLoader[Any], function: Callable[[Any], Any], path: str | os.PathLike[str], *, window: int = 4096
) -> int:
    """Writes `function(batch)` to a file as it goes, with one line of JSON for each example, in the input's order.

    Memory does not grow with the input. If the job is stopped, call it again, on any number of ranks: it goes on
    after the last batch that was done. Every rank must call.

    Args:
        loader: A loader from `prepare_loader`, over a dataset, `Shards`, or a stream with `sharded=False`.
        function: As for `predict`.
        path: The file. Rank zero writes it, and a folder with ".progress" added to its name records what it is for.
        window: How many neighboring examples, for each rank, are batched by length and then written together.

    Returns:
        The number of lines in the finished file.

    Example:
        >>> write_predictions(loader, lambda batch: model(**batch).logits.argmax(dim=-1), "classes.jsonl")
    """
    _check_prepared(loader)
    size = whole_number("window", window) * loader.membership.ranks()[0]
    windows = Windows(loader.loader)
    file = PredictionFile(path, windows.identity())
    if file.written or file.recovered:
        done = file.written + len(file.recovered)
        print_once(f"rankwise: {done} predictions for {path} are done already. Delete it to start afresh.")
    to_device = loader.loop.to_device or (lambda batch: batch)
    function = CheckedFunction(function)
    with torch.no_grad():
        for part in windows.cut(start=file.written, size=size):
            with closing(windows.read(part, done=file.recovered)) as batches:
                for step, batch in batches:
                    loader.loop.handover.in_hand = step  # for `loader.step`, which `function` may ask
                    output = function(to_device(batch))  # on a filler too, or a sharded model would hang
                    if not step.filler:
                        results = split_by_example(output, len(step.indices), step.rows)
                        file.add(dict(zip(step.indices, results, strict=True)))
            file.finish_window(part.stop)
    file.finish()
    return file.written


def _check_prepared(loader: Any) -> None:
    if not isinstance(loader, PreparedLoader):
        raise TypeError(
            f"A {type(loader).__name__} does not say which examples each batch holds, or is not fitted to the "
            "Accelerator. Give prepare_loader(accelerator, BucketLoader(...)), with no wrapper around it."
        )
