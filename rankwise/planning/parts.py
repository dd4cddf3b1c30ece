"""Sizes the parts that the chooser's steps are made of, by `batch_size`, by `max_tokens` or by `step_tokens`."""

import math
from dataclasses import replace

import numpy as np

from rankwise.planning.arrays import Floats, Ints, divide_up
from rankwise.planning.batches import Batcher
from rankwise.planning.cost import (
    budgeted_costs,
    example_memory,
    in_tokens,
    is_time_in_tokens,
    over_budget,
    padded_lengths,
    size_limits,
    stock_budget,
)
from rankwise.planning.options import Buckets, FixedShapes, PlanOptions
from rankwise.planning.packing import SteadyPacks, packer_for
from rankwise.planning.padded import PaddedBatcher
from rankwise.planning.similar import SimilarLengths

# Eight lengths make a fair step, and eight parts split evenly over the usual numbers of ranks.
PARTS = 8
# Parts that hold only an example or two can leave much of a step empty. Then there are fewer parts.
_LEAST_FILL = 0.85
# The most examples in a part, as a multiple of the mean. Without a limit, one part of very short examples can hold
# most of its step's, which is unfair to a loss by example. The wider limit is for memory that goes by rows.
_FAIR_SIZE = 2
_FAIR_SIZE_ALONE = 1.25  # where a part is a whole step
_ROOM_ALONE = 1.125
LARGEST_SIZE = 4
_FAIR_SIZES = {"examples": 2.5, None: 3, "tokens": LARGEST_SIZE}  # of `batch_size`, by the unit of the loss
_NO_LIMIT = 1e200


class PartMaker:
    """Makes the batcher whose batches are the parts. `width` is always the number of parts in a row."""

    def __init__(self, lengths: Floats, groups: Ints | None, options: PlanOptions, *, mix: bool) -> None:
        self._lengths = lengths
        self._groups = groups
        self._options = options
        self._mix = mix
        self._sample = padded_lengths(lengths[:: max(1, len(lengths) // 10_000)], options)

    def of_batch_size(self, width: int, accumulation: int, rows: int, *, is_exact: bool) -> Batcher:
        """`rows` rows of parts, each no larger in memory than a random batch could be. `max_tokens` has no say.

        Where they cannot hold all examples there are more rows, or with `is_exact` larger parts.
        """
        options = self._options
        assert options.batch_size is not None
        stock = replace(options, max_tokens=stock_budget(self._lengths, options), step_tokens=None)
        if options.has_full_batches:
            return self._counted(stock, width, rows)

        mean_size = max(options.batch_size, divide_up(len(self._lengths), rows * width))
        largest = options.max_batch_size or LARGEST_SIZE * options.batch_size
        if width * accumulation == 1:
            # No rank waits, so steps stay of one size. By token, the few with the longest examples would outweigh
            # the others, and a little room lets those shrink. Steps of equal tokens have too few long examples.
            fair = int(_ROOM_ALONE * mean_size) if options.loss_unit == "tokens" else mean_size
        else:
            fair = int(_FAIR_SIZES[options.loss_unit] * options.batch_size)
        multiple = options.buckets.batch_multiple if isinstance(options.buckets, FixedShapes) else 1
        attempts = [replace(stock, max_batch_size=_rounded_up(min(fair, largest), multiple))]
        attempts.append(replace(attempts[0], max_batch_size=max(largest, multiple)))
        if is_exact:
            roomy = 2 * _rounded_up(mean_size, multiple)
            attempts.append(replace(attempts[0], max_tokens=None, max_batch_size=roomy))
        for attempt in attempts:
            batcher = self._counted(attempt, width, rows)
            if batcher.count <= rows * width:
                break
        return batcher

    def of_budget(self, width: int, accumulation: int, rows: int | None, share: float) -> Batcher:
        """Parts that are as large as `max_tokens` allows, or in `rows` rows if they fit."""
        options = replace(self._options, max_tokens=_scaled(self._options.max_tokens, share))
        if options.packed:
            return packer_for(self._lengths, self._groups, options, width, mix=self._mix, least_rows=rows)
        options = self._fair_by_example(options, _FAIR_SIZE if width * accumulation > 1 else _FAIR_SIZE_ALONE)
        if rows is None and options.measured_time is not None:
            # A measured time must not change the length of a run that has begun.
            rows = divide_up(self._padded(replace(options, measured_time=None), width).count, width)
        return self._padded(options, width, rows=rows)

    def of_step_tokens(self, rows: int | None, share: float) -> tuple[Batcher, int, bool]:
        """The parts of steps within `step_tokens`, how many a step has, and whether those take like time.

        The number of steps follows from the real tokens alone. An example that is over them has a step of its own.
        """
        options = self._options
        step_tokens = _scaled(options.step_tokens, share)
        in_step = replace(in_tokens(options), max_tokens=step_tokens, step_tokens=None, max_batch_size=None)
        if isinstance(options.buckets, Buckets):
            in_step = replace(in_step, buckets=Buckets(options.buckets.edges))
        width = 0 if options.packed else self._padded_part_count(in_step)
        # A step too small for tight parts is a sample of all lengths, packed up to its budget.
        is_sample = width < PARTS and options.mixes_lengths and options.buckets is None and self._groups is None
        if options.packed or is_sample:
            return *self._packed_steps(in_step, rows), is_time_in_tokens(options)

        in_part = self._one_of(width, in_step)
        if not options.mixes_lengths:
            return self._padded(self._level_in_batches(in_part, width), width, rows=rows), width, True
        by_tokens = self._padded(in_part, width, rows=rows)
        most_examples = self._fair_by_example(in_part, _FAIR_SIZE).max_batch_size
        if is_time_in_tokens(options) and most_examples is None:
            return by_tokens, width, True
        if not isinstance(step_tokens, tuple) and options.buckets is None and self._groups is None:
            timed = replace(options, max_tokens=_NO_LIMIT, max_batch_size=most_examples)
            steps = divide_up(by_tokens.count, width)
            by_time = self._padded(timed, width, rows=steps, row_tokens=step_tokens)
            if by_time.has_level_rows and by_time.count == steps * width:
                return by_time, width, True
        return by_tokens, width, is_time_in_tokens(options)

    def _padded(
        self, options: PlanOptions, width: int, *, rows: int | None = None, row_tokens: float | None = None
    ) -> PaddedBatcher:
        lengths, groups = self._lengths, self._groups
        return PaddedBatcher(lengths, groups, options, width, mix=self._mix, rows=rows, row_tokens=row_tokens)

    def _counted(self, options: PlanOptions, width: int, rows: int) -> Batcher:
        if not options.packed:
            return self._padded(options, width, rows=rows)
        similar = SimilarLengths(self._lengths, self._groups)

        def packed(options: PlanOptions) -> SteadyPacks:
            packer = packer_for(similar.longest, self._groups, options, width, mix=False, count=rows * width)
            return SteadyPacks(packer.draw(None), similar)

        packs = packed(options)
        memory = np.add.reduceat(example_memory(packs.worst_lengths(), options), packs.draw(None).bounds[:-1])
        if options.max_tokens is None or memory.max() <= options.max_tokens:
            return packs
        # Packs of like time can differ in tokens, but so many examples always fit.
        return packed(replace(options, max_batch_size=options.batch_size))

    def _packed_steps(self, in_step: PlanOptions, rows: int | None) -> tuple[SteadyPacks, int]:
        similar = SimilarLengths(self._lengths, self._groups)
        rounded = similar.longest
        for width in (PARTS, 1) if in_step.packed else (1,):
            in_part = replace(self._one_of(width, in_step), packed=True)
            if width > 1 and over_budget(rounded, in_part).any():
                continue
            packs = packer_for(rounded, self._groups, in_part, width, mix=False, least_rows=rows).draw(None)
            # The packs that round the epoch up to whole steps say nothing of how well the examples fit.
            needed = max(1, len(packs.cost) - width)
            if _budgets_filled(rounded, in_part) >= _LEAST_FILL * needed:
                break
        return SteadyPacks(packs, similar, falling=not in_step.packed), width

    def _padded_part_count(self, in_step: PlanOptions) -> int:
        """The most padded parts, up to eight, that each hold any example and together nearly fill a step."""
        for width in range(PARTS, 1, -1):
            in_part = self._one_of(width, in_step)
            needed = np.sum(1 / size_limits(self._sample, in_part))
            is_full = _budgets_filled(self._sample, in_part) >= _LEAST_FILL * needed
            if is_full and not over_budget(self._lengths, in_part).any():
                return width
        return 1

    def _one_of(self, width: int, in_step: PlanOptions) -> PlanOptions:
        """The options under which a batch is one of a step's `width` parts."""
        in_part = replace(in_step, max_tokens=_scaled(in_step.max_tokens, 1 / width))
        if isinstance(in_part.buckets, FixedShapes):
            longest = padded_lengths(self._lengths.max(keepdims=True), in_part)
            if size_limits(longest, in_part)[0] < in_part.buckets.batch_multiple:
                return replace(in_part, buckets=replace(in_part.buckets, batch_multiple=1))
        return in_part

    def _mean_size(self, options: PlanOptions) -> float:
        return float(1 / np.mean(1 / size_limits(self._sample, options)))

    def _fair_by_example(self, options: PlanOptions, times_the_mean: float) -> PlanOptions:
        """Limits the examples in a part, where the loss is a mean over examples and the user has not sized them."""
        if options.loss_unit != "examples" or options.buckets is not None or not options.mixes_lengths:
            return options
        most = math.ceil(times_the_mean * self._mean_size(options))
        return replace(options, max_batch_size=most) if most < size_limits(self._sample, options).max() else options

    def _level_in_batches(self, in_part: PlanOptions, width: int) -> PlanOptions:
        """Keeps a step of one band of short lengths from needing many more batches than others, as all get as many."""
        most = self._options.max_batch_size
        if most is None or in_part.buckets is not None:
            return in_part
        batches = math.ceil(self._mean_size(in_part) * width / most)
        return replace(in_part, max_batch_size=max(1, batches * most // width))


def _scaled(budget: object, share: float) -> float | tuple[float, ...]:
    scaled = np.multiply(np.asarray(budget), share).tolist()
    return tuple(scaled) if isinstance(scaled, list) else scaled


def _rounded_up(size: int, multiple: int) -> int:
    return divide_up(size, multiple) * multiple


def _budgets_filled(lengths: Floats, options: PlanOptions) -> float:
    """How many budgets the examples come to, on the side where that is most."""
    return float(np.max(budgeted_costs(lengths, options).sum(axis=0) / np.asarray(options.max_tokens)))
