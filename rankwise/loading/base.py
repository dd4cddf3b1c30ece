"""What both loaders share: epochs, the saved position, and their face to the frameworks."""

import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import fields
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, default_collate
from torch.utils.data._utils.pin_memory import pin_memory

from rankwise.distributed.membership import Membership, Share
from rankwise.loading.fillers import MetricRollback
from rankwise.loading.guards import FABRIC_EPOCH_COUNTER, LOADER_MISUSE, callers, refuse
from rankwise.loading.position import Position, PositionError, Step, read_state
from rankwise.planning import PlanOptions
from rankwise.planning.options import one_of, whole_number
from rankwise.planning.seeds import worker_seeds

Steps = Generator[tuple[Step, Any], None, None]
SAMPLER_OPTIONS = {field.name for field in fields(PlanOptions)} | {"num_replicas", "rank", "seed"}
_WORKER_OPTIONS = (
    "num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor",
    "persistent_workers",
)  # fmt: skip
_REPLACED = {
    "batch_size": "max_tokens sizes the batches, and max_batch_size caps them",
    "sampler": "the loader has its own",
    "batch_sampler": "the loader has its own",
    "drop_last": "batches are re-cut so that nothing needs dropping",
    "generator": "give seed= instead",
}


class EpochSetter(DistributedSampler[int]):
    """A loader's `sampler`. Frameworks look there for `set_epoch`, and leave this type unsharded."""

    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        self._set_epoch = set_epoch

    def set_epoch(self, epoch: int) -> None:
        if callers() != [FABRIC_EPOCH_COUNTER]:  # it counts from 0 again after a resume
            self._set_epoch(epoch)


class EpochLoader(DataLoader[Any]):
    """Each whole pass moves `epoch` on by one. A pass that is left early starts over the next time."""

    membership: Membership
    dataset: Any

    def __init__(self, dataset: Any, on_mismatch: str, options: dict[str, Any]) -> None:
        for name, reason in _REPLACED.items():
            if options.pop(name, None):
                raise TypeError(f"{type(self).__name__} takes no {name}: {reason}.")
        if not options.pop("in_order", True):
            raise ValueError("in_order=False would unmatch the ranks' steps and the saved position. Leave it out.")
        one_of("on_mismatch", on_mismatch, ("error", "restart"))
        collate_fn = options.pop("collate_fn", None) or default_collate
        super().__init__(dataset, batch_size=None, collate_fn=collate_fn, **options)
        self.on_mismatch = on_mismatch
        self._start = self.position = Position(0)
        self.step: Step | None = None
        self.to_device: Callable[[Any], Any] | None = None

    # What a subclass provides. Adapters call these with positions of their own.

    def steps_from(self, position: Position) -> Steps:
        """The rest of an epoch. Every rank must iterate."""
        raise NotImplementedError

    def epoch_length(self, position: Position) -> int | None:
        """The steps of the epoch that `position` is in, those already taken included."""
        raise NotImplementedError

    def state_at(self, position: Position) -> dict[str, Any]:
        """Plain data, the same on every rank. No communication."""
        raise NotImplementedError

    @property
    def data(self) -> dict[str, Any]:
        """What must not change within an epoch."""
        raise NotImplementedError

    @property
    def unit(self) -> str:
        raise NotImplementedError

    def stop_workers(self) -> None:
        """Ends persistent workers; the next pass starts new ones."""

    def position_in(self, state: Any) -> Position:
        try:
            position = read_state(state, self.data)
        except PositionError as error:
            epoch = state.get("epoch") if isinstance(state, Mapping) else None
            position = Position(epoch if isinstance(epoch, int) and epoch >= 0 else 0)
            self.restart_or_raise(error, position.epoch)
        else:
            self.membership.adopt(state["seed"])
        return position

    def restart_or_raise(self, error: PositionError, epoch: int) -> None:
        if self.on_mismatch == "error":
            raise error
        warnings.warn(f"Starting epoch {epoch} afresh. {error.problem}", stacklevel=2)

    # What users call.

    @property
    def epoch(self) -> int:
        return self._start.epoch

    @property
    def filler(self) -> bool:
        """Whether the batch in hand only repeats an example. Leave it out of any sum that you keep yourself."""
        return self.step is not None and self.step.filler

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next pass. A loaded position is kept if it is in that epoch."""
        if whole_number("epoch", epoch, least=0) != self.epoch:
            self._start = self.position = Position(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the batch in hand, as plain data that is the same on every rank."""
        return self.state_at(self.position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._start = self.position = self.position_in(state)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self.batches(callers())

    def batches(self, asked_by: Sequence[str] = ()) -> Generator[Any, None, None]:
        refuse(LOADER_MISUSE, asked_by)  # not in __iter__, as Lightning buries an error there under its own
        start, whole, self.rollback = self._start, False, MetricRollback()
        try:
            with closing(self.steps_from(start)) as steps:
                for self.step, batch in steps:
                    self.position, whole = self.step.resume_at, self.step.last
                    with self.rollback.undoing(self.step.filler):
                        yield batch if self.to_device is None else self.to_device(batch)
            whole = True
        finally:
            if whole and self._start is start:
                self._start = self.position = Position(start.epoch + 1)

    @property
    def sampler(self) -> Any:
        refuse(LOADER_MISUSE, callers())
        return EpochSetter(self.set_epoch)

    @sampler.setter
    def sampler(self, _: Any) -> None:
        """DataLoader's constructor sets one."""

    def _pinned(self, batch: Any) -> Any:
        return pin_memory(batch) if self.pin_memory and torch.accelerator.is_available() else batch

    def _workers(self, dataset: Any, share: Share, epoch: int, **overrides: Any) -> DataLoader[Any]:
        """A DataLoader with the user's options, over a dataset whose items are ready to use."""
        options = {name: getattr(self, name) for name in _WORKER_OPTIONS} | overrides
        # With a generator of its own, starting a pass draws nothing from the user's random stream.
        generator = torch.Generator().manual_seed(worker_seeds(share.seed, share.rank, epoch)[0])
        return DataLoader(dataset, batch_size=None, collate_fn=_unchanged, generator=generator, **options)


def _unchanged(item: Any) -> Any:
    return item


def take_options(options: dict[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: options.pop(name) for name in names & set(options)}
