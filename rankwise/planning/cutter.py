"""Cuts the chooser's optimizer steps into batches for the ranks and the memory at hand.

Where a step's parts are as many as the batches to fill, and each fits, there is nothing to cut.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rankwise.planning.arrays import Floats, Ints, bounds_of, divide_up, group_numbers, ranges
from rankwise.planning.capacity import Capacity, cutting_order
from rankwise.planning.chooser import Chooser, Steps
from rankwise.planning.cost import both_sides, bucket_size_limits, example_memory, over_budget
from rankwise.planning.length_bins import sort_into_bins
from rankwise.planning.needs import Needs, part_after_part
from rankwise.planning.options import FixedShapes, PlanOptions
from rankwise.planning.plan import EpochPlan
from rankwise.planning.seeds import dealing_stream
from rankwise.planning.splitting import batch_costs, paid_costs, split_steps

# A fair step in few batches pads much, as each batch then spans many lengths. So it gets more batches than its
# budget needs, if that brings its waste under this share or saves that much of it.
_MOST_WASTE = 0.14
_LEAST_SAVING = 0.03
_MOST_BATCHES_FOR_WASTE = 24
_FEWEST_EXAMPLES_FOR_WASTE = 4  # in a mean batch: smaller ones pad little, but use a device badly
_SAMPLED_STEPS = 128


class _Cuts(NamedTuple):
    """Batch `j` of step `i` is `members[cuts[i, j]:cuts[i, j + 1]]`. An empty one becomes a filler."""

    members: Ints
    cuts: Ints
    costs: Floats
    shapes: Ints | None  # (rows, padded length) of each, where shapes are fixed


class Cutter:
    """Gives each rank the same number of batches for each of the chooser's steps.

    With `sync_groups`, each of the chooser's rows is cut by itself, as it holds one group. It stands for a step here.

    Args:
        chooser: Makes the steps.
        lengths: Of the examples that the steps will hold.
        groups: Their groups, if they have any.
        options: The limits on a batch. An example that `oversize` drops leaves all others in their steps.
        replicas: The dataloader ranks.
        is_own: Whether the steps were chosen for these very ranks and options.
        rows_a_step: The accumulation to use, if it is enough.

    Attributes:
        accumulation: The rows of an optimizer step.
        rows: The rows of an epoch.
        is_idle: Whether the chooser's rows are trained as they are.
    """

    def __init__(
        self,
        chooser: Chooser,
        lengths: Floats,
        groups: Ints | None,
        options: PlanOptions,
        replicas: int,
        *,
        is_own: bool,
        rows_a_step: int | None,
    ) -> None:
        self._chooser = chooser
        self._lengths = lengths
        self._groups = groups
        self._options = options
        self._replicas = replicas
        self.accumulation, self.rows = chooser.accumulation, chooser.rows
        is_as_chosen = is_own and rows_a_step in (None, chooser.accumulation)
        self.is_idle = is_as_chosen and options.is_sized_by_budget
        if self.is_idle:
            return

        dropped = over_budget(lengths, options) & (options.oversize == "drop")
        self._dropped = dropped if dropped.any() else None
        remaining = lengths if self._dropped is None else lengths[~dropped]
        self._edges: Floats | None = None
        if options.buckets is not None:
            bins = sort_into_bins(remaining, None, options)  # this also refuses batch sizes that do not fit the budget
            self._edges = bins.longest if isinstance(options.buckets, FixedShapes) else None
        self._chosen_rows = 1 if options.sync_groups else min(chooser.accumulation, chooser.rows)  # cut at a time
        self._needs = Needs(chooser, self._chosen_rows, longest=remaining.max(axis=0), edges=self._edges)
        parts_fit = self._needs.parts_fit(options)
        self.is_idle = is_as_chosen and parts_fit and self._dropped is None
        if not self.is_idle:
            self._settle_rows(parts_fit=parts_fit, rows_a_step=rows_a_step)

    def cut(self, steps: Steps, seed: int) -> EpochPlan:
        """One epoch's batches for all ranks."""
        if self.is_idle:
            return steps.plan
        members, cuts, costs, shapes = self._whole_parts(steps) if self._deals_parts else self._split(steps)
        costliest_first = np.argsort(-costs, axis=1, kind="stable")
        cells = costliest_first + np.arange(len(cuts))[:, None] * costs.shape[1]
        cells = cells.ravel()[: self.rows * self._replicas]

        # Fillers stand in for the empty batches, and are numbered first.
        sizes = np.diff(cuts, axis=1).ravel()
        empty, real = cells[sizes[cells] == 0], np.flatnonzero(sizes)
        ids = np.empty(len(sizes), dtype=np.int64)
        ids[empty] = np.arange(len(empty))
        ids[real] = len(empty) + np.arange(len(real))
        fillers, like = self._fillers(members, cuts, empty)
        all_members = np.concatenate([fillers.astype(members.dtype), members])

        shuffle, epoch = self._options.shuffle, steps.plan.epoch
        rng = dealing_stream(seed, epoch) if shuffle else dealing_stream(0, 0)
        return EpochPlan(
            members=all_members,
            items=all_members,
            bounds=bounds_of(np.append(np.ones(len(empty), dtype=np.int64), sizes[real])),
            fillers=len(empty),
            shapes=None if shapes is None else shapes[np.append(like, real)],
            rows=rng.permuted(ids[cells].reshape(-1, self._replicas), axis=1),
            tiers=np.arange(self.rows),
            seed=seed if shuffle else None,
            epoch=epoch,
        )

    def _settle_rows(self, *, parts_fit: bool, rows_a_step: int | None) -> None:
        chooser, options, replicas = self._chooser, self._options, self._replicas
        self._parts = self._chosen_rows * chooser.width
        cuts_a_step = chooser.accumulation if options.sync_groups else 1
        least = max(1, (rows_a_step or 1) // cuts_a_step)
        if options.batch_size is not None and chooser.options.batch_size is not None:
            least = max(least, divide_up(self._parts * chooser.options.batch_size, replicas * options.batch_size))
        is_never_cut = parts_fit and options.has_full_batches and chooser.options.has_full_batches
        by_parts = divide_up(self._parts, replicas)
        if is_never_cut or (parts_fit and by_parts <= max(least, self._needs.fewest_rows(options, replicas))):
            rows = max(least, by_parts)
        else:
            rows = max(least, divide_up(self._needs.most_batches(options), replicas))
            if rows_a_step is None and self._edges is None:
                rows = self._rows_for_low_waste(rows)

        has_whole_steps = not self._needs.has_fillers and chooser.rows % self._chosen_rows == 0
        is_one_each = parts_fit and has_whole_steps and rows * replicas == self._parts and self._dropped is None
        self._deals_parts = is_never_cut or (is_one_each and chooser.matches_time)
        self._rows_a_cut = rows
        self.accumulation = rows * cuts_a_step
        self.rows = divide_up(chooser.rows, self._chosen_rows) * rows
        if is_never_cut and (short_step := chooser.rows % self._chosen_rows):
            self.rows -= rows - divide_up(short_step * chooser.width, replicas)
        if isinstance(options.buckets, FixedShapes) and not self._deals_parts:
            self._options = self._with_smallest_shapes(options.buckets)

    def _in_steps(self, steps: Steps) -> tuple[Ints, Ints, Ints]:
        """The parts step by step, their examples, and where each part's begin. Fillers and dropped ones are gone."""
        ids = part_after_part(steps.parts, steps.plan.table.ravel(), self._parts)
        sizes = np.where(ids < steps.parts.fillers, 0, steps.parts.sizes[ids])
        members, bounds = steps.plan.members[ranges(steps.parts.bounds[ids], sizes)], bounds_of(sizes)
        if self._dropped is None:
            return ids, members, bounds
        stays = ~self._dropped[members]
        return ids, members[stays], bounds_of(stays)[bounds]

    def _whole_parts(self, steps: Steps) -> _Cuts:
        ids, members, bounds = self._in_steps(steps)
        firsts = np.arange(0, len(ids), self._parts)[:, None]
        places = np.minimum(firsts + np.arange(self._rows_a_cut * self._replicas + 1), firsts + self._parts)
        places = np.minimum(places, len(ids))
        cuts, parts = bounds[places], ids[np.minimum(places[:, :-1], len(ids) - 1)]
        costs = np.where(np.diff(cuts, axis=1) > 0, steps.parts.cost[parts], -1)
        return _Cuts(members, cuts, costs, None if steps.parts.shapes is None else steps.parts.shapes[parts.ravel()])

    def _split(self, steps: Steps) -> _Cuts:
        _, members, part_bounds = self._in_steps(steps)
        bounds = np.append(part_bounds[: -1 : self._parts], len(members))
        members, capacity = self._capacity(members, bounds)
        cuts = split_steps(capacity, bounds, self._replicas, self._rows_a_cut, self._parts)
        shapes = None
        if self._edges is not None:
            longest = self._lengths[members[np.minimum(cuts[:, :-1].ravel(), len(members) - 1)]]
            lengths = self._edges[np.searchsorted(self._edges[:-1], longest)]
            shapes = np.stack([bucket_size_limits(lengths, self._options), lengths.astype(np.int64)], axis=1)
        return _Cuts(members, cuts, batch_costs(capacity, cuts), shapes)

    def _capacity(self, members: Ints, bounds: Ints) -> tuple[Ints, Capacity]:
        """Puts each step's examples in the order in which batches are cut from them."""
        groups = None if self._groups is None else self._groups[members]  # sorting moves none out of its group's run
        lengths = self._lengths.take(members, axis=0)
        order = cutting_order(lengths, groups, bounds, self._options)
        return members[order], Capacity(lengths[order], groups, self._options, self._edges)

    def _fillers(self, members: Ints, cuts: Ints, empty: Ints) -> tuple[Ints, Ints]:
        """For each empty batch, the example that it repeats, and the batch which that is from."""
        if not len(empty):
            return empty, empty
        lengths = both_sides(self._lengths[members])
        places = np.full(len(cuts), lengths.argmin())
        if self._options.sync_groups:  # the shortest of the filler's own row
            bounds = np.append(cuts[:, 0], len(members))
            has_examples = np.diff(bounds) > 0
            places[has_examples] = np.lexsort((lengths, group_numbers(bounds)))[bounds[:-1][has_examples]]
        places = places[empty // (cuts.shape[1] - 1)]
        return members[places], np.searchsorted(cuts[:, 1:].ravel(), places, side="right")

    def _with_smallest_shapes(self, shapes: FixedShapes) -> PlanOptions:
        """A fixed shape costs the same however empty it is, so shapes get the least budget that is safe."""
        assert self._edges is not None
        options = self._options
        low = float(example_memory(self._edges[-1:], options)[0]) * shapes.batch_multiple
        high = float(np.sum(options.max_tokens or 0))
        while high > low * 1.01:
            middle = (low * high) ** 0.5
            if self._needs.most_batches(replace(options, max_tokens=middle)) <= self._replicas * self._rows_a_cut:
                high = middle
            else:
                low = middle
        return replace(options, max_tokens=high)

    def _rows_for_low_waste(self, safe: int) -> int:
        """The fewest rows for a step, from the `safe` number up, at which a sample of the steps wastes little."""
        candidates = range(safe + 1, self._most_rows_for_waste(safe) + 1)
        if not candidates:
            return safe
        members, bounds = self._needs.sample(_SAMPLED_STEPS)
        lengths, groups = self._chooser.lengths[members], self._needs.groups_of(members)
        lengths = lengths[cutting_order(lengths, groups, bounds, self._options)]
        capacity = Capacity(np.minimum(lengths, self._needs.longest), groups, self._options, None)

        def waste(rows: int) -> float:
            cuts = split_steps(capacity, bounds, self._replicas, rows, self._parts)
            return float(1 - capacity.costs.sum() / paid_costs(capacity, cuts, self._replicas).sum())

        best, least = safe, waste(safe)
        for rows in candidates:
            if least <= _MOST_WASTE:
                break
            found = waste(rows)
            if found <= max(_MOST_WASTE, least - _LEAST_SAVING):
                best, least = rows, found
        return best

    def _most_rows_for_waste(self, safe: int) -> int:
        options = self._options
        if options.step_tokens is None:
            # A resumed run gets no more batches than it had, and does not begin to accumulate for waste alone.
            return divide_up(self._parts, self._replicas) if safe > 1 else 1
        if options.batch_size is not None or np.sum(options.step_tokens) <= np.sum(options.max_tokens or 0):
            return 1  # the user has said how large a batch is, or means a step to be one batch
        examples = len(self._chooser.lengths) // self._chooser.rows
        return min(_MOST_BATCHES_FOR_WASTE, examples // _FEWEST_EXAMPLES_FOR_WASTE) // self._replicas
