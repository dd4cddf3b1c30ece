"""Reads one batch's examples by index and collates them. This runs in workers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import get_worker_info

from rankwise.planning.arrays import Floats
from rankwise.sources.collating import BadExampleError, Collator, unreadable
from rankwise.sources.mix import Mix
from rankwise.sources.workers import DatasetProxy, Examples, read_examples, seed_worker, set_dataset_epoch
from rankwise.state.position import BadExample


class BatchRequest(NamedTuple):
    """What a worker needs to make one batch."""

    indices: list[int]
    shape: Sequence[int] | None
    seed_key: tuple[int, ...]
    epoch: int | None  # for the dataset's `set_epoch`
    lengths: Floats | None = None  # for the collator to check the examples against


class MadeBatch(NamedTuple):
    """A worker's answer to a request."""

    batch: Any
    indices: list[int]  # of the examples that are really in it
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
        spares: The examples to try, in turn, for a batch that would be empty.
    """

    def __init__(
        self,
        dataset: Any,
        collate_fn: Callable[[Any], Any],
        *,
        skip: bool = False,
        packed: bool = False,
        spares: Sequence[int] = (),
    ) -> None:
        collator = Collator(collate_fn, skip=skip, packed=packed)
        super().__init__(dataset, _collate_fn=collate_fn, _collator=collator, _skip=skip, _spares=spares, _epoch=None)

    def __getitem__(self, request: BatchRequest) -> MadeBatch:
        # A persistent worker has its own copy of the dataset, which the main process's call does not reach.
        if request.epoch not in (None, self._epoch) and get_worker_info() is not None:
            set_dataset_epoch(self._dataset, request.epoch)
            self._epoch: int | None = request.epoch
        seed_worker(*request.seed_key)
        made = self._make(request.indices, request.shape, request.lengths, evaluation=request.epoch is None)
        if made.batch is not None:
            return made
        return self._spare(request)._replace(skipped=made.skipped, is_spare=True)

    def _make(
        self, requested: list[int], shape: Sequence[int] | None, lengths: Floats | None, *, evaluation: bool = False
    ) -> MadeBatch:
        examples, indices, skipped = self._read(requested)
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

    def _spare(self, request: BatchRequest) -> MadeBatch:
        """A batch of one good example, so that this rank can run its step with the others."""
        # If no good example fits the fixed shape, another shape is better than no batch.
        shapes = [request.shape, None] if request.shape else [None]
        for shape in shapes:
            for index in self._spares:
                try:
                    made = self._make([index], shape, lengths=None)
                except Exception:
                    continue  # it is reported where the plan asks for it
                if made.batch is not None:
                    return made
        raise BadExampleError(
            f"Nothing is left of the batch of {self._name(request.indices[0])}, and none of {len(self._spares)} other "
            "examples makes a batch either. Check that the dataset can be read, and that collate_fn returns a batch."
        )

    def _name(self, index: int) -> str:
        if not isinstance(self._dataset, Mix):
            return f"example {index}"
        source, own_index = self._dataset.locate(index)
        return f"example {own_index} of the source {source!r}"
