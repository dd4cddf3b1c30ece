"""Keeps the training position of the last optimizer step, and continues from it."""

from dataclasses import dataclass, field, replace
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_ext import internals
from lightning_ext.feed import Feed, Place, feeds_among
from rankwise.loading.position import Position, PositionError

_KEY, _VERSION = "rankwise", 1


@dataclass(frozen=True)
class _Point:
    epoch: int
    batches: int
    total_batches: int
    logger_step: int
    places: dict[Feed, Place] = field(default_factory=dict)

    def next_epoch(self) -> "_Point":
        return replace(self, epoch=self.epoch + 1, batches=0, places={})


class FitPosition:
    """A checkpoint holds no gradients, so a batch counts as trained only once the optimizer has stepped."""

    def __init__(self) -> None:
        self._trained = self._begun = _Point(0, 0, 0, 0)
        self._step_at_begin, self._closes_epoch = -1, False
        self._feeds: list[Feed] = []
        self._loaded: tuple[_Point, list[dict[str, Any]] | None] | None = None
        self._interrupted = self._resized = False

    @property
    def waiting(self) -> bool:
        return self._loaded is not None

    def begin_epoch(self, trainer: Trainer) -> None:
        self._feeds = feeds_among(internals.train_loaders(trainer))
        total = trainer.fit_loop.total_batch_idx + 1
        self._trained = self._begun = _Point(trainer.current_epoch, 0, total, internals.logger_step(trainer))
        self._step_at_begin = -1
        if self._resized:
            internals.refresh_train_limits(trainer)
            self._resized = False

    def begin_batch(self, trainer: Trainer, batch_idx: int) -> None:
        self._settle(trainer)
        places = {feed: place for feed in self._feeds if (place := feed.place_after(batch_idx))}
        total, logged = trainer.fit_loop.total_batch_idx + 1, internals.logger_step(trainer) + 1
        self._begun = _Point(self._begun.epoch, batch_idx + 1, total, logged, self._begun.places | places)
        self._step_at_begin, self._closes_epoch = trainer.global_step, internals.closes_epoch(trainer)

    def end_batch(self, trainer: Trainer) -> None:
        if not trainer.lightning_module.automatic_optimization and not trainer.global_step:
            self._commit()  # the module steps optimizers that Lightning does not count

    def end_epoch(self, trainer: Trainer) -> None:
        self._settle(trainer)
        if self._closes_epoch or not internals.was_stopped(trainer):
            self._trained = self._begun.next_epoch()

    def _settle(self, trainer: Trainer) -> None:
        # Asked for rather than told, so that a checkpoint is right from any hook of any callback.
        if 0 <= self._step_at_begin < trainer.global_step:
            self._commit()

    def _commit(self) -> None:
        self._trained, self._step_at_begin = (
            self._begun.next_epoch() if self._closes_epoch else self._begun,
            -1,
        )

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        if not self._feeds:
            return
        self._settle(trainer)
        point, loaders = self._trained, []
        for feed in self._feeds:
            cycle, position, exhausted = point.places.get(feed, Place(0, Position(point.epoch)))
            loaders.append({"cycle": cycle, "exhausted": exhausted, "position": feed.loader.state_at(position)})
        counters = {name: value for name, value in vars(point).items() if name != "places"}
        checkpoint[_KEY] = {"version": _VERSION, "counters": counters, "loaders": loaders}

    def load(self, checkpoint: dict[str, Any]) -> None:
        if _KEY not in checkpoint:
            if "loops" in checkpoint:
                epoch, self._interrupted, total, logged = internals.saved_counters(checkpoint)
                self._loaded = _Point(epoch, 0, total, logged), None
            return
        saved = checkpoint[_KEY]
        try:
            version, point, loaders = saved["version"], _Point(**saved["counters"]), saved["loaders"]
        except (KeyError, TypeError):
            version = None
        if version != _VERSION:
            raise ValueError(
                f"checkpoint[{_KEY!r}] is damaged or from a later release: it has version {version}, and this one "
                f"reads {_VERSION}. Upgrade rankwise, or delete that entry to start the epoch afresh."
            )
        self._loaded = point, loaders
        internals.reopen_epoch(checkpoint, point.epoch)

    def start(self, trainer: Trainer) -> None:
        """Continues from a loaded checkpoint, if there is one. Every rank must call."""
        loaded, self._loaded = self._loaded, None
        self.begin_epoch(trainer)
        if loaded is None or not self._feeds:
            return
        point = self._located(*loaded)
        self._move_feeds(point)
        if point.batches:
            internals.refresh_train_limits(trainer)
            self._resized = True
            if point.batches >= trainer.num_training_batches:  # a new limit leaves nothing of this epoch
                self._move_feeds(point := point.next_epoch())
        internals.continue_fit_at(trainer, point.epoch, point.batches, point.total_batches, point.logger_step)
        self._trained = self._begun = point

    def _move_feeds(self, point: _Point) -> None:
        for feed in self._feeds:
            feed.resume(point.epoch, point.places.get(feed, Place(0, Position(point.epoch))), point.batches)

    def _located(self, point: _Point, loaders: list[dict[str, Any]] | None) -> _Point:
        afresh = replace(point, batches=0)
        if loaders is None:
            if self._interrupted:
                rank_zero_warn(f"The checkpoint holds no position in the data, so epoch {point.epoch} starts afresh.")
            return afresh
        if len(loaders) != len(self._feeds):
            if point.batches:
                problem = (
                    f"The checkpoint has positions for {len(loaders)} train loaders, and there are {len(self._feeds)}."
                )
                for feed in self._feeds:
                    feed.loader.restart_or_raise(PositionError(problem), point.epoch)
            return afresh
        places = {
            feed: Place(saved["cycle"], feed.loader.position_in(saved["position"]), saved["exhausted"])
            for feed, saved in zip(self._feeds, loaders, strict=True)
        }
        restarted = any(not place.exhausted and place.position.saved is None for place in places.values())
        return afresh if restarted else replace(point, places=places)
