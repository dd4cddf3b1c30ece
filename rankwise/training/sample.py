"""Counts a sample of a loader's data, from which the loss's divisor starts.

The sample is made of whole optimizer steps. Those are the same on any number of ranks, and batches are not.
"""

import math
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from rankwise.distributed.collectives import gather_objects, world_size
from rankwise.loading.loader import Loader
from rankwise.planning import EpochPlan
from rankwise.planning.arrays import Floats
from rankwise.sources.indexed import IndexedSource
from rankwise.state.position import StepInfo
from rankwise.training.counts import Counter, read
from rankwise.training.trials import read_out_of_turn

_EXAMPLES = 1024  # over all ranks
_FEWEST_STEPS = 16
_MOST_STEPS = 256
_SAME_COUNT = 1.5  # a factor that leaves room for masks that are drawn anew at each reading


class Sample(NamedTuple):
    """The counts of some optimizer steps, over all ranks."""

    rows: Floats  # for each step: its size by examples and by length as shares of a mean step, then each part's count
    is_whole_epoch: bool


class _Batch(NamedTuple):
    """One of this rank's batches in the sample."""

    step: int  # its optimizer step in the epoch
    weight: float  # one over that step's chance of being in the sample
    batch: Any
    examples: int
    length: float


def count_sample(
    loader: Loader[Any], step: StepInfo, counter: Counter, in_hand: Sequence[float], *, scale: int = 1
) -> Sample | None:
    """Counts a sample, or gives None if only the loop's own batches can be counted. Every rank must call.

    Args:
        loader: The loader that is being trained on.
        step: What is known of the batch in hand.
        counter: Counts each part of the loss.
        in_hand: What it counted in that batch, as the loop has it.
        scale: How many times the usual sample to take from data that is read by index.
    """
    if isinstance(loader.source, IndexedSource):
        plan = step.progress.schedule.plan  # type: ignore[attr-defined]
        accumulation = step.after.accumulation or 1
        wanted = min(max(math.ceil(_EXAMPLES / max(step.step_examples, 1)), _FEWEST_STEPS), _MOST_STEPS) * scale
        is_whole_epoch = wanted * accumulation >= len(plan)
        batches = _planned_batches(loader, step, plan, _chosen_steps(plan, accumulation, wanted))
    else:
        opening = [] if loader.opening is None else loader.opening.first_steps()
        is_whole_epoch = bool(opening) and opening[0][0].number == 1 and opening[-1][0].last
        batches = _opening_batches(opening, step)

    rows: dict[int, Floats] = {}
    as_loaded = list(in_hand)
    failure = None
    try:
        for own in batches:
            counts = [read(count) for count in counter.prepare_parts(own.batch, own.examples)()]
            if own.step < 0:
                as_loaded = counts
                continue
            sizes = [own.examples / step.step_examples, own.length / (step.step_length or math.inf)]
            rows[own.step] = rows.get(own.step, 0) + own.weight * np.array([*sizes, *counts])
    except Exception as error:
        failure = repr(error)
    finally:
        batches.close()
    all_rows, all_in_hand, all_as_loaded, failures = zip(
        *gather_objects((rows, in_hand, as_loaded, failure)), strict=True
    )
    if any(failures):
        _refuse_under_step_tokens(loader, next(filter(None, failures)))
        return None
    trained, loaded = np.sum(all_in_hand, axis=0), np.sum(all_as_loaded, axis=0)
    if (trained > _SAME_COUNT * loaded).any() or (loaded > _SAME_COUNT * trained).any():
        return None  # the loop changes what is counted, as by masking labels itself
    steps = sorted({number for rows in all_rows for number in rows})
    summed = [sum(rows[number] for rows in all_rows if number in rows) for number in steps]
    return Sample(np.array(summed), is_whole_epoch) if steps else None


def _chosen_steps(plan: EpochPlan, accumulation: int, wanted: int) -> dict[int, float]:
    """Steps of all sizes, each with its weight. One of many short examples may hold much of the count."""
    examples_by_row = np.where(plan.filler, 0, np.diff(plan.bounds)[plan.table]).sum(axis=1)
    examples = np.add.reduceat(examples_by_row, np.arange(0, len(plan), accumulation))
    if len(examples) <= wanted:
        return dict.fromkeys(range(len(examples)), 1.0)
    by_size = np.argsort(examples, kind="stable")
    chances = (examples / examples.mean() + 1) / 2
    spaced_evenly = (np.arange(wanted) + 0.5) * len(examples) / wanted
    steps, times = np.unique(by_size[np.cumsum(chances[by_size]).searchsorted(spaced_evenly)], return_counts=True)
    return dict(zip(steps.tolist(), (times / chances[steps]).tolist(), strict=True))


def _planned_batches(
    loader: Loader[Any], step: StepInfo, plan: EpochPlan, chosen: dict[int, float]
) -> Generator[_Batch, None, None]:
    """This rank's batches in the chosen steps. The batch in hand comes first, as step -1."""
    replicas, rank = loader.membership.ranks()
    # With no process group to join the ranks' counts, each must count all of them.
    ranks = [rank] if world_size() >= replicas else list(range(replicas))
    accumulation = step.after.accumulation or 1
    progress: Any = step.progress
    in_hand = plan.table.item(progress.row - 1, rank)
    wanted = [] if step.filler else [(-1, step.indices, plan.shape(in_hand))]
    for number in chosen:
        ids = plan.table[number * accumulation : (number + 1) * accumulation, ranks].ravel().tolist()
        wanted += [(number, plan.batch(own).tolist(), plan.shape(own)) for own in ids if own >= plan.fillers]
    made = read_out_of_turn(loader, [(indices, shape) for _, indices, shape in wanted], epoch=step.epoch)
    with closing(made):
        for (batch, indices), (number, _, _) in zip(made, wanted, strict=True):
            if indices:
                length = float(loader.source.lengths[indices].sum())  # type: ignore[attr-defined]
                yield _Batch(number, chosen.get(number, 0.0), batch, len(indices), length)


def _opening_batches(opening: list[tuple[StepInfo, Any]], in_hand: StepInfo) -> Generator[_Batch, None, None]:
    """The batches of a stream's first steps. The one in hand also comes as step -1."""
    for step, batch in opening:
        if not step.filler:
            own = _Batch(
                (step.number - 1) // (step.after.accumulation or 1), 1.0, batch, len(step.indices), step.own_length
            )
            yield own
            if step is in_hand:
                yield own._replace(step=-1)


def _refuse_under_step_tokens(loader: Loader[Any], failure: str) -> None:
    if loader.state.sizing.step_tokens is not None:
        raise ValueError(
            "With step_tokens, `count` also measures a sample of batches as the loader yields them, so that the run "
            f"is the same on any ranks. It failed on one: {failure}. Make what it needs in collate_fn, or give "
            "count='examples'."
        )
