"""Reads the rest of an epoch from a source, and gives each batch its place in the run."""

from contextlib import closing
from dataclasses import replace

from rankwise.loading.bad_examples import SkippedExamples
from rankwise.loading.revisions import Revisions
from rankwise.sources.base import Batches, ReadContext, Source
from rankwise.state.position import Position


def read_epoch(
    source: Source, position: Position, context: ReadContext, *, revisions: Revisions, skipped: SkippedExamples
) -> Batches:
    """The batches after `position`. It counts the examples that were skipped."""
    with closing(_following_revisions(source, position, context, revisions)) as from_source:
        batches = from_source
        if context.skips_bad_examples:
            epoch_key = source.settings(context), position.shuffle_epoch
            examples = source.epoch_examples(context)
            batches = skipped.watch(batches, epoch_key=epoch_key, examples=examples, replicas=context.replicas)
        yield from _numbered(source, batches, position)


def next_epoch(source: Source, previous: Position, *, finished: bool) -> Position:
    """The start of the epoch after `previous`. `finished` says that the data was read to its end."""
    progress = source.carry_over(previous, finished=finished)
    return replace(previous, epoch=previous.epoch + 1, batches=0, cycle=0, progress=progress)


def _following_revisions(source: Source, position: Position, context: ReadContext, revisions: Revisions) -> Batches:
    """The source's batches. When the options change, the rest of a planned epoch is planned again."""
    if not context.evaluation:
        revisions.apply_due(position, context)
    while True:
        with closing(source.read(position, context)) as batches:
            for step, batch in batches:
                yield step, batch  # which is numbered by the time that the next is asked for
                is_between_steps = step.ends_step and not step.last and not context.evaluation
                if is_between_steps and revisions.apply_due(step.after, context):
                    position = step.after
                    break
            else:
                return


def _numbered(source: Source, batches: Batches, position: Position) -> Batches:
    """Gives each batch its place in the epoch and in its optimizer step."""
    assert position.accumulation is not None
    accumulation = position.accumulation
    for step, batch in batches:
        number = position.batches + 1
        step.ends_step = step.last or number % accumulation == 0
        position = Position(
            epoch=position.epoch,
            batches=number,
            progress=step.progress,
            accumulation=accumulation,
            cycle=position.cycle,
            tokens=position.tokens + step.real_length,
            optimizer_steps=position.optimizer_steps + step.ends_step,
        )
        step.after = position
        step.resume_at = next_epoch(source, position, finished=True) if step.last else position
        yield step, batch
