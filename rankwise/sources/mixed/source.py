"""The source of a `BucketLoader` whose dataset is a `Mix`."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from rankwise.distributed.collectives import gather_objects
from rankwise.lengths.digest import digest
from rankwise.planning import Buckets, PlanOptions
from rankwise.planning.arrays import Ints
from rankwise.planning.cost import over_budget
from rankwise.planning.groups import Groups, as_groups, lengths_and_groups
from rankwise.planning.planner import WorstBatches
from rankwise.progress import print_once
from rankwise.sources.base import Batches, ReadContext, Source
from rankwise.sources.indexable import check_indexable, check_one_length_each
from rankwise.sources.indexed import IndexedSource
from rankwise.sources.libraries import is_indexed
from rankwise.sources.mix import Mix, check_same_shares
from rankwise.sources.mixed.planner import MixPlanner, usable_examples
from rankwise.sources.mixed.progress import History, MixProgress, MixSchedule, Part, read_interrupted, times_seen
from rankwise.sources.mixed.quotas import Quota, quotas_of
from rankwise.sources.planned import Sources, steps_done_at
from rankwise.state.position import Position, Progress


class MixedSource(IndexedSource):
    """Draws each epoch's examples by the mix's present weights, and remembers which have had their turn."""

    dataset: Mix

    def __init__(self, mix: Mix, lengths: Any, options: PlanOptions, groups: Any = None) -> None:
        if mix.lengths is None and groups is not None and all(map(is_indexed, mix.sources.values())):
            lengths_and_groups(None, [0], options)  # which raises unless lengths may be left out
            mix.count_examples()
        _check_mix(mix, options)
        groups = _groups_of(mix, groups)
        super().__init__(mix, mix.lengths if lengths is None else lengths, options, groups)
        is_dropped = over_budget(self.lengths, options) & (options.oversize == "drop")
        quotas_of(mix, ~is_dropped)  # so that shares that cannot be met are refused now
        self._first_weights = mix.weights_digest()
        self._changes_compared = mix.changes
        self._whole: tuple[Any, MixPlanner] | None = None
        self._located: tuple[Any, MixSchedule, int] | None = None

    def settings(self, context: ReadContext) -> dict[str, Any]:
        return {**super().settings(context), "the mix's weights": self.dataset.weights_digest()}

    def length(self, context: ReadContext) -> int:
        return self._whole_planner(context).of_slots.steps

    def epoch_examples(self, context: ReadContext) -> int:
        return round(sum(np.minimum(quota.rates, 1).sum() for quota in self._quotas(context)))

    def accumulation(self, context: ReadContext) -> int:
        return self._whole_planner(context).of_slots.accumulation

    def carry_over(self, previous: Position, *, finished: bool) -> Progress | None:
        seen = times_seen(previous.progress, self._parts)
        return None if seen is None else History(self._parts, seen)

    def take_over(self, previous: Position) -> Progress | None:
        return self.carry_over(previous, finished=False)

    def check_saved(self, position: Position, saved_data: Mapping[str, Any], context: ReadContext) -> None:
        Source.check_saved(self, position, saved_data, context)
        if position.batches:
            read_interrupted(position.saved(), self._parts)
        else:
            times_seen(position.progress, self._parts)

    def read(self, position: Position, context: ReadContext) -> Batches:
        self._compare_new_weights()
        yield from super().read(position, context)

    def worst_batches(self, options: PlanOptions, replicas: int) -> WorstBatches:
        quotas = quotas_of(self.dataset, usable_examples(self.lengths, options))
        return MixPlanner(quotas, self.lengths, options, replicas, groups=self._group_numbers).worst_batches()

    @cached_property
    def _parts(self) -> list[Part]:
        return [Part(name, span, digest(self.lengths[span])) for name, span in self.dataset.spans.items()]

    @cached_property
    def _data(self) -> dict[str, Any]:
        """The weights are not among these, as they may change at a resume."""
        return {"examples": self.examples, "sources": [f"{part.name} {part.lengths}" for part in self._parts]}

    def _compare_new_weights(self) -> None:
        """The ranks compare all settings before the first pass, but weights may be assigned after that."""
        if self._changes_compared == self.dataset.changes:
            return
        self._changes_compared = self.dataset.changes
        check_same_shares(gather_objects((self.dataset.shares(), self.dataset.weights_digest())))

    def _whole_planner(self, context: ReadContext) -> MixPlanner:
        """The planner of whole epochs, which is made once for each set of weights."""
        key = self.dataset.weights_digest(), self.options, context.replicas, context.accumulation, context.kept
        if self._whole is None or self._whole[0] != key:
            self._whole = key, self._planner_of(self._quotas(context), context)
        return self._whole[1]

    def _quotas(self, context: ReadContext, size: int | None = None) -> list[Quota]:
        return quotas_of(self.dataset, usable_examples(self.lengths, self.options, context.kept), size)

    def _planner_of(self, quotas: list[Quota], context: ReadContext) -> MixPlanner:
        return MixPlanner(
            quotas,
            self.lengths,
            self.options,
            context.replicas,
            accumulation=context.accumulation,
            kept=context.kept,
            groups=self._group_numbers,
        )

    def _locate(self, position: Position, context: ReadContext) -> tuple[MixSchedule, int]:
        whole = self._whole_planner(context)
        key = whole, context.seed, position.shuffle_epoch, position.progress, position.batches > 0
        if self._located is None or self._located[0] != key:
            self._located = None  # frees the old schedule before the new one is made
            located = self._resume(position, context) if position.batches else (self._begin(position, context), 0)
            self._located = key, *located
        return self._located[1:]

    def _begin(self, position: Position, context: ReadContext) -> MixSchedule:
        """The schedule of a whole epoch."""
        whole = self._whole_planner(context)
        seen = times_seen(position.progress, self._parts)
        # With no record, as after a jump with `set_epoch`, the earlier epochs are taken to have run as this one will.
        seen = whole.seen_before(context.seed, position.epoch) if seen is None else whole.rebased(seen)
        draws = whole.draw(seen, context.seed, position.shuffle_epoch)
        return self._rows(seen, draws, position, context)

    def _resume(self, position: Position, context: ReadContext) -> tuple[MixSchedule, int]:
        """The interrupted schedule and its next row if it comes out the same, else a schedule for the rest."""
        saved = read_interrupted(position.saved(), self._parts)
        seen = saved.seen + saved.trained
        left = saved.draws - saved.trained
        if self.dataset.weights_digest() not in saved.weights:
            print_once(
                f"rankwise: the mix's weights have changed, and the rest of epoch {position.epoch} follows them."
            )
            rest = self._planner_of(self._quotas(context, size=int(left.sum())), context)
            seen = rest.rebased(seen)
            return self._rows(seen, rest.draw(seen, context.seed, position.shuffle_epoch), position, context), 0

        usable = usable_examples(self.lengths, self.options, context.kept)
        schedule = self._rows(saved.seen, saved.draws * usable, position, context, saved.row // saved.accumulation)
        # The same optimizer steps may now be cut into another number of rows.
        row = saved.row * schedule.accumulation // saved.accumulation
        if row > len(schedule) or not np.array_equal(schedule.trained_before(row), saved.trained):
            schedule, row = self._rows(seen, left * usable, position, context), 0
        schedule.weights = saved.weights
        return schedule, row

    def _rows(
        self, seen: Ints, draws: Ints, position: Position, context: ReadContext, steps_ago: int = 0
    ) -> MixSchedule:
        """The schedule of these draws, from so many optimizer steps ago. It has the epoch's usual number of batches."""
        whole = self._whole_planner(context)
        spans = [part.span for part in self._parts]
        steps_done = steps_done_at(position, whole.of_slots.accumulation) - steps_ago
        plan = whole.plan(draws, seen, context.seed, position.shuffle_epoch, sources=spans, steps_done=steps_done)
        stops = np.array([span.stop for span in spans])
        numbers_of: Any = partial(stops.searchsorted, side="right")
        return MixSchedule(
            plan.batches,
            self.lengths,
            items=len(draws),
            accumulation=plan.accumulation,
            mean_step=plan.mean_step,
            packed=self.options.packed,
            groups=self.groups,
            sources=Sources(list(self.dataset.spans), numbers_of, by_length=self.dataset.share_of == "length"),
            history=History(self._parts, seen),
            draws=draws,
            # A resumed script builds its mix with the first weights again, and may not repeat a later assignment.
            weights=[self.dataset.weights_digest(), self._first_weights],
        )

    def _progress(self, schedule: Any, row: int) -> Progress:
        return MixProgress(schedule, row)


def _groups_of(mix: Mix, groups: Any) -> Any:
    """The labels of all examples, where `groups` is "sources" or has each source's labels by name."""
    sizes = {name: span.stop - span.start for name, span in mix.spans.items()}
    if isinstance(groups, str) and groups == "sources":
        return Groups(np.repeat(np.arange(len(sizes), dtype=np.int32), list(sizes.values())), list(sizes))
    if not isinstance(groups, Mapping):
        return groups
    by_source = {name: as_groups(labels) for name, labels in groups.items()}
    given = {name: len(own.numbers) for name, own in by_source.items()}
    if given != sizes:
        raise ValueError(
            f"groups has these numbers of labels: {given}, but the mix has these examples: {sizes}, so they cannot be "
            "matched. Give each source one label for each of its examples."
        )
    labels = list(dict.fromkeys(label for name in sizes for label in by_source[name].labels))
    number_of = {label: number for number, label in enumerate(labels)}
    numbers = [
        np.array([number_of[label] for label in by_source[name].labels])[by_source[name].numbers] for name in sizes
    ]
    return Groups(np.concatenate(numbers).astype(np.int32), labels)


def _check_mix(mix: Mix, options: PlanOptions) -> None:
    if mix.lengths is None:
        raise TypeError(
            "This Mix has no lengths, so it cannot be planned by index. Give Mix(..., lengths=) each source's lengths, "
            "or use StreamBucketLoader for it."
        )
    for name, source in mix.sources.items():
        span = mix.spans[name]
        check_indexable(source, name=f"The source {name!r}", is_wrapped=True)
        check_one_length_each(source, span.stop - span.start, name=f"The source {name!r}")
    if isinstance(options.buckets, Buckets) and options.buckets.repeats is not None:
        raise ValueError(
            "Buckets(repeats=...) would change the shares of the Mix. Leave repeats out, and give the mix a weight for "
            "each example instead."
        )
