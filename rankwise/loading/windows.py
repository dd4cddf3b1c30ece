"""Reads a loader's data a window of neighboring examples at a time, so that results can be written in input order."""

from collections.abc import Container, Iterator
from dataclasses import fields, replace
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import Subset

from rankwise.distributed.membership import Membership
from rankwise.lengths.digest import digest
from rankwise.loading.loader import Loader
from rankwise.planning import as_lengths
from rankwise.planning.arrays import Floats
from rankwise.planning.cost import over_budget
from rankwise.sources.base import Batches
from rankwise.sources.indexed import IndexedSource
from rankwise.sources.mix import Mix
from rankwise.sources.streams.source import StreamSource
from rankwise.sources.workers import WorkerOptions
from rankwise.state.position import Position

_STREAM_EXAMPLES_COMPARED = 1000


class Window(NamedTuple):
    """Neighboring examples."""

    start: int  # the place of the first in the input
    examples: Any
    lengths: Floats

    @property
    def stop(self) -> int:
        return self.start + len(self.lengths)


class Windows:
    """The data of a loader in its own order, with that loader's budget, collator, workers and ranks."""

    def __init__(self, loader: Loader[Any]) -> None:
        source: Any = loader.source
        is_whole_stream = isinstance(source, StreamSource) and not source.layout.sharded
        if isinstance(source.dataset, Mix) or not (isinstance(source, IndexedSource) or is_whole_stream):
            raise TypeError(
                f"This {type(loader).__name__} mixes its sources or gives each rank its own, so its examples have no "
                "one order to be written in. Use a BucketLoader, Shards, or a stream with sharded=False."
            )
        self._loader = loader
        self._source = source
        self._stream = None if isinstance(source, IndexedSource) else iter(source.dataset)
        # A stream may be readable only once, so the examples that identify it are kept for the first windows.
        self._opening = [] if self._stream is None else list(islice(self._stream, _STREAM_EXAMPLES_COMPARED))

    def identity(self) -> dict[str, Any]:
        """Plain data that tells this input from others."""
        if self._stream is None:
            return {"examples": self._source.examples, "lengths": digest(self._source.lengths)}
        return {"first lengths": digest(self._measured(self._opening)) if self._opening else None}

    def cut(self, *, start: int, size: int) -> Iterator[Window]:
        """The windows from the example `start` on."""
        if self._stream is None:
            for first in range(start, self._source.examples, size):
                lengths = self._source.lengths[first : first + size]
                yield Window(first, Subset(self._source.dataset, range(first, first + len(lengths))), lengths)
            return
        rest = islice(self._whole_stream(), start, None)
        while examples := list(islice(rest, size)):
            yield Window(start, examples, self._measured(examples))
            start += len(examples)

    def read(self, window: Window, *, done: Container[int]) -> Batches:
        """This rank's batches of the window's examples that are not done, with their indices in the whole input."""
        loader = self._loader
        options = replace(self._source.options, shuffle=False, step_tokens=None)
        dropped = over_budget(window.lengths, options) & (options.oversize == "drop")
        places = [place for place in range(len(dropped)) if not dropped[place] and window.start + place not in done]
        if not places:
            return
        workers = WorkerOptions(**{field.name: getattr(loader, field.name) for field in fields(WorkerOptions)})
        membership = Membership(None, None, seed=0)
        membership.bind(*loader.membership.ranks())
        try:
            part: Loader[Any] = Loader(
                IndexedSource(Subset(window.examples, places), window.lengths[places], options),
                membership,
                replace(workers, persistent_workers=False),
                collate_fn=loader.collate_fn,
                on_mismatch="error",
                keep_step_size=False,
                skip_bad_examples=loader.skipped.share,
            )
            for step, batch in part.read(Position(0), evaluation=True):
                step.indices = [window.start + places[index] for index in step.indices]
                yield step, batch
        except Exception as error:
            error.add_note(f"Examples are counted here from example {window.start}, without those that are done.")
            raise

    def _whole_stream(self) -> Iterator[Any]:
        assert self._stream is not None
        while self._opening:
            yield self._opening.pop(0)
        yield from self._stream

    def _measured(self, examples: list[Any]) -> Floats:
        return as_lengths([self._source.length_of(example) for example in examples])
