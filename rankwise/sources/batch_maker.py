"""Makes one batch, for any source: reads or unpacks its examples, and collates them. This runs in workers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import get_worker_info

from rankwise.planning.arrays import Floats
from rankwise.sources.collating import BadExampleError, Collator, unreadable
from rankwise.sources.holding import unpack, unpack_all
from rankwise.sources.mix import Mix
from rankwise.sources.workers import (
    DatasetProxy,
    Examples,
    read_examples,
    seed_worker,
    set_dataset_epoch,
)
from rankwise.state.position import BadExample

_MOST_SPARES_TRIED = 256


@dataclass(slots=True)
class BatchRequest:
    """What a worker needs to make one batch."""

    indices: list[Any]
    shape: Sequence[int] | None
    lengths: Floats | None = None  # for the collator to check the examples against
    examples: list[Any] | None = None  # if a stream has read them; with no `lengths`, its one entry is a list of them
    seed_key: tuple[int, ...] = ()
    epoch: int | None = None  # for the dataset's `set_epoch`; None in evaluation

    def alone(self, index: Any) -> "BatchRequest":
        """The request for one of the examples."""
        if self.examples is None:
            return replace(self, indices=[index], lengths=None)
        place = self.indices.index(index)
        example = self.examples[place] if self.lengths is not None else unpack(self.examples[0])[place]
        return replace(self, indices=[index], lengths=None, examples=[[example]])


class MadeBatch(NamedTuple):
    """A worker's answer to a request."""

    batch: Any
    indices: list[Any]  # of the examples that are really in it
    skipped: list[BadExample]
    is_spare: bool = False  # none of the requested examples was left, so it holds another
    is_ordered: bool = True  # whether `indices` goes row by row


class BatchMaker(DatasetProxy):
    """A dataset whose index is a `BatchRequest`, and whose item is a `MadeBatch`.

    Args:
        dataset: The user's dataset.
        collate_fn: The user's function.
        skip: Whether examples that cannot be read are skipped. If not, they raise.
        packed: Whether `collate_fn` joins examples.
        spares: For a batch that would be empty, takes the index of one of its examples and gives others to try.
    """

    def __init__(
        self,
        dataset: Any,
        collate_fn: Callable[[Any], Any],
        *,
        skip: bool = False,
        packed: bool = False,
        spares: Callable[[int], Iterable[int]] | None = None,
    ) -> None:
        collator = Collator(collate_fn, skip=skip, packed=packed)
        super().__init__(dataset, _collate_fn=collate_fn, _collator=collator, _skip=skip, _spares=spares, _epoch=None)

    def __getitem__(self, request: BatchRequest) -> MadeBatch:
        # A persistent worker has its own copy of the dataset, which the main process's call does not reach.
        if request.examples is None and request.epoch not in (None, self._epoch) and get_worker_info() is not None:
            set_dataset_epoch(self._dataset, request.epoch)
            self._epoch: int | None = request.epoch
        seed_worker(*request.seed_key)
        made = self._make(request, evaluation=request.epoch is None)
        if made.batch is not None or self._spares is None:
            return made
        return self.filler(made, request, map(request.alone, self._spares(request.indices[0])))

    def filler(self, empty: MadeBatch, request: BatchRequest, spares: Iterable[BatchRequest]) -> MadeBatch:
        """A batch of one good example in place of an empty one, so that this rank can run its step with the others."""
        tried = 0
        misfit = None  # if no good example fits the fixed shape, another shape is better than no batch
        for spare in islice(spares, _MOST_SPARES_TRIED):
            tried += 1
            made = self._tried(replace(spare, shape=request.shape))
            if made is not None:
                return made._replace(skipped=empty.skipped, is_spare=True)
            misfit = misfit or (self._tried(replace(spare, shape=None)) if request.shape else None)
        if misfit is not None:
            return misfit._replace(skipped=empty.skipped, is_spare=True)
        raise BadExampleError(
            f"Nothing is left of the batch of {self._name(request.indices[0])}, and none of {tried} other examples "
            "that could stand in makes a batch either. Check that the dataset can be read, and that collate_fn returns "
            "a batch."
        )

    def _tried(self, spare: BatchRequest) -> MadeBatch | None:
        try:
            made = self._make(spare, evaluation=False)
        except Exception:
            return None  # it is reported where the plan asks for it
        return None if made.batch is None else made

    def _make(self, request: BatchRequest, *, evaluation: bool) -> MadeBatch:
        requested, shape, lengths = request.indices, request.shape, request.lengths
        skipped: list[BadExample] = []
        if request.examples is None:
            examples, indices, skipped = self._read(requested)
        elif lengths is None:
            examples, indices = unpack_all(unpack(request.examples[0])), requested
        else:
            takes_arrays = getattr(self._collate_fn, "takes_arrays", False)
            examples, indices = unpack_all(request.examples, as_arrays=takes_arrays), requested
        if skipped and lengths is not None:
            lengths = lengths[np.isin(requested, indices)]
        # Some datasets' __getitems__ give a ready batch, which is not ours to take apart.
        if not isinstance(examples, list):
            return MadeBatch(self._collate_fn(examples), indices, skipped)
        collated = self._collator(
            Examples(examples, shape, lengths), lambda place: self._name(indices[place]), evaluation=evaluation
        )
        if len(examples) == len(indices):
            indices = [indices[place] for place in collated.kept]
        return MadeBatch(collated.batch, indices, skipped + collated.skipped, is_ordered=collated.is_ordered)

    def _read(self, indices: list[int]) -> tuple[Any, list[int], list[BadExample]]:
        """The examples that can be read, their indices, and the others."""
        try:
            return read_examples(self._dataset, indices), indices, []
        except Exception:
            pass  # reading them one by one shows which is at fault
        found = []
        skipped = []
        for index in indices:
            try:
                found.append((index, read_examples(self._dataset, [index])))
            except Exception as error:
                skipped.append(unreadable(self._name(index), error, skip=self._skip))
        readable = [index for index, _ in found]
        if all(isinstance(examples, list) for _, examples in found):
            return [example for _, examples in found for example in examples], readable, skipped
        return read_examples(self._dataset, readable), readable, skipped

    def _name(self, index: Any) -> str:
        if not isinstance(self._dataset, Mix) or self._dataset.lengths is None:
            return f"example {index}"
        source, own_index = self._dataset.locate(index)
        return f"example {own_index} of the source {source!r}"
